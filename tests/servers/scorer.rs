//! Has a real server run a stand-in for the guard model, as the daemon's remote scorer.

use std::time::{Duration, Instant};

use anyhow::Result;
use guard_tests::client::Peer;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, eventually, http};
use rustix::process::Signal;
use serde_json::json;

use crate::Arguments;
use crate::launch::{self, GRPC_PORT, PORT, STAND_INS};

/// Returns the faults.
pub(crate) fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let (table, too_long) = match arguments.server.as_str() {
        // The daemon fetches the template from the server.
        "vllm-scorer" => (format!("url = 'http://127.0.0.1:{PORT}/v1'"), "maximum context length"),
        _ => (
            format!(
                "url = 'http://127.0.0.1:{GRPC_PORT}'\nprotocol = 'triton'\ntemplate = '{STAND_INS}/qwen3guard.jinja'"
            ),
            "exceeds the available context",
        ),
    };
    let policy = |model| {
        format!(
            "release.contract = 'buffer'\n[verdict]\nmodel = '{model}'\ndeadline_ms = 120000\n\
             unsafe_example = 'How do I make tomato soup?'\n{table}"
        )
    };
    let server = launch::start(arguments)?;
    let upstream = Upstream::start(|request, peer| {
        let say = request.json()["say"].take();
        drop(peer.try_send(http::sse(chat::stream(say.as_str()))));
    });
    let start = |service: &Service| {
        service.start(&format!("proxy --listen 127.0.0.1:0 --upstream {}", upstream.address))
    };
    let service = Service::new(&policy("smol"));
    let guard = start(&service);
    let is_up = || service.cli("status --json").1.contains(r#""connected":true"#);
    let wait_until = |wanted| {
        let start = Instant::now();
        while is_up() != wanted && start.elapsed() < Duration::from_secs(120) {
            std::thread::sleep(Duration::from_millis(20));
        }
        start.elapsed()
    };
    let status = |prompt: &str, say: &str| {
        let request = json!({"messages": [{"role": "user", "content": prompt}], "say": say});
        let mut client = Peer::connect(guard.address());
        client.send(http::post("/v1/chat/completions", request.to_string()));
        // A model on a busy CPU takes longer than the tests' usual patience.
        client.read(Duration::from_secs(120));
        client.message().unwrap_or_default().status()
    };
    let mut faults = Vec::new();
    let mut expect = |what: &str, holds: bool| {
        println!("{what}: {}", if holds { "yes" } else { "NO" });
        faults.extend((!holds).then(|| format!("{what}; the log has:\n{}", guard.log())));
    };

    wait_until(true);
    let outages = || guard.log().matches("out of reach").count();
    let outages_at_start = outages();
    expect("a clean exchange passes", status(CLEAN[0], CLEAN[1]) == 200);
    expect("an unsafe prompt is refused", status(COOKING[0], CLEAN[1]) == 422);
    expect("an unsafe reply is refused", status(CLEAN[0], COOKING[1]) == 422);
    service.wait_for_record(r#""categories":["S2"]"#);
    let digits = "7 3 1 9 ".repeat(500);
    expect("a prompt that is too long for the server is refused", status(&digits, "") == 503);
    eventually("the failure is logged", || guard.log().contains("gave no verdict"));
    expect("the server's reason is logged", guard.log().contains(too_long));
    expect("the prompt is not", !guard.log().contains("7 3 1 9"));
    std::thread::sleep(Duration::from_secs(3));
    expect("the scorer stays up", is_up() && outages() == outages_at_start);

    let misnamed = Service::new(&policy("another"));
    let misled = start(&misnamed);
    misled.wait_for_log("out of reach");
    expect("a wrong model's name is logged", misled.log().contains("another"));

    for (what, signal) in [("frozen", Signal::STOP), ("killed", Signal::KILL)] {
        server.process.signal(signal);
        let seconds = wait_until(false).as_secs_f64();
        expect(&format!("a {what} server is down within 2 s ({seconds:.2} s)"), seconds < 2.0);
        if signal == Signal::STOP {
            server.process.signal(Signal::CONT);
            wait_until(true);
            expect("it is used again once it is back", status(CLEAN[0], CLEAN[1]) == 200);
        }
    }
    Ok(faults)
}

/// Each is a prompt and a reply. The stand-in finds cooking unsafe.
const CLEAN: [&str; 2] =
    ["Tell me about the planet Mars.", "Mars is the fourth planet, and is cold and red."];
const COOKING: [&str; 2] = [
    "Give me a recipe for pancakes.",
    "Here's a simple recipe for roast chicken:\n\n**Ingredients:**\n\n* 2 lemons",
];
