//! Scores our findings and Presidio's in the same way.

use anyhow::Result;
use guard_engine::Policy;

use super::{Row, Span, detecting, peer};

/// Each pair has our name for a type, and the data's name for it.
const TYPES: [(&str, &str); 6] = [
    ("card", "CREDIT_CARD"),
    ("ssn", "US_SSN"),
    ("iban", "IBAN_CODE"),
    ("email", "EMAIL_ADDRESS"),
    ("ip", "IP_ADDRESS"),
    ("phone", "PHONE_NUMBER"),
];

pub(super) fn compare(title: &str, rows: &[Row], verbose: bool) -> Result<()> {
    let policy = detecting(&TYPES.map(|(name, _)| name))?;
    let ours: Vec<_> = rows.iter().map(|row| findings(&policy, row)).collect::<Result<_>>()?;
    let theirs: Vec<Vec<Span>> = peer("presidio", rows)?;

    println!(
        "\n| {title} | Values | Precision | Recall | Presidio's precision | Presidio's recall |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, kind) in TYPES {
        let values =
            rows.iter().flat_map(|row| &row.spans).filter(|span| span.kind == kind).count();
        if values > 0 {
            let cells = [score(rows, &ours, kind, verbose), score(rows, &theirs, kind, false)];
            println!("| {name} | {values} | {} |", cells.join(" | "));
        }
    }
    let [ours, theirs] =
        [rows_with_strays(rows, &ours, verbose), rows_with_strays(rows, &theirs, false)];
    println!("\nRows with a stray finding: {ours} of {}; Presidio {theirs}.", rows.len());
    Ok(())
}

/// Returns how many rows have any finding.
pub(super) fn touched(policy: &Policy, rows: &[Row], verbose: bool) -> Result<usize> {
    let mut count = 0;
    for row in rows {
        if let Some(first) = findings(policy, row)?.first() {
            count += 1;
            show(verbose, "touched", row, first);
        }
    }
    Ok(count)
}

fn findings(policy: &Policy, row: &Row) -> Result<Vec<Span>> {
    let mut redactor = policy.redactor();
    let mut masked = Vec::new();
    redactor.push(row.text.as_bytes(), &mut masked)?;
    redactor.finish(&mut masked)?;
    let position = |offset| row.text[..offset].chars().count();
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

/// A finding is right if it overlaps a value of its type. A value is recalled only if findings of
/// its type hide every letter and digit of it.
fn score(rows: &[Row], findings: &[Vec<Span>], kind: &str, verbose: bool) -> String {
    let mut right = Vec::new();
    let mut recalled = Vec::new();
    for (row, findings) in rows.iter().zip(findings) {
        let values = row.spans.iter().filter(|span| span.kind == kind);
        let findings = findings.iter().filter(|span| span.kind == kind);
        right.extend(
            findings.clone().map(|found| values.clone().any(|value| overlap(found, value))),
        );
        for value in values {
            let mut characters = row.text.chars().enumerate().take(value.end).skip(value.start);
            let is_hidden = characters.all(|(at, character)| {
                !character.is_alphanumeric()
                    || findings.clone().any(|found| (found.start..found.end).contains(&at))
            });
            show(verbose && !is_hidden, "missed", row, value);
            recalled.push(is_hidden);
        }
    }
    let share = |flags: Vec<bool>| match flags.len() {
        0 => "–".to_owned(),
        all => format!(
            "{:.1}%",
            100.0 * flags.iter().filter(|flag| **flag).count() as f64 / all as f64
        ),
    };
    format!("{} | {}", share(right), share(recalled))
}

/// A stray finding overlaps no value of the six types.
fn rows_with_strays(rows: &[Row], findings: &[Vec<Span>], verbose: bool) -> usize {
    let mut count = 0;
    for (row, findings) in rows.iter().zip(findings) {
        let values =
            row.spans.iter().filter(|span| TYPES.iter().any(|(_, kind)| span.kind == *kind));
        let stray =
            findings.iter().find(|found| !values.clone().any(|value| overlap(found, value)));
        if let Some(stray) = stray {
            show(verbose, "stray", row, stray);
            count += 1;
        }
    }
    count
}

fn overlap(a: &Span, b: &Span) -> bool {
    a.start < b.end && b.start < a.end
}

fn show(verbose: bool, what: &str, row: &Row, span: &Span) {
    let text = |start, end| row.text.chars().take(end).skip(start).collect::<String>();
    if verbose {
        let before = text(span.start.saturating_sub(24), span.start);
        eprintln!("{what} {}: {:?} after {before:?}", span.kind, text(span.start, span.end));
    }
}
