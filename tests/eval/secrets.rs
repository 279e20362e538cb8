//! Secrets in their everyday forms and in disguise, and how well randomness is judged.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fastrand::Rng;
use guard_tests::memory::{mask, mask_in_pieces};
use guard_tests::{fake, samples};

use crate::data::{self, Span};
use crate::{Options, peers, percent, policy, table};

pub(crate) fn report(options: &Options) -> Result<()> {
    forms(options)?;
    disguises(options)?;
    randomness(options)
}

/// A form counts only if it is hidden in every one of several fillings.
fn forms(options: &Options) -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let fillings = Vec::from_iter((0..10).map(|_| samples::secret_forms(rng)));
    let all = fillings[0].len();
    table(&["Everyday forms", "Hidden"]);
    for (name, source) in [("default", ""), ("with `password`", "[[rule]]\ndetect = 'password'")] {
        let policy = policy(source)?;
        let leaks =
            fillings.iter().flatten().filter(|form| form.leaks_in(&mask(&policy, &form.text)));
        let leaks = BTreeMap::from_iter(leaks.map(|form| (&form.template, &form.text)));
        for text in leaks.values() {
            options.show(&format!("missed ({name})"), text);
        }
        println!("| {name} | {} of {all} |", all - leaks.len());
    }
    let texts = Vec::from_iter(fillings[0].iter().map(|form| &form.text));
    println!("| detect-secrets flags | {} of {all} |", peers::flagged(&texts)?);
    Ok(())
}

fn disguises(options: &Options) -> Result<()> {
    let rows = samples::disguises();
    table(&["Disguised values", "Hidden"]);
    for disguises in [false, true] {
        let rule = format!("[[rule]]\ndetect = ['card', 'ssn', 'iban']\ndisguises = {disguises}");
        let policy = policy(&rule)?;
        let mut hidden = 0;
        for row in &rows {
            if row.is_hidden_in(&mask_in_pieces(&policy, &row.text, 1)) {
                hidden += 1;
            } else if disguises {
                options.show("missed", &row.text);
            }
        }
        println!("| `disguises = {disguises}` | {hidden} of {} |", rows.len());
    }
    let texts = Vec::from_iter(rows.iter().map(|row| &row.text));
    let theirs: Vec<Vec<Span>> = peers::ask("presidio", &texts)?;
    let touched = theirs.iter().filter(|spans| !spans.is_empty()).count();
    println!("| Presidio finds any part | {touched} of {} |", rows.len());
    Ok(())
}

/// Entropy gets the lowest threshold at which it takes no more names for secrets than we do.
fn randomness(options: &Options) -> Result<()> {
    let policy = policy("")?;
    let is_masked = |value: &str| !mask(&policy, &format!("PASSWORD=\"{value}\"")).contains(value);
    let word = regex::Regex::new(r"(?-u)\b[A-Za-z][\w.-]*\w\b")?;
    let source = data::source_code()?;
    let words = source.iter().flat_map(|file| word.find_iter(file)).map(|word| word.as_str());
    let words = BTreeSet::from_iter(words.filter(|word| (10..=32).contains(&word.len())));

    let rng = &mut Rng::with_seed(3);
    table(&["Random values", "Masked", "By entropy", "Names of that length that are masked"]);
    let with_signs = format!("{}!#$%&*+-=?@^_", fake::ALNUM);
    for (name, alphabet, length) in [
        ("letters and digits", fake::ALNUM, 10),
        ("letters and digits", fake::ALNUM, 14),
        ("letters, digits and signs", &with_signs, 14),
        ("small letters", &fake::ALNUM[26..52], 16),
        ("letters and digits", fake::ALNUM, 20),
        ("hex digits", fake::HEX, 32),
    ] {
        let names = Vec::from_iter(words.iter().filter(|word| word.len() == length));
        let wrong = Vec::from_iter(names.iter().filter(|name| is_masked(name)));
        for name in wrong.iter().take(20) {
            options.show("taken for a secret", name);
        }
        let mut entropies = Vec::from_iter(names.iter().map(|name| entropy(name)));
        entropies.sort_by(|a, b| b.total_cmp(a));
        let values = Vec::from_iter((0..5000).map(|_| fake::random(rng, alphabet, length)));
        let ours = values.iter().filter(|value| is_masked(value)).count();
        let theirs = values.iter().filter(|value| entropy(value) > entropies[wrong.len()]).count();
        let [ours, theirs] = [ours, theirs].map(|count| percent(count, values.len()));
        println!("| {length} {name} | {ours} | {theirs} | {} of {} |", wrong.len(), names.len());
    }
    Ok(())
}

/// Returns Shannon's entropy in bits a character, rounded so that equal ones compare as equal.
fn entropy(text: &str) -> f64 {
    let share =
        |byte| text.bytes().filter(|other| *other == byte).count() as f64 / text.len() as f64;
    let bits = -text.bytes().map(|byte| share(byte).log2()).sum::<f64>() / text.len() as f64;
    (bits * 1e6).round() / 1e6
}
