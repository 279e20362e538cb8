//! Decides which bytes of a reply may leave. Nothing else writes reply content to a client.
//!
//! A [`Layer`] applies one policy: its [`Body`] masks, and its [`Release`] holds what the contract,
//! a unit or a check still needs. A reload lays another layer behind it. So whatever has not left
//! passes both policies, and a match that is under way is still finished by the first.

mod body;
mod channels;
mod context;
mod cumulative;
mod document;
mod ending;
mod envelope;
mod exemptions;
mod inspector;
mod layer;
mod part;
mod piece;
mod prompt;
mod queue;
mod release;
mod sent_prompt;
mod stream;

use std::iter;
use std::time::{Duration, Instant};

use self::body::Body;
pub(crate) use self::context::{Finding, GateReport, ReplyContext};
use self::layer::Layer;
pub(crate) use self::prompt::Prompt;
pub use self::release::Hold;
use self::release::Release;
pub(crate) use self::release::{CheckResult, FlowState};
pub(crate) use self::sent_prompt::SentPrompt;
use self::stream::Stream;
use crate::dialect::Progress;
use crate::error::{Interrupt, ServerFault};
use crate::wire::frames::Framing;

pub(crate) struct Gate {
    first: Layer,
    later: Vec<Layer>,
    /// Once the body has ended: whether its framing said so.
    end: Option<bool>,
    /// Since when something has waited and nothing has left.
    stuck_since: Option<Instant>,
    /// The sum of those times that are over.
    held: Duration,
}

/// What a reply's head says of its body.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Media {
    /// Not text, or not generated: it passes as it is.
    Opaque,
    Events(Framing),
    Other,
}

/// Takes what may leave: bytes of the body, or one message of a WebSocket.
type Out<'a> = &'a mut dyn FnMut(&[u8]);

impl Gate {
    /// Starts the checks of the prompt. Fails if a required one cannot be had.
    pub(crate) fn new(context: ReplyContext, now: Instant) -> Result<Self, Interrupt> {
        let first = Layer::new(context, Body::Awaited, Progress::default(), now)?;
        Ok(Self { first, later: Vec::new(), end: None, stuck_since: None, held: Duration::ZERO })
    }

    /// The reply's head has come.
    pub(crate) fn begin(&mut self, media: Media, is_error: bool) {
        self.first.context.is_error = is_error;
        self.first.body = Body::new(&self.first.context, media);
    }

    /// Takes the next bytes of the body, or one message of a WebSocket.
    #[inline]
    pub(crate) fn push(
        &mut self,
        bytes: &[u8],
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        if !self.later.is_empty() {
            return self.advance(vec![bytes.to_vec()], now, out);
        }
        let events = self.first.outlet.progress.events;
        self.first.push(bytes, now, out)?;
        let is_stuck =
            self.first.outlet.progress.events == events && self.first.body.stream().is_some();
        self.clock(is_stuck, self.first.is_holding(), now);
        Ok(())
    }

    /// The body has ended. Unless `is_framed`, that is known only from a closed connection.
    pub(crate) fn finish(
        &mut self,
        is_framed: bool,
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.end = Some(is_framed);
        self.poll(now, out)
    }

    /// Takes the checks' answers, and keeps the deadlines.
    pub(crate) fn poll(&mut self, now: Instant, out: Out<'_>) -> Result<(), Interrupt> {
        if self.later.is_empty() && self.end.is_none() {
            // Checks wake a stream about once a token, so this case copies nothing.
            let mut is_stuck = true;
            self.first.outlet.poll(now, &mut |bytes| {
                is_stuck = false;
                out(bytes)
            })?;
            self.clock(is_stuck, self.first.is_holding(), now);
        } else {
            self.advance(Vec::new(), now, out)?;
        }
        let limit = self.context().policy.timeouts.hold;
        match self.stuck_since {
            Some(since) if since + limit <= now => Err(ServerFault::HeldTooLong(limit).into()),
            _ => Ok(()),
        }
    }

    /// From now on `terms` apply too; alone, if no reply is under way.
    pub(crate) fn revise(
        &mut self,
        mut context: ReplyContext,
        now: Instant,
    ) -> Result<(), Interrupt> {
        // Flows run once, in the first layer.
        context.flow_state.take_if(|_| !self.is_idle());
        let last = self.later.last_mut().unwrap_or(&mut self.first);
        context.joins_late = last.outlet.progress.has_text();
        context.is_error = last.context.is_error;
        let body = last.body.successor(&context, context.joins_late);
        let layer = Layer::new(context, body, last.outlet.progress.clone(), now)?;
        if self.is_idle() {
            (self.first, self.later) = (layer, Vec::new());
        } else if self.later.len() < MAX_REVISIONS {
            self.later.push(layer);
        } else {
            return Err(ServerFault::TooManyRevisions(MAX_REVISIONS).into());
        }
        Ok(())
    }

    /// Makes ready for a WebSocket's next reply.
    pub(crate) fn renew(&mut self, context: ReplyContext, now: Instant) -> Result<(), Interrupt> {
        let body = self.first.body.successor(&context, false);
        (self.first, self.later) =
            (Layer::new(context, body, Progress::default(), now)?, Vec::new());
        Ok(())
    }

    #[inline]
    pub(crate) fn holds_call(&self) -> bool {
        self.layers().filter_map(Layer::release).any(Release::holds_call)
    }

    /// How much of a document that has left is binary tensors.
    pub(crate) fn binary_length(&self) -> usize {
        self.last().body.binary_length()
    }

