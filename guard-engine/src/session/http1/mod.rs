//! The HTTP/1 framing of one exchange.
//!
//! Each message is read by its framing and written anew, so that the guard and its peers cannot
//! disagree on where one ends.

mod read;
mod write;

use std::time::Instant;

pub(super) use self::read::read_head;
use super::HIGH_WATER;
use super::outbox::Outbox;
use super::websocket::WebSocket;
use crate::error::ClientFault;
use crate::exchange::{Context, Exchange, ServerEnd};
use crate::prefetch::Prefetch;
use crate::request::Carrier;
use crate::wire::body::{BodyLength, BodyReader};
use crate::wire::http::HeadBuffer;

/// An exchange, and how far its request and its reply have been read and written.
pub(super) struct Transaction {
    pub(super) exchange: Exchange,
    request: Reading,
    response: Reading,
    /// What the request's head has said.
    traits: RequestTraits,
    /// Whether the server's connection can carry another request.
    server_is_reusable: bool,
    has_server_spoken: bool,
    /// How the bodies are framed for the server and for the client, once their heads have left.
    request_framing: Option<BodyLength>,
    response_framing: Option<BodyLength>,
    /// The client's connection ends after this reply.
    closes: bool,
    /// What the connection has yet to be told.
    next: Option<Next>,
    websocket: Option<Box<WebSocket>>,
}

/// How far one message has been read.
enum Reading {
    Head(HeadBuffer),
    Body(BodyReader),
    Done,
    /// Its end cannot be found, so neither can the next message.
    Lost,
}

#[derive(Clone, Copy, Default)]
struct RequestTraits {
    is_http_10: bool,
    is_head: bool,
    has_host: bool,
    keeps_alive: bool,
    expects_continue: bool,
    wants_websocket: bool,
    declared: Option<BodyLength>,
}

/// What has happened that concerns the whole connection.
#[derive(Clone, Copy)]
pub(super) enum Next {
    /// The server has just been sent the request.
    Forwarded,
    /// What follows from the client is WebSocket frames.
    Upgraded,
    KeepAlive,
    Close,
    Reset,
}

impl Transaction {
    /// Answers a request whose head cannot be read.
    pub(super) fn refused(context: &Context, fault: ClientFault, now: Instant) -> Box<Self> {
        Self::new(
            Exchange::refused(context.clone(), None, Carrier::Http, fault, now),
            Reading::Lost,
            RequestTraits::default(),
        )
    }

    pub(super) fn wake(&mut self, outbox: &mut Outbox, now: Instant) {
        self.exchange.handle_wake(now);
        if let Some(websocket) = &mut self.websocket {
            websocket.read_client(&[], &mut self.exchange, outbox, now);
        }
    }

    /// `was_reused` says that the server's connection has carried an earlier request.
    pub(super) fn server_ended(&mut self, end: ServerEnd, was_reused: bool, now: Instant) {
        self.server_is_reusable = false;
        if !self.exchange.awaits_server() {
            return;
        }
        match &self.response {
            // The server's keep-alive ran out as the request left. Clients retry when they see
            // that happen, so they are shown the same.
            _ if was_reused && !self.has_server_spoken => {
                self.exchange.fail_silently(now);
                self.next = Some(Next::Close);
            }
            Reading::Body(reader) if reader.ends_at_close() && end == ServerEnd::Closed => {
                self.response = Reading::Done;
                self.exchange.end_response(false, now);
            }
            _ => self.exchange.handle_server_end(end, now),
        }
    }

    /// Whether the client's next bytes are its own, and not those of a later request.
    pub(super) fn takes_client_bytes(&self) -> bool {
        matches!(self.request, Reading::Body(_)) || self.is_websocket()
    }

    pub(super) fn reads_client(&self, outbox: &Outbox) -> bool {
        if self.is_websocket() {
            let backlog = outbox.to_server.len().max(outbox.to_client.len() / 2);
            return backlog < HIGH_WATER && !self.exchange.is_screening();
        }
        !self.takes_client_bytes() || outbox.to_server.len() < HIGH_WATER
    }

    pub(super) fn expects_continue(&self) -> bool {
        self.traits.expects_continue && !self.exchange.has_ended()
    }

    /// Whether the guard waits for more of a body that it must have whole.
    pub(super) fn awaits_body(&self) -> bool {
        matches!(self.request, Reading::Body(_)) && !self.exchange.limits().is_upload
    }

    /// Whether the server has all of the request, and owes more of its reply.
    pub(super) fn awaits_reply(&self) -> bool {
        self.is_request_read() && !self.is_websocket() && self.exchange.awaits_server()
    }

    pub(super) fn is_request_read(&self) -> bool {
        matches!(self.request, Reading::Done)
    }

    pub(super) fn is_response_read(&self) -> bool {
        matches!(self.response, Reading::Done) && !self.is_websocket()
    }

    /// Whether the messages after its own cannot be found.
    pub(super) fn is_lost(&self) -> bool {
        matches!(self.request, Reading::Lost) || matches!(self.response, Reading::Lost)
    }

    #[inline]
    pub(super) fn is_websocket(&self) -> bool {
        self.websocket.is_some()
    }

    /// The bytes of WebSocket messages that are not whole yet.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.websocket.as_ref().map_or(0, |websocket| websocket.unfinished())
    }

    fn new(exchange: Exchange, request: Reading, traits: RequestTraits) -> Box<Self> {
        Box::new(Self {
            exchange,
            request,
            response: Reading::Head(HeadBuffer::default()),
            traits,
            server_is_reusable: false,
            has_server_spoken: false,
            request_framing: None,
            response_framing: None,
            closes: !traits.keeps_alive,
            next: None,
            websocket: None,
        })
    }
}

impl Prefetch for Transaction {
    #[inline]
    fn prefetch(&self) {
        self.exchange.prefetch();
    }
}
