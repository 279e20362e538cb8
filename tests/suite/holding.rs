//! What waits leaves as soon as it may, and its time and memory are counted.

use std::time::Duration;

use guard_tests::memory::{Link, host, policy, relay};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use serde_json::{Value, json};

const SSE: &str = "text/event-stream";

fn begun(source: &str) -> Link {
    Link::begun(&host(source), SSE)
}

/// Returns how many events have left after each of these.
fn shown_after_each(source: &str, events: impl IntoIterator<Item = Value>) -> Vec<usize> {
    let mut link = begun(source);
    let send = |event| link.server_sends(http::chunk(http::event(event))).reply();
    events.into_iter().map(send).map(|reply| reply.events().len()).collect()
}

fn choice(index: usize, delta: Value) -> Value {
    json!({"choices": [{"index": index, "delta": delta}]})
}

#[test]
fn a_choice_that_moves_on_settles_the_text_that_it_leaves() {
    let thinks = |index| choice(index, json!({"reasoning": "DEMO_"}));
    let says = |index| choice(index, json!({"content": "Well. "}));
    let both = choice(0, json!({"reasoning": "CAN", "content": "Well. "}));
    assert_eq!(shown_after_each(MASK_CANARY, [thinks(0), says(1), says(0)]), [0, 0, 3]);
    assert_eq!(shown_after_each(MASK_CANARY, [thinks(0), both, says(0)]), [0, 0, 3]);
    let doubt = choice(0, json!({"content": "DEMO_"}));
    let other = json!({"refusal": "No. "});
    assert_eq!(shown_after_each(MASK_CANARY, [doubt, choice(0, other)]), [0, 0]);
}

#[test]
fn ids_leave_once_the_text_has_passed_them() {
    let with_ids = |text: &str, ids: usize| json!({"choices": [{"index": 0, "delta": {"content": text}, "token_ids": vec![7; ids]}]});
    assert_eq!(shown_after_each(MASK_CANARY, [with_ids("One ", 1), with_ids("two ", 1)]), [1, 2]);
    // The server runs two tokens ahead, for which 32 bytes are allowed.
    let ahead = [(4, 1), (0, 1), (0, 1), (15, 0), (1, 0), (15, 0), (1, 0)];
    let ahead = || ahead.map(|(length, ids)| with_ids(&" ".repeat(length), ids));
    assert_eq!(shown_after_each(MASK_CANARY, ahead()), [1, 1, 1, 1, 2, 2, 7]);
    assert_eq!(shown_after_each(CHECK_OFF, ahead()), [1, 2, 3, 4, 5, 6, 7]);
    let doubted = [with_ids("", 1), with_ids(&format!("{}DEMO_", " ".repeat(15)), 0)];
    assert_eq!(shown_after_each(MASK_CANARY, doubted), [0, 0]);
}

#[test]
fn tokens_are_a_text_of_their_own_also_where_they_repeat() {
    let pieces = ["a ", "b ", "c ", "DEMO_", "CANARY", "_7Q9", " d"];
    let tokens = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| json!({"token": text})));
    let chat = |texts: &[&str]| json!({"choices": [{"delta": {"content": " "}, "logprobs": {"content": tokens(texts)}}]});
    let cumulative = (1..=pieces.len()).map(|end| {
        let tokens = Vec::from_iter(pieces[..end].iter().map(|text| json!([-0.1, 7, text])));
        json!({"text": " ".repeat(end), "meta_info": {"output_token_logprobs": tokens}})
    });
    let sse = |events: Vec<Value>| {
        let events = events.iter().map(http::event);
        http::sse(events.chain([chat::DONE.to_owned()]))
    };
    for wire in [
        sse(pieces.chunks(1).map(chat).collect()),
        sse(cumulative.collect()),
        http::reply(200, "application/json", chat(&pieces).to_string()),
    ] {
        let reply = relay(&policy(MASK_CANARY), &wire);
        assert!(reply.is_complete && !reply.text().contains("DEMO_"), "{}", reply.text());
        assert!(relay(&policy(""), &wire).text().contains("DEMO_"));
    }
}

#[test]
fn a_cumulative_text_waits_only_for_its_end_and_is_masked_in_each_repeat() {
    let text = format!("a b c d e {CANARY} f");
    let events =
        || [2, 4, 6, 8, 10, 15, 25, 27].map(|end| json!({"text": text[..end], "meta_info": {}}));
    assert_eq!(shown_after_each(MASK_CANARY, events()), [1, 2, 3, 4, 5, 5, 7, 8]);
    let wire = http::sse(events().map(http::event));
    let received = relay(&policy(MASK_CANARY), &wire).events();
    let ends =
        Vec::from_iter(received[5..].iter().map(|event| &event["text"].as_str().unwrap()[10..]));
    assert_eq!(ends, ["[REDACTED]", "[REDACTED]", "[REDACTED] f"]);
}

