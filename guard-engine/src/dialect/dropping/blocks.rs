//! The dialects in which a call is one block among others: Anthropic's Messages and OpenAI's
//! Responses. A block of text takes the call's place, so no other block moves.

use serde_json::{Value, json};

use super::{CallFilter, index, list, replace_word};

impl CallFilter {
    pub(super) fn anthropic(&mut self, mut event: Value) -> Vec<Value> {
        let at = index(&event, "index");
        match event["type"].as_str() {
            Some("content_block_start") => {
                let block = &event["content_block"];
                if let Some(note) = self.begin((0, at), [&block["id"]; 2], &block["name"]) {
                    event["content_block"] = json!({"type": "text", "text": ""});
                    let delta = json!({"type": "text_delta", "text": note});
                    return vec![
                        event,
                        json!({"type": "content_block_delta", "index": at, "delta": delta}),
                    ];
                }
            }
            Some("content_block_delta") if self.open.contains(&(0, at)) => return Vec::new(),
            _ => {}
        }
        for block in list(&mut event, "/content") {
            if let Some(note) = self.note_for([&block["id"]; 2], &block["name"]) {
                *block = json!({"type": "text", "text": note});
            }
        }
        if !self.has_other_calls {
            for pointer in ["/stop_reason", "/delta/stop_reason"] {
                replace_word(&mut event, pointer, ["tool_use", "end_turn"]);
            }
        }
        vec![event]
    }

    pub(super) fn responses(&mut self, mut event: Value) -> Vec<Value> {
        let place = (0, index(&event, "output_index"));
        let item = &event["item"];
        if event["type"] == "response.output_item.added" {
            let note = self.begin(place, [&item["id"], &item["call_id"]], &item["name"]);
            return note.map(|note| opening(&event, &note)).unwrap_or_else(|| vec![event]);
        }
        let continues_call =
            self.note_for([&event["item_id"], &event["call_id"]], &Value::Null).is_some()
                || (event["output_index"].is_u64() && self.open.contains(&place));
        if let Some(item) = event.get_mut("item") {
            self.replace_item(item);
        } else if continues_call {
            return Vec::new();
        }
        for pointer in ["/output", "/response/output"] {
            list(&mut event, pointer).for_each(|item| self.replace_item(item));
        }
        vec![event]
    }

    fn replace_item(&mut self, item: &mut Value) {
        if let Some(note) = self.note_for([&item["id"], &item["call_id"]], &item["name"]) {
            *item = message(item, "completed", &[part(&note)]);
        }
    }
}

/// Gives the events that begin a message in the place of a call, and say all of its text.
fn opening(added: &Value, note: &str) -> Vec<Value> {
    let item = message(&added["item"], "in_progress", &[]);
    let event = |kind: &str, key: &str, value: Value| {
        json!({
            "type": format!("response.{kind}"), "sequence_number": added["sequence_number"],
            "output_index": added["output_index"], "item_id": item["id"], "content_index": 0,
            "logprobs": [], key: value,
        })
    };
    vec![
        event("output_item.added", "item", item.clone()),
        event("content_part.added", "part", part("")),
        event("output_text.delta", "delta", note.into()),
        event("output_text.done", "text", note.into()),
        event("content_part.done", "part", part(note)),
    ]
}

fn message(call: &Value, status: &str, content: &[Value]) -> Value {
    let id =
        format!("msg_{}", call["id"].as_str().or(call["call_id"].as_str()).unwrap_or_default());
    json!({"id": id, "type": "message", "role": "assistant", "status": status, "content": content})
}

fn part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}
