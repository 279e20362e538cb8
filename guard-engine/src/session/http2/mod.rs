//! The HTTP/2 front: each stream of the client becomes one stream to the server, with a
//! [`Guard`](guard::Guard) between them.
//!
//! The `h2` crate does the framing on both sides, over buffers in memory. It is written for an
//! async runtime, and [`wakers`] stands in for one.

mod client;
mod flow;
mod grpc;
mod guard;
mod messages;
mod monitor;
mod pipe;
mod plain;
mod server;
mod stream;
mod wakers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::time::Instant;

use slab::Slab;

use self::client::{Client, ClientEvent};
use self::server::Server;
use self::stream::{Peers, Step, Stream, Usage};
use self::wakers::{Task, Woken};
use super::driver::SLACK;
use super::outbox::Outbox;
use crate::error::ClientFault;
use crate::exchange::{Context, Exchange, Output, ServerEnd};
use crate::memory::MemoryReservation;
use crate::policy::Policy;
use crate::prefetch::{self, Prefetch};
use crate::request::Carrier;

pub(super) struct Http2 {
    client: Client,
    server: Server,
    streams: Slab<Stream>,
    woken: Woken,
    /// This is the sum over all streams.
    usage: Usage,
    /// No stream has a deadline before this.
    earliest: Option<Instant>,
    /// The connection is closed then, if it still has no stream.
    idle_due: Instant,
}

/// How the connection ends.
#[derive(Clone, Copy)]
pub(super) enum Next {
    Close,
    /// The server does not speak HTTP/2, and nothing has been sent to the client.
    NotOffered,
}

/// Whether a head that goes on with `input` is HTTP/2's preface. No HTTP/1 method is `PRI`.
#[inline]
pub(super) fn is_preface(head: &[u8], input: &[u8]) -> bool {
    head.len() < 4 && head.iter().chain(input).take(4).eq(b"PRI ")
}

impl Http2 {
    /// The server is asked first, so that the client is offered no more than the server offers.
    pub(super) fn new(context: &Context, outbox: &mut Outbox, now: Instant) -> Box<Self> {
        let woken = Woken::default();
        let mut server = Server::new(woken.waker(Task::Server), &context.policy);
        outbox.reset_server();
        server.connect(outbox);
        Box::new(Self {
            client: Client::new(woken.waker(Task::Client), &context.policy, now),
            server,
            streams: Slab::new(),
            woken,
            usage: Usage::default(),
            earliest: None,
            idle_due: now + context.policy.timeouts.client_idle,
        })
    }

    #[inline]
    pub(super) fn read_client(&mut self, bytes: &[u8]) {
        self.client.pipe.receive(bytes);
    }

    #[inline]
    pub(super) fn read_server(&mut self, bytes: &[u8]) {
        self.server.pipe.receive(bytes);
    }

    pub(super) fn server_ended(&mut self, end: ServerEnd) {
        self.server.disconnect(end);
    }

    /// Which stream a worker, a check or a timer has something for is not known, so all are asked.
    pub(super) fn wake(&mut self, outbox: &Outbox, now: Instant) {
        self.earliest = None;
        let is_server_paused = outbox.to_client.len() >= super::HIGH_WATER;
        for (_, stream) in &mut self.streams {
            stream.wake(is_server_paused, now);
        }
    }

    /// Does all that has become possible since the last call.
    pub(super) fn run(
        &mut self,
        context: &Context,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Next> {
        let is_draining = context.host.is_draining.load(Ordering::Relaxed);
        if is_draining {
            self.client.go_away();
        }
        if self.streams.is_empty() && self.idle_due <= now {
            return self.close(None, context, outbox, now);
        }
        while let Some(task) = self.woken.next() {
            let next = match task {
                Task::Client => self.serve_client(context, outbox, now),
                Task::Server => self.serve_server(outbox),
                Task::Stream(key) => self.serve_stream(key, context, outbox, now),
            };
            if next.is_some() {
                return next;
            }
        }
        let has_waited = self.client.fails_at_goaway && self.streams.is_empty();
        if has_waited && (is_draining || self.server.is_leaving()) {
            return self.close(None, context, outbox, now);
        }
        None
    }

    /// Ends every exchange as if its client had left.
    pub(super) fn abandon_streams(&mut self, outbox: &mut Outbox, now: Instant) {
        for mut stream in self.streams.drain() {
            stream.abandon(outbox, now);
        }
        self.usage = Usage::default();
    }

    /// The budget is used up, so the stream that holds the most ends. Ordinary streams go on.
    pub(super) fn shed(&mut self, now: Instant) {
        let largest = self.streams.iter_mut().max_by_key(|(_, stream)| stream.usage.memory);
        if let Some((_, stream)) = largest.filter(|it| it.1.usage.memory >= MemoryReservation::STEP)
        {
            stream.shed(now);
        }
    }

    pub(super) fn exchanges(&self) -> Vec<&Exchange> {
        self.streams.iter().flat_map(|(_, stream)| stream.exchanges()).collect()
    }

    pub(super) fn operate(&mut self, action: &mut dyn FnMut(&mut Exchange)) {
        for (_, stream) in &mut self.streams {
            stream.operate(action);
        }
    }

    pub(super) fn reset_if_monitored(&mut self, id: &str) {
        for (_, stream) in &mut self.streams {
            stream.reset_if_monitored(id);
        }
    }

    /// Whether a stream has waited for room in a socket's buffer that there now is. Says so once.
    #[inline]
    pub(super) fn has_found_room(&mut self, outbox: &Outbox) -> bool {
        self.client.pipe.has_found_room(&outbox.to_client)
            | self.server.pipe.has_found_room(&outbox.to_server)
    }

    /// Each stream has its own window, so a socket is paused only against a flood of other frames.
    pub(super) fn reads_client(&self, outbox: &Outbox) -> bool {
        outbox.to_client.len().max(outbox.to_server.len()).max(self.client.unread()) < FLOOD
    }

    #[inline]
    pub(super) fn reads_server(outbox: &Outbox) -> bool {
        outbox.to_server.len() < FLOOD
    }

    pub(super) fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        if self.streams.is_empty() { Some(self.idle_due) } else { self.earliest }
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.usage.memory + self.client.unread()
    }

