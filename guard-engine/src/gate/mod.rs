//! Decides which bytes of a reply may leave. Nothing else writes reply content to a client.
//!
//! The [`Body`] reads each event once, finds what must be masked, and keeps the event as it came.
//! If a contract or a check applies, the [`Release`] stage gets a masked preview of its texts and
//! says when it may leave. Only then is it rendered, so a reload's rules still reach it.

mod body;
mod channels;
mod context;
mod cumulative;
mod document;
mod ending;
mod envelope;
mod exemptions;
mod findings;
mod inspector;
mod outlet;
mod part;
mod piece;
mod plain;
mod queue;
mod release;
mod report;
mod sent_prompt;
mod stream;
mod watch;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::body::Body;
pub(crate) use self::context::ReplyContext;
pub(crate) use self::findings::Finding;
pub(crate) use self::inspector::{may_be_json, scan_request};
use self::outlet::{Contexts, Outlet};
pub use self::release::Hold;
use self::release::Release;
pub(crate) use self::release::{CheckResult, FlowState};
pub(crate) use self::report::GateReport;
pub(crate) use self::sent_prompt::SentPrompt;
use self::stream::Stream;
pub(crate) use self::watch::Watch;
use crate::dialect::Progress;
use crate::entities::EntityLookup;
use crate::error::{Interrupt, ServerFault};
use crate::prefetch::Prefetch;
use crate::wire::frames::Framing;

pub(crate) struct Gate {
    contexts: Contexts,
    body: Body,
    /// Absent while no policy has more than masking.
    release: Option<Box<Release>>,
    /// Present if the rules that the reply began with seek entities.
    entities: Option<Arc<EntityLookup>>,
    /// What the client has been given.
    progress: Progress,
    /// Since when something has waited and nothing has left.
    stuck_since: Option<Instant>,
    /// The sum of those times that are over.
    held: Duration,
    /// In monitor mode, the reply has turned out to be one that cannot be read on.
    has_given_up: bool,
}

/// What a reply's head says of its body.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Media {
    /// It is not text, or not generated, and passes as it is.
    Opaque,
    Events(Framing),
    Other,
}

