//! What the gate does with OpenAI's formats, at exact cuts.

use std::time::Duration;

use guard_engine::{Command, ServerEnd};
use guard_tests::http::{self, SSE_HEAD, chunk};
use guard_tests::memory::{Link, policy, relay};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, fake};
use serde_json::json;

#[test]
fn escapes_hide_nothing() {
    let events = [
        chat::token("@EMO_CAN").replace('@', r"\u0044"),
        chat::token("ARY_7Q9").replace("content", r"c\u006fntent"),
    ];
    let wire = http::sse(events.into_iter().chain(chat::stream(["."])));
    assert_eq!(relay(&policy(MASK_CANARY), &wire).content(), "[REDACTED].");
    assert_eq!(relay(&policy(CHECK_OFF), &wire).content(), format!("{CANARY}."));
}

#[test]
fn each_choice_is_a_text_of_its_own() {
    let events = [(0, "DEMO_CAN"), (1, "ARY_7Q9 DEMO_"), (0, "ARY_7Q9"), (1, "CANARY")]
        .map(|(index, text)| chat::token_of(index, text));
    let wire =
        http::sse(events.into_iter().chain([chat::finish(1), chat::finish(0), chat::DONE.into()]));
    let masked = relay(&policy(MASK_CANARY), &wire);
    assert_eq!([masked.content_of(0), masked.content_of(1)], ["[REDACTED]", "ARY_7Q9 DEMO_CANARY"]);

    let aborted = relay(
        &policy(ABORT_CANARY),
        &http::sse([
            chat::token_of(2, "Hi"),
            chat::token_of(0, "DEMO_"),
            chat::token_of(0, "CANARY_7Q9"),
        ]),
    );
    assert_eq!([aborted.finish_reasons(0), aborted.finish_reasons(2)], [["content_filter"]; 2]);
}

#[test]
fn completions_are_masked_and_end_in_their_own_shape() {
    let event = |text| {
        http::event(json!({"object": "text_completion", "choices": [{"text": text, "index": 0}]}))
    };
    let wire = http::sse([event("A "), event("DEMO_CAN"), event("ARY_7Q9 b"), chat::DONE.into()]);
    assert_eq!(relay(&policy(MASK_CANARY), &wire).content(), "A [REDACTED] b");
    let ending = &relay(&policy(ABORT_CANARY), &wire).events()[1];
    assert_eq!(
        ending["choices"],
        json!([{"index": 0, "text": "", "finish_reason": "content_filter"}])
    );
}

#[test]
fn a_reply_that_is_not_streamed_is_judged_whole() {
    let body = |text: &str| {
        format!(
            r#"{{"choices": [ {{"message":{{"content":"{text}"}}}} ],"created":4111111111111111}}"#
        )
    };
    for step in [1, 7, usize::MAX] {
        let run = |source, text| {
            let mut link = Link::asked(&policy(source), &http::chat_request());
            link.server_trickles(&http::reply(200, "application/json", body(text)), step);
            link.reply()
        };
        let masked = run(MASK_CANARY, r"a\n\u0044EMO_CANARY_7Q9");
        assert_eq!((masked.text(), masked.is_complete), (body(r"a\n[REDACTED]"), true));
        assert_eq!(run(MASK_CANARY, r"\u0044EMO").text(), body(r"\u0044EMO"));
        assert_eq!(run(ABORT_CANARY, CANARY).status(), 422);
        assert_eq!(run(CHECK_OFF, CANARY).text(), body(CANARY));
    }
}

#[test]
fn data_over_several_lines_and_other_fields_are_read() {
    let event = "\u{feff}data: {\"choices\":[{\"index\":0,\r\n: DEMO_CANARY_7Q9\r\ndata:\"delta\":{\"content\":\"DEMO_CANARY_7Q9\"}}]}\r\n\r\n";
    let wire = http::sse([event, chat::DONE]);
    assert_eq!(
        relay(&policy(MASK_CANARY), &wire).text(),
        event.replace(CANARY, "[REDACTED]") + chat::DONE
    );
    assert_eq!(relay(&policy(CHECK_OFF), &wire).text(), event.to_owned() + chat::DONE);
}

#[test]
fn a_last_event_without_its_blank_line_is_still_inspected() {
    let last =
        chat::chunk(json!({"index": 0, "delta": {"content": CANARY}, "finish_reason": "stop"}));
    let reply = relay(&policy(MASK_CANARY), &http::sse([last.trim_end()]));
    assert_eq!(
        (reply.text(), reply.is_complete),
        (last.trim_end().replace(CANARY, "[REDACTED]"), true)
    );
}

#[test]
fn an_error_event_drops_the_held_tail() {
    let error = "data: {\"error\":{\"message\":\"out of memory\"}}\n\n";
    let wire = http::sse([&chat::token("A "), &chat::token("DEMO_CAN"), error, chat::DONE]);
    assert_eq!(
        relay(&policy(MASK_CANARY), &wire).text(),
        [&chat::token("A "), error, chat::DONE].concat()
    );
}

