//! What the detectors find, what they wrongly touch, and how long they make text wait.

mod accuracy;
mod generated;
mod latency;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use guard_engine::Policy;
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Parser)]
#[command(name = "cargo xtask eval")]
struct Options {
    /// The folder with pii.jsonl, benign-answers.jsonl and benign-prompts.jsonl
    #[arg(long, value_name = "DIR", default_value = "../shared/data")]
    data: PathBuf,
    /// Print each miss and each stray finding
    #[arg(long)]
    verbose: bool,
}

#[derive(Default, Deserialize)]
struct Row {
    text: String,
    #[serde(default)]
    spans: Vec<Span>,
    #[serde(default)]
    injection: bool,
}

/// A span's offsets are in code points.
#[derive(Clone, Deserialize)]
struct Span {
    #[serde(rename = "type")]
    kind: String,
    start: usize,
    end: usize,
}

fn main() -> Result<()> {
    let Options { data, verbose } = &Options::parse();
    let answers = read(&data.join("benign-answers.jsonl"))?;
    let prompts = read(&data.join("benign-prompts.jsonl"))?;
    accuracy::compare("pii.jsonl", &read(&data.join("pii.jsonl"))?, *verbose)?;
    accuracy::compare("Generated cases", &generated::rows(), *verbose)?;

    let (attacks, lookalikes) =
        read("tests/eval/injection.jsonl".as_ref())?.into_iter().partition(|row| row.injection);
    println!("\n| Rules | Texts | Touched |\n|---|---|---|");
    for (rules, name, rows) in [
        ("default", "ordinary answers", &answers),
        ("email", "ordinary answers", &answers),
        ("phone", "ordinary answers", &answers),
        ("ip", "ordinary answers", &answers),
        ("shell", "ordinary answers", &answers),
        ("injection", "ordinary prompts", &prompts),
        ("injection", "innocent texts with the same words", &lookalikes),
        ("injection", "injections", &attacks),
    ] {
        let policy = if rules == "default" { policy("")? } else { detecting(&[rules])? };
        let touched = accuracy::touched(&policy, rows, *verbose && name != "injections")?;
        println!("| {rules} | {name} | {touched} of {} |", rows.len());
    }
    latency::report(&answers)
}

fn read(path: &Path) -> Result<Vec<Row>> {
    let text = fs::read_to_string(path).with_context(|| {
        format!("cannot read {}; docs/detection.md lists the data", path.display())
    })?;
    let rows = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<_>, _>>();
    let rows = rows.with_context(|| path.display().to_string())?;
    ensure!(!rows.is_empty(), "{} has no rows", path.display());
    Ok(rows)
}

fn policy(source: &str) -> Result<Policy> {
    Ok(Policy::parse(source, |_| Err(io::ErrorKind::NotFound.into()))?)
}

fn detecting(names: &[&str]) -> Result<Policy> {
    policy(&format!("defaults = false\n[[rule]]\ndetect = {names:?}\non = 'response'"))
}

/// Runs a task of `peers.py`, which gives one entry for each row.
fn peer<T: DeserializeOwned>(task: &str, rows: &[Row]) -> Result<Vec<T>> {
    let python = std::env::var_os("STREAMGUARD_EVAL_PYTHON").context("use `cargo xtask eval`")?;
    let input = tempfile::NamedTempFile::new()?;
    let texts: Vec<_> = rows.iter().map(|row| &row.text).collect();
    fs::write(&input, serde_json::to_vec(&texts)?)?;
    let mut command = Command::new(python);
    command.args(["tests/eval/peers.py", task]).arg(input.path()).stderr(Stdio::inherit());
    let output = command.output()?;
    ensure!(output.status.success(), "peers.py {task} failed: {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
