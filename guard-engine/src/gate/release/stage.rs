//! One policy's say in when events leave: its contract, its checks, its tool calls and its flows.

use std::collections::VecDeque;
use std::time::Instant;

use super::calls::{Calls, Judged};
use super::checks::Checks;
use super::judge::Passed;
use super::reply_flows::ReplyFlows;
use super::texts::{Texts, Withdrawal};
use super::{BegunCalls, Earlier};
use crate::dialect::Effect;
use crate::error::{Breach, Interrupt, ServerFault};
use crate::flows::Input;
use crate::gate::piece::{Key, Piece, Pieces};
use crate::gate::{GateReport, ReplyContext};
use crate::policy::Contract;
use crate::prefetch::Prefetch;

pub(super) struct Stage {
    context: ReplyContext,
    /// It has read the events before this number.
    next_event: u64,
    /// Each pair is an event with token ids, and the last event whose text they may spell.
    ids: VecDeque<(u64, u64)>,
    /// Where the reply proper begins. Earlier events, such as a session's, wait for nothing.
    begins: Option<u64>,
    /// The reply has ended. On a WebSocket, another may follow.
    is_over: bool,
    is_finished: bool,
    has_call: bool,
    texts: Texts,
    calls: Calls,
    checks: Checks,
    flows: Option<Box<ReplyFlows>>,
    text_complete_at: Option<Instant>,
}

impl Stage {
    pub(super) fn new(
        context: &ReplyContext,
        begun: BegunCalls,
        now: Instant,
    ) -> Result<Self, Interrupt> {
        let mut stage = Self {
            checks: Checks::default(),
            flows: None,
            texts: Texts::new(context),
            calls: Calls::new(begun),
            next_event: 0,
            ids: VecDeque::new(),
            begins: (context.generates() && !context.is_socket).then_some(0),
            is_over: false,
            is_finished: false,
            has_call: false,
            text_complete_at: None,
            context: context.clone(),
        };
        if !context.defers_prompt {
            stage.read_prompt(now)?;
        }
        stage.flows = ReplyFlows::new(context, now)?.map(Box::new);
        Ok(stage)
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        number: u64,
        effect: Option<Effect>,
        pieces: Option<&Pieces>,
        now: Instant,
    ) -> Result<Earlier, Interrupt> {
        let mut earlier = Earlier::Stay;
        if effect == Some(Effect::Fails) && self.begins.is_some() && !self.is_over {
            self.abandon()?;
            earlier = Earlier::NeverLeave;
        }
        if effect == Some(Effect::BeginsReply) {
            self.begin(number, now)?;
        }
        // A reload may come so late in a turn that this stage sees only its end, which must wait too.
        if effect == Some(Effect::EndsReply) && self.context.is_socket {
            self.begins.get_or_insert(number);
        }
        if let Some(pieces) = pieces {
            self.texts.has_masks |= pieces.has_masks;
            for piece in &pieces.all {
                self.read(pieces, piece, number, now)?;
            }
            self.texts.end_event(number)?;
        }
        if matches!(effect, Some(Effect::EndsReply | Effect::Fails)) {
            self.end(None, number, now)?;
            self.is_over |= self.context.is_socket;
        }
        self.next_event = number + 1;
        self.tell_flows()?;
        self.texts.submit(&mut self.checks, now)?;
        Ok(earlier)
    }

    /// The body has ended. Its last event waits for the checks, if no earlier one has to.
    pub(super) fn finish(&mut self, now: Instant) -> Result<(), Interrupt> {
        if std::mem::replace(&mut self.is_finished, true) {
            return Ok(());
        }
        self.end(None, self.next_event.saturating_sub(1), now)?;
        self.is_over = true;
        self.tell_flows()?;
        self.texts.submit(&mut self.checks, now)
    }

    /// Takes the answers of checks and workers. Gives the calls that have been judged since the last poll.
    #[inline]
    pub(super) fn poll(&mut self, now: Instant) -> Result<Judged, Interrupt> {
        self.checks.poll(now)?;
        self.texts.poll()?;
        self.calls.poll(&self.context)?;
        let mut calls = self.calls.take_judged();
        if let Some(flows) = &mut self.flows {
            for call in &mut calls.passed {
                if let Some(arguments) = call.arguments.take() {
                    flows.feed(Input::Call { name: call.name.clone(), arguments })?;
                }
            }
            flows.poll(now)?;
        }
        Ok(calls)
    }

    /// The first event that must wait. `approval` is the first that waits for an operator.
    #[inline]
    pub(super) fn barrier(&self, approval: Option<u64>) -> u64 {
        let mut barrier = self.texts.barrier(&self.checks);
        if let Some(reply) = self.begins.filter(|_| self.holds_everything(approval)) {
            barrier = barrier.min(reply);
        }
        barrier = barrier.min(self.calls.barrier().unwrap_or(u64::MAX));
        barrier = barrier.min(approval.unwrap_or(u64::MAX));
        if self.ids.is_empty() {
            return barrier;
        }
        // Ids leave only together with all the text that they may spell.
        let unread = if self.is_over { u64::MAX } else { self.next_event };
        let waiting = self.ids.partition_point(|&(_, last)| last < barrier.min(unread));
        self.ids.get(waiting).map_or(barrier, |&(event, _)| event.min(barrier))
    }

