//! HTTP/2 streams through a session with no sockets.

use std::sync::Arc;
use std::time::Duration;

use guard_engine::{Command, Host, ServerEnd};
use guard_tests::http2::{Connection, Endpoint};
use guard_tests::memory::{Link, host, policy};
use guard_tests::script::Script;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use h2::Reason;

/// Opens this many chat streams, each of which has had its head.
fn begun(host: &Arc<Host>, count: usize) -> Connection {
    let mut connection = Connection::to(host);
    for stream in 0..count {
        connection.ask(&http::chat_request());
        connection.reply(stream, http::SSE_HEAD);
    }
    connection
}

fn finish(connection: &mut Connection, stream: usize) {
    connection.server_sends(stream, chat::stream::<&str>([]).concat());
    connection.server.streams[stream].finish(&[]);
    connection.settle();
}

#[test]
fn streams_are_masked_side_by_side_however_their_frames_are_cut() {
    let texts = [format!("say {CANARY} now"), "say DEMO_CANARY_7Q8 now".to_owned()];
    for (source, first) in [(MASK_CANARY, "say [REDACTED] now"), (CHECK_OFF, &texts[0])] {
        for step in [1, 2, 7, 100, usize::MAX] {
            let mut connection = Connection::unopened(&host(source), Endpoint::client(100));
            connection.step = step;
            for stream in 0..2 {
                connection.ask(&http::chat_request());
                connection.reply(stream, http::SSE_HEAD);
            }
            let [secret, clean] = texts.each_ref().map(|text| chat::stream(chat::pieces(text, 2)));
            for (secret, clean) in secret.iter().zip(&clean) {
                connection.server_sends(0, secret).server_sends(1, clean);
            }
            connection.server.streams.iter_mut().for_each(|stream| stream.finish(&[]));
            connection.settle();
            assert_eq!(connection.received(0).content(), first);
            assert_eq!(connection.received(1).text(), clean.concat());
            assert!(connection.received(0).is_complete && connection.received(1).is_complete);
            assert_eq!(connection.records("outcome"), ["completed"; 2]);
            let id = connection.received(1).header("x-streamguard-id").unwrap();
            assert!(connection.records("id").contains(&id.into()));
        }
    }
}

