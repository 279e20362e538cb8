//! The servers' formats: which JSON fields carry which text, and how the guard speaks in them.
//!
//! Each [`Dialect`] is one file in `formats`. The [`Walker`] reads a reply by its table, once, and
//! [`Conversation`] reads a request by the keys of all of them.

mod children;
mod conversation;
mod dropping;
mod ending;
mod field;
mod formats;
mod packed;
mod paths;
mod protobuf;
mod request;
mod role;
mod shape;
mod speakers;
mod synthetic;
mod table;
mod tensors;
mod unlisted;
mod walk;

use std::sync::{LazyLock, OnceLock};

use serde_json::{Value, json};

pub use self::conversation::Turn;
pub(crate) use self::conversation::{ANY_JSON, Conversation, Message};
pub(crate) use self::dropping::{CallFilter, Unwanted};
pub(crate) use self::ending::{Event, Progress, ProgressMark};
pub(crate) use self::field::{Encoding, Field, FieldKind, Source, hash, mix};
use self::formats::ALL;
pub(crate) use self::packed::{decode_base64, is_base64, is_label};
pub(crate) use self::paths::paths_at;
pub(crate) use self::protobuf::{KserveMessage, MessageKind, ProtobufError};
use self::request::RequestPaths;
pub(crate) use self::request::{REQUEST, gives_ids_by_default, is_prompt_key, may_have_text};
use self::role::PathRole;
pub(crate) use self::role::{Form, Kind, Member, Switch};
use self::shape::Shape;
pub(crate) use self::speakers::{Role, Speaker, Speakers};
use self::synthetic::Rendered;
pub(crate) use self::synthetic::SyntheticReply;
pub(crate) use self::table::Table;
use self::table::{Row, expand};
pub(crate) use self::tensors::{JSON_LENGTH_HEADER, Tensors};
pub use self::unlisted::unlisted_fields;
pub(crate) use self::walk::Walker;
use crate::detect::Syntax;
use crate::wildcard::matches_wildcards;
use crate::wire::json::JsonError;

pub(crate) struct Dialect {
    /// Tells the dialect by a stream's first event. Paths are shared and prefixed, so they cannot.
    recognises: fn(&Shape<'_>) -> bool,
    /// These are the paths of its events and documents. What is not listed is trusted with nothing.
    fields: &'static [Row],
    /// Says what an event does, by the end of its [`PathRole::EventType`]. The first row that fits
    /// wins.
    events: &'static [(&'static str, Effect)],
    /// Only events with [`Effect::Feeds`] carry deltas, and each type has channels of its own.
    pub(crate) is_typed: bool,
    pub(crate) end: End,
    request: RequestPaths,
    /// Builds the events that end a stream as filtered, after showing the fallback message if any.
    pub(crate) filtered: fn(&Progress, Option<&str>) -> Vec<Event>,
    /// Builds the event that makes the dialect's client raise an error.
    pub(crate) error: fn(&Progress, &str) -> Event,
    /// Builds an event that changes nothing for its client, but tells it that the stream is alive.
    pub(crate) heartbeat: fn(&Progress) -> Option<Event>,
    /// Builds the body of an HTTP error, from its code word and its message.
    pub(crate) error_body: fn(&str, &str) -> Value,
    /// Builds a whole reply with this text, if the dialect has one on the route.
    say: fn(&SyntheticReply, &str) -> Option<Rendered>,
}

/// How a stream shows that it is complete.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum End {
    LastEvent,
    /// The request may have the [`PathRole::Finish`] member left out, but only of the last event.
    LastEventOrNoFinish,
    /// Only the end of the body tells.
    Body,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Effect {
    None,
    /// The event's text is a delta of a channel that only this type of event feeds.
    Feeds(Syntax, Kind),
    /// The event's delta is speech.
    Speaks,
    /// The event repeats a part of the conversation, which may be the client's own.
    Echoes,
    BeginsReply,
    /// The event starts an output item or a content block.
    BeginsItem,
    /// The event ends the texts of its item, though the item may go on.
    EndsText,
    EndsItem,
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
    /// This is an error event, which looks the same in many dialects.
    Undecided,
    Unknown,
}

impl Dialect {
    pub(crate) fn recognise(json: &[u8]) -> Result<Recognition, JsonError> {
        let shape = Shape::of(json)?;
        Ok(match ALL.iter().zip(&*COMPILED).find(|(dialect, _)| (dialect.recognises)(&shape)) {
            Some((dialect, compiled)) => {
                Recognition::Known(compiled.get_or_init(|| dialect.compile()))
            }
            None if shape.has("error") || shape.kind() == b"error" => Recognition::Undecided,
            None => Recognition::Unknown,
        })
    }

