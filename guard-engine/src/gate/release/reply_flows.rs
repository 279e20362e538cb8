//! Lets a conversation's flows follow its reply.

use std::time::Instant;

use crate::check::{Inquiry, Subject, Verdict};
use crate::error::Interrupt;
use crate::flows::{Dialogue, Escalation, Input, Needs};
use crate::gate::ReplyContext;
use crate::policy::{FlowConfig, VerdictSettings};

/// Where a request has left its flows.
#[derive(Clone)]
pub(crate) struct FlowState {
    pub(crate) dialogue: Dialogue,
    /// When the caller's token expires.
    pub(crate) expires: Option<Instant>,
    pub(crate) config: FlowConfig,
}

pub(super) struct ReplyFlows {
    flow_state: FlowState,
    context: ReplyContext,
    /// The check of the prompt, with its deadline.
    inquiry: Option<(Box<dyn Inquiry>, Instant)>,
    has_ended: bool,
}

impl ReplyFlows {
    pub(super) fn new(context: &ReplyContext, now: Instant) -> Result<Option<Self>, Interrupt> {
        let Some(flow_state) =
            context.flow_state.as_deref().filter(|state| state.config.follow_replies())
        else {
            return Ok(None);
        };
        let mut reply_flows = Self {
            flow_state: flow_state.clone(),
            context: context.clone(),
            inquiry: None,
            has_ended: false,
        };
        reply_flows.poll(now).map(|()| Some(reply_flows))
    }

    pub(super) fn needs(&self) -> &Needs {
        &self.flow_state.config.flows.needs
    }

    pub(super) fn feed(&mut self, input: Input) -> Result<(), Interrupt> {
        let fed = self.flow_state.dialogue.feed(input).map_err(Interrupt::Flows);
        self.end_unless(fed)
    }

    /// Runs before anything is released.
    pub(super) fn poll(&mut self, now: Instant) -> Result<(), Interrupt> {
        let checked = self.check(now).and_then(|()| match self.flow_state.expires {
            Some(end) if end <= now && self.relies_on_session() => Err(Interrupt::Expired),
            _ => Ok(()),
        });
        self.end_unless(checked)
    }

    /// Whether nothing may leave for now.
    pub(super) fn holds(&self) -> bool {
        self.has_ended || self.awaits_check()
    }

    pub(super) fn awaits_check(&self) -> bool {
        self.flow_state.dialogue.awaits_check()
    }

    pub(super) fn relies_on_session(&self) -> bool {
        self.flow_state.expires.is_some() && self.flow_state.dialogue.has_read_session()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.inquiry.as_ref().map(|(_, due)| *due)
    }

    pub(super) fn escalations(&self) -> &[Escalation] {
        &self.flow_state.dialogue.decision().escalations
    }

    fn check(&mut self, now: Instant) -> Result<(), Interrupt> {
        if !self.awaits_check() {
            return Ok(());
        }
        let unanswered =
            |refuses| Interrupt::Unanswered { check: VerdictSettings::CHECK.to_owned(), refuses };
        let (inquiry, due) = match &mut self.inquiry {
            Some(open) => open,
            none => {
                let ReplyContext { host, policy, conversation, waker, .. } = &self.context;
                let inquiry = host
                    .check(VerdictSettings::CHECK)
                    .and_then(|check| check.open(policy, &conversation.turns, waker));
                let mut inquiry = inquiry.ok_or_else(|| unanswered(false))?;
                inquiry.judge_prompt();
                none.insert((inquiry, now + self.flow_state.config.timeout))
            }
        };
        let (is_unsafe, categories) = match inquiry.poll() {
            _ if *due <= now => return Err(unanswered(self.flow_state.config.silence_refuses)),
            None => return Ok(()),
            Some((Subject::Prompt, Verdict::Pass(categories))) => (false, categories),
            Some((Subject::Prompt, Verdict::Fail(categories))) => (true, categories),
            Some(_) => return Err(unanswered(false)),
        };
        self.inquiry = None;
        self.flow_state.dialogue.give_verdict(is_unsafe, &categories).map_err(Interrupt::Flows)
    }

    fn end_unless(&mut self, result: Result<(), Interrupt>) -> Result<(), Interrupt> {
        let result =
            Interrupt::by_flows(self.flow_state.dialogue.decision(), &self.context.profile)
                .and(result);
        self.has_ended |= result.is_err();
        result
    }
}
