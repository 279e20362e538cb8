//! A reload changes nothing but the verdict. The simulation tries the same at every event.

use std::sync::Arc;

use guard_engine::Host;
use guard_tests::client::Peer;
use guard_tests::memory::{Link, host, policy};
use guard_tests::service::Service;
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, chat, fake, http};
use serde_json::{Value, json};

const SSE: &str = "text/event-stream";
const UNRELATED: &str = "[[rule]]\nliterals = 'something else'";
const CARD: &str = "4012888888881881";

fn call(function: Value) -> Vec<u8> {
    let calls = json!([{"index": 0, "function": function}]);
    http::chunk(chat::chunk(json!({"index": 0, "delta": {"tool_calls": calls}})))
}

/// Starts a reply whose call of `pay` has come as far as `arguments`.
fn in_mid_call(host: &Arc<Host>, arguments: &str) -> Link {
    let tools = json!([{"function": {"name": "pay", "parameters": {"type": "object"}}}]);
    let request = json!({"messages": [], "tools": tools}).to_string();
    let mut link = Link::to(host);
    link.client_sends(http::post("/v1/chat/completions", request))
        .server_sends(http::SSE_HEAD)
        .server_sends(call(json!({"name": "pay", "arguments": arguments})));
    link
}

fn arguments(link: &Link) -> String {
    let path = "/choices/0/delta/tool_calls/0/function/arguments";
    link.reply().events().iter().filter_map(|event| event.pointer(path)?.as_str()).collect()
}

#[test]
fn new_rules_see_the_text_to_the_left_of_a_value() {
    for (before, after) in [("x = 0.", CARD), ("x = ", "[REDACTED]")] {
        for first in ["", CHECK_OFF] {
            let host = host(first);
            let mut link = Link::begun(&host, SSE);
            link.server_says([before]);
            host.reload(policy(UNRELATED));
            link.server_says([CARD]).server_finishes();
            assert_eq!(link.reply().content(), format!("{before}{after}"));
        }
    }
}

#[test]
fn a_large_embedding_stays_a_payload_after_a_reload() {
    let iban = fake::iban(&mut fastrand::Rng::with_seed(1), "DE", 22);
    let vector = format!("{}/{iban}/{}", "A".repeat(2000), "A".repeat(2000));
    let rows = json!({"object": "embedding", "embedding": vector}).to_string() + ",";
    let start = format!(r#"{{"data":[{}"#, rows.repeat(1200));
    let end = format!(r#"{}{{}}],"note":"{iban}"}}"#, rows.repeat(10));

    let host = host("");
    let mut link = Link::to(&host);
    link.client_sends(http::post("/v1/embeddings", r#"{"input":"a"}"#))
        .server_sends(http::chunked_head("application/json"))
        .server_sends(http::chunk(&start));
    assert!(link.at_client.len() > 4 << 20, "the start has not left");
    host.reload(policy(UNRELATED));
    link.server_sends(http::chunk(&end)).server_sends(http::chunk(""));
    let note = |value| format!(r#""note":"{value}""#);
    let expected = start + &end.replace(&note(iban.as_str()), &note("[REDACTED]"));
    assert!(link.reply().text() == expected);
}

#[test]
fn a_new_rule_masks_a_call_under_way_and_leaves_it_json() {
    for (reloaded, card) in [("", "[REDACTED]".into()), (CHECK_OFF, json!(4012888888881881_u64))] {
        let host = host(CHECK_OFF);
        let mut link = in_mid_call(&host, r#"{"card": "#);
        host.reload(policy(&format!("{reloaded}\n{UNRELATED}")));
        link.server_sends(call(json!({"arguments": format!("{CARD}}}")}))).server_finishes();
        assert_eq!(arguments(&link).parse::<Value>().unwrap(), json!({"card": card}));
    }
}

#[test]
fn a_call_under_way_finishes_under_the_tools_that_it_began_with() {
    for tools in ["tools.validate = true", "tools.deny = 'pay'"] {
        let host = host("");
        let mut link = in_mid_call(&host, r#"{"amount""#);
        host.reload(policy(tools));
        link.server_sends(call(json!({"arguments": ": 5}"}))).server_finishes();
        assert_eq!(arguments(&link), r#"{"amount": 5}"#);
        assert_eq!(link.record()["outcome"], "completed");

        let mut later = in_mid_call(&host, "{}");
        assert_eq!(arguments(later.server_finishes()).is_empty(), tools.contains("deny"));
    }
}

#[test]
fn a_call_is_approved_once_whatever_is_reloaded_meanwhile() {
    let host = host("tools.approve = 'pay'");
    let mut link = in_mid_call(&host, "{}");
    let [hold] = link.server_finishes().holds().try_into().unwrap();
    host.reload(policy(&format!("tools.approve = 'pay'\n{UNRELATED}")));
    assert_eq!(arguments(link.wake()), "");
    assert!(link.decide(&hold.id, true) && link.holds().is_empty());
    assert_eq!(arguments(&link), "{}");
}

#[test]
fn a_request_behind_a_monitored_one_is_guarded_once_the_policy_enforces() {
    let monitoring = format!("mode = 'monitor'\n{MASK_CANARY}");
    for (reloaded, shown) in [(MASK_CANARY, "[REDACTED]"), (&format!("{monitoring}#"), CANARY)] {
        let host = host(&monitoring);
        let mut link = Link::begun(&host, SSE);
        host.reload(policy(reloaded));
        link.client_sends(http::chat_request()).server_says(["first"]).server_finishes();
        link.at_client.clear();
        link.server_sends(http::sse(chat::stream([CANARY])));
        assert_eq!(link.reply().content(), shown);
    }
}

#[test]
fn a_reply_outlives_any_number_of_reloads_and_obeys_the_last() {
    let host = host(CHECK_OFF);
    let mut link = Link::begun(&host, SSE);
    for round in 0..200 {
        let source = format!("{CHECK_OFF}\nrelease.contract = 'window' # {}", round % 2);
        host.reload(policy(&source));
        link.server_says(["a "]);
    }
    host.reload(policy(MASK_CANARY));
    link.server_says([CANARY]).server_finishes();
    assert_eq!(link.reply().content(), "a ".repeat(200) + "[REDACTED]");
}

#[test]
fn reloads_under_an_open_stream_share_a_long_list() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut word = || fake::random(&mut rng, "abcdefghijklmnopqrstuvwxyz", 8);
    let phrases: Vec<_> = (0..100_000).map(|_| format!("{} {}", word(), word())).collect();
    let source = |round| {
        format!("[[rule]]\nliterals_file = 'list.txt'\n[[rule]]\nliterals = 'round {round}!'")
    };
    let service = Service::new(&source(0));
    std::fs::write(service.path("list.txt"), phrases.join("\n")).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream = listener.local_addr().unwrap();
    let guard = service.start(&format!("proxy --listen 127.0.0.1:0 --upstream {upstream}"));
    let mut client = Peer::connect(guard.address());
    client.send(http::chat_request());
    let mut server = Peer::new(listener.accept().unwrap().0);
    server.send(http::SSE_HEAD);

    let mut sizes = Vec::new();
    for (round, phrase) in (1..=12).zip(&phrases) {
        service.set_policy(&source(round));
        service.ok("reload");
        server.send(http::chunk(chat::token(&format!("round {round}! {phrase}.\n"))));
        client.until(|reply| reply.content().matches("[REDACTED]").count() == 2 * round);
        sizes.push(guard.mebibytes("RssAnon"));
    }
    println!("MiB after each reload: {sizes:?}");
    assert!(sizes[11] < sizes[1] + 30, "{sizes:?}");
}
