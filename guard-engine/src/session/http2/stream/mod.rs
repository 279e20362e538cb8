//! One stream of the client, and the stream to the server that serves it.

mod clocks;
mod downstream;
mod upstream;

use std::ops::{AddAssign, SubAssign};
use std::task::{self, Waker};
use std::time::Instant;

use h2::Reason;

use self::clocks::{Clocks, Overdue};
use self::downstream::Downstream;
use self::upstream::Upstream;
use super::client::Request;
use super::flow::Sent;
use super::grpc::{self, Method};
use super::guard::{self, Guard, GuardStatus};
use super::messages::{self, Head, Outgoing, Outputs, Part};
use super::monitor::Monitor;
use super::pipe::Pipe;
use super::server::{Server, Unprocessed};
use crate::error::{ClientFault, Interrupt, ServerFault};
use crate::exchange::{Context, Exchange, ServerEnd};
use crate::prefetch::Prefetch;
use crate::session::HIGH_WATER;
use crate::session::outbox::Outbox;

pub(super) struct Stream {
    waker: Waker,
    guard: Box<dyn Guard>,
    /// It is present if the stream has begun in monitor mode.
    monitor: Option<Box<Monitor>>,
    outputs: Outputs,
    client: Downstream,
    server: Upstream,
    clocks: Clocks,
    /// The stream is to be reset on both sides, and this is what the client is told.
    reset: Option<Reason>,
    /// A small head can unpack to a large one, of which the guard keeps parts.
    head_size: usize,
    grpc_path: Option<Box<str>>,
    pub(super) usage: Usage,
}

/// The two connections that a stream belongs to.
pub(super) struct Peers<'a> {
    pub(super) client: &'a mut Pipe,
    pub(super) server: &'a mut Server,
    pub(super) outbox: &'a mut Outbox,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// It goes on, and needs a wake by then.
    Waits(Option<Instant>),
    Ended,
    /// The client has reset it.
    WasReset,
}

/// A stream's share of the memory budget, and of the kernel's ceilings.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) memory: usize,
    pub(super) request_room: u128,
    pub(super) reply_room: u128,
}

impl Stream {
    pub(super) fn open(context: &Context, request: Request, waker: Waker, now: Instant) -> Self {
        let (request, responder) = request;
        let (head, body) = request.into_parts();
        let mut context = context.clone();
        context.is_dry_run = context.policy.monitors();
        // The server's connection carries other streams too.
        context.canceller = None;
        let server = Upstream::new(&head, context.host.remote_server.as_deref());
        let mut outputs = Outputs::default();
        if context.is_dry_run {
            outputs.request.head = Some(Head { headers: head.headers.clone(), ..Head::default() });
        }
        let monitor = context.is_dry_run.then(Box::default);
        let is_call = grpc::is_call(&head);
        let guard = guard::open(context, &head, is_call, now);
        let may_continue = monitor.is_some() || !guard.status().has_ended;
        Self {
            waker,
            client: Downstream::new(&head, body, responder, may_continue),
            guard,
            monitor,
            outputs,
            server,
            clocks: Clocks::default(),
            reset: None,
            grpc_path: is_call.then(|| head.uri.path().into()),
            head_size: messages::size_of_headers(&head.headers),
            usage: Usage::default(),
        }
    }

    /// Reads both sides, and sends what the guard then gives.
    #[inline]
    pub(super) fn step(&mut self, context: &Context, mut peers: Peers<'_>, now: Instant) -> Step {
        let waker = self.waker.clone();
        let task = &mut task::Context::from_waker(&waker);
        if self.client.is_reset(task) || self.read_request(context, task, now).is_err() {
            self.abandon(peers.outbox, now);
            return Step::WasReset;
        }
        self.read_reply(peers.server, task, now);
        self.write(now);
        if let Err(Unprocessed) = self.server.send(&mut self.outputs.request, &mut peers, task) {
            self.fail_unprocessed(now);
        }
        if let Some(reason) = self.reset {
            self.client.reset(reason);
            self.abandon(peers.outbox, now);
            return Step::Ended;
        }
        let waiting = self.outputs.reply.body.len();
        let sent = self.client.send(&mut self.outputs.reply, &mut peers, task);
        if self.outputs.reply.body.len() < waiting {
            self.clocks.note_progress();
        }
        peers.outbox.records.extend(self.outputs.records.drain(..));
        let status = self.guard.status();
        if sent == Sent::All && status.has_ended {
            return Step::Ended;
        }
        self.account(&status);
        let is_server_paused = self.control_flow(&status);
        let is_guarded = self.monitor.is_none();
        let due = self.clocks.run(
            clocks::Waits {
                for_request: is_guarded && status.awaits_client && !status.pauses_client,
                for_reply: is_guarded && status.awaits_server && !is_server_paused,
                for_window: sent == Sent::Blocked,
            },
            &context.policy,
            now,
        );
        Step::Waits(status.deadline.into_iter().chain(due).min())
    }

    /// Keeps the deadlines. The server's clock stands still while its whole connection is paused.
    pub(super) fn wake(&mut self, is_server_paused: bool, now: Instant) {
        if is_server_paused {
            self.clocks.hear_server();
        }
        match self.clocks.overdue(now) {
            Some(Overdue::Request) => self.guard.stop(ClientFault::Stalled.into(), now),
            Some(Overdue::Reply(limit)) => {
                self.guard.stop(Interrupt::from(ServerFault::Silent(limit)).into(), now)
            }
            Some(Overdue::Window) => self.reset = Some(Reason::CANCEL),
            None => {}
        }
        self.guard.operate(&mut |exchange| exchange.handle_wake(now));
        self.waker.wake_by_ref();
    }