#[test]
fn the_record_counts_events_and_the_time_in_which_nothing_left() {
    let mut link = begun(MASK_CANARY);
    // The third lets the second go, and waits itself.
    for token in ["Well ", "DEMO_", "x DEMO_", "CAN", "x. "] {
        link.server_says([token]).wait(Duration::from_millis(100));
    }
    let record = link.server_finishes().record();
    assert_eq!((&record["events"], &record["held_ms"]), (&json!(8), &json!(300.0)));
}

#[test]
fn the_limit_of_time_is_for_one_wait() {
    let source = format!("limits.hold_ms = 250\n{MASK_CANARY}");
    for (token, is_cut) in [("x DEMO_", false), ("\u{200b}", true)] {
        let mut link = begun(&source);
        for token in ["DEMO_", token, token, token] {
            link.server_says([token]).wait(Duration::from_millis(100));
        }
        assert_eq!(link.log.contains("hold_ms"), is_cut, "{token}");
    }
    for (text, is_cut) in [("Well. ", false), ("Well. DEMO_", true)] {
        let mut link = Link::asked(&policy(&source), &http::chat_request());
        link.server_sends(format!("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{text}"));
        assert_eq!(link.wait(Duration::from_secs(1)).log.contains("hold_ms"), is_cut, "{text}");
    }
}

#[test]
fn waiting_events_and_half_an_event_count_as_held() {
    let host = host(MASK_CANARY);
    let mut link = Link::begun(&host, SSE);
    link.server_says(["Well. "]);
    let idle = host.held();
    let long = " ".repeat(100_000);
    let held = |link: &mut Link, bytes: &str| {
        link.server_sends(http::chunk(bytes));
        (host.held() - idle + 50_000) / 100_000
    };
    let event = chat::token(&format!("{long}DEMO_"));
    assert_eq!(held(&mut link, &event), 1);
    assert_eq!(held(&mut link, &event[..100_000]), 2);
    assert_eq!(held(&mut link, &event[100_000..]), 1);
    assert_eq!(held(&mut link, &chat::token("x. ")), 0);
}

#[test]
fn ids_also_wait_for_as_much_text_as_the_longest_stop_string() {
    let shown = |stop: &str| {
        let request = json!({"prompt": "hi", "stop": [stop]}).to_string();
        let mut link = Link::asked(&policy(MASK_CANARY), &http::post("/v1/completions", request));
        let event = json!({"choices": [{"index": 0, "text": "One ", "token_ids": [7]}]});
        link.server_sends(http::SSE_HEAD).server_sends(http::chunk(http::event(event)));
        link.reply().events().len()
    };
    assert_eq!([shown(""), shown("the end")], [1, 0]);
}

#[test]
fn a_document_counts_as_held_until_it_has_left() {
    let host = host("release.contract = 'buffer'");
    let mut link = Link::to(&host);
    let wire = http::reply(200, "application/json", json!({"a": " ".repeat(100_000)}).to_string());
    let (start, end) = wire.split_at(wire.len() - 1);
    link.client_sends(http::chat_request()).server_sends(start);
    assert!((90_000..110_000).contains(&host.held()), "{}", host.held());
    assert!(link.server_sends(end).reply().is_complete && host.held() < 10_000);
}

#[test]
fn an_ending_also_ends_the_choices_that_were_only_held() {
    for (source, first) in [("", "DEMO_"), ("release.contract = 'sentence'", "So ")] {
        let mut link = begun(&format!("{source}\n{ABORT_CANARY}"));
        let events = [(0, "Well. "), (1, first), (2, "a "), (2, "b "), (0, CANARY)];
        link.server_sends(http::chunk(
            events.map(|(index, text)| chat::token_of(index, text)).concat(),
        ));
        for index in 0..3 {
            assert_eq!(link.reply().finish_reasons(index), ["content_filter"], "{source} {index}");
        }
    }
}

#[test]
fn a_framed_stream_without_its_last_event_is_whole_unless_text_is_in_doubt() {
    for (token, is_whole) in [("Well. ", true), ("DEMO_", false)] {
        let mut link = begun(MASK_CANARY);
        link.server_says(["So ", token]).server_sends(http::chunk(""));
        assert_eq!(link.record()["outcome"] == "completed", is_whole);
    }
}

#[test]
fn text_that_has_left_counts_as_held_while_a_unit_keeps_it() {
    let host = host("release.contract = 'sentence'");
    let mut link = Link::begun(&host, SSE);
    let sentence = format!("{}\n", " ".repeat(999));
    assert_eq!(link.server_says([&*sentence; 300]).reply().content().len(), 300_000);
    assert!((280_000..320_000).contains(&host.held()), "{}", host.held());
}
