//! `cargo xtask oracle` and `cargo xtask bench flows`: flows beside nemoguardrails.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use guard_engine::Host;
use guard_tests::colang::{self, Program};
use guard_tests::http;
use guard_tests::memory::Link;
use serde_json::json;

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some("record") {
        return Ok(std::fs::write(
            "tests/flows/recorded.jsonl",
            oracle("record", &colang::programs())?,
        )?);
    }
    let program = |flows: usize, turns: usize| {
        let flow = |number| {
            format!(
                "flow topic{number}\n  user said (regex(\"(?i)topic {number}$\"))\n  bot say \"Sure?\"\n  \
                 user said (regex(\"^yes\"))\n  bot say \"Done with {number}.\"\n"
            )
        };
        let activations: String =
            (0..flows).map(|number| format!("  activate topic{number}\n")).collect();
        let message = |turn: usize| match turn % 2 {
            0 => format!("Tell me about topic {}", turn * 7 % flows),
            _ => "yes please".to_owned(),
        };
        Program {
            name: String::new(),
            source: format!(
                "import core\nflow main\n{activations}{}",
                (0..flows).map(flow).collect::<String>()
            ),
            messages: (0..turns).map(message).collect(),
        }
    };
    let programs = [program(1, 50), program(200, 50)];
    let theirs = oracle("time", &programs)?;
    println!(
        "| Flows | Request | Here | One turn of nemoguardrails | Ratio |\n|---|---|---|---|---|"
    );
    for ((flows, program), theirs) in [1, 200].into_iter().zip(&programs).zip(theirs.lines()) {
        let theirs: f64 = theirs.parse()?;
        for (label, turns, is_cached) in [
            ("The second turn", 2, true),
            ("The 50th turn", 50, true),
            ("50 turns, uncached", 50, false),
        ] {
            let ours = time(program, turns, is_cached)?;
            println!(
                "| {flows} | {label} | {:.0} µs | {theirs:.1} ms | {:.0}× |",
                ours * 1e3,
                theirs / ours
            );
        }
    }
    Ok(())
}

/// Returns the median milliseconds from a request's bytes to its answer's, over new conversations.
fn time(program: &Program, turns: usize, is_cached: bool) -> Result<f64> {
    let host = Arc::new(Host::new(colang::policy(&program.source, "")));
    let mut times = Vec::new();
    for round in 0..501 {
        let request = |turns: usize| {
            let turn = |(turn, text): (usize, &String)| {
                let text = if turn == 0 { format!("{round}: {text}") } else { text.clone() };
                [
                    json!({"role": "assistant", "content": "Sure?"}),
                    json!({"role": "user", "content": text}),
                ]
            };
            let messages: Vec<_> =
                program.messages[..turns].iter().enumerate().flat_map(turn).skip(1).collect();
            http::post("/v1/chat/completions", json!({"messages": messages}).to_string())
        };
        let mut link = Link::to(&host);
        if is_cached {
            link.client_sends(request(turns - 1)).at_client.clear();
        }
        let request = request(turns);
        let start = Instant::now();
        link.client_sends(request);
        times.push(start.elapsed().as_secs_f64() * 1e3);
        ensure!(link.reply().text().contains("Done with"), "the flows gave no answer");
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn oracle(task: &str, programs: &[Program]) -> Result<String> {
    let python = std::env::var_os("STREAMGUARD_ORACLE_PYTHON").context("use cargo xtask")?;
    let mut input = tempfile::NamedTempFile::new()?;
    for program in programs {
        writeln!(input, "{}", json!(program))?;
    }
    let mut command = Command::new(python);
    let output = command
        .args(["tests/flows/oracle.py", task])
        .stdin(input.reopen()?)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the oracle has failed");
    Ok(String::from_utf8(output.stdout)?)
}
