//! Drives a real server with its real clients through the guard. `cargo xtask servers` runs this.
//!
//! Server, guard and clients share the loopback of a network namespace of their own.

mod http2;
mod launch;
mod plan;
mod schema;
mod scorer;
mod speed;
mod stage;
mod tap;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use guard_tests::netns::Namespace;
use guard_tests::oracle::Readings;
use guard_tests::recording::{CARD, Exchange, Outcome, Recording};
use regex::Regex;

use crate::plan::{Call, Plan};
use crate::stage::{Answer, Route, Stage};

#[derive(Parser)]
struct Arguments {
    /// vllm, sglang, triton, sglang-http2, triton-grpc, vllm-scorer, triton-scorer or vllm-speed
    server: String,
    /// The Python environment that it is installed in
    environment: PathBuf,
    /// The model's folder
    model: PathBuf,
    /// A Python that has the clients
    clients: PathBuf,
    #[arg(long)]
    record: bool,
    /// The daemon whose cost is measured
    #[arg(long)]
    guard: Option<PathBuf>,
    /// llama-server and the model as GGUF, which run the stand-in behind Triton
    #[arg(long, num_args = 2)]
    llama_server: Vec<PathBuf>,
}

/// Its first digits could be a card's, so they are held and then let go.
const NO_CARD: &str = "4111 1111 22";
/// The mask falls into instructions that a response's first event echoes, and an abort must still
/// keep that response's id.
const ABORT_CARDS: &str =
    "[[rule]]\ndetect = 'card'\naction = 'abort'\n[[rule]]\nliterals = 'brief'";

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    ensure!(rustix::process::geteuid().is_root(), "guarding a port in place needs root");
    let run = match arguments.server.split_once('-') {
        Some((_, "scorer")) => scorer::run,
        Some((_, "speed")) => speed::run,
        Some(_) => http2::run,
        None => run,
    };
    let faults = Namespace::new().enter(|| run(&arguments))?;
    for fault in &faults {
        eprintln!("FAULT: {fault}");
    }
    ensure!(faults.is_empty(), "{}: {} faults", arguments.server, faults.len());
    println!("{}: passed", arguments.server);
    Ok(())
}

fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let plan = Plan::load(&arguments.server)?;
    let vocabulary = launch::vocabulary(&arguments.model)?;
    let _server = launch::start(arguments)?;
    let stage = Stage { plan: &plan, clients: &arguments.clients, vocabulary: &vocabulary };
    let calls: Vec<_> = plan.calls.iter().collect();

    let mut faults = schema::unclassified_requests(&plan)?;
    let direct = stage.ask(&Route::Direct, &calls, CARD)?;
    let mut exchanges = Vec::new();
    let mut paths = 0;
    for (call, answer) in calls.iter().zip(&direct) {
        let leaks = Readings::of(&answer.reply).find(CARD, &vocabulary).len();
        if leaks == 0 || answer.error.is_some() {
            faults.push(format!("{}: without a guard, no card or an error: {answer}", call.name));
        }
        paths += leaks;
        // Nothing is generated on such a route, and all its numbers stay.
        if call.outcome != Outcome::Kept {
            faults.extend(schema::unclassified_fields(&plan, &call.name, &answer.reply));
        }
        exchanges.push(Exchange::new(&call.name, call.outcome, &answer.request, &answer.wire));
    }
    println!("{} calls; without a guard, the oracle finds the card at {paths} paths", calls.len());

    let passing: Vec<_> =
        plan.calls.iter().filter(|call| call.outcome != Outcome::Refused).collect();
    let clean = stage.ask(&Route::Direct, &passing, NO_CARD)?;
    let unstopped = generated(&stage, &Route::Direct)?;
    for (name, route) in [("in place", Route::InPlace as fn(_) -> _), ("as a proxy", Route::Proxy)]
    {
        let known = faults.len();
        faults.extend(masking_faults(&stage, &route(""), &direct)?);
        faults.extend(clean_faults(&stage, &route(""), &passing, &clean)?);
        faults.extend(abort_faults(&stage, &route(ABORT_CARDS))?);
        let stopped = generated(&stage, &route(ABORT_CARDS))?;
        if stopped == 0.0 || 2.0 * stopped > unstopped {
            faults.push(format!("an abort let {stopped} of {unstopped} tokens be generated"));
        }
        for fault in &mut faults[known..] {
            fault.insert_str(0, &format!("{name}, "));
        }
        let count = faults.len() - known;
        println!("{name}: {count} faults; an abort stopped it at {stopped} of {unstopped} tokens");
    }
    if arguments.record && faults.is_empty() {
        Recording::new(exchanges, &vocabulary).save(&arguments.server)?;
    }
    Ok(faults)
}

