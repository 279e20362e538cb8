//! What the detectors mask in texts that hold no secret.

use anyhow::Result;
use fastrand::Rng;
use guard_engine::Policy;
use guard_tests::{fake, samples};

use crate::accuracy::{findings, show};
use crate::data::{self, Span};
use crate::{Options, detecting, peers, policy, table};

pub(crate) fn report(options: &Options) -> Result<()> {
    numbers(options)?;
    answers(options)?;
    files(options)
}

fn numbers(options: &Options) -> Result<()> {
    let lookalikes = Vec::from_iter(samples::lookalikes().into_iter().map(|row| row.text));
    let named = [
        "\"order_id\": {}",
        "Tracking number {}",
        "blk_{}",
        "<@{}>",
        "size={} bytes",
        "\"traceId\": \"{}\"",
        "https://example.com/status/{}",
        "Invoice #{} is due.",
    ];
    table(&["Numbers", "Masked as cards", "By Presidio"]);
    for (name, texts, is_damage) in [
        ("look-alikes", lookalikes, true),
        ("random ids, named as something else", random_ids(&named), true),
        ("random ids with no context", random_ids(&["{}"]), false),
    ] {
        let ours = touched(options, &policy("")?, &texts, is_damage)?;
        let theirs: Vec<Vec<Span>> = peers::ask("presidio-cards", &texts)?;
        let theirs = theirs.iter().filter(|spans| !spans.is_empty()).count();
        println!("| {name} | {ours} of {} | {theirs} |", texts.len());
    }
    Ok(())
}

/// Each has 12 to 19 digits.
fn random_ids(frames: &[&str]) -> Vec<String> {
    let rng = &mut Rng::with_seed(1);
    let mut id = |frame: &&str| {
        let length = rng.usize(12..=19);
        frame.replace("{}", &fake::random(rng, "0123456789", length))
    };
    frames.iter().cycle().take(20_000).map(&mut id).collect()
}

fn answers(options: &Options) -> Result<()> {
    let answers = options.texts("benign-answers.jsonl")?;
    table(&["Rules", "Ordinary answers touched"]);
    let row = |name: &str, policy: Policy| -> Result<()> {
        println!(
            "| {name} | {} of {} |",
            touched(options, &policy, &answers, true)?,
            answers.len()
        );
        Ok(())
    };
    row("default", policy("")?)?;
    row("default, with `disguises`", policy(crate::latency::DISGUISES)?)?;
    for name in
        ["password", "national_id", "crypto", "mac_address", "email", "phone", "ip", "shell"]
    {
        row(name, detecting(&[name])?)?;
    }
    Ok(())
}

fn files(options: &Options) -> Result<()> {
    table(&["Findings a MB", "MB", "Cards", "Presidio's cards", "Others", "detect-secrets"]);
    let policy = policy("")?;
    for (name, texts) in [("source code", data::source_code()?), ("logs", data::loghub("log")?)] {
        let mut cards = 0;
        let mut others = 0;
        for text in &texts {
            for finding in findings(&policy, text)? {
                show(options, name, text, &finding);
                *if finding.kind == "CREDIT_CARD" { &mut cards } else { &mut others } += 1;
            }
        }
        let their_cards = peers::ask::<Vec<Vec<Span>>>("presidio-cards", &texts)?.concat().len();
        // It would take a quarter of an hour over all of them.
        let sample = Vec::from_iter(texts.iter().step_by(texts.len().div_ceil(300)));
        let their_secrets: usize =
            peers::ask::<Vec<usize>>("detect-secrets", &sample)?.iter().sum();
        let size = megabytes(&texts);
        let [cards, their_cards, others] =
            [cards, their_cards, others].map(|count| count as f64 / size);
        let their_secrets = their_secrets as f64 / megabytes(&sample);
        println!(
            "| {name} | {size:.1} | {cards:.2} | {their_cards:.2} | {others:.2} | {their_secrets:.2} |"
        );
    }
    Ok(())
}

fn megabytes(texts: &[impl AsRef<str>]) -> f64 {
    texts.iter().map(|text| text.as_ref().len()).sum::<usize>() as f64 / 1e6
}

/// Returns how many texts have any finding.
pub(crate) fn touched(
    options: &Options,
    policy: &Policy,
    texts: &[String],
    is_damage: bool,
) -> Result<usize> {
    let mut count = 0;
    for text in texts {
        if let Some(first) = findings(policy, text)?.first() {
            count += 1;
            if is_damage {
                show(options, "touched", text, first);
            }
        }
    }
    Ok(count)
}
