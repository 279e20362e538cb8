//! The messages of a request, wherever its dialect keeps them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Conversation;
use super::keys::{elements, is_key, members, strings};
use crate::dialect::request::Section;

/// A message of a request, after masking.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Turn {
    /// In lower case, as the request names it. A bare prompt is the `user`'s.
    pub role: String,
    /// All of its text, tool calls and results included.
    pub text: String,
}

/// A message as flows hear it: what was said, without names, ids or files.
#[derive(Clone)]
pub(crate) struct Message {
    /// `user`, `assistant`, `system` or `tool`.
    pub(crate) role: String,
    pub(crate) text: Arc<str>,
}

/// The key of a message's list, and its index there.
pub(super) type MessageIndex = (&'static str, usize);

impl Message {
    /// A role that is not known is the user's, so that it escapes no rail.
    pub(crate) fn new(role: &str, text: &str) -> Self {
        let role = match role {
            "assistant" | "system" | "tool" => role,
            "developer" => "system",
            "function" => "tool",
            _ => "user",
        };
        Self { role: role.to_owned(), text: text.into() }
    }

    pub(crate) fn is_users(&self) -> bool {
        self.role == "user"
    }

    pub(crate) fn is_assistants(&self) -> bool {
        self.role == "assistant"
    }
}

impl Conversation {
    /// Takes these messages out of the request, each with all that answered it. Returns false if
    /// that cannot be done.
    pub(crate) fn remove(&self, request: &mut Value, messages: &[usize]) -> bool {
        let span = |&message: &usize| {
            let (key, start) = self.places[message].filter(|_| self.lists < 2)?;
            let mut later = self.messages.iter().zip(&self.places).skip(message + 1);
            let (_, next) = later.find(|(later, _)| later.is_users() || later.role == "system")?;
            Some((key, start..next.filter(|(_, end)| start < *end)?.1))
        };
        let Some(spans) = messages.iter().map(span).collect::<Option<Vec<_>>>() else {
            return false;
        };
        let Some((key, _)) = spans.first() else { return true };
        let members = request.as_object_mut().into_iter().flatten();
        let mut lists = members.filter(|(written, _)| is_key(written, key)).map(|(_, list)| list);
        let Some(list) = lists.find_map(|list| list.as_array_mut().filter(|list| !list.is_empty()))
        else {
            return false;
        };
        let mut spans = spans.into_iter().map(|(_, span)| span).peekable();
        for (index, message) in std::mem::take(list).into_iter().enumerate() {
            spans.next_if(|span| span.end <= index);
            match spans.peek().filter(|span| span.contains(&index)) {
                None => list.push(message),
                Some(span) if span.start == index => {
                    // A tool's result in it stays, or the call before it would have no answer.
                    let parts = elements(&message["content"]).iter();
                    let results: Vec<_> = parts.filter(|part| is_result(part)).collect();
                    list.extend(
                        (!results.is_empty()).then(|| json!({"role": "user", "content": results})),
                    );
                }
                Some(_) => {}
            }
        }
        true
    }

    pub(super) fn read_messages(&mut self, request: &Value, is_top: bool, has_flows: bool) {
        for section in [Section::Instructions, Section::Frame] {
            for text in section.keys().flat_map(|key| members(request, key)) {
                // A reply may quote its documents, and a guard model reads only what users say.
                self.add_turn(if section == Section::Frame { "user" } else { "system" }, text);
                if has_flows {
                    self.hear("system", elements(text), None);
                }
            }
        }
        for key in Section::Affix.keys().chain(Section::Prompt.keys()) {
            // Under `text`, an object is the Responses API's format.
            for list in members(request, key).filter(|list| key != "text" || !list.is_object()) {
                self.lists += usize::from(!elements(list).is_empty());
                for (index, message) in elements(list).iter().enumerate() {
                    let Some(role) = role_of(message) else { continue };
                    self.add_turn(role, message);
                    if has_flows {
                        let place = (is_top && list.is_array()).then_some((key, index));
                        self.hear_message(role, message, place);
                    }
                }
            }
        }
    }

    fn add_turn(&mut self, role: &str, content: &Value) {
        let mut texts = Vec::new();
        strings(content, &mut texts);
        if !texts.is_empty() {
            self.turns.push(Turn { role: role.to_lowercase(), text: texts.join("\n") });
        }
    }

    fn hear_message(&mut self, role: &str, message: &Value, place: Option<MessageIndex>) {
        let mut contents =
            ["content", "output"].into_iter().flat_map(|key| members(message, key)).peekable();
        let parts: Vec<_> = match contents.peek() {
            Some(_) => contents.flat_map(elements).collect(),
            None => vec![message],
        };
        // Anthropic's API has a tool's result inside a message of the user's.
        let (results, parts): (Vec<_>, Vec<_>) =
            parts.into_iter().partition(|part| is_result(part));
        if !results.is_empty() {
            self.hear("tool", results.iter().copied(), place);
        }
        if !parts.is_empty() || results.is_empty() {
            self.hear(role, parts, place);
        }
    }

    pub(super) fn hear<'a>(
        &mut self,
        role: &str,
        parts: impl IntoIterator<Item = &'a Value>,
        place: Option<MessageIndex>,
    ) {
        let mut texts = Vec::new();
        for part in parts.into_iter().filter(|_| role != "assistant") {
            match part {
                Value::String(text) => texts.push(text.as_str()),
                _ if part["type"].as_str().is_some_and(|kind| kind.ends_with("text")) => {
                    let said = members(part, "text").chain(members(part, "content"));
                    texts.extend(said.filter_map(Value::as_str));
                }
                _ => strings(part, &mut texts),
            }
        }
        self.messages.push(Message::new(role, &texts.join("\n")));
        self.places.push(place);
    }
}

/// `None` if the message says nothing. One that names two roles is the user's.
fn role_of(message: &Value) -> Option<&str> {
    let kind = message["type"].as_str().unwrap_or_default();
    let mut roles = members(message, "role");
    Some(match (roles.next().map(Value::as_str), roles.next()) {
        (Some(Some(role)), None) => role,
        (Some(Some(_)), _) | (_, Some(_)) => "user",
        // In the Responses API, an item's type stands for its role.
        _ if kind.ends_with("_output") => "tool",
        _ if kind.ends_with("_call") || kind == "reasoning" => "assistant",
        _ if kind == "item_reference" || kind.starts_with("mcp_") => "tool",
        _ if is_blank(message) => return None,
        _ => "user",
    })
}

fn is_result(part: &Value) -> bool {
    part["type"] == "tool_result"
}

/// Whether it has no text, like the empty `suffix` that some clients always send.
fn is_blank(message: &Value) -> bool {
    match message {
        Value::String(text) => text.is_empty(),
        // A tensor whose data follows the JSON.
        Value::Object(members) if members.contains_key("datatype") => {
            members.keys().all(|key| matches!(&**key, "name" | "shape" | "datatype" | "parameters"))
        }
        Value::Object(members) => members.keys().all(|key| key == "id" || key == "version"),
        _ => false,
    }
}
