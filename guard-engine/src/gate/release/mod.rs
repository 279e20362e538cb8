//! Holds masked events until the contract, the units and the required checks all let them go.
//!
//! Events are numbered as they come. Each of those three names the first event that must still
//! wait, and the events before the earliest of them leave.

mod calls;
mod checks;
mod holds;
mod prompt_leak;
mod reply_flows;
mod sentence;
mod texts;

use std::collections::VecDeque;
use std::time::Instant;

use self::calls::Calls;
pub(crate) use self::checks::CheckResult;
use self::checks::Checks;
pub use self::holds::Hold;
use self::holds::Holds;
pub(crate) use self::reply_flows::FlowState;
use self::reply_flows::ReplyFlows;
use self::texts::Texts;
pub(crate) use self::texts::Withdrawal;
use super::ReplyContext;
use super::piece::{Key, Piece, Pieces};
use super::queue::Queue;
use crate::dialect::{Effect, ProgressMark};
use crate::error::{Breach, Interrupt, ServerFault};
use crate::flows::Input;
use crate::policy::Contract;

pub(super) struct Release {
    context: ReplyContext,
    /// Masked events, each with what it will have told the client.
    held: Queue<ProgressMark>,
    /// The number of the first held event.
    first: u64,
    /// An event with token ids, and the last event whose text they may spell.
    ids: VecDeque<(u64, u64)>,
    /// Where the reply proper begins. Earlier events, such as a session's, wait for nothing.
    begins: Option<u64>,
    is_over: bool,
    has_call: bool,
    texts: Texts,
    calls: Calls,
    holds: Holds,
    checks: Checks,
    flows: Option<Box<ReplyFlows>>,
    unit_complete_at: Option<Instant>,
}

impl Release {
    /// Starts the checks of the prompt. Fails if a required one cannot be had.
    pub(super) fn new(context: &ReplyContext, now: Instant) -> Result<Self, Interrupt> {
        Ok(Self {
            checks: Checks::new(context, now)?,
            flows: ReplyFlows::new(context, now)?.map(Box::new),
            texts: Texts::new(context)?,
            calls: Calls::default(),
            holds: Holds::default(),
            held: Queue::new(),
            first: 0,
            ids: VecDeque::new(),
            begins: (context.generates() && !context.is_socket).then_some(0),
            is_over: false,
            has_call: false,
            unit_complete_at: None,
            context: context.clone(),
        })
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        marks: impl IntoIterator<Item = ProgressMark>,
        effect: Option<Effect>,
        pieces: Option<&Pieces>,
        now: Instant,
    ) -> Result<(), Interrupt> {
        let number = self.first + self.held.len() as u64;
        if effect == Some(Effect::Fails) && self.begins.is_some() && !self.is_over {
            self.abandon()?;
        }
        if effect == Some(Effect::BeginsReply) {
            self.begin(number);
        }
        if let Some(pieces) = pieces {
            for piece in &pieces.all {
                self.read(pieces, piece, number, now)?;
            }
            self.texts.end_event(number)?;
        }
        if matches!(effect, Some(Effect::EndsReply | Effect::Fails)) {
            self.end(None, number, now)?;
        }
        self.is_over |=
            self.context.is_socket && matches!(effect, Some(Effect::EndsReply | Effect::Fails));
        self.held.push(bytes, marks, effect);
        self.pass_on(now)?;
        self.texts.submit(&mut self.checks, now)?;
        let limit = self.context.policy.limits.event;
        if self.size() > limit
            && self.context.profile.contract != Contract::Buffer
            && self.held.len() > 1
        {
            return Err(ServerFault::EventTooLarge(limit).into());
        }
        Ok(())
    }

    /// The body has ended. Its last event waits for the checks, if no earlier one has to.
    pub(super) fn finish(&mut self, now: Instant) -> Result<(), Interrupt> {
        self.end(None, (self.first + self.held.len() as u64).saturating_sub(1), now)?;
        self.is_over = true;
        self.unit_complete_at = Some(now);
        self.pass_on(now)?;
        self.texts.submit(&mut self.checks, now)
    }

