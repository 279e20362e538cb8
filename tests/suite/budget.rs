//! `limits.memory_bytes` holds in the real daemon, and the default limits leave room.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use guard_engine::check::{Check, Inquiry, Turn};
use guard_engine::{Host, Policy};
use guard_tests::client::Peer;
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::memory::{Link, policy};
use guard_tests::script::Lenient;
use guard_tests::upstream::Upstream;
use guard_tests::websocket::{self, TEXT, frame, masked_frame, texts};
use guard_tests::{PATIENCE, chat, http};
use serde_json::json;

const CHAT: &str = "/v1/chat/completions";
const LIMIT: &str = "limits.memory_bytes = '32MiB'";

/// The allocator keeps some of what is freed, and a buffer that grows is briefly there twice.
#[track_caller]
fn assert_near_the_limit(guard: &Guard, idle: usize) {
    let growth = guard.mebibytes("VmHWM") - idle;
    println!("the peak has grown by {growth} MiB");
    assert!(growth < 2 * 32, "{growth} MiB");
}

#[test]
fn replies_that_clients_do_not_read_count_against_the_limit() {
    // Its ids keep the document whole.
    let choice = json!({"text": "some words ".repeat(900_000), "token_ids": [7]});
    let document = format!(r#"{{"prompt_token_ids":[7],"choices":[{choice}]}}"#);
    on_both_drivers(|driver| {
        let server = Upstream::replying(http::reply(200, "application/json", &document));
        let guard = Guard::proxy(driver, &format!("defaults = false\n{LIMIT}"), server.address);
        let idle = guard.mebibytes("VmHWM");
        let mut clients = Vec::new();
        for _ in 0..20 {
            let mut client = Peer::connect(guard.address());
            client.send(http::chat_request());
            assert!(client.read(PATIENCE));
            clients.push(client);
        }
        assert_near_the_limit(&guard, idle);
        assert!(clients[0].message().unwrap().text() == document);
        assert!(clients[19].message().unwrap().text().contains("limits.memory_bytes"));
        drop(clients);
        guard_tests::eventually("there is room again", || {
            Peer::ask(guard.address(), &http::chat_request()).status() == 200
        });
    });
}

#[test]
fn the_tree_of_a_request_counts_against_the_limit() {
    let server = Upstream::replying(http::sse(chat::stream(["Fine."])));
    let guard = Guard::proxy("auto", &format!("{LIMIT}\ntools.validate = true"), server.address);
    let idle = guard.mebibytes("VmHWM");
    for item in ["0", "[]", r#""a""#, r#"{"a":0}"#] {
        let ask = |count| {
            let body = format!(
                r#"{{"messages":[],"tools":[],"extra":[{}]}}"#,
                vec![item; count].join(",")
            );
            Peer::ask(guard.address(), &http::post(CHAT, body)).text()
        };
        assert!(ask(600_000).contains("limits.memory_bytes"), "{item}");
        assert!(ask(40_000).contains("Fine."), "{item}");
    }
    assert_near_the_limit(&guard, idle);
}

#[test]
fn a_tool_call_of_100_000_tokens_fits_the_defaults() {
    let piece = |function| {
        chat::chunk(
            json!({"index": 0, "delta": {"tool_calls": [{"index": 0, "function": function}]}}),
        )
    };
    let body = [
        piece(json!({"name": "write", "arguments": r#"{"text": ""#})),
        piece(json!({"arguments": " word"})).repeat(100_000),
        piece(json!({"arguments": r#""}"#})),
        chat::stream::<&str>([]).concat(),
    ];
    let schema = json!({"properties": {"text": {"type": "string"}}});
    let tools = json!([{"function": {"name": "write", "parameters": schema}}]);
    let request = http::post(CHAT, json!({"messages": [], "tools": tools}).to_string());
    let mut link = Link::asked(&policy("tools.validate = true"), &request);
    link.server_trickles(&http::sse(&body), 16 * 1024);
    assert!(link.reply().text() == body.concat(), "{}", link.log);
}

/// Counts the turns that it is given to read.
#[derive(Default)]
struct Counting(AtomicUsize);

impl Check for Counting {
    fn open(
        &self,
        policy: &Arc<Policy>,
        turns: &[Turn],
        waker: &Waker,
    ) -> Option<Box<dyn Inquiry>> {
        self.0.fetch_add(turns.len(), Ordering::Relaxed);
        Lenient.open(policy, turns, waker)
    }
}

#[test]
fn a_check_reads_the_items_of_a_websocket_in_linear_time() {
    const ITEMS: usize = 10_000;
    let check = Arc::new(Counting::default());
    let host = Host::new(policy("check = [{ name = 'a' }]")).with_check("a", check.clone());
    let mut link = Link::to(&Arc::new(host));
    link.client_sends(websocket::REQUEST).server_sends(websocket::accept(""));
    let item = json!({"role": "user", "content": [{"type": "input_text", "text": "Go on."}]});
    let message = json!({"type": "conversation.item.create", "item": item}).to_string();
    for _ in 0..ITEMS {
        link.client_sends(masked_frame(TEXT, &message));
    }
    let created = json!({"type": "response.created", "event_id": "e", "response": {"id": "r"}});
    link.server_sends(frame(TEXT, created.to_string()));
    assert_eq!((texts(&link.at_server).len(), texts(&link.at_client).len()), (ITEMS, 1));
    let read = check.0.load(Ordering::Relaxed);
    assert!((ITEMS..12 * ITEMS).contains(&read), "{read}");
}
