//! What dialects say of their requests.
//!
//! Servers read each other's keys, so all of it applies to every request. Every string that no
//! row exempts is scanned, under any key and however often that repeats.

use std::sync::LazyLock;

use super::formats::ALL;
use super::role::PathRole;
use super::table::{Row, Table, expand};

pub(super) struct RequestPaths {
    /// The dialect's clients send requests to these routes; `*` is any run of characters.
    pub(super) routes: &'static [&'static str],
    /// Other dialects use these routes too. Each comes with a key that only this one's requests
    /// have.
    pub(super) shared_routes: &'static [(&'static str, &'static str)],
    /// These are the last segments of routes on which no model writes text.
    pub(super) textless_routes: &'static [&'static str],
    /// These are the endings of routes that answer in token ids unless they are asked for text.
    pub(super) id_routes: &'static [&'static str],
    pub(super) fields: &'static [Row],
    /// These keys hold the conversation.
    pub(super) sections: &'static [(&'static str, Section)],
}

/// What a key of a request holds. The order is that in which a model reads them.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Section {
    /// The key holds another request, or a list of them.
    Nested,
    Instructions,
    /// The key holds what else a server puts around the conversation, such as a template or
    /// documents.
    Frame,
    /// The key holds text that stands before or after a prompt.
    Affix,
    /// The key holds a text, or a list of texts or messages.
    Prompt,
    /// The key refers to earlier turns that only the server has.
    Stored,
    Tools,
    /// The key holds an object whose `type` may ask for JSON. The key may be a path with dots.
    Format,
    /// The key holds a schema for the reply. The key may be a path with dots.
    Schema,
}

impl RequestPaths {
    pub(super) const NONE: Self = Self {
        routes: &[],
        shared_routes: &[],
        textless_routes: &[],
        id_routes: &[],
        fields: &[],
        sections: &[],
    };
}

impl Section {
    /// Returns the section's keys in all dialects, each once.
    pub(super) fn keys(self) -> impl Iterator<Item = &'static str> {
        SECTIONS.iter().filter(move |(section, _)| *section == self).map(|(_, key)| key.as_str())
    }
}

pub(crate) static REQUEST: LazyLock<Table> = LazyLock::new(|| {
    let fields = ALL.iter().flat_map(|dialect| dialect.request.fields).copied();
    let formats = Section::Format.keys().chain(Section::Schema.keys());
    Table::new(PathRole::Echo, fields.chain(formats.map(|path| (path, PathRole::Format))))
});

static SECTIONS: LazyLock<Vec<(Section, String)>> = LazyLock::new(|| {
    let mut all = Vec::new();
    // The best known dialects come first, and their keys must be read last, as the latest turn.
    for &(pattern, section) in ALL.iter().flat_map(|dialect| dialect.request.sections).rev() {
        for key in expand(pattern) {
            all.retain(|known| *known != (section, key.clone()));
            all.push((section, key));
        }
    }
    all
});

/// Tells whether a model may write text on this route. Others are masked, but nothing
/// else judges them.
pub(crate) fn may_have_text(route: &str) -> bool {
    let last = route.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    !ALL.iter().any(|dialect| dialect.request.textless_routes.contains(&last))
}

pub(crate) fn gives_ids_by_default(route: &str) -> bool {
    let mut endings = ALL.iter().flat_map(|dialect| dialect.request.id_routes);
    endings.any(|ending| route.trim_end_matches('/').ends_with(ending))
}

pub(crate) fn is_prompt_key(key: &str) -> bool {
    Section::Prompt.keys().any(|known| known.eq_ignore_ascii_case(key))
}
