//! Rules for names, with a scripted model. The sidecar's tests have a real one.

use std::time::Duration;

use guard_tests::memory::{Link, policy};
use guard_tests::service::Service;
use guard_tests::tagger::Tagger;
use guard_tests::{chat, http};
use serde_json::json;

use crate::pseudonyms::{request, stand_ins};
use crate::tools;

const NAMES: &str = "[[rule]]\ndetect = 'name'\n";

/// It knows Šárka only after a greeting.
fn tagger() -> Tagger {
    Tagger::finding(&[("", "Maria Gonzalez"), ("Dear ", "Šárka")])
}

fn asked(source: &str, prompt: &str) -> Link {
    let mut link = Link::to(&tagger().host(&policy(source)));
    link.client_sends(request(&[("user", prompt)]));
    link
}

#[test]
fn a_name_is_masked_at_every_cut_and_wherever_it_recurs() {
    let text = "Dear Šárka, welcome aboard. Ask Maria Gonzalez! Šárka knows, and Šárkas do not";
    for (keys, expected) in [
        (
            "",
            "Dear [REDACTED], welcome aboard. Ask [REDACTED]! [REDACTED] knows, and Šárkas do not",
        ),
        ("except = 'šárka'\nreplacement = '<{rule}>'", &text.replace("Maria Gonzalez", "<name>")),
        ("action = 'log'", text),
        ("mode = 'monitor'", text),
        (
            "[release]\ncontract = 'buffer'",
            &text.replace("Maria Gonzalez", "[REDACTED]").replacen("Šárka", "[REDACTED]", 2),
        ),
    ] {
        for size in 1..text.len() {
            let mut link = asked(&format!("{NAMES}{keys}"), "Hello");
            link.server_trickles(&http::sse(chat::stream(chat::pieces(text, size))), 64);
            assert_eq!(link.reply().content(), expected, "{keys}: {size}");
            assert_eq!(link.record()["findings"][0]["rule"], "name");
            assert_eq!(link.record()["checks"], json!([{"name": "entities", "result": "pass"}]));
        }
    }
}

#[test]
fn a_sentence_waits_for_the_model_and_is_asked_about_once() {
    let tagger = tagger();
    let mut link = Link::begun(&tagger.host(&policy(NAMES)), "text/event-stream");
    link.server_says(["All is well.", " All is well.", " Now"]);
    assert_eq!(link.reply().content(), "All is well. All is well.");
    tagger.0.lock().is_silent = true;
    link.server_says([" for more!", " And"]);
    assert!(link.reply().content().ends_with("well.") && !link.reads_server());
    tagger.0.lock().is_silent = false;
    assert!(link.wake().reply().content().ends_with("more!"));
    assert_eq!(tagger.0.lock().questions, ["All is well.", "Now for more!"]);
}

#[test]
fn an_abort_shows_nothing_of_the_name() {
    let mut link = asked(&format!("{NAMES}action = 'abort'"), "Hello");
    link.server_sends(http::SSE_HEAD).server_says([
        "All is well.",
        " Ask Maria",
        " Gonzalez",
        " now!",
        " Then",
    ]);
    assert_eq!(link.reply().content(), "All is well.");
    assert_eq!(link.reply().finish_reasons(0), ["content_filter"]);
    let refused = asked(&format!("{NAMES}action = 'abort'\non = 'request'"), "I am Maria Gonzalez");
    assert!(refused.at_server.is_empty() && refused.reply().status() == 422);
}

#[test]
fn a_name_of_the_request_is_known_in_the_reply() {
    let mut link = asked(&format!("{NAMES}on = ['request', 'response']"), "Šárka? Dear Šárka!");
    assert_eq!(link.request().json()["messages"][0]["content"], "[REDACTED]? Dear [REDACTED]!");
    link.server_sends(http::sse(chat::stream(["Šár", "ka it is"])));
    assert_eq!(link.reply().content(), "[REDACTED] it is");
}