    /// How many more bytes its streams allow from the client and to it, for the kernel's ceilings.
    #[inline]
    pub(super) fn room(&self, policy: &Policy) -> (u64, u64) {
        // A client may begin all of its streams before the guard has heard of one.
        let opening = SLACK + policy.limits.request.min(flow::STREAM_WINDOW.into());
        let unopened = u128::from(opening) * self.client.max_streams as u128;
        let bytes = |room: u128| room.try_into().unwrap_or(u64::MAX);
        (bytes(self.usage.request_room + unopened), bytes(self.usage.reply_room))
    }

    fn serve_client(
        &mut self,
        context: &Context,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Next> {
        while let Some(event) = self.client.poll(&self.server, outbox) {
            match event {
                ClientEvent::Request(request) => {
                    let entry = self.streams.vacant_entry();
                    let waker = self.woken.waker(Task::Stream(entry.key()));
                    entry.insert(Stream::open(context, *request, waker, now));
                }
                ClientEvent::Closed(fault) => return self.close(fault, context, outbox, now),
            }
        }
        None
    }

    fn serve_server(&mut self, outbox: &mut Outbox) -> Option<Next> {
        self.server.poll(outbox);
        if self.client.is_unanswered() {
            self.client.pipe.waker.wake_by_ref();
            return self.server.lacks_http2().then_some(Next::NotOffered);
        }
        // The client is to open a new connection, as it would if it had heard the server itself.
        if self.server.is_leaving() {
            self.client.go_away();
        }
        None
    }

    fn serve_stream(
        &mut self,
        key: usize,
        context: &Context,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Next> {
        let stream = self.streams.get_mut(key)?;
        prefetch::whole(stream);
        stream.prefetch();
        self.usage -= stream.usage;
        let peers = Peers { client: &mut self.client.pipe, server: &mut self.server, outbox };
        let step = stream.step(context, peers, now);
        if let Step::Waits(deadline) = step {
            self.usage += stream.usage;
            self.earliest = self.earliest.into_iter().chain(deadline).min();
            return None;
        }
        self.streams.remove(key);
        self.idle_due = now + context.policy.timeouts.client_idle;
        match (step, &mut self.client) {
            (Step::WasReset, client) => {
                let fault = client.count_reset(now).err()?;
                self.close(Some(fault), context, outbox, now)
            }
            _ => None,
        }
    }

    #[cold]
    fn close(
        &mut self,
        fault: Option<ClientFault>,
        context: &Context,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Next> {
        self.client.close(fault.as_ref(), outbox);
        self.abandon_streams(outbox, now);
        if let Some(fault) = fault {
            let mut context = context.clone();
            context.is_dry_run = false;
            let mut exchange = Exchange::refused(context, None, Carrier::Http, fault, now);
            while let Some(output) = exchange.poll() {
                if let Output::Record(record) = output {
                    outbox.records.push_back(record);
                }
            }
        }
        Some(Next::Close)
    }
}

impl Prefetch for Http2 {
    #[inline]
    fn prefetch(&self) {
        self.woken.prefetch();
        self.client.pipe.prefetch();
        self.server.pipe.prefetch();
    }
}

impl Drop for Http2 {
    /// After a panic inside `h2`, dropping a stream panics again. That must not end the thread.
    fn drop(&mut self) {
        let streams = std::mem::take(&mut self.streams);
        let _has_panicked_before = catch_unwind(AssertUnwindSafe(|| drop(streams)));
    }
}

const FLOOD: usize = 1 << 20;
