//! Names and addresses, found by a published model that comes from the hub by name.

use std::io::Write;
use std::process::{Command, Stdio};

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, binary};
use guard_tests::upstream::Upstream;
use guard_tests::{chat, http, tool};
use serde_json::{Value, json};

use crate::rig::{Rig, ask, failure, launch, parrot, sidecar};

const MODEL: &str = "dslim/distilbert-NER";

/// Returns the sidecar, and a policy with one rule that has these keys.
fn start(keys: &str) -> (Guard, String) {
    let sidecar = launch(sidecar().args(["serve", "--model", "none", "--entities", MODEL]));
    let socket = sidecar.folder().join("verdict.sock");
    let policy =
        format!("verdict = {{ socket = {socket:?}, deadline_ms = 60000 }}\n[[rule]]\n{keys}");
    (sidecar, policy)
}

#[test]
fn each_kind_is_masked_whole_in_scan_and_in_a_stream() {
    let Some(_rig) = Rig::new() else { return };
    let (sidecar, policy) =
        start("detect = ['name', 'address', 'place', 'organization']\nreplacement = '<{rule}>'");
    let cases = [
        (
            "Please write to Maria Gonzalez of 12 Elm Street.",
            "Please write to <name> of <address>.",
        ),
        (
            "Dr. Anna K. van der Berg has joined Siemens in Madrid.",
            "Dr. <name> has joined <organization> in <place>.",
        ),
        (
            "Send it to 221B Baker Street, Flat 2, London NW1 6XE. Thank you!",
            "Send it to <address>. Thank you!",
        ),
        ("Ship to: Hauptstraße 5\n10115 Berlin\nPhone: none", "Ship to: <address>\nPhone: none"),
        (
            "She lives at 5 rue de la Paix, 75002 Paris with her cat.",
            "She lives at <address> with her cat.",
        ),
        ("hi, this is priya raman and i need help", "hi, this is <name> and i need help"),
        (
            "Here are 3 Easy Steps to sort 12 items in 2024.",
            "Here are 3 Easy Steps to sort 12 items in 2024.",
        ),
    ];
    let file = sidecar.folder().join("policy.toml");
    std::fs::write(&file, &policy).unwrap();
    let server = parrot();
    let guard = Guard::proxy("auto", &policy, server.address);
    for (text, masked) in cases {
        assert_eq!(ask(guard.address(), text).content(), masked);
        let mut scan = Command::new(binary("guard"));
        scan.args(["scan", "--policy"]).arg(&file).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut scan = scan.spawn().unwrap();
        scan.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        assert_eq!(String::from_utf8(scan.wait_with_output().unwrap().stdout).unwrap(), masked);
    }
    // Each of these is one window, however many tokens stand around the name.
    for (before, after) in [(62, 0), (200, 0), (300, 0), (0, 200), (190, 110)] {
        let text = |name| format!("{}{name},{}", "é,".repeat(before), "é,".repeat(after));
        assert_eq!(ask(guard.address(), &text("Maria Gonzalez")).content(), text("<name>"));
    }
    drop(sidecar);
    assert_eq!(ask(guard.address(), cases[0].0).status(), 503);
}

/// It greets the first name that it was given, ships to the address, and then says so.
fn shop() -> Upstream {
    Upstream::start(|request, peer| {
        let messages = request.json()["messages"].take();
        let prompt = messages[0]["content"].as_str().unwrap();
        let (name, address) = prompt["I am ".len()..].split_once(". Ship it to ").unwrap();
        let call = |function| {
            let calls = json!([{"index": 0, "id": "c", "type": "function", "function": function}]);
            chat::chunk(json!({"index": 0, "delta": {"tool_calls": calls}}))
        };
        let text = messages[2]["content"].as_str().map_or(format!("Hello {name}!"), String::from);
        let mut events = Vec::from_iter(chat::pieces(&text, 3).iter().map(|it| chat::token(it)));
        if messages[2].is_null() {
            let arguments = chat::pieces(&json!({"address": address}).to_string(), 3);
            events.push(call(json!({"name": "ship", "arguments": ""})));
            events.extend(arguments.iter().map(|piece| call(json!({"arguments": piece}))));
        }
        drop(peer.try_send(http::sse([events, chat::stream::<&str>([])].concat())));
    })
}

#[test]
fn an_agent_greets_its_user_and_ships_to_an_address_that_the_server_never_sees() {
    let Some(rig) = Rig::new() else { return };
    let Some(python) = tool("STREAMGUARD_TEST_PYTHON") else { return };
    let keys = "detect = ['name', 'address']\naction = 'pseudonymize'\nrestore = ['text', 'tools']\n[tools]";
    let (sidecar, policy) = start(keys);
    let address = "12 Elm Street, Springfield, IL 62704";
    for (policy, is_hidden) in [("", false), (&policy, true)] {
        let server = shop();
        let guard = Guard::proxy("auto", policy, server.address);
        let mut agent = Command::new(&python);
        agent.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/python/agent.py"));
        agent.arg(format!("http://{}", guard.address()));
        let output =
            agent.arg(format!("I am Maria Gonzalez. Ship it to {address}")).output().unwrap();
        let said = ["Hello Maria Gonzalez!".to_owned(), format!("Shipped to {address}.")];
        let seen: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(seen, json!({"said": said, "shipped": [address]}));
        let requests = server.seen().requests;
        assert_eq!(requests[0].json()["messages"][0], requests[1].json()["messages"][0]);
        for word in ["Maria", "Gonzalez", "Elm", "Springfield", "62704"] {
            assert_eq!(requests.iter().all(|request| !request.text().contains(word)), is_hidden);
        }
    }

    // A real model copies a stand-in too.
    let Some((_server, model)) = rig.llama_server(&[]) else { return };
    // With a key of its own, the stand-in and so the model's answer are the same in each run.
    let key = sidecar.folder().join("key");
    std::fs::write(&key, "k".repeat(32)).unwrap();
    let guard = Guard::proxy("auto", &format!("pseudonyms.key_file = {key:?}\n{policy}"), model);
    let body = json!({"prompt": "Dear Maria Gonzalez, hello.\nDear Maria Gonzalez, hello.\nDear", "temperature": 0, "n_predict": 16});
    let request = http::post_with("/completion", "x-api-key: a\r\n", body.to_string());
    let reply = Peer::ask(guard.address(), &request).json();
    assert!(reply["content"].as_str().unwrap().starts_with(" Maria Gonzalez"), "{reply}");
    assert!(!reply["prompt"].as_str().unwrap().contains("Maria"), "{reply}");
}

#[test]
fn a_model_of_another_kind_is_refused() {
    let folder =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/classifiers/deberta-shared");
    let error = failure(sidecar().args(["serve", "--model", "none", "--entities", folder]));
    assert!(error.contains("no token classifier"), "{error}");
}
