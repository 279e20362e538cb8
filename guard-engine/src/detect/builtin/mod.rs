//! The built-in detectors. They are data, in the files beside this one.
//!
//! A detector is one or more `[[form]]` tables of one name:
//!
//! | Key | Meaning |
//! |---|---|
//! | `aliases` | Other names by which a policy may call it. |
//! | `value` | A regex over bytes. `<<name>>` stands for an entry of `[parts]`, here or in an earlier file. |
//! | `context` | A regex for what must come right before it, which is neither held nor masked. |
//! | `bridge` | A regex for more context, between the two. In an automaton of its own it multiplies no states. |
//! | `labels` | Words, separated by commas, of which one must come shortly before it. |
//! | `trails` | The value's last character is context too. |
//! | `starts_word`, `ends_word` | It may not start, or end, inside a word. |
//! | `validator`, `judge` | A function of [`validate`], and the matches that it sees ([`Judge`]). |
//! | `rank` | Whether it gives way to another detector ([`Rank`]). |
//! | `is_contiguous` | Even under `disguises` it crosses no gap. |
//! | `is_large` | It shares no automaton with another detector, since that would multiply its states. |
//! | `finds`, `leaves` | Examples that the tests run. `«»` mark the mask; `{hex:32}` is random. |
//!
//! `[every]` gives the keys that a file's forms have unless they say otherwise.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::machine::{Judge, Rank};
use super::validate::{self, Validator};

pub(crate) struct Builtin {
    pub(crate) name: String,
    pub(crate) aliases: Vec<String>,
    /// A rule can name this detector and similar ones by their group.
    pub(crate) group: Option<String>,
    pub(crate) is_default: bool,
    /// Unless its rule says where it applies, such a detector reads requests and not replies.
    pub(crate) reads_requests: bool,
    pub(super) forms: Vec<Form>,
}

#[derive(Default)]
pub(super) struct Form {
    pub(super) context: Option<String>,
    pub(super) bridge: Option<String>,
    /// They are in lower case, in each of their spellings.
    pub(super) labels: Vec<String>,
    pub(super) value: String,
    pub(super) trails: bool,
    pub(super) starts_word: bool,
    pub(super) ends_word: bool,
    pub(super) validator: Option<Validator>,
    pub(super) judge: Judge,
    pub(super) rank: Rank,
    pub(super) is_contiguous: bool,
    pub(super) is_large: bool,
}

pub(crate) static ALL: LazyLock<Vec<Builtin>> = LazyLock::new(|| {
    let mut all = Vec::new();
    let mut parts = BTreeMap::from_iter(validate::iban_countries());
    for source in [
        include_str!("credentials.toml"),
        include_str!("private_keys.toml"),
        include_str!("vendors.toml"),
        include_str!("labelled.toml"),
        include_str!("numbers.toml"),
        include_str!("passwords.toml"),
        include_str!("contacts.toml"),
        include_str!("wallets.toml"),
        include_str!("national_ids.toml"),
        include_str!("injection.toml"),
        include_str!("shell.toml"),
    ] {
        let mut file: File = toml::from_str(source).expect("the built-in detectors parse");
        parts.append(&mut file.parts);
        file.add_to(&mut all, &parts);
    }
    all
});

type Parts = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    group: Option<String>,
    is_default: bool,
    reads_requests: bool,
    parts: Parts,
    every: toml::Table,
    form: Vec<toml::Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FormTable {
    name: String,
    aliases: Vec<String>,
    context: Option<String>,
    bridge: Option<String>,
    labels: Option<String>,
    value: String,
    trails: bool,
    starts_word: bool,
    ends_word: bool,
    validator: String,
    judge: Judge,
    rank: Rank,
    is_contiguous: bool,
    is_large: bool,
    finds: IgnoredAny,
    leaves: IgnoredAny,
}

impl Builtin {
    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.names().any(|known| known.eq_ignore_ascii_case(name))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.aliases).chain(&self.group).map(String::as_str)
    }
}

impl File {
    fn add_to(self, all: &mut Vec<Builtin>, parts: &Parts) {
        for keys in self.form {
            let mut table = self.every.clone();
            table.extend(keys);
            let table: FormTable = table.try_into().expect("a built-in form has known keys");
            let labels =
                table.labels.map(|list| format!("{},{}", table.name, fill(&list, parts, false)));
            let mut form = Form {
                context: table.context.map(|context| fill(&context, parts, true)),
                bridge: table.bridge.map(|bridge| fill(&bridge, parts, true)),
                labels: labels
                    .iter()
                    .flat_map(|list| list.split(','))
                    .flat_map(spellings)
                    .collect(),
                value: fill(&table.value, parts, true),
                trails: table.trails,
                starts_word: table.starts_word,
                ends_word: table.ends_word,
                validator: validate::named(&table.validator),
                judge: table.judge,
                rank: table.rank,
                is_contiguous: table.is_contiguous || table.judge == Judge::Run,
                is_large: table.is_large,
            };
            if !form.labels.is_empty() {
                // A value may begin anywhere shortly after its label, but not inside a word.
                form.value = format!(r"\b(?:{})", form.value);
                form.bridge = Some("(?s:.){0,40}".to_owned());
            }
            match all.last_mut() {
                Some(last) if last.name == table.name => last.forms.push(form),
                _ => all.push(Builtin {
                    name: table.name,
                    aliases: table.aliases,
                    group: self.group.clone(),
                    is_default: self.is_default,
                    reads_requests: self.reads_requests,
                    forms: vec![form],
                }),
            }
        }
    }
}

/// Puts each part in the place of its name.
fn fill(source: &str, parts: &Parts, is_regex: bool) -> String {
    let mut pieces = source.split("<<");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once(">>").expect("a part's name has an end");
        let part = fill(&parts[name], parts, is_regex);
        filled += &if is_regex { format!("(?-x:{part}){rest}") } else { part + rest };
    }
    filled
}

/// `tax id` is also written `tax_id`, `tax-id`, `taxId` and `taxIdNumber`.
fn spellings(label: &str) -> Vec<String> {
    let words = Vec::from_iter(label.split([' ', '_', '\n']).filter(|word| !word.is_empty()));
    let mut spellings = Vec::from([" ", "_", "-"].map(|joint| words.join(joint)));
    spellings.extend(["", "number", "no", "nr", "nummer", "s"].map(|end| words.concat() + end));
    spellings.dedup();
    spellings
}
