//! What a body needs from the rest of the gate: the policies, the release stage and the way out.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use super::piece::Pieces;
use super::release::{Earlier, Release};
use super::{Out, ReplyContext};
use crate::dialect::{Effect, Progress, ProgressMark};
use crate::error::{Interrupt, ServerFault};

/// The policy that a reply began with, and the one that is in force. It must pass both.
pub(super) struct Contexts {
    pub(super) first: ReplyContext,
    pub(super) later: Option<Box<ReplyContext>>,
    /// Whether any policy so far has needed a release stage, which reads the masked texts.
    pub(super) reads_pieces: bool,
    /// How many prompts a WebSocket's client has sent during the reply.
    prompts: usize,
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
        Self { reads_pieces: first.needs_release_stage(), first, later: None, prompts: 0 }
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
        match &mut self.release {
            Some(release) => release.push(number, effect, pieces, self.now),
            None => Ok(Earlier::Stay),
        }
    }

    /// New rules may mask the rest of the reply in another way.
    pub(super) fn note_new_rules(&mut self) {
        if let Some(release) = &mut self.release {
            release.note_reload();
        }
    }

    /// The body has ended, and every event has been previewed. Saying so again does no harm.
    pub(super) fn end(&mut self) -> Result<(), Interrupt> {
        self.release.as_mut().map_or(Ok(()), |release| release.finish(self.now))
    }

    /// The number of the first event that may not leave yet.
    #[inline]
    pub(super) fn barrier(&mut self) -> Result<u64, Interrupt> {
        self.release.as_mut().map_or(Ok(u64::MAX), |release| release.poll(self.now))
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

    #[inline]
    pub(super) fn send_event(
        &mut self,
        bytes: &[u8],
        marks: impl Iterator<Item = ProgressMark>,
        effect: Option<Effect>,
    ) {
        self.progress.record(marks, effect);
        self.has_moved |= effect.is_some();
        (self.out)(bytes.into());
    }

    /// Sends a part of a body that is no stream.
    pub(super) fn send_bytes(&mut self, bytes: Cow<'_, [u8]>) {
        if !bytes.is_empty() {
            self.progress.texts += 1;
            self.has_moved = true;
            (self.out)(bytes);
        }
    }
}
