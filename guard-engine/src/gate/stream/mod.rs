//! A stream of events. Each leaves whole, in order, once all of its text is settled.

mod read;

use std::ops::Range;

use super::ReplyContext;
use super::body::{Emit, Event, Masked};
use super::envelope::Envelope;
use super::inspector::Inspector;
use super::part::EventPart;
use super::queue::Queue;
use crate::dialect::{
    Compiled, Dialect, Effect, End, FieldKind, ProgressMark, UNDECIDED, UNKNOWN, Walker,
};
use crate::error::{Interrupt, ServerFault};
use crate::policy::Limits;
use crate::wire::frames::Framing;

pub(super) struct Stream {
    framing: Framing,
    limits: Limits,
    refuses_unknown: bool,
    dialect: Option<&'static Compiled>,
    inspector: Inspector,
    walker: Walker,
    envelope: Envelope,
    /// Of the event that the envelope came from.
    last_effect: Option<Effect>,
    /// Of the event in hand.
    parts: Vec<EventPart>,
    queue: Queue<EventPart>,
    /// The event that opens the reply, masked. Endings repeat its id and model.
    first: Option<Vec<u8>>,
    /// Where the JSON lies, if the event in hand is to become `first`.
    next_first: Option<Range<usize>>,
    has_text: bool,
    is_first: bool,
    /// Replies that have begun and not ended; a WebSocket can carry several at once.
    open_replies: u32,
    /// A last event or an error has come.
    has_ended: bool,
    last_length: usize,
    repeated: u64,
}

impl Stream {
    pub(super) fn new(context: &ReplyContext, framing: Framing) -> Self {
        Self {
            framing,
            limits: context.policy.limits,
            refuses_unknown: context.policy.refuses_unknown_streams()
                && context.profile.withholds_replies(),
            inspector: Inspector::new(context),
            dialect: None,
            walker: Walker::default(),
            envelope: Envelope::default(),
            last_effect: None,
            parts: Vec::new(),
            queue: Queue::new(),
            first: None,
            next_first: None,
            has_text: false,
            is_first: true,
            open_replies: 0,
            has_ended: false,
            last_length: 0,
            repeated: 0,
        }
    }

    /// A stream that goes on where this one stands.
    pub(super) fn successor(&self, context: &ReplyContext) -> Self {
        Self { dialect: self.dialect, ..Self::new(context, self.framing) }
    }

    pub(super) fn push(&mut self, event: &[u8], emit: Emit<'_>) -> Result<(), Interrupt> {
        self.check_size(event.len())?;
        if self.envelope.fits(event, &mut self.walker.fields) {
            self.inspect(event, self.last_effect)?;
            return self.admit(event, self.last_effect, emit);
        }
        self.envelope.forget();
        self.walker.fields.clear();
        let is_first = std::mem::take(&mut self.is_first);
        let effect = self.read(event, is_first)?;
        let effect = self.notice_failure(effect);
        let inspected = self.inspect(event, effect);
        if let Some(json) = self.next_first.take() {
            // After a fault, some of its texts have not been scanned.
            let is_scanned = !matches!(inspected, Err(Interrupt::Fault(_)));
            let first = is_scanned.then(|| Inspector::safe_copy(event, json, &self.parts));
            self.first = Some(first.unwrap_or_default());
        }
        inspected?;
        let is_rewritten = self.parts.iter().any(|part| matches!(part, EventPart::Replace { .. }));
        self.admit(event, effect, emit)?;
        // A BOM is dropped only from the first event, so that one is no model for the others.
        if !is_rewritten && !is_first && matches!(effect, Some(Effect::None | Effect::Feeds(..))) {
            self.envelope.keep(event, &mut self.walker.fields);
            self.last_effect = effect;
        }
        Ok(())
    }

    /// The body has ended.
    pub(super) fn finish(&mut self, is_framed: bool, emit: Emit<'_>) -> Result<(), Interrupt> {
        let has_last_event = match self.dialect.map_or(End::Body, |compiled| compiled.dialect.end) {
            End::Body => true,
            End::LastEventOrNoFinish if !self.walker.has_finish_member && !self.has_ended => true,
            End::LastEvent | End::LastEventOrNoFinish => self.inspector.has_ended(),
        };
        if has_last_event {
            self.inspector.settle()?;
            return self.drain(0, emit);
        }
        self.inspector.has_no_more = true;
        self.drain(0, emit)?;
        // Without its last event a stream may have been cut in the middle of a secret.
        let is_complete = is_framed || self.has_ended;
        if is_complete && self.queue.is_empty() { Ok(()) } else { Err(ServerFault::Died.into()) }
    }

    pub(super) fn strip_token_echoes(&mut self) {
        self.inspector.strip_token_echoes();
    }

    pub(super) fn strips_token_echoes(&self) -> bool {
        self.inspector.strips_token_echoes()
    }

    /// Of the events that have not been emitted.
    pub(super) fn marks(&self) -> impl Iterator<Item = ProgressMark> {
        self.queue.parts().iter().chain(&self.parts).filter_map(EventPart::mark)
    }

