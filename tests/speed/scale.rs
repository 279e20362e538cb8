//! Time and memory at a usual size and at ten times that. Each run is a process of its own.

use std::process::Command;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use guard_engine::{Host, Origin, Session};
use guard_tests::script::Lenient;
use guard_tests::{chat, http, memory};
use serde_json::{Value, json};

use crate::ANSWER;

/// A name, the policy, and the exchange at so many times its size.
type Case = (&'static str, &'static str, fn(usize) -> Exchange);

struct Exchange {
    request: Value,
    events: Box<dyn Iterator<Item = String>>,
}

const ALL_DETECTORS: &str =
    "urls.allow = ['example.com']\n[[rule]]\ndetect = ['email', 'phone', 'ip', 'shell']";
const REQUEST_RULES: &str =
    "[[rule]]\ndetect = ['credentials', 'card', 'injection']\non = 'request'";
const MILLION: usize = 1_000_000;

const CASES: [Case; 19] = [
    ("A prompt of a million tokens", REQUEST_RULES, |times| {
        asking(json!({"prompt": ANSWER.repeat(times * 4 * MILLION / ANSWER.len())}))
    }),
    ("A prompt of a million ids", "", |times| {
        asking(json!({"prompt": vec![123; times * MILLION]}))
    }),
    ("10,000 messages, under `[tools]`", "tools.validate = true", |times| {
        asking(
            json!({"messages": vec![json!({"role": "user", "content": "Go on."}); times * 10_000]}),
        )
    }),
    ("100,000 strings, 500 levels deep", REQUEST_RULES, |times| {
        asking(
            (0..500).fold(json!(vec!["a"; times * 100_000]), |inner, _| Value::Array(vec![inner])),
        )
    }),
    ("128 tools, each called", "tools.validate = true", tools),
    ("A tool call of 100,000 tokens", "tools.validate = true", long_call),
    ("A reply of 100,000 tokens", "", prose),
    (
        "The same under `window`, with a check",
        "release.contract = 'window'\ncheck = [{ name = 'a' }]",
        prose,
    ),
    ("The same under `buffer`", "release.contract = 'buffer'", prose),
    (
        "The same beside a system prompt of 10,000 words",
        "[[rule]]\ndetect = 'system_prompt'",
        |times| {
            let words: String =
                (0..times * 10_000).map(|number| format!("table{number} ")).collect();
            Exchange {
                request: json!({"messages": [{"role": "system", "content": words}]}),
                ..prose(times)
            }
        },
    ),
    ("A JSON reply of 100,000 tokens", "release.enforce_json = true", |times| {
        let tokens = iter::once("[").chain(iter::repeat_n("1, ", times * 100_000)).chain(["1]"]);
        let request = json!({"messages": [], "response_format": {"type": "json_object"}});
        Exchange { request, events: Box::new(tokens.map(chat::token)) }
    }),
    ("A million digits", ALL_DETECTORS, |times| repeating("", "1234567890", times)),
    ("A million bytes of `1 1 1`", ALL_DETECTORS, |times| repeating("", "1 1 1 1 1 ", times)),
    ("A million letters", ALL_DETECTORS, |times| repeating("", "abcdefghij", times)),
    ("A million bytes of `a.a.a`", ALL_DETECTORS, |times| repeating("a@", "a.a.a.a.a.", times)),
    ("A million bytes of `eyJ-eyJ`", ALL_DETECTORS, |times| repeating("", "eyJ-eyJ-", times)),
    ("A million bytes of `://a:`", ALL_DETECTORS, |times| repeating("", "://a:a:a:a", times)),
    ("A million bytes of `[a](`", ALL_DETECTORS, |times| repeating("", "[a]([a](", times)),
    ("A digit and a million invisible bytes", ALL_DETECTORS, |times| {
        repeating("4", "\u{200b}\u{200b}\u{200b}", times)
    }),
];

