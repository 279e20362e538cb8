//! Slow work goes to the host's executor, and ordinary work does not.

use std::sync::Arc;

use guard_engine::Policy;
use guard_tests::memory::{Link, host, policy};
use guard_tests::workers::{Mode, Workers};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, colang, http};
use serde_json::{Value, json};

/// A policy, a request and its reply.
struct Case(&'static str, Arc<Policy>, Value, Vec<u8>);

fn prose(bytes: usize) -> String {
    "some words ".repeat(bytes / 11)
}

fn asking(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}]})
}

fn post(request: &Value) -> Vec<u8> {
    http::post("/v1/chat/completions", request.to_string())
}

fn on_requests(rule: &str) -> String {
    format!("{rule}on = 'request'")
}

fn slow_cases() -> Vec<Case> {
    let short = || http::sse(chat::stream(["Fine."]));
    let flows = colang::policy(include_str!("../../examples/overrides/rails.co"), "");
    let turn = |number| json!({"role": "user", "content": format!("Turn {number}")});
    let tools = json!([{"function": {"name": "f", "parameters": {"type": "object"}}}]);
    let call = json!({"index": 0, "function": {"name": "f", "arguments": "{}"}});
    let call = chat::chunk(json!({"index": 0, "delta": {"tool_calls": [call]}}));
    let system = json!({"messages": [{"role": "system", "content": prose(30_000)}]});
    let document = json!({"choices": [{"message": {"content": prose(100_000)}}]});
    vec![
        Case("a prompt", policy(&on_requests(MASK_CANARY)), asking(&prose(500_000)), short()),
        Case("flows", flows, json!({"messages": Vec::from_iter((0..20).map(turn))}), short()),
        Case(
            "a schema",
            policy("tools.validate = true"),
            json!({"messages": [], "tools": tools}),
            http::sse([call, chat::finish(0), chat::DONE.into()]),
        ),
        Case("an index", policy("[[rule]]\ndetect = 'system_prompt'"), system, short()),
        Case("an event", policy(""), asking("Go on."), http::sse(chat::stream([prose(100_000)]))),
        Case(
            "a document",
            policy(""),
            asking("Go on."),
            http::reply(200, "application/json", document.to_string()),
        ),
    ]
}

/// The server answers as soon as it has been asked.
fn play(link: &mut Link, reply: &[u8], has_answered: &mut bool) {
    if !link.at_server.is_empty() && !std::mem::replace(has_answered, true) {
        link.server_sends(reply);
    }
}

#[test]
fn slow_work_waits_for_a_worker_and_then_changes_nothing() {
    for Case(name, policy, request, reply) in slow_cases() {
        Workers::set_mode(Mode::Busy);
        let mut link = Link::asked(&policy, &post(&request));
        let mut has_answered = false;
        play(&mut link, &reply, &mut has_answered);
        assert!(Workers::waiting_jobs() > 0 && link.at_client.is_empty(), "{name}");

        Workers::set_mode(Mode::Working);
        play(link.wake(), &reply, &mut has_answered);
        assert!(link.request().json() == request, "{name}");
        assert!(link.reply().body == http::Message::parse(&reply).unwrap().body, "{name}");
    }
}

#[test]
fn a_full_executor_answers_503_and_ordinary_requests_go_on() {
    Workers::set_mode(Mode::Full);
    for Case(name, policy, request, reply) in slow_cases() {
        let mut link = Link::asked(&policy, &post(&request));
        play(&mut link, &reply, &mut false);
        let refusal = link.reply();
        assert_eq!((refusal.status(), refusal.header("retry-after")), (503, Some("1")), "{name}");

        let mut link = Link::asked(&policy, &post(&asking("Hello")));
        assert_eq!(link.server_sends(http::sse(chat::stream(["Hi"]))).reply().content(), "Hi");
    }
}

#[test]
fn a_long_prompt_is_scanned_as_it_arrives_and_masked_wherever_it_is_cut() {
    let request = post(&asking(&format!("{0}{CANARY} {0}", prose(300_000))));
    let secret_at = request.windows(4).position(|bytes| bytes == b"DEMO").unwrap();
    for cut in secret_at - 1..=secret_at + CANARY.len() {
        let mut link = Link::new(&policy(&on_requests(MASK_CANARY)));
        Workers::set_mode(Mode::Busy);
        link.client_sends(&request[..cut]);
        assert_eq!(Workers::waiting_jobs(), 1);
        Workers::set_mode(Mode::Working);
        let received = link.wake().client_sends(&request[cut..]).request().text();
        assert!(received.contains("words [REDACTED] some") && !received.contains("DEMO"));
    }
    assert!(Link::asked(&policy(CHECK_OFF), &request).request().text().contains(CANARY));
}

#[test]
fn what_a_worker_has_at_a_reload_is_judged_by_the_new_policy() {
    let text = format!("{}{CANARY}", prose(100_000));
    let document = json!({"choices": [{"message": {"content": text}}]}).to_string();
    let replies =
        [http::reply(200, "application/json", document), http::sse(chat::stream([&text]))];
    let unrelated = "[[rule]]\nliterals = 'other'\n";
    for (rule, leaks) in [(ABORT_CANARY, false), (MASK_CANARY, false), (unrelated, true)] {
        let reload_while_busy = |reloaded: &str, send: &dyn Fn(&mut Link)| {
            let host = host("");
            let mut link = Link::to(&host);
            Workers::set_mode(Mode::Busy);
            send(&mut link);
            assert_eq!(Workers::waiting_jobs(), 1);
            host.reload(policy(reloaded));
            link.wake();
            Workers::set_mode(Mode::Working);
            link.wake();
            assert!(link.at_server.len() + link.at_client.len() > 100);
            link
        };
        let link = reload_while_busy(&on_requests(rule), &|link| {
            link.client_sends(post(&asking(&text)));
        });
        assert_eq!(String::from_utf8_lossy(&link.at_server).contains(CANARY), leaks);
        for reply in &replies {
            let link = reload_while_busy(rule, &|link| {
                link.client_sends(http::chat_request()).server_sends(reply);
            });
            assert_eq!(link.reply().text().contains(CANARY), leaks);
        }
    }
}
