//! One request and its reply, free of any transport.
//!
//! An [`Exchange`] makes every decision about what reaches the server and the client. A *front*
//! only takes the framing off and puts it on again: `Session` does that for HTTP/1,
//! WebSockets, HTTP/2 and gRPC, and a Rust program with an HTTP stack of its own can be a front too.
//!
//! ```
//! use std::sync::Arc;
//! use std::task::Waker;
//! use std::time::Instant;
//!
//! use guard_engine::exchange::{Ending, Exchange, Header, Output, RequestHead, ResponseHead};
//! use guard_engine::{Host, Origin, Policy};
//!
//! // The empty policy masks credentials, cards and the like.
//! let policy = Policy::parse("", |path| std::fs::read(path))?;
//! let host = Arc::new(Host::new(Arc::new(policy)));
//! let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
//! let now = Instant::now();
//!
//! let head = RequestHead::new("POST", "/v1/completions", &[]);
//! let mut exchange = Exchange::new(host, origin, head, Waker::noop().clone(), now);
//! exchange.handle_request_body(br#"{"prompt": "My card?", "stream": true}"#, now);
//! exchange.handle_request_end(now);
//! assert!(matches!(exchange.poll(), Some(Output::RequestHead(_))));
//! assert!(matches!(exchange.poll(), Some(Output::RequestBody(_))));
//! assert!(matches!(exchange.poll(), Some(Output::RequestEnd)));
//!
//! // The server has been sent that request, and streams a card in three tokens.
//! let headers = [Header { name: "Content-Type", value: b"text/event-stream" }];
//! exchange.handle_response_head(ResponseHead::new(200, &headers), now);
//! for token in ["It is 4111 11", "11 1111", " 1111."] {
//!     let event = format!(r#"data: {{"choices":[{{"index":0,"text":"{token}"}}]}}"#);
//!     exchange.handle_response_body(format!("{event}\n\n").as_bytes(), now);
//! }
//! exchange.handle_response_body(b"data: [DONE]\n\n", now);
//! exchange.handle_response_end(now);
//!
//! let mut received = String::new();
//! while let Some(output) = exchange.poll() {
//!     match output {
//!         Output::ResponseHead(head) => assert_eq!(head.status, 200),
//!         Output::ResponseBody(bytes) => received += str::from_utf8(bytes)?,
//!         Output::Record(record) => assert!(record.rules().eq(["card"])),
//!         Output::End(ending) => assert_eq!(ending, Ending::Complete),
//!         _ => {}
//!     }
//! }
//! assert!(received.contains("It is [REDACTED]") && !received.contains("1111"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod context;
mod delivery;
mod ending;
mod intake;
mod media;
mod messages;
mod operator;
mod record;
mod refusal;
mod reply;
mod types;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

pub use httparse::Header;

pub(crate) use self::context::Context;
use self::delivery::Delivery;
use self::intake::Intake;
pub(crate) use self::messages::Message;
use self::messages::Messaging;
pub use self::record::Record;
use self::reply::Reply;
pub(crate) use self::types::Source;
pub use self::types::{
    Ending, ForwardedRequest, ForwardedResponse, HeaderList, Origin, Output, RequestHead,
    ResponseHead, ServerEnd,
};
use crate::error::{ClientFault, Interrupt, ServerFault, Stop};
use crate::gate::{Gate, Watch};
use crate::host::Host;
use crate::memory::MemoryReservation;
use crate::policy::Profile;
use crate::prefetch::Prefetch;
use crate::request::{Carrier, RequestInfo};
use crate::task::Disposal;

/// One request and its reply.
///
/// After each `handle_*` call a front must act on every [`poll`](Self::poll), read from the server
/// only while [`reads_response`](Self::reads_response) says so, and call
/// [`handle_wake`](Self::handle_wake) at the [`deadline`](Self::deadline). Input that comes after
/// the end is ignored.
pub struct Exchange {
    context: Context,
    request: RequestInfo,
    phase: Phase,
    /// What is to be done before the client is given more.
    outputs: VecDeque<Output<'static>>,
    delivery: Delivery,
    /// The payload of a WebSocket's message that may go to the server.
    screened_message: Option<Vec<u8>>,
    /// Why a gRPC request has been stopped. Its front makes a status of that.
    stop: Option<Box<Stop>>,
    /// How many more bytes the request's body may have.
    request_room: u64,
    memory: MemoryReservation,
    /// It shares what a large request has left behind. As the last field, it is the last owner.
    remains: Option<Box<Disposal>>,
}

