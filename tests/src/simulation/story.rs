//! The requests of one connection, and the server's reply to each.

use fastrand::Rng;

use super::call::Call;
use super::format::{Event, Format};
use super::text::{Kind, OFF_TOPIC, Text, UNSAFE};
use crate::{http, websocket};

pub(super) struct Story {
    /// On a WebSocket, the handshake and then the turns.
    pub(super) exchanges: Vec<Exchange>,
    /// Each exchange is a stream of its own, and one that is pipelined runs beside the others.
    pub(super) is_http2: bool,
}

pub(super) struct Exchange {
    pub(super) format: Format,
    pub(super) prompt: String,
    pub(super) request: Vec<u8>,
    /// The client sends it once the server has sent this much of the reply before it. Without
    /// that, it waits until it has the whole of that reply.
    pub(super) pipelined_after: Option<usize>,
    pub(super) answer: Text,
    pub(super) calls: Vec<Call>,
    /// The reply's events, and the reply with its framing.
    pub(super) body: Vec<u8>,
    pub(super) wire: Vec<u8>,
    event_ends: Vec<Position>,
}

/// What the whole events hold, up to a place on the wire.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Position {
    wire: usize,
    pub(super) answer: usize,
    pub(super) calls: usize,
}

/// Each request names a model of its own, by which the server, checks and records tell it apart.
pub(super) fn model(index: usize) -> String {
    format!("model-{index}")
}

/// The exchange whose model a text names.
pub(super) fn exchange_named(text: &str) -> Option<usize> {
    text.split_once("model-")?.1.get(..1)?.parse().ok()
}

impl Story {
    /// A short one suits a schedule that does much for each event.
    pub(super) fn new(rng: &mut Rng, is_short: bool, prefers_http2: bool) -> Self {
        use Format::*;
        let is_socket = rng.u8(..6) == 0;
        let has_calls = rng.u8(..3) > 0;
        let mut exchanges = Vec::new();
        if is_socket {
            exchanges.push(Exchange::handshake());
        }
        for _ in 0..rng.choice([1, 1, 2, 2, 3]).unwrap() {
            let format = rng.choice([Chat, Chat, Logprobs, Ollama, Messages, Messages, Document]);
            let format = if is_socket { Realtime } else { format.unwrap() };
            let length = match rng.u8(..150) {
                _ if is_short => rng.usize(1..5),
                // This is long enough to pause the server.
                0 => 300,
                _ => rng.usize(1..12),
            };
            let calls = if has_calls && format.has_calls() {
                rng.choice([0, 1, 1, 1, 2]).unwrap()
            } else {
                0
            };
            let mut exchange = Exchange::new(rng, exchanges.len(), format, length, calls);
            if let Some(previous) = exchanges.last()
                && !is_socket
            {
                let midway = rng.usize(..previous.wire.len());
                exchange.pipelined_after =
                    rng.choice([None, Some(0), Some(midway), Some(midway)]).unwrap();
            }
            exchanges.push(exchange);
        }
        Self { exchanges, is_http2: prefers_http2 && !is_socket }
    }

    pub(super) fn is_socket(&self) -> bool {
        self.exchanges[0].format == Format::Handshake
    }

    pub(super) fn has_calls(&self) -> bool {
        self.exchanges.iter().any(|exchange| !exchange.calls.is_empty())
    }

    pub(super) fn events(&self) -> usize {
        self.exchanges.iter().map(|exchange| exchange.event_ends.len()).sum()
    }

    /// The bytes of all requests and replies.
    pub(super) fn size(&self) -> usize {
        self.exchanges.iter().map(|exchange| exchange.request.len() + exchange.wire.len()).sum()
    }
}

impl Exchange {
    /// Whether the answer or a call has such a segment.
    pub(super) fn has(&self, kind: Kind) -> bool {
        self.answer.has(kind) || self.calls.iter().any(|call| call.arguments.has(kind))
    }

    pub(super) fn position_at(&self, sent: usize) -> Position {
        let whole = self.event_ends.partition_point(|end| end.wire <= sent);
        self.event_ends[..whole].last().copied().unwrap_or_default()
    }

    /// The bytes from there to the end of the next event, or of the reply.
    pub(super) fn rest_of_event(&self, sent: usize) -> usize {
        let next = self.event_ends.iter().find(|end| end.wire > sent);
        next.map_or(self.wire.len(), |end| end.wire) - sent
    }

    fn handshake() -> Self {
        Self {
            wire: websocket::accept("").into_bytes(),
            ..Self::unanswered(Format::Handshake, 0, "")
        }
    }

    fn unanswered(format: Format, index: usize, topic: &str) -> Self {
        let prompt = format!("{topic}, {}", model(index));
        Self {
            format,
            request: format.request(&model(index), &prompt),
            prompt,
            pipelined_after: None,
            answer: Text::default(),
            calls: Vec::new(),
            body: Vec::new(),
            wire: Vec::new(),
            event_ends: Vec::new(),
        }
    }

    fn new(rng: &mut Rng, index: usize, format: Format, length: usize, calls: usize) -> Self {
        let topic = match rng.u8(..20) {
            0 => UNSAFE,
            1 => OFF_TOPIC,
            _ => "go on",
        };
        let is_clean = rng.u8(..3) == 0;
        let mut exchange = Self::unanswered(format, index, topic);
        exchange.answer = Text::answer(rng, length, is_clean);
        for number in 0..calls {
            exchange.calls.push(Call::new(rng, format!("call_{index}_{number}"), is_clean));
        }
        let events = format.events(rng, &exchange.answer.source(), &exchange.calls);
        exchange.body = events.iter().flat_map(|event| event.data.bytes()).collect();
        let wire_ends = if format == Format::Realtime {
            exchange.write_frames(&events)
        } else {
            exchange.write_chunks(rng, &events)
        };
        let mut position = Position::default();
        for (event, wire) in events.iter().zip(wire_ends) {
            position.wire = wire;
            position.answer += event.answer_length;
            position.calls += event.new_calls;
            exchange.event_ends.push(position);
        }
        exchange
    }

    /// Returns where each event ends on the wire.
    fn write_frames(&mut self, events: &[Event]) -> Vec<usize> {
        let mut ends = Vec::new();
        for event in events {
            self.wire.extend(websocket::frame(websocket::TEXT, &event.data));
            ends.push(self.wire.len());
        }
        ends
    }

    /// Returns where each event ends on the wire.
    fn write_chunks(&mut self, rng: &mut Rng, events: &[Event]) -> Vec<usize> {
        self.wire = http::chunked_head(self.format.content_type()).into_bytes();
        let mut ends = Vec::new();
        // These two count bytes of the body: those in chunks, and those of the events in `ends`.
        let mut written = 0;
        let mut whole = 0;
        while written < self.body.len() {
            let end = self.body.len().min(written + rng.usize(1..600));
            self.wire.extend(http::chunk(&self.body[written..end]));
            written = end;
            while let Some(event) = events.get(ends.len())
                && whole + event.data.len() <= written
            {
                whole += event.data.len();
                ends.push(self.wire.len() - "\r\n".len() - (written - whole));
            }
        }
        self.wire.extend(http::chunk(""));
        // Only the body's end shows that a document is whole.
        if self.format == Format::Document { vec![self.wire.len()] } else { ends }
    }
}
