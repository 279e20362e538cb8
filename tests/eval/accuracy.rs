//! Scores our findings and Presidio's in the same way.

use std::ops::Range;

use anyhow::Result;
use guard_engine::Policy;

use crate::data::{Row, Span};
use crate::{Options, detecting, generated, peers, percent, table};

/// Each pair has our name for a type, and the data's name for it.
const TYPES: [(&str, &str); 6] = [
    ("card", "CREDIT_CARD"),
    ("ssn", "US_SSN"),
    ("iban", "IBAN_CODE"),
    ("email", "EMAIL_ADDRESS"),
    ("ip", "IP_ADDRESS"),
    ("phone", "PHONE_NUMBER"),
];

pub(crate) fn report(options: &Options) -> Result<()> {
    compare(options, "Generated cases", &generated::rows())?;
    compare(options, "pii.jsonl", &options.read("pii.jsonl")?)
}

fn compare(options: &Options, title: &str, rows: &[Row]) -> Result<()> {
    let policy = detecting(&TYPES.map(|(name, _)| name))?;
    let texts = Vec::from_iter(rows.iter().map(|row| &row.text));
    let ours: Vec<_> = texts.iter().map(|text| findings(&policy, text)).collect::<Result<_>>()?;
    let theirs: Vec<Vec<Span>> = peers::ask("presidio", &texts)?;

    table(&[title, "Values", "Precision", "Recall", "Presidio's precision", "Presidio's recall"]);
    for (name, kind) in TYPES {
        let values =
            rows.iter().flat_map(|row| &row.spans).filter(|span| span.kind == kind).count();
        if values > 0 {
            let cells = [score(rows, &ours, kind, Some(options)), score(rows, &theirs, kind, None)];
            println!("| {name} | {values} | {} |", cells.join(" | "));
        }
    }
    let [ours, theirs] =
        [rows_with_strays(rows, &ours, Some(options)), rows_with_strays(rows, &theirs, None)];
    println!("\nRows with a stray finding: {ours} of {}; Presidio {theirs}.", rows.len());
    Ok(())
}

pub(crate) fn findings(policy: &Policy, text: &str) -> Result<Vec<Span>> {
    let mut redactor = policy.redactor();
    let mut masked = Vec::new();
    redactor.push(text.as_bytes(), &mut masked)?;
    redactor.finish(&mut masked)?;
    let position = |offset| text[..offset].chars().count();
    let spans = redactor.findings().into_iter().map(|finding| Span {
        kind: TYPES
            .iter()
            .find(|(name, _)| *name == finding.rule)
            .map_or(finding.rule, |t| t.1)
            .into(),
        start: position(finding.range.start),
        end: position(finding.range.end),
    });
    Ok(spans.collect())
}

/// Tells whether the findings hide every letter and digit of a value.
pub(crate) fn is_hidden(text: &str, value: Range<usize>, findings: &[Span]) -> bool {
    let mut characters = text.chars().enumerate().take(value.end).skip(value.start);
    characters.all(|(at, character)| {
        !character.is_alphanumeric()
            || findings.iter().any(|found| (found.start..found.end).contains(&at))
    })
}

/// A finding is right if it overlaps a value of its type. A value is recalled only if findings of
/// its type hide it.
fn score(rows: &[Row], findings: &[Vec<Span>], kind: &str, options: Option<&Options>) -> String {
    let mut right = Vec::new();
    let mut recalled = Vec::new();
    for (row, findings) in rows.iter().zip(findings) {
        let values = row.spans.iter().filter(|span| span.kind == kind);
        let findings = Vec::from_iter(findings.iter().filter(|span| span.kind == kind).cloned());
        right
            .extend(findings.iter().map(|found| values.clone().any(|value| overlap(found, value))));
        for value in values {
            let is_hidden = is_hidden(&row.text, value.start..value.end, &findings);
            if let Some(options) = options.filter(|_| !is_hidden) {
                show(options, "missed", &row.text, value);
            }
            recalled.push(is_hidden);
        }
    }
    let share = |flags: Vec<bool>| match flags.len() {
        0 => "–".to_owned(),
        all => percent(flags.iter().filter(|flag| **flag).count(), all),
    };
    format!("{} | {}", share(right), share(recalled))
}

/// A stray finding overlaps no value of the six types.
fn rows_with_strays(rows: &[Row], findings: &[Vec<Span>], options: Option<&Options>) -> usize {
    let mut count = 0;
    for (row, findings) in rows.iter().zip(findings) {
        let values =
            row.spans.iter().filter(|span| TYPES.iter().any(|(_, kind)| span.kind == *kind));
        let stray =
            findings.iter().find(|found| !values.clone().any(|value| overlap(found, value)));
        if let (Some(stray), Some(options)) = (stray, options) {
            show(options, "stray", &row.text, stray);
        }
        count += usize::from(stray.is_some());
    }
    count
}

pub(crate) fn overlap(a: &Span, b: &Span) -> bool {
    a.start < b.end && b.start < a.end
}

pub(crate) fn show(options: &Options, what: &str, text: &str, span: &Span) {
    let part = |start, end| text.chars().take(end).skip(start).collect::<String>();
    let before = part(span.start.saturating_sub(32), span.start);
    options.show(
        &format!("{what} {}", span.kind),
        &format!("{before}«{}»", part(span.start, span.end)),
    );
}