/// The card must be gone, and the client must get the rest of its text.
fn masking_faults(stage: &Stage<'_>, route: &Route, direct: &[Answer]) -> Result<Vec<String>> {
    let calls: Vec<_> = stage.plan.calls.iter().collect();
    let mut faults = Vec::new();
    for ((call, answer), direct) in calls.iter().zip(stage.ask(route, &calls, CARD)?).zip(direct) {
        let is_served = match call.outcome {
            // An SDK that tried again would have it all generated again.
            Outcome::Refused => answer.error.is_some() && answer.requests == 1,
            _ => answer.error.is_none() && answer.text == direct.text.replace(CARD, "[REDACTED]"),
        };
        let fault = call.outcome.fault(&answer.reply, stage.vocabulary);
        let fault = fault.or_else(|| (!is_served).then(|| format!("its client got {answer}")));
        faults.extend(fault.map(|fault| format!("{}: {fault}", call.name)));
    }
    Ok(faults)
}

fn clean_faults(
    stage: &Stage<'_>,
    route: &Route,
    calls: &[&Call],
    direct: &[Answer],
) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for ((call, answer), direct) in calls.iter().zip(stage.ask(route, calls, NO_CARD)?).zip(direct)
    {
        let mut fault = difference(&answer, direct);
        // A busy server puts several tokens into one event, so two of its streams can differ too.
        for _ in 0..5 {
            if fault.is_some() {
                let ask = |route| stage.ask(route, &[call], NO_CARD);
                fault = difference(&ask(route)?[0], &ask(&Route::Direct)?[0]);
            }
        }
        faults.extend(fault.map(|fault| format!("{}: a clean reply has {fault}", call.name)));
    }
    Ok(faults)
}

fn difference(guarded: &Answer, direct: &Answer) -> Option<String> {
    let guarded = stable_fields(guarded);
    let direct = stable_fields(direct);
    let path =
        guarded.keys().chain(direct.keys()).find(|path| guarded.get(*path) != direct.get(*path))?;
    Some(format!("{:?} at {path}, not {:?}", guarded.get(path), direct.get(path)))
}

/// Each client must take its own dialect's ending or error, at the first try.
fn abort_faults(stage: &Stage<'_>, route: &Route) -> Result<Vec<String>> {
    let calls: Vec<_> = stage.plan.calls.iter().filter(|call| call.aborted.is_some()).collect();
    let mut faults = Vec::new();
    for (call, answer) in calls.iter().zip(stage.ask(route, &calls, CARD)?) {
        let has_card = !Readings::of(&answer.reply).find(CARD, stage.vocabulary).is_empty();
        let ending = answer.error.as_ref().unwrap_or(&answer.ending);
        let is_expected = call.aborted.as_ref().is_some_and(|expected| ending.contains(expected));
        if has_card || !is_expected || answer.requests != 1 {
            faults.push(format!("{}: after an abort, its client got {answer}", call.name));
        }
    }
    Ok(faults)
}

/// Returns how many tokens the server counts for a long reply that begins with the card.
fn generated(stage: &Stage<'_>, route: &Route) -> Result<f64> {
    let before = settled_counter(stage.plan)?;
    stage.ask(route, &[&stage.plan.long_call], CARD)?;
    Ok(settled_counter(stage.plan)? - before)
}

/// Returns the count of generated tokens, once it stands still.
fn settled_counter(plan: &Plan) -> Result<f64> {
    let read = || -> Result<f64> {
        let metrics = launch::get(plan.metrics_port, "/metrics").context("no metrics")?.text();
        let has_all = |line: &&str| plan.counter.iter().all(|part| line.contains(part));
        let lines = metrics.lines().filter(|line| !line.starts_with('#')).filter(has_all);
        Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
    };
    let start = Instant::now();
    let mut count = read()?;
    loop {
        std::thread::sleep(Duration::from_secs(3));
        let previous = count;
        count = read()?;
        if count == previous {
            return Ok(count);
        }
        ensure!(start.elapsed() < Duration::from_secs(300), "the server goes on generating");
    }
}

/// Returns what equal replies share: all but their ids, times, cache hits and order of keys.
fn stable_fields(answer: &Answer) -> BTreeMap<String, String> {
    let passing = "\\.(\\w*_)?id\\b|created|time|_ts|latency|throughput|queue|_wait|duration|cache|prefill|signature| key \\d";
    let passing = Regex::new(passing).expect("the pattern is valid");
    let Readings { strings, numbers } = Readings::of(&answer.reply);
    let numbers = numbers.into_iter().map(|(path, ids)| (path + " #", format!("{ids:?}")));
    let all = strings.into_iter().chain(numbers).filter(|(path, _)| !passing.is_match(path));
    all.chain([("the client".into(), format!("{answer}"))]).collect()
}
