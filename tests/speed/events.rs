//! A chat reply's events, from the server's bytes to the client's.

use std::hint::black_box;
use std::process::Command;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use guard_engine::{Host, Origin, Session};
use guard_tests::script::Lenient;
use guard_tests::{chat, http, memory};
use serde_json::{Value, json};

use crate::{ANSWER, compare};

pub(crate) fn time() {
    let documents = documents();
    let default = host(0);
    let events = events();
    let ruled = host(400);
    let parse = |text: &String| drop(black_box(serde_json::from_str::<Value>(text)));
    compare(
        ("An event", &mut || relay(&default, &events, EVENTS)),
        ("`serde_json`'s parse", &mut || documents.iter().cycle().take(EVENTS).map(parse).count()),
    );
    compare(
        ("An event of a reply ten times as long", &mut || relay(&default, &events, 10 * EVENTS)),
        ("the usual reply", &mut || relay(&default, &events, EVENTS)),
    );
    let checked = checked_host();
    compare(
        ("An event under `window`, with a check", &mut || relay(&checked, &events, 10 * EVENTS)),
        ("the default policy", &mut || relay(&default, &events, 10 * EVENTS)),
    );
    compare(
        ("An event under 400 more regexes", &mut || relay(&ruled, &events, EVENTS)),
        ("the default policy", &mut || relay(&default, &events, EVENTS)),
    );
}

/// Instructions do not drift as times do, so a small slowdown shows.
pub(crate) fn count(valgrind: &str) -> Result<()> {
    let plain = instructions(valgrind, "plain")?;
    let checked = instructions(valgrind, "checked")?;
    println!("\nInstructions an event: {plain}");
    println!("Under `window`, with a check: {checked}, {:.2}×", checked as f64 / plain as f64);
    Ok(())
}

fn instructions(valgrind: &str, case: &str) -> Result<usize> {
    let report = tempfile::NamedTempFile::new()?;
    let status = Command::new(valgrind)
        .args(["--quiet", "--tool=callgrind", "--toggle-collect=*events::relay"])
        .arg(format!("--callgrind-out-file={}", report.path().display()))
        .arg(std::env::current_exe()?)
        .args(["counted", case])
        .status()?;
    ensure!(status.success(), "callgrind failed: {status}");
    let report = std::fs::read_to_string(report)?;
    let total = report.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    let total: usize = total.filter(|&total| total > 0).context("callgrind counted nothing")?;
    Ok(total / (10 * EVENTS))
}

pub(crate) fn counted(case: &str) {
    relay(&if case == "checked" { checked_host() } else { host(0) }, &events(), 10 * EVENTS);
}

#[inline(never)]
fn relay(host: &Arc<Host>, events: &[Vec<u8>], count: usize) -> usize {
    let now = Instant::now();
    let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
    let mut session = Session::new(host.clone(), origin, Waker::noop().clone(), now);
    let mut buffer = Vec::new();
    let mut delivered = 0;
    session.handle_client(&http::chat_request(), now);
    session.poll_server(&mut buffer);
    session.handle_server(http::SSE_HEAD.as_ref(), now);
    for event in events.iter().cycle().take(count) {
        session.handle_server(event, now);
        session.poll_client(&mut buffer, now);
        delivered += buffer.len();
    }
    assert!(delivered > 190 * count, "the reply was cut short");
    count
}

fn host(regexes: usize) -> Arc<Host> {
    let mut rng = fastrand::Rng::with_seed(1);
    let rule = |_| {
        let prefix: String = (0..4).map(|_| rng.alphabetic()).collect();
        format!("[[rule]]\nregex = '\\b{prefix}-[0-9]{{6}}'\n")
    };
    memory::host(&(0..regexes).map(rule).collect::<String>())
}

fn checked_host() -> Arc<Host> {
    let policy = memory::policy("release.contract = 'window'\n[[check]]\nname = 'lenient'");
    Arc::new(Host::new(policy).with_check("lenient", Arc::new(Lenient)))
}

fn events() -> Vec<Vec<u8>> {
    documents().iter().map(|document| http::chunk(http::event(document))).collect()
}

/// Each has about 200 bytes.
fn documents() -> Vec<String> {
    let document = |token: String| {
        let choice = json!({"index": 0, "delta": {"content": token}, "finish_reason": null});
        let chunk = json!({
            "id": "chatcmpl-7f3a9c1e5b2d4f60a8c7e9d1", "object": "chat.completion.chunk",
            "created": 1_798_173_713, "model": "Llama-3.1-8B-Instruct", "choices": [choice],
        });
        chunk.to_string()
    };
    chat::pieces(ANSWER, 4).into_iter().map(document).collect()
}

const EVENTS: usize = 4000;
