//! What an event or a document means to its client, in any dialect: text, tool calls and ends.
//!
//! The tables say where text may hide. This says what it is for, which contracts and units need.

use std::borrow::Cow;

use serde_json::Value;

use super::field::{hash, mix};
use super::prompt::elements;

pub(crate) enum Piece<'a> {
    Delta(Key, &'a str),
    /// A delta, or all of the text so far.
    Growing(Key, &'a str),
    /// A complete text, which may repeat what has come as deltas.
    Whole(Kind, &'a str),
    /// More of a call's name and arguments.
    CallDelta(Key, Call<'a>),
    /// A complete call, which may repeat the open one.
    WholeCall(Call<'a>),
    /// A content block or an output item has ended.
    EndOfItem(u64),
    EndOfChoice(u64),
}

/// Which text a piece continues.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct Key {
    pub(crate) choice: u64,
    pub(crate) item: u64,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Answer,
    Reasoning,
    Arguments,
    Other,
}

pub(crate) struct Call<'a> {
    pub(crate) id: &'a str,
    pub(crate) name: &'a str,
    pub(crate) arguments: Cow<'a, str>,
    pub(crate) form: Form,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Form {
    Function,
    /// Its input is free text.
    Custom,
    /// A tool of the server's own, which the request does not declare by name.
    Builtin,
}

pub(crate) fn pieces(value: &Value) -> Vec<Piece<'_>> {
    let mut reader = Reader(Vec::new());
    for (position, event) in elements(value).iter().enumerate() {
        match event["type"].as_str() {
            _ if event.get("choices").is_some() => {
                elements(&event["choices"])
                    .iter()
                    .zip(0..)
                    .for_each(|(c, at)| reader.choice(c, at));
            }
            Some(kind) if kind.contains('.') => reader.typed(event, kind),
            Some(kind) if kind.starts_with("message") || kind.starts_with("content_block") => {
                reader.anthropic(event, kind);
            }
            _ => reader.native(event, position as u64),
        }
    }
    reader.0
}

struct Reader<'a>(Vec<Piece<'a>>);

impl<'a> Reader<'a> {
    fn choice(&mut self, choice: &'a Value, position: u64) {
        let index = choice["index"].as_u64().unwrap_or(position);
        let key = |item, kind| Key { choice: index, item, kind };
        let (delta, message) = (&choice["delta"], &choice["message"]);
        // Some servers send the reasoning under both of its names.
        let reasoning = |of: &'a Value| text(&of["reasoning_content"]).or(text(&of["reasoning"]));
        self.delta(key(0, Kind::Reasoning), reasoning(delta));
        self.delta(key(0, Kind::Answer), text(&delta["content"]).or(text(&choice["text"])));
        self.delta(
            key(0, Kind::Other),
            text(&delta["refusal"]).or(text(&delta["audio"]["transcript"])),
        );
        self.whole(Kind::Reasoning, reasoning(message));
        self.parts(&message["content"]);
        self.whole(
            Kind::Other,
            text(&message["refusal"]).or(text(&message["audio"]["transcript"])),
        );

        let calls = |of: &'a Value| {
            elements(&of["tool_calls"]).iter().chain(elements(&of["function_call"]))
        };
        for (call, position) in calls(delta).zip(0..) {
            let key = key(call["index"].as_u64().unwrap_or(position), Kind::Arguments);
            self.0.push(Piece::CallDelta(key, Call::of(call)));
        }
        self.0.extend(calls(message).map(|call| Piece::WholeCall(Call::of(call))));
        self.0.extend(text(&choice["finish_reason"]).map(|_| Piece::EndOfChoice(index)));
    }

    fn anthropic(&mut self, event: &'a Value, kind: &str) {
        let item = event["index"].as_u64().unwrap_or(0);
        let key = |kind| Key { choice: 0, item, kind };
        for part in [&event["content_block"], &event["delta"]] {
            self.delta(key(Kind::Reasoning), text(&part["thinking"]));
            self.delta(key(Kind::Answer), text(&part["text"]));
            if is_call(part) || part.get("partial_json").is_some() {
                let mut call = Call::of(part);
                if call.arguments == "{}" && kind == "content_block_start" {
                    call.arguments = Cow::default();
                }
                self.0.push(Piece::CallDelta(key(Kind::Arguments), call));
            }
        }
        self.parts(&event["content"]);
        self.parts(&event["message"]["content"]);
        self.0.extend((kind == "content_block_stop").then_some(Piece::EndOfItem(item)));
        self.0.extend(text(&event["delta"]["stop_reason"]).map(|_| Piece::EndOfChoice(0)));
    }

    fn typed(&mut self, event: &'a Value, kind: &str) {
        let item = &event["item"];
        let id = [&event["item_id"], &item["id"], &item["call_id"]].into_iter().find_map(text);
        let id = hash(id.unwrap_or_default().as_bytes());
        let call_key = Key { choice: 0, item: id, kind: Kind::Arguments };
        let role = match kind.rsplit_once('.').map_or("", |(stem, _)| stem) {
            stem if stem.contains("_call") => Kind::Arguments,
            stem if stem.contains("reasoning") => Kind::Reasoning,
            "response.output_text" | "response.text" | "response.content_part" => Kind::Answer,
            stem if stem.ends_with("audio") => return,
            _ => Kind::Other,
        };
        match (kind, text(&event["delta"])) {
            (_, Some(arguments)) if role == Kind::Arguments => {
                let call =
                    Call { id: "", name: "", arguments: arguments.into(), form: Form::Function };
                self.0.push(Piece::CallDelta(call_key, call));
            }
            (_, delta @ Some(_)) => {
                let part = event["content_index"].as_u64().or(event["summary_index"].as_u64());
                self.delta(Key { choice: 0, item: mix(id, part.unwrap_or(0)), kind: role }, delta);
            }
            ("response.output_item.added", _) if is_call(item) => {
                self.0.push(Piece::CallDelta(call_key, Call::of(item)));
            }
            ("response.output_item.done", _) => {
                self.parts(item);
                self.0.push(Piece::EndOfItem(id));
            }
            _ => {
                self.whole(role, text(&event["text"]).or(text(&event["transcript"])));
                self.parts(&event["part"]);
                self.parts(&event["response"]["output"]);
            }
        }
    }

    /// Ollama, TGI, SGLang, Triton, llama.cpp, and a whole response.
    fn native(&mut self, event: &'a Value, position: u64) {
        let choice = event["index"].as_u64().filter(|_| event.get("token").is_none());
        let choice = choice.or(event["sequence_index"].as_u64()).unwrap_or(position);
        let key = |item, kind| Key { choice, item, kind };
        let message = event.get("message").filter(|message| message.is_object()).unwrap_or(event);
        self.delta(key(0, Kind::Reasoning), text(&message["thinking"]));
        let token = text(&event["token"]["text"]).filter(|_| event["token"]["special"] != true);
        self.delta(
            key(0, Kind::Answer),
            text(&message["content"]).or(text(&event["response"])).or(token),
        );
        for field in ["text", "text_output"] {
            for (value, item) in elements(&event[field]).iter().zip(0..) {
                self.0
                    .extend(text(value).map(|text| Piece::Growing(key(item, Kind::Answer), text)));
            }
        }
        self.whole(Kind::Answer, text(&event["generated_text"]));
        self.0.extend(
            elements(&message["tool_calls"]).iter().map(|call| Piece::WholeCall(Call::of(call))),
        );
        self.parts(&event["output"]);
        if event["done"] == true
            || event["stop"] == true
            || !event["generated_text"].is_null()
            || !event["meta_info"]["finish_reason"].is_null()
        {
            self.0.push(Piece::EndOfChoice(choice));
        }
    }

    /// Complete content blocks or output items, or one plain text.
    fn parts(&mut self, parts: &'a Value) {
        for part in elements(parts) {
            let kind = part["type"].as_str().unwrap_or_default();
            if is_call(part) {
                self.0.push(Piece::WholeCall(Call::of(part)));
                continue;
            }
            let is_thought = kind.starts_with("reasoning") || kind.starts_with("summary");
            let role = if is_thought { Kind::Reasoning } else { Kind::Answer };
            self.whole(role, text(part).or(text(&part["text"])));
            self.whole(Kind::Reasoning, text(&part["thinking"]));
            self.whole(Kind::Other, text(&part["refusal"]).or(text(&part["transcript"])));
            if !kind.ends_with("_result") {
                self.parts(&part["summary"]);
                self.parts(&part["content"]);
            }
        }
    }

    fn delta(&mut self, key: Key, text: Option<&'a str>) {
        self.0.extend(text.map(|text| Piece::Delta(key, text)));
    }

    fn whole(&mut self, kind: Kind, text: Option<&'a str>) {
        self.0.extend(text.map(|text| Piece::Whole(kind, text)));
    }
}

impl<'a> Call<'a> {
    fn of(call: &'a Value) -> Self {
        let kind = call["type"].as_str().unwrap_or_default();
        let form = match kind {
            _ if call.get("custom").is_some() => Form::Custom,
            "custom_tool_call" => Form::Custom,
            "function_call" | "tool_use" => Form::Function,
            _ if is_call(call) => Form::Builtin,
            _ => Form::Function,
        };
        let inner = [&call["function"], &call["custom"]]
            .into_iter()
            .find(|v| v.is_object())
            .unwrap_or(call);
        let arguments = ["arguments", "partial_json", "input", "action"].map(|key| &inner[key]);
        let arguments = match arguments.into_iter().find(|value| !value.is_null()) {
            Some(Value::String(text)) => text.into(),
            Some(value) => value.to_string().into(),
            None => Cow::default(),
        };
        let name = text(&inner["name"]).unwrap_or(if form == Form::Builtin { kind } else { "" });
        Self {
            id: text(&call["id"]).or(text(&call["call_id"])).unwrap_or_default(),
            name,
            arguments,
            form,
        }
    }
}

fn is_call(part: &Value) -> bool {
    part["type"].as_str().is_some_and(|kind| kind.ends_with("_call") || kind.ends_with("tool_use"))
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}
