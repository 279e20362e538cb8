//! What each dialect needs beyond keeping the canary in: replays, endings, and texts that repeat.

use std::path::Path;

use guard_tests::memory::{Link, policy, relay};
use guard_tests::oracle::Readings;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use serde_json::{Value, json};

fn data(events: impl IntoIterator<Item = Value>) -> Vec<String> {
    events.into_iter().map(http::event).collect()
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// Replays the project's recordings, and the public ones if they are there.
#[test]
fn recordings_keep_their_bytes_unless_they_hold_a_card() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let public = guard_tests::further_data().join("streams").read_dir().into_iter().flatten();
    let fixtures = root.join("fixtures/streams").read_dir().unwrap();
    let off = policy(CHECK_OFF);
    let defaults = policy("");
    let mut replayed = 0;
    let holding = ["window", "sentence", "buffer"].map(|contract| {
        policy(&format!("release.contract = '{contract}'\ntools.validate = false"))
    });
    for path in fixtures.chain(public).map(|entry| entry.unwrap().path()) {
        let content_type = match path.extension().unwrap().to_str().unwrap() {
            "sse" => "text/event-stream",
            "ndjson" => "application/x-ndjson",
            _ => continue,
        };
        let body = std::fs::read(&path).unwrap();
        let name = path.file_name().unwrap().display();
        let has_card =
            name.to_string().starts_with("llamacpp-") || name.to_string().contains("card");
        let mut masked = None;
        for size in [1, 2, 3, 7, 64, 1000, usize::MAX] {
            let wire = http::chunked(content_type, body.chunks(size));
            let reply = relay(&off, &wire);
            assert!(reply.is_complete && reply.body == body, "{name} in chunks of {size}");
            let reply = relay(&defaults, &wire);
            assert!(reply.is_complete, "{name}");
            assert_eq!(reply.body != body, has_card, "{name}");
            assert_eq!(reply.text().contains("[REDACTED]"), has_card, "{name}");
            assert!(*masked.get_or_insert(reply.body.clone()) == reply.body, "{name}");
        }
        for held in &holding {
            let reply = relay(held, &http::chunked(content_type, body.chunks(64)));
            let unheld = relay(&defaults, &http::chunked(content_type, [&body]));
            let is_alike =
                Readings::of(&reply).is_same_but_for_token_echoes(&Readings::of(&unheld));
            assert!(reply.is_complete && is_alike && (has_card || reply.body == body), "{name}");
        }
        replayed += 1;
    }
    assert!(replayed >= 4, "{replayed}");
}

#[test]
fn a_surrogate_pair_may_be_split_across_two_events() {
    let events = chat::stream(["a @", "# b"]);
    let events = events.iter().map(|event| event.replace('@', r"\ud83d").replace('#', r"\ude00"));
    let body: String = events.collect();
    for source in [CHECK_OFF, "", "[[rule]]\nliterals = '😁'"] {
        assert_eq!(relay(&policy(source), &http::sse([&body])).text(), body);
    }
    let masked = relay(&policy("[[rule]]\nliterals = '😀'"), &http::sse([&body]));
    assert_eq!(masked.content(), "a [REDACTED] b");
}

#[test]
fn overlapping_rules_hide_the_whole_span() {
    let policy = policy("[[rule]]\nliterals = '4455-6677'\n[[rule]]\nliterals = '6677-8899'");
    for size in 1..27 {
        let wire = http::sse(chat::stream(chat::pieces("Ref 4455-6677-8899, thanks", size)));
        assert_eq!(relay(&policy, &wire).content(), "Ref [REDACTED], thanks");
    }
}

#[test]
fn tool_arguments_still_parse_after_masking() {
    let policy = policy("[[rule]]\nliterals = ['a\"b\\c', 'x\",\"y']");
    let arguments = r#"{"n": 4111111111111111, "q": "1 a\"b\\c 2", "l": ["x","y"], "k": 12.5}"#;
    let expected = json!({"n": "[REDACTED]", "q": "1 [REDACTED] 2", "l": ["[REDACTED]", "[REDACTED]"], "k": 12.5});
    for size in 1..arguments.len() {
        let call = |piece| json!({"index": 0, "delta": {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}});
        let events = chat::pieces(arguments, size).into_iter().map(call).map(chat::chunk);
        let reply = relay(&policy, &http::sse(events.chain([chat::finish(0)])));
        let masked = joined(&reply.events(), "/choices/0/delta/tool_calls/0/function/arguments");
        assert_eq!(serde_json::from_str::<Value>(&masked).unwrap(), expected, "{masked}");
    }
}

