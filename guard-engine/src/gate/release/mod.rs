//! Says when a masked event may leave.
//!
//! Each policy that a reply has met has a [`Stage`], with its contract, its checks and its rules
//! for tool calls. Every stage names the first event that must still wait, and so do the calls that
//! wait for an operator. The events before the earliest of those leave.

mod begun_calls;
mod calls;
mod checks;
mod dropped;
mod holds;
mod judge;
mod prompt_leak;
mod reply_flows;
mod sentence;
mod stage;
mod texts;

use std::time::Instant;

pub(super) use self::begun_calls::BegunCalls;
pub(crate) use self::checks::CheckResult;
use self::dropped::DroppedCalls;
pub use self::holds::Hold;
use self::holds::Holds;
pub(crate) use self::reply_flows::FlowState;
use self::stage::Stage;
use self::texts::Withdrawal;
use super::piece::Pieces;
use super::{GateReport, ReplyContext};
use crate::dialect::Effect;
use crate::error::{Interrupt, ServerFault};
use crate::prefetch::{self, Prefetch};
use crate::wire::frames::Framing;

#[derive(Default)]
pub(super) struct Release {
    /// The oldest comes first.
    stages: Vec<Stage>,
    holds: Holds,
    dropped: Option<Box<DroppedCalls>>,
    /// The ids of the calls that a stage has passed.
    passed: Vec<String>,
    /// What the stages that have been dropped had found.
    retired: GateReport,
}

/// What an event means for those before it that still wait.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Earlier {
    Stay,
    /// Generation has failed, so what waits to be whole never will be.
    NeverLeave,
}

impl Release {
    pub(super) const MAX_STAGES: usize = 64;

    /// Starts the checks of the prompt, and fails if a required one cannot be had. The calls that
    /// have `begun` stay with the stages that are there.
    pub(super) fn add_stage(
        &mut self,
        context: &ReplyContext,
        begun: BegunCalls,
        now: Instant,
    ) -> Result<(), Interrupt> {
        let previewed = self.stages.iter().map(Stage::next_event).max().unwrap_or(0);
        // The new stage reads all that waits, so it can take over from any but the first.
        if self.stages.len() > 1 && !self.holds.is_waiting() {
            for stage in self.stages.extract_if(1.., |stage| stage.is_quiet()) {
                stage.describe(&mut self.retired);
            }
        }
        if self.stages.len() > Self::MAX_STAGES {
            return Err(ServerFault::TooManyRevisions(Self::MAX_STAGES).into());
        }
        self.stages.reserve_exact(1);
        self.stages.push(Stage::new(context, begun.before(previewed), now)?);
        Ok(())
    }

    /// After a reload the events that wait come again, and only the new stage reads them.
    #[inline]
    pub(super) fn push(
        &mut self,
        number: u64,
        effect: Option<Effect>,
        pieces: Option<&Pieces>,
        now: Instant,
    ) -> Result<Earlier, Interrupt> {
        let mut earlier = Earlier::Stay;
        for stage in self.stages.iter_mut().filter(|stage| stage.next_event() <= number) {
            if stage.push(number, effect, pieces, now)? == Earlier::NeverLeave {
                earlier = Earlier::NeverLeave;
                self.holds = Holds::default();
            }
        }
        Ok(earlier)
    }

    /// The body has ended, and every event has been pushed.
    pub(super) fn finish(&mut self, now: Instant) -> Result<(), Interrupt> {
        self.stages.iter_mut().try_for_each(|stage| stage.finish(now))
    }

    /// Takes the answers of checks and workers, and gives the first event that must still wait.
    #[inline]
    pub(super) fn poll(&mut self, now: Instant) -> Result<u64, Interrupt> {
        for index in 0..self.stages.len() {
            let judged = self.stages[index].poll(now)?;
            for call in judged.dropped {
                self.dropped.get_or_insert_default().add(call)?;
            }
            for call in judged.passed {
                self.passed.push(call.id.clone());
                // An operator is asked once, by the first policy that wants it.
                if self.stages[..=index].iter().position(|stage| stage.needs_approval(&call))
                    == Some(index)
                {
                    self.holds.add(self.stages[index].context(), call, now);
                }
            }
        }
        while let Some(call) = self.holds.poll(now)? {
            self.dropped.get_or_insert_default().add(call)?;
        }
        let approval = self.holds.barrier();
        let barriers = self.stages.iter().map(|stage| stage.barrier(approval));
        Ok(barriers.min().unwrap_or(u64::MAX))
    }

