//! An HTTP/2 client past a limit gets a refusal that names it, from a daemon with little memory.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, limited};
use guard_tests::http2::Connection;
use guard_tests::http2::frames::{self, *};
use guard_tests::memory::host;
use guard_tests::{chat, eventually, http};
use h2::Reason;

const ENHANCE_YOUR_CALM: u8 = 11;

/// It offers HTTP/2, and then reads all that it gets and answers nothing.
fn silent_server() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let mut peer = Peer::new(listener.accept().unwrap().0);
        peer.send(frame(SETTINGS, 0, 0, &[]));
        peer.wait_for_end();
    });
    address
}

fn connect(policy: &str) -> (Guard, Peer) {
    let mut command = limited("data=268435456", &Guard::proxy_command("guard", silent_server()));
    let guard = Guard::start(command.args(["--threads", "1"]), policy);
    let mut client = Peer::connect(guard.address());
    client.send(frames::preface());
    client.read(guard_tests::PATIENCE);
    client.send(frame(SETTINGS, 1, 0, &[]));
    (guard, client)
}

/// Sends the bytes, and gives the code of the GOAWAY that ends the connection.
fn flood(policy: &str, bytes: &[u8], cause: &str) -> Option<u8> {
    let (guard, mut client) = connect(policy);
    let _may_be_refused = client.try_send(bytes);
    client.wait_for_end();
    guard.wait_for_log(cause);
    assert_eq!(Peer::ask(guard.address(), b"CONNECT a HTTP/1.1\r\n\r\n").status(), 405);
    goaway_code(&client.received)
}

fn opened_and_reset(count: u32) -> Vec<u8> {
    let pair = |stream| {
        [
            request(stream, "GET", END_HEADERS | END_STREAM),
            frame(RST_STREAM, 0, stream, &[0, 0, 0, 8]),
        ]
    };
    (0..count).flat_map(|number| pair(2 * number + 1)).flatten().collect()
}

#[test]
fn rapid_resets_end_the_connection_and_a_client_may_still_cancel_all_that_it_has() {
    let code = flood("", &opened_and_reset(100_000), "limits.resets_per_second");
    assert_eq!(code, Some(ENHANCE_YOUR_CALM));

    let (_guard, mut client) = connect("");
    client.send([opened_and_reset(1024), frame(PING, 0, 0, b"is alive")].concat());
    eventually("the ping is answered", || {
        client.read(Duration::from_millis(50));
        split(&client.received).iter().any(|(kind, ..)| *kind == PING)
    });
    assert_eq!(goaway_code(&client.received), None);
}

#[test]
fn endless_headers_and_broken_frames_end_the_connection_by_name() {
    let filler = frame(CONTINUATION, 0, 1, &headers(&[("a", "b"); 3000]));
    let endless = [request(1, "GET", 0), filler.repeat(2000)].concat();
    assert_eq!(flood("", &endless, "it floods the guard"), Some(ENHANCE_YOUR_CALM));
    assert_eq!(flood("", &frame(DATA, 0, 0, b"a"), "a frame is malformed"), Some(1));
}

#[test]
fn a_stream_too_many_is_refused_and_the_others_stay() {
    let (_guard, mut client) = connect("limits.streams = 3");
    client.send([1, 3, 5, 7].map(|stream| request(stream, "POST", END_HEADERS)).concat());
    let resets = |client: &Peer| {
        let frames = split(&client.received).into_iter().filter(|(kind, ..)| *kind == RST_STREAM);
        Vec::from_iter(frames.map(|(_, stream, code)| (stream, code[3])))
    };
    eventually("a stream is refused", || {
        client.read(Duration::from_millis(50));
        !resets(&client).is_empty()
    });
    assert_eq!(resets(&client), [(7, u32::from(Reason::REFUSED_STREAM) as u8)]);
}

#[test]
fn pings_whose_answers_nobody_reads_take_no_memory() {
    let (guard, mut client) = connect("");
    let before = guard.mebibytes("VmRSS");
    client.stream.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
    let pings = frame(PING, 0, 0, b"12345678").repeat(60_000);
    assert!((0..100).any(|_| client.try_send(&pings).is_err()), "the guard has read them all");
    assert!(guard.mebibytes("VmRSS") < before + 16);
}

#[test]
fn a_head_past_its_limit_is_told_so_and_the_connection_goes_on() {
    let mut connection = Connection::to(&host(""));
    let value = "v".repeat(1000);
    connection.client.open("GET", "/", &[("x-long", value.as_str()); 70]);
    connection.client.open("GET", "/", &[("x-many", "v"); 300]);
    connection.ask(&http::chat_request());
    for stream in 0..2 {
        let reply = connection.received(stream);
        assert!(reply.status() == 431 && reply.text().contains("65536 bytes or 256 headers"));
    }
    assert_eq!(connection.server.streams.len(), 1);
}

#[test]
fn replies_that_nobody_reads_stay_within_the_budget() {
    let host = host("limits.memory_bytes = '1MiB'");
    let mut connection = Connection::to(&host);
    for stream in 0..20 {
        connection.ask(&http::chat_request());
        connection.client.streams[stream].is_paused = true;
        connection.reply(stream, http::SSE_HEAD);
        connection.server_sends(stream, chat::token(&"word ".repeat(200)).repeat(1000));
        assert!(host.held() < 3 << 19, "{}", host.held());
    }
    assert!(connection.link.log.contains("limits.memory_bytes"));
    connection.ask(&http::chat_request());
    connection.reply(20, http::sse(chat::stream(["an ordinary stream"])));
    assert_eq!(connection.received(20).content(), "an ordinary stream");
}
