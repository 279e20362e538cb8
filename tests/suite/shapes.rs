//! A reply's body is read as what it is, whatever its label says.

use std::sync::Arc;

use guard_engine::{Host, ServerEnd};
use guard_tests::memory::{Link, policy, relay};
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use serde_json::json;

const JSON: &str = "application/json";

/// The server has sent its head, and may send chunks.
fn begun(host: &Arc<Host>, label: &str) -> Link {
    let head =
        format!("HTTP/1.1 200 OK\r\nContent-Type: {label}\r\nTransfer-Encoding: chunked\r\n\r\n");
    let mut link = Link::to(host);
    link.client_sends(http::chat_request()).server_sends(head);
    link
}

fn host(source: &str) -> Arc<Host> {
    Arc::new(Host::new(policy(source)))
}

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
        let finding = json!({"rule": "canary", "on": "response", "action": "mask"});
        assert_eq!(link.record()["findings"], json!([finding]), "{shape}");
        assert_eq!(relay(&policy(CHECK_OFF), &wire).text(), shape.replace('#', value));
    }
}

#[test]
fn text_and_lines_leave_as_they_come() {
    let line = "{\"response\":\"Well. \",\"done\":false}\n";
    for (label, body) in [("text/plain", "Well. "), ("application/x-ndjson", line)] {
        assert_eq!(begun(&host(""), label).server_sends(http::chunk(body)).reply().text(), body);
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
fn a_large_document_leaves_in_parts_unless_it_has_a_mirror() {
    let host = host(&format!("{CHECK_OFF}\n{MASK_CANARY}"));
    let filler = format!("\"{}\",", " ".repeat(1 << 16)).repeat(65);
    let started = |choices: &str| {
        let mut link = begun(&host, JSON);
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
    let mut link = begun(&host, JSON);
    link.server_sends(http::chunk("{\"choices\":[{\"token_ids\":[7],"));
    host.reload(policy(MASK_CANARY));
    link.server_sends(http::chunk(format!("\"text\":\"{CANARY}\"}}]}}")));
    let choice = json!({"token_ids": [], "text": "[REDACTED]"});
    assert_eq!(link.server_sends(http::chunk("")).reply().json()["choices"][0], choice);
}

#[test]
fn a_stream_that_only_a_close_ends_is_whole_if_all_its_choices_are() {
    let (first, second) = (chat::token_of(0, "One. "), chat::token_of(1, "Two. "));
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
