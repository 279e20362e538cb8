//! What is promised of an exchange in monitor mode.

use crate::http::Message;
use crate::simulation::violation::{Checked, Promise, require};
use crate::simulation::world::World;

impl World<'_> {
    pub(super) fn check_monitored(&self, index: usize) -> Checked {
        let exchange = &self.story.exchanges[index];
        let reply = &self.client.replies[index];
        let promise = Promise::MonitorOnlyWatches;
        let request = self.server.requests[index].as_ref();
        if self.story.is_http2 {
            // The framing is the guard's own, so only the bodies are compared.
            let sent =
                Message::parse(&exchange.wire[..self.server.sent[index]]).unwrap_or_default();
            let is_whole = !self.in_flight.is_empty()
                || !self.is_calm
                || self.is_over
                || sent.body == reply.wire;
            let is_same = request.is_none_or(|body| exchange.request.ends_with(body));
            require!(is_same && sent.body.starts_with(&reply.wire), promise, "a body is changed");
            require!(is_whole, promise, "a part of the reply is held back");
            return Ok(());
        }
        require!(
            request.is_none_or(|request| *request == exchange.request),
            promise,
            "the request is changed"
        );
        require!(
            exchange.wire.starts_with(&reply.wire),
            promise,
            "the client has {:?}",
            String::from_utf8_lossy(&reply.wire)
        );
        if self.in_flight.is_empty() && !self.is_over {
            // The client reads only whole heads and frames, so it is compared by whole events.
            let sent = exchange.position_at(self.server.sent[index]);
            let received = exchange.position_at(reply.wire.len());
            require!(sent == received, promise, "an event is held back");
        }
        Ok(())
    }
}
