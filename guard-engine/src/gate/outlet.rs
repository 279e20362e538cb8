//! What a body needs from the rest of the gate: the policies, the release stage and the way out.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use super::part::EventPart;
use super::piece::Pieces;
use super::queue::Queued;
use super::release::{Earlier, Release};
use super::{Out, ReplyContext, Watch};
use crate::dialect::{Effect, Progress};
use crate::error::{Interrupt, ServerFault};
use crate::wire::frames::Framing;

/// The policy that a reply began with, and the one that is in force. It must pass both.
pub(super) struct Contexts {
    pub(super) first: ReplyContext,
    pub(super) later: Option<Box<ReplyContext>>,
    /// Whether any policy so far has needed a release stage, which reads the masked texts.
    pub(super) reads_pieces: bool,
    /// How many prompts a WebSocket's client has sent during the reply.
    prompts: usize,
    /// What the latest keeps of the request. Each token asks, and each part lies elsewhere in memory.
    pub(super) request_size: usize,
}

/// A body numbers its events. It offers each for a preview, and sends those before the barrier.
pub(super) struct Outlet<'a> {
    pub(super) contexts: &'a Contexts,
    release: Option<&'a mut Release>,
    progress: &'a mut Progress,
    now: Instant,
    out: Out<'a>,
    /// Whether anything but a server's keep-alive has left.
    pub(super) has_moved: bool,
}

impl Contexts {
    pub(super) fn new(first: ReplyContext) -> Self {
        Self {
            reads_pieces: first.needs_release_stage(),
            request_size: first.request_size(),
            first,
            later: None,
            prompts: 0,
        }
    }

    #[inline]
    pub(super) fn latest(&self) -> &ReplyContext {
        self.later.as_deref().unwrap_or(&self.first)
    }

    pub(super) fn revise(&mut self, context: ReplyContext) -> Result<(), ServerFault> {
        // Each costs a copy of the conversation.
        self.prompts +=
            usize::from(!Arc::ptr_eq(&context.conversation, &self.latest().conversation));
        if self.prompts > Release::MAX_STAGES {
            return Err(ServerFault::TooManyRevisions(Release::MAX_STAGES));
        }
        self.reads_pieces |= context.needs_release_stage();
        self.request_size = context.request_size();
        self.later = Some(Box::new(context));
        Ok(())
    }
}

impl<'a> Outlet<'a> {
    #[inline]
    pub(super) fn new(
        contexts: &'a Contexts,
        release: Option<&'a mut Release>,
        progress: &'a mut Progress,
        now: Instant,
        out: Out<'a>,
    ) -> Self {
        Self { contexts, release, progress, now, out, has_moved: false }
    }

    #[inline]
    pub(super) fn has_release(&self) -> bool {
        self.release.is_some()
    }

    /// Whether a worker is judging a tool call.
    #[inline]
    pub(super) fn is_judging(&self) -> bool {
        self.release.as_ref().is_some_and(|release| release.is_judging())
    }

    /// Shows the release stage what an event says once it is masked.
    #[inline]
    pub(super) fn preview(
        &mut self,
        number: u64,
        effect: Option<Effect>,
        pieces: Option<&Pieces>,
    ) -> Result<Earlier, Interrupt> {
        self.ask(Earlier::Stay, |release, now| release.push(number, effect, pieces, now))
    }

    /// New rules may mask the rest of the reply in another way.
    pub(super) fn note_new_rules(&mut self) {
        if let Some(release) = &mut self.release {
            release.note_reload();
        }
    }

    /// The body has ended, and every event has been previewed. Saying so again does no harm.
    pub(super) fn end(&mut self) -> Result<(), Interrupt> {
        self.ask((), Release::finish)
    }

    /// The number of the first event that may not leave yet.
    #[inline]
    pub(super) fn barrier(&mut self) -> Result<u64, Interrupt> {
        self.ask(u64::MAX, Release::poll)
    }

    /// The events before this number have left.
    #[inline]
    pub(super) fn note_released(&mut self, first_waiting: u64) {
        if let Some(release) = &mut self.release {
            release.note_released(first_waiting);
        }
    }

    /// Whether the events that wait are meant to be many, as a whole reply or tool call is.
    pub(super) fn holds_on_purpose(&self) -> bool {
        self.release.as_ref().is_some_and(|release| release.buffers() || release.holds_call())
    }

    /// Fails with `interrupt`, unless this is monitor mode.
    pub(super) fn excuse(&self, interrupt: Interrupt) -> Result<(), Interrupt> {
        Watch::excuse(self.contexts.first.watch.as_deref(), interrupt)
    }

    /// Sends `bytes`, which are `event` with its masks.
    #[inline]
    pub(super) fn send_event(
        &mut self,
        event: &Queued<'_, EventPart>,
        bytes: &[u8],
        framing: Framing,
    ) -> Result<(), Interrupt> {
        let kept = self.without_dropped_calls(event.number, bytes, Some(framing))?;
        self.has_moved |= event.effect.is_some();
        if !self.would_have_stopped() {
            self.progress.record(event.parts.iter().filter_map(EventPart::mark), event.effect);
            (self.out)(kept.map_or(bytes.into(), Cow::Owned));
        }
        Ok(())
    }

    /// Sends an instalment of a JSON document.
    pub(super) fn send_document(&mut self, number: u64, bytes: Vec<u8>) -> Result<(), Interrupt> {
        let kept = self.without_dropped_calls(number, &bytes, None)?;
        self.send_bytes(kept.unwrap_or(bytes).into());
        Ok(())
    }

    /// Sends a part of a body that is no stream.
    pub(super) fn send_bytes(&mut self, bytes: Cow<'_, [u8]>) {
        self.has_moved |= !bytes.is_empty();
        if !bytes.is_empty() && !self.would_have_stopped() {
            self.progress.texts += 1;
            (self.out)(bytes);
        }
    }

    /// In monitor mode a release stage that fails is let go, and the reply is read on without it.
    #[inline]
    fn ask<T>(
        &mut self,
        without: T,
        question: impl FnOnce(&mut Release, Instant) -> Result<T, Interrupt>,
    ) -> Result<T, Interrupt> {
        let Some(release) = &mut self.release else { return Ok(without) };
        question(release, self.now).or_else(|interrupt| {
            self.excuse(interrupt)?;
            if let Some(release) = self.release.take() {
                release.retire();
            }
            Ok(without)
        })
    }

    #[inline]
    fn without_dropped_calls(
        &mut self,
        number: u64,
        bytes: &[u8],
        framing: Option<Framing>,
    ) -> Result<Option<Vec<u8>>, Interrupt> {
        self.ask(None, |release, _| release.without_dropped_calls(number, bytes, framing))
    }

    #[inline]
    fn would_have_stopped(&self) -> bool {
        self.contexts.first.watch.as_ref().is_some_and(|watch| watch.stop().is_some())
    }
}