    /// Gives what leaves in the place of an event or a document, once a call has been dropped.
    #[inline]
    pub(super) fn without_dropped_calls(
        &mut self,
        number: u64,
        bytes: &[u8],
        framing: Option<Framing>,
    ) -> Result<Option<Vec<u8>>, Interrupt> {
        let Some(dropped) = &mut self.dropped else { return Ok(None) };
        let is_kept = |id: &String| id.is_empty() || dropped.calls.iter().all(|it| it.id != *id);
        let has_other_calls = self.passed.iter().any(is_kept);
        dropped.filter(number, bytes, framing, has_other_calls).map(Some)
    }

    /// Keeps what the stages have found, and lets all events go from now on.
    pub(super) fn retire(&mut self) {
        for stage in self.stages.drain(..) {
            stage.describe(&mut self.retired);
        }
        self.holds = Holds::default();
    }

    /// The events before this number have left.
    #[inline]
    pub(super) fn note_released(&mut self, first_waiting: u64) {
        for stage in &mut self.stages {
            stage.note_released(first_waiting);
        }
    }

    /// Whether the status line may leave.
    pub(super) fn may_begin(&self) -> bool {
        self.stages.iter().all(|stage| stage.may_begin(self.holds.barrier()))
    }

    /// Whether a required check or a worker has yet to answer.
    pub(super) fn is_awaited(&self) -> bool {
        self.stages.iter().any(Stage::is_awaited)
    }

    pub(super) fn awaits_worker(&self) -> bool {
        self.stages.iter().any(Stage::awaits_worker)
    }

    #[inline]
    pub(super) fn is_judging(&self) -> bool {
        self.stages.iter().any(Stage::is_judging)
    }

    /// A reload may have changed how the rest of the reply is masked.
    pub(super) fn note_reload(&mut self) {
        for stage in &mut self.stages {
            stage.note_reload();
        }
    }

    /// Whether events pile up for want of an answer, and not by the contract.
    #[inline]
    pub(super) fn is_slow(&self) -> bool {
        !self.buffers() && self.is_awaited()
    }

    /// Whether a contract holds the whole reply.
    #[inline]
    pub(super) fn buffers(&self) -> bool {
        self.stages.iter().any(Stage::buffers)
    }

    pub(super) fn relies_on_session(&self) -> bool {
        self.stages.iter().any(Stage::relies_on_session)
    }

    pub(super) fn has_text(&self) -> bool {
        self.stages.iter().any(Stage::has_text)
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.stages.iter().map(Stage::memory).sum::<usize>() + self.holds.memory()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.stages.iter().filter_map(Stage::deadline).chain(self.holds.deadline()).min()
    }

    pub(super) fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.open()
    }

    /// Whether a tool call waits to be whole, to be judged or to be approved.
    pub(super) fn holds_call(&self) -> bool {
        self.holds.is_waiting() || self.stages.iter().any(Stage::holds_call)
    }

    pub(super) fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        self.holds.decide(hold, approves, now)
    }

    pub(super) fn withdrawals(&self, interrupt: &Interrupt) -> Vec<Withdrawal> {
        let mut all = self.stages.iter().map(|stage| stage.withdrawals(interrupt));
        all.find(|withdrawals| !withdrawals.is_empty()).unwrap_or_default()
    }

    pub(super) fn describe(&self, report: &mut GateReport) {
        report.add_findings(self.retired.findings.iter().cloned());
        report.checks.extend(self.retired.checks.iter().cloned());
        report.escalations.extend(self.retired.escalations.iter().cloned());
        let dropped = self.dropped.iter().filter(|dropped| !dropped.has_failed);
        report.dropped_calls.extend(dropped.flat_map(|dropped| &dropped.calls).cloned());
        for stage in &self.stages {
            stage.describe(report);
        }
    }
}

impl Prefetch for Release {
    #[inline]
    fn prefetch(&self) {
        prefetch::first(&self.stages);
    }
}