#[test]
fn a_name_in_escaped_json_is_pseudonymized_and_comes_back() {
    let source = format!("{NAMES}action = 'pseudonymize'\non = ['request', 'response']");
    let mut link = asked(&source, r#"{"text": "Dear \u0160\u00e1rka"}"#);
    let stand_in = stand_ins(&link.request().text()).remove(0);
    assert!(stand_in.starts_with("NAME_") && !link.request().text().contains("rka"));
    link.server_sends(http::sse(chat::stream(chat::pieces(
        &format!("Dear {stand_in}, meet Maria Gonzalez"),
        2,
    ))));
    assert_eq!(link.reply().content(), "Dear Šárka, meet [REDACTED]");
}

#[test]
fn a_name_in_a_call_is_masked_before_the_call_is_judged() {
    for (dialect, wire) in tools::replies("send", r#"{"to":"Maria Gonzalez"}"#) {
        for (source, is_masked) in [("", false), (NAMES, true)] {
            let mut link = asked(&format!("tools.validate = false\n{source}"), "Hello");
            let received = tools::received(link.server_trickles(&wire, 50));
            let seen = [!received.contains("Maria"), received.contains("[REDACTED]")];
            assert!(
                seen == [is_masked; 2] && link.record()["cause"].is_null(),
                "{dialect}: {received}"
            );
        }
    }
}

#[test]
fn the_ids_of_a_prompt_are_emptied_since_they_may_spell_a_name() {
    let reply =
        json!({"choices": [{"message": {"content": "Hello"}}], "prompt_token_ids": [1, 2, 3]});
    for (source, ids) in [("", json!([1, 2, 3])), (NAMES, json!([]))] {
        let mut link = asked(source, "I am Maria Gonzalez");
        link.server_sends(http::reply(200, "application/json", reply.to_string()));
        assert_eq!(link.reply().json()["prompt_token_ids"], ids);
    }
}

#[test]
fn without_the_sidecar_a_rule_refuses_unless_it_is_optional() {
    let reply = http::sse(chat::stream(["Maria Gonzalez"]));
    for side in ["request", "response"] {
        let source = format!("{NAMES}on = '{side}'\n");
        let link = Link::asked(&policy(&source), &request(&[("user", "Hello")]));
        assert!(link.at_server.is_empty() && link.reply().status() == 503, "{side}");
        assert_eq!(link.record()["outcome"], "unresolved");

        for optional in ["required = false", "[verdict]\nsocket = 'v'\non = []\nrequired = false"] {
            let mut link = Link::asked(
                &policy(&format!("{source}{optional}")),
                &request(&[("user", "Hello")]),
            );
            assert_eq!(link.server_sends(&reply).reply().content(), "Maria Gonzalez");
            assert_eq!(link.record()["checks"][0]["result"], "unchecked");
        }

        let tagger = tagger();
        tagger.0.lock().is_silent = true;
        let mut link = Link::to(&tagger.host(&policy(&source)));
        link.client_sends(request(&[("user", "Hello")]));
        if side == "response" {
            link.server_sends(&reply);
        }
        link.wait(Duration::from_secs(11));
        assert!(link.record()["outcome"] == "unresolved" && !link.reply().text().contains("Maria"));
    }
    let mut health = Link::asked(&policy(NAMES), b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n");
    health.server_sends(http::reply(200, "application/json", r#"{"status":"ok"}"#));
    assert_eq!(health.reply().status(), 200);
}

#[test]
fn policy_check_and_scan_say_what_is_missing() {
    let service = Service::new(NAMES);
    let path = service.path("policy.toml").display().to_string();
    assert!(service.ok(&format!("policy check {path}")).contains("--entities"));
    let (code, output) = service.cli(&format!("scan --policy {path} {path}"));
    assert!(code == 1 && output.contains("--entities") && !output.contains("detect"), "{output}");
}