    pub(crate) fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.layers().filter_map(Layer::release).flat_map(Release::holds)
    }

    /// Returns whether it has that hold open. It takes effect at the next poll.
    pub(crate) fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        let layers = iter::once(&mut self.first).chain(&mut self.later);
        layers
            .filter_map(|layer| layer.outlet.release.as_mut())
            .any(|own| own.decide(hold, approves, now))
    }

    /// Whether flows have read the caller's token.
    pub(crate) fn relies_on_session(&self) -> bool {
        self.first.release().is_some_and(Release::relies_on_session)
    }

    /// Of the latest policy.
    pub(crate) fn context(&self) -> &ReplyContext {
        &self.last().context
    }

    /// How a client that reads the body as it comes will cut it.
    #[inline]
    pub(crate) fn framing(&self) -> Option<Framing> {
        match &self.first.body {
            Body::Events(framer, _) => Some(framer.framing()),
            Body::Undecided(Media::Events(framing), _) => Some(*framing),
            _ => None,
        }
    }

    /// Whether the status line may leave.
    pub(crate) fn may_begin(&self) -> bool {
        self.layers().filter_map(Layer::release).all(Release::may_begin)
    }

    /// Whether the body has ended, and all of it has left.
    pub(crate) fn is_done(&self) -> bool {
        self.layers().all(|layer| layer.has_finished && layer.is_drained())
    }

    /// Whether a reply on a WebSocket has ended, and all of it has left.
    pub(crate) fn is_between_replies(&self) -> bool {
        self.first.body.stream().is_some_and(Stream::has_ended)
            && self.layers().all(Layer::is_drained)
    }

    /// Whether the server should be paused.
    #[inline]
    pub(crate) fn is_backed_up(&self) -> bool {
        self.layers().filter_map(Layer::release).any(Release::is_backed_up)
    }

    pub(crate) fn stuck_since(&self) -> Option<Instant> {
        self.stuck_since
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let hold = self.stuck_since.map(|since| since + self.context().policy.timeouts.hold);
        self.layers().filter_map(|layer| layer.release()?.deadline()).chain(hold).min()
    }

    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.first.memory() + self.later.iter().map(Layer::memory).sum::<usize>()
    }

    /// Its memory, with what it keeps of the request.
    #[inline]
    pub(crate) fn memory_with_request(&self) -> usize {
        self.memory() + self.context().conversation.size + self.context().sent_prompt.memory()
    }

    /// Bytes that only repeated earlier ones, and do not count towards the reply's limit.
    #[inline]
    pub(crate) fn repeated(&self) -> u64 {
        self.first.body.stream().map_or(0, Stream::repeated)
    }

    pub(crate) fn report(&self) -> GateReport {
        let mut report = GateReport {
            is_unknown_stream: self.first.body.stream().is_some_and(Stream::is_unknown),
            has_released_text: self.last().outlet.progress.has_text(),
            has_server_failed: self.last().outlet.progress.has_failed,
            awaits_checks: self.layers().filter_map(Layer::release).any(Release::awaits_checks),
            events: self.last().outlet.progress.events,
            held: self.held,
            ..GateReport::default()
        };
        for layer in self.layers() {
            for &rule in layer.body.matched() {
                let finding = Finding::of(layer.context.profile.replies.rule(rule), "response");
                if !report.findings.contains(&finding) {
                    report.findings.push(finding);
                }
            }
            layer.release().inspect(|release| release.describe(&mut report));
        }
        report
    }

    /// Takes `input` through every layer. What a layer gave before it failed still goes on.
    fn advance(
        &mut self,
        mut input: Vec<Vec<u8>>,
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        let (mut end, mut result, mut has_masks) = (self.end, Ok(()), false);
        for layer in iter::once(&mut self.first).chain(&mut self.later) {
            // Or it would wait for the rest of tokens that an earlier layer now strips.
            if has_masks && let Body::Events(_, stream) = &mut layer.body {
                stream.strip_token_echoes();
            }
            let mut output = Vec::new();
            let mut collect = |bytes: &[u8]| output.push(bytes.to_vec());
            let mut run = || {
                input.iter().try_for_each(|bytes| layer.push(bytes, now, &mut collect))?;
                if let Some(is_framed) = end.filter(|_| !layer.has_finished) {
                    layer.finish(is_framed, now, &mut collect)?;
                }
                layer.outlet.poll(now, &mut collect)
            };
            result = result.and(run());
            end = end.filter(|_| result.is_ok() && layer.is_drained());
            has_masks |= layer.body.stream().is_some_and(Stream::strips_token_echoes);
            input = output;
        }
        input.iter().for_each(|bytes| out(bytes));
        let is_waiting =
            self.layers().any(Layer::is_holding) || (self.end.is_some() && !self.is_done());
        self.clock(input.is_empty(), is_waiting, now);
        result
    }

    /// `is_stuck` if nothing has left since the last call.
    #[inline]
    fn clock(&mut self, is_stuck: bool, is_waiting: bool, now: Instant) {
        if let Some(since) = self.stuck_since.take_if(|_| !(is_stuck && is_waiting)) {
            self.held += now.saturating_duration_since(since);
        }
        self.stuck_since = self.stuck_since.or(is_waiting.then_some(now));
    }

    fn is_idle(&self) -> bool {
        let is_quiet =
            |layer: &Layer| !layer.is_holding() && !layer.release().is_some_and(Release::has_text);
        match &self.first.body {
            Body::Awaited => true,
            Body::Events(framer, stream) if framer.framing() == Framing::Message => {
                stream.is_untouched() && self.layers().all(is_quiet)
            }
            _ => false,
        }
    }

    #[inline]
    fn layers(&self) -> impl Iterator<Item = &Layer> {
        iter::once(&self.first).chain(&self.later)
    }

    #[inline]
    fn last(&self) -> &Layer {
        self.later.last().unwrap_or(&self.first)
    }
}

/// Each costs one more pass over the rest of the reply.
const MAX_REVISIONS: usize = 64;