    /// Ends its exchanges as if the client had left, and drops the request at the server.
    pub(super) fn abandon(&mut self, outbox: &mut Outbox, now: Instant) {
        self.server.cancel();
        self.guard.abandon(&mut self.outputs, now);
        outbox.records.extend(self.outputs.records.drain(..));
    }

    /// Frees its memory. Monitor mode gives up only its watch.
    pub(super) fn shed(&mut self, now: Instant) {
        self.guard.stop(ClientFault::OutOfMemory.into(), now);
        if self.monitor.is_none() && self.outputs.reply.body.len() > HIGH_WATER / 4 {
            self.reset = Some(Reason::ENHANCE_YOUR_CALM);
        }
        self.waker.wake_by_ref();
    }

    pub(super) fn exchanges(&self) -> Vec<&Exchange> {
        self.guard.exchanges()
    }

    pub(super) fn operate(&mut self, action: &mut dyn FnMut(&mut Exchange)) {
        if self.monitor.is_none() {
            self.guard.operate(action);
            self.waker.wake_by_ref();
        }
    }

    pub(super) fn reset_if_monitored(&mut self, id: &str) {
        if self.monitor.is_some() && self.exchanges().iter().any(|exchange| exchange.id() == id) {
            self.reset = Some(Reason::CANCEL);
            self.waker.wake_by_ref();
        }
    }

    #[inline]
    fn read_request(
        &mut self,
        context: &Context,
        task: &mut task::Context<'_>,
        now: Instant,
    ) -> Result<(), h2::Error> {
        while let Some(part) = self.client.body.next(task).transpose()? {
            self.clocks.hear_client();
            // A reload may have taken a method off the list while its call is open.
            if let (Some(path), Part::Body(_)) = (&self.grpc_path, &part)
                && let Method::Refused(fault) = Method::of(path, &context.policy)
            {
                self.guard.stop(fault.into(), now);
            }
            self.guard.handle_request(&part, now);
            if self.monitor.is_none() {
                continue;
            }
            // Such a stream carries one request after another, and enforcement must reach them.
            if self.grpc_path.is_some()
                && !context.policy.monitors()
                && matches!(part, Part::Body(_))
            {
                self.reset = Some(Reason::CANCEL);
            } else {
                self.outputs.request.pass(&part);
            }
        }
        Ok(())
    }

    #[inline]
    fn read_reply(&mut self, server: &Server, task: &mut task::Context<'_>, now: Instant) {
        while let Some(next) = self.server.next(server, task) {
            self.clocks.hear_server();
            match (next, &mut self.monitor) {
                (Err(Unprocessed), _) => self.fail_unprocessed(now),
                (Ok(part), Some(monitor)) => {
                    self.outputs.reply.pass(&part);
                    monitor.read_reply(part);
                }
                (Ok(Part::Head(head)), None) if messages::is_too_large(&head.headers) => {
                    self.guard.stop(Interrupt::from(ServerFault::HeadTooLarge).into(), now);
                }
                (Ok(part), None) => self.guard.handle_reply(part, now),
            }
        }
    }

    #[inline]
    fn write(&mut self, now: Instant) {
        match &mut self.monitor {
            Some(monitor) => monitor.advance(&mut *self.guard, &mut self.outputs, now),
            None => self.guard.write(&mut self.outputs, now),
        }
    }

    /// The client is told what the server would have told it, so that it tries again.
    #[cold]
    fn fail_unprocessed(&mut self, now: Instant) {
        self.guard.handle_reply(Part::Failed(ServerEnd::Closed), now);
        self.reset = Some(Reason::REFUSED_STREAM);
    }

    /// Lets each side go on unless enough of its bytes wait. Returns whether the server is paused.
    #[inline]
    fn control_flow(&mut self, status: &GuardStatus) -> bool {
        let is_guarded = self.monitor.is_none();
        let is_full = |message: &Outgoing| message.body.len() >= HIGH_WATER;
        if !(is_full(&self.outputs.request) || (is_guarded && status.pauses_client)) {
            self.client.body.widen_window();
        }
        let is_paused = is_full(&self.outputs.reply) || (is_guarded && status.pauses_server);
        if !is_paused {
            self.server.body.widen_window();
        }
        is_paused
    }

    #[inline]
    fn account(&mut self, status: &GuardStatus) {
        let Outputs { request, reply, .. } = &self.outputs;
        let watched = self.monitor.as_ref().map_or(0, |monitor| monitor.memory);
        let (request_room, reply_room) =
            if self.monitor.is_some() { (u64::MAX, u64::MAX) } else { status.room };
        self.usage = Usage {
            memory: self.head_size
                + request.body.len()
                + reply.body.len()
                + status.memory
                + watched,
            request_room: request_room.into(),
            reply_room: u128::from(reply_room) + reply.body.len() as u128,
        };
    }
}

impl Prefetch for Stream {
    #[inline]
    fn prefetch(&self) {
        self.waker.prefetch();
        self.guard.prefetch();
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.memory += other.memory;
        self.request_room += other.request_room;
        self.reply_room += other.reply_room;
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Self) {
        self.memory -= other.memory;
        self.request_room -= other.request_room;
        self.reply_room -= other.reply_room;
    }
}
