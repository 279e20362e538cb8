//! Finding one exchange in the audit log, and the report on all of them.

use std::fs;
use std::process::Command;

use guard_tests::client::Peer;
use guard_tests::netns::Network;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{ABORT_CANARY, CANARY, chat, http, tool};
use serde_json::{Value, json};

use crate::control::proxy;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const MARKUP: &str = "</td><script>document.body.innerHTML='RAN'</script><img src=x>";

/// Records three exchanges, after those that the released version has written.
fn service() -> Service {
    let service = Service::new(&format!(
        "{ABORT_CANARY}[[scope]]\nname = 'hr'\nmodel = 'hr'\n[[scope]]\nname = \"{MARKUP}\"\nmodel = 'odd'"
    ));
    fs::create_dir(service.path("state")).unwrap();
    for entry in
        fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/released")).unwrap().flatten()
    {
        fs::copy(entry.path(), service.path("state").join(entry.file_name())).unwrap();
    }
    let server = Upstream::replying(http::sse(chat::stream(["a ", CANARY])));
    let guard = proxy(&service, "auto", &server);
    for (headers, body) in [
        (
            format!("X-Request-Id: gw \"1\"\r\ntraceparent: 00-{TRACE}-00f067aa0ba902b7-01\r\n"),
            json!({"model": "hr", "user": "ann@mail.test"}),
        ),
        (
            "X-Request-Id: gw-2\r\ntraceparent: 00-bad\r\n".into(),
            json!({"model": "odd", "metadata": {"user_id": "ann@mail.test"}}),
        ),
        (format!("X-Request-Id: {CANARY}\r\n"), json!({"model": "other", "user": "bob"})),
    ] {
        Peer::ask(
            guard.address(),
            &http::post_with("/v1/chat/completions", &headers, body.to_string()),
        );
    }
    guard.stop();
    service
}

#[test]
fn a_record_is_found_by_its_request_trace_user_scope_and_time() {
    let service = service();
    let models = |arguments: &[&str]| {
        let output =
            service.command("audit --json").args(arguments).env("TZ", "<+03>-3").output().unwrap();
        let records = String::from_utf8(output.stdout).unwrap();
        let records = records.lines().map(|line| line.parse::<Value>().unwrap());
        Vec::from_iter(records.filter_map(|it| Some(it["model"].as_str()?.to_owned()))).join(" ")
    };
    let first = service.json("audit --scope hr").remove(0);
    assert_eq!(models(&["--request-id", "gw \"1\""]), "hr");
    assert_eq!(models(&["--request-id", TRACE]), "hr");
    assert_eq!(models(&["--user", "ann@mail.test"]), "hr odd");
    assert_eq!(models(&["--user", first["user_hash"].as_str().unwrap()]), "hr odd");
    assert_eq!(models(&["--user", "bob", "--scope", "hr"]), "");
    assert_eq!(service.cli("audit --request-id gw").0, 1);

    let time = first["time"].as_str().unwrap();
    let hour: u32 = time[11..13].parse().unwrap();
    let [local, elsewhere] =
        [3, 0].map(|offset| format!("{}:{}", (hour + offset) % 24, &time[14..16]));
    assert!(models(&["--since", &local, "--until", &local]).starts_with("hr"));
    assert_eq!(models(&["--scope", "hr", "--since", &elsewhere, "--until", &elsewhere]), "");
    assert_eq!(models(&["--scope", "hr", "--until", "1h"]), "");

    let log = service.ok("audit --json");
    assert!(!log.contains("ann@") && !log.contains(CANARY) && log.matches("trace_id").count() == 1);
    service.ok("audit verify");
}

#[test]
fn the_report_has_the_totals_and_a_browser_shows_every_name_as_text() {
    let service = service();
    let report = service.json("audit report --since 1h").remove(0);
    assert_eq!((&report["exchanges"], &report["outcomes"][1]["count"]), (&json!(3), &json!(3)));
    assert!(report["rules"].as_array().unwrap().len() == 3 && report["chain"]["ok"] == true);
    assert_eq!(
        service.json("audit report --scope hr --since 1h")[0]["gap_count"],
        report["gap_count"]
    );

    let path = service.path("state/audit.jsonl");
    fs::write(&path, fs::read_to_string(&path).unwrap().replacen("gw-2", "gw-3", 1)).unwrap();
    let page = service.path("report.html");
    service.ok(&format!("audit report --since 7d --output {}", page.display()));
    let (Some(chromium), Some(network)) = (tool("STREAMGUARD_TEST_CHROMIUM"), Network::new())
    else {
        return;
    };
    let shown = || {
        let mut browser = Command::new("timeout");
        browser.arg("120").arg(&chromium).args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--dump-dom",
        ]);
        browser.arg(format!("--user-data-dir={}", service.path("browser").display())).arg(&page);
        String::from_utf8(network.host.enter(|| browser.output()).unwrap().stdout).unwrap()
    };
    let dom = shown();
    assert!(dom.contains(&MARKUP.replace('<', "&lt;").replace('>', "&gt;")), "{dom}");
    assert!(!dom.contains("<script") && !dom.contains("<img") && dom.contains("<rect"));
    assert!(dom.contains("The log is damaged") && dom.contains("has been edited"));
}
