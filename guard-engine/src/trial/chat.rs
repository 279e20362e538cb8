//! Plays the client and the server of one streamed OpenAI chat around an exchange.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use serde_json::{Value, json};

use crate::exchange::{Exchange, Header, Origin, Output, Record, RequestHead, ResponseHead};
use crate::host::Host;

/// What the two ends have received.
#[derive(Default)]
pub(super) struct Received {
    pub(super) request: Value,
    /// These are the deltas of the reply.
    pub(super) deltas: Vec<Value>,
    pub(super) is_held: bool,
    pub(super) record: Option<Record>,
}

/// Without `deltas`, the client leaves once the server has the request.
pub(super) fn run(host: &Arc<Host>, request: &Value, deltas: Option<&[Value]>) -> Received {
    let now = Instant::now();
    let origin = Origin { client: [192, 0, 2, 1].into(), port: 8000 };
    let head = RequestHead::new("POST", "/v1/chat/completions", &[]);
    let mut exchange = Exchange::new(host.clone(), origin, head, Waker::noop().clone(), now);
    exchange.handle_request_body(request.to_string().as_bytes(), now);
    exchange.handle_request_end(now);
    exchange.handle_wake(now);

    let mut received = Received::default();
    if let Some(deltas) = deltas {
        let headers = [Header { name: "Content-Type", value: b"text/event-stream" }];
        exchange.handle_response_head(ResponseHead::new(200, &headers), now);
        let choices = deltas.iter().map(|delta| json!({"index": 0, "delta": delta}));
        for choice in choices.chain([json!({"index": 0, "delta": {}, "finish_reason": "stop"})]) {
            let event = format!("data: {}\n\n", json!({"choices": [choice]}));
            exchange.handle_response_body(event.as_bytes(), now);
        }
        exchange.handle_response_body(b"data: [DONE]\n\n", now);
        exchange.handle_response_end(now);
        loop {
            exchange.handle_wake(now);
            let Some(hold) = exchange.holds().next().map(|hold| hold.id.clone()) else { break };
            received.is_held = exchange.decide(&hold, true, now);
        }
    }
    exchange.handle_client_end(now);

    let mut reply = String::new();
    while let Some(output) = exchange.poll() {
        match output {
            Output::RequestBody(body) => {
                received.request = serde_json::from_slice(&body).unwrap_or_default()
            }
            Output::ResponseBody(bytes) => reply += &String::from_utf8_lossy(bytes),
            Output::Record(record) => received.record = Some(*record),
            _ => {}
        }
    }
    let delta = |line: &str| {
        let mut event: Value = serde_json::from_str(line.strip_prefix("data: ")?).ok()?;
        event.pointer_mut("/choices/0/delta").map(Value::take)
    };
    received.deltas = reply.lines().filter_map(delta).collect();
    received
}
