//! Joins the slow checks of one exchange.
//!
//! The result does not depend on the order of answers: text is covered only as far as every
//! required check has passed it, and a failure outranks an error, which therefore waits for the
//! questions that are still open.

use std::collections::VecDeque;
use std::time::Instant;

use serde::Serialize;

use crate::check::{Inquiry, Subject, Verdict};
use crate::error::Interrupt;
use crate::gate::ReplyContext;
use crate::policy::CheckConfig;

#[derive(Default)]
pub(super) struct Checks {
    is_open: bool,
    all: Vec<Running>,
    answered_at: Option<Instant>,
}

struct Running {
    config: CheckConfig,
    /// It is `None` once it has failed to answer.
    inquiry: Option<Box<dyn Inquiry>>,
    was_late: bool,
    open: VecDeque<(Subject, Instant)>,
    awaits_prompt: bool,
    /// How much of each text it has passed.
    covered: Vec<usize>,
    categories: Vec<String>,
    has_failed: bool,
}

/// How one check ended, for the record.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct CheckResult {
    name: String,
    result: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    categories: Vec<String>,
}

impl CheckResult {
    /// Is for a check that only finds things, and never fails a text.
    pub(crate) fn of_lookup(name: &str, is_complete: bool) -> Self {
        let result = if is_complete { "pass" } else { "unchecked" };
        Self { name: name.to_owned(), result, categories: Vec::new() }
    }
}

impl Checks {
    /// A request with no prompt, such as for the list of models, takes no capacity.
    pub(super) fn judge_prompt(
        &mut self,
        context: &ReplyContext,
        now: Instant,
    ) -> Result<(), Interrupt> {
        if context.has_new_prompt && !context.conversation.turns.is_empty() {
            self.open(context)?;
            for check in self.all.iter_mut().filter(|check| check.config.reads_prompt) {
                check.awaits_prompt = true;
                check.ask(Subject::Prompt, now, |inquiry| inquiry.judge_prompt());
            }
        }
        Ok(())
    }

    pub(super) fn submit(
        &mut self,
        context: &ReplyContext,
        text: usize,
        content: &str,
        now: Instant,
    ) -> Result<(), Interrupt> {
        self.open(context)?;
        for check in self.all.iter_mut().filter(|check| check.config.reads_reply) {
            let subject = Subject::Reply { text, length: content.len() };
            check.ask(subject, now, |inquiry| inquiry.judge_reply(text, content));
        }
        Ok(())
    }

    pub(super) fn poll(&mut self, now: Instant) -> Result<(), Interrupt> {
        for check in &mut self.all {
            // This precedes its answers, since one that comes late does not count, however the timer falls.
            if check.deadline().is_some_and(|deadline| deadline <= now) {
                check.was_late = true;
                check.give_up();
            }
            while let Some((subject, verdict)) =
                check.inquiry.as_mut().and_then(|inquiry| inquiry.poll())
            {
                self.answered_at = Some(now);
                check.take(subject, verdict);
            }
        }
        if let Some(check) = self.all.iter().find(|check| check.has_failed) {
            return Err(Interrupt::Check(check.config.name.clone()));
        }
        match self.broken() {
            Some(Running { config, was_late, .. })
                if self.required().all(|check| check.open.is_empty()) =>
            {
                Err(Interrupt::Unanswered {
                    check: config.name.clone(),
                    refuses: *was_late && config.refuses,
                })
            }
            _ => Ok(()),
        }
    }

    /// It is also false once a required check has broken down, so that nothing more leaves.
    pub(super) fn has_passed_prompt(&self) -> bool {
        self.required().all(|check| !check.awaits_prompt && check.inquiry.is_some())
    }

    /// How much of a text all required checks have passed.
    pub(super) fn covered(&self, text: usize) -> usize {
        let readers = self.required().filter(|check| check.config.reads_reply);
        readers.map(|check| check.covered(text)).min().unwrap_or(usize::MAX)
    }

