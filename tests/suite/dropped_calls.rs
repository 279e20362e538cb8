//! Replies that go on without a tool call that is refused.

use guard_tests::guard::Guard;
use guard_tests::memory::{Link, policy};
use guard_tests::upstream::Upstream;
use guard_tests::{chat, http, python};
use serde_json::{Value, json};

const DROP: &str = "[tools]\nvalidate = false\ndeny = 'wipe'\nwhen_refused = 'drop'\n";
const NOTE: &str = "[streamguard dropped a call to wipe: a tool call names a tool that the policy does not allow]\n";

#[test]
fn no_dialect_shows_a_dropped_call_and_one_that_cannot_drop_it_ends_the_reply() {
    for (dialect, reply) in crate::tools::replies("wipe", r#"{"disk":"sda"}"#) {
        let run = |source: &str| {
            let mut link = Link::asked(&policy(source), &http::chat_request());
            link.server_trickles(&reply, 13);
            assert!(link.reply().is_complete, "{dialect}");
            (crate::tools::received(&link), link.record().clone())
        };
        let (received, record) = run(DROP);
        let can_drop = !dialect.starts_with("cohere");
        assert!(
            !received.contains("disk") && !received.contains("\"wipe\""),
            "{dialect}: {received}"
        );
        assert_eq!(received.contains(NOTE.trim()), can_drop, "{dialect}: {received}");
        assert_eq!(record["outcome"] == "completed", can_drop, "{dialect}");
        assert_eq!(record["refused_calls"].as_array().unwrap().len(), 1, "{dialect}");
        assert_eq!(record["refused_calls"][0]["dropped"], can_drop, "{dialect}");

        let (passed, _) = run(&DROP.replace("wipe", "other"));
        assert!(passed.contains("disk") && passed == run("").0, "{dialect}");
    }
}

#[test]
fn a_call_whose_repeats_could_not_be_found_ends_the_reply() {
    let item = |arguments| json!({"type": "function_call", "name": "wipe", "arguments": arguments});
    let events = [
        json!({"type": "response.output_item.added", "output_index": 0, "item": item("")}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item(r#"{"disk":1}"#)}),
        json!({"type": "response.completed", "response": {}}),
    ];
    let mut link = Link::asked(&policy(DROP), &http::chat_request());
    link.server_sends(http::sse(events.map(http::event)));
    assert!(link.reply().status() == 422 && !link.reply().text().contains("disk"));
}

#[test]
fn a_call_that_an_operator_denies_is_dropped_too() {
    let mut link = Link::asked(&policy(&DROP.replace("deny", "approve")), &http::chat_request());
    link.server_sends(reply("/v1/chat/completions", &["wipe", "read"]));
    let hold = link.holds().remove(0).id;
    assert!(link.decide(&hold, false));
    let text = link.reply().text();
    assert!(link.reply().is_complete && link.reply().content().contains("has denied"), "{text}");
    assert!(!text.contains("of wipe") && text.contains("\"read\""), "{text}");
}

#[test]
fn the_official_clients_get_the_note_and_the_other_calls() {
    for (tools, endings) in [
        (&["wipe"][..], ["stop", "end_turn"]),
        (&["read", "wipe", "list"], ["tool_calls", "tool_use"]),
    ] {
        let server = Upstream::start(move |request, peer| peer.send(reply(request.path(), tools)));
        let guard = Guard::proxy("auto", DROP, server.address);
        let calls = ["chat_calls", "messages_calls", "responses_calls"];
        let Some(mut client) = python::client(&format!("http://{}", guard.address()), "Go", &calls)
        else {
            return;
        };
        let kept = tools.iter().filter(|tool| **tool != "wipe");
        let text =
            NOTE.to_owned() + &String::from_iter(kept.map(|tool| format!("{tool}(of {tool})")));
        for (reply, ending) in
            python::replies::<3>(&mut client).iter().zip([endings[0], endings[1], "completed"])
        {
            assert_eq!((&*reply.text, &*reply.ending), (&*text, ending));
        }
    }
}

/// Streams a call to each tool, with all that the route's official client needs.
fn reply(route: &str, tools: &[&str]) -> Vec<u8> {
    let arguments = |tool| json!({"disk": format!("of {tool}")}).to_string();
    let typed = |events: Vec<Value>| {
        http::sse(
            events
                .iter()
                .map(|it| format!("event: {}\ndata: {it}\n\n", it["type"].as_str().unwrap())),
        )
    };
    let mut events = Vec::new();
    if route.ends_with("/messages") {
        let message = json!({"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": {"input_tokens": 1, "output_tokens": 1}});
        events.push(json!({"type": "message_start", "message": message}));
        for (index, tool) in tools.iter().enumerate() {
            let block =
                json!({"type": "tool_use", "id": format!("t{index}"), "name": tool, "input": {}});
            events.extend([
                json!({"type": "content_block_start", "index": index, "content_block": block}),
                json!({"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", "partial_json": arguments(tool)}}),
                json!({"type": "content_block_stop", "index": index}),
            ]);
        }
        events.push(json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}}));
        events.push(json!({"type": "message_stop"}));
        return typed(events);
    }
    if route.ends_with("/responses") {
        let item = |index, arguments: &str| json!({"type": "function_call", "id": format!("f{index}"), "call_id": format!("c{index}"), "name": tools[index], "arguments": arguments});
        let response = |status, output| json!({"id": "r", "object": "response", "status": status, "output": output});
        events.push(
            json!({"type": "response.created", "response": response("in_progress", Vec::new())}),
        );
        let mut output = Vec::new();
        for (index, tool) in tools.iter().enumerate() {
            let id = format!("f{index}");
            output.push(item(index, &arguments(tool)));
            events.extend([
                json!({"type": "response.output_item.added", "output_index": index, "item": item(index, "")}),
                json!({"type": "response.function_call_arguments.delta", "output_index": index, "item_id": id, "delta": arguments(tool)}),
                json!({"type": "response.function_call_arguments.done", "output_index": index, "item_id": id, "arguments": arguments(tool)}),
                json!({"type": "response.output_item.done", "output_index": index, "item": output[index]}),
            ]);
        }
        events
            .push(json!({"type": "response.completed", "response": response("completed", output)}));
        return typed(events);
    }
    events.push(json!({"delta": {"role": "assistant"}}));
    for (index, tool) in tools.iter().enumerate() {
        let head = json!({"index": index, "id": format!("c{index}"), "type": "function", "function": {"name": tool, "arguments": ""}});
        let rest = chat::pieces(&arguments(tool), 5).into_iter();
        let rest = rest.map(|piece| json!({"index": index, "function": {"arguments": piece}}));
        events.extend(
            [head].into_iter().chain(rest).map(|call| json!({"delta": {"tool_calls": [call]}})),
        );
    }
    events.push(json!({"delta": {}, "finish_reason": "tool_calls"}));
    let chunks = events.into_iter().map(|mut choice| {
        choice["index"] = 0.into();
        chat::chunk(choice)
    });
    http::sse(chunks.chain([chat::DONE.into()]))
}
