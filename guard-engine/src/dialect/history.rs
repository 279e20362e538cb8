//! A request's conversation as flows hear it: what was said, without names, ids or files.

use std::sync::Arc;

use serde_json::{Value, json};

use super::prompt::{self, FRAMES, INSTRUCTIONS, PROMPTS, elements, is_key, members, strings};

#[derive(Clone)]
pub(crate) struct Message {
    /// `user`, `assistant`, `system` or `tool`.
    pub(crate) role: String,
    pub(crate) text: Arc<str>,
}

pub(crate) struct History {
    pub(crate) messages: Vec<Message>,
    /// For each message: the key of its list and its index there, unless it stands alone.
    places: Vec<Option<(&'static str, usize)>>,
    /// The request continues a conversation that only the server has.
    pub(crate) is_partial: bool,
    /// Servers would differ on which list is the conversation.
    is_ambiguous: bool,
}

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

impl History {
    pub(crate) fn read(request: &Value) -> Self {
        let mut links = ["previous_response_id", "conversation", "context"]
            .into_iter()
            .flat_map(|key| members(request, key));
        let is_partial = links.any(|link| !elements(link).is_empty());
        let mut history =
            Self { messages: Vec::new(), places: Vec::new(), is_partial, is_ambiguous: false };
        for text in INSTRUCTIONS.into_iter().chain(FRAMES).flat_map(|key| members(request, key)) {
            history.add("system", elements(text), None);
        }
        let parts = [request].into_iter().chain(members(request, "instances").flat_map(elements));
        let mut lists = 0;
        for (part, key) in parts.flat_map(|part| PROMPTS.map(|key| (part, key))) {
            for list in prompt::lists(part, key) {
                let is_list = list.is_array() && std::ptr::eq(part, request);
                lists += usize::from(!elements(list).is_empty());
                for (index, message) in elements(list).iter().enumerate() {
                    history.read_message(message, is_list.then_some((key, index)));
                }
            }
        }
        if history.messages.is_empty() && lists > 0 {
            history.add("system", [], None);
        }
        Self { is_ambiguous: lists > 1, ..history }
    }

    /// Takes these messages out of the request, each with all that answered it. Returns false if
    /// that cannot be done.
    pub(crate) fn remove(&self, request: &mut Value, messages: &[usize]) -> bool {
        let span = |&message: &usize| {
            let (key, start) = self.places[message].filter(|_| !self.is_ambiguous)?;
            let mut later = self.messages.iter().zip(&self.places).skip(message + 1);
            let (_, next) = later.find(|(own, _)| own.is_users() || own.role == "system")?;
            Some((key, start..next.filter(|(_, end)| start < *end)?.1))
        };
        let Some(spans) = messages.iter().map(span).collect::<Option<Vec<_>>>() else {
            return false;
        };
        let Some((key, _)) = spans.first() else { return true };
        let members = request.as_object_mut().into_iter().flatten();
        let mut lists = members.filter(|(own, _)| is_key(own, key)).map(|(_, list)| list);
        let Some(list) = lists.find_map(|own| own.as_array_mut().filter(|own| !own.is_empty()))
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

    fn read_message(&mut self, message: &Value, place: Option<(&'static str, usize)>) {
        let kind = message["type"].as_str().unwrap_or_default();
        let mut roles = members(message, "role");
        let role = match (roles.next().and_then(Value::as_str), roles.next()) {
            (Some(role), None) => role,
            (None, None) if let Some(role) = prompt::implied_role(message) => role,
            // Other items of the Responses API, such as a reference or a list of tools.
            (None, None) if kind == "item_reference" || kind.starts_with("mcp_") => "tool",
            (None, None) if is_blank(message) => return,
            _ => "user",
        };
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
            self.add("tool", results.iter().copied(), place);
        }
        if !parts.is_empty() || results.is_empty() {
            self.add(role, parts, place);
        }
    }

    fn add<'a>(
        &mut self,
        role: &str,
        parts: impl IntoIterator<Item = &'a Value>,
        place: Option<(&'static str, usize)>,
    ) {
        let mut texts = Vec::new();
        for part in parts.into_iter().filter(|_| role != "assistant") {
            match part {
                Value::String(text) => texts.push(text.as_str()),
                _ if part["type"].as_str().is_some_and(|kind| kind.ends_with("text")) => {
                    let own = members(part, "text").chain(members(part, "content"));
                    texts.extend(own.filter_map(Value::as_str));
                }
                _ => strings(part, &mut texts),
            }
        }
        self.messages.push(Message::new(role, &texts.join("\n")));
        self.places.push(place);
    }
}

fn is_result(part: &Value) -> bool {
    part["type"] == "tool_result"
}

/// Such as the empty `suffix` that some clients always send, or the id of a stored prompt.
fn is_blank(message: &Value) -> bool {
    match message {
        Value::String(text) => text.is_empty(),
        Value::Object(own) => own.keys().all(|key| key == "id" || key == "version"),
        _ => false,
    }
}
