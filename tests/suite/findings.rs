//! What a record says of each finding and each refused call, and that it quotes neither.

use std::sync::Arc;

use guard_engine::Policy;
use guard_tests::memory::{Link, policy};
use guard_tests::{chat, http};
use serde_json::{Value, json};

const TWO_CARDS: &str = "Use 4111 1111 1111 1111 or 5555 5555 5555 4444, please.";

fn first_finding(policy: &Arc<Policy>, request: &Value, reply: &[u8]) -> Value {
    let mut link = Link::asked(policy, &http::post("/v1/chat/completions", request.to_string()));
    link.server_trickles(reply, 11).record()["findings"][0].clone()
}

#[test]
fn a_match_counts_once_however_often_its_format_repeats_it() {
    let pieces = chat::pieces(TWO_CARDS, 3);
    let sse = |events: Vec<Value>| http::sse(events.iter().map(http::event));
    let with_logprobs = |text| {
        chat::chunk(
            json!({"index": 0, "delta": {"content": text}, "logprobs": {"content": [{"token": text}]}}),
        )
    };
    let item = json!({"type": "message", "id": "m", "content": [{"type": "output_text", "text": TWO_CARDS}]});
    let typed = pieces
        .iter()
        .map(|text| json!({"type": "response.output_text.delta", "item_id": "m", "delta": text}));
    let repeats = [
        json!({"type": "response.output_text.done", "item_id": "m", "text": TWO_CARDS}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"output": [item]}}),
    ];
    let growing = (1..=pieces.len())
        .map(|count| json!({"text_output": pieces[..count].concat(), "model_name": "m"}));
    let long = format!("{}\n{TWO_CARDS}", "word ".repeat(5000));
    let document = |message: Value| {
        http::reply(200, "application/json", json!({"choices": [{"message": message}]}).to_string())
    };
    for (reply, field) in [
        (http::sse(chat::stream(&pieces)), "answer"),
        (http::sse(pieces.iter().map(with_logprobs).chain(chat::stream([""]))), "answer"),
        (sse(typed.chain(repeats).collect()), "answer"),
        (sse(growing.collect()), "answer"),
        (document(json!({"content": long})), "answer"),
        (document(json!({"reasoning": TWO_CARDS})), "reasoning"),
        (
            document(
                json!({"tool_calls": [{"function": {"name": "pay", "arguments": json!([TWO_CARDS]).to_string()}}]}),
            ),
            "arguments",
        ),
        (http::reply(200, "text/plain", TWO_CARDS), "answer"),
    ] {
        for source in
            ["", "release.contract = 'buffer'", "[[rule]]\ndetect = 'card'\naction = 'log'"]
        {
            let finding = first_finding(&policy(source), &json!({}), &reply);
            assert_eq!(
                (&finding["count"], &finding["field"]),
                (&json!(2), &json!(field)),
                "{source}: {:.300}",
                reply.escape_ascii().to_string()
            );
        }
    }
}

#[test]
fn a_requests_finding_has_its_path_and_no_key_that_a_client_has_made_up() {
    for action in ["mask", "pseudonymize"] {
        let policy =
            policy(&format!("[[rule]]\ndetect = 'card'\non = 'request'\naction = '{action}'"));
        let messages =
            json!([{"role": "system", "content": "Hi"}, {"role": "user", "content": TWO_CARDS}]);
        for (request, field) in [
            (json!({"stop": [[], {}], "messages": messages}), "messages[1].content"),
            (json!({"metadata": {"Ann Lee": [1, TWO_CARDS]}}), "metadata.*[1]"),
        ] {
            let finding = first_finding(&policy, &request, &http::sse(chat::stream(["a"])));
            assert_eq!((&finding["count"], &finding["field"]), (&json!(2), &json!(field)));
        }
    }
}

#[test]
fn an_entry_of_a_list_is_known_by_its_line() {
    for (list, column) in [
        ("Osprey\n\nKestrel\r\nBlue Falcon\nblue-falcon\n", ""),
        ("Osprey\r\rKestrel\rBlue Falcon", ""),
        ("Projects\r\nId;Name\r\n\r\n1;Blue Falcon\r\n2;Osprey\r\n", "column = 'name'"),
        ("Id,Name\n1,\"Red\nKite\"\n2,Blue Falcon\n", "column = 'name'"),
    ] {
        for options in ["", "except = 'Osprey'"] {
            let source = format!(
                "[[rule]]\nliterals_file = 'list'\nignore_case = true\n{column}\n{options}"
            );
            let policy = Arc::new(Policy::parse(&source, |_| Ok(list.into())).unwrap());
            for text in ["It is Blue Falcon.", "It is BLUE ＦALCON."] {
                let finding = first_finding(
                    &policy,
                    &json!({}),
                    &http::sse(chat::stream(chat::pieces(text, 2))),
                );
                assert_eq!(finding["line"], 4, "{list:?} {text}");
                assert!(!finding.to_string().to_lowercase().contains("alcon"));
            }
        }
    }
}

#[test]
fn a_refused_call_is_recorded_with_its_tool_and_path_and_never_a_value() {
    let properties = json!({"amount": {"type": "integer", "maximum": 100}, "to": {"additionalProperties": {"type": "null"}}});
    let schema = json!({"required": ["amount"], "properties": properties});
    let request = json!({"messages": [{"content": "hi"}], "tools": [{"name": "pay", "input_schema": schema}]});
    for (arguments, path, keyword, is_masked) in [
        (r#"{"amount":7319004}"#, "/amount", "maximum", false),
        (r#"{"other":7319004}"#, "/amount", "required", false),
        (r#"{"amount":1,"to":{"ann7319004":1}}"#, "/to/*", "type", false),
        (r#"{"amount":4111111111111111}"#, "/amount", "type", true),
    ] {
        for (dialect, reply) in crate::tools::replies("pay", arguments) {
            let mut link = Link::asked(
                &policy("[tools]"),
                &http::post("/v1/chat/completions", request.to_string()),
            );
            let record = link.server_sends(reply).record();
            let call = &record["refused_calls"][0];
            assert_eq!(
                [&call["tool"], &call["path"], &call["keyword"]],
                ["pay", path, keyword],
                "{dialect}"
            );
            assert_eq!(
                record["cause"].as_str().unwrap().contains("masking"),
                is_masked,
                "{dialect}"
            );
            assert!(!record.to_string().contains("7319004"));
        }
    }
}

#[test]
fn a_failure_deep_in_a_recursive_schema_is_refused_without_its_path() {
    let branch =
        |op| json!({"type": "object", "properties": {"op": {"const": op}, "x": {"$ref": "#"}}});
    let schema = json!({"anyOf": (["a", "b", "c", "d"].map(branch))});
    let request = json!({"messages": [{"content": "hi"}], "tools": [{"name": "run", "input_schema": schema}]});
    let arguments = (0..20).fold(json!(1), |inner, _| json!({"op": "a", "x": inner}));
    let (_, reply) = crate::tools::replies("run", &arguments.to_string()).remove(0);
    let mut link =
        Link::asked(&policy("[tools]"), &http::post("/v1/chat/completions", request.to_string()));
    let call = &link.server_sends(reply).record()["refused_calls"][0];
    assert!(call["tool"] == "run" && call["path"].is_null());
}
