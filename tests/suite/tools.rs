//! Tool calls, in every dialect.

use std::time::Duration;

use guard_engine::Policy;
use guard_tests::memory::{Link, policy};
use guard_tests::{chat, http};
use serde_json::{Value, json};

const IBAN: &str = "DE89370400440532013000";
const VALIDATE: &str = "[tools]\nvalidate = true\n";

fn request() -> Vec<u8> {
    let properties = json!({"amount": {"type": "integer"}, "iban": {"type": "string"}});
    let schema = json!({"type": "object", "required": ["amount"], "properties": properties});
    let tools = json!([
        {"type": "function", "function": {"name": "pay", "parameters": schema}},
        {"name": "refund", "input_schema": schema},
        {"type": "function", "name": "remote", "parameters": {"$ref": "http://127.0.0.1:9/a.json"}},
        {"type": "function", "name": "older", "parameters": {"properties": {"amount": {"items": [{"type": "number"}]}}}},
        {"type": "function", "name": "looping", "parameters": {"$ref": "#"}},
    ]);
    http::post(
        "/v1/chat/completions",
        json!({"messages": [{"content": "hi"}], "tools": tools}).to_string(),
    )
}

fn piece(index: usize, function: Value) -> String {
    chat::chunk(
        json!({"index": 0, "delta": {"tool_calls": [{"index": index, "function": function}]}}),
    )
}

fn pieces(index: usize, name: &str, arguments: &str) -> Vec<String> {
    let rest =
        chat::pieces(arguments, 7).into_iter().map(|text| piece(index, json!({"arguments": text})));
    [piece(index, json!({"name": name}))].into_iter().chain(rest).collect()
}