    pub(super) fn first(&self) -> &[u8] {
        self.first.as_deref().unwrap_or_default()
    }

    pub(super) fn dialect(&self) -> &'static Dialect {
        self.compiled().dialect
    }

    /// Whether every reply that has begun has also ended.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended && self.open_replies == 0
    }

    pub(super) fn is_untouched(&self) -> bool {
        self.open_replies == 0 && !self.has_text && self.matched().is_empty()
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.queue.size()
    }

    pub(super) fn check_size(&self, event: usize) -> Result<(), ServerFault> {
        let limit = self.limits.event;
        if event > limit { Err(ServerFault::EventTooLarge(limit)) } else { Ok(()) }
    }

    pub(super) fn matched(&self) -> &[usize] {
        self.inspector.matched()
    }

    /// Whether no dialect recognises it, and it is scanned all the same.
    pub(super) fn is_unknown(&self) -> bool {
        self.dialect.is_some_and(|compiled| std::ptr::eq(compiled, &*UNKNOWN))
    }

    pub(super) fn repeated(&self) -> u64 {
        self.repeated
    }

    fn compiled(&self) -> &'static Compiled {
        self.dialect.unwrap_or_else(|| &UNDECIDED)
    }

    /// Gives the effect of the event in hand, which is a failure if it has an error.
    fn notice_failure(&mut self, effect: Option<Effect>) -> Option<Effect> {
        let has_error = self.walker.fields.iter().any(|field| field.meaning == FieldKind::Error);
        if !has_error && effect != Some(Effect::Fails) {
            return effect;
        }
        // Generation broke off, perhaps in the middle of a secret.
        if !self.queue.is_empty() {
            self.queue.clear();
            self.inspector.break_off();
        }
        self.has_ended = true;
        Some(Effect::Fails)
    }

    /// Scans the event whose fields the walker has.
    #[inline]
    fn inspect(&mut self, event: &[u8], effect: Option<Effect>) -> Result<(), Interrupt> {
        self.parts.clear();
        let dialect = self.dialect();
        let inspected = self.inspector.inspect(
            event,
            &mut self.walker.fields,
            dialect,
            effect,
            &mut self.parts,
        );
        self.has_text =
            self.has_text || self.marks().any(|mark| matches!(mark, ProgressMark::Text));
        inspected
    }

    /// Emits what the scanned event has settled, and the event itself unless it has to wait.
    fn admit(
        &mut self,
        event: &[u8],
        effect: Option<Effect>,
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        if self.inspector.is_cumulative() {
            self.repeated += self.last_length.min(event.len()) as u64;
        }
        self.last_length = event.len();

        match effect {
            Some(Effect::BeginsReply) => self.open_replies = self.open_replies.saturating_add(1),
            Some(Effect::EndsReply) => self.open_replies = self.open_replies.saturating_sub(1),
            _ => {}
        }
        let ends = effect == Some(Effect::EndsReply) && self.open_replies == 0;
        if ends {
            self.inspector.settle()?;
            self.has_ended = true;
        }

        if !self.queue.is_empty() {
            self.drain(1, emit)?;
        }
        if self.queue.is_empty() && self.parts.iter().all(|part| self.inspector.is_settled(part)) {
            let settled = Settled { event, parts: &self.parts, effect, lookahead: 0 };
            let dialect = self.dialect();
            settled.emit(&mut self.inspector, dialect, emit)?;
            self.parts.clear();
            return Ok(());
        }
        let limits = self.limits;
        if self.parts.iter().any(|part| self.inspector.pending(part) > limits.held_text) {
            return Err(ServerFault::HeldTooMuch(limits.held_text).into());
        }
        self.check_size(self.queue.size())?;
        self.queue.push(event, self.parts.drain(..), effect);
        Ok(())
    }

    /// `in_hand` counts the event that has been scanned and not queued, if there is one.
    fn drain(&mut self, in_hand: usize, emit: Emit<'_>) -> Result<(), Interrupt> {
        let dialect = self.dialect();
        while let Some((event, parts, effect)) = self.queue.front()
            && parts.iter().all(|part| self.inspector.is_settled(part))
        {
            let lookahead = (self.queue.len() - 1 + in_hand) as u64;
            Settled { event, parts, effect, lookahead }.emit(&mut self.inspector, dialect, emit)?;
            self.queue.pop();
        }
        Ok(())
    }
}

/// An event whose turn it is to leave.
struct Settled<'a> {
    event: &'a [u8],
    parts: &'a [EventPart],
    effect: Option<Effect>,
    /// How many later events have been scanned.
    lookahead: u64,
}

impl Settled<'_> {
    #[inline]
    fn emit(
        self,
        inspector: &mut Inspector,
        dialect: &Dialect,
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        let Self { event, parts, effect, lookahead } = self;
        inspector.edit(event, parts)?;
        inspector.read(event, parts, dialect.has_items(), lookahead);
        let (bytes, pieces) = inspector.render(event);
        emit(Masked::Event(Event { bytes, parts, effect, pieces }))
    }
}
