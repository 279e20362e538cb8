//! Scopes that differ in mode and message, and what monitor mode goes on to find.

use std::io::Write;

use flate2::write::GzEncoder;
use guard_tests::client::Peer;
use guard_tests::memory::{Link, host, policy};
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::websocket::{self, TEXT, frame, masked_frame, texts};
use guard_tests::workers::{Mode, Workers};
use guard_tests::{ABORT_CANARY, CANARY, chat, http};
use serde_json::{Value, json};

use crate::control::{metrics, proxy};

const CARD: &str = "4111 1111 1111 1111";
const TRYING: &str = "[[scope]]\nname = 'trying'\nmodel = 'new'\nmode = 'monitor'\n";

fn ask(model: &str, text: &str) -> Vec<u8> {
    let body = json!({"messages": [{"role": "user", "content": text}], "model": model});
    http::post("/v1/chat/completions", body.to_string())
}

fn rules(record: &Value) -> Vec<&str> {
    record["findings"].as_array().unwrap().iter().map(|it| it["rule"].as_str().unwrap()).collect()
}

#[test]
fn a_scope_in_monitor_mode_changes_no_byte_and_its_neighbour_is_enforced() {
    let rest = format!(
        "release.contract = 'buffer'\n{ABORT_CANARY}[[rule]]\ndetect = 'email'\non = 'request'\n"
    );
    let one_monitors = format!("{rest}{TRYING}");
    let one_enforces =
        format!("mode = 'monitor'\n{rest}[[scope]]\nmodel = 'old'\nmode = 'enforce'");
    let events = chat::stream(["a ", "DEMO_CAN", "ARY_7Q9", " and ", CARD]);
    for policy in [one_monitors, one_enforces].map(|source| policy(&source)) {
        let request = ask("new", "I am ann@mail.test");
        let mut link = Link::asked(&policy, &request);
        assert!(request.ends_with(&link.request().body));
        link.server_sends(http::SSE_HEAD);
        for (number, event) in events.iter().enumerate() {
            link.server_sends(http::chunk(event));
            assert_eq!(link.reply().text(), events[..=number].concat());
        }
        link.server_sends(http::chunk(""));
        let record = link.record();
        assert!(link.reply().is_complete && record["mode"] == "monitor");
        assert_eq!((&record["outcome"], &record["status"]), (&json!("withheld"), &json!(422)));
        assert_eq!(rules(record), ["email", "canary", "card"]);

        let mut link = Link::asked(&policy, &ask("old", "I am ann@mail.test"));
        assert!(link.request().text().contains("I am [REDACTED]"));
        link.server_sends(http::sse(&events));
        assert!(link.reply().status() == 422 && link.record()["mode"] == "enforce");
    }
}

#[test]
fn a_scope_in_monitor_mode_passes_what_would_be_refused_or_cannot_be_read() {
    let policy = policy(&format!(
        "[[rule]]\nliterals = 'no'\naction = 'abort'\non = 'request'\n[[check]]\nname = 'away'\n{TRYING}"
    ));
    let mut packed = GzEncoder::new(Vec::new(), Default::default());
    write!(packed, r#"{{"choices":[{{"text":"{CARD}"}}]}}"#).unwrap();
    let packed = packed.finish().unwrap();
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: {}\r\n\r\n",
        packed.len()
    );
    for (text, reply, status) in [
        ("no", [head.as_bytes(), &packed].concat(), 422),
        ("yes", [head.as_bytes(), &vec![7; packed.len()]].concat(), 503),
        ("yes", http::sse([http::event(json!({"unknown": CARD}))]), 503),
        ("yes", http::reply(200, "text/plain; charset=utf-16", CARD), 503),
    ] {
        let mut link = Link::asked(&policy, &ask("new", text));
        link.server_trickles(&reply, 9);
        let sent = http::Message::parse(&reply).unwrap();
        assert!(link.reply().is_complete && link.reply().body == sent.body, "{text}");
        assert_eq!(link.reply().header("content-encoding"), sent.header("content-encoding"));
        assert_eq!(link.record()["status"], status);
        assert_eq!(rules(link.record()).contains(&"card"), status == 422);
        assert_eq!(Link::asked(&policy, &ask("old", text)).reply().status(), status);
    }
    // Neither leaves it certain that the server would take the monitored model.
    for body in [r#"{"model":"new","MODEL":"old"}"#, r#"{"model":"new",,"model":"old"}"#] {
        let link = Link::asked(&policy, &http::post("/v1/chat/completions", body));
        assert!(link.reply().status() == 400 && link.at_server.is_empty());
    }
}

