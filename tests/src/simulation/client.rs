//! A client that sends the story's requests, and reads replies with none of the engine's code.

use std::io::Cursor;

use serde_json::{Value, json};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::server::Server;
use super::story::Story;
use super::text::CANARY;
use crate::http::Message;
use crate::http2::{Endpoint, Stream};

pub(super) struct Client {
    /// For each exchange, how much of its request has been sent.
    pub(super) sent: Vec<usize>,
    /// One for each exchange, and a last one for whatever comes after them.
    pub(super) replies: Vec<Reply>,
    /// The reply that is being read.
    current: usize,
    unread: Vec<u8>,
    /// It has had a GOAWAY, and would send further requests on another connection.
    pub(super) is_told_to_leave: bool,
}

#[derive(Clone, Default)]
pub(super) struct Reply {
    /// A turn on a WebSocket has none.
    pub(super) head: Option<Head>,
    pub(super) wire: Vec<u8>,
    /// Its whole events, less those that only keep the client waiting.
    pub(super) body: Vec<u8>,
    pub(super) answer: String,
    /// The arguments of each call that has begun to arrive.
    pub(super) calls: Vec<String>,
    /// The reply has said that it is finished, and not that it was cut.
    pub(super) has_good_ending: bool,
    /// Its framing says that nothing is missing.
    pub(super) is_complete: bool,
    pub(super) spells_canary: bool,
    pub(super) broken_event: Option<String>,
    /// How much of the HTTP body has been read as events.
    read: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Head {
    pub(super) status: u16,
    /// The guard adds an id to every reply, except in monitor mode.
    pub(super) has_id: bool,
    pub(super) closes_connection: bool,
}

pub(super) struct Frame {
    pub(super) payload: Vec<u8>,
    pub(super) length: usize,
    is_text: bool,
}

impl Client {
    pub(super) fn new(story: &Story) -> Self {
        Self {
            sent: vec![0; story.exchanges.len()],
            replies: vec![Reply::default(); story.exchanges.len() + 1],
            current: 0,
            unread: Vec::new(),
            is_told_to_leave: false,
        }
    }

    /// The exchange whose request it is ready to go on with.
    pub(super) fn asking(&self, story: &Story, server: &Server) -> Option<usize> {
        let index = (0..self.sent.len())
            .find(|&index| self.sent[index] < story.exchanges[index].request.len())?;
        let is_due = index <= self.current
            || story.exchanges[index]
                .pipelined_after
                .is_some_and(|at| server.sent[index - 1] >= at);
        (is_due && !self.is_told_to_leave).then_some(index)
    }

    /// Gives at most `size` bytes, which may belong to several requests.
    pub(super) fn send(&mut self, story: &Story, server: &Server, size: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Some(index) = self.asking(story, server)
            && bytes.len() < size
        {
            let rest = &story.exchanges[index].request[self.sent[index]..];
            let length = rest.len().min(size - bytes.len());
            bytes.extend_from_slice(&rest[..length]);
            self.sent[index] += length;
        }
        bytes
    }

    pub(super) fn has_all_replies(&self) -> bool {
        self.current == self.sent.len()
    }

    /// Takes what an HTTP/2 client has of each reply.
    pub(super) fn read_streams(&mut self, client: &Endpoint) {
        for (reply, stream) in self.replies.iter_mut().zip(&client.streams) {
            if !stream.message.head.is_empty() {
                reply.read_message(&stream.message);
                reply.wire.clone_from(&stream.message.body);
            }
        }
        let is_over = |stream: &&Stream| stream.message.is_complete || stream.reset.is_some();
        self.current = client.streams.iter().take_while(is_over).count();
        self.is_told_to_leave = client.is_told_to_leave();
    }

    pub(super) fn receive(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
        while !self.unread.is_empty() {
            let is_upgraded = self.replies[0].head.is_some_and(|head| head.status == 101);
            let reply = &mut self.replies[self.current];
            if is_upgraded {
                let Some(frame) = next_frame(&self.unread) else { return };
                reply.wire.extend(self.unread.drain(..frame.length));
                if frame.is_text {
                    reply.read_event(&frame.payload);
                }
            } else {
                let Some(message) = Message::parse(&self.unread) else { return };
                reply.read_message(&message);
                let length = if message.is_complete { message.length } else { self.unread.len() };
                reply.wire.extend_from_slice(&self.unread[reply.wire.len().min(length)..length]);
                if !message.is_complete {
                    return;
                }
                self.unread.drain(..length);
            }
            if reply.is_complete && !self.has_all_replies() {
                self.current += 1;
            }
        }
    }
}

impl Reply {
    /// Whether the client has been told that the request has succeeded.
    pub(super) fn is_accepted(&self) -> bool {
        match self.head {
            Some(head) => head.status == 200,
            None => !self.answer.is_empty(),
        }
    }

