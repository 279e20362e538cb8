//! Names and addresses: what the sidecar's model and rules find, beside Presidio with spaCy.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guard_tests::guard::{Guard, binary};
use serde_json::{Value, json};

use crate::accuracy::{is_hidden, overlap, show};
use crate::data::{Row, Span};
use crate::{Options, peers, percent, table};

pub(crate) fn report(options: &Options) -> Result<()> {
    let rows: Vec<Row> = options.read("pii.jsonl")?;
    let texts = Vec::from_iter(rows.iter().map(|row| row.text.clone()));
    let folder = tempfile::tempdir()?;
    let mut sidecar = Command::new(binary("gpu-verdict"));
    sidecar.args(["serve", "--model", "none", "--threads", "1", "--entities", &options.entities]);
    let sidecar = Guard::launch(sidecar.current_dir(&folder), folder);
    let (ours, mut times) = scan(&sidecar, &texts)?;
    let (_, mut cached) = scan(&sidecar, &texts)?;
    let theirs: Vec<Vec<Span>> = peers::ask("presidio-spacy", &texts)?;

    table(&["pii.jsonl", "Names hidden whole", "Addresses hidden whole", "Stray findings"]);
    println!("| {} | {} |", options.entities, score(&rows, &ours, Some(options)));
    println!("| Presidio | {} |", score(&rows, &theirs, None));
    let bytes = texts.iter().map(String::len).sum::<usize>();
    let rate = bytes as f64 / times.iter().sum::<Duration>().as_secs_f64();
    table(&["Delay of a row, on one thread", "Median", "p99"]);
    for (title, times) in [("new", &mut times), ("cached", &mut cached)] {
        times.sort();
        println!(
            "| {title} | {:.1?} | {:.1?} |",
            times[times.len() / 2],
            times[times.len() * 99 / 100]
        );
    }
    println!("\nA row has {} bytes on average; {rate:.0} bytes a second.", bytes / texts.len());

    let answers = Vec::from_iter(options.texts("benign-answers.jsonl")?.into_iter().step_by(10));
    let (findings, _) = scan(&sidecar, &answers)?;
    let mut touched = 0;
    for (text, findings) in answers.iter().zip(&findings) {
        let address = findings.iter().find(|span| span.kind == "address");
        touched += usize::from(
            address.inspect(|span| show(options, "in an answer", text, span)).is_some(),
        );
    }
    println!("`address` finds something in {touched} of {} ordinary answers.", answers.len());
    Ok(())
}

/// Returns each text's findings, and the time that it took.
fn scan(sidecar: &Guard, texts: &[String]) -> Result<(Vec<Vec<Span>>, Vec<Duration>)> {
    let policy = sidecar.folder().join("policy.toml");
    std::fs::write(
        &policy,
        "defaults = false\nverdict.socket = 'verdict.sock'\n[[rule]]\ndetect = ['name', 'address']",
    )?;
    let mut scan = Command::new(binary("guard"));
    scan.args(["scan", "--jsonl", "--policy"]).arg(policy);
    let mut scan = scan.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut input = scan.stdin.take().context("no input")?;
    let mut output = BufReader::new(scan.stdout.take().context("no output")?).lines();
    let each = |text: &String| {
        let start = Instant::now();
        input.write_all(format!("{}\n", json!({"text": text})).as_bytes())?;
        let row: Value = serde_json::from_str(&output.next().context("scan has ended")??)?;
        let findings = row["findings"].to_string().replace("\"rule\"", "\"type\"");
        anyhow::Ok((serde_json::from_str::<Vec<Span>>(&findings)?, start.elapsed()))
    };
    let all = texts.iter().map(each).collect();
    drop(input);
    scan.wait()?;
    all
}

/// A value counts as hidden if findings of any kind hide it. A stray finding overlaps no value.
fn score(rows: &[Row], findings: &[Vec<Span>], options: Option<&Options>) -> String {
    let share = |what: &str, spans: Vec<(&Row, &Span, bool)>, wanted: bool| {
        for (row, span, _) in spans.iter().filter(|(.., is_right)| !is_right) {
            options.inspect(|options| show(options, what, &row.text, span));
        }
        let count = spans.iter().filter(|(.., is_right)| *is_right == wanted).count();
        format!("{} of {}", percent(count, spans.len()), spans.len())
    };
    let pairs = || rows.iter().zip(findings);
    let [names, addresses] = ["PERSON", "STREET_ADDRESS"].map(|kind| {
        let values = pairs().flat_map(|(row, findings)| {
            let values = row.spans.iter().filter(move |span| span.kind == kind);
            values
                .map(move |span| (row, span, is_hidden(&row.text, span.start..span.end, findings)))
        });
        share("missed", values.collect(), true)
    });
    let all = pairs().flat_map(|(row, findings)| {
        findings
            .iter()
            .map(move |found| (row, found, row.spans.iter().any(|it| overlap(found, it))))
    });
    format!("{names} | {addresses} | {}", share("stray", all.collect(), false))
}
