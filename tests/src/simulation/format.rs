//! Writes requests and the events of replies in each server's format.

use fastrand::Rng;
use serde_json::{Value, json};

use super::call::{Call, SCHEMA, TOOLS};
use crate::{chat, http, websocket};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Chat,
    Logprobs,
    Ollama,
    Messages,
    /// A chat reply that is not streamed.
    Document,
    /// One turn on a WebSocket.
    Realtime,
    /// The exchange that opens a WebSocket, which has no events.
    Handshake,
}

pub(super) struct Event {
    pub(super) data: String,
    /// How many bytes of the answer it carries.
    pub(super) answer_length: usize,
    /// How many calls begin in it.
    pub(super) new_calls: usize,
}

impl Format {
    pub(super) fn has_calls(self) -> bool {
        matches!(self, Self::Chat | Self::Messages | Self::Document | Self::Realtime)
    }

    pub(super) fn content_type(self) -> &'static str {
        match self {
            Self::Ollama => "application/x-ndjson",
            Self::Document => "application/json",
            _ => "text/event-stream",
        }
    }

    pub(super) fn request(self, model: &str, prompt: &str) -> Vec<u8> {
        let schema: Value = serde_json::from_str(SCHEMA).unwrap();
        let tools = TOOLS.map(|name| match self {
            Self::Messages => json!({"name": name, "input_schema": schema}),
            Self::Realtime => json!({"type": "function", "name": name, "parameters": schema}),
            _ => json!({"type": "function", "function": {"name": name, "parameters": schema}}),
        });
        let messages = json!([{"role": "user", "content": prompt}]);
        let path = match self {
            Self::Handshake => return websocket::REQUEST.into(),
            Self::Realtime => {
                let response = json!({"model": model, "input": messages, "tools": tools});
                let event = json!({"type": "response.create", "response": response});
                return websocket::masked_frame(websocket::TEXT, event.to_string());
            }
            Self::Ollama => "/api/chat",
            Self::Messages => "/v1/messages",
            Self::Chat | Self::Logprobs | Self::Document => "/v1/chat/completions",
        };
        let mut body =
            json!({"model": model, "stream": self != Self::Document, "messages": messages});
        if self.has_calls() {
            body["tools"] = json!(tools);
        }
        http::post(path, body.to_string())
    }

    /// A whole reply: first the answer, then the calls.
    pub(super) fn events(self, rng: &mut Rng, answer: &str, calls: &[Call]) -> Vec<Event> {
        let mut writer = Writer { longest_token: rng.usize(1..10), rng, events: Vec::new() };
        match self {
            Self::Chat | Self::Logprobs => writer.chat(answer, calls, self == Self::Logprobs),
            Self::Ollama => writer.ollama(answer),
            Self::Messages => writer.messages(answer, calls),
            Self::Document => writer.document(answer, calls),
            Self::Realtime => writer.realtime(answer, calls),
            Self::Handshake => {}
        }
        writer.events
    }
}

struct Writer<'a> {
    rng: &'a mut Rng,
    longest_token: usize,
    events: Vec<Event>,
}