enum Phase {
    /// The request is being received or judged, and the server has not heard of it.
    Intake(Box<Intake>),
    Reply(Box<Reply>),
    /// The server has agreed to a WebSocket.
    Messaging(Box<Messaging>),
    Ended,
}

impl Exchange {
    /// Begins with a request's head. When `waker` is woken, the front must call
    /// [`handle_wake`](Self::handle_wake).
    pub fn new(
        host: Arc<Host>,
        origin: Origin,
        head: RequestHead<'_>,
        waker: Waker,
        now: Instant,
    ) -> Self {
        let mut context = Context::new(host, origin, waker);
        context.is_dry_run = context.policy.monitors();
        Self::open(context, head, Carrier::Http, now)
    }

    /// Call this at or after the [`deadline`](Self::deadline), and when the waker has been woken.
    /// A call too many does no harm.
    pub fn handle_wake(&mut self, now: Instant) {
        self.step(now, Self::advance);
    }

    /// The next thing to do.
    #[inline]
    pub fn poll(&mut self) -> Option<Output<'_>> {
        // A body that leaves is the front's to count.
        if self.delivery.memory() >= MemoryReservation::STEP {
            self.memory.resize(self.held() - self.delivery.memory());
        }
        self.outputs.pop_front().or_else(|| self.delivery.poll())
    }

    /// Whether the policy is in monitor mode. The front then passes all bytes on as they came, gives
    /// the exchange a copy, and keeps only its [`Output::Record`]. It gives it the reply only once
    /// it has seen [`Output::RequestHead`].
    pub fn is_dry_run(&self) -> bool {
        self.context.is_dry_run
    }

    /// Whether more of the reply is wanted now. It is not while checks or workers lag far behind.
    #[inline]
    pub fn reads_response(&self) -> bool {
        !self.gate().is_some_and(Gate::is_backed_up)
    }

    /// When to call [`handle_wake`](Self::handle_wake).
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Intake(intake) => intake.screening.deadline(),
            Phase::Reply(reply) => reply.deadline(&self.delivery),
            Phase::Messaging(messaging) => messaging.gate.deadline(),
            Phase::Ended => None,
        }
    }

    /// Whether nothing more will be decided. There may still be outputs to poll.
    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    /// Takes the bytes of the [`Output::ResponseBody`] that has just been polled.
    pub(crate) fn take_response_body(&mut self) -> Vec<u8> {
        self.delivery.take_lent_body()
    }

    /// The id of its record.
    pub(crate) fn id(&self) -> String {
        self.request.id()
    }

    pub(crate) fn is_grpc(&self) -> bool {
        self.request.is_grpc()
    }

    /// The path that it asks for, decoded.
    pub(crate) fn path(&self) -> &str {
        &self.request.path
    }

    /// The rules that apply to it.
    pub(crate) fn profile(&self) -> &Arc<Profile> {
        &self.request.inspected.profile
    }

    /// Whether the request or the reply is with a worker.
    pub(crate) fn awaits_worker(&self) -> bool {
        self.is_screening() || self.gate().is_some_and(Gate::awaits_worker)
    }

    /// How many more bytes the limits allow from the client and to it, for the kernel's ceilings.
    #[inline]
    pub(crate) fn room(&self) -> (u64, u64) {
        let limits = &self.request.limits;
        match &self.phase {
            Phase::Reply(reply) => (self.request_room, reply.room(limits.reply)),
            Phase::Messaging(messaging) => {
                (limits.request, limits.reply.saturating_add(messaging.gate.memory() as u64))
            }
            Phase::Intake(_) | Phase::Ended => (self.request_room, limits.reply),
        }
    }

    /// Every input goes through here. So nothing leaves under a policy or an authority that has
    /// been revoked, and all that is held counts against the budget.
    #[inline]
    fn step(
        &mut self,
        now: Instant,
        work: impl FnOnce(&mut Self, Instant) -> Result<(), Interrupt>,
    ) {
        let revised = if self.context.refresh() { self.revise(now) } else { Ok(()) };
        if let Err(interrupt) = revised.and_then(|()| work(self, now)) {
            self.interrupt(&interrupt, now);
        }
        if !self.memory.try_resize(self.held(), self.context.policy.limits.memory) {
            self.shed(now);
        }
    }

    /// Does what answers, workers and the clock have made possible.
    fn advance(&mut self, now: Instant) -> Result<(), Interrupt> {
        match self.phase {
            Phase::Intake(_) => self.advance_intake(now),
            Phase::Reply(_) => self.advance_reply(now)?,
            Phase::Messaging(_) => self.advance_messages(now)?,
            Phase::Ended => {}
        }
        Ok(())
    }

    /// Applies a reloaded policy to a reply that is under way.
    #[cold]
    fn revise(&mut self, now: Instant) -> Result<(), Interrupt> {
        let request = &mut self.request;
        let Some(gate) = self.phase.gate_mut() else { return Ok(()) };
        let policy = &self.context.policy;
        let profile =
            policy.profile(&request.caller, &request.path, request.inspected.model.as_deref());
        if policy.has_revoked(&request.caller) {
            return Err(Interrupt::Revoked);
        }
        // A reply finishes in the mode that it began in.
        if profile.is_monitored && self.context.watch.is_none() {
            return Ok(());
        }
        request.inspected.profile = profile;
        let needs_token = gate.relies_on_session() && request.inspected.profile.flows.is_some();
        if needs_token && request.verify_token(&self.context.host).is_none() {
            Watch::excuse(self.context.watch.as_deref(), Interrupt::Expired)?;
        }
        let has_new_prompt = gate.context().has_new_prompt;
        gate.revise(self.context.for_reply(request, has_new_prompt), now)?;
        self.advance(now)
    }

    /// The budget is used up, so an exchange that holds much ends. Ordinary streams go on.
    #[cold]
    fn shed(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Intake(_)) {
            self.refuse(ClientFault::OutOfMemory, now);
        } else if self
            .gate()
            .is_some_and(|gate| gate.memory() + gate.request_memory() >= ORDINARY_MEMORY)
        {
            self.interrupt(&ServerFault::OutOfMemory.into(), now);
        }
        self.memory.resize(self.held());
    }

    #[inline]
    fn held(&self) -> usize {
        let in_phase = match &self.phase {
            Phase::Intake(intake) => intake.screening.memory(),
            Phase::Reply(reply) => reply.gate.memory() + reply.gate.request_memory(),
            Phase::Messaging(messaging) => {
                messaging.gate.memory() + messaging.gate.request_memory()
            }
            Phase::Ended => 0,
        };
        in_phase + self.delivery.memory()
    }

    #[inline]
    fn gate(&self) -> Option<&Gate> {
        match &self.phase {
            Phase::Reply(reply) => Some(&reply.gate),
            Phase::Messaging(messaging) => Some(&messaging.gate),
            Phase::Intake(_) | Phase::Ended => None,
        }
    }
}

impl Prefetch for Exchange {
    #[inline]
    fn prefetch(&self) {
        if let Phase::Reply(reply) = &self.phase {
            self.delivery.prefetch();
            reply.prefetch();
        }
    }
}

impl Phase {
    fn gate_mut(&mut self) -> Option<&mut Gate> {
        match self {
            Self::Reply(reply) => Some(&mut reply.gate),
            Self::Messaging(messaging) => Some(&mut messaging.gate),
            Self::Intake(_) | Self::Ended => None,
        }
    }
}

/// Carries the id of an exchange's record.
const ID_HEADER: &str = "X-Streamguard-Id";
const ORDINARY_MEMORY: usize = 64 * 1024;