    #[inline]
    pub(super) fn note_released(&mut self, first_waiting: u64) {
        while self.ids.pop_front_if(|(event, _)| *event < first_waiting).is_some() {}
        self.texts.note_released(first_waiting);
    }

    pub(super) fn context(&self) -> &ReplyContext {
        &self.context
    }

    #[inline]
    pub(super) fn next_event(&self) -> u64 {
        self.next_event
    }

    pub(super) fn needs_approval(&self, call: &Passed) -> bool {
        self.context.profile.tools.as_ref().is_some_and(|tools| tools.needs_approval(&call.name))
    }

    pub(super) fn may_begin(&self, approval: Option<u64>) -> bool {
        self.begins.is_none() || !self.holds_everything(approval)
    }

    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        self.awaits_checks() || self.awaits_worker()
    }

    #[inline]
    pub(super) fn awaits_worker(&self) -> bool {
        self.calls.awaits_worker() || self.texts.awaits_worker()
    }

    #[inline]
    pub(super) fn is_judging(&self) -> bool {
        self.calls.awaits_worker()
    }

    pub(super) fn note_reload(&mut self) {
        self.calls.note_reload();
    }

    /// Whether it has nothing under way that a later stage could not take over.
    pub(super) fn is_quiet(&self) -> bool {
        !self.is_awaited() && !self.holds_call()
    }

    #[inline]
    pub(super) fn buffers(&self) -> bool {
        self.context.profile.contract == Contract::Buffer
    }

    pub(super) fn relies_on_session(&self) -> bool {
        self.flows.as_ref().is_some_and(|flows| flows.relies_on_session())
    }

    pub(super) fn has_text(&self) -> bool {
        self.begins.is_some()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.texts.memory()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let flows = self.flows.as_ref().and_then(|flows| flows.deadline());
        self.checks.deadline().into_iter().chain(flows).min()
    }

    pub(super) fn holds_call(&self) -> bool {
        self.calls.barrier().is_some()
    }

    pub(super) fn withdrawals(&self, interrupt: &Interrupt) -> Vec<Withdrawal> {
        self.texts.withdrawals(interrupt, &self.checks)
    }

    pub(super) fn describe(&self, report: &mut GateReport) {
        report.checks.extend(self.checks.results());
        report.escalations.extend(self.flows.iter().flat_map(|flows| flows.escalations()).cloned());
        report.add_findings(self.texts.prompt_leak_finding());
        report.awaits_checks |= self.awaits_checks();
        report.text_complete_at = report.text_complete_at.max(self.text_complete_at);
        report.checks_complete_at = report.checks_complete_at.max(self.checks.complete_at());
    }

    fn awaits_checks(&self) -> bool {
        self.checks.is_awaited() || self.flows.as_ref().is_some_and(|flows| flows.awaits_check())
    }

    fn read_prompt(&mut self, now: Instant) -> Result<(), Interrupt> {
        self.context.defers_prompt = false;
        self.checks.judge_prompt(&self.context, now)?;
        self.texts.index_system_prompt()
    }

    /// Generation has failed, so what waits to be whole never will be. The error itself may leave.
    fn abandon(&mut self) -> Result<(), ServerFault> {
        if self.buffers() && !self.context.is_socket {
            return Err(ServerFault::Reported);
        }
        self.ids.clear();
        self.calls = Calls::default();
        self.texts.abandon();
        Ok(())
    }

    #[inline]
    fn begin(&mut self, number: u64, now: Instant) -> Result<(), Interrupt> {
        self.begins.get_or_insert(number);
        self.is_over = false;
        if self.context.defers_prompt { self.read_prompt(now) } else { Ok(()) }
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
            self.begin(number, now)?;
        }
        self.has_call |= matches!(piece, Piece::CallDelta(..) | Piece::WholeCall(_));
        let context = &self.context;
        let judged = self.calls.judged();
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
            self.text_complete_at = Some(now);
        }
        Ok(())
    }

    /// Ends one choice, or all.
    fn end(&mut self, choice: Option<u64>, number: u64, now: Instant) -> Result<(), Interrupt> {
        let ends = |key: Key| choice.is_none_or(|choice| key.choice == choice);
        self.text_complete_at = Some(now);
        self.calls.close(&self.context, ends)?;
        self.texts.end_answers(ends, number)
    }

    #[inline]
    fn tell_flows(&mut self) -> Result<(), Interrupt> {
        let Some(flows) = &mut self.flows else { return Ok(()) };
        self.texts.news(flows.needs()).into_iter().try_for_each(|input| flows.feed(input))
    }

    #[inline]
    fn holds_everything(&self, approval: Option<u64>) -> bool {
        let is_buffering =
            self.buffers() && (!self.is_over || self.is_awaited() || approval.is_some());
        is_buffering
            || !self.checks.has_passed_prompt()
            || self.flows.as_ref().is_some_and(|flows| flows.holds())
    }
}

impl Prefetch for Stage {
    #[inline]
    fn prefetch(&self) {
        self.texts.prefetch();
    }
}
