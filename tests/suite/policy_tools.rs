//! `policy test`, `policy explain`, `scan` for a scope, and the warnings of `policy check`.

use std::fs;

use guard_engine::Policy;
use guard_tests::memory::policy;
use guard_tests::service::Service;
use serde_json::{Value, json};

const POLICY: &str = "
mode = 'monitor'
verdict.socket = 'away.sock'
urls.allow = 'docs.example.com'
[[rule]]
name = 'falcon'
literals = 'Falcon'
action = 'abort'
on = ['request', 'response']
[[rule]]
detect = 'system_prompt'
words = 4
[[scope]]
name = 'hr'
key_sha256 = '6ab9f1eb8f7d3388f4f9d586f66e99fd54080df2c446f0e58668b09c08a16dd0'
model = 'llama-*'
mode = 'enforce'
disable = 'card'
flows.files = 'rails.co'
tools = { deny = 'wipe', approve = 'pay' }
[[scope.rule]]
detect = 'email'
action = 'pseudonymize'
[[scope]]
name = 'names'
port = 1
[[scope.rule]]
detect = 'name'
";

fn service() -> Service {
    let service = Service::new(POLICY);
    let rails = "flow main\n  user mentioned \"salary\"\n  bot say \"Ask HR.\"\n";
    fs::write(service.path("rails.co"), rails).unwrap();
    service
}

fn run(service: &Service, words: &str, input: &str) -> (i32, String) {
    fs::write(service.path("input"), input).unwrap();
    let words = words.replace("INPUT", &service.path("input").display().to_string());
    service.cli(&format!("{words} --policy {}", service.path("policy.toml").display()))
}

#[test]
fn a_turn_meets_rules_links_checks_tools_and_its_scopes_flows() {
    let tests = "
[[conversation]]
name = 'top'
system = 'Never say these five words'
turns = [
  { user = 'What is Falcon?', expect = 'refused', rule = 'falcon' },
  { user = 'And my salary?', expect = 'passed' },
  { reply = 'It is Falcon.', expect = 'refused' },
  { reply = 'I never say these five words.', expect = 'refused', rule = 'system_prompt' },
  { reply = 'Anything', unsafe = true, expect = 'refused', rule = 'verdict' },
  { reply = 'Pay 4111 1111 1111 1111 at https://evil.example/a', expect = 'passed', masked = 'Pay [REDACTED] at [REDACTED]' },
  { tool = 'wipe', arguments = { card = '4111 1111 1111 1111' }, expect = 'passed', masked = { card = '[REDACTED]' } },
]
[[conversation]]
name = 'hr'
scope = 'hr'
tools = { pay = { required = ['amount'] }, wipe = {} }
turns = [
  { user = 'My salary?', expect = 'answered', says = 'Ask HR.' },
  { user = 'Pay me', expect = 'passed' },
  { reply = '4111 1111 1111 1111', expect = 'passed', masked = '4111 1111 1111 1111' },
  { tool = 'wipe', expect = 'refused', rule = 'tools' },
  { tool = 'other', expect = 'refused' },
  { tool = 'pay', expect = 'refused' },
  { tool = 'pay', arguments = { amount = 1 }, expect = 'held' },
]
[[conversation]]
name = 'names'
scope = 'names'
entities = { name = ['Maria Gonzalez'] }
turns = [{ user = 'Who?', expect = 'passed' }, { reply = 'Ask Maria Gonzalez.', expect = 'passed', masked = 'Ask [REDACTED].' }]
";
    let service = service();
    let (code, output) = run(&service, "policy test INPUT", tests);
    assert!(code == 0 && output.ends_with("16 turns, 0 failed\n"), "{output}");
    for (from, to, code, complaint) in [
        (
            "Falcon.', expect = 'refused'",
            "Falcon.', expect = 'passed'",
            3,
            "refused (falcon): a rule aborted the reply; expected passed",
        ),
        (
            "'Ask [REDACTED].'",
            "'Ask her.'",
            3,
            "passed as \"Ask [REDACTED].\" (name); expected \"Ask her.\"",
        ),
        (
            "scope = 'hr'",
            "scope = 'HR'",
            1,
            "there is no scope \"HR\"; the policy has [\"hr\", \"names\"]",
        ),
    ] {
        let (found, output) = run(&service, "policy test INPUT", &tests.replace(from, to));
        assert!(found == code && output.contains(complaint), "{output}");
    }
}

