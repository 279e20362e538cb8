//! A Rust program that is a front of its own, and drives an `Exchange` with no HTTP/1.

use std::task::Waker;
use std::time::Instant;

use guard_engine::exchange::{Ending, Header, Output, RequestHead, ResponseHead};
use guard_engine::{Exchange, Origin, ServerEnd};
use guard_tests::memory::host;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat};
use serde_json::json;

/// What an exchange has told its front to do.
#[derive(Debug, Default)]
struct Seen {
    at_server: String,
    at_client: String,
    status: Option<u16>,
    is_cancelled: bool,
    outcomes: Vec<String>,
    ending: Option<Ending>,
}

fn run(policy: &str, prompt: &str, events: &[String], end: Option<ServerEnd>) -> Seen {
    let now = Instant::now();
    let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
    let head = RequestHead::new("POST", "/v1/chat/completions", &[]);
    let mut exchange = Exchange::new(host(policy), origin, head, Waker::noop().clone(), now);
    let request = json!({"messages": [{"role": "user", "content": prompt}]}).to_string();
    for byte in request.as_bytes().chunks(1) {
        exchange.handle_request_body(byte, now);
    }
    exchange.handle_request_end(now);
    let headers = [Header { name: "content-type", value: b"text/event-stream" }];
    exchange.handle_response_head(ResponseHead::new(200, &headers), now);
    for byte in events.concat().as_bytes().chunks(1) {
        exchange.handle_response_body(byte, now);
    }
    match end {
        Some(end) => exchange.handle_server_end(end, now),
        None => exchange.handle_response_end(now),
    }

    let mut seen = Seen::default();
    while let Some(output) = exchange.poll() {
        assert_eq!(seen.ending, None, "{output:?} follows the end");
        match output {
            Output::RequestBody(bytes) => seen.at_server += str::from_utf8(&bytes).unwrap(),
            Output::CancelRequest => seen.is_cancelled = true,
            Output::Record(record) => seen.outcomes.push(record.outcome().to_owned()),
            Output::ResponseHead(head) => seen.status = Some(head.status),
            Output::ResponseBody(bytes) => seen.at_client += str::from_utf8(bytes).unwrap(),
            Output::End(ending) => seen.ending = Some(ending),
            _ => {}
        }
    }
    assert!(exchange.has_ended() && seen.outcomes.len() == 1, "{seen:?}");
    seen
}

#[test]
fn a_reply_is_untouched_masked_or_stopped() {
    let events = chat::stream(["Say ", &CANARY[..7], &CANARY[7..]]);
    let open = run(CHECK_OFF, "Hi", &events, None);
    assert_eq!((open.at_client, open.ending), (events.concat(), Some(Ending::Complete)));

    let masked = run(MASK_CANARY, "Hi", &events, None);
    assert!(masked.at_client.contains("[REDACTED]") && !masked.at_client.contains("DEMO"));
    assert!(!masked.is_cancelled);

    let stopped = run(ABORT_CANARY, "Hi", &events, None);
    assert!(stopped.at_client.contains("content_filter") && !stopped.at_client.contains("DEMO"));
    assert!(stopped.is_cancelled);
}

#[test]
fn a_request_is_masked_or_never_reaches_the_server() {
    let ask = |rule| run(&format!("{rule}on = 'request'"), CANARY, &chat::stream(["Hi"]), None);
    assert!(run(CHECK_OFF, CANARY, &chat::stream(["Hi"]), None).at_server.contains(CANARY));
    assert!(ask(MASK_CANARY).at_server.contains(r#""content":"[REDACTED]""#));
    let refused = ask(ABORT_CANARY);
    assert_eq!((refused.status, refused.at_server.as_str()), (Some(422), ""));
}

#[test]
fn a_server_that_dies_in_a_secret_truncates_the_reply() {
    let events = [chat::token("Say "), chat::token(&CANARY[..7])];
    let seen = run(MASK_CANARY, "Hi", &events, Some(ServerEnd::Broken));
    assert!(seen.at_client.contains("Say") && !seen.at_client.contains("DEMO"));
    assert_eq!(seen.ending, Some(Ending::Truncated));
}
