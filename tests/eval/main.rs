//! What the detectors find, what they wrongly touch, and what they cost.

mod accuracy;
mod damage;
mod data;
mod entities;
mod generated;
mod gitleaks;
mod identifiers;
mod injection;
mod latency;
mod peers;
mod secrets;
mod speed;
mod stand_ins;

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use guard_engine::Policy;

#[derive(Parser)]
#[command(name = "cargo xtask eval")]
struct Options {
    /// Only these parts
    parts: Vec<Part>,
    /// The folder with the labelled sets that docs/detection.md lists
    #[arg(long, value_name = "DIR", default_value = "target/data")]
    data: PathBuf,
    /// The model that finds entities
    #[arg(long, value_name = "FOLDER|HUB-NAME", default_value = "dslim/distilbert-NER")]
    entities: String,
    /// Print each miss and each stray finding
    #[arg(long)]
    verbose: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Secrets,
    Gitleaks,
    Personal,
    Entities,
    StandIns,
    Identifiers,
    Damage,
    Injection,
    Latency,
    Speed,
}

fn main() -> Result<()> {
    let options = &Options::parse();
    let all = Part::value_variants();
    let mut not_run = 0;
    for part in if options.parts.is_empty() { all } else { &options.parts } {
        let outcome = match part {
            Part::Secrets => secrets::report(options),
            Part::Gitleaks => gitleaks::report(options),
            Part::Personal => accuracy::report(options),
            Part::Entities => entities::report(options),
            Part::StandIns => stand_ins::report(options),
            Part::Identifiers => identifiers::report(options),
            Part::Damage => damage::report(options),
            Part::Injection => injection::report(options),
            Part::Latency => latency::report(options),
            Part::Speed => speed::report(options),
        };
        match outcome {
            Err(error) if error.is::<data::Missing>() => {
                eprintln!("\n!!! NOT RUN: {error}\n");
                not_run += 1;
            }
            outcome => outcome?,
        }
    }
    anyhow::ensure!(not_run == 0, "{not_run} of the parts lacked their data");
    Ok(())
}

impl Options {
    fn show(&self, what: &str, text: &str) {
        if self.verbose {
            eprintln!("{what}: {:?}", String::from_iter(text.chars().take(200)));
        }
    }
}

fn policy(source: &str) -> Result<Policy> {
    Ok(Policy::parse(source, |_| Err(io::ErrorKind::NotFound.into()))?)
}

fn detecting(names: &[&str]) -> Result<Policy> {
    policy(&format!("defaults = false\n[[rule]]\ndetect = {names:?}\non = 'response'"))
}

/// Prints the head of a Markdown table.
fn table(headings: &[&str]) {
    println!("\n| {} |\n{}|", headings.join(" | "), "|---".repeat(headings.len()));
}

fn percent(part: usize, all: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / all as f64)
}
