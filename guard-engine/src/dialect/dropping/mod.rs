//! Takes tool calls out of a reply, and puts a note in each one's place.
//!
//! A call waits until it has been judged, so all of its events come here after the decision. They
//! are few, and so each is parsed and written anew.

mod blocks;
mod chat;

use serde_json::Value;

/// A call that must not reach the client.
pub(crate) struct Unwanted {
    /// A call without an id is known by its tool, and only in its first event.
    pub(crate) id: String,
    pub(crate) tool: String,
    pub(crate) first_event: u64,
    pub(crate) note: String,
}

#[derive(Default)]
pub(crate) struct CallFilter {
    /// Each says whether it has been found in its first event.
    calls: Vec<(Unwanted, bool)>,
    /// Some other call of the reply has passed, so the reply still ends in calls.
    pub(crate) has_other_calls: bool,
    event: u64,
    /// Later events at these places continue an unwanted call. A place is a choice and an index.
    open: Vec<(u64, u64)>,
    /// Clients need indexes without gaps, so those after these places move up.
    gaps: Vec<(u64, u64)>,
}

impl CallFilter {
    pub(crate) fn add(&mut self, call: Unwanted) {
        self.calls.push((call, false));
    }

    /// Gives what takes the place of an event or a document. Gives `None` if an unwanted call may
    /// still be in it.
    pub(crate) fn apply(&mut self, number: u64, mut event: Value) -> Option<Vec<Value>> {
        self.event = number;
        let kind = event["type"].as_str().unwrap_or_default();
        let events = if event["choices"].is_array() {
            self.openai(&mut event)?;
            vec![event]
        } else if event["done"].is_boolean() {
            self.ollama(&mut event)?;
            vec![event]
        } else if kind.starts_with("response.") || event["output"].is_array() {
            // The later events of a call that has no id could not be found.
            self.calls
                .iter()
                .all(|(call, _)| kind.is_empty() || !call.id.is_empty())
                .then_some(())?;
            self.responses(event)
        } else if kind.starts_with("message") || kind.starts_with("content_block_") {
            self.anthropic(event)
        } else if kind == "ping" || event.is_null() || !event["error"].is_null() {
            vec![event]
        } else {
            return None;
        };
        self.calls
            .iter()
            .all(|(call, is_found)| *is_found || call.first_event > number)
            .then_some(events)
    }

    /// Gives the note for a call that has one of these ids and this tool, if it is unwanted.
    fn note_for(&mut self, ids: [&Value; 2], tool: &Value) -> Option<String> {
        let mut note = None;
        for (call, is_found) in &mut self.calls {
            let is_first = call.first_event == self.event;
            let is_it = match call.id.as_str() {
                "" => is_first && *tool == call.tool,
                id => ids.iter().any(|known| **known == id),
            };
            if is_it {
                *is_found |= is_first;
                note.get_or_insert_with(|| call.note.clone());
            }
        }
        note
    }

    /// A call begins at this place. Returns its note if it is unwanted.
    fn begin(&mut self, place: (u64, u64), ids: [&Value; 2], tool: &Value) -> Option<String> {
        let note = self.note_for(ids, tool);
        self.open.retain(|open| *open != place);
        self.open.extend(note.is_some().then_some(place));
        note
    }
}

fn index(value: &Value, key: &str) -> u64 {
    value[key].as_u64().unwrap_or(0)
}

/// Gives the elements of the list at a JSON Pointer, if there is one.
fn list<'a>(value: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

fn replace_word(value: &mut Value, pointer: &str, [word, with]: [&str; 2]) {
    if let Some(found) = value.pointer_mut(pointer).filter(|found| **found == word) {
        *found = with.into();
    }
}
