//! The servers' formats: which JSON fields carry which text, and how a stream is ended politely.
//!
//! For masking, a dialect is a table and an ending, listed in [`ALL`]. Contracts and units read its
//! events through [`pieces`], and its requests through `prompt`.

mod anthropic;
mod asked;
mod content;
mod ending;
mod field;
mod history;
mod native;
mod ollama;
mod openai;
mod prompt;
mod request;
mod responses;
mod shape;
mod table;
mod voice;
mod walk;

use std::sync::LazyLock;

pub(crate) use self::asked::Asked;
pub(crate) use self::content::{Call, Form, Key, Kind, Piece, pieces};
pub(crate) use self::ending::{Event, Mark, Progress};
pub(crate) use self::field::{Field, Meaning, Spelling, hash, mix};
pub(crate) use self::history::{History, Message};
pub(crate) use self::prompt::strings;
use self::shape::Shape;
pub(crate) use self::table::{Phase, Role, Table};
pub(crate) use self::voice::Voice;
pub(crate) use self::walk::{Walker, is_base64};
use crate::wire::json::JsonError;

pub(crate) struct Dialect {
    /// Tells the dialect by a stream's first event. Paths are shared and prefixed, so they cannot.
    recognises: fn(&Shape<'_>) -> bool,
    fields: &'static [(&'static str, Role)],
    /// What an event does, by the end of its [`Role::Kind`] field. The first row that fits wins.
    kinds: &'static [(&'static str, Effect)],
    /// Only events with [`Effect::Feeds`] carry deltas, and each kind has channels of its own.
    pub(crate) is_typed: bool,
    /// The format has no last event, so only the end of the body tells that it is complete.
    pub(crate) ends_with_body: bool,
    /// The events that end a stream as filtered, after showing the fallback message if any.
    pub(crate) filtered: fn(&Progress, Option<&str>) -> Vec<Event>,
    /// The event that makes the dialect's client raise an error.
    pub(crate) error: fn(&Progress, &str) -> Event,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Effect {
    None,
    /// Its text is a delta of a channel that only this kind of event feeds.
    Feeds(crate::detect::Syntax, Phase),
    /// Its delta is speech.
    Speaks,
    BeginsReply,
    /// Starts an output item or a content block.
    BeginsItem,
    /// Ends the texts of its choice.
    EndsChoice,
    EndsReply,
    /// Generation has broken off.
    Fails,
}

/// A dialect with its table compiled.
pub(crate) struct Compiled {
    pub(crate) dialect: &'static Dialect,
    pub(crate) table: Table,
}

pub(crate) enum Recognition {
    Known(&'static Compiled),
    /// An error event, which looks the same in many dialects.
    Undecided,
    Unknown,
}

impl Dialect {
    pub(crate) fn recognise(json: &[u8]) -> Result<Recognition, JsonError> {
        let shape = Shape::of(json)?;
        Ok(match COMPILED.iter().find(|compiled| (compiled.dialect.recognises)(&shape)) {
            Some(compiled) => Recognition::Known(compiled),
            None if shape.has("error") || shape.kind() == b"error" => Recognition::Undecided,
            None => Recognition::Unknown,
        })
    }

    pub(crate) fn effect(&self, kind: &[u8]) -> Effect {
        let row = self.kinds.iter().find(|(ending, _)| kind.ends_with(ending.as_bytes()));
        row.map_or(Effect::None, |(_, effect)| *effect)
    }

    /// Whether what the table calls choices are the parts of one answer, such as its blocks.
    pub(crate) fn has_items(&self) -> bool {
        !self.kinds.is_empty()
    }

    fn compile(&'static self) -> Compiled {
        Compiled { dialect: self, table: Table::new(self.fields.iter().chain(COMMON).copied()) }
    }
}

static ALL: &[&Dialect] = &[
    &openai::DIALECT,
    &anthropic::DIALECT,
    &responses::REALTIME,
    &responses::RESPONSES,
    &responses::MEDIA,
    &ollama::DIALECT,
    &ollama::PROGRESS,
    &native::LLAMA_CPP,
    &native::TGI,
    &native::SGLANG,
    &native::VLLM_DEMO,
    &native::TRITON,
];

static COMPILED: LazyLock<Vec<Compiled>> =
    LazyLock::new(|| ALL.iter().map(|dialect| dialect.compile()).collect());

/// For a stream that no dialect recognises: every path is a channel of deltas.
pub(crate) static UNKNOWN: LazyLock<Compiled> = LazyLock::new(|| {
    static DIALECT: Dialect =
        Dialect { fields: &[("", Role::Deltas)], ends_with_body: true, ..BASE };
    DIALECT.compile()
});

/// For events that come before the dialect is known.
pub(crate) static UNDECIDED: LazyLock<Compiled> = LazyLock::new(|| {
    static DIALECT: Dialect = BASE;
    DIALECT.compile()
});

/// For a reply that is one JSON document. Its texts are whole, so all tables can apply at once.
pub(crate) static DOCUMENT: LazyLock<Table> = LazyLock::new(|| {
    let rows = ALL.iter().flat_map(|dialect| dialect.fields);
    // A batch is answered with an array of such documents.
    Table::new(rows.map(|&(path, role)| (format!("{{[].,}}{path}"), role.in_document())))
});

pub(crate) static REQUEST: LazyLock<Table> =
    LazyLock::new(|| Table::new(request::FIELDS.iter().copied()));

const BASE: Dialect = Dialect {
    recognises: |_| false,
    fields: &[],
    kinds: &[],
    is_typed: false,
    ends_with_body: false,
    filtered: |progress, message| vec![ending::filtered_object(progress, message)],
    error: ending::error_object,
};

const COMMON: &[(&str, Role)] = &[("error", Role::Error)];

/// What a client is told of an abort when the policy has no message of its own.
pub(crate) const FILTERED: &str = "The reply was stopped by the host's content policy.";
