//! Lets a conversation's flows follow its reply.

use std::time::Instant;

use crate::check::{Inquiry, Subject, Verdict};
use crate::error::Interrupt;
use crate::flows::{Dialogue, Escalation, Input, Needs};
use crate::gate::Terms;
use crate::policy::{FlowTerms, VerdictSettings};

/// Where a request has left its flows.
#[derive(Clone)]
pub(crate) struct Course {
    pub(crate) dialogue: Dialogue,
    /// When the caller's token does.
    pub(crate) expires: Option<Instant>,
    pub(crate) terms: FlowTerms,
}

pub(super) struct Following {
    course: Course,
    terms: Terms,
    /// The check of the prompt, with its deadline.
    inquiry: Option<(Box<dyn Inquiry>, Instant)>,
    has_ended: bool,
}

impl Following {
    pub(super) fn new(terms: &Terms, now: Instant) -> Result<Option<Self>, Interrupt> {
        let Some(course) = terms.course.as_deref().filter(|own| own.terms.follow_replies()) else {
            return Ok(None);
        };
        let mut following =
            Self { course: course.clone(), terms: terms.clone(), inquiry: None, has_ended: false };
        following.poll(now).map(|()| Some(following))
    }

    pub(super) fn needs(&self) -> &Needs {
        &self.course.terms.flows.needs
    }

    pub(super) fn feed(&mut self, input: Input) -> Result<(), Interrupt> {
        let fed = self.course.dialogue.feed(input).map_err(Interrupt::Flows);
        self.end_unless(fed)
    }

    /// Runs before anything is released.
    pub(super) fn poll(&mut self, now: Instant) -> Result<(), Interrupt> {
        let checked = self.check(now).and_then(|()| match self.course.expires {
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
        self.course.dialogue.awaits_check()
    }

    pub(super) fn relies_on_session(&self) -> bool {
        self.course.expires.is_some() && self.course.dialogue.has_read_session()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.inquiry.as_ref().map(|(_, due)| *due)
    }

    pub(super) fn escalations(&self) -> &[Escalation] {
        &self.course.dialogue.decision().escalations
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
                let Terms { host, policy, conversation, waker, .. } = &self.terms;
                let inquiry = host
                    .check(VerdictSettings::CHECK)
                    .and_then(|check| check.open(policy, &conversation.turns, waker));
                let mut inquiry = inquiry.ok_or_else(|| unanswered(false))?;
                inquiry.judge_prompt();
                none.insert((inquiry, now + self.course.terms.patience))
            }
        };
        let (is_unsafe, categories) = match inquiry.poll() {
            _ if *due <= now => return Err(unanswered(self.course.terms.silence_refuses)),
            None => return Ok(()),
            Some((Subject::Prompt, Verdict::Pass(categories))) => (false, categories),
            Some((Subject::Prompt, Verdict::Fail(categories))) => (true, categories),
            Some(_) => return Err(unanswered(false)),
        };
        self.inquiry = None;
        self.course.dialogue.give_verdict(is_unsafe, &categories).map_err(Interrupt::Flows)
    }

    fn end_unless(&mut self, result: Result<(), Interrupt>) -> Result<(), Interrupt> {
        let result =
            Interrupt::by_flows(self.course.dialogue.decision(), &self.terms.profile).and(result);
        self.has_ended |= result.is_err();
        result
    }
}