    /// Takes the checks' answers, and gives each event that may now leave.
    pub(super) fn poll(
        &mut self,
        now: Instant,
        mut leave: impl FnMut(&[u8], &[ProgressMark], Option<Effect>),
    ) -> Result<(), Interrupt> {
        self.checks.poll(now)?;
        // Also what was read before an error, since that may have completed a call.
        self.pass_on(now)?;
        self.flows.as_mut().map_or(Ok(()), |flows| flows.poll(now))?;
        self.holds.poll(now)?;
        let barrier = self.barrier();
        while let Some((bytes, marks, effect)) = self.held.front().filter(|_| self.first < barrier)
        {
            leave(bytes, marks, effect);
            self.held.pop();
            self.first += 1;
        }
        while self.ids.pop_front_if(|(event, _)| *event < self.first).is_some() {}
        self.texts.note_released(self.first);
        Ok(())
    }

    /// Whether the status line may leave.
    pub(super) fn may_begin(&self) -> bool {
        self.begins.is_none() || !self.holds_everything()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Whether a required check has yet to answer.
    pub(super) fn awaits_checks(&self) -> bool {
        self.checks.is_awaited() || self.flows.as_ref().is_some_and(|flows| flows.awaits_check())
    }

    pub(super) fn relies_on_session(&self) -> bool {
        self.flows.as_ref().is_some_and(|flows| flows.relies_on_session())
    }

    /// Whether the server runs so far ahead of the checks that it should wait for them.
    pub(super) fn is_backed_up(&self) -> bool {
        self.size() > BACKLOG
            && self.context.profile.contract != Contract::Buffer
            && self.awaits_checks()
    }

    pub(super) fn has_text(&self) -> bool {
        self.begins.is_some()
    }

    pub(super) fn memory(&self) -> usize {
        self.size() + self.texts.size()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let flows = self.flows.as_ref().and_then(|own| own.deadline());
        [self.checks.deadline(), self.holds.deadline(), flows].into_iter().flatten().min()
    }

    pub(super) fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.open()
    }

    /// Whether a tool call waits to be whole or to be approved.
    pub(super) fn holds_call(&self) -> bool {
        self.calls.barrier().or(self.holds.barrier()).is_some()
    }

    pub(super) fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        self.holds.decide(hold, approves, now)
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = ProgressMark> {
        self.held.parts().iter().copied()
    }

    pub(super) fn withdrawals(&self, interrupt: &Interrupt) -> Vec<Withdrawal> {
        self.texts.withdrawals(interrupt, &self.checks)
    }

    pub(super) fn describe(&self, report: &mut super::GateReport) {
        report.checks.extend(self.checks.results());
        report.escalations.extend(self.flows.iter().flat_map(|own| own.escalations()).cloned());
        report.findings.extend(self.texts.prompt_leak_finding());
        report.unit_complete_at = report.unit_complete_at.max(self.unit_complete_at);
        report.checks_complete_at = report.checks_complete_at.max(self.checks.complete_at());
    }

    /// Generation has failed, so what waits to be whole never will be. The error itself may leave.
    fn abandon(&mut self) -> Result<(), ServerFault> {
        if self.context.profile.contract == Contract::Buffer && !self.context.is_socket {
            return Err(ServerFault::Reported);
        }
        self.first += self.held.len() as u64;
        self.held.clear();
        (self.ids, self.calls, self.holds) = Default::default();
        self.texts.abandon();
        Ok(())
    }

    fn begin(&mut self, number: u64) {
        self.begins.get_or_insert(number);
        self.is_over = false;
    }

