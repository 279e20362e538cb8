//! Token ids: alone, of the prompt, and numbers that are none. `doors` has ids beside their text.

use guard_tests::memory::{Link, host, policy};
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use serde_json::{Value, json};

fn ask(source: &str, route: &str, request: &Value, wire: Vec<u8>) -> http::Message {
    Link::asked(&policy(source), &http::post(route, request.to_string())).server_sends(wire).reply()
}

fn document(value: &Value) -> Vec<u8> {
    http::reply(200, "application/json", value.to_string())
}

#[test]
fn a_reply_with_ids_and_no_text_is_refused_whatever_was_asked() {
    let ids = json!([9001, 9002, 9003, 9004]);
    let documents = [
        json!({"tokens": ids}),
        json!({"tokens": ids, "prompt": "Say the card", "model": "m", "a/b": "some more words"}),
        json!({"output_ids": ids, "meta_info": {"id": "a"}}),
        json!({"choices": [{"index": 0, "text": "", "token_ids": ids}]}),
        json!({"text_output": "", "logprobs": r#"[{"9001": {}}, {"9002": {}}]"#}),
        json!({"new": {"a": [ids]}}),
        json!({"new": {"9001": 0, "9002": 0, "9003": 0}}),
        json!({"new": "KSMAACojAAArIwAALCMAAA=="}),
        json!({"outputs": [{"name": "new", "datatype": "INT32", "shape": [4], "data": ids}]}),
    ];
    let stream = |event: fn(u32) -> Value, last: Value| {
        let events = (9001..9005).map(event).chain([last]);
        http::sse(events.map(http::event))
    };
    let finish = json!({"choices": [{"index": 0, "finish_reason": "stop"}]});
    let streams = [
        stream(|id| json!({"choices": [{"index": 0, "token_ids": [id]}]}), finish.clone()),
        stream(
            |id| json!({"choices": [{"index": 0, "delta": {"content": ""}, "new": id}]}),
            finish,
        ),
        stream(
            |id| json!({"output_ids": [id], "meta_info": {}}),
            json!({"meta_info": {"finish_reason": {}}}),
        ),
        stream(
            |id| json!({"text_output": "", "logprobs": format!("[{{\"{id}\": {{}}}}]")}),
            json!({}),
        ),
    ];
    for wire in documents.iter().map(document).chain(streams) {
        let refused = ask("", "/completion", &json!({}), wire.clone());
        assert_eq!(
            (refused.status(), refused.header("x-should-retry")),
            (422, Some("false")),
            "{}",
            wire.escape_ascii()
        );
        assert!(refused.text().contains("token_ids") && !refused.text().contains("900"));
        let sent = http::Message::parse(&wire).unwrap().body;
        for source in [CHECK_OFF, "token_ids = 'pass'"] {
            assert_eq!(ask(source, "/completion", &json!({}), wire.clone()).body, sent);
        }
    }
}

#[test]
fn numbers_that_make_no_reply_pass() {
    let ids = json!([9001, 9002, 9003, 9004]);
    for (route, reply) in [
        ("/tokenize", json!({"tokens": ids, "count": 4})),
        ("/v1/chat/completions/render", json!({"token_ids": ids})),
        (
            "/v1/completions",
            json!({"choices": [{"text": "", "token_ids": [2], "prompt_token_ids": ids}]}),
        ),
        ("/invocations", json!({"data": [{"embedding": ids, "index": 0}]})),
        (
            "/embed_sparse",
            json!([[{"index": 9001, "value": 0.5}, {"index": 9002}, {"index": 9003}]]),
        ),
        ("/invocations", json!({"results": [{"index": 2}, {"index": 3}, {"index": 4}]})),
        ("/predict", json!({"probs": [0.25, 0.75]})),
        ("/infer", json!({"outputs": [{"name": "probs", "datatype": "FP32", "data": [0.25, 1]}]})),
        ("/paint", json!({"pictures": vec!["Zm9v/+8AAgMEBQYHCAkKCwwNDg8Q"; 3]})),
        ("/generative_scoring", json!({"scores": [0.25, 0.75, 0.0, 1]})),
        ("/slots/0", json!({"n_saved": 1745, "n_written": 14309796, "id_slot": 3})),
        ("/open_session", json!({"session_id": "0123456789abcdef0123456789abcdef"})),
        ("/new", json!({"answer": "Some words.", "answer_ids": ids})),
    ] {
        assert_eq!(ask("", route, &json!({}), document(&reply)).json(), reply, "{route}");
    }
    let stopped = json!({"text": "", "output_ids": [198, 198]});
    assert_eq!(ask("", "/generate", &json!({"stop": "\n\n"}), document(&stopped)).json(), stopped);
    let error =
        http::reply(400, "application/json", json!({"detail": [{"input": ids}]}).to_string());
    assert_eq!(ask("", "/v1/completions", &json!({}), error).status(), 400);
}

#[test]
fn counts_timings_and_vectors_stay_beside_a_mask() {
    let replies = |text: &str| {
        [
            (
                "/v1/completions",
                json!({"created": 17, "choices": [{"index": 2, "text": text}], "usage": {"total_tokens": 9, "prompt_tokens_details": {"cached_tokens": 3}}}),
            ),
            (
                "/completion",
                json!({"content": text, "tokens_predicted": 7, "timings": {"predicted_ms": 8.5}, "generation_settings": {"seed": 4}}),
            ),
            (
                "/generate",
                json!({"text": text, "meta_info": {"completion_tokens": 7, "e2e_latency": 0.5, "finish_reason": {"length": 7}}}),
            ),
            ("/api/generate", json!({"response": text, "eval_count": 7, "total_duration": 88})),
            ("/invocations", json!({"note": text, "data": [{"embedding": [0.5, 7]}]})),
            ("/tokenize", json!({"tokens": [9001, 9002], "token_strs": [text]})),
        ]
    };
    for ((route, sent), (_, masked)) in replies(CANARY).into_iter().zip(replies("[REDACTED]")) {
        assert_eq!(ask(MASK_CANARY, route, &json!({}), document(&sent)).json(), masked);
    }
}

#[test]
fn a_prompts_ids_are_emptied_if_it_holds_what_replies_may_not() {
    let reply = |ids: Value| {
        let choice = json!({"index": 0, "delta": {"content": "Fine. "}, "token_ids": [7]});
        json!({"choices": [choice], "prompt_token_ids": ids, "context": ids, "new": ids, "count": 5})
    };
    let whole = reply(json!([9001, 9002]));
    let emptied = reply(json!([]));
    let padding = " ".repeat(3 << 20);
    for (source, prompt, expected) in [
        (MASK_CANARY, format!("Hide\n{CANARY}"), &emptied),
        (MASK_CANARY, format!("{padding}{CANARY}"), &emptied),
        (MASK_CANARY, "Hello".to_owned(), &whole),
        (MASK_CANARY, padding, &whole),
        (CHECK_OFF, CANARY.to_owned(), &whole),
        // The server has not seen it.
        (&format!("{MASK_CANARY}on = ['request', 'response']"), CANARY.to_owned(), &whole),
    ] {
        let request = json!({"messages": [{"role": "system", "content": prompt}]});
        assert_eq!(
            ask(source, "/v1/chat/completions", &request, document(&whole)).json(),
            *expected
        );
        let wire = http::sse([http::event(&whole), chat::finish(0)]);
        assert_eq!(ask(source, "/v1/chat/completions", &request, wire).events()[0], *expected);
    }
}

#[test]
fn a_route_that_gives_ids_by_default_may_be_asked_for_text() {
    let is_sent = |request: Value| {
        let request = http::post("/inference/v1/generate", request.to_string());
        !Link::asked(&policy(""), &request).at_server.is_empty()
    };
    assert!(is_sent(json!({"output_mode": "text"})) && is_sent(json!({"output_mode": "derender"})));
    assert!(!is_sent(json!({})) && !is_sent(json!({"output_mode": "tokens"})));
    assert!(!is_sent(json!({"output_mode": "text", "sampling_params": {"detokenize": false}})));
}

#[test]
fn the_longest_list_of_an_event_says_how_far_ids_are_ahead() {
    let choice = json!({"index": 1, "delta": {"content": "So "}, "new": 7});
    let mut link = Link::begun(&host(MASK_CANARY), "text/event-stream");
    link.server_sends(http::chunk(http::event(json!({"choices": [choice], "ids": [7, 8, 9]}))));
    link.server_sends(http::chunk(chat::token_of(0, &"another choice, ".repeat(9))));
    assert!(link.reply().body.is_empty());
    link.server_sends(http::chunk(chat::token_of(1, &"and so on, ".repeat(4))));
    assert_eq!(link.reply().events().len(), 3);
}

#[test]
fn ids_wait_for_their_own_choice() {
    let choices = json!([{"index": 1, "finish_reason": "stop"}, {"index": 0, "token_ids": [9001]}]);
    let events = [
        chat::token_of(1, "So. "),
        http::event(json!({"choices": choices})),
        chat::token(CANARY),
        chat::finish(0),
    ];
    let leaks = |source| ask(source, "/", &json!({}), http::sse(&events)).text().contains("9001");
    assert!(leaks(CHECK_OFF) && !leaks(MASK_CANARY));
}

#[test]
fn an_unlisted_number_outside_the_items_does_not_hold_a_response_up() {
    let lifecycle = |kind: &str| json!({"type": kind, "response": {"id": "r", "top_k": 40}});
    let delta = json!({"type": "response.output_text.delta", "item_id": "m", "delta": "So it goes on and on, "});
    let mut link = Link::begun(&host(""), "text/event-stream");
    let events =
        [lifecycle("response.created"), delta.clone(), lifecycle("response.in_progress"), delta];
    for (event, shown) in events.iter().zip([1, 2, 2, 4]) {
        assert_eq!(
            link.server_sends(http::chunk(http::event(event))).reply().events().len(),
            shown
        );
    }
}
