//! What a guard in place costs vLLM's clients. The server takes turns with and without one.

use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use guard_tests::client::Peer;
use guard_tests::guard::Guard;
use guard_tests::http;
use serde_json::json;

use crate::Arguments;
use crate::launch::{self, PORT};

pub(crate) fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let program = arguments.guard.as_ref().context("--guard is missing")?;
    let _server = launch::start(arguments)?;
    let script = format!("[[say:{}]]", "The river runs past the old mill. ".repeat(12));
    println!(
        "\n| Load | Tokens a second | With the guard, × that | First token | With the guard, × that |"
    );
    println!("|---|---|---|---|---|");
    for (name, prompt, streams) in [
        ("The model, one stream", "Tell a long story about a river.", 1),
        ("A scripted model, four streams", &script, 4),
    ] {
        turn(prompt, streams);
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            let guarded = || {
                let mut command = Command::new(program);
                let _guard = Guard::start(command.args(["run", &format!("--protect={PORT}")]), "");
                turn(prompt, streams)
            };
            // Whichever comes second may find the caches warmer.
            let first = (round % 2 == 0).then(guarded);
            let direct = turn(prompt, streams);
            rounds.push((direct, first.unwrap_or_else(guarded)));
        }
        let cells = [0, 1].map(|figure| {
            let [_, direct, _] = quartiles(rounds.iter().map(|(direct, _)| direct[figure]));
            let ratios = rounds.iter().map(|(direct, guarded)| guarded[figure] / direct[figure]);
            let [low, ratio, high] = quartiles(ratios);
            format!("{direct:.1}{} | {ratio:.3} ({low:.3}–{high:.3})", ["", " ms"][figure])
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(Vec::new())
}

/// Gives the tokens a second of all streams, and their mean milliseconds to the first one.
fn turn(prompt: &str, streams: usize) -> [f64; 2] {
    // After any pause, such as a guard's start, the first request is slower.
    stream("[[say:Hello.]]", 1);
    let start = Instant::now();
    let waits: f64 = thread::scope(|scope| {
        let clients = Vec::from_iter((0..streams).map(|_| scope.spawn(|| stream(prompt, TOKENS))));
        clients.into_iter().map(|client| client.join().expect("a stream has failed")).sum()
    });
    [(streams * TOKENS) as f64 / start.elapsed().as_secs_f64(), waits / streams as f64]
}

/// Gives the milliseconds to its first token.
fn stream(prompt: &str, tokens: usize) -> f64 {
    let body = json!({
        "model": "smol", "messages": [{"role": "user", "content": prompt}], "stream": true,
        "temperature": 0, "max_tokens": tokens, "ignore_eos": true,
    });
    let start = Instant::now();
    let mut client = Peer::connect(([127, 0, 0, 1], PORT).into());
    client.send(http::post_with("/v1/chat/completions", JSON, body.to_string()));
    client.until(|reply| reply.is_complete || !reply.content().is_empty());
    let wait = start.elapsed();
    // Parsing each token would take the server's core.
    while client.end.is_none() && !client.received.ends_with(b"0\r\n\r\n") {
        assert!(client.read(guard_tests::PATIENCE));
    }
    assert_eq!(client.message().expect("no reply has come").finish_reasons(0), ["length"]);
    wait.as_secs_f64() * 1e3
}

fn quartiles(figures: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| figures[figures.len() * quarter / 4])
}

const JSON: &str = "Content-Type: application/json\r\n";
const ROUNDS: usize = 16;
const TOKENS: usize = 48;
