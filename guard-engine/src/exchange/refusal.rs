//! The guard's own replies: its errors, and what a flow says in the model's place.

use std::time::Instant;

use super::types::Source;
use super::{Exchange, ForwardedResponse, HeaderList, ID_HEADER};
use crate::error::{Retry, Status, Stop};
use crate::wire::frames::Framing;

impl Exchange {
    /// Gives the client a whole reply that says why its request has been stopped.
    pub(super) fn answer(&mut self, stop: &Stop, now: Instant) {
        if self.request.is_grpc() {
            self.delivery.drop_withheld_head();
            self.delivery.traffic.status.get_or_insert(stop.status().0);
            self.stop = Some(Box::new(stop.clone()));
            return;
        }
        let speech =
            if let Stop::Interrupted(interrupt) = stop { interrupt.speech() } else { None };
        match speech.and_then(|text| self.synthesize(text)) {
            Some((content_type, body)) => {
                let head = self.own_head(200, "OK", content_type, Source::Flow);
                self.send_whole(head, &body, now);
            }
            None => {
                let message = stop.message(self.profile());
                self.send_error(stop.status(), stop.retry(), &message, now);
            }
        }
    }

    /// Says why a gRPC request has been stopped, if it has.
    pub(crate) fn take_stop(&mut self) -> Option<Stop> {
        self.stop.take().map(|stop| *stop)
    }

    /// The server's error keeps its status, by which clients decide whether to try again.
    pub(super) fn reword_error(&mut self, code: u16, message: &str, now: Instant) {
        self.send_error(Status(code, "Error", "server_error"), Retry::ByStatus, message, now);
    }

    fn send_error(
        &mut self,
        Status(code, reason, name): Status,
        retry: Retry,
        message: &str,
        now: Instant,
    ) {
        let body = (self.request.inspected.dialect.error_body)(name, message).to_string();
        let mut head = self.own_head(code, reason, "application/json", Source::Refusal);
        match retry {
            // The SDKs of OpenAI and Anthropic would otherwise repeat a 5xx twice.
            Retry::Never => head.headers.push("X-Should-Retry", "false"),
            Retry::Soon => head.headers.push("Retry-After", "1"),
            Retry::ByStatus => {}
        }
        self.send_whole(head, &body, now);
    }

    /// Gives a content type and a body. On a route whose dialect is not known there is none, and
    /// the words become the message of an error instead.
    fn synthesize(&self, text: &str) -> Option<(&'static str, String)> {
        let reply = self.request.synthetic.as_ref().filter(|_| self.request.method == "POST")?;
        let (framing, events) = reply.render(self.request.inspected.dialect, text)?;
        let content_type = match framing {
            Some(Framing::Sse) => "text/event-stream",
            Some(_) => "application/x-ndjson",
            None => "application/json",
        };
        Some((content_type, events.iter().map(|event| event.framed(framing)).collect()))
    }

    fn own_head(
        &self,
        status: u16,
        reason: &str,
        content_type: &str,
        source: Source,
    ) -> Box<ForwardedResponse> {
        let mut headers = HeaderList::default();
        headers.push("Content-Type", content_type);
        headers.push(ID_HEADER, self.request.id());
        if let Some(origin) = &self.request.origin {
            self.context.host.cors.write(self.request.caller.port, origin, &mut headers.lines);
        }
        Box::new(ForwardedResponse { status, reason: reason.into(), headers, length: None, source })
    }

    fn send_whole(&mut self, mut head: Box<ForwardedResponse>, body: &str, now: Instant) {
        head.length = Some(body.len() as u64);
        self.delivery.withhold_head(head, now);
        self.delivery.send(if self.request.method == "HEAD" { &[] } else { body.as_bytes() }, now);
    }
}