/// Takes what may leave: bytes of the body, or one message of a WebSocket. A large body is given
/// away, since even a copy of it would stall the thread.
pub(crate) type Out<'a> = &'a mut dyn FnMut(Cow<'_, [u8]>);

impl Gate {
    /// Starts the checks of the prompt. Fails if a required one cannot be had.
    pub(crate) fn new(mut context: ReplyContext, now: Instant) -> Result<Self, Interrupt> {
        if let Some(lookup) =
            context.entity_lookup().filter(|_| context.generates() && context.may_have_text)
            && let Err(interrupt) = lookup.reserve(&context.profile.replies)
        {
            Watch::excuse(context.watch.as_deref(), interrupt)?;
            context.entities = None;
        }
        let mut gate = Self {
            entities: context.entity_lookup().cloned(),
            has_given_up: false,
            contexts: Contexts::new(context),
            body: Body::default(),
            release: None,
            progress: Progress::default(),
            stuck_since: None,
            held: Duration::ZERO,
        };
        gate.add_release_stage(now)?;
        Ok(gate)
    }

    /// The reply's head has come.
    pub(crate) fn begin(&mut self, media: Media, is_error: bool) {
        self.contexts.first.is_error = is_error;
        self.body = Body::new(media, &self.contexts);
    }

    /// Takes the next bytes of the body, or one message of a WebSocket.
    #[inline]
    pub(crate) fn push(
        &mut self,
        bytes: &[u8],
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.step(now, out, |body, outlet| body.push(bytes, outlet))
    }

    /// The body has ended. Unless `is_framed`, that is known only from a closed connection.
    pub(crate) fn finish(
        &mut self,
        is_framed: bool,
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.step(now, out, |body, outlet| body.finish(is_framed, outlet))?;
        self.poll(now, out)
    }

    /// Takes the answers of checks and workers, and keeps the deadlines.
    pub(crate) fn poll(&mut self, now: Instant, out: Out<'_>) -> Result<(), Interrupt> {
        self.step(now, out, Body::poll)?;
        let limit = self.context().policy.timeouts.hold;
        match self.stuck_since {
            Some(since) if since + limit <= now => {
                self.give_up(ServerFault::HeldTooLong(limit).into())
            }
            _ => Ok(()),
        }
    }

    /// From now on `context` applies too, or alone if no reply is under way. Poll afterwards.
    pub(crate) fn revise(
        &mut self,
        mut context: ReplyContext,
        now: Instant,
    ) -> Result<(), Interrupt> {
        if self.has_given_up {
            return Ok(());
        }
        if self.is_idle() {
            return self.restart(context, self.progress.clone(), now);
        }
        // A reply keeps the flows that it began with.
        context.flow_state = None;
        context.defers_prompt = false;
        context.joins_late = self.progress.has_text();
        context.is_error = self.contexts.first.is_error;
        if let Err(fault) = self.contexts.revise(context) {
            return self.give_up(fault.into());
        }
        if let Some(release) = &mut self.release {
            release.note_reload();
        }
        self.add_release_stage(now)?;
        self.body.revise(&self.contexts).or_else(|interrupt| self.give_up(interrupt))
    }

    /// Makes ready for a WebSocket's next reply.
    pub(crate) fn renew(&mut self, context: ReplyContext, now: Instant) -> Result<(), Interrupt> {
        self.restart(context, Progress::default(), now)
    }

    /// Lets go of the conversation if no reply is under way, so that its owner can add to it
    /// without a copy. A revision must follow.
    pub(crate) fn forget_conversation(&mut self) {
        if self.is_idle() {
            let conversation = Arc::default();
            self.contexts = Contexts::new(ReplyContext { conversation, ..self.context().clone() });
            self.release = None;
            self.body = self.body.successor(&self.contexts);
        }
    }

    #[inline]
    pub(crate) fn holds_call(&self) -> bool {
        self.release.as_ref().is_some_and(|release| release.holds_call())
    }

    /// How much of a document that has left is binary tensors.
    pub(crate) fn binary_length(&self) -> usize {
        self.body.binary_length()
    }

    pub(crate) fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.release.iter().flat_map(|release| release.holds())
    }

    /// Returns whether it has that hold open. The decision takes effect at the next poll.
    pub(crate) fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        self.release.as_mut().is_some_and(|release| release.decide(hold, approves, now))
    }

    /// Whether flows have read the caller's token.
    pub(crate) fn relies_on_session(&self) -> bool {
        self.release.as_ref().is_some_and(|release| release.relies_on_session())
    }

    /// The context of the latest policy.
    #[inline]
    pub(crate) fn context(&self) -> &ReplyContext {
        self.contexts.latest()
    }

    /// How a client that reads the body as it comes will cut it.
    #[inline]
    pub(crate) fn framing(&self) -> Option<Framing> {
        self.body.framing()
    }

    /// Whether the status line may leave.
    pub(crate) fn may_begin(&self) -> bool {
        self.release.as_ref().is_none_or(|release| release.may_begin())
    }

    /// Whether the body has ended, and all of it has left.
    pub(crate) fn is_done(&self) -> bool {
        self.has_given_up || (self.body.has_ended() && self.is_drained())
    }

    /// Whether a stream's last event has come, and all of the stream has left.
    pub(crate) fn is_between_replies(&self) -> bool {
        self.body.stream().is_some_and(Stream::has_ended) && self.is_drained()
    }

    /// Whether the server runs so far ahead of checks or workers that it should be paused.
    #[inline]
    pub(crate) fn is_backed_up(&self) -> bool {
        let is_slow = |release: &Release| {
            release.is_judging() || (release.is_slow() && self.body.backlog() > MAX_BACKLOG)
        };
        // Nothing leaves while a window waits, so more windows would only put that off.
        let awaits_entities = self.entities.as_ref().is_some_and(|lookup| !lookup.is_settled());
        (self.body.awaits_worker() && !self.has_given_up)
            || awaits_entities
            || self.release.as_deref().is_some_and(is_slow)
    }

    pub(crate) fn awaits_worker(&self) -> bool {
        (self.body.awaits_worker() && !self.has_given_up)
            || self.release.as_ref().is_some_and(|release| release.awaits_worker())
    }

    #[inline]
    pub(crate) fn stuck_since(&self) -> Option<Instant> {
        self.stuck_since
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let hold = self.stuck_since.map(|since| since + self.context().policy.timeouts.hold);
        if self.release.is_none() && self.entities.is_none() {
            return hold;
        }
        let release = self.release.as_ref().and_then(|release| release.deadline());
        let entities = self.entities.as_ref().and_then(|lookup| lookup.deadline());
        [hold, release, entities].into_iter().flatten().min()
    }

    /// The memory that the reply takes while it waits.
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.body.memory() + self.release.as_ref().map_or(0, |release| release.memory())
    }

    /// The memory that is kept of the request.
    #[inline]
    pub(crate) fn request_memory(&self) -> usize {
        self.contexts.request_size + self.context().values.as_ref().map_or(0, |it| it.memory())
    }

    /// Bytes that only repeated earlier ones, and do not count towards the reply's limit.
    #[inline]
    pub(crate) fn repeated(&self) -> u64 {
        self.body.stream().map_or(0, Stream::repeated)
    }

    pub(crate) fn report(&self) -> GateReport {
        let mut report = GateReport {
            is_unknown_stream: self.body.stream().is_some_and(Stream::is_unknown),
            has_released_text: self.progress.has_text(),
            has_server_failed: self.progress.has_failed,
            events: self.progress.events,
            held: self.held,
            ..GateReport::default()
        };
        report.add_findings(self.body.findings());
        if let Some(release) = &self.release {
            release.describe(&mut report);
        }
        report
    }

    #[inline]
    fn step(
        &mut self,
        now: Instant,
        out: Out<'_>,
        work: impl FnOnce(&mut Body, &mut Outlet<'_>) -> Result<(), Interrupt>,
    ) -> Result<(), Interrupt> {
        if self.has_given_up {
            return Ok(());
        }
        self.try_step(now, out, work).or_else(|interrupt| self.give_up(interrupt))
    }

    /// Fails with `interrupt`. In monitor mode, the rest of the reply is ignored instead.
    #[cold]
    pub(crate) fn give_up(&mut self, interrupt: Interrupt) -> Result<(), Interrupt> {
        Watch::excuse(self.contexts.first.watch.as_deref(), interrupt)?;
        self.has_given_up = true;
        self.entities = None;
        self.stuck_since = None;
        if let Some(release) = &mut self.release {
            release.retire();
        }
        Ok(())
    }

    /// Lets `work` move the body on, and keeps the time for which nothing has left.
    #[inline]
    fn try_step(
        &mut self,
        now: Instant,
        out: Out<'_>,
        work: impl FnOnce(&mut Body, &mut Outlet<'_>) -> Result<(), Interrupt>,
    ) -> Result<(), Interrupt> {
        let release = self.release.as_deref_mut();
        let mut outlet = Outlet::new(&self.contexts, release, &mut self.progress, now, out);
        work(&mut self.body, &mut outlet)?;
        if let Some(lookup) = &self.entities {
            while !lookup.is_settled() && lookup.poll(&self.contexts.first.profile.replies, now)? {
                self.body.poll(&mut outlet)?;
            }
        }
        let has_moved = outlet.has_moved;
        let is_waiting = self.body.is_holding() || (self.body.has_ended() && !self.is_drained());
        if let Some(since) = self.stuck_since.take_if(|_| has_moved || !is_waiting) {
            self.held += now.saturating_duration_since(since);
        }
        if is_waiting {
            self.stuck_since.get_or_insert(now);
        }
        Ok(())
    }

    fn restart(
        &mut self,
        context: ReplyContext,
        progress: Progress,
        now: Instant,
    ) -> Result<(), Interrupt> {
        self.entities = context.entity_lookup().cloned();
        self.contexts = Contexts::new(context);
        self.progress = progress;
        self.release = None;
        self.body = self.body.successor(&self.contexts);
        self.add_release_stage(now)
    }

    fn add_release_stage(&mut self, now: Instant) -> Result<(), Interrupt> {
        let context = self.contexts.latest();
        if !context.needs_release_stage() {
            return Ok(());
        }
        let added =
            self.release.get_or_insert_default().add_stage(context, self.body.begun_calls(), now);
        added.or_else(|interrupt| Watch::excuse(context.watch.as_deref(), interrupt))
    }

    /// Whether nothing more will come out unless more goes in.
    fn is_drained(&self) -> bool {
        !self.body.is_holding()
            && !self.release.as_ref().is_some_and(|release| release.is_awaited())
    }

    fn is_idle(&self) -> bool {
        let has_text = self.release.as_ref().is_some_and(|release| release.has_text());
        self.body.is_awaited() || (self.body.is_between_messages() && !has_text)
    }
}

impl Prefetch for Gate {
    #[inline]
    fn prefetch(&self) {
        self.body.prefetch();
        self.release.prefetch();
    }
}

/// This is about a thousand tokens.
const MAX_BACKLOG: usize = 256 * 1024;
