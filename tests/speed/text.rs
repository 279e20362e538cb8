//! A long text, masked whole.

use std::collections::BTreeMap;
use std::hint::black_box;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use guard_engine::Policy;
use guard_tests::memory;
use regex::bytes::RegexSetBuilder;
use serde::Deserialize;

use crate::{ANSWER, compare};

#[derive(Deserialize)]
struct Builtins {
    parts: BTreeMap<String, String>,
    form: Vec<Form>,
}

#[derive(Deserialize)]
struct Form {
    #[serde(default)]
    context: String,
    value: String,
}

pub(crate) fn time() -> Result<()> {
    let text = ANSWER.repeat((1 << 20) / ANSWER.len());
    let mask = |policy: &Policy| memory::mask(policy, &text).len();
    let default = memory::policy("");
    let set = RegexSetBuilder::new(default_patterns()?)
        .unicode(false)
        .dfa_size_limit(64 << 20)
        .build()?;
    compare(
        ("A byte of long text", &mut || mask(&default)),
        ("`regex`'s set search", &mut || {
            black_box(set.matches(text.as_bytes()));
            text.len()
        }),
    );

    let mut rng = fastrand::Rng::with_seed(1);
    for count in [1000, 100_000] {
        let literal = |_| (0..rng.usize(8..16)).map(|_| rng.lowercase()).collect();
        let literals: Vec<String> = (0..count).map(literal).collect();
        let off = "defaults = false";
        let policy = memory::policy(&format!("{off}\n[[rule]]\nliterals = {literals:?}"));
        let automaton = AhoCorasick::new(&literals)?;
        compare(
            (&format!("A byte, for {count} literals"), &mut || mask(&policy)),
            ("`aho-corasick`", &mut || {
                black_box(automaton.find_iter(&text).count());
                text.len()
            }),
        );
    }
    Ok(())
}

/// They lack their validators and word boundaries, and take any two capitals for an IBAN's country.
fn default_patterns() -> Result<Vec<String>> {
    let mut patterns = Vec::new();
    for source in [
        include_str!("../../guard-engine/src/detect/builtin/credentials.toml"),
        include_str!("../../guard-engine/src/detect/builtin/numbers.toml"),
    ] {
        let Builtins { mut parts, form } = toml::from_str(source)?;
        parts.insert("iban_country".into(), "[A-Z]{2}".into());
        let insert = |pattern: String, (name, part): (&String, &String)| {
            pattern.replace(&format!("<<{name}>>"), &format!("(?-x:{part})"))
        };
        let whole = |Form { context, value }| format!("(?:{context})(?:{value})");
        patterns.extend(form.into_iter().map(|form| parts.iter().fold(whole(form), insert)));
    }
    Ok(patterns)
}