impl Writer<'_> {
    fn chat(&mut self, answer: &str, calls: &[Call], has_logprobs: bool) {
        self.answer(answer, |token| {
            if !has_logprobs {
                return chat::token(token);
            }
            let logprob = json!({"token": token, "logprob": -0.5, "bytes": token.as_bytes()});
            let logprobs = json!({"content": [logprob]});
            chat::chunk(json!({"index": 0, "delta": {"content": token}, "logprobs": logprobs}))
        });
        let delta = |call: Value| chat::chunk(json!({"index": 0, "delta": {"tool_calls": [call]}}));
        for (index, call) in calls.iter().enumerate() {
            let function = json!({"name": call.tool, "arguments": ""});
            let first =
                json!({"index": index, "id": call.id, "type": "function", "function": function});
            self.call(call, delta(first), |token| {
                delta(json!({"index": index, "function": {"arguments": token}}))
            });
        }
        let reason = if calls.is_empty() { "stop" } else { "tool_calls" };
        self.push(chat::chunk(json!({"index": 0, "delta": {}, "finish_reason": reason})));
        self.push(chat::usage());
        self.push(chat::DONE.to_owned());
    }

    fn ollama(&mut self, answer: &str) {
        let line = |content: &str, done: bool| {
            let message = json!({"role": "assistant", "content": content});
            let mut line =
                json!({"model": "m", "created_at": "", "message": message, "done": done});
            if done {
                line["done_reason"] = "stop".into();
            }
            format!("{line}\n")
        };
        self.answer(answer, |token| line(token, false));
        self.push(line("", true));
    }

    fn messages(&mut self, answer: &str, calls: &[Call]) {
        let named =
            |event: Value| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
        let start = |index: usize, block: Value| {
            named(json!({"type": "content_block_start", "index": index, "content_block": block}))
        };
        let delta = |index: usize, delta: Value| {
            named(json!({"type": "content_block_delta", "index": index, "delta": delta}))
        };
        let stop = |index: usize| named(json!({"type": "content_block_stop", "index": index}));
        let message = json!({"id": "msg_1", "role": "assistant", "content": []});
        self.push(named(json!({"type": "message_start", "message": message})));
        self.push(start(0, json!({"type": "text", "text": ""})));
        self.answer(answer, |token| delta(0, json!({"type": "text_delta", "text": token})));
        self.push(stop(0));
        for (index, call) in (1..).zip(calls) {
            let block = json!({"type": "tool_use", "id": call.id, "name": call.tool, "input": {}});
            self.call(call, start(index, block), |token| {
                delta(index, json!({"type": "input_json_delta", "partial_json": token}))
            });
            self.push(stop(index));
        }
        let reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
        self.push(named(json!({"type": "message_delta", "delta": {"stop_reason": reason}})));
        self.push(named(json!({"type": "message_stop"})));
    }

    fn document(&mut self, answer: &str, calls: &[Call]) {
        let whole = |call: &Call| {
            let function = json!({"name": call.tool, "arguments": call.arguments.source()});
            json!({"id": call.id, "type": "function", "function": function})
        };
        let mut message = json!({"role": "assistant", "content": answer});
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(whole).collect();
        }
        let choice = json!({"index": 0, "message": message, "finish_reason": "stop"});
        let data = json!({"choices": [choice]}).to_string();
        self.events.push(Event { data, answer_length: answer.len(), new_calls: calls.len() });
    }

    fn realtime(&mut self, answer: &str, calls: &[Call]) {
        let event = |kind: &str, mut members: Value| {
            members["type"] = format!("response.{kind}").into();
            members["event_id"] = "e".into();
            members.to_string()
        };
        let response = |status| json!({"response": {"id": "r", "status": status}});
        self.push(event("created", response("in_progress")));
        self.answer(answer, |token| {
            event("output_text.delta", json!({"item_id": "m", "output_index": 0, "delta": token}))
        });
        self.push(event(
            "output_text.done",
            json!({"item_id": "m", "output_index": 0, "text": answer}),
        ));
        for (index, call) in (1..).zip(calls) {
            let item = |arguments: &str| {
                let item = json!({"type": "function_call", "id": call.id, "name": call.tool, "arguments": arguments});
                json!({"output_index": index, "item": item})
            };
            self.call(call, event("output_item.added", item("")), |token| {
                let delta = json!({"item_id": call.id, "output_index": index, "delta": token});
                event("function_call_arguments.delta", delta)
            });
            self.push(event("output_item.done", item(&call.arguments.source())));
        }
        self.push(event("done", response("completed")));
    }

    fn push(&mut self, data: String) {
        self.events.push(Event { data, answer_length: 0, new_calls: 0 });
    }

    fn answer(&mut self, answer: &str, event: impl Fn(&str) -> String) {
        for token in self.tokens(answer) {
            self.events.push(Event {
                data: event(token),
                answer_length: token.len(),
                new_calls: 0,
            });
        }
    }

    fn call(&mut self, call: &Call, first: String, event: impl Fn(&str) -> String) {
        self.events.push(Event { data: first, answer_length: 0, new_calls: 1 });
        for token in self.tokens(&call.arguments.source()) {
            self.push(event(token));
        }
    }

    fn tokens<'t>(&mut self, mut text: &'t str) -> Vec<&'t str> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let length = text.ceil_char_boundary(self.rng.usize(1..=self.longest_token));
            tokens.push(&text[..length]);
            text = &text[length..];
        }
        tokens
    }
}