pub(crate) fn table() -> Result<()> {
    println!("\n| Input | Time | At ten times, × that | Memory | At ten times, × that |");
    println!("|---|---|---|---|---|");
    for (number, (name, ..)) in CASES.iter().enumerate() {
        let run = |times: &str| -> Result<(f64, f64)> {
            let mut child = Command::new(std::env::current_exe()?);
            let output = child.args(["scaled", &number.to_string(), times]).output()?;
            ensure!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
            Ok(serde_json::from_slice(&output.stdout)?)
        };
        let ((time, memory), (more_time, more_memory)) = (run("1")?, run("10")?);
        let growth = match more_memory {
            ..2.0 => "flat".to_owned(),
            _ => format!("{:.1}", more_memory / memory),
        };
        println!(
            "| {name} | {time:.0} ms | {:.1} | {memory:.1} MiB | {growth} |",
            more_time / time
        );
    }
    Ok(())
}

/// Prints the milliseconds spent in the session, and the growth of the peak in MiB.
pub(crate) fn run(number: usize, times: usize) -> Result<()> {
    let (_, policy, exchange) = CASES[number];
    let limits = "request_bytes = '1GB', response_bytes = '9GB', event_bytes = '9GB', \
                  unit_bytes = '1GB', memory_bytes = '9GB'";
    let host = Host::new(memory::policy(&format!("limits = {{ {limits} }}\n{policy}")));
    let host = host.with_check("a", Arc::new(Lenient));
    let now = Instant::now();
    let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
    let mut session = Session::new(Arc::new(host), origin, Waker::noop().clone(), now);
    let Exchange { request: kept, events } = exchange(times);
    let request = http::post("/v1/chat/completions", kept.to_string());
    let mut buffer = Vec::new();
    fs::write("/proc/self/clear_refs", "5")?;
    let before = peak()?;
    let start = Instant::now();
    for piece in request.chunks(16 * 1024) {
        session.handle_client(piece, now);
    }
    session.poll_server(&mut buffer);
    session.handle_server(http::SSE_HEAD.as_bytes(), now);
    let mut spent = start.elapsed();
    for event in events.chain(chat::stream([" "])).chain([String::new()]).map(http::chunk) {
        let start = Instant::now();
        session.handle_server(&event, now);
        session.poll_client(&mut buffer, now);
        spent += start.elapsed();
    }
    let record = session.poll_record().context("it has not ended")?;
    ensure!(record.outcome() == "completed", "{record}");
    println!("[{}, {}]", spent.as_secs_f64() * 1e3, (peak()? - before) / 1024.0);
    Ok(())
}

fn asking(request: Value) -> Exchange {
    Exchange { request, events: Box::new(iter::empty()) }
}

fn prose(times: usize) -> Exchange {
    let events: Vec<_> = chat::pieces(ANSWER, 4).iter().map(|piece| chat::token(piece)).collect();
    let events = Box::new(events.into_iter().cycle().take(times * 100_000));
    Exchange { request: json!({"messages": []}), events }
}

fn repeating(first: &str, token: &str, times: usize) -> Exchange {
    let rest = iter::repeat_n(chat::token(token), times * MILLION / token.len());
    Exchange { request: json!({}), events: Box::new(iter::once(chat::token(first)).chain(rest)) }
}

fn tools(times: usize) -> Exchange {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let tool =
        |number| json!({"function": {"name": format!("f{number}"), "parameters": parameters}});
    let call = |number: usize| {
        let function = json!({"name": format!("f{number}"), "arguments": r#"{"city": "Oslo"}"#});
        let call = json!({"index": number, "id": number.to_string(), "function": function});
        chat::chunk(json!({"index": 0, "delta": {"tool_calls": [call]}}))
    };
    let request = json!({"messages": [], "tools": Vec::from_iter((0..times * 128).map(tool))});
    Exchange { request, events: Box::new((0..times * 128).map(call)) }
}

fn long_call(times: usize) -> Exchange {
    let piece = |function| {
        let call = json!({"index": 0, "function": function});
        chat::chunk(json!({"index": 0, "delta": {"tool_calls": [call]}}))
    };
    let words = iter::repeat_n(piece(json!({"arguments": " word"})), times * 100_000);
    let first = piece(json!({"name": "f0", "arguments": r#"{"city": ""#}));
    let events = iter::once(first).chain(words).chain([piece(json!({"arguments": r#""}"#}))]);
    Exchange { events: Box::new(events), ..tools(1) }
}

/// Gives the peak of resident memory, in KiB.
fn peak() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let figure =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(figure.context("no VmHWM")?.parse()?)
}
