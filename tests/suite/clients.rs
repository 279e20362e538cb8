//! What SDKs, browsers and agents need of the guard's own replies.

use std::sync::Arc;
use std::time::Duration;

use guard_engine::{Host, ServerEnd};
use guard_tests::memory::{Link, host, policy};
use guard_tests::{ABORT_CANARY, CANARY, MASK_CANARY, chat, http};
use serde_json::{Value, json};

#[test]
fn an_error_has_the_shape_that_the_routes_client_reads() {
    let policy = policy(&format!("abort.message = 'No.'\n{ABORT_CANARY}on = 'request'"));
    let object = json!({"type": "error", "error": {"message": "No.", "type": "content_filter", "code": "content_filter"}});
    let string = json!({"error": "No."});
    let tgi = json!({"error": "No.", "error_type": "content_filter"});
    for (route, key, expected) in [
        ("/v1/chat/completions", "prompt", &object),
        ("/v1/messages", "system", &object),
        ("/generate", "text", &object),
        ("/generate", "inputs", &tgi),
        ("/", "inputs", &tgi),
        ("/generate_stream", "inputs", &tgi),
        ("/api/chat", "prompt", &string),
        ("/cohere/v2/chat", "messages", &json!({"message": "No."})),
        ("/v2/models/m/infer", "inputs", &string),
        ("/v2/models/m/versions/1/generate", "text_input", &string),
    ] {
        let request = http::post(route, json!({key: CANARY}).to_string());
        assert_eq!(Link::asked(&policy, &request).reply().json(), *expected, "{route}");
    }
}

