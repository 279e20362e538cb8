//! A stream of events. Each leaves whole, in order, once all of its text is settled.

mod drain;
mod large;
mod read;
mod revise;

use std::ops::Range;

use self::large::LentStream;
use super::Finding;
use super::envelope::Envelope;
use super::inspector::Inspector;
use super::outlet::{Contexts, Outlet};
use super::part::EventPart;
use super::queue::Queue;
use super::release::BegunCalls;
use crate::dialect::{
    Compiled, Dialect, Effect, End, FieldKind, ProgressMark, UNDECIDED, UNKNOWN, Walker,
};
use crate::error::{Interrupt, ServerFault};
use crate::prefetch::{self, Prefetch};
use crate::wire::frames::Framing;

pub(super) struct Stream {
    framing: Framing,
    /// These are the tightest limits of any policy that the reply has met.
    max_event: usize,
    max_held_text: usize,
    refuses_unknown: bool,
    dialect: Option<&'static Compiled>,
    inspector: Inspector,
    walker: Walker,
    envelope: Envelope,
    /// The effect of the event that the envelope came from.
    last_effect: Option<Effect>,
    /// The parts of the event in hand.
    parts: Vec<EventPart>,
    queue: Queue<EventPart>,
    /// The number that the next event will have.
    next_number: u64,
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
    /// The body has ended.
    is_finished: bool,
    last_length: usize,
    repeated: u64,
    /// It is present if this only stands in for a stream that a worker has.
    lent: Option<Box<LentStream>>,
}

impl Stream {
    pub(super) fn new(framing: Framing, contexts: &Contexts) -> Self {
        let mut stream = Self {
            framing,
            max_event: usize::MAX,
            max_held_text: usize::MAX,
            refuses_unknown: false,
            inspector: Inspector::new(contexts),
            dialect: None,
            walker: Walker::default(),
            envelope: Envelope::default(),
            last_effect: None,
            parts: Vec::new(),
            queue: Queue::default(),
            next_number: 0,
            is_finished: false,
            first: None,
            next_first: None,
            has_text: false,
            is_first: true,
            open_replies: 0,
            has_ended: false,
            last_length: 0,
            repeated: 0,
            lent: None,
        };
        stream.tighten(&contexts.first);
        stream.tighten(contexts.latest());
        stream
    }

    /// A fresh stream in the same dialect.
    pub(super) fn successor(&self, contexts: &Contexts) -> Self {
        Self { dialect: self.dialect, ..Self::new(self.framing, contexts) }
    }

    pub(super) fn push(&mut self, event: &[u8], outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        if event.len() > Self::MAX_SMALL_EVENT || self.lent.is_some() {
            return self.push_large(event.to_vec(), outlet);
        }
        self.check_size(event.len())?;
        let effect = self.scan(event)?;
        self.admit(event, effect, outlet)
    }

    /// The body has ended.
    pub(super) fn finish(
        &mut self,
        is_framed: bool,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        if let Some(lent) = &mut self.lent {
            lent.end = Some(is_framed);
            return Ok(());
        }
        let has_last_event = match self.dialect.map_or(End::Body, |compiled| compiled.dialect.end) {
            End::Body => true,
            End::LastEventOrNoFinish if !self.walker.has_finish_member && !self.has_ended => true,
            End::LastEvent | End::LastEventOrNoFinish => self.inspector.has_ended(),
        };
        if has_last_event {
            self.inspector.settle()?;
        } else {
            self.inspector.has_no_more = true;
            self.poll(outlet)?;
            if !is_framed && !self.has_ended {
                return Err(ServerFault::Died.into());
            }
        }
        self.is_finished = true;
        self.poll(outlet)
    }

    /// What the events that have not left would have told the client.
    pub(super) fn marks(&self) -> impl Iterator<Item = ProgressMark> {
        let lent = self.lent.iter().flat_map(|lent| &lent.marks).copied();
        self.queue.parts().iter().chain(&self.parts).filter_map(EventPart::mark).chain(lent)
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
        self.open_replies == 0
            && !self.has_text
            && self.queue.is_empty()
            && self.findings().next().is_none()
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        !self.queue.is_empty() || self.lent.is_some()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.queue.memory()
            + self.inspector.memory()
            + self.lent.as_ref().map_or(0, |lent| lent.memory)
    }

    pub(super) fn check_size(&self, event: usize) -> Result<(), ServerFault> {
        let limit = self.max_event;
        if event > limit { Err(ServerFault::EventTooLarge(limit)) } else { Ok(()) }
    }

    pub(super) fn findings(&self) -> impl Iterator<Item = Finding> {
        let lent = self.lent.iter().flat_map(|lent| &lent.findings).cloned();
        self.inspector.findings("response").chain(lent)
    }

    pub(super) fn begun_calls(&self) -> BegunCalls {
        match &self.lent {
            Some(lent) => lent.begun_calls.clone(),
            None => self.inspector.begun_calls(self.next_number),
        }
    }

    #[inline]
    pub(super) fn awaits_worker(&self) -> bool {
        self.inspector.awaits_prompt_scan() || self.lent.is_some()
    }

    pub(super) fn backlog(&self) -> usize {
        self.queue.previewed_size()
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

    /// Finds an event's parts, and gives its effect.
    #[inline(always)]
    fn scan(&mut self, event: &[u8]) -> Result<Option<Effect>, Interrupt> {
        if self.envelope.fits(event, &mut self.walker.fields) {
            self.inspect(event, self.last_effect)?;
            return Ok(self.last_effect);
        }
        self.parse_and_scan(event)
    }

    fn parse_and_scan(&mut self, event: &[u8]) -> Result<Option<Effect>, Interrupt> {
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
        // A BOM is dropped only from the first event, so that one is no model for the others.
        if !is_rewritten && !is_first && matches!(effect, Some(Effect::None | Effect::Feeds(..))) {
            self.envelope.keep(event, &mut self.walker.fields);
            self.last_effect = effect;
        }
        Ok(effect)
    }

    /// Gives the effect of the event in hand, which is a failure if it has an error.
    fn notice_failure(&mut self, effect: Option<Effect>) -> Option<Effect> {
        let has_error = self.walker.fields.iter().any(|field| field.meaning == FieldKind::Error);
        if !has_error && effect != Some(Effect::Fails) {
            return effect;
        }
        // Generation broke off, perhaps in the middle of a secret.
        if self.queue.unpreviewed() > 0 {
            self.queue.discard_unpreviewed();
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
        self.has_text = self.has_text
            || self.parts.iter().any(|part| matches!(part.mark(), Some(ProgressMark::Text)));
        inspected
    }
}

impl Prefetch for Stream {
    #[inline]
    fn prefetch(&self) {
        self.envelope.prefetch();
        prefetch::start(&self.walker.fields);
        prefetch::start(&self.parts);
        self.inspector.prefetch();
        self.queue.prefetch();
    }
}
