//! HTTP's edges, with exact cuts and a simulated clock.

use std::time::Duration;

use guard_engine::{Command, ServerEnd};
use guard_tests::memory::{Link, policy};
use guard_tests::{chat, http};

#[test]
fn a_bad_request_is_refused_and_never_reaches_the_server() {
    let post = |rest: &str| format!("POST / HTTP/1.1\r\nHost: a\r\n{rest}");
    let policy = policy("[limits]\nrequest_bytes = 10");
    for (request, status) in [
        (post("Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"), 400),
        (post("Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"), 400),
        (post("Content-Length: 1, 1\r\n\r\na"), 400),
        (post("Content-Length: +1\r\n\r\na"), 400),
        (post("Content-Length: 99999999999999999999\r\n\r\n"), 400),
        (post("Content-Length : 1\r\n\r\na"), 400),
        (post("Transfer-Encoding: gzip\r\n\r\n"), 400),
        (post("Transfer-Encoding: chunked, chunked\r\n\r\n"), 400),
        (post("Transfer-Encoding:\r\n chunked\r\n\r\n"), 400),
        (post("Transfer-Encoding: chunked\r\n\r\n1\nx\r\n"), 400),
        ("POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n".into(), 400),
        ("\0\0\0".into(), 400),
        (post("Content-Length: 11\r\n\r\n"), 413),
        (post("Expect: 100-continue\r\nContent-Length: 11\r\n\r\n"), 413),
        (post("Transfer-Encoding: chunked\r\n\r\n6\r\nabcdef\r\n5\r\nabcde\r\n"), 413),
        (post("Expect: miracles\r\n\r\n"), 417),
        (post(&format!("A: {}\r\n\r\n", "a".repeat(70_000))), 431),
        ("CONNECT a:1 HTTP/1.1\r\n\r\n".into(), 405),
    ] {
        for step in [1, usize::MAX] {
            let mut link = Link::new(&policy);
            for piece in request.as_bytes().chunks(step) {
                link.client_sends(piece);
            }
            assert_eq!(link.reply().status(), status, "{request:.100?}");
            assert!(link.at_server.is_empty() && !link.commands.contains(&Command::Connect));
        }
    }
    assert_eq!(Link::asked(&policy, &http::post("/", "0123456789")).request().text(), "0123456789");
}

#[test]
fn the_server_gets_one_unambiguous_request() {
    let request = "\r\nPUT /a?b HTTP/1.1\r\nHost: h\r\nX-Forwarded-For: 198.51.100.1\r\nAuthorization: Bearer x\r\n\
                   Accept-Encoding: gzip\r\nRange: bytes=0-3\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n\
                   x-forwarded-for: 198.51.100.2\r\nTransfer-Encoding: Chunked\r\n\r\n1;e\r\na\r\n1\r\nb\r\n0\r\nT: 1\r\n\r\n";
    let expected = "PUT /a?b HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer x\r\n\
                    X-Forwarded-For: 198.51.100.1, 198.51.100.2, 192.0.2.7\r\nAccept-Encoding: identity\r\n\
                    Content-Length: 2\r\n\r\nab";
    assert_eq!(
        String::from_utf8_lossy(&Link::asked(&policy(""), request.as_bytes()).at_server),
        expected
    );
}

#[test]
fn a_stalled_client_is_let_go() {
    for (sent, status) in [
        ("POST / HT", Some(408)),
        ("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nab", Some(408)),
        ("", None),
    ] {
        let mut link = Link::asked(&policy(""), sent.as_bytes());
        assert!(link.wait(Duration::from_secs(59)).commands.is_empty());
        link.wait(Duration::from_secs(3600));
        assert_eq!(http::Message::parse(&link.at_client).map(|reply| reply.status()), status);
        assert_eq!(link.commands.last(), Some(&Command::CloseClient));
    }
}

#[test]
fn a_server_that_breaks_http_gives_502() {
    for wire in [
        "nonsense\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n",
    ] {
        let mut link = Link::asked(&policy(""), &http::chat_request());
        assert_eq!(link.server_sends(wire).reply().status(), 502, "{wire}");
        assert!(link.commands.contains(&Command::ResetServer));
    }
}

#[test]
fn a_server_that_closes_an_idle_connection_is_dialled_again() {
    let mut link = Link::asked(&policy(""), &http::chat_request());
    link.server_sends(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        .server_sends(http::sse(chat::stream(["a"])));
    link.server_ends(ServerEnd::Closed).client_sends(http::chat_request());
    assert_eq!(link.commands, [Command::Connect, Command::ResetServer, Command::Connect]);
    assert_eq!(link.reply().content(), "a");
}

#[test]
fn no_mangled_exchange_panics() {
    let policy = policy("");
    let request = http::post_with(
        "/v1/chat/completions",
        "Expect: 100-continue\r\n",
        r#"{"stop":["a"],"prompt":[1]}"#,
    );
    let event = r#"{"choices":[{"index":0,"delta":{"content":"4\ud83d","tool_calls":[{"function":{"arguments":"{\"a\":\"\\u00"}}]},"logprobs":{"content":[{"token":"4","bytes":[52]}],"top_logprobs":[{"a":1}]}}]}"#;
    let bodies = [
        format!("data: {event}\n\ndata: {event}\r\n\r\n"),
        event.to_owned(),
        format!("{event}\n{event}\n"),
    ];
    let mut rng = fastrand::Rng::with_seed(4);
    let mut mangle = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..bytes.len());
            let byte = *rng.choice(b"\"\\{}[]:,\r\n0u\xed\xff ").unwrap();
            bytes.splice(at..at + rng.usize(..2), rng.bool().then_some(byte));
        }
        bytes
    };
    let mut answered = 0;
    for round in 0..20_000 {
        let mut link =
            Link::asked(&policy, &if round % 4 == 0 { mangle(&request) } else { request.clone() });
        let wire = http::chunked("", mangle(bodies[round % 3].as_bytes()).chunks(round % 97 + 1));
        link.server_sends(if round % 5 == 0 { mangle(&wire) } else { wire })
            .server_ends(ServerEnd::Closed);
        answered += usize::from(link.at_client.starts_with(b"HTTP/1.1 200"));
    }
    assert!(answered > 5000, "{answered}");
}