    #[inline]
    fn read(
        &mut self,
        pieces: &Pieces,
        piece: &Piece,
        number: u64,
        now: Instant,
    ) -> Result<(), Interrupt> {
        // A WebSocket's session has complete strings of its own, which are no part of a reply.
        if !matches!(piece, Piece::Text(key, _) if key.is_whole && !key.kind.is_generated()) {
            self.begin(number);
        }
        self.has_call |= matches!(piece, Piece::CallDelta(..) | Piece::WholeCall(_));
        let (context, judged) = (&self.context, self.calls.judged());
        match piece {
            Piece::Text(key, text) if key.is_whole => {
                self.texts.whole(*key, pieces.get(text), number)?
            }
            Piece::Text(key, text) => self.texts.append(*key, pieces.get(text), number)?,
            Piece::CallDelta(key, call) => {
                self.calls.append(context, *key, &pieces.call(call), number)?
            }
            Piece::WholeCall(call) => self.calls.whole(context, &pieces.call(call), number)?,
            Piece::Ids { lookahead } => self.ids.push_back((number, number + lookahead)),
            Piece::EndOfItem(item) => self.calls.close(context, |key| key.item == *item)?,
            Piece::EndOfChoice(_) if !self.has_call && self.texts.lacks_json() => {
                return Err(Breach::JsonSyntax.into());
            }
            Piece::EndOfChoice(choice) => self.end(Some(*choice), number, now)?,
        }
        if self.calls.judged() > judged {
            self.unit_complete_at = Some(now);
        }
        Ok(())
    }

    /// Ends one choice, or all.
    fn end(&mut self, choice: Option<u64>, number: u64, now: Instant) -> Result<(), Interrupt> {
        let ends = |key: Key| choice.is_none_or(|choice| key.choice == choice);
        self.unit_complete_at = Some(now);
        self.calls.close(&self.context, ends)?;
        self.texts.end_answers(ends, number)
    }

    /// Tells flows and operators what is new.
    #[inline]
    fn pass_on(&mut self, now: Instant) -> Result<(), Interrupt> {
        if self.flows.is_none() && !self.calls.has_passed() {
            return Ok(());
        }
        let calls = self.calls.take_passed();
        calls.iter().for_each(|call| self.holds.consider(&self.context, call, now));
        let Some(flows) = &mut self.flows else { return Ok(()) };
        let mut inputs = self.texts.news(flows.needs());
        let calls = calls.into_iter().filter(|_| flows.needs().calls);
        inputs.extend(calls.map(|call| Input::Call { name: call.name, arguments: call.arguments }));
        inputs.into_iter().try_for_each(|input| flows.feed(input))
    }

    fn holds_everything(&self) -> bool {
        let is_buffering = self.context.profile.contract == Contract::Buffer
            && (!self.is_over || self.checks.is_awaited() || self.holds.barrier().is_some());
        is_buffering
            || !self.checks.has_passed_prompt()
            || self.flows.as_ref().is_some_and(|own| own.holds())
    }

    fn barrier(&self) -> u64 {
        let mut barrier = self.texts.barrier(&self.checks);
        if let Some(reply) = self.begins.filter(|_| self.holds_everything()) {
            barrier = barrier.min(reply);
        }
        barrier = barrier.min(self.calls.barrier().unwrap_or(u64::MAX));
        barrier = barrier.min(self.holds.barrier().unwrap_or(u64::MAX));
        if self.ids.is_empty() {
            return barrier;
        }
        // Ids leave only together with all the text that they may spell.
        let unread = if self.is_over { u64::MAX } else { self.first + self.held.len() as u64 };
        let waiting = self.ids.partition_point(|&(_, last)| last < barrier.min(unread));
        self.ids.get(waiting).map_or(barrier, |&(event, _)| event.min(barrier))
    }

    /// The memory that the held events take.
    #[inline]
    fn size(&self) -> usize {
        self.held.size() + self.held.len() * EVENT_OVERHEAD
    }
}

/// What the queue and the texts keep for each event besides its bytes.
const EVENT_OVERHEAD: usize = 40;
/// About a thousand tokens.
const BACKLOG: usize = 256 * 1024;
