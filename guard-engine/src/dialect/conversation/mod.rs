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
    /// For checks.
    pub(crate) turns: Vec<Turn>,
    /// For flows. It is empty unless they apply.
    pub(crate) messages: Vec<Message>,
    /// Where each of `messages` stands in the request, unless it stands alone.
    places: Vec<Option<MessageIndex>>,
    /// The request continues a conversation that only the server has.
    pub(crate) is_partial: bool,
    /// How many lists it has. With more than one, servers differ on which is the conversation.
    lists: usize,
    /// By namespace and name, each with the schema of its arguments; `true` if there is none.
    tools: HashMap<(String, String), Arc<Value>>,
    /// The schema, if the reply is to be JSON.
    pub(crate) json: Option<Arc<Value>>,
    /// The hashes of the request's sentences, by which a server's echo of one is known.
    sent: FxHashSet<u64>,
    /// About the memory that all this takes.
    pub(crate) size: usize,
}

impl Conversation {
    /// Adds a request to what earlier messages of a WebSocket have asked. Returns whether it had
    /// anything to add.
    pub(crate) fn read(&mut self, request: &Value, has_flows: bool) -> bool {
        self.is_known = true;
        let (turns, mut has_schemas) = (self.turns.len(), false);
        let nested = Section::Nested.keys().flat_map(|key| members(request, key));
        for part in [request].into_iter().chain(nested.flat_map(elements)) {
            self.read_messages(part, std::ptr::eq(part, request), has_flows);
            has_schemas |= self.read_tools(part);
            has_schemas |= self.read_format(part);
            let mut links = Section::Stored.keys().flat_map(|key| members(part, key));
            self.is_partial |= links.any(|link| !elements(link).is_empty());
        }
        if has_flows && self.messages.is_empty() && self.lists > 0 {
            self.hear("system", [], None);
        }
        let is_new = has_schemas || self.turns.len() > turns;
        if is_new {
            let mut texts = Vec::new();
            strings(request, &mut texts);
            let sentences = texts.iter().map(|text| text.trim().as_bytes());
            self.sent.extend(sentences.filter(|text| !is_label(text)).map(hash));
            self.weigh();
        }
        is_new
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
        self.turns.retain(is_system);
        self.turns.dedup();
        self.json = None;
        self.sent = self.turns.iter().map(|turn| hash(turn.text.trim().as_bytes())).collect();
        self.weigh();
    }

    /// Flows have heard the messages, and nothing else needs them.
    pub(crate) fn forget_messages(&mut self) {
        self.messages = Vec::new();
        self.places = Vec::new();
    }

    fn weigh(&mut self) {
        let texts = self.turns.iter().map(|turn| size_of::<Turn>() + turn.text.len());
        let schemas = self.tools.values().chain(&self.json).map(|schema| size(schema));
        let names = self.tools.keys().map(|(namespace, name)| namespace.len() + name.len());
        self.size = texts.chain(schemas).chain(names).sum::<usize>() + 16 * self.sent.len();
    }
}

/// About the memory that it takes.
fn size(value: &Value) -> usize {
    let inner = match value {
        Value::String(text) => text.len(),
        Value::Array(elements) => elements.iter().map(size).sum(),
        Value::Object(members) => {
            members.iter().map(|(key, member)| 32 + key.len() + size(member)).sum()
        }
        _ => 0,
    };
    size_of::<Value>() + inner
}

fn is_system(turn: &Turn) -> bool {
    matches!(turn.role.as_str(), "system" | "developer")
}
