//! One policy's judgement of a reply: first masking, then the contract.

use std::time::Instant;

use super::body::{Body, Event, Masked};
use super::part::EventPart;
use super::piece::Pieces;
use super::release::Release;
use super::{Out, ReplyContext};
use crate::dialect::{Progress, ProgressMark};
use crate::error::Interrupt;

pub(super) struct Layer {
    pub(super) context: ReplyContext,
    pub(super) body: Body,
    pub(super) outlet: Outlet,
    pub(super) has_finished: bool,
}

/// Where masked bytes go.
pub(super) struct Outlet {
    /// Absent if the profile has no contract, unit or check.
    pub(super) release: Option<Box<Release>>,
    /// Of what has left this layer.
    pub(super) progress: Progress,
    generates: bool,
}

impl Layer {
    pub(super) fn new(
        context: ReplyContext,
        body: Body,
        progress: Progress,
        now: Instant,
    ) -> Result<Self, Interrupt> {
        let release = context.has_release().then(|| Release::new(&context, now).map(Box::new));
        let outlet =
            Outlet { release: release.transpose()?, progress, generates: context.generates() };
        Ok(Self { context, body, outlet, has_finished: false })
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.body.push(&self.context, bytes, &mut |masked| self.outlet.take(masked, now, out))
    }

    pub(super) fn finish(
        &mut self,
        is_framed: bool,
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.has_finished = true;
        self.body
            .finish(&self.context, is_framed, &mut |masked| self.outlet.take(masked, now, out))?;
        self.outlet.release.as_mut().map_or(Ok(()), |release| release.finish(now))
    }

    pub(super) fn release(&self) -> Option<&Release> {
        self.outlet.release.as_deref()
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.body.has_pending_text() || self.release().is_some_and(|release| !release.is_empty())
    }

    /// Whether nothing more will come out of it unless more goes in.
    pub(super) fn is_drained(&self) -> bool {
        !self.is_holding() && !self.release().is_some_and(Release::awaits_checks)
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.body.memory() + self.release().map_or(0, Release::memory)
    }
}

impl Outlet {
    #[inline]
    pub(super) fn poll(&mut self, now: Instant, out: Out<'_>) -> Result<(), Interrupt> {
        let Some(release) = &mut self.release else { return Ok(()) };
        release.poll(now, |bytes, marks, effect| {
            self.progress.record(marks.iter().copied(), effect);
            out(bytes);
        })
    }

    #[inline]
    fn take(&mut self, masked: Masked<'_>, now: Instant, out: Out<'_>) -> Result<(), Interrupt> {
        let Some(release) = &mut self.release else {
            match masked {
                Masked::Event(Event { bytes, parts, effect, .. }) => {
                    self.progress.record(parts.iter().filter_map(EventPart::mark), effect);
                    out(bytes);
                }
                Masked::Opaque(bytes) | Masked::Document(bytes, _) | Masked::Text(bytes) => {
                    self.progress.texts += 1;
                    out(bytes);
                }
            }
            return Ok(());
        };
        match masked {
            Masked::Event(Event { bytes, parts, effect, pieces }) => release.push(
                bytes,
                parts.iter().filter_map(EventPart::mark),
                effect,
                pieces,
                now,
            )?,
            // It leaves only once the body's end has been judged too.
            Masked::Document(bytes, pieces) => {
                return release.push(bytes, [ProgressMark::Text], None, pieces, now);
            }
            Masked::Opaque(bytes) => release.push(bytes, [ProgressMark::Text], None, None, now)?,
            Masked::Text(bytes) => {
                let pieces = self.generates.then(|| Pieces::of_text(bytes));
                release.push(bytes, [ProgressMark::Text], None, pieces.as_ref(), now)?
            }
        }
        self.poll(now, out)
    }
}
