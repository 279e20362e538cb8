//! A body that is plain text, or not text at all. Each piece that arrives counts as an event.

use super::outlet::{Contexts, Outlet};
use super::piece::Pieces;
use super::queue::Queue;
use super::{Finding, ReplyContext};
use crate::detect::{Redactor, RedactorError, Syntax};
use crate::error::{Interrupt, ServerFault};

#[derive(Default)]
pub(super) struct Plain {
    /// Masks the text as it leaves. A body that is not text has none.
    redactor: Option<Redactor>,
    /// A copy that runs ahead for the release stage. It gets the same pieces, so it gives the same.
    preview: Option<Redactor>,
    /// An empty piece stands for the end.
    queue: Queue<()>,
    next_number: u64,
    has_ended: bool,
    pub(super) findings: Vec<Finding>,
}

impl Plain {
    pub(super) fn text(syntax: Syntax, contexts: &Contexts) -> Self {
        let ReplyContext { policy, profile, .. } = &contexts.first;
        let redactor = Redactor::new(profile.replies.clone(), syntax, policy.limits.held_text);
        let mut text = Self { redactor: Some(redactor), ..Self::default() };
        text.revise(contexts);
        text
    }

    pub(super) fn push(&mut self, bytes: &[u8], outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        if bytes.is_empty() { Ok(()) } else { self.admit(bytes, outlet) }
    }

    pub(super) fn finish(&mut self, outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        self.has_ended = true;
        self.admit(&[], outlet)
    }

    pub(super) fn poll(&mut self, outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        while let Some(piece) = self.queue.next_to_preview() {
            let mut masked = Vec::new();
            if let Some(preview) = &mut self.preview {
                mask(preview, piece.bytes, &mut masked, &mut self.findings)?;
            }
            let is_read = !masked.is_empty() && outlet.contexts.first.generates();
            let pieces = is_read.then(|| Pieces::of_text(&masked));
            outlet.preview(piece.number, None, pieces.as_ref())?;
            self.queue.advance();
        }
        if self.has_ended {
            outlet.end()?;
        }
        let barrier = outlet.barrier()?;
        while let Some(piece) = self.queue.front().filter(|piece| piece.number < barrier) {
            send(self.redactor.as_mut(), piece.bytes, &mut self.findings, outlet)?;
            self.queue.pop();
        }
        outlet.note_released(self.queue.first_number().unwrap_or(self.next_number));
        let limit = outlet.contexts.latest().policy.limits.event;
        if self.backlog() > limit && self.queue.previewed() > 1 && !outlet.holds_on_purpose() {
            return Err(ServerFault::EventTooLarge(limit).into());
        }
        Ok(())
    }

    pub(super) fn revise(&mut self, contexts: &Contexts) {
        if let (Some(redactor), Some(later)) = (&mut self.redactor, &contexts.later) {
            redactor.extend(&later.profile.replies, later.policy.limits.held_text);
        }
        self.preview = self.redactor.as_ref().filter(|_| contexts.reads_pieces).cloned();
        self.queue.rewind();
    }

    pub(super) fn is_holding(&self) -> bool {
        !self.queue.is_empty() || self.pending() > 0
    }

    pub(super) fn backlog(&self) -> usize {
        self.queue.previewed_size()
    }

    pub(super) fn memory(&self) -> usize {
        self.queue.memory() + self.pending()
    }

    fn pending(&self) -> usize {
        self.redactor.as_ref().map_or(0, Redactor::held)
    }

    fn admit(&mut self, piece: &[u8], outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        if !outlet.has_release() {
            return send(self.redactor.as_mut(), piece, &mut self.findings, outlet);
        }
        self.queue.push(self.next_number, piece, &mut Vec::new(), None);
        self.next_number += 1;
        self.poll(outlet)
    }
}

/// What precedes an abort still leaves.
fn send(
    redactor: Option<&mut Redactor>,
    piece: &[u8],
    findings: &mut Vec<Finding>,
    outlet: &mut Outlet<'_>,
) -> Result<(), Interrupt> {
    let Some(redactor) = redactor else {
        outlet.send_bytes(piece.into());
        return Ok(());
    };
    let mut masked = Vec::new();
    let result = mask(redactor, piece, &mut masked, findings);
    outlet.send_bytes(masked.into());
    result
}

fn mask(
    redactor: &mut Redactor,
    piece: &[u8],
    masked: &mut Vec<u8>,
    findings: &mut Vec<Finding>,
) -> Result<(), Interrupt> {
    let result =
        if piece.is_empty() { redactor.finish(masked) } else { redactor.push(piece, masked) };
    for rule in redactor.drain_rules() {
        Finding::of(rule, "response").add_to(findings);
    }
    result.map_err(|error| match error {
        RedactorError::Aborted(_) => Interrupt::Rule,
        RedactorError::HeldTooMuch(limit) => ServerFault::HeldTooMuch(limit).into(),
    })
}