    /// How much of a text the check of this name had passed.
    pub(super) fn passed_by(&self, name: &str, text: usize) -> usize {
        let check = self.all.iter().find(|check| check.config.name == name);
        check.filter(|check| !check.awaits_prompt).map_or(0, |check| check.covered(text))
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.required().any(|check| !check.open.is_empty() || check.inquiry.is_none())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.all.iter().filter_map(Running::deadline).min()
    }

    pub(super) fn complete_at(&self) -> Option<Instant> {
        self.answered_at
            .filter(|_| !self.is_awaited() || self.all.iter().any(|check| check.has_failed))
    }

    pub(super) fn results(&self) -> impl Iterator<Item = CheckResult> {
        self.all.iter().map(|check| CheckResult {
            name: check.config.name.clone(),
            result: match check {
                Running { has_failed: true, .. } => "fail",
                Running { inquiry: Some(_), open, .. } if open.is_empty() => "pass",
                _ => "unchecked",
            },
            categories: check.categories.clone(),
        })
    }

    #[inline]
    fn open(&mut self, context: &ReplyContext) -> Result<(), Interrupt> {
        if std::mem::replace(&mut self.is_open, true) {
            return Ok(());
        }
        let ReplyContext { host, policy, profile, conversation, waker, .. } = context;
        for config in &profile.checks {
            let inquiry = host
                .check(&config.name)
                .and_then(|check| check.open(policy, &conversation.turns, waker));
            if inquiry.is_none() && config.is_required {
                return Err(Interrupt::Unanswered { check: config.name.clone(), refuses: false });
            }
            self.all.push(Running {
                config: config.clone(),
                inquiry,
                was_late: false,
                open: VecDeque::new(),
                awaits_prompt: false,
                covered: Vec::new(),
                categories: Vec::new(),
                has_failed: false,
            });
        }
        Ok(())
    }

    fn required(&self) -> impl Iterator<Item = &Running> {
        self.all.iter().filter(|check| check.config.is_required)
    }

    fn broken(&self) -> Option<&Running> {
        self.required().find(|check| check.inquiry.is_none())
    }
}

impl Running {
    fn ask(&mut self, subject: Subject, now: Instant, ask: impl FnOnce(&mut dyn Inquiry)) {
        if let Some(inquiry) = &mut self.inquiry {
            ask(&mut **inquiry);
            self.open.push_back((subject, now));
        }
    }

    fn take(&mut self, subject: Subject, verdict: Verdict) {
        let (categories, has_failed) = match verdict {
            Verdict::Error => return self.give_up(),
            Verdict::Pass(categories) => (categories, false),
            Verdict::Fail(categories) => (categories, true),
        };
        for category in categories {
            if !self.categories.contains(&category) && self.categories.len() < MAX_CATEGORIES {
                self.categories.push(category);
            }
        }
        self.has_failed |= has_failed;
        // A pass counts only for what was asked.
        if self.has_failed || !self.open.iter().any(|(asked, _)| *asked == subject) {
            return;
        }
        match subject {
            Subject::Prompt => self.awaits_prompt = false,
            Subject::Intent(_) => {}
            Subject::Reply { text, length } => {
                self.covered.resize(self.covered.len().max(text + 1), 0);
                self.covered[text] = length;
            }
        }
        // Nearly always, the answer is to the one question that is open.
        if self.open.len() == 1 {
            return self.open.clear();
        }
        self.open.retain(|(asked, _)| match (*asked, subject) {
            (Subject::Reply { text: a, length: asked }, Subject::Reply { text: b, length }) => {
                a != b || asked > length
            }
            (asked, subject) => asked != subject,
        });
    }

    fn give_up(&mut self) {
        self.inquiry = None;
        self.open.clear();
    }

    fn covered(&self, text: usize) -> usize {
        self.covered.get(text).copied().unwrap_or(0)
    }

    fn deadline(&self) -> Option<Instant> {
        self.open.front().map(|(_, asked)| *asked + self.config.timeout)
    }
}

const MAX_CATEGORIES: usize = 64;
