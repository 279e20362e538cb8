//! Whole replies of the guard's own, as the route's server would give them.

use serde_json::Value;

use super::{Dialect, Event};
use crate::wire::frames::Framing;

/// A rendered reply is its events and their framing. A reply that is one document has no framing.
pub(crate) type Rendered = (Option<Framing>, Vec<Event>);

/// How a request wants to be answered.
#[derive(Clone)]
pub(crate) struct SyntheticReply {
    /// The route has no slash at its end.
    pub(super) route: String,
    pub(super) model: String,
    /// `None` leaves it to the dialect.
    pub(super) is_streamed: Option<bool>,
    pub(super) wants_usage: bool,
    pub(super) id: String,
    pub(super) time: jiff::Timestamp,
}

impl SyntheticReply {
    pub(crate) fn new(route: &str, request: &Value, id: String, time: jiff::Timestamp) -> Self {
        Self {
            route: route.trim_end_matches('/').to_owned(),
            model: request["model"].as_str().unwrap_or_default().chars().take(200).collect(),
            is_streamed: request["stream"].as_bool(),
            wants_usage: request["stream_options"]["include_usage"] == true,
            id,
            time,
        }
    }

    /// No token has been used, and the counts in the reply say so.
    pub(crate) fn render(&self, dialect: &Dialect, text: &str) -> Option<Rendered> {
        (dialect.say)(self, text)
    }

    /// Returns the framing for a dialect that streams server-sent events only when it is asked to.
    pub(super) fn sse(&self) -> Option<Framing> {
        (self.is_streamed == Some(true)).then_some(Framing::Sse)
    }
}
