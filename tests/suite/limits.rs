//! Input past a limit gets a refusal that names it, from a daemon with little memory and time; and
//! what users really bring passes.

use std::io::Read;

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, limited};
use guard_tests::memory::{self, Link};
use guard_tests::upstream::Upstream;
use guard_tests::{chat, http};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const POLICY: &str = "
    limits = { response_bytes = '24MiB', hold_ms = 3000, server_idle_ms = 5000 }
    release.enforce_json = true
    tools.validate = true
    [[rule]]\nregex = '<[^>]*>'\non = ['request', 'response']";

/// What the client is told. The rig gives up after 20 seconds.
fn refusal(request: &[u8], reply: Vec<u8>) -> String {
    refusal_under(POLICY, request, reply)
}

/// A call is held while it is judged, which on a busy machine can take seconds.
fn judgement(request: &[u8], reply: Vec<u8>) -> String {
    refusal_under(&POLICY.replace("hold_ms = 3000", "hold_ms = 60000"), request, reply)
}

fn refusal_under(policy: &str, request: &[u8], reply: Vec<u8>) -> String {
    let server = Upstream::replying(reply);
    let mut command = limited("data=536870912", &Guard::proxy_command("guard", server.address));
    let guard = Guard::start(command.args(["--threads", "1"]), policy);
    let mut client = Peer::connect(guard.address());
    let _may_be_refused = client.try_send(request);
    let text = client.message().unwrap().text();
    // It is still alive, and not busy.
    assert_eq!(Peer::ask(guard.address(), b"CONNECT a HTTP/1.1\r\n\r\n").status(), 405);
    text[text.len().saturating_sub(400)..].to_owned()
}

/// A gibibyte of spaces.
fn bomb() -> Vec<u8> {
    zstd::encode_all(std::io::repeat(b' ').take(1 << 24), 1).unwrap().repeat(64)
}