#[test]
fn a_request_is_judged_whole_and_a_refusal_keeps_the_connection() {
    let source = format!("limits.request_bytes = 100\n{MASK_CANARY}on = 'request'");
    let mut connection = Connection::to(&host(&source));
    connection.ask(&http::post("/v1/completions", "x".repeat(101)));
    assert_eq!(connection.received(0).status(), 413);
    connection.ask(&http::post("/v1/completions?a=b", format!(r#"{{"prompt":"{CANARY}"}}"#)));
    let [request] = &connection.server.streams[..] else { panic!("the first has been forwarded") };
    assert_eq!(request.message.text(), r#"{"prompt":"[REDACTED]"}"#);
    assert_eq!(request.message.path(), "/v1/completions?a=b");
    assert_eq!(request.message.header("content-length"), Some("23"));
    assert_eq!(request.message.header("x-forwarded-for"), Some("192.0.2.7"));
}

#[test]
fn an_abort_resets_one_stream_at_the_server_and_its_neighbour_goes_on() {
    for (client, reset) in [("polite", None), ("reset", Some(Reason::CANCEL))] {
        let mut connection = begun(&host(&format!("abort.client = '{client}'\n{ABORT_CANARY}")), 2);
        connection.server_sends(0, chat::token("so ") + &chat::token(CANARY));
        assert_eq!(connection.server.streams[0].reset, Some(Reason::CANCEL));
        assert_eq!(connection.client.streams[0].reset, reset);
        assert_eq!(connection.received(0).content(), "so ");
        let reasons = connection.received(0).finish_reasons(0);
        assert_eq!(reasons.contains(&"content_filter".to_owned()), reset.is_none());

        connection.server_sends(1, chat::token("fine"));
        finish(&mut connection, 1);
        assert!(connection.received(1).is_complete && connection.received(1).content() == "fine");
        assert!(!connection.link.commands.contains(&Command::ResetServer));
    }
}

#[test]
fn a_stream_that_breaks_on_one_side_is_reset_on_the_other_and_what_it_holds_is_dropped() {
    let mut connection = begun(&host(MASK_CANARY), 3);
    for stream in 0..3 {
        connection.server_sends(stream, chat::token("so ") + &chat::token(&CANARY[..9]));
    }
    connection.client.streams[0].cancel(Reason::CANCEL);
    connection.server.streams[1].cancel(Reason::INTERNAL_ERROR);
    connection.settle();
    assert_eq!(connection.server.streams[0].reset, Some(Reason::CANCEL));
    assert_eq!(connection.client.streams[2].reset, None);
    connection.server_ends(ServerEnd::Broken);
    for stream in &connection.client.streams[1..] {
        assert_eq!(stream.reset, Some(Reason::INTERNAL_ERROR));
        assert!(stream.message.content() == "so " && stream.message.text().contains("bad_gateway"));
    }
    assert_eq!(connection.records("outcome"), ["partially_delivered"; 3]);
    assert!(connection.client.end.is_some());
}

#[test]
fn a_slow_stream_pauses_its_own_server_stream_and_no_other() {
    let host = host("limits.client_idle_ms = 5000");
    let mut connection = begun(&host, 3);
    let event = chat::token(&"word ".repeat(2000));
    for slow in 0..2 {
        connection.client.streams[slow].is_paused = true;
        connection.server_sends(slow, event.repeat(300));
    }
    assert!((100_000..1_000_000).contains(&host.held()), "{}", host.held());
    connection.server_sends(2, event.repeat(300));
    assert_eq!(connection.received(2).body.len(), 300 * event.len());

    connection.client.streams[0].is_paused = false;
    assert_eq!(connection.settle().received(0).body.len(), 300 * event.len());
    connection.wait(Duration::from_secs(6));
    assert_eq!(connection.server.streams[1].reset, Some(Reason::CANCEL));
    assert_eq!(connection.client.streams[1].reset, Some(Reason::CANCEL));
    assert!(connection.client.streams[0].reset.is_none() && host.held() < 100_000);
}

#[test]
fn a_stream_that_waits_for_its_check_takes_no_window_from_another() {
    let check = Script::new(9);
    let source =
        "[[scope]]\nmodel = 'held'\nrelease.contract = 'window'\n[[scope.check]]\nname = 'a'";
    let host = Arc::new(Host::new(policy(source)).with_check("a", check.clone()));
    let mut connection = Connection::to(&host);
    let events = chat::token(&"word ".repeat(200)).repeat(2000);
    for (stream, model) in ["held", "free"].into_iter().enumerate() {
        let body = format!(r#"{{"model":"{model}","messages":[{{"content":"hi"}}]}}"#);
        connection.ask(&http::post("/v1/chat/completions", body));
        connection.reply(stream, http::SSE_HEAD).server_sends(stream, &events);
    }
    assert!(connection.received(0).body.is_empty() && host.held() < events.len() / 2);
    assert_eq!(connection.received(1).body.len(), events.len());
    finish(&mut connection, 0);
    for _ in 0..2000 {
        check.judge();
        connection.link.wake();
        if connection.settle().received(0).is_complete {
            return assert!(connection.received(0).text().starts_with(&events));
        }
    }
    panic!("the held stream has not gone on");
}

#[test]
fn large_bodies_pass_whole_both_ways() {
    let body = serde_json::json!({"text": "word ".repeat(600_000)}).to_string();
    let mut connection = Connection::unopened(&host(""), Endpoint::client(1 << 30));
    connection.ask(&http::post("/detokenize", &body));
    assert!(connection.server.streams[0].message.text() == body);
    connection.reply(0, http::reply(200, "application/json", &body));
    assert!(connection.received(0).is_complete && connection.received(0).text() == body);
}

#[test]
fn a_client_is_offered_only_what_the_server_offers() {
    let mut connection = Connection::unopened(&host(""), Endpoint::client(1000));
    connection.max_streams = 7;
    assert_eq!(connection.settle().client.max_streams(), 7);
    assert_eq!(Connection::to(&host("limits.streams = 5")).client.max_streams(), 5);

    let preface = guard_tests::http2::frames::preface();
    let mut link = Link::asked(&policy(""), &preface);
    assert!(link.at_client.is_empty());
    link.server_sends("HTTP/1.1 400 Bad Request\r\n\r\n");
    assert!(link.reply().status() == 505 && link.log.contains("and the server does not"));
}

#[test]
fn each_request_is_told_that_the_server_cannot_be_reached_until_it_can() {
    let mut connection = Connection::unopened(&host(""), Endpoint::client(1000));
    connection.client.request(&http::Message::parse(&http::chat_request()).unwrap());
    let refused = ServerEnd::Unreachable(std::io::ErrorKind::ConnectionRefused);
    connection.link.client_sends(connection.client.transmit());
    connection.link.server_ends(refused).server_ends(refused).at_server.clear();
    assert!(connection.settle().received(0).text().contains("connection refused"));
    connection.ask(&http::chat_request());
    connection.reply(0, http::sse(chat::stream(["back"])));
    assert_eq!(connection.received(1).content(), "back");
}

#[test]
fn an_upgrade_or_the_server_s_goaway_sends_the_client_away_once_its_streams_have_ended() {
    for is_upgrade in [true, false] {
        let host = host("");
        let mut connection = begun(&host, 1);
        match is_upgrade {
            true => host.drain(),
            false => connection.server.go_away(),
        }
        connection.link.wake();
        assert!(connection.settle().client.is_told_to_leave() && connection.client.end.is_none());
        connection.server_sends(0, chat::token("still"));
        finish(&mut connection, 0);
        assert!(connection.received(0).is_complete && connection.received(0).content() == "still");
        assert_eq!(connection.client.end, Some(Reason::NO_ERROR));
        assert!(connection.link.commands.contains(&Command::FinishClient));
    }
}

#[test]
fn a_stream_that_the_server_has_not_taken_may_be_sent_again() {
    let mut connection = Connection::to(&host(""));
    connection.ask(&http::chat_request());
    connection.server.streams[0].cancel(Reason::REFUSED_STREAM);
    assert_eq!(connection.settle().client.streams[0].reset, Some(Reason::REFUSED_STREAM));
    assert_eq!(connection.records("outcome"), ["withheld"]);
}

#[test]
fn each_stream_has_clocks_of_its_own_and_an_idle_connection_is_closed() {
    let mut connection = begun(&host("limits.server_idle_ms = 90000"), 1);
    connection.client.open("POST", "/v1/completions", &[]);
    connection.settle().wait(Duration::from_secs(61));
    assert_eq!(connection.received(1).status(), 408);
    assert_eq!(connection.server.streams[0].reset, None);
    connection.wait(Duration::from_secs(30));
    assert!(connection.server.streams[0].reset.is_some() && connection.link.log.contains("silent"));
    assert_eq!(connection.wait(Duration::from_secs(600)).client.end, None);
    assert_eq!(connection.wait(Duration::from_secs(30)).client.end, Some(Reason::NO_ERROR));
}

#[test]
fn monitor_mode_passes_a_stream_as_it_is_and_enforcement_begins_with_the_next() {
    let host = host(&format!("mode = 'monitor'\n{ABORT_CANARY}"));
    let mut connection = begun(&host, 1);
    assert_eq!(connection.server.streams[0].message.header("x-forwarded-for"), None);
    host.reload(policy(ABORT_CANARY));
    connection.ask(&http::chat_request());
    let events = chat::stream(["so ", CANARY]);
    connection.reply(0, http::sse(&events)).reply(1, http::sse(&events));
    assert!(connection.received(0).is_complete && connection.received(0).text() == events.concat());
    assert_eq!(connection.received(1).content(), "so ");
    assert_eq!(connection.records("mode"), ["monitor", "enforce"]);
    assert_eq!(connection.records("rule"), ["canary"; 2]);
}

#[test]
fn the_ceiling_follows_the_sum_of_the_streams() {
    let ceiling = |connection: &Connection| {
        let allowed = connection.link.commands.iter().rev().find_map(|command| match command {
            Command::Allow(allowance) => Some(allowance.reply),
            _ => None,
        });
        allowed.unwrap() / 1_000_000
    };
    let mut connection = begun(&host("limits.response_bytes = 1000000"), 3);
    assert_eq!(ceiling(&connection), 3);
    finish(&mut connection, 0);
    assert_eq!(ceiling(&connection), 2);
}

#[test]
fn an_operator_ends_one_stream_of_several() {
    let mut connection = begun(&host(""), 2);
    connection.server_sends(0, chat::token("a ")).server_sends(1, chat::token("b "));
    let id = connection.received(1).header("x-streamguard-id").unwrap().to_owned();
    assert!(connection.link.kill(&id) && !connection.link.kill(&id));
    let resets = connection.settle().server.streams.iter().map(|stream| stream.reset);
    assert_eq!(Vec::from_iter(resets), [None, Some(Reason::CANCEL)]);
    assert_eq!(connection.records("rule"), ["operator"]);
}

#[test]
fn a_remote_server_gets_its_own_name_and_no_client_s_address() {
    for mode in ["enforce", "monitor"] {
        let host = Host::new(policy(&format!("mode = '{mode}'")));
        let host = Arc::new(host.with_remote_server("api.example"));
        let mut connection = Connection::to(&host);
        connection.ask(&http::chat_request());
        let head = &connection.server.streams[0].message.head;
        assert!(head.contains(" https://api.example/v1/chat") && !head.contains("192.0.2.7"));

        let mut link = Link::to(&host);
        http::chat_request().chunks(7).fold(&mut link, Link::client_sends);
        let request = link.request();
        assert!(request.is_complete && request.header("host") == Some("api.example"));
        assert!(!request.head.contains("test") && !request.head.contains("192.0.2.7"));
    }
}
