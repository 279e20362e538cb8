//! The client's connection, on which the guard is an HTTP/2 server.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use http::header::{HeaderMap, USER_AGENT};

use super::flow::{CONNECTION_WINDOW, MAX_HEADER_LIST, STREAM_WINDOW};
use super::pipe::{Pipe, Socket};
use super::server::Server;
use crate::error::ClientFault;
use crate::policy::Policy;
use crate::session::outbox::Outbox;

pub(super) struct Client {
    /// It is absent until the server has shown what it offers.
    connection: Option<Connection<Socket, Bytes>>,
    pub(super) pipe: Pipe,
    pub(super) max_streams: usize,
    /// Python's `h2`, on which httpx is built, fails every open stream at a GOAWAY.
    pub(super) fails_at_goaway: bool,
    resets_per_second: u64,
    /// Each reset moves this on by its share of a second.
    resets_paid_at: Instant,
}

pub(super) type Request = (http::Request<RecvStream>, SendResponse<Bytes>);

pub(super) enum ClientEvent {
    Request(Box<Request>),
    Closed(Option<ClientFault>),
}

impl Client {
    pub(super) fn new(waker: Waker, policy: &Policy, now: Instant) -> Self {
        Self {
            connection: None,
            pipe: Pipe::new(waker),
            max_streams: policy.http2.streams,
            fails_at_goaway: false,
            resets_per_second: policy.http2.resets_per_second,
            resets_paid_at: now,
        }
    }

    /// Reads what has come and writes what is ready. Call it until it gives `None`.
    pub(super) fn poll(&mut self, server: &Server, outbox: &mut Outbox) -> Option<ClientEvent> {
        if self.connection.is_none() {
            let offered = server.max_streams().filter(|_| self.unread() >= PREFACE_LENGTH)?;
            self.max_streams = self.max_streams.min(offered);
            match self.handshake() {
                Ok(connection) => self.connection = Some(connection),
                Err(fault) => return Some(ClientEvent::Closed(Some(fault))),
            }
        }
        let polled =
            self.connection.as_mut()?.poll_accept(&mut Context::from_waker(&self.pipe.waker));
        self.pipe.flush(&mut outbox.to_client);
        match polled {
            Poll::Pending => None,
            Poll::Ready(Some(Ok(request))) => {
                self.fails_at_goaway |= is_python(request.0.headers());
                Some(ClientEvent::Request(Box::new(request)))
            }
            Poll::Ready(Some(Err(error))) => Some(ClientEvent::Closed(self.fault_of(&error))),
            Poll::Ready(None) => Some(ClientEvent::Closed(None)),
        }
    }

    pub(super) fn is_unanswered(&self) -> bool {
        self.connection.is_none()
    }

    /// The bytes that wait for the handshake.
    #[inline]
    pub(super) fn unread(&self) -> usize {
        if self.connection.is_none() { self.pipe.unread() } else { 0 }
    }

    /// Tells the client to use a new connection. Its open streams go on. Once is enough.
    pub(super) fn go_away(&mut self) {
        if let Some(connection) = self.connection.as_mut().filter(|_| !self.fails_at_goaway) {
            connection.graceful_shutdown();
            self.pipe.waker.wake_by_ref();
        }
    }

    /// Ends the connection, with its cause.
    pub(super) fn close(&mut self, fault: Option<&ClientFault>, outbox: &mut Outbox) {
        let Some(mut connection) = self.connection.take() else { return };
        // `h2` has answered any other fault itself.
        match fault {
            None => connection.abrupt_shutdown(Reason::NO_ERROR),
            Some(ClientFault::TooManyResets(_)) => {
                connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM)
            }
            Some(_) => return,
        }
        let _ends_anyway = connection.poll_closed(&mut Context::from_waker(Waker::noop()));
        self.pipe.flush(&mut outbox.to_client);
    }

    /// A reset costs its client nothing, and frees its place for another request. So a client may
    /// reset all of its streams at once, but after that only so many a second.
    pub(super) fn count_reset(&mut self, now: Instant) -> Result<(), ClientFault> {
        let share = Duration::from_secs(1) / self.resets_per_second as u32;
        self.resets_paid_at = self.resets_paid_at.max(now) + share;
        if self.resets_paid_at > now + Duration::from_secs(1) + share * self.max_streams as u32 {
            return Err(ClientFault::TooManyResets(self.resets_per_second));
        }
        Ok(())
    }

    fn handshake(&self) -> Result<Connection<Socket, Bytes>, ClientFault> {
        let handshake = Builder::new()
            .max_concurrent_streams(self.max_streams as u32)
            .max_pending_accept_reset_streams(self.max_streams + self.resets_per_second as usize)
            .max_header_list_size(MAX_HEADER_LIST)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // Only their number limits the resets that are remembered, and so no clock matters.
            .reset_stream_duration(Duration::MAX)
            .handshake(self.pipe.socket.clone());
        match pin!(handshake).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(connection)) => Ok(connection),
            _ => Err(ClientFault::Http2Protocol("its preface is wrong")),
        }
    }

    /// Gives `None` if the client has ended the connection itself.
    fn fault_of(&self, error: &h2::Error) -> Option<ClientFault> {
        Some(ClientFault::Http2Protocol(match error.reason().filter(|_| !error.is_remote())? {
            Reason::ENHANCE_YOUR_CALM if error.to_string().contains("too_many_resets") => {
                return Some(ClientFault::TooManyResets(self.resets_per_second));
            }
            Reason::ENHANCE_YOUR_CALM => {
                "it floods the guard with headers, streams or empty frames"
            }
            Reason::FLOW_CONTROL_ERROR => "it has overrun a window",
            Reason::FRAME_SIZE_ERROR => "a frame has a wrong size",
            Reason::COMPRESSION_ERROR => "its headers cannot be decompressed",
            _ => "a frame is malformed, or out of place",
        }))
    }
}

/// The SDKs of OpenAI and Anthropic name Python too. So does grpcio, which is built on another library.
fn is_python(headers: &HeaderMap) -> bool {
    let agent = headers.get(USER_AGENT).and_then(|agent| agent.to_str().ok()).unwrap_or_default();
    let agent = agent.to_ascii_lowercase();
    agent.contains("python") && !agent.contains("grpc")
}

const PREFACE_LENGTH: usize = 24;