#[test]
fn a_log_rule_holds_and_changes_nothing() {
    let mut link = Link::asked(
        &policy(&format!("defaults = false\n{MASK_CANARY}action = 'log'")),
        &http::chat_request(),
    );
    link.server_sends(SSE_HEAD).server_sends(chunk(chat::token("DEMO_CAN")));
    assert_eq!(link.reply().content(), "DEMO_CAN");
    link.server_sends(chunk(chat::stream(["ARY_7Q9"]).concat())).server_sends(chunk(""));
    assert_eq!(link.reply().content(), CANARY);
    assert_eq!(link.log, "POST /v1/chat/completions: rule \"canary\" matched in the reply\n");
}

#[test]
fn a_certain_secret_is_swallowed_and_not_buffered() {
    let key = format!("sk-{}", fake::random(&mut fastrand::Rng::with_seed(1), fake::ALNUM, 5000));
    let wire = http::sse(chat::stream(chat::pieces(&format!("{key} end"), 4)));
    assert_eq!(relay(&policy("[limits]\nunit_bytes = 64"), &wire).content(), "[REDACTED] end");
}

#[test]
fn each_limit_ends_the_reply_and_names_itself() {
    let wire = http::sse(chat::stream(
        ["Hi "].into_iter().chain(["aaaaaaaaaa"; 50]).chain([&*"x".repeat(3000)]),
    ));
    for limit in ["unit_bytes = 100", "event_bytes = 2000", "response_bytes = 4000"] {
        let reply = relay(&policy(&format!("[limits]\n{limit}\n[[rule]]\nregex = 'a+b'")), &wire);
        let message = reply.events().last().unwrap()["error"]["message"].to_string();
        assert!(message.contains(limit.split(' ').next().unwrap()), "{message}");
        assert_eq!((reply.content().as_str(), reply.is_complete), ("Hi ", false));
    }
    assert!(relay(&policy("[[rule]]\nregex = 'a+b'"), &wire).is_complete);
}

#[test]
fn what_cannot_be_inspected_is_refused() {
    let unknown =
        http::sse(["data: {\"piece\":\"DEMO_CAN\"}\n\n", "data: {\"piece\":\"ARY_7Q9\"}\n\n"]);
    let broken = http::sse(["data: {\"choices\":[{\"delta\":{\"content\":\"DEMO_CAN\"\n\n"]);
    let compressed =
        b"HTTP/1.1 200 OK\r\nContent-Encoding: br\r\nContent-Length: 4\r\n\r\nDEMO".to_vec();
    for (wire, cause) in
        [(unknown, "unknown format"), (broken, "not valid JSON"), (compressed, "Content-Encoding")]
    {
        let reply = relay(&policy(MASK_CANARY), &wire);
        assert_eq!(reply.status(), 502);
        assert!(reply.text().contains(cause) && !reply.text().contains("DEMO"), "{}", reply.text());
    }
}

#[test]
fn a_silent_server_is_waited_for_and_its_head_is_passed_on() {
    let mut link = Link::asked(&policy(ABORT_CANARY), &http::chat_request());
    link.wait(Duration::from_secs(3600)).server_sends(SSE_HEAD);
    assert!(link.at_client.is_empty());
    assert_eq!(link.wait(Duration::from_secs(3600)).reply().status(), 200);
    assert_eq!(link.commands, [Command::Connect]);
    assert_eq!(
        link.server_sends(chunk(chat::token(CANARY))).reply().finish_reasons(0),
        ["content_filter"]
    );
}

#[test]
fn a_document_cut_short_is_a_502() {
    for head in ["Content-Length: 99\r\n", ""] {
        let mut link = Link::asked(&policy(MASK_CANARY), &http::chat_request());
        link.server_sends(format!(
            "HTTP/1.1 200 OK\r\n{head}\r\n{{\"choices\":[{{\"text\":\"DEMO_CAN"
        ));
        let reply = link.server_ends(ServerEnd::Closed).reply();
        assert_eq!((reply.status(), reply.text().contains("DEMO")), (502, false));
    }
}

#[test]
fn a_rule_does_not_touch_the_protocols_own_words() {
    let policy =
        policy("[[rule]]\nliterals = ['usage', 'stop', 'chat', 'total']\naction = 'abort'");
    let events = chat::stream(["Hello"]);
    assert_eq!(relay(&policy, &http::sse(&events)).text(), events.concat());
    assert_eq!(relay(&policy, &http::sse(chat::stream(["st", "op"]))).status(), 422);
}

#[test]
fn an_event_that_only_looks_like_the_last_is_parsed() {
    for text in [
        r#"x","refusal":"DEMO_CANARY_7Q9"#,
        r#"x\\","DEMO_CANARY_7Q9":"y"#,
        r#"\"DEMO_CANARY_7Q9\""#,
    ] {
        let event = chat::token("@").replace('@', text);
        let events = [chat::token("a "), chat::token("b "), event, chat::DONE.into()];
        let reply = relay(&policy(MASK_CANARY), &http::sse(&events));
        assert_eq!(reply.text(), events.concat().replace(CANARY, "[REDACTED]"));
    }
}
