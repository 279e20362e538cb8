//! A body that is plain text, or not text at all. Each piece that arrives counts as an event.

use std::sync::Arc;

use super::findings::{Counts, Findings, Reading};
use super::outlet::{Contexts, Outlet};
use super::piece::Pieces;
use super::queue::Queue;
use super::{Finding, ReplyContext};
use crate::detect::{Cutter, ExchangeValues, Redactor, RedactorError, Syntax, ValueAccess};
use crate::dialect::Kind;
use crate::error::{Interrupt, ServerFault};

#[derive(Default)]
pub(super) struct Plain {
    /// Masks the text as it leaves. A body that is not text has none.
    redactor: Option<Redactor>,
    /// A copy that runs ahead for the release stage. It gets the same pieces, so it gives the same.
    preview: Option<Redactor>,
    /// It is present if the text goes to the model that finds entities.
    tagging: Option<(Cutter, Arc<ExchangeValues>)>,
    /// Each piece has the offset of its end with it. An empty one stands for the end.
    queue: Queue<usize>,
    length: usize,
    next_number: u64,
    has_ended: bool,
    findings: Findings,
}

impl Plain {
    pub(super) fn text(syntax: Syntax, contexts: &Contexts) -> Self {
        let context @ ReplyContext { policy, profile, values, .. } = &contexts.first;
        let mut redactor = Redactor::new(profile.replies.clone(), syntax, policy.limits.held_text);
        redactor.attach(values.as_ref().map(ValueAccess::reading));
        // A page or a list of metrics is no model's text.
        let is_tagged = context.entity_lookup().is_some() && context.generates();
        let tagging =
            values.clone().filter(|_| is_tagged).map(|values| (Cutter::default(), values));
        let mut text = Self { redactor: Some(redactor), tagging, ..Self::default() };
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
        let tagged = self.learn_entities();
        while let Some(piece) =
            self.queue.next_to_preview().filter(|it| Some(it.parts[0]) <= tagged)
        {
            let mut masked = Vec::new();
            if let Some(preview) = &mut self.preview {
                let result = mask(
                    preview,
                    piece.bytes,
                    &mut masked,
                    (&mut self.findings, Counts::InPass(0)),
                );
                read_on(preview, result, outlet)?;
            }
            let is_read = !masked.is_empty() && outlet.contexts.first.generates();
            let pieces = is_read.then(|| Pieces::of_text(&masked));
            outlet.preview(piece.number, None, pieces.as_ref())?;
            self.queue.advance();
        }
        if self.has_ended && self.queue.unpreviewed() == 0 {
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
        self.preview = self
            .redactor
            .as_ref()
            .filter(|_| contexts.reads_pieces)
            .map(Redactor::without_restoring);
        self.queue.rewind();
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        self.redactor.iter().flat_map(|it| self.findings.list(it.detector(), "response")).collect()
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

    /// Returns how much of the text has its entities known, unless a window waits for the model.
    fn learn_entities(&mut self) -> Option<usize> {
        let Some((cutter, values)) = &self.tagging else { return Some(self.length) };
        values.tags.is_settled().then_some(())?;
        for redactor in self.redactor.iter_mut().chain(&mut self.preview) {
            redactor.learn_entities(&values.tags);
        }
        Some(self.length - cutter.pending())
    }

    fn pending(&self) -> usize {
        self.redactor.as_ref().map_or(0, Redactor::held)
    }

    fn admit(&mut self, piece: &[u8], outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        match &mut self.tagging {
            Some((cutter, values)) if piece.is_empty() => cutter.flush(&values.tags),
            Some((cutter, values)) => cutter.push(piece, &values.tags),
            None => {}
        }
        if !outlet.has_release() && self.tagging.is_none() {
            return send(self.redactor.as_mut(), piece, &mut self.findings, outlet);
        }
        self.length += piece.len();
        self.queue.push(self.next_number, piece, &mut vec![self.length], None);
        self.next_number += 1;
        self.poll(outlet)
    }
}

/// What precedes an abort still leaves.
fn send(
    redactor: Option<&mut Redactor>,
    piece: &[u8],
    findings: &mut Findings,
    outlet: &mut Outlet<'_>,
) -> Result<(), Interrupt> {
    let Some(redactor) = redactor else {
        outlet.send_bytes(piece.into());
        return Ok(());
    };
    let mut masked = Vec::new();
    let result = mask(redactor, piece, &mut masked, (findings, Counts::Always));
    outlet.send_bytes(masked.into());
    read_on(redactor, result, outlet)
}

/// In monitor mode, moves the redactor past an abort.
fn read_on(
    redactor: &mut Redactor,
    result: Result<(), Interrupt>,
    outlet: &Outlet<'_>,
) -> Result<(), Interrupt> {
    let Err(abort @ Interrupt::Rule(_)) = result else { return result };
    outlet.excuse(abort)?;
    let _fails_again_at_the_next_piece = redactor.push(&[], &mut Vec::new());
    Ok(())
}

fn mask(
    redactor: &mut Redactor,
    piece: &[u8],
    masked: &mut Vec<u8>,
    (findings, counts): (&mut Findings, Counts),
) -> Result<(), Interrupt> {
    let result =
        if piece.is_empty() { redactor.finish(masked) } else { redactor.push(piece, masked) };
    let detector = redactor.detector().clone();
    redactor
        .drain_hits(findings.recorder(&detector, Reading { kind: Kind::Answer, text: 0, counts }));
    match result {
        Ok(()) => Ok(()),
        Err(RedactorError::Aborted(_)) => findings.verdict(&detector),
        Err(RedactorError::HeldTooMuch(limit)) => Err(ServerFault::HeldTooMuch(limit).into()),
    }
}
