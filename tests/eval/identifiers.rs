//! The values of Presidio's own tests, for every kind that has a checksum or a label.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use crate::accuracy::{findings, is_hidden};
use crate::data::Span;
use crate::{Options, detecting, peers, percent, table};

/// A case with no span has no value of its kind.
#[derive(Deserialize)]
struct Case {
    kind: String,
    text: String,
    spans: Vec<(usize, usize)>,
}

#[derive(Default)]
struct Tally {
    values: usize,
    hidden: usize,
    hidden_by_presidio: usize,
    negatives: usize,
    touched: usize,
}

pub(crate) fn report(options: &Options) -> Result<()> {
    let mut kinds: BTreeMap<String, Vec<Case>> = BTreeMap::new();
    for case in options.read::<Case>("presidio-cases.jsonl")? {
        kinds.entry(case.kind.clone()).or_default().push(case);
    }
    let texts = Vec::from_iter(kinds.values().flatten().map(|case| &case.text));
    let mut theirs = peers::ask::<Vec<Vec<Span>>>("presidio-patterns", &texts)?.into_iter();

    let mut tally = Tally::default();
    let mut complete = 0;
    for (kind, cases) in &kinds {
        let is_phone = kind.ends_with("phone_number") || kind.ends_with("mobile_number");
        let name = if is_phone { "phone" } else { kind };
        let policy = detecting(&[name])?;
        // Most cases are a value alone, which without a checksum is not enough for us.
        let label = format!("{}: ", name.replace('_', " "));
        let missed_before = tally.values - tally.hidden;
        for (Case { text, spans, .. }, theirs) in cases.iter().zip(&mut theirs) {
            let ours = findings(&policy, text)?;
            tally.negatives += usize::from(spans.is_empty());
            if spans.is_empty() && !ours.is_empty() {
                tally.touched += 1;
                options.show(&format!("touched {kind}"), text);
            }
            for &(start, end) in spans {
                let value = String::from_iter(text.chars().take(end).skip(start));
                let labelled = format!("{label}{value}");
                let place = label.len()..labelled.chars().count();
                let hides = is_hidden(text, start..end, &ours)
                    || is_hidden(&labelled, place, &findings(&policy, &labelled)?);
                if !hides {
                    options.show(&format!("missed {kind}"), &value);
                }
                tally.values += 1;
                tally.hidden += usize::from(hides);
                tally.hidden_by_presidio += usize::from(is_hidden(text, start..end, &theirs));
            }
        }
        complete += usize::from(tally.values - tally.hidden == missed_before);
    }

    let Tally { values, hidden, hidden_by_presidio, negatives, touched } = tally;
    table(&["Kinds", "With no miss", "Values", "Hidden", "By Presidio", "Negatives touched"]);
    let [ours, theirs] = [hidden, hidden_by_presidio].map(|count| percent(count, values));
    println!(
        "| {} | {complete} | {values} | {ours} | {theirs} | {touched} of {negatives} |",
        kinds.len()
    );
    Ok(())
}
