//! The CLI on a running daemon, and its metrics.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::memory::{Link, policy};
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, MASK_CANARY, chat, eventually, http, sidecar, tool};
use serde_json::json;

/// The hash of the API key `k1`.
pub(crate) const KEY_SHA256: &str =
    "6ab9f1eb8f7d3388f4f9d586f66e99fd54080df2c446f0e58668b09c08a16dd0";
pub(crate) const APPROVE: &str = "[tools]\nvalidate = false\napprove = 'pay*'\n";

pub(crate) fn proxy(service: &Service, driver: &str, server: &Upstream) -> Guard {
    service.start(&format!(
        "proxy --driver {driver} --listen 127.0.0.1:0 --upstream {}",
        server.address
    ))
}

pub(crate) fn metrics(service: &Service) -> String {
    let address = service.json("status")[0]["metrics_address"].as_str().unwrap().parse().unwrap();
    Peer::ask(address, b"GET /metrics HTTP/1.1\r\n\r\n").text()
}

pub(crate) fn tool_call(name: &str) -> [String; 4] {
    let calls = json!([{"index": 0, "function": {"name": name, "arguments": "{\"sum\":5}"}}]);
    [
        chat::token("Paying. "),
        chat::chunk(json!({"index": 0, "delta": {"tool_calls": calls}})),
        chat::finish(0),
        chat::DONE.into(),
    ]
}

