//! What a request asks for, in any dialect: its messages, its tools and its reply's format.
//!
//! One reading serves checks, which get each message whole, and flows, which hear what was said.

mod keys;
mod messages;
mod schemas;

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde_json::Value;

pub(super) use self::keys::is_key;
use self::keys::{elements, members, strings};
pub(crate) use self::messages::Message;
use self::messages::MessageIndex;
pub use self::messages::Turn;
use super::field::hash;
use super::packed::is_label;
use super::request::Section;

#[derive(Clone, Default)]
pub(crate) struct Conversation {
    /// False if there was no JSON, as when a stored reply is fetched.
    pub(crate) is_known: bool,
    /// Checks read these.
    pub(crate) turns: Vec<Turn>,
    /// Flows hear these. The list is empty unless flows apply.
    pub(crate) messages: Vec<Message>,
    /// Where each of `messages` stands in the request, unless it stands alone.
    places: Vec<Option<MessageIndex>>,
    /// The request continues a conversation that only the server has.
    pub(crate) is_partial: bool,
    /// How many lists it has. With more than one, servers differ on which is the conversation.
    lists: usize,
    /// The schema of each tool's arguments, as JSON, by the tool's namespace and name.
    tools: HashMap<(String, String), Arc<str>>,
    /// The schema, if the reply is to be JSON.
    pub(crate) json: Option<Arc<str>>,
    /// The hashes of the request's sentences, by which a server's echo of one is known.
    sent: FxHashSet<u64>,
    /// This estimates the memory that all of it takes.
    pub(crate) size: usize,
}

impl Conversation {
    pub(crate) fn of(request: &Value, has_flows: bool) -> Self {
        let mut conversation = Self { is_known: true, ..Self::default() };
        let nested = Section::Nested.keys().flat_map(|key| members(request, key));
        for part in [request].into_iter().chain(nested.flat_map(elements)) {
            conversation.read_messages(part, std::ptr::eq(part, request), has_flows);
            conversation.read_tools(part);
            conversation.read_format(part);
            let mut links = Section::Stored.keys().flat_map(|key| members(part, key));
            conversation.is_partial |= links.any(|link| !elements(link).is_empty());
        }
        if has_flows && conversation.messages.is_empty() && conversation.lists > 0 {
            conversation.hear("system", [], None);
        }
        if conversation.adds_to(&Self::default()) {
            let mut texts = Vec::new();
            strings(request, &mut texts);
            let sentences = texts.iter().map(|text| text.trim().as_bytes());
            conversation.sent.extend(sentences.filter(|text| !is_label(text)).map(hash));
        }
        conversation.weigh();
        conversation
    }

    /// Whether it has a message, a tool or a format that `earlier` lacks.
    pub(crate) fn adds_to(&self, earlier: &Self) -> bool {
        !self.turns.is_empty()
            || (self.json.is_some() && self.json != earlier.json)
            || self.tools.iter().any(|(name, schema)| earlier.tools.get(name) != Some(schema))
    }

    /// Adds a WebSocket's next message, in a time that depends on that message alone.
    pub(crate) fn extend(&mut self, more: Self) {
        self.is_known |= more.is_known;
        self.size += more.size;
        self.turns.extend(more.turns);
        self.sent.extend(more.sent);
        for (name, schema) in more.tools {
            self.size -= self.tools.insert(name, schema).map_or(0, |replaced| replaced.len());
        }
        if let Some(schema) = more.json {
            self.size -= self.json.replace(schema).map_or(0, |replaced| replaced.len());
        }
    }

    pub(crate) fn system_prompt(&self) -> impl Iterator<Item = &str> {
        self.turns.iter().filter(|turn| is_system(turn)).map(|turn| turn.text.as_str())
    }

    /// Whether the request has this very text.
    pub(crate) fn has_sent(&self, text: &[u8]) -> bool {
        self.sent.contains(&hash(text.trim_ascii()))
    }

    /// A WebSocket's next reply has the same instructions and tools, and a prompt of its own.
    pub(crate) fn forget_prompt(&mut self) {
        let mut seen = FxHashSet::default();
        self.turns.retain(|turn| is_system(turn) && seen.insert(hash(turn.text.as_bytes())));
        // Each turn may bring instructions of its own, and every later turn would pay for them.
        if self.turns.len() > 2 * KEPT_INSTRUCTIONS {
            self.turns.drain(KEPT_INSTRUCTIONS..self.turns.len() - KEPT_INSTRUCTIONS);
        }
        self.json = None;
        self.sent = self.turns.iter().map(|turn| hash(turn.text.trim().as_bytes())).collect();
        self.weigh();
    }

    /// Flows have heard the messages, and nothing else needs them.
    pub(crate) fn forget_messages(&mut self) {
        self.messages = Vec::new();
        self.places = Vec::new();
        self.weigh();
    }

    fn weigh(&mut self) {
        let turns = self.turns.iter().map(|turn| ITEM_OVERHEAD + turn.text.len());
        let messages = self.messages.iter().map(|message| ITEM_OVERHEAD + message.text.len());
        let schemas = self.tools.values().chain(&self.json).map(|schema| schema.len());
        let names =
            self.tools.keys().map(|(namespace, name)| ITEM_OVERHEAD + namespace.len() + name.len());
        self.size =
            turns.chain(messages).chain(schemas).chain(names).sum::<usize>() + 16 * self.sent.len();
    }
}

fn is_system(turn: &Turn) -> bool {
    matches!(turn.role.as_str(), "system" | "developer")
}

/// The schema that any JSON value fits.
pub(crate) const ANY_JSON: &str = "true";
/// A WebSocket keeps this many of its first system messages, and as many of its latest.
const KEPT_INSTRUCTIONS: usize = 16;
/// What a message or a tool takes besides its text.
const ITEM_OVERHEAD: usize = 112;