#[test]
fn a_reply_keeps_its_mode_through_a_reload_and_a_socket_cannot_leave_it_unguarded() {
    let scope = |mode| format!("[[scope]]\nport = 8000\nmode = '{mode}'");
    for (from, to, expected) in [("enforce", "monitor", "[REDACTED]"), ("monitor", "enforce", CARD)]
    {
        let host = host(&scope(from));
        let mut link = Link::begun(&host, "text/event-stream");
        host.reload(policy(&scope(to)));
        assert_eq!(link.server_says([CARD]).server_finishes().reply().content(), expected);
    }

    let host = host(&scope("monitor"));
    let mut link = Link::to(&host);
    link.client_sends(websocket::REQUEST).server_sends(websocket::accept(""));
    let event =
        json!({"type": "response.output_text.delta", "item_id": "m", "delta": CARD}).to_string();
    link.client_sends(masked_frame(TEXT, r#"{"type":"first"}"#)).server_sends(frame(TEXT, &event));
    assert_eq!(texts(&link.at_client), [event]);
    host.reload(policy(&scope("enforce")));
    link.client_sends(masked_frame(TEXT, r#"{"type":"second"}"#));
    assert_eq!(texts(&link.at_server), [r#"{"type":"first"}"#]);
    assert!(link.record()["cause"].as_str().unwrap().contains("connect again"));
}

#[test]
fn a_request_that_a_worker_has_at_a_reload_gets_the_new_mode() {
    let scope =
        |mode| format!("{ABORT_CANARY}on = 'request'\n[[scope]]\nport = 8000\nmode = '{mode}'");
    for (mode, is_forwarded) in [("enforce", false), ("monitor", true)] {
        let host = host(&scope("monitor"));
        let mut link = Link::to(&host);
        Workers::set_mode(Mode::Busy);
        link.client_sends(ask("m", &format!("{} {CANARY}", "word ".repeat(10_000))));
        assert_eq!(Workers::waiting_jobs(), 1);
        host.reload(policy(&format!("{}\n# Changed.", scope(mode))));
        Workers::set_mode(Mode::Working);
        Workers::run();
        assert_eq!(!link.wake().at_server.is_empty(), is_forwarded);
    }
}

#[test]
fn monitor_mode_reads_on_after_a_would_be_abort() {
    let policy = policy(&format!(
        "mode = 'monitor'\n{ABORT_CANARY}[tools]\n[[rule]]\nname = 'ask'\nliterals = 'no'\naction = 'abort'\non = 'request'"
    ));
    let call = chat::chunk(
        json!({"index": 1, "finish_reason": "tool_calls", "delta": {"tool_calls": [{"function": {"name": "wipe"}}]}}),
    );
    let text = format!("a {CANARY} and {CARD}");
    for (question, reply, outcome, culprit) in [
        (
            "yes",
            http::sse(chat::stream(["a ", CANARY, " and ", CARD])),
            "partially_delivered",
            "canary",
        ),
        (
            "yes",
            http::reply(200, "application/json", json!({"choices": [{"text": text}]}).to_string()),
            "withheld",
            "canary",
        ),
        ("yes", http::reply(200, "text/plain", &text), "partially_delivered", "canary"),
        ("yes", http::sse([vec![call], chat::stream([CARD])].concat()), "withheld", "tools"),
        ("no", http::sse(chat::stream([CARD])), "withheld", "ask"),
    ] {
        let mut link = Link::asked(&policy, &ask("m", question));
        let record = link.server_trickles(&reply, 7).record();
        assert_eq!((&record["outcome"], &record["rule"]), (&json!(outcome), &json!(culprit)));
        assert!(rules(record).contains(&"card"), "{record}");
    }
}

#[test]
fn a_rules_message_outranks_its_scopes_and_that_the_top_levels() {
    let policy = policy(
        "abort.message = 'top'\n[[rule]]\nliterals = 'one'\naction = 'abort'\non = ['request', 'response']\n\
         [[rule]]\nliterals = 'two'\naction = 'abort'\non = ['request', 'response']\nmessage = 'own'\n\
         [[scope]]\nmodel = 'hr'\nabort.message = 'scoped'",
    );
    for (model, word, message) in
        [("m", "one", "top"), ("hr", "one", "scoped"), ("hr", "two", "own")]
    {
        assert_eq!(
            Link::asked(&policy, &ask(model, word)).reply().json()["error"]["message"],
            message
        );
        let mut link = Link::asked(&policy, &ask(model, "hi"));
        link.server_sends(http::sse(chat::stream(["a ", word])));
        assert_eq!(link.reply().content(), format!("a {message}"));
    }
    for (source, error) in [
        ("[[rule]]\nliterals = 'a'\nmessage = 'b'", "message is for action"),
        ("[[rule]]\nliterals = 'a'\naction = 'abort'\nmessage = 'a'", "would itself be"),
        (
            "[[scope]]\nport = 1\nabort.message = 'a'\n[[scope.rule]]\nliterals = 'a'",
            "would itself be",
        ),
    ] {
        let refusal = guard_engine::Policy::parse(source, |_| unreachable!()).err().unwrap();
        assert!(refusal.to_string().contains(error), "{refusal}");
    }
}

#[test]
fn metrics_count_by_scope_and_status_fails_without_the_server_or_a_required_model() {
    let service = Service::new("[[scope]]\nname = 'hr'\nmodel = 'hr'");
    let server = Upstream::replying(http::sse(chat::stream([CARD])));
    let guard = proxy(&service, "auto", &server);
    for model in ["hr", "hr", "other"] {
        Peer::ask(guard.address(), &ask(model, "hi"));
    }
    let lines =
        [r#"findings_total{rule="card",scope="hr"} 2"#, r#"replies_total{outcome="completed"} 1"#];
    guard_tests::eventually("all are counted", || {
        lines.iter().all(|it| metrics(&service).contains(it))
    });
    service.ok("status");
    drop(server);
    assert_eq!((service.cli("status").0, service.states()), (3, "no_server".into()));

    let server = Upstream::replying(Vec::new());
    for (required, code) in [(true, 3), (false, 0)] {
        let service =
            Service::new(&format!("[verdict]\nsocket = 'away.sock'\nrequired = {required}"));
        let _guard = proxy(&service, "auto", &server);
        assert_eq!(service.cli("status").0, code);
    }
}
