//! How many of the kinds of secret that gitleaks knows are hidden. Each example is drawn from the
//! regex of a rule, and assigned to a variable that has the vendor's name.

use std::fs;

use anyhow::Result;
use fastrand::Rng;
use guard_tests::memory::mask;
use regex_syntax::hir::{Class, Hir, HirKind};
use serde::Deserialize;

use crate::{Options, data, peers, policy, table};

#[derive(Deserialize)]
struct Config {
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
struct Rule {
    id: String,
    /// A rule without one goes by a file's name.
    regex: Option<String>,
}

pub(crate) fn report(options: &Options) -> Result<()> {
    let config = fs::read_to_string(data::installed("gitleaks")?.join("config/gitleaks.toml"))?;
    let policy = policy("")?;
    let rng = &mut Rng::with_seed(1);
    let mut examples = Vec::new();
    let mut hidden = [0, 0];
    for Rule { id, regex } in toml::from_str::<Config>(&config)?.rules {
        let mut parser = regex_syntax::ParserBuilder::new().unicode(false).utf8(false).build();
        let Some(pattern) = regex.and_then(|regex| parser.parse(&regex).ok()) else { continue };
        let secrets = Vec::from_iter((0..5).map(|_| draw(rng, secret_of(&pattern))));
        let vendor = id.split('-').next().unwrap_or_default();
        let assigned = |secret: &str| format!("{vendor}_api_token = \"{secret}\"");
        let bare = |secret: &str| format!("Here it is: {secret} ");
        let hides = |frame: &dyn Fn(&str) -> String| {
            secrets.iter().all(|secret| mask(&policy, &frame(secret)).contains("[REDACTED]"))
        };
        hidden[0] += usize::from(hides(&assigned));
        hidden[1] += usize::from(hides(&bare));
        if !hides(&assigned) {
            options.show(&format!("missed {id}"), &secrets[0]);
        }
        examples.push([assigned(&secrets[0]), bare(&secrets[0])]);
    }
    table(&["gitleaks' kinds", "Masked", "detect-secrets flags"]);
    for (frame, name) in ["after a label", "with none"].iter().enumerate() {
        let theirs = peers::flagged(&Vec::from_iter(examples.iter().map(|pair| &pair[frame])))?;
        println!("| {name} | {} of {} | {theirs} |", hidden[frame], examples.len());
    }
    Ok(())
}

/// The secret is a rule's only group at the top, or else all of it.
fn secret_of(pattern: &Hir) -> &Hir {
    let is_group = |part: &&Hir| matches!(part.kind(), HirKind::Capture(_));
    match pattern.kind() {
        HirKind::Concat(parts) if pattern.properties().explicit_captures_len() == 1 => {
            parts.iter().find(is_group).unwrap_or(pattern)
        }
        _ => pattern,
    }
}

fn draw(rng: &mut Rng, pattern: &Hir) -> String {
    match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => String::new(),
        HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).into_owned(),
        HirKind::Class(class) => {
            let class = match class {
                Class::Bytes(bytes) => Some(bytes.clone()),
                Class::Unicode(characters) => characters.to_byte_class(),
            };
            let ranges = class.iter().flat_map(|class| class.iter());
            let members =
                Vec::from_iter(ranges.flat_map(|range| range.start()..=range.end().min(b'~')));
            let printable = Vec::from_iter(members.iter().filter(|byte| byte.is_ascii_graphic()));
            char::from(rng.choice(printable).copied().unwrap_or(b' ')).into()
        }
        HirKind::Repetition(repeat) => {
            let most = repeat.max.unwrap_or(u32::MAX).min(repeat.min + 32);
            (0..rng.u32(repeat.min.midpoint(most)..=most)).map(|_| draw(rng, &repeat.sub)).collect()
        }
        HirKind::Capture(group) => draw(rng, &group.sub),
        HirKind::Concat(parts) => parts.iter().map(|part| draw(rng, part)).collect(),
        HirKind::Alternation(choices) => {
            let choice = rng.usize(..choices.len());
            draw(rng, &choices[choice])
        }
    }
}