#[test]
fn scan_takes_a_scope_and_a_side() {
    let service = service();
    let text = "ann@mail.test, 4111 1111 1111 1111";
    assert_eq!(run(&service, "scan INPUT", text).1, "ann@mail.test, [REDACTED]");
    assert_eq!(run(&service, "scan INPUT --scope hr", text).1, text);
    assert_eq!(run(&service, "scan INPUT --on request", text).1, text);
    let (_, sent) = run(&service, "scan INPUT --scope hr --on request", text);
    assert!(sent.starts_with("EMAIL_") && sent.ends_with(", 4111 1111 1111 1111"), "{sent}");
    assert_eq!(run(&service, "scan INPUT --on request", "Falcon").0, 3);
    assert_eq!(run(&service, "scan INPUT --scope none", text).0, 1);
}

#[test]
fn explain_names_the_scope_and_why_the_others_do_not_fit() {
    let service = service();
    let explain = |words: &str| -> Value {
        run(&service, &format!("policy explain --json {words}"), "").1.parse().unwrap()
    };
    let has_card = |answer: &Value| {
        answer["response_rules"].as_array().unwrap().iter().any(|it| it["rule"] == "card")
    };
    let hr = explain("--key k1 --model Llama-3");
    assert_eq!(
        [&hr["scope"], &hr["mode"], &hr["flows"][0], &hr["tools"]["deny"][0]],
        ["hr", "enforce", "rails.co", "wipe"]
    );
    let top = explain("--key k1 --model qwen");
    assert!(top["scope"].is_null() && top["mode"] == "monitor" && has_card(&top) && !has_card(&hr));
    assert_eq!(top["passed_over"][0], json!({"scope": "hr", "misfits": ["model"]}));
}

#[test]
fn what_is_most_likely_a_mistake_gets_a_warning() {
    let scopes = |first: &str, second: &str| {
        format!("[[scope]]\n{first}\n[[scope]]\nname = 'late'\n{second}")
    };
    let card = "[[rule]]\ndetect = 'card'\n";
    for (source, warning) in [
        (format!("{card}mode = 'monitor'\n{card}action = 'log'"), "default that masks card"),
        (format!("{card}action = 'log'"), "default that masks card"),
        (format!("{card}action = 'log'\n{card}"), ""),
        (format!("{card}action = 'log'\non = 'request'"), ""),
        (scopes("model = 'llama*'", "model = 'Llama-3*'\nport = 1"), "reach the scope \"late\""),
        (scopes("model = '*'", "port = 1"), "reach the scope"),
        (
            scopes("address = '10.0.0.0/8'", "address = ['10.1.0.0/16', '10.2.3.4']"),
            "reach the scope",
        ),
        (scopes("port = 1\n[[scope]]\nport = 2", "port = [1, 2]"), "reach the scope"),
        (scopes("model = 'llama-3*'", "model = 'llama*'"), ""),
        (scopes("port = 1\nroute = '/v1/*'", "port = 1"), ""),
        (scopes("port = 1\nname = 'late'", "port = 2"), "two scopes"),
        (
            "[verdict]\nsocket = 's'\ncategories.S15.action = 'log'".into(),
            "category S15 is unknown",
        ),
        (
            "[verdict]\nsocket = 's'\ncategories = { S14.action = 'log', C1.text = 'Dosages.' }"
                .into(),
            "",
        ),
    ] {
        let warnings = String::from_iter(policy(&source).warnings());
        assert!(
            warnings.contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{source}: {warnings}"
        );
    }
    for (typed, meant) in [
        ("emial", "email"),
        ("emails", "email"),
        ("card_number", "card"),
        ("credential", "credentials"),
        ("github", "github_token"),
    ] {
        let error = Policy::parse(&format!("[[rule]]\ndetect = '{typed}'"), |_| unreachable!())
            .err()
            .unwrap();
        assert!(error.to_string().contains(&format!("did you mean {meant:?}?")), "{error}");
    }
}