#[test]
fn a_stream_is_listed_reached_by_a_reload_and_killed() {
    on_both_drivers(|driver| {
        let service = Service::new("");
        let (go, on) = std::sync::mpsc::channel();
        let on = std::sync::Mutex::new(on);
        let server = Upstream::start(move |_, peer| {
            peer.send([http::SSE_HEAD.into(), http::chunk(chat::token("First "))].concat());
            let _: () = on.lock().unwrap().recv().unwrap();
            peer.send(http::chunk(chat::token(CANARY) + &chat::token(" last ")));
        });
        let guard = proxy(&service, driver, &server);
        assert_eq!(
            service.path("state/control.sock").metadata().unwrap().permissions().mode() & 0o777,
            0o660
        );
        let mut client = Peer::connect(guard.address());
        client.send(http::post("/v1/chat/completions", r#"{"model": "m\u001b[2J"}"#));
        let id = client
            .until(|reply| reply.text().contains("First"))
            .unwrap()
            .header("x-streamguard-id")
            .unwrap()
            .to_owned();
        assert_eq!(
            (&service.json("streams")[0]["id"], &service.json("top")[0]["status"]["events"]),
            (&json!(id), &json!(1))
        );
        assert!(service.ok("streams").contains(r"m\u{1b}[2J"));

        service.set_policy("\nmode = 'off'");
        let (code, output) = service.cli("reload");
        assert!(
            code == 1 && output.contains("the old policy stays") && output.contains("line 3"),
            "{output}"
        );
        service.set_policy(MASK_CANARY);
        service.ok("reload");
        go.send(()).unwrap();
        client.until(|reply| reply.text().contains("last"));

        assert_eq!(service.cli("kill g").0, 1);
        service.ok(&format!("kill {}", &id[..12]));
        let reply = client.message().unwrap();
        assert_eq!(
            (reply.content().as_str(), reply.finish_reasons(0)),
            ("First [REDACTED] last ", vec!["content_filter".to_owned()])
        );
        eventually("generation has stopped", || server.seen().ends == [End::Reset]);
        let uid = rustix::process::getuid().as_raw();
        service.wait_for_record(&format!(r#""event":"kill","operator":{{"uid":{uid},"#));
        assert!(service.json("streams").is_empty());
    });
}

#[test]
fn a_held_call_leaves_only_when_it_is_approved() {
    on_both_drivers(|driver| {
        let service = Service::new(APPROVE);
        let server = Upstream::replying(http::sse(tool_call("pay_out")));
        let guard = proxy(&service, driver, &server);
        for verb in ["approve", "deny"] {
            let mut client = Peer::connect(guard.address());
            client.send(http::chat_request());
            eventually("it is held", || service.json("holds list").len() == 1);
            assert!(
                !client
                    .until(|reply| reply.text().contains("data: "))
                    .unwrap()
                    .text()
                    .contains("pay_out")
            );
            let hold = service.json("holds").remove(0);
            assert_eq!(
                (&hold["tool"], &hold["arguments"]),
                (&json!("pay_out"), &json!(r#"{"sum":5}"#))
            );
            let command = format!("holds {verb} {}", hold["id"].as_str().unwrap());
            assert_eq!([service.cli(&command).0, service.cli(&command).0], [0, 1]);
            assert_eq!(client.message().unwrap().text().contains("pay_out"), verb == "approve");
            service.wait_for_record(&format!(r#""event":"{verb}""#));
        }
    });
}

#[test]
fn a_hold_expires_into_a_refusal_and_other_calls_do_not_wait() {
    for (name, leaves) in [("PAY", false), ("search", true)] {
        let mut link = Link::asked(&policy(APPROVE), &http::chat_request());
        let reply =
            link.server_sends(http::sse(tool_call(name))).wait(Duration::from_secs(301)).reply();
        assert_eq!((reply.is_complete, reply.text().contains(name)), (true, leaves));
    }
    let whole = json!({"choices": [{"message": {"tool_calls": [{"function": {"name": "pay", "arguments": "{}"}}]}}]});
    let mut link = Link::asked(&policy(APPROVE), &http::chat_request());
    link.server_sends(http::reply(200, "application/json", whole.to_string()));
    assert_eq!(link.wait(Duration::from_secs(301)).reply().status(), 422);
}

#[test]
fn an_operators_ban_works_without_a_table_and_outlives_a_restart() {
    let service = Service::new("");
    let server = Upstream::replying(http::sse(chat::stream(["a"])));
    let key = KEY_SHA256;
    let status = |guard: &Guard| {
        Peer::ask(guard.address(), &http::post_with("/a", "Authorization: Bearer k1\r\n", "{}"))
            .status()
    };
    let guard = proxy(&service, "auto", &server);
    assert_eq!(
        ["127.0.0.1", "k1"].map(|caller| service.cli(&format!("quarantine add {caller}")).0),
        [1, 1]
    );
    service.ok(&format!("quarantine add {key} --for 2h"));
    assert_eq!(status(&guard), 403);
    guard.stop();
    let guard = proxy(&service, "auto", &server);
    assert!(
        status(&guard) == 403
            && service.json("quarantine list")[0]["seconds"].as_u64() > Some(7100)
    );
    service.ok(&format!("quarantine remove {key}"));
    assert!(status(&guard) == 200 && !service.ok("audit").contains("k1"));
}

#[test]
fn a_new_policy_only_watches_and_the_summary_says_what_it_would_do() {
    let service = Service::new("");
    let card = "4111 1111 1111 1111";
    let path = service.path("policy.toml");
    let server = Upstream::replying(http::sse(chat::stream([card])));
    let [init, check] =
        ["init --protect 8000", "check"].map(|words| format!("policy {words} {}", path.display()));
    assert_eq!(service.cli(&init).0, 1, "it overwrites nothing");
    std::fs::remove_file(&path).unwrap();
    service.ok(&init);
    assert!(service.ok(&check).contains("mode monitor"));
    let guard = proxy(&service, "auto", &server);
    assert_eq!(
        [(); 2].map(|()| Peer::ask(guard.address(), &http::chat_request()).content()),
        [card; 2]
    );
    let row = json!({"rule": "card", "action": "masked", "monitor": true, "caller": "127.0.0.1", "count": 2});
    eventually("both are counted", || service.json("audit summary") == [row.clone()]);
    let counts = [
        "--rule card",
        "--rule ssn",
        "--caller 127.0.0.1 --since 5m",
        "--since 2999-01-01",
        "--outcome event",
    ];
    assert_eq!(
        counts.map(|filter| service.json(&format!("audit {filter}")).len()),
        [2, 0, 2, 0, 1]
    );

    // Every commented setting is one that exists.
    let all = std::fs::read_to_string(&path)
        .unwrap()
        .replace("\n# ", "\n## ")
        .replace("\n#", "\n")
        .replace("\ntls =", "\n#");
    std::fs::write(service.path("rails.co"), "flow main\n  pass").unwrap();
    std::fs::write(&path, &all).unwrap();
    service.ok(&check);
    std::fs::write(&path, all + "prot = 1").unwrap();
    assert_eq!(service.cli(&check).0, 3);
}

#[test]
fn the_metrics_have_all_that_the_alerts_and_the_dashboard_use() {
    let service = Service::new("");
    let server = Upstream::replying(http::sse(chat::stream([CANARY])));
    let _sidecar = sidecar::start(&service.path("v"), 1);
    service.set_policy(&format!(
        "verdict.socket = 'v'\n{}",
        MASK_CANARY.replace("'canary'", "'a\"b'")
    ));
    let guard = proxy(&service, "auto", &server);
    Peer::ask(guard.address(), &http::chat_request());
    service.wait_for_record("completed");
    let metrics = metrics(&service);
    for line in [
        r#"findings_total{rule="a_b"} 1"#,
        r#"replies_total{outcome="completed"} 1"#,
        "hold_seconds_count 1",
        "verdict_up 1",
    ] {
        assert!(metrics.contains(&format!("\nstreamguard_{line}\n")), "{metrics}");
    }
    assert!(!metrics.contains("verdict_seconds_count 0"));

    let folder =
        std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/monitoring"));
    let [alerts, dashboard] = ["alerts.yml", "dashboard.json"]
        .map(|name| std::fs::read_to_string(folder.join(name)).unwrap());
    for name in regex::Regex::new(r"streamguard_\w+").unwrap().find_iter(&(alerts + &dashboard)) {
        // A proxy has none of these.
        let in_place = ["kernel_total", "gate_up", "kubernetes_up"];
        assert!(
            metrics.contains(&format!("\n{}", name.as_str()))
                || in_place.contains(&&name.as_str()["streamguard_".len()..]),
            "{name:?}"
        );
    }
    let panels = serde_json::from_str::<serde_json::Value>(&dashboard).unwrap()["panels"].take();
    let rules: Vec<_> = panels
        .as_array()
        .unwrap()
        .iter()
        .map(|panel| json!({"record": format!("p{}", panel["id"]), "expr": panel["targets"][0]["expr"]}))
        .collect();
    let queries = json!({"groups": [{"name": "panels", "rules": rules}]})
        .to_string()
        .replace("$__rate_interval", "5m");
    std::fs::write(service.path("panels.yml"), queries).unwrap();
    let Some(promtool) = tool("STREAMGUARD_TEST_PROMTOOL") else { return };
    let output = Command::new(promtool)
        .args(["check", "rules"])
        .arg(folder.join("alerts.yml"))
        .arg(service.path("panels.yml"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_clients_text_stays_text_in_logs_metrics_and_the_terminal() {
    const TRICKS: &str = "\u{1b}[2J\u{9b}\u{202e}\u{2028}\u{e0041}\r\n\"} 1\n";
    let calls = json!([{"index": 0, "function": {"name": "pay", "arguments": json!([TRICKS]).to_string()}}]);
    let call = chat::chunk(json!({"index": 0, "delta": {"tool_calls": calls}}));
    let reply = http::sse([chat::token(CANARY), call, chat::finish(0), chat::DONE.into()]);
    let service = Service::new(&format!("{APPROVE}{MASK_CANARY}"));
    let server = Upstream::replying(reply);
    let guard = proxy(&service, "auto", &server);
    let route: String = TRICKS.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let mut client = Peer::connect(guard.address());
    client.send(http::post(&format!("/{route}"), json!({"model": TRICKS}).to_string()));
    eventually("the call is held", || !service.json("holds list").is_empty());
    let both = |words: &str| service.ok(words) + &service.ok(&format!("{words} --json"));
    let mut shown = vec![both("streams"), both("holds list")];
    drop(client);
    service.wait_for_record("[2J");
    shown.extend([both("audit"), guard.log()]);
    // Syslog gets these same lines.
    shown.push(std::fs::read_to_string(service.path("state/audit.jsonl")).unwrap());
    for text in shown {
        assert!(text.contains("[2J") && text.is_ascii(), "{text}");
        assert!(
            text.lines().all(|line| !line.contains(char::is_control) && !line.starts_with('"'))
        );
    }
    assert_eq!(service.json("audit --rule canary")[0]["model"], TRICKS);
    let metrics = metrics(&service);
    assert!(metrics.contains("canary") && !metrics.contains("[2J"));
}
