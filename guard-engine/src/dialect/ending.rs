//! What a dialect needs to end a stream that the server did not end.

use serde_json::{Map, Value, json};

use super::Effect;
use crate::wire::frames::Framing;

/// Records how far the client has seen a reply.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// This is the reply's first event, masked. Endings repeat its id and model.
    pub(crate) first: Vec<u8>,
    /// The request has asked for a count of tokens at the end.
    pub(crate) wants_usage: bool,
    /// The event that opens a reply has left.
    pub(crate) has_begun: bool,
    /// The server's own error has left.
    pub(crate) has_failed: bool,
    /// This many pieces of generated text have left. It is the nearest thing to a count of tokens
    /// that the guard has.
    pub(crate) texts: u64,
    /// This many events have left.
    pub(crate) events: u64,
    /// This many output items or content blocks have begun.
    pub(crate) items: u64,
    /// These choices have begun and not ended.
    pub(crate) open: Vec<u64>,
    /// Only withheld events have named these choices.
    pub(crate) unseen: Vec<u64>,
}

/// What an event tells its client, besides its [`Effect`].
#[derive(Clone, Copy)]
pub(crate) enum ProgressMark {
    Text,
    Choice { key: u64, ends: bool },
}

impl Progress {
    /// An ending names no more choices than this.
    pub(crate) const MAX_CHOICES: usize = 1024;

    /// Notes an event that leaves.
    #[inline]
    pub(crate) fn record(
        &mut self,
        marks: impl Iterator<Item = ProgressMark>,
        effect: Option<Effect>,
    ) {
        self.events += u64::from(effect.is_some());
        self.items += u64::from(effect == Some(Effect::BeginsItem));
        self.has_begun |= effect == Some(Effect::BeginsReply);
        self.has_failed |= effect == Some(Effect::Fails);
        for mark in marks {
            match mark {
                ProgressMark::Text => self.texts += 1,
                ProgressMark::Choice { key, ends: true } => self.open.retain(|&open| open != key),
                ProgressMark::Choice { .. } if self.open.len() == Self::MAX_CHOICES => {}
                ProgressMark::Choice { key, .. } if !self.open.contains(&key) => {
                    self.open.push(key)
                }
                ProgressMark::Choice { .. } => {}
            }
        }
    }

    pub(crate) fn has_text(&self) -> bool {
        self.texts > 0
    }

    pub(super) fn first(&self) -> Value {
        serde_json::from_slice(&self.first).unwrap_or_default()
    }

    /// Returns the first event's members that `keys` names, followed by the members of `rest`.
    pub(super) fn envelope(&self, keys: &[&str], rest: Value) -> Value {
        let first = self.first();
        let copy = |key: &&str| Some(((*key).to_owned(), first.get(key)?.clone()));
        let mut envelope: Map<_, _> = keys.iter().filter_map(copy).collect();
        if let Value::Object(rest) = rest {
            envelope.extend(rest);
        }
        envelope.into()
    }
}

/// An event of the guard's own. The transport frames it.
pub(crate) struct Event {
    /// The name goes into SSE's `event:` line.
    pub(crate) name: Option<String>,
    pub(crate) data: String,
}

impl Event {
    pub(super) fn new(data: impl ToString) -> Self {
        Self { name: None, data: data.to_string() }
    }

    /// Makes an event that is named by its `type`.
    pub(crate) fn typed(data: Value) -> Self {
        Self { name: data["type"].as_str().map(str::to_owned), data: data.to_string() }
    }

    pub(crate) fn framed(&self, framing: Option<Framing>) -> String {
        match (framing, &self.name, &self.data) {
            (Some(Framing::Sse), None, data) => format!("data: {data}\n\n"),
            (Some(Framing::Sse), Some(name), data) => format!("event: {name}\ndata: {data}\n\n"),
            (.., data) => format!("{data}\n"),
        }
    }
}

pub(super) fn error_object(_: &Progress, message: &str) -> Event {
    Event::new(json!({"error": {"message": message, "type": "bad_gateway", "code": 502}}))
}

pub(super) fn filtered_object(_: &Progress, message: Option<&str>) -> Event {
    let message = message.unwrap_or(super::FILTERED);
    Event::new(json!({"error": {"message": message, "type": "content_filter", "code": 422}}))
}

pub(super) fn error_string(_: &Progress, message: &str) -> Event {
    Event::new(json!({"error": message}))
}

pub(super) fn filtered_string(progress: &Progress, message: Option<&str>) -> Vec<Event> {
    vec![error_string(progress, message.unwrap_or(super::FILTERED))]
}