fn call(index: usize, name: &str, arguments: &str) -> String {
    let call = json!({"index": index, "id": index.to_string(), "function": {"name": name, "arguments": arguments}});
    chat::chunk(json!({"index": 0, "delta": {"tool_calls": [call]}}))
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

#[test]
fn a_request_past_a_limit_is_told_which() {
    let chunked = |chunk: &str| {
        format!("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{chunk}").into_bytes()
    };
    for (request, limit) in [
        (http::post_with(CHAT, &format!("A: {}\r\n", "a".repeat(70_000)), ""), "65536 bytes"),
        (http::post_with(CHAT, &"A: a\r\n".repeat(300), ""), "256 headers"),
        (http::post(CHAT, vec![b' '; 33 << 20]), "limits.request_bytes"),
        (http::post_with(CHAT, "Content-Encoding: zstd\r\n", bomb()), "limits.request_bytes"),
        (chunked(&format!("1;{:20000}", "")), "16384 bytes"),
        (http::post(CHAT, "[".repeat(1 << 20)), "512 levels"),
        (
            http::post_with(
                CHAT,
                &(0..9).map(|number| format!("Api-Key: {number}\r\n")).collect::<String>(),
                "",
            ),
            "8 API keys",
        ),
        (http::post(CHAT, format!("[{}0]", "\"a\",".repeat(8_000_000))), "values"),
    ] {
        let told = refusal(&request, Vec::new());
        assert!(told.contains(limit), "{limit}: {told}");
    }
}

#[test]
fn a_reply_past_a_limit_is_told_which() {
    let head = |headers: &str| format!("HTTP/1.1 200 OK\r\n{headers}\r\n").into_bytes();
    let unended = |events: String| [http::SSE_HEAD.into(), http::chunk(events)].concat();
    let many = |count, event: &dyn Fn(usize) -> String| unended((0..count).map(event).collect());
    let request = json!({"messages": [], "tools": [tool("f", json!({}))]});
    for (reply, limit) in [
        (head(&format!("A: {}\r\n", "a".repeat(70_000))), "65536 bytes"),
        (head(&"A: a\r\n".repeat(300)), "256 headers"),
        (head("Content-Length: 30000000\r\n"), "limits.response_bytes"),
        (
            [head("Content-Type: text/event-stream\r\nContent-Encoding: zstd\r\n"), bomb()]
                .concat(),
            "limits.event_bytes",
        ),
        (unended(chat::token(&format!("<{}", " ".repeat(1_100_000)))), "limits.unit_bytes"),
        (unended(chat::token("<")), "limits.hold_ms"),
        (Vec::new(), "limits.server_idle_ms"),
        (http::reply(200, "application/json", "[".repeat(1 << 20)), "512 levels"),
        (unended(call(0, "f", &"[".repeat(200))), "128 levels"),
        (many(5000, &|index| chat::token_of(index, "a")), "4096 separate texts"),
        (many(5000, &|index| call(index, "f", "{}")), "4096 separate texts"),
    ] {
        let told = refusal(&http::post(CHAT, request.to_string()), reply);
        assert!(told.contains(limit), "{limit}: {told}");
    }
}

#[test]
fn a_schema_that_could_explode_is_judged_or_refused_in_time() {
    let link = |to: usize| json!({"$ref": format!("#/$defs/{to}")});
    let chain = |keyword: &str, last: bool| {
        let links = (0..40).map(|number| {
            (number.to_string(), json!({keyword: [link(number + 1), link(number + 1)]}))
        });
        let links: serde_json::Map<_, _> = links.chain([("40".into(), last.into())]).collect();
        json!({"$ref": "#/$defs/0", "$defs": links})
    };
    let inner = json!({"items": {"$ref": "#"}});
    let nested = |inner| json!({"allOf": [inner], "unevaluatedItems": false});
    for schema in [
        chain("allOf", true),
        chain("anyOf", false),
        json!({"allOf": [inner, inner]}),
        json!({"$ref": "#"}),
        (0..15).fold(json!({"items": true}), |inner, _| nested(inner)),
        (0..50).fold(json!({"items": true}), |inner, _| nested(inner)),
    ] {
        let request = json!({"messages": [], "tools": [tool("f", schema.clone())]});
        let arguments = "[".repeat(100) + &"]".repeat(100);
        let reply = http::sse([call(0, "f", &arguments), chat::finish(0), chat::DONE.into()]);
        let told = judgement(&http::post(CHAT, request.to_string()), reply);
        assert!(told.contains("content_filter") || told.contains("[DONE]"), "{schema}: {told}");
    }
}

#[test]
fn a_schemas_patterns_are_judged_or_refused_in_time() {
    let all = |count, pattern: &dyn Fn(usize) -> String| {
        let patterns = Vec::from_iter((0..count).map(|number| json!({"pattern": pattern(number)})));
        json!({"items": {"allOf": patterns}})
    };
    let explosive = |number| format!(r"^(a*)*\1-{number}");
    for (schema, outcome) in [
        (all(900, &|number| format!("^[a-z]+(-{number})?$")), "[DONE]"),
        (all(1, &|_| r"^(?!\.)\p{L}{1,64}$".into()), "[DONE]"),
        (all(1, &|_| r"^(a+)(?<!b)\1?a?$".into()), "[DONE]"),
        (json!({"anyOf": vec![true; 40_000]}), "2000 references"),
        (all(1001, &|number| format!("a|{number}")), "1000 patterns"),
        (all(900, &|number| format!(r"\p{{L}}{{100}}|a|{number}")), "32 MiB"),
        (all(1, &|_| r"(?<=a)\p{L}{100}|".repeat(5000)), "1000 patterns"),
        (json!({"contains": {"anyOf": all(300, &explosive)["items"]["allOf"]}}), "content_filter"),
        (json!({"contains": {"anyOf": all(2, &explosive)["items"]["allOf"]}}), "content_filter"),
    ] {
        let request = json!({"messages": [], "tools": [tool("f", schema)]});
        let arguments = Value::from_iter((30..60).map(|number| "a".repeat(number))).to_string();
        let reply = http::sse([call(0, "f", &arguments), chat::finish(0), chat::DONE.into()]);
        let told = judgement(&http::post(CHAT, request.to_string()), reply);
        // If the reply's head has left before the schema is compiled, no error can name the limit.
        let is_filtered = told.contains("content_filter");
        let is_right = match outcome {
            "[DONE]" => told.contains(outcome) && !is_filtered,
            _ => told.contains(outcome) || is_filtered,
        };
        assert!(is_right, "{outcome}: {told}");
    }
}

#[test]
fn a_million_token_prompt_128_tools_and_a_long_reply_pass() {
    let policy = memory::policy(
        "release.contract = 'buffer'\ntools.validate = true\n[[rule]]\ndetect = 'card'\non = 'request'",
    );
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let tools: Vec<_> =
        (0..128).map(|number| tool(&format!("f{number}"), schema.clone())).collect();
    let messages = [json!({"role": "user", "content": " word".repeat(1_000_000)})];
    let request = json!({"messages": messages, "tools": tools}).to_string();
    let calls = (0..128).map(|number| call(number, &format!("f{number}"), r#"{"a":1}"#));
    let body = chat::token(" word").repeat(100_000)
        + &calls.collect::<String>()
        + &chat::stream::<&str>([]).concat();
    let mut link = Link::asked(&policy, &http::post(CHAT, &request));
    let reply = link.server_trickles(&http::sse([&body]), 16 * 1024).reply();
    assert!(link.request().body == request.as_bytes() && reply.body == body.as_bytes());
}

#[test]
fn the_longest_chain_of_references_cannot_overflow_the_stack() {
    for (length, outcome) in [(1990, "[DONE]"), (100_000, "2000 references")] {
        let link = |to: usize| json!({"$ref": format!("#/$defs/{to}"), "minItems": 0});
        let links = (0..length).map(|number| (number.to_string(), link(number + 1)));
        let last = (length.to_string(), json!({"items": link(0)}));
        let links: serde_json::Map<_, _> = links.chain([last]).collect();
        let schema = json!({"$ref": "#/$defs/0", "$defs": links});
        let request = json!({"messages": [], "tools": [tool("f", schema)]}).to_string();
        let arguments = "[".repeat(128) + &"]".repeat(128);
        let mut link = Link::asked(&memory::policy(POLICY), &http::post(CHAT, request));
        let reply =
            link.server_sends(http::sse([call(0, "f", &arguments), chat::DONE.into()])).reply();
        assert!(reply.text().contains(outcome), "{}", reply.text());
    }
}

#[test]
fn what_a_connection_keeps_counts_towards_the_memory_limit() {
    let policy = memory::policy("limits.memory_bytes = '32KiB'");
    let schema = json!({"response_format": {"type": "json_schema", "schema": vec![0; 5000]}});
    let head = format!("POST / HTTP/1.1\r\nA: {}", "a".repeat(60_000));
    for request in [http::post(CHAT, schema.to_string()), head.into()] {
        assert!(Link::asked(&policy, &request).reply().text().contains("limits.memory_bytes"));
    }
    let mut socket = Link::asked(&policy, b"GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n");
    socket.server_sends("HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n");
    // The start of a frame of 1 MiB.
    socket.client_sends([0x82, 127, 0, 0, 0, 0, 0, 16, 0, 0]).client_sends([0; 100_000]);
    assert!(socket.log.contains("limits.memory_bytes"), "{}", socket.log);
}

#[test]
fn a_routes_limit_and_a_denied_tool_apply_however_they_are_spelled() {
    let source = "tools = { deny = 'Shell\u{a0}', validate = false }
                  [[limits.route]]\npath = '/v1/small/ '\nrequest_bytes = 10";
    let policy = memory::policy(source);
    for (path, status) in
        [("/v1/small", 413), ("//v1/./small/", 413), ("/a/../v1/small", 413), ("/v1/other", 422)]
    {
        let mut link = Link::asked(&policy, &http::post(path, r#"{"messages": []}"#));
        link.server_sends(http::sse([call(0, "shell", "{}"), chat::DONE.into()]));
        assert_eq!(link.reply().status(), status, "{path}");
    }
}
