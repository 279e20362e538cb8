//! A reply's body is read as what it is, whatever its label says.

use std::time::Duration;

use guard_engine::ServerEnd;
use guard_tests::memory::{Link, host, policy, relay};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use serde_json::json;

const JSON: &str = "application/json";

#[test]
fn a_mislabelled_stream_is_still_read_as_one() {
    let tokens = ["DEMO_CAN", "ARY_7Q9"];
    let sse = chat::stream(tokens).concat();
    let lines = tokens.map(|text| format!("{}\n", json!({"response": text, "done": false})));
    let lines = lines.concat() + "{\"response\":\"\",\"done\":true}\n";
    for body in [format!("\n{sse}"), format!("\u{feff}{sse}"), sse, lines] {
        for (label, size) in [(JSON, 1), ("text/plain", 1), ("text/plain", 999)] {
            let wire = http::chunked(label, body.as_bytes().chunks(size));
            let masked = body.replace(tokens[0], "[REDACTED]").replace(tokens[1], "");
            assert_eq!(relay(&policy(MASK_CANARY), &wire).text(), masked);
            assert_eq!(relay(&policy(CHECK_OFF), &wire).text(), body);
        }
    }
}

#[test]
fn text_and_broken_json_are_masked_and_recorded() {
    for (shape, value) in [
        ("Say #, # and so on", CANARY),
        ("[1] Smith: #", CANARY),
        ("{\"a\":\"#\"}", CANARY),
        ("{\"a\":\"#\",}", r"DEMO_\u0043ANARY_7Q9"),
        ("{\"a\":\"#", CANARY),
    ] {
        let wire = http::chunked(JSON, shape.replace('#', value).as_bytes().chunks(3));
        let mut link = Link::asked(&policy(MASK_CANARY), &http::chat_request());
        assert_eq!(link.server_sends(&wire).reply().text(), shape.replace('#', "[REDACTED]"));
        let [finding] = &link.record()["findings"].as_array().unwrap()[..] else {
            panic!("{shape}")
        };
        assert_eq!(
            ["rule", "on", "action"].map(|key| &finding[key]),
            ["canary", "response", "mask"]
        );
        assert_eq!(relay(&policy(CHECK_OFF), &wire).text(), shape.replace('#', value));
    }
}

#[test]
fn text_and_lines_leave_as_they_come() {
    let line = "{\"response\":\"Well. \",\"done\":false}\n";
    for (label, body) in [("text/plain", "Well. "), ("application/x-ndjson", line)] {
        assert_eq!(
            Link::begun(&host(""), label).server_sends(http::chunk(body)).reply().text(),
            body
        );
    }
}

#[test]
fn a_broken_object_is_refused_only_where_it_could_hide_a_call() {
    let tools = "tools.validate = true";
    for (source, body, status) in [(tools, "{'a': 1}", 502), (tools, "[a]", 200), ("", "{'a'", 200)]
    {
        assert_eq!(relay(&policy(source), &http::reply(200, JSON, body)).status(), status);
    }
}

