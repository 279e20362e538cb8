//! Which policy applies to whom, monitor mode, and the record of each reply.

use std::process::Command;
use std::sync::Arc;

use guard_engine::Host;
use guard_tests::client::Peer;
use guard_tests::guard::{Guard, binary, on_both_drivers};
use guard_tests::memory::{Link, policy, relay};
use guard_tests::upstream::Upstream;
use guard_tests::{ABORT_CANARY, CANARY, MASK_CANARY, chat, eventually, http};
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
fn the_first_scope_that_fits_chooses_rules_and_contract() {
    let key = "6AB9F1EB8F7D3388F4F9D586F66E99FD54080DF2C446F0E58668B09C08A16DD0";
    for (selector, fits, fails) in [
        ("port = 8000", ("/a", "", "m"), None),
        ("address = ['192.0.2.0/24', '::1']", ("/a", "", "m"), None),
        ("route = '/v1/*'", ("/x/..//v1/%61", "", "m"), Some(("/v2/a", "", "m"))),
        ("model = 'big-*'", ("/a", "", "BIG-1:latest"), Some(("/a", "", "small"))),
        (
            &format!("key_sha256 = '{key}'"),
            ("/a", "Authorization: Bearer k2\r\nX-Api-Key: k1\r\n", "m"),
            Some(("/a", "Authorization: Bearer k2\r\n", "m")),
        ),
    ] {
        let policy = policy(&format!(
            "{MASK_CANARY}[[scope]]\nport = 1\naddress = '192.0.2.7'\n\
             [[scope]]\nname = 'own'\n{selector}\ndisable = 'canary'\nrelease.contract = 'buffer'\n[[scope.rule]]\nliterals = 'b'"
        ));
        let ask = |(path, headers, model): (&str, &str, &str)| {
            let mut link = Link::asked(
                &policy,
                &http::post_with(path, headers, json!({"model": model}).to_string()),
            );
            link.server_sends(http::sse(chat::stream([CANARY, " b"])));
            (link.reply().content(), json!([link.record()["scope"], link.record()["contract"]]))
        };
        assert_eq!(
            ask(fits),
            (format!("{CANARY} [REDACTED]"), json!(["own", "buffer"])),
            "{selector}"
        );
        assert!(
            fails
                .is_none_or(|other| ask(other) == ("[REDACTED] b".into(), json!([null, "stream"])))
        );
    }
    let two = Link::asked(
        &policy("[[scope]]\nmodel = 'a'"),
        &http::post("/a", r#"{"model":"b","MODEL":"a"}"#),
    );
    assert!(two.reply().status() == 400 && two.at_server.is_empty());
}

#[test]
fn monitor_mode_neither_changes_nor_delays_a_byte() {
    let rules =
        format!("[limits]\nrequest_bytes = 100\n[release]\ncontract = 'buffer'\n{ABORT_CANARY}");
    let host = Arc::new(Host::new(policy(&format!("mode = 'monitor'\n{rules}"))));
    let mut link = Link::to(&host);
    let leak = http::sse(chat::stream(["4111 1111 1111 1111 ", "DEMO_CAN", "ARY_7Q9"]));
    for (request, reply) in [
        (http::chat_request(), leak.clone()),
        (http::post("/big", [b'a'; 200]), http::reply(200, "text/plain", "ok")),
        (
            b"HEAD / HTTP/1.1\r\n\r\n".to_vec(),
            b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".to_vec(),
        ),
        (http::chat_request(), http::sse(["data: {\"novel\":1}\n\n"])),
        (b"\x16\x03\x01 hello".to_vec(), b"\x16\x03\x03 hello".to_vec()),
    ] {
        for piece in request.chunks(7) {
            assert_eq!(std::mem::take(&mut link.client_sends(piece).at_server), piece);
        }
        for piece in reply.chunks(7) {
            assert_eq!(std::mem::take(&mut link.server_sends(piece).at_client), piece);
        }
    }
    let seen: Vec<_> = link
        .records
        .iter()
        .map(|record| json!([record["mode"], record["status"], record["rule"]]))
        .collect();
    let would = [
        (422, json!("canary")),
        (413, Value::Null),
        (200, Value::Null),
        (502, Value::Null),
        (400, Value::Null),
    ];
    assert_eq!(seen, would.map(|(status, rule)| json!(["monitor", status, rule])));

    // The next request of a pooled connection is guarded.
    let mut pooled = Link::to(&host);
    pooled.client_sends(http::chat_request()).server_sends(&leak).at_client.clear();
    host.reload(policy(&rules));
    assert_eq!(pooled.client_sends(http::chat_request()).server_sends(&leak).reply().status(), 422);
}

#[test]
fn a_monitored_rule_only_records() {
    let policy = policy(&format!("{ABORT_CANARY}mode = 'monitor'"));
    let mut link = Link::asked(&policy, &http::chat_request());
    assert_eq!(
        link.server_sends(http::SSE_HEAD).server_says(["DEMO_CAN"]).reply().content(),
        "DEMO_CAN"
    );
    link.server_says(["ARY_7Q9"]).server_finishes();
    assert_eq!(
        link.record()["findings"],
        json!([{"rule": "canary", "on": "response", "action": "abort", "monitor": true, "count": 1, "field": "answer"}])
    );
    assert_eq!(
        relay(&policy, &http::sse(chat::stream(["4111111111111111"]))).content(),
        "[REDACTED]"
    );
}

#[test]
fn each_reply_has_a_record_that_its_client_can_name() {
    let server =
        Upstream::start(|_, peer| drop(peer.try_send(http::sse(chat::stream(["a ", CANARY])))));
    on_both_drivers(|driver| {
        let guard = Guard::proxy(driver, "", server.address);
        let audit = |arguments: &[&str]| {
            let mut command = Command::new(binary("guard"));
            let output = command
                .arg("audit")
                .args(arguments)
                .arg("--state-dir")
                .arg(guard.folder())
                .output()
                .unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        let request = |model: &str| {
            http::post_with(
                "/v1/chat/completions",
                "Authorization: Bearer k1\r\n",
                json!({"model": model}).to_string(),
            )
        };
        assert!(Peer::ask(guard.address(), &request("m\u{1b}[2J")).content().contains(CANARY));

        for (source, logged) in [("mod = 1", "the old policy stays"), (ABORT_CANARY, "reloaded")] {
            std::fs::write(guard.folder().join("policy.toml"), source).unwrap();
            guard.process.signal(Signal::HUP);
            guard.wait_for_log(logged);
        }
        let reply = Peer::ask(guard.address(), &request(CANARY));
        let id = reply.header("x-streamguard-id").unwrap();
        eventually("the record is there", || !audit(&["--json", "--id", id]).is_empty());
        let record: Value = serde_json::from_str(&audit(&["--json", "--id", id])).unwrap();
        for (path, value) in [
            ("/version", json!(1)),
            ("/outcome", json!("partially_delivered")),
            ("/rule", json!("canary")),
            ("/route", json!("/v1/chat/completions")),
            ("/model", json!("[REDACTED]")),
            ("/caller/address", json!("127.0.0.1")),
            ("/port", json!(guard.address().port())),
            ("/revision", json!(policy(ABORT_CANARY).revision())),
            ("/bytes_released", json!(chat::token("a ").len())),
        ] {
            assert_eq!(record.pointer(path), Some(&value), "{record}");
        }
        let times = ["request", "first_server_byte", "first_release", "end"]
            .map(|key| record["timeline_ms"][key].as_f64().unwrap());
        assert!(times.is_sorted());
        let table = audit(&[]);
        let all = audit(&["--json"]);
        assert!(
            table.matches("/v1/chat").count() == 2
                && table.contains(id)
                && !table.contains('\u{1b}'),
            "{table}"
        );
        assert!(!all.contains(CANARY) && !all.contains("\"k1"));
    });
}

#[test]
fn a_waiting_client_hears_keep_alives_and_its_leaving_resets_the_server() {
    on_both_drivers(|driver| {
        let server = Upstream::start(|_, peer| {
            peer.send([http::SSE_HEAD.into(), http::chunk(chat::token("held"))].concat())
        });
        let guard = Guard::proxy(
            driver,
            "release.contract = 'window'\nlimits.keep_alive_ms = 20",
            server.address,
        );
        let mut client = Peer::connect(guard.address());
        client.send(http::chat_request());
        let reply =
            client.until(|reply| reply.text().matches(": keep-alive\n\n").count() >= 3).unwrap();
        assert!(!reply.text().contains("held"));
        drop(client);
        eventually("the server is reset", || !server.seen().ends.is_empty());
    });
}