/// Returns one call as each dialect sends it.
pub(crate) fn replies(name: &str, arguments: &str) -> Vec<(&'static str, Vec<u8>)> {
    let sse = |events: Vec<Value>| http::sse(events.iter().map(http::event));
    let document = |value: Value| http::reply(200, "application/json", value.to_string());
    let deltas =
        |event: fn(String) -> Value| chat::pieces(arguments, 7).into_iter().map(event).collect();
    let item = |arguments| json!({"type": "function_call", "id": "fc", "name": name, "arguments": arguments});
    let mut replies = vec![
        ("chat", http::sse([pieces(0, name, arguments), chat::stream::<&str>([])].concat())),
        ("chat, whole", document(json!({"choices": [{"message": {"tool_calls": [{"function": {"arguments": arguments, "name": name}}]}}]}))),
        ("messages", sse([
            vec![json!({"type": "message_start", "message": {}}), json!({"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "t", "name": name, "input": {}}})],
            deltas(|text| json!({"type": "content_block_delta", "index": 0, "delta": {"partial_json": text}})),
            vec![json!({"type": "content_block_stop", "index": 0}), json!({"type": "message_stop"})],
        ].concat())),
        ("responses", sse([
            vec![json!({"type": "response.created", "response": {}}), json!({"type": "response.output_item.added", "item": item("")})],
            deltas(|text| json!({"type": "response.function_call_arguments.delta", "item_id": "fc", "delta": text})),
            vec![
                json!({"type": "response.function_call_arguments.done", "item_id": "fc", "arguments": arguments}),
                json!({"type": "response.output_item.done", "item": item(arguments)}),
                json!({"type": "response.completed", "response": {"output": [item(arguments)]}}),
            ],
        ].concat())),
        ("cohere", sse([
            vec![json!({"type": "message-start"}), json!({"type": "tool-call-start", "index": 0, "delta": {"message": {"tool_calls": {"id": "t", "function": {"name": name}}}}})],
            deltas(|text| json!({"type": "tool-call-delta", "index": 0, "delta": {"message": {"tool_calls": {"function": {"arguments": text}}}}})),
            vec![json!({"type": "tool-call-end", "index": 0}), json!({"type": "message-end"})],
        ].concat())),
        ("cohere, whole", document(json!({"message": {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}}))),
        ("responses, whole", document(json!({"object": "response", "output": [item(arguments)]}))),
    ];
    if let Ok(value) = serde_json::from_str::<Value>(arguments).map(|value| value.to_string())
        && value == arguments
    {
        let value: Value = serde_json::from_str(&value).unwrap();
        let line = json!({"message": {"tool_calls": [{"function": {"name": name, "arguments": value}}]}, "done": true});
        replies.push(("ollama", http::chunked("application/x-ndjson", [format!("{line}\n")])));
        replies.push(("messages, whole", document(json!({"type": "message", "content": [{"type": "tool_use", "name": name, "input": value}]}))));
    }
    replies
}

/// Returns the arguments that have been streamed, and then the whole reply.
pub(crate) fn received(link: &Link) -> String {
    let events = link.reply().events();
    let paths = [
        "/choices/0/delta/tool_calls/0/function/arguments",
        "/delta/partial_json",
        "/delta",
        "/delta/message/tool_calls/function/arguments",
    ];
    let joined: String = events
        .iter()
        .flat_map(|event| paths.iter().filter_map(|path| event.pointer(path)?.as_str()))
        .collect();
    format!("{joined} {}", link.reply().text())
}

/// Returns each dialect's reply as it is received, with the reason why it was ended.
fn run(source: &str, name: &str, arguments: &str) -> Vec<(String, Value)> {
    let schema = br#"{"properties": {"amount": {"maximum": 100}}}"#;
    let policy = std::sync::Arc::new(Policy::parse(source, |_| Ok(schema.to_vec())).unwrap());
    let each = |(dialect, wire): (&str, Vec<u8>)| {
        let mut link = Link::asked(&policy, &request());
        link.server_trickles(&wire, 50);
        assert!(link.reply().is_complete, "{dialect}");
        (format!("{dialect}: {}", received(&link)), link.record()["cause"].clone())
    };
    replies(name, arguments).into_iter().map(each).collect()
}

#[test]
fn a_call_that_fails_never_shows_and_one_that_passes_is_untouched() {
    let policy_schema = format!("{VALIDATE}schemas = {{ pay = 'pay.json' }}");
    for (source, name, arguments, cause) in [
        (VALIDATE, "pay", r#"{"amount":5}"#, None),
        (VALIDATE, "refund", r#"{"amount":5}"#, None),
        (VALIDATE, "pay", r#"{"amount":"five"}"#, Some("do not fit")),
        (VALIDATE, "pay", "", Some("do not fit")),
        (VALIDATE, "pay", r#"{"amount":5"#, Some("not one JSON value")),
        (VALIDATE, "pay", r#"{"amount":"x","amount":5}"#, Some("distinct keys")),
        (VALIDATE, "older", r#"{"amount":[1]}"#, None),
        (VALIDATE, "older", r#"{"amount":["x"]}"#, Some("do not fit")),
        (VALIDATE, "wipe", "{}", Some("does not declare")),
        (VALIDATE, "remote", "{}", Some("outside itself")),
        // Masking turns the integer into a string.
        (VALIDATE, "pay", r#"{"amount":4111111111111111}"#, Some("after masking")),
        ("[tools]\nallow = 'ref*'", "pay", r#"{"amount":5}"#, Some("does not allow")),
        ("[tools]\nallow = 'ref*'", "refund", r#"{"amount":5}"#, None),
        ("[tools]\ndeny = ['PAY']", "pay", r#"{"amount":5}"#, Some("does not allow")),
        (&policy_schema, "pay", r#"{"amount":500}"#, Some("do not fit")),
        (&policy_schema, "pay", r#"{"amount":50}"#, None),
        (&policy_schema, "refund", r#"{"amount":500}"#, None),
    ] {
        for ((received, found), (unguarded, _)) in
            run(source, name, arguments).into_iter().zip(run("defaults = false", name, arguments))
        {
            assert!(unguarded.contains(&format!("\"{name}\"")));
            match cause {
                None => assert_eq!(received, unguarded),
                Some(cause) => {
                    assert!(
                        found.as_str().is_some_and(|found| found.contains(cause)),
                        "{found} for {received}"
                    );
                    assert!(
                        !received.contains(&format!("\"{name}\"")) && !received.contains("amount"),
                        "{received}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_schema_that_refers_to_itself_and_deep_arguments_are_survived() {
    assert_eq!(run(VALIDATE, "looping", "{}").len(), 9);
    let mut link = Link::asked(&policy(VALIDATE), &request());
    link.server_sends(http::sse(pieces(0, "pay", &"[".repeat(200))));
    assert!(link.reply().text().contains("nested deeper than 128"));
}

#[test]
fn a_masked_call_is_passed_refused_or_exempt_by_policy() {
    let exempt = format!(
        "{VALIDATE}when_masked = 'refuse'\n[[tools.exempt]]\ntool = 'pay'\nargument = 'iban'\nrule = 'iban'"
    );
    let to = |key| format!(r#"{{"amount":5,"{key}":"{IBAN}"}}"#);
    for (received, cause) in run(VALIDATE, "pay", &to("iban")) {
        assert!(
            cause.is_null() && received.contains("[REDACTED]") && !received.contains(IBAN),
            "{received}"
        );
    }
    for (received, cause) in run(&exempt, "pay", &to("iban")) {
        assert!(
            cause.is_null() && received.contains(IBAN) && !received.contains("REDACTED"),
            "{received}"
        );
    }
    let nested = format!(r#"{{"amount":5,"iban":"x","memo":{{"iban":"{IBAN}"}}}}"#);
    let another_rule = r#"{"amount":5,"iban":"4111111111111111"}"#.to_owned();
    for (name, arguments) in
        [("pay", to("memo")), ("refund", to("iban")), ("pay", nested), ("pay", another_rule)]
    {
        for (received, cause) in run(&exempt, name, &arguments) {
            assert!(
                cause == "masking would alter a tool call's arguments"
                    && !received.contains("amount"),
                "{received}"
            );
        }
    }
}

#[test]
fn parallel_calls_are_judged_one_by_one_even_when_they_interleave() {
    let good = pieces(0, "pay", r#"{"amount":5}"#);
    let bad = pieces(1, "refund", r#"{"amount":"x"}"#);
    let mut link = Link::asked(&policy(VALIDATE), &request());
    link.server_sends(http::sse([good.clone(), bad, chat::stream::<&str>([])].concat()));
    assert!(
        link.reply().text().starts_with(&good.concat()) && !link.reply().text().contains("refund")
    );
    assert_eq!(link.reply().finish_reasons(0), ["content_filter"]);

    let other = pieces(1, "refund", r#"{"amount":6}"#);
    let mixed = good.iter().zip(&other).flat_map(|(a, b)| [a.clone(), b.clone()]);
    let events: Vec<_> = mixed.chain(chat::stream::<&str>([])).collect();
    assert_eq!(
        Link::asked(&policy(VALIDATE), &request()).server_sends(http::sse(&events)).reply().text(),
        events.concat()
    );
}

#[test]
fn a_slow_call_trips_no_idle_limit_and_its_client_is_kept_alive() {
    let policy =
        policy(&format!("{VALIDATE}[limits]\nserver_idle_ms = 2000\nclient_idle_ms = 2000"));
    let mut link = Link::asked(&policy, &request());
    link.server_sends(http::SSE_HEAD);
    let events = pieces(0, "pay", r#"{"amount":5,"iban":"a b c d e f"}"#);
    for event in &events {
        link.server_sends(http::chunk(event)).wait(Duration::from_secs(1));
    }
    let nothing = json!([{"index": 0, "delta": {}, "finish_reason": null}]);
    let heartbeats = link.reply().events();
    assert_eq!((events.len(), heartbeats.len()), (6, 5));
    assert!(
        heartbeats.iter().all(|event| event["choices"] == nothing && event["id"] == "chatcmpl-1")
    );
    assert!(
        link.server_finishes().reply().is_complete
            && link.reply().text().contains(&events.concat())
    );

    let mut silent = Link::asked(&policy, &request());
    assert!(silent.wait(Duration::from_secs(2)).reply().text().contains("server_idle_ms"));
}

#[test]
fn a_call_that_has_left_counts_as_delivered() {
    let line = |name| {
        format!(
            "{}\n",
            json!({"message": {"tool_calls": [{"function": {"name": name, "arguments": {"amount": 1}}}]}, "done": false})
        )
    };
    let mut link = Link::asked(&policy(VALIDATE), &request());
    link.server_sends(http::chunked("application/x-ndjson", ["pay", "wipe"].map(line)));
    assert_eq!(link.record()["outcome"], "partially_delivered");
}

#[test]
fn a_marked_call_waits_for_its_own_approval_until_its_time_is_up() {
    let source = format!("{VALIDATE}approve = 'pay'\napprove_ms = 5000");
    let held = |name| {
        let mut link = Link::asked(&policy(&source), &request());
        link.server_sends(&replies(name, r#"{"amount":5}"#)[0].1);
        link
    };
    let is_shown = |link: &Link| link.reply().text().contains("amoun");
    assert!(is_shown(&held("refund")));
    for (answer, cause) in
        [(Some(true), None), (Some(false), Some("denied")), (None, Some("approv"))]
    {
        let mut link = held("pay");
        let [hold] = link.holds().try_into().unwrap();
        assert_eq!((&*hold.tool, &*hold.arguments, hold.id.len()), ("pay", r#"{"amount":5}"#, 12));
        link.wait(Duration::from_millis(4999));
        assert!(!link.decide("another", true) && !is_shown(&link) && link.records.is_empty());
        match answer {
            Some(approves) => assert!(link.decide(&hold.id, approves)),
            None => assert!(!link.wait(Duration::from_millis(1)).decide(&hold.id, true)),
        }
        assert_eq!(is_shown(&link), cause.is_none());
        let told = link.record()["cause"].as_str();
        assert!(cause.map_or(told.is_none(), |cause| told.unwrap().contains(cause)), "{told:?}");
    }
}

/// Returns what has been shown after these events, and the reason if that was the end.
fn after(source: &str, events: &[String]) -> (usize, String) {
    let mut link = Link::asked(&policy(source), &request());
    link.server_sends(http::SSE_HEAD).server_sends(http::chunk(events.concat()));
    (link.reply().events().len(), link.log)
}

#[test]
fn calls_of_one_index_are_told_apart_by_id_and_a_finished_one_cannot_grow() {
    let call = |id: &str, name: &str, arguments: &str| {
        let call =
            json!({"index": 0, "id": id, "function": {"name": name, "arguments": arguments}});
        chat::chunk(json!({"index": 0, "delta": {"tool_calls": [call]}}))
    };
    let whole = r#"{"amount":5}"#;
    let head = r#"{"amount""#;
    let tail = ":5}";
    for (events, shown) in [
        (vec![call("a", "pay", whole), call("b", "refund", head)], 1),
        (vec![call("a", "pay", head), call("a", "pay", tail), chat::finish(0)], 3),
        (vec![call("a", "pay", head), call("b", "", tail), chat::finish(0)], 3),
        (vec![call("a", "pa", head), call("", "y", tail), chat::finish(0)], 3),
        (vec![call("a", "pay", whole), chat::finish(0), call("", "", " ")], 3),
        (vec![call("a", "pay", whole), chat::finish(1)], 0),
    ] {
        assert_eq!(after(VALIDATE, &events), (shown, String::new()), "{events:?}");
    }
    for more in [call("", "", ","), call("a", "", ""), call("", "x", "")] {
        let (_, log) = after(VALIDATE, &[call("a", "pay", whole), chat::finish(0), more.clone()]);
        assert!(log.contains("not one JSON value"), "{more}");
    }
}

#[test]
fn a_call_leaves_at_the_end_of_its_own_block() {
    let block = json!({"type": "tool_use", "id": "t", "name": "older", "input": {}});
    for (index, shown) in [(0, 3), (1, 1)] {
        let events = [
            json!({"type": "message_start", "message": {}}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "content_block_stop", "index": index}),
        ];
        assert_eq!(after(VALIDATE, &events.map(http::event)).0, shown);
    }
}

#[test]
fn a_call_is_bounded_with_its_name_and_stands_for_a_json_answer() {
    let source = format!("{VALIDATE}[limits]\nunit_bytes = 100");
    for (length, is_cut) in [(95, false), (96, true)] {
        let (_, log) = after(&source, &pieces(0, "older", &" ".repeat(length)));
        assert_eq!(log.contains("unit_bytes"), is_cut);
    }
    let request = http::post("/v1/chat/completions", r#"{"format":"json"}"#);
    let mut link = Link::asked(&policy("release.enforce_json = true"), &request);
    link.server_sends(http::sse([pieces(0, "pay", ""), chat::stream::<&str>([])].concat()));
    assert_eq!(link.record()["outcome"], "completed");
}

#[test]
fn each_of_two_calls_keeps_its_own_exemptions() {
    let source =
        "tools.validate = false\n[[tools.exempt]]\ntool = 'pay'\nargument = 'iban'\nrule = 'iban'";
    let arguments = json!({"arguments": format!(r#"{{"iban":"{IBAN}"}}"#)});
    for (index, is_exempt) in [(0, true), (1, false), (2, false)] {
        let names = [piece(0, json!({"name": "pay"})), piece(1, json!({"name": "refund"}))];
        let events = [&names[..], &[piece(index, arguments.clone()), chat::finish(0)]].concat();
        let mut link = Link::asked(&policy(source), &request());
        let received = link.server_sends(http::sse(events)).reply().text();
        assert_eq!(received.contains(IBAN), is_exempt, "{received}");
    }
}

#[test]
fn an_announced_call_waits_for_its_own_arguments() {
    let event = |kind: &str, (id, name): (&str, &str), arguments: &str| {
        let item = json!({"type": "function_call", "id": id, "name": name, "arguments": arguments});
        http::event(json!({"type": format!("response.output_item.{kind}"), "item": item}))
    };
    let announced = ("a", "pay");
    for (whole, shown) in [(announced, 2), (("b", "pay"), 0), (("b", "refund"), 0)] {
        let events = [event("added", announced, ""), event("done", whole, r#"{"amount":5}"#)];
        assert_eq!(after(VALIDATE, &events), (shown, String::new()), "{whole:?}");
        assert_eq!(after(&format!("{VALIDATE}approve = '*'"), &events).0, 0);
    }
    let source = format!("{VALIDATE}[limits]\nunit_bytes = 100");
    for (length, is_cut) in [(100, false), (101, true), (150, true)] {
        let (_, log) = after(&source, &[event("done", ("a", "older"), &" ".repeat(length))]);
        assert_eq!(log.contains("unit_bytes"), is_cut, "{length}");
    }
}

#[test]
fn the_record_says_when_a_call_was_whole() {
    let item = json!({"type": "function_call", "id": "a", "name": "older", "arguments": "{}"});
    let whole = http::event(json!({"type": "response.output_item.done", "item": item}));
    let streamed = [pieces(0, "older", "{}"), pieces(1, "older", "{")].concat().concat();
    for (events, later) in [(whole, String::new()), (streamed, piece(1, json!({"arguments": " "})))]
    {
        let mut link = Link::asked(&policy(VALIDATE), &request());
        let pause = Duration::from_millis(9);
        link.server_sends(http::SSE_HEAD).wait(pause).server_sends(http::chunk(events)).wait(pause);
        link.server_sends(http::chunk(later + ":\n\n")).client_leaves();
        assert_eq!(link.record()["timeline_ms"]["unit_complete"], 9.0);
    }
}

#[test]
fn a_tool_inside_a_namespace_is_declared_with_its_own_schema() {
    let group =
        |name: &str, tools: Value| json!({"type": "namespace", "name": name, "tools": tools});
    let tool = |name: &str, key: &str| json!({"type": "function", "name": name, "parameters": {"required": [key]}});
    let tools = [
        group("crm", json!([tool("find", "a"), tool("add", "a")])),
        group("hr", json!([tool("find", "b")])),
    ];
    let request = http::post("/v1/responses", json!({"input": "hi", "tools": tools}).to_string());
    for (namespace, name, status) in [
        (Some("crm"), "find", 200),
        (Some("hr"), "find", 422),
        (Some("hr"), "add", 422),
        (None, "add", 200),
        (None, "crm__find", 422),
        (None, "find", 422),
        (None, "crm", 422),
    ] {
        let call = json!({"type": "function_call", "namespace": namespace, "name": name, "arguments": "{\"a\":1}"});
        let wire = http::reply(200, "application/json", json!({"output": [call]}).to_string());
        let reply = Link::asked(&policy(VALIDATE), &request).server_sends(wire).reply();
        assert_eq!(reply.status(), status, "{namespace:?} {name}");
    }
}

#[test]
fn a_denied_call_is_found_however_its_server_writes_it() {
    let call = json!({"index": 0, "function": {"name": "@", "arguments": "{}"}});
    let chunk = |calls: Value| chat::chunk(json!({"index": 0, "delta": {"tool_calls": calls}}));
    let stream = |first: &str, call: String| format!("data: {first}\n\n{call}{}", chat::DONE);
    let block = r#"{"type":"tool\u005fuse","name":"@","input":{}}"#;
    for body in [
        stream(r#"{"hello":"there"}"#, chunk(json!([call]))),
        stream(r#"{"type":"ping"}"#, chunk(json!([call]))),
        stream(r#"{"choices":[]}"#, chunk(call.clone())),
        format!(r#"{{"choices":[{{"message":{{"content":[{block}]}}}}]}}"#),
        format!(r#"{{"content":[{block}]}}"#),
    ] {
        for (name, passes) in [("rm", false), ("ls", true)] {
            let source = "unknown_streams = 'scan'\ntools = { validate = false, deny = 'rm' }";
            let wire = http::reply(200, "text/plain", body.replace('@', name));
            let received =
                Link::asked(&policy(source), &request()).server_sends(wire).reply().text();
            assert_eq!(received.contains(&format!("\"{name}\"")), passes, "{body}");
        }
    }
    for repeats in [r#""name":"ls","Name":"rm""#, r#""name":"ls","input":{},"input":{"a":1}"#] {
        let wire = http::reply(
            200,
            "application/json",
            format!(r#"{{"content":[{{"type":"tool_use",{repeats}}}]}}"#),
        );
        let mut link = Link::asked(&policy("tools.validate = false"), &request());
        assert_eq!(link.server_sends(wire).reply().status(), 422);
    }
}

#[test]
fn an_index_may_follow_texts_of_any_length() {
    let delta = |text: &str| {
        http::event(json!({"delta": {"text": text}, "index": 0, "type": "content_block_delta"}))
    };
    let events = ["So ", &"and so on ".repeat(9), ".", " Yes."].map(delta);
    assert_eq!(after(VALIDATE, &events), (4, String::new()));
}
