//! OpenAI's Realtime, over a WebSocket.

use serde_json::{Value, json};

use super::responses::{TYPED, ending};
use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::{Dialect, Event, Progress};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| {
        let families =
            ["session.", "transcription", "conversation.", "input_audio_buffer.", "rate_limits."];
        shape.kind_starts_with(&families)
            || (shape.has("event_id") && shape.kind_starts_with(&["response."]))
    },
    request: RequestPaths {
        fields: &[("audio", Payload), ("session.model", Model)],
        sections: &[("session", Section::Nested), ("item", Section::Prompt)],
        ..RequestPaths::NONE
    },
    filtered: incomplete,
    ..TYPED
};

fn incomplete(progress: &Progress, message: Option<&str>) -> Vec<Event> {
    let details = json!({"type": "incomplete", "reason": "content_filter"});
    let why = Some(("status_details", details));
    let events = ending(progress, message, "realtime.response", "response.done", why);
    let identify = |(index, mut event): (usize, Value)| {
        event["event_id"] = format!("event_streamguard_{index}").into();
        event["response_id"] = progress.first()["response"]["id"].clone();
        Event::typed(event)
    };
    events.into_iter().enumerate().map(identify).collect()
}
