//! A session as its sockets see it: in the clear or inside TLS, and with its panics contained.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::time::Instant;

use guard_engine::{Allowance, Command, Record, ServerEnd, Session};

use super::Shared;
use super::mail::Visit;
use super::outgoing::Outgoing;
use super::sockets::Client;
use super::tls::Tls;

/// It stands in for the methods that change a [`Session`].
pub(super) struct Transport {
    session: Session,
    tls: Option<Box<Tls>>,
    /// Nothing that the session has can be trusted any more, so both sides are reset.
    has_panicked: bool,
    /// The last connection to the server could not be opened.
    pub(super) was_unreachable: bool,
}

impl Transport {
    pub(super) fn new(shared: &Shared, client: &mut Client, waker: Waker, now: Instant) -> Self {
        let tls = shared.certificates.load().accept(client.server_port());
        if tls.is_some() {
            client.allow(Allowance::first(&shared.host.policy()).with_overhead());
        }
        let session = Session::new(shared.host.clone(), client.origin(), waker, now)
            .with_canceller(client.canceller());
        Self { session, tls, has_panicked: false, was_unreachable: false }
    }

    #[inline]
    pub(super) fn handle_client(&mut self, bytes: &[u8], now: Instant) {
        self.contain(|session, tls| match tls {
            Some(tls) => tls.handle_client(session, bytes, now),
            None => session.handle_client(bytes, now),
        });
    }

    #[inline]
    pub(super) fn handle_server(&mut self, bytes: &[u8], now: Instant) {
        self.contain(|session, tls| match tls {
            Some(tls) => tls.handle_server(session, bytes, now),
            None => session.handle_server(bytes, now),
        });
    }

    pub(super) fn handle_client_end(&mut self, now: Instant) {
        self.contain(|session, _| session.handle_client_end(now));
    }

    pub(super) fn handle_server_end(&mut self, end: ServerEnd, now: Instant) {
        self.was_unreachable = matches!(end, ServerEnd::Unreachable(_));
        self.contain(|session, tls| match tls {
            Some(tls) => tls.handle_server_end(session, end, now),
            None => session.handle_server_end(end, now),
        });
    }

    pub(super) fn handle_wake(&mut self, now: Instant) {
        self.contain(|session, _| session.handle_wake(now));
    }

    /// `is_sending` says whether the driver has a send under way on either socket.
    pub(super) fn visit(&mut self, visit: &Visit, client: &Client, is_sending: bool) {
        let is_buffered = is_sending || self.awaits_send();
        self.contain(|session, _| visit(session, Outgoing { is_buffered, client: &client.socket }));
    }

    #[inline]
    pub(super) fn poll_client(&mut self, buffer: &mut Vec<u8>, now: Instant) {
        let polled = self.contain(|session, tls| match tls {
            Some(tls) => tls.poll_client(session, buffer, now),
            None => session.poll_client(buffer, now),
        });
        if polled.is_none() {
            buffer.clear();
        }
    }

    #[inline]
    pub(super) fn poll_server(&mut self, buffer: &mut Vec<u8>) {
        let polled = self.contain(|session, tls| match tls {
            Some(tls) => tls.poll_server(session, buffer),
            None => session.poll_server(buffer),
        });
        if polled.is_none() {
            buffer.clear();
        }
    }

    #[inline]
    pub(super) fn poll_command(&mut self) -> Option<Command> {
        let polled = self.contain(|session, tls| match tls {
            Some(tls) => tls.poll_command(session),
            None => session.poll_command(),
        });
        polled.unwrap_or(Some(Command::ResetClient))
    }

    #[inline]
    pub(super) fn poll_record(&mut self) -> Option<Record> {
        self.session.poll_record()
    }

    #[inline]
    pub(super) fn has_panicked(&self) -> bool {
        self.has_panicked
    }

    #[inline]
    pub(super) fn awaits_send(&self) -> bool {
        self.session.awaits_send() || self.tls.as_ref().is_some_and(|tls| tls.awaits_send())
    }

    /// Whether the commands that have just run have left something to send.
    #[inline]
    pub(super) fn has_alert(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_alert())
    }

    /// Returns `None` at a panic, and ever after.
    #[inline]
    fn contain<T>(&mut self, work: impl FnOnce(&mut Session, Option<&mut Tls>) -> T) -> Option<T> {
        if self.has_panicked {
            return None;
        }
        let work = AssertUnwindSafe(|| work(&mut self.session, self.tls.as_deref_mut()));
        match catch_unwind(work) {
            Ok(value) => Some(value),
            Err(_) => {
                self.has_panicked = true;
                None
            }
        }
    }
}

impl Deref for Transport {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}