#[test]
fn ids_wait_for_the_text_that_a_stop_string_keeps_back() {
    // The server shows its text eight bytes late, and each id at once.
    let text = format!("a long and harmless start, then {CANARY} and more");
    let events = (0..text.len() + 8).map(|at| {
        let shown = at.checked_sub(8).map_or("", |at| &text[at..=at]);
        let ids: Vec<_> = text.bytes().skip(at).take(1).collect();
        chat::chunk(json!({"index": 0, "delta": {"content": shown}, "token_ids": ids}))
    });
    let wire = http::sse(events.chain([chat::finish(0)]));
    let spelled = |source| {
        let request = http::post("/v1/chat/completions", r#"{"stop":["123456789"]}"#);
        let events = Link::asked(&policy(source), &request).server_sends(&wire).reply().events();
        let ids = events.iter().filter_map(|event| event["choices"][0]["token_ids"][0].as_u64());
        ids.map(|id| id as u8 as char).collect::<String>()
    };
    assert_eq!(spelled(CHECK_OFF), text);
    assert_eq!(spelled(""), text);
    assert!(!spelled(MASK_CANARY).contains(char::is_uppercase));
}

#[test]
fn a_cumulative_stream_is_counted_by_its_new_text() {
    let text = "one more word, ".repeat(400);
    let event = |text: &str| json!({"text": text, "meta_info": {}});
    let limit = policy("[limits]\nresponse_bytes = '50KB'");
    let cumulative = data((5..=text.len()).step_by(5).map(|end| event(&text[..end])));
    assert!(cumulative.concat().len() > 3_000_000);
    assert!(relay(&limit, &http::sse(&cumulative)).text() == cumulative.concat());

    let deltas = data((0..20).map(|round| event(&format!("{round} {text}"))));
    assert!(relay(&limit, &http::sse(deltas)).text().contains("limits.response_bytes"));
}

#[test]
fn deltas_that_look_cumulative_hide_nothing() {
    let digits = ["4", "1", "11", "111", "1111", "1", "1111", " end"];
    let events = data(digits.map(|text| json!({"text": text, "meta_info": {}})));
    let text = |source| joined(&relay(&policy(source), &http::sse(&events)).events(), "/text");
    assert_eq!(text(""), "[REDACTED] end");
    assert_eq!(text(CHECK_OFF), "4111111111111111 end");
}

#[test]
fn a_stream_in_an_unknown_shape_is_refused_or_scanned_and_recorded_either_way() {
    let wire = http::sse(data([json!({"piece": "hello"})]));
    for (source, status) in [("", 502), ("unknown_streams = 'scan'", 200), (CHECK_OFF, 200)] {
        let mut link = Link::asked(&policy(source), &http::chat_request());
        assert_eq!(link.server_sends(&wire).reply().status(), status);
        assert!(link.log.contains("a stream in an unknown format"), "{}", link.log);
    }
}

#[test]
fn each_dialect_has_its_own_polite_ending_and_a_reset_instead() {
    const MESSAGE: &str = "I cannot go on.";
    type Delta = fn(&str) -> Value;
    let dialects: [(Delta, &str, &str); 9] = [
        (
            |t| json!({"choices": [{"index": 0, "delta": {"content": t}}]}),
            "/choices/0/finish_reason",
            "content_filter",
        ),
        (
            |t| json!({"type": "response.output_text.delta", "delta": t}),
            "/response/incomplete_details/reason",
            "content_filter",
        ),
        (
            |t| json!({"type": "content_block_delta", "index": 0, "delta": {"text": t}}),
            "/delta/stop_reason",
            "refusal",
        ),
        (
            |t| json!({"type": "content-delta", "delta": {"message": {"content": {"text": t}}}}),
            "/delta/error",
            "content_filter",
        ),
        (|t| json!({"response": t, "done": false}), "/done_reason", "content_filter"),
        (|t| json!({"token": {"text": t}}), "/error_type", "generation"),
        (|t| json!({"text": t, "meta_info": {}}), "/error/type", "content_filter"),
        (|t| json!({"content": t, "stop": false}), "/error/type", "content_filter"),
        (|t| json!({"text_output": t}), "/error", MESSAGE),
    ];
    let polite = policy(&format!("[abort]\nmessage = '{MESSAGE}'\n{ABORT_CANARY}"));
    let resets = policy(&format!("[abort]\nclient = 'reset'\n{ABORT_CANARY}"));
    for (delta, pointer, ending) in dialects {
        let wire = http::sse(data(["so ", "then ", CANARY].map(delta)));
        let reply = relay(&polite, &wire);
        assert!(reply.is_complete && reply.text().contains(MESSAGE), "{}", reply.text());
        assert_eq!(joined(&reply.events(), pointer), ending);

        let mut link = Link::asked(&resets, &http::chat_request());
        let reply = link.server_sends(&wire).reply();
        assert!(!reply.is_complete && !reply.text().contains("DEMO"));
        assert_eq!(link.commands.last(), Some(&guard_engine::Command::ResetClient));
    }
}

#[test]
fn a_failed_response_does_not_repeat_the_tail_that_was_dropped() {
    let events = data([
        json!({"type": "response.output_text.delta", "delta": "say "}),
        json!({"type": "response.output_text.delta", "delta": "DEMO_CAN"}),
        json!({"type": "response.failed", "response": {"output": [{"text": "say DEMO_CAN"}]}}),
    ]);
    let received = |source| relay(&policy(source), &http::sse(&events)).text();
    assert!(received(CHECK_OFF).contains("DEMO_CAN"));
    let guarded = received(MASK_CANARY);
    assert!(guarded.contains("response.failed") && !guarded.contains("DEM"), "{guarded}");
}
