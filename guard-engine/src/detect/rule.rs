//! What is done about a match.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{EntityKind, EntryLines, Landing, Senders, character};
use crate::wildcard::matches_wildcards;

#[derive(Clone, Hash, PartialEq)]
pub(crate) struct Rule {
    pub(crate) name: String,
    pub(crate) action: Action,
    /// What it would do, if it only records that.
    pub(crate) monitored: Option<Action>,
    pub(crate) replacement: Replacement,
    pub(crate) exceptions: Exceptions,
    /// Its patterns match only text that is written just as they say.
    pub(crate) is_exact: bool,
    /// Its values are also found spaced out, wrapped and encoded.
    pub(crate) finds_disguises: bool,
    /// A value passes if one of these roles of the request has sent it.
    pub(crate) pass_if_sent: Senders,
    /// Its stand-ins begin with this word, of capitals and underscores.
    pub(crate) kind: String,
    /// Where the values of its stand-ins are put back.
    pub(crate) restores: Vec<Landing>,
    /// It also matches what a model finds of these.
    pub(crate) entities: Vec<EntityKind>,
    /// An exchange fails if that model does not answer.
    pub(crate) is_required: bool,
    pub(crate) is_for_links: bool,
    /// What the client is told if it aborts.
    pub(crate) message: Option<Arc<str>>,
    /// It is present if the rule has a `literals_file`.
    pub(crate) lines: Option<Arc<EntryLines>>,
}

/// What a rule does with a match.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// Write a mask in its place.
    #[default]
    Mask,
    /// End the reply, or refuse the request.
    Abort,
    /// Record it and change nothing.
    Log,
    /// Write a stand-in in its place in a request, and put the value back in the reply.
    Pseudonymize,
}

/// The end of a match, if a mask may show it.
pub(crate) type Last4 = Option<[u8; 4]>;

/// A mask's text, cut at each `{last4}`.
#[derive(Clone, Hash, PartialEq)]
pub(crate) struct Replacement(Vec<String>);

/// Values that a rule lets pass.
#[derive(Clone, Default, Hash, PartialEq)]
pub(crate) struct Exceptions {
    exact: BTreeSet<Vec<u8>>,
    wildcards: Vec<Vec<u8>>,
}

impl Rule {
    pub(crate) fn new(name: &str, action: Action) -> Self {
        Self {
            name: name.to_owned(),
            action,
            monitored: None,
            replacement: Replacement(vec!["[REDACTED]".to_owned()]),
            exceptions: Exceptions::default(),
            is_exact: false,
            finds_disguises: false,
            pass_if_sent: Senders::default(),
            kind: String::new(),
            restores: Vec::new(),
            entities: Vec::new(),
            is_required: true,
            is_for_links: false,
            message: None,
            lines: None,
        }
    }

    pub(crate) fn withholds(&self) -> bool {
        self.action != Action::Log
    }

    pub(crate) fn withholds_entities(&self) -> bool {
        self.withholds() && !self.entities.is_empty()
    }

    pub(super) fn defers(&self) -> bool {
        self.replacement.0.len() > 1
            || self.action == Action::Pseudonymize
            || self.pass_if_sent != Senders::default()
            || !self.exceptions.exact.is_empty()
            || !self.exceptions.wildcards.is_empty()
    }
}

impl Replacement {
    /// On failure, gives the placeholder that is not known.
    pub(crate) fn new(template: &str, rule: &str) -> Result<Self, String> {
        let names = template.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        let mut names = names.filter(|name| name.chars().all(|c| c.is_alphanumeric() || c == '_'));
        match names.find(|name| !matches!(*name, "" | "rule" | "last4")) {
            Some(unknown) => Err(unknown.to_owned()),
            None => Ok(Self(
                template.split("{last4}").map(|part| part.replace("{rule}", rule)).collect(),
            )),
        }
    }

    pub(super) fn render(&self, last4: Last4) -> String {
        self.0.join(&String::from_utf8_lossy(&last4.unwrap_or(*b"****")))
    }
}

impl Exceptions {
    pub(crate) fn new(values: &[String]) -> Self {
        let mut exceptions = Self::default();
        for value in values {
            let parts = value.split('*').map(|part| {
                let mut plain = Vec::new();
                character::plain(part.as_bytes(), &mut plain);
                plain
            });
            let value = canonical(&parts.collect::<Vec<_>>().join(&b'*'));
            if value.contains(&b'*') {
                exceptions.wildcards.push(value);
            } else {
                exceptions.exact.insert(value);
            }
        }
        exceptions
    }

    /// A key may be listed with a prefix that its match leaves out.
    pub(super) fn excuse(&self, before: &[u8], text: &[u8]) -> bool {
        let prefix = key_prefix(before);
        self.list(text)
            || (!prefix.is_empty() && self.exact.contains(&canonical(&[prefix, text].concat())))
    }

    /// An address is also excused by its domain. A wildcard never stands for an `@`, so one
    /// excused address cannot cover another that runs into it.
    fn list(&self, text: &[u8]) -> bool {
        let ats = |text: &[u8]| memchr::memchr_iter(b'@', text).count();
        let lists = |text: &[u8]| {
            let fits = |value: &Vec<u8>| ats(value) == ats(text) && matches_wildcards(value, text);
            self.exact.contains(text) || self.wildcards.iter().any(fits)
        };
        let text = canonical(text);
        lists(&text)
            || memchr::memchr(b'@', &text)
                .is_some_and(|at| lists(&text[at..]) || lists(&text[at + 1..]))
    }
}

/// Returns the end of what stands before a match, as far as that could be the start of a key.
pub(super) fn key_prefix(before: &[u8]) -> &[u8] {
    let in_prefix = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-.~".contains(byte);
    &before[before.len() - before.iter().rev().take_while(in_prefix).count()..]
}

/// In lower case and, if it is a number, without its grouping.
fn canonical(text: &[u8]) -> Vec<u8> {
    let mut text: String = String::from_utf8_lossy(text).chars().map(character::lower).collect();
    // In a domain, a hyphen makes it someone else's.
    if !text.contains(['@', '.']) && text.contains(|c: char| c.is_ascii_digit()) {
        text.retain(|c| !matches!(c, ' ' | '-' | '(' | ')'));
    }
    text.into_bytes()
}
