//! The dialects whose message has a list of calls beside its content: OpenAI's chat and Ollama.

use serde_json::Value;

use super::{CallFilter, index, list, replace_word};

impl CallFilter {
    pub(super) fn openai(&mut self, event: &mut Value) -> Option<()> {
        for choice in list(event, "/choices") {
            let number = index(choice, "index");
            let mut has_calls = self.has_other_calls;
            if let Some(delta) = choice.get_mut("delta") {
                edit_message(delta, |call, notes| self.keeps_delta(number, call, notes))?;
            }
            if let Some(message) = choice.get_mut("message") {
                edit_message(message, |call, notes| self.keeps_whole(call, notes))?;
                has_calls = message["tool_calls"].is_array();
            }
            if !has_calls {
                replace_word(choice, "/finish_reason", ["tool_calls", "stop"]);
            }
        }
        Some(())
    }

    pub(super) fn ollama(&mut self, event: &mut Value) -> Option<()> {
        event["tool_calls"].is_null().then_some(())?;
        let Some(message) = event.get_mut("message") else { return Some(()) };
        edit_message(message, |call, notes| self.keeps_whole(call, notes))
    }

    fn keeps_whole(&mut self, call: &Value, notes: &mut String) -> bool {
        let note = self.note_for([&call["id"]; 2], tool(call));
        notes.extend(note.as_deref());
        note.is_none()
    }

    fn keeps_delta(&mut self, choice: u64, call: &mut Value, notes: &mut String) -> bool {
        let place = (choice, index(call, "index"));
        let is_given = |text: &Value| text.as_str().is_some_and(|text| !text.is_empty());
        let was_open = self.open.contains(&place);
        // At a place that is taken, only a new id with a name begins another call.
        if !was_open || (is_given(&call["id"]) && is_given(tool(call))) {
            let note = self.begin(place, [&call["id"]; 2], tool(call));
            if note.is_some() && !self.gaps.contains(&place) {
                self.gaps.push(place);
            }
            notes.extend(note.filter(|_| !was_open));
        }
        let gaps = self.gaps.iter().filter(|gap| gap.0 == choice && gap.1 < place.1).count();
        if let Some(index) = call.get_mut("index") {
            *index = (place.1 - gaps as u64).into();
        }
        !self.open.contains(&place)
    }
}

/// Keeps some of a message's calls, and adds the notes on the others to its content. Fails if the
/// message has a place for calls that is not known here.
fn edit_message(
    message: &mut Value,
    mut keeps: impl FnMut(&mut Value, &mut String) -> bool,
) -> Option<()> {
    if !message["function_call"].is_null() || message["content"].is_array() {
        return None;
    }
    let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { return Some(()) };
    let mut notes = String::new();
    calls.retain_mut(|call| keeps(call, &mut notes));
    if calls.is_empty() {
        message.as_object_mut()?.shift_remove("tool_calls");
    }
    if !notes.is_empty() {
        message["content"] =
            [message["content"].as_str().unwrap_or_default(), &notes].concat().into();
    }
    Some(())
}

fn tool(call: &Value) -> &Value {
    &call.get("function").unwrap_or(&call["custom"])["name"]
}
