//! The built-in detectors. They are data, in the files beside this one.
//!
//! A detector is one or more `[[form]]` tables of one name:
//!
//! | Key | Meaning |
//! |---|---|
//! | `value` | A regex over bytes. `<<name>>` stands for an entry of `[parts]`. |
//! | `context` | A regex for what must come right before it, which is neither held nor masked. |
//! | `trails` | The value's last character is context too. |
//! | `starts_word`, `ends_word` | It may not start, or end, inside a word. |
//! | `validator`, `judge` | A function of [`validate`], and the matches that it sees ([`Judge`]). |
//! | `finds`, `leaves` | Examples that the tests run. `«»` mark the mask; `{hex:32}` is random. |
//!
//! `[every]` gives the keys that a file's forms have unless they say otherwise.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::machine::Judge;
use super::validate::{self, Validator};

pub(crate) struct Builtin {
    pub(crate) name: String,
    /// A rule can name this detector and similar ones by their group.
    pub(crate) group: Option<String>,
    pub(crate) is_default: bool,
    /// Unless its rule says where it applies, such a detector reads requests and not replies.
    pub(crate) reads_requests: bool,
    pub(super) forms: Vec<Form>,
}

pub(super) struct Form {
    pub(super) context: Option<String>,
    pub(super) value: String,
    pub(super) trails: bool,
    pub(super) starts_word: bool,
    pub(super) ends_word: bool,
    pub(super) validator: Option<Validator>,
    pub(super) judge: Judge,
}

pub(crate) static ALL: LazyLock<Vec<Builtin>> = LazyLock::new(|| {
    let mut all = Vec::new();
    for source in [
        include_str!("credentials.toml"),
        include_str!("numbers.toml"),
        include_str!("contacts.toml"),
        include_str!("injection.toml"),
        include_str!("shell.toml"),
    ] {
        toml::from_str::<File>(source).expect("the built-in detectors parse").add_to(&mut all);
    }
    all
});

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    group: Option<String>,
    is_default: bool,
    reads_requests: bool,
    parts: BTreeMap<String, String>,
    every: toml::Table,
    form: Vec<toml::Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FormTable {
    name: String,
    context: Option<String>,
    value: String,
    trails: bool,
    starts_word: bool,
    ends_word: bool,
    validator: String,
    judge: Judge,
    finds: IgnoredAny,
    leaves: IgnoredAny,
}

impl File {
    fn add_to(mut self, all: &mut Vec<Builtin>) {
        self.parts.insert("iban_country".to_owned(), validate::iban_countries());
        let expand = |source: String| {
            let insert = |source: String, (name, part)| {
                source.replace(&format!("<<{name}>>"), &format!("(?-x:{part})"))
            };
            self.parts.iter().fold(source, insert)
        };
        for keys in self.form {
            let mut table = self.every.clone();
            table.extend(keys);
            let table: FormTable = table.try_into().expect("a built-in form has known keys");
            let form = Form {
                context: table.context.map(expand),
                value: expand(table.value),
                trails: table.trails,
                starts_word: table.starts_word,
                ends_word: table.ends_word,
                validator: validate::named(&table.validator),
                judge: table.judge,
            };
            match all.last_mut() {
                Some(last) if last.name == table.name => last.forms.push(form),
                _ => all.push(Builtin {
                    name: table.name,
                    group: self.group.clone(),
                    is_default: self.is_default,
                    reads_requests: self.reads_requests,
                    forms: vec![form],
                }),
            }
        }
    }
}