#[test]
fn a_large_document_leaves_in_parts_unless_it_has_a_token_echo() {
    let host = host(&format!("{CHECK_OFF}\n{MASK_CANARY}"));
    let filler = format!("\"{}\",", " ".repeat(1 << 16)).repeat(65);
    let started = |choices: &str| {
        let mut link = Link::begun(&host, JSON);
        link.server_sends(http::chunk(format!("{{\"choices\":[{choices}],\"a\":[")));
        assert!(link.reply().body.is_empty());
        link.server_sends(http::chunk(&filler));
        link
    };
    let ends = |link: &mut Link, rest: &str| {
        link.server_sends(http::chunk(rest)).server_sends(http::chunk("")).reply()
    };
    let rest = format!("\"{CANARY}\"]}}");

    let mut link = started("{\"token_ids\":[7]}");
    assert!(link.reply().body.is_empty() && host.held() > 4 << 20);
    assert_eq!(ends(&mut link, &rest).json()["choices"][0]["token_ids"], json!([]));

    let mut link = started("");
    assert!(link.at_client.len() > filler.len());
    assert_eq!(ends(&mut link, &rest).json()["a"][65], "[REDACTED]");
    assert!(!ends(&mut started(""), "}").is_complete);

    // A later layer has not seen the document begin.
    let mut link = started("");
    host.reload(policy(&format!("{CHECK_OFF}\n[[rule]]\nliterals = 'later'")));
    assert_eq!(ends(&mut link, r#""l\u0061ter"]}"#).json()["a"][65], "[REDACTED]");
}

#[test]
fn a_reload_reads_a_waiting_document_whole() {
    let host = host(CHECK_OFF);
    let mut link = Link::begun(&host, JSON);
    link.server_sends(http::chunk("{\"choices\":[{\"token_ids\":[7],"));
    host.reload(policy(MASK_CANARY));
    link.server_sends(http::chunk(format!("\"text\":\"{CANARY}\"}}]}}")));
    let choice = json!({"token_ids": [], "text": "[REDACTED]"});
    assert_eq!(link.server_sends(http::chunk("")).reply().json()["choices"][0], choice);
}

#[test]
fn a_stream_that_only_a_close_ends_is_whole_if_all_its_choices_are() {
    let first = chat::token_of(0, "One. ");
    let second = chat::token_of(1, "Two. ");
    for (events, is_whole) in [
        (vec![first.clone(), chat::finish(0)], true),
        (vec![first, second, chat::finish(0)], false),
        (vec![chat::usage()], false),
    ] {
        let mut link = Link::asked(&policy(""), &http::chat_request());
        link.server_sends("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
        link.server_sends(events.concat()).server_ends(ServerEnd::Closed);
        assert_eq!(link.record()["outcome"] == "completed", is_whole, "{events:?}");
    }
}

#[test]
fn a_secret_beside_the_text_is_masked_in_every_event_that_repeats_it() {
    let event =
        |note: &str| http::event(json!({"note": note, "choices": [{"delta": {"content": "a "}}]}));
    let wire = http::sse([event(CANARY).repeat(4), chat::DONE.to_owned()]);
    assert_eq!(
        relay(&policy(MASK_CANARY), &wire).text(),
        event("[REDACTED]").repeat(4) + chat::DONE
    );
    assert_eq!(relay(&policy(CHECK_OFF), &wire).text().matches(CANARY).count(), 4);
}

#[test]
fn data_may_have_several_lines_but_a_string_may_not() {
    let scans =
        policy(&format!("unknown_streams = 'scan'\n{MASK_CANARY}[[rule]]\nliterals = 'ping'"));
    let chat =
        "data: {\"choices\":[{\"token_ids\":[#],\ndata: \"delta\":{\"content\":\"@ \"}}]}\n\n";
    for (shape, ids) in [("event: ping\ndata: a\n: ping!\ndata: @ \n\n", ""), (chat, "7,\ndata: 8")]
    {
        let wire = http::sse([shape.replace('@', CANARY).replace('#', ids)]);
        let masked = shape.replace("ping!", "@!").replace('@', "[REDACTED]").replace('#', "");
        assert_eq!(relay(&scans, &wire).text(), masked);
    }
    let broken = chat.replace('@', "DEMO_CAN\ndata: ARY_7Q9").replace('#', "");
    assert_eq!(relay(&scans, &http::sse([broken])).status(), 502);
}

#[test]
fn a_token_echo_is_emptied_in_its_own_shape_and_only_after_a_mask() {
    let choice = |text: &str, logprobs, ids| json!({"index": 0, "delta": {"content": text}, "logprobs": logprobs, "token_ids": ids});
    for (logprobs, ids, empty) in [
        (json!({"content": []}), json!([7]), choice("[REDACTED] ", json!(null), json!([]))),
        (json!("seven"), json!(7), choice("[REDACTED] ", json!(""), json!(0))),
    ] {
        let host = host(MASK_CANARY);
        let mut link = Link::begun(&host, "text/event-stream");
        link.server_says(["So "]);
        host.reload(policy(CHECK_OFF));
        let events = ["Well ", &format!("{CANARY} ")]
            .map(|text| chat::chunk(choice(text, logprobs.clone(), ids.clone())));
        for event in &events {
            link.server_sends(http::chunk(event));
        }
        let received = link.reply();
        assert_eq!(received.text(), chat::token("So ") + &events[0] + &chat::chunk(empty));
    }
}

#[test]
fn a_reload_before_the_first_event_applies_and_loses_nothing() {
    let wire = http::sse(chat::stream([CANARY, " "]));
    for cut in [0, 20, 120] {
        let host = host(CHECK_OFF);
        let mut link = Link::to(&host);
        link.client_sends(http::chat_request()).server_sends(&wire[..cut]);
        host.reload(policy(MASK_CANARY));
        let received = link.server_sends(&wire[cut..]).reply().text();
        assert_eq!(received, chat::stream(["[REDACTED]", " "]).concat(), "{cut}");
    }
}

#[test]
fn an_answer_is_read_as_json_only_if_that_was_asked_for_however_long_it_is() {
    for length in [0, 20_000] {
        let answer = |value: &str| format!("[\"{}\", {value}]", " ".repeat(length));
        for (request, value, seen) in [
            (r#"{"format":"json"}"#, r#""DEMO_\u0043ANARY_7Q9""#, "\"[REDACTED]\""),
            ("{}", "4111111111111111", "[REDACTED]"),
        ] {
            let document = json!({"choices": [{"message": {"content": answer(value)}}]});
            let mut link = Link::asked(&policy(MASK_CANARY), &http::post("/", request));
            let reply = link.server_sends(http::reply(200, JSON, document.to_string())).reply();
            assert_eq!(reply.json()["choices"][0]["message"]["content"], answer(seen));
        }
        let function = json!({"name": "f", "arguments": answer(r#""DEMO_\u0043ANARY_7Q9""#)});
        let document = json!({"choices": [{"message": {"tool_calls": [{"function": function}]}}]});
        let wire = http::reply(200, JSON, document.to_string());
        assert!(relay(&policy(MASK_CANARY), &wire).text().contains("[REDACTED]"));
    }
}

#[test]
fn an_event_that_is_no_json_is_text_only_without_a_dialect_and_without_escapes() {
    let scans = policy(&format!("unknown_streams = 'scan'\n{MASK_CANARY}"));
    let text = "data: [1] Smith \n\n";
    let known = chat::token("So ");
    for (first, data, is_read) in [
        (text, format!("[2] {CANARY} "), true),
        (text, r#"["DEMO_\u0043ANARY_7Q9" "#.to_owned(), false),
        (&known, format!("[2] {CANARY} "), false),
    ] {
        let mut link = Link::asked(&scans, &http::chat_request());
        link.server_sends(http::sse([first, &http::event(&data), chat::DONE]));
        let received = link.reply().text();
        assert!(received.starts_with(first) && !received.contains("DEMO"), "{received}");
        assert_eq!(link.record()["outcome"] == "completed", is_read, "{data}");
    }
}

#[test]
fn the_end_of_a_block_settles_that_block_alone() {
    let delta = |text| json!({"type": "content_block_delta", "index": 1, "delta": {"text": text}});
    for (stopped, shown) in [(1, 3), (0, 1)] {
        let stop = json!({"type": "content_block_stop", "index": stopped});
        let events = [json!({"type": "message_start", "message": {}}), delta("DEMO_"), stop];
        let mut link = Link::begun(&host(MASK_CANARY), "text/event-stream");
        link.server_sends(http::chunk(events.map(http::event).concat()));
        assert_eq!(link.reply().events().len(), shown);
    }
}

#[test]
fn an_ending_repeats_the_first_event_only_if_every_policy_has_passed_it() {
    let first = chat::token("So ").replace("\"m\"", "\"a later model\"");
    for (contract, later, is_repeated) in
        [("stream", "", true), ("sentence", "[[rule]]\nliterals = 'later'", false)]
    {
        let host = host(&format!("release.contract = '{contract}'\n{ABORT_CANARY}"));
        let mut link = Link::begun(&host, "text/event-stream");
        link.server_sends(http::chunk(&first)).server_says(["a "]).wait(Duration::from_secs(2));
        host.reload(policy(later));
        let ending = link.server_says([CANARY]).reply().events().pop().unwrap();
        assert_eq!(ending["choices"][0]["finish_reason"], "content_filter");
        assert_eq!(ending["model"] == "a later model", is_repeated, "{ending}");
    }
}