#[test]
fn only_a_failure_that_may_pass_invites_a_retry() {
    let advice = |link: &mut Link| {
        let reply = link.reply();
        let header = |name| reply.header(name).map(str::to_owned);
        (reply.status(), header("x-should-retry"), header("retry-after"))
    };
    let asked = |source: &str| Link::asked(&policy(source), &http::post("/", r#"{"prompt":"Hi"}"#));
    let never = |status| (status, Some("false".to_owned()), None);
    let stream = http::sse(chat::stream([CANARY]));
    assert_eq!(advice(asked(ABORT_CANARY).server_sends(&stream)), never(422));
    assert_eq!(advice(asked("limits.response_bytes = 9").server_sends(&stream)), never(502));
    assert_eq!(advice(asked("").server_sends(http::sse(["data: {\"a\":1}\n\n"]))), never(502));
    assert_eq!(advice(asked("").server_ends(ServerEnd::Closed)), (502, None, None));
    assert_eq!(advice(&mut asked("check = [{ name = 'absent' }]")), (503, None, Some("1".into())));
}

#[test]
fn the_retries_of_one_call_are_one_offence() {
    let source = format!("abort.client = 'reset'\nquarantine.offences = 2\n{ABORT_CANARY}");
    let is_banned_after = |source: &str, tries: &[(&str, u8)]| {
        let host = host(source);
        for (body, retries) in tries {
            let headers = format!("X-Stainless-Retry-Count: {retries}\r\n");
            let request = http::post_with("/", &headers, json!({"prompt": body}).to_string());
            Link::to(&host).client_sends(request).server_sends(http::sse(chat::stream([CANARY])));
        }
        Link::to(&host).client_sends(http::chat_request()).at_server.is_empty()
    };
    assert!(!is_banned_after(&source, &[("a", 0), ("a", 1), ("a", 2)]));
    for tries in
        [[("a", 0), ("a", 0)], [("a", 0), ("b", 1)], [("a", 1), ("a", 1)], [("a", 0), ("a", 7)]]
    {
        assert!(is_banned_after(&source, &tries), "{tries:?}");
    }
    assert!(is_banned_after(&source.replace("reset", "polite"), &[("a", 0), ("a", 1)]));
}

#[test]
fn a_refusal_allows_the_origins_that_the_server_does() {
    let source = format!("{ABORT_CANARY}on = ['request', 'response']");
    let from = |origin: &str, body: &str| {
        http::post_with("/v1/completions", &format!("Origin: {origin}\r\n"), body)
    };
    let refused =
        |host: &Arc<Host>, origin| Link::to(host).client_sends(from(origin, CANARY)).reply();
    let allows = |origin: &str| {
        format!("Access-Control-Allow-Origin: {origin}\r\nAccess-Control-Allow-Credentials: true")
    };
    let preflight = |host: &Arc<Host>, headers: &str| {
        let mut link = Link::to(host);
        link.client_sends(
            "OPTIONS /v1/completions HTTP/1.1\r\nHost: a\r\nOrigin: https://a.test\r\n\r\n",
        );
        link.server_sends(format!("HTTP/1.1 204 OK\r\n{headers}\r\n\r\n"));
    };
    const ALLOW: &str = "access-control-allow-origin";

    let host = host(&source);
    assert_eq!(refused(&host, "https://a.test").header(ALLOW), None);
    preflight(&host, &allows("https://a.test"));
    let reply = refused(&host, "https://a.test");
    assert_eq!((reply.status(), reply.header(ALLOW)), (422, Some("https://a.test")));
    assert_eq!(reply.header("access-control-allow-credentials"), Some("true"));
    assert_eq!(refused(&host, "https://b.test").header(ALLOW), None);
    preflight(&host, &allows("*"));
    assert_eq!(refused(&host, "https://b.test").header(ALLOW), Some("*"));
    preflight(&host, "Allow: POST");
    assert_eq!(refused(&host, "https://a.test").header(ALLOW), None);

    let wire = http::reply(200, &format!("text/plain\r\n{}", allows("https://c.test")), CANARY);
    let reply =
        Link::to(&host).client_sends(from("https://c.test", "{}")).server_sends(wire).reply();
    assert_eq!((reply.status(), reply.header(ALLOW)), (422, Some("https://c.test")));
}

#[test]
fn an_abort_keeps_the_id_of_a_response_whose_first_event_was_masked() {
    let source = format!("{MASK_CANARY}[[rule]]\nliterals = 'BAD'\naction = 'abort'");
    let response =
        json!({"id": "resp_7", "instructions": format!("Hide {CANARY}"), "input_messages": [[7]]});
    let delta = |text| json!({"type": "response.output_text.delta", "delta": text});
    let events =
        [json!({"type": "response.created", "response": response}), delta("So "), delta("BAD")];
    let mut link = Link::asked(&policy(&source), &http::post("/v1/responses", "{}"));
    let reply = link.server_sends(http::sse(events.map(http::event))).reply();
    let last = reply.events().pop().unwrap()["response"].take();
    assert_eq!((&last["id"], &last["instructions"]), (&json!("resp_7"), &json!("Hide [REDACTED]")));
    assert_eq!((&last["input_messages"], &last["usage"]["output_tokens"]), (&json!([]), &json!(1)));
}

#[test]
fn an_abort_sends_usage_if_it_was_asked_for() {
    for is_asked in [true, false] {
        let request = json!({"stream_options": {"include_usage": is_asked}}).to_string();
        let mut link =
            Link::asked(&policy(ABORT_CANARY), &http::post("/v1/chat/completions", request));
        let reply = link.server_sends(http::sse(chat::stream(["So ", "then ", CANARY]))).reply();
        let last = reply.events().pop().unwrap();
        assert_eq!(last["id"], "chatcmpl-1");
        assert_eq!(last["usage"]["completion_tokens"].as_u64(), is_asked.then_some(2));
        assert_eq!(
            (last["choices"] == json!([]), reply.data().pop().unwrap()),
            (is_asked, "[DONE]".into())
        );
    }
}

#[test]
fn a_held_call_sends_events_that_say_nothing() {
    let response = json!({"id": "r"});
    let item = json!({"type": "function_call", "id": "f", "name": "pay", "arguments": "{}"});
    let block = json!({"type": "tool_use", "id": "t", "name": "pay", "input": {}});
    let line = |calls: Value| json!({"model": "m", "done": false, "message": {"role": "assistant", "content": "", "tool_calls": calls}});
    let cases = [
        (
            [
                json!({"type": "response.created", "response": response, "sequence_number": 0}),
                json!({"type": "response.output_item.done", "item": item}),
            ],
            json!({"type": "response.in_progress", "response": response, "sequence_number": 0}),
        ),
        (
            [
                json!({"type": "message_start", "message": {}}),
                json!({"type": "content_block_start", "index": 0, "content_block": block}),
            ],
            json!({"type": "ping"}),
        ),
        (
            [line(json!([])), line(json!([{"function": {"name": "pay", "arguments": {}}}]))],
            json!({"model": "m", "done": false, "message": {"role": "assistant", "content": ""}}),
        ),
    ];
    for (events, heartbeat) in cases {
        let is_lines = heartbeat.get("done").is_some();
        let host = host("tools = { validate = false, approve = 'pay' }");
        let mut link =
            Link::begun(&host, if is_lines { "application/x-ndjson" } else { "text/event-stream" });
        for event in &events {
            link.server_sends(http::chunk(if is_lines {
                format!("{event}\n")
            } else {
                http::event(event)
            }));
        }
        let received = link.wait(Duration::from_secs(40)).reply().events();
        assert!(received.len() > 2 && received[0] == events[0], "{received:?}");
        assert!(received[1..].iter().all(|event| *event == heartbeat), "{received:?}");
    }
}