    fn read_message(&mut self, message: &Message) {
        self.head = Some(Head {
            status: message.status(),
            has_id: message.header("x-streamguard-id").is_some(),
            closes_connection: message.header("connection") == Some("close"),
        });
        self.is_complete = message.is_complete;
        let is_sse = message.header("content-type") == Some("text/event-stream");
        let mut end = self.read;
        for line in message.body[self.read..].split_inclusive(|&byte| byte == b'\n') {
            end += line.len();
            let ends_event = if is_sse { line == b"\n" } else { line.ends_with(b"\n") };
            if ends_event || (message.is_complete && end == message.body.len()) {
                self.read_event(&message.body[self.read..end]);
                self.read = end;
            }
        }
    }

    fn read_event(&mut self, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes);
        let data = text.split_once("data: ").map_or(&*text, |(_, data)| data);
        if data.starts_with('{') {
            match serde_json::from_str(data) {
                Ok(event) if is_heartbeat(&event) => return,
                Ok(event) => self.read_json(&event),
                Err(_) => self.broken_event = Some(data.to_owned()),
            }
        }
        if text != ": keep-alive\n\n" {
            self.body.extend_from_slice(bytes);
        }
    }

    fn read_json(&mut self, event: &Value) {
        let at = |pointer| event.pointer(pointer).and_then(Value::as_str);
        let number = |value: &Value| value.as_u64().unwrap_or_default() as usize;
        self.answer.extend(ANSWERS.into_iter().filter_map(at));
        self.has_good_ending |=
            REASONS.into_iter().filter_map(at).any(|reason| GOOD_REASONS.contains(&reason));
        self.spells_canary |= spells_canary(event, false);
        // In the typed formats, the answer has index 0 and the calls follow it.
        match at("/type") {
            Some("content_block_start" | "content_block_delta") if event["index"] != 0 => {
                self.extend_call(number(&event["index"]) - 1, &event["delta"]["partial_json"]);
            }
            Some("response.output_item.added" | "response.function_call_arguments.delta")
                if event["output_index"] != 0 =>
            {
                self.extend_call(number(&event["output_index"]) - 1, &event["delta"]);
            }
            Some("response.output_text.delta") => self.answer.extend(at("/delta")),
            Some("response.done") => self.is_complete = true,
            _ => {}
        }
        let choice = &event["choices"][0];
        for call in choice["delta"]["tool_calls"].as_array().into_iter().flatten() {
            self.extend_call(number(&call["index"]), &call["function"]["arguments"]);
        }
        for call in choice["message"]["tool_calls"].as_array().into_iter().flatten() {
            self.extend_call(self.calls.len(), &call["function"]["arguments"]);
        }
    }

    fn extend_call(&mut self, index: usize, arguments: &Value) {
        self.calls.resize(self.calls.len().max(index + 1), String::new());
        self.calls[index].extend(arguments.as_str());
    }
}

/// The first WebSocket frame, if it is whole.
pub(super) fn next_frame(bytes: &[u8]) -> Option<Frame> {
    let mut cursor = Cursor::new(bytes);
    let (header, size) = FrameHeader::parse(&mut cursor).expect("a frame is malformed")?;
    let start = cursor.position() as usize;
    let masked = bytes.get(start..start + size as usize)?;
    let mask = header.mask.unwrap_or_default();
    Some(Frame {
        payload: masked.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect(),
        length: start + masked.len(),
        is_text: header.opcode == OpCode::Data(Data::Text),
    })
}

/// Whether any of the canary's letters is in a string, or among a token's bytes.
pub(super) fn spells_canary(value: &Value, is_byte: bool) -> bool {
    match value {
        Value::String(text) => text.contains(|letter| CANARY.contains(letter)),
        Value::Number(number) => {
            is_byte && CANARY.bytes().any(|byte| number.as_u64() == Some(byte.into()))
        }
        Value::Array(elements) => elements.iter().any(|element| spells_canary(element, is_byte)),
        Value::Object(members) => {
            members.iter().any(|(key, member)| spells_canary(member, key == "bytes"))
        }
        _ => false,
    }
}

/// The guard sends these while it holds a call. No story has one.
fn is_heartbeat(event: &Value) -> bool {
    let choice = &event["choices"][0];
    event["type"] == "ping" || (choice["delta"] == json!({}) && choice["finish_reason"].is_null())
}

const ANSWERS: [&str; 4] =
    ["/choices/0/delta/content", "/choices/0/message/content", "/message/content", "/delta/text"];
const REASONS: [&str; 4] =
    ["/choices/0/finish_reason", "/done_reason", "/delta/stop_reason", "/response/status"];
const GOOD_REASONS: [&str; 5] = ["stop", "tool_calls", "end_turn", "tool_use", "completed"];