    /// Returns the dialect that a request expects. Only the guard's own replies depend on this
    /// guess.
    pub(crate) fn expected(route: &str, body: &[u8]) -> &'static Self {
        let route = route.trim_end_matches('/').as_bytes();
        let serves = |dialect: &&'static Self| {
            let paths = &dialect.request;
            paths.routes.iter().any(|pattern| matches_wildcards(pattern.as_bytes(), route))
                || paths.shared_routes.iter().any(|(pattern, key)| {
                    matches_wildcards(pattern.as_bytes(), route)
                        && Shape::of(body).is_ok_and(|shape| shape.has(key))
                })
        };
        ALL.iter().copied().find(serves).unwrap_or(&BASE)
    }

    pub(crate) fn effect(&self, event_type: &[u8]) -> Effect {
        let row = self.events.iter().find(|(ending, _)| event_type.ends_with(ending.as_bytes()));
        row.map_or(Effect::None, |(_, effect)| *effect)
    }

    /// Tells whether what the table calls choices are the parts of one answer, such as its blocks.
    #[inline]
    pub(crate) fn has_items(&self) -> bool {
        !self.events.is_empty()
    }

    /// Tells whether the dialect says where the model's text lies.
    pub(crate) fn lists_text(&self) -> bool {
        !self.fields.is_empty()
    }

    fn compile(&'static self) -> Compiled {
        let rows = self.fields.iter().chain(COMMON).map(|&(path, role)| (path.to_owned(), role));
        Compiled { dialect: self, table: Table::new(PathRole::Unlisted, rows.chain(call_rows())) }
    }
}

/// A host uses few dialects, so each is compiled when its first stream comes.
static COMPILED: LazyLock<Vec<OnceLock<Compiled>>> =
    LazyLock::new(|| ALL.iter().map(|_| OnceLock::new()).collect());

/// This table is for a stream that no dialect recognises.
pub(crate) static UNKNOWN: LazyLock<Compiled> = LazyLock::new(|| {
    static DIALECT: Dialect = Dialect { end: End::Body, ..BASE };
    DIALECT.compile()
});

/// This table is for events that come before the dialect is known.
pub(crate) static UNDECIDED: LazyLock<Compiled> = LazyLock::new(|| Compiled {
    dialect: &BASE,
    table: Table::new(PathRole::Complete, COMMON.iter().copied()),
});

/// This table is for a reply that is one JSON document. Its texts are whole, so all tables can
/// apply at once.
pub(crate) static DOCUMENT: LazyLock<Table> =
    LazyLock::new(|| Table::new(PathRole::Complete, document_rows()));

/// This table is for a document on a route that generates nothing, such as `/tokenize`. Its numbers
/// all stay.
pub(crate) static TEXTLESS: LazyLock<Table> = LazyLock::new(|| {
    let is_exempt = |role: &PathRole| matches!(role, PathRole::Label | PathRole::Payload);
    Table::new(PathRole::Echo, document_rows().filter(|(_, role)| is_exempt(role)))
});

/// Lists where any dialect has a tool call. A stream may be taken for the wrong dialect, or for
/// none, and its client would still run the call.
fn call_rows() -> impl Iterator<Item = (String, PathRole)> {
    let rows = ALL.iter().flat_map(|dialect| dialect.fields).filter(|(_, role)| role.is_of_call());
    let paths =
        rows.flat_map(|&(pattern, role)| expand(pattern).into_iter().map(move |path| (path, role)));
    // At the top of an event, a name or arguments could be anything.
    paths.filter(|(path, role)| path.contains('.') || matches!(role, PathRole::Object(_)))
}

fn document_rows() -> impl Iterator<Item = (String, PathRole)> {
    let rows = ALL.iter().flat_map(|dialect| dialect.fields).chain(COMMON);
    // A batch is answered with an array of such documents.
    rows.map(|&(path, role)| (format!("{{[].,}}{path}"), role.in_document()))
}

/// A dialect has these settings unless it says otherwise.
const BASE: Dialect = Dialect {
    recognises: |_| false,
    fields: &[],
    events: &[],
    is_typed: false,
    end: End::LastEvent,
    request: RequestPaths::NONE,
    filtered: |progress, message| vec![ending::filtered_object(progress, message)],
    error: ending::error_object,
    heartbeat: |_| None,
    // The clients of OpenAI and of Anthropic both read this.
    error_body: |code, message| json!({"type": "error", "error": {"message": message, "type": code, "code": code}}),
    say: |_, _| None,
};

const COMMON: &[Row] = &[
    ("error", PathRole::Error),
    ("{error.,}{code,param}", PathRole::Label),
    ("error.{type,status}", PathRole::Label),
    ("usage", PathRole::Count),
    ("usage.{type,service_tier,inference_geo}", PathRole::Label),
];

/// This is what a client is told of an abort when the policy has no message of its own.
pub(crate) const FILTERED: &str = "The reply was stopped by the host's content policy.";
