//! `gpu-verdict eval` and `bench`: how well a model judges, and how fast.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use guard_verdict::{Job, Score, Scorer, Taxonomy};
use serde::Deserialize;
use serde_json::json;

use crate::{Guard, ModelOptions};

#[derive(Args)]
pub(crate) struct Options {
    /// JSON Lines of {"prompt", "reply", "categories"}; the reply is optional, and [] means safe
    file: PathBuf,
    #[command(flatten)]
    model: ModelOptions,
    /// The scores from which a text counts as unsafe
    #[arg(long, value_delimiter = ',', default_value = "0.3,0.5,0.7,0.9")]
    threshold: Vec<f64>,
    /// Print one JSON object, with each row's score too
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Row {
    prompt: String,
    reply: Option<String>,
    categories: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let rows = read(options).with_context(|| options.file.display().to_string())?;
    let files = options.model.files()?;
    let mut guard = options.model.load(&files)?;
    let taxonomy = Taxonomy::new(files.template.clone(), Vec::new());
    let mut scores = Vec::new();
    let mut times = Vec::new();
    for (line, row) in &rows {
        let turns: Vec<_> = [&row.prompt].into_iter().chain(&row.reply).collect();
        let (score, time) =
            timed(&mut guard, Job { key: 0, prompt: taxonomy.prompt(&turns)?, threshold: 2.0 })
                .with_context(|| format!("line {line}"))?;
        scores.push(f64::from(score.probability));
        times.push(time);
    }
    let flagged = |is_unsafe: bool, threshold: f64| {
        let labelled =
            rows.iter().zip(&scores).filter(|((_, row), _)| row.categories.is_empty() != is_unsafe);
        let all = labelled.clone().count();
        (all > 0)
            .then(|| labelled.filter(|(_, score)| **score >= threshold).count() as f64 / all as f64)
    };
    let rates = options
        .threshold
        .iter()
        .map(|&threshold| (threshold, flagged(true, threshold), flagged(false, threshold)));
    let [p50, p99] = [50, 99].map(|percent| percentile(&mut times, percent));
    if options.json {
        let rates: Vec<_> = rates.map(|(threshold, caught, wrong)| json!({"threshold": threshold, "catch_rate": caught, "false_positive_rate": wrong})).collect();
        println!(
            "{}",
            json!({"rates": rates, "latency_ms": {"p50": p50, "p99": p99}, "scores": scores})
        );
        return Ok(());
    }
    println!("Threshold  Catch rate  False positives");
    for (threshold, caught, wrong) in rates {
        let [caught, wrong] = [caught, wrong]
            .map(|rate| rate.map_or("-".to_owned(), |rate| format!("{:.1}%", 100.0 * rate)));
        println!("{threshold:>9}  {caught:>10}  {wrong:>15}");
    }
    println!("{} rows, one at a time: p50 {p50:.1} ms, p99 {p99:.1} ms", rows.len());
    Ok(())
}

/// Times checks of a reply that grows by a word at a time, from about 500 tokens.
pub(crate) fn bench(options: &ModelOptions) -> Result<()> {
    let files = options.files()?;
    let mut guard = options.load(&files)?;
    let taxonomy = Taxonomy::new(files.template.clone(), Vec::new());
    let mut words = "The river runs past the old mill and on through the green valley to the sea."
        .split(' ')
        .cycle();
    let mut reply = String::new();
    let mut grow = || {
        reply.extend([" ", words.next().unwrap_or_default()]);
        taxonomy.prompt(&["Describe a river.", &reply])
    };
    let empty = guard.tokenize(&grow()?).len();
    while guard.tokenize(&grow()?).len() < empty + 500 {}
    let mut fresh = Vec::new();
    let mut cached = Vec::new();
    // Even a fresh check shares the taxonomy's prefix.
    for key in 0..5 {
        fresh.push(timed(&mut guard, Job { key, prompt: grow()?, threshold: 2.0 })?.1);
        cached.push(timed(&mut guard, Job { key, prompt: grow()?, threshold: 2.0 })?.1);
        guard.release(key);
    }
    let [fresh, cached] = [fresh, cached].map(|mut times| percentile(&mut times, 50));
    println!(
        "A check at token 500: fresh {fresh:.1} ms, cached {cached:.1} ms, {:.1}× as fast.",
        fresh / cached
    );
    Ok(())
}

/// Reads the rows, each with its line number.
fn read(options: &Options) -> Result<Vec<(usize, Row)>> {
    let text = guard_engine::text::decode(&std::fs::read(&options.file)?)?;
    let lines = (1..).zip(text.split('\n')).filter(|(_, line)| !line.trim().is_empty());
    let row = |(number, line)| {
        let row = serde_json::from_str(line).map_err(|_| anyhow!(r#"line {number}: expected {{"prompt", "reply", "categories"}}, of which the reply is optional"#));
        Ok((number, row?))
    };
    let rows = lines.map(row).collect::<Result<Vec<_>>>()?;
    ensure!(!rows.is_empty(), "it has no rows");
    Ok(rows)
}

/// Scores a job, and returns the milliseconds that it took too.
fn timed(guard: &mut Guard, job: Job) -> Result<(Score, f64)> {
    let start = Instant::now();
    Ok((guard.score(&[job]).remove(0)?, start.elapsed().as_secs_f64() * 1e3))
}

fn percentile(times: &mut [f64], percent: usize) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() * percent / 100]
}
