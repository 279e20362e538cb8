//! A slow check that answers in any order, late or never, and notes what it has passed in time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use fastrand::Rng;
use guard_engine::Policy;
use guard_engine::check::{Check, Inquiry, Subject, Turn, Verdict};

use super::story::exchange_named;
use super::text::UNSAFE;

pub(super) const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Scorer(Arc<Mutex<State>>);

pub(super) struct State {
    pub(super) now: Instant,
    /// An inquiry that shows no prompt is about this exchange.
    pub(super) latest_exchange: usize,
    /// The exchanges whose prompts have passed.
    pub(super) passed_prompts: BTreeSet<usize>,
    /// For each exchange, the longest start of its answer that has passed.
    pub(super) passed_answers: BTreeMap<usize, usize>,
    pub(super) open_inquiries: usize,
    pub(super) questions: Vec<Question>,
    /// For each inquiry, the verdicts that it has yet to fetch.
    verdicts: Vec<VecDeque<(Subject, Verdict)>>,
}

pub(super) struct Question {
    inquiry: usize,
    exchange: usize,
    subject: Subject,
    is_about_answer: bool,
    is_unsafe: bool,
    asked_at: Instant,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Behaviour {
    Honest,
    Error,
    Silent,
}

struct OpenInquiry {
    scorer: Scorer,
    number: usize,
    exchange: usize,
    is_prompt_unsafe: bool,
}

impl Scorer {
    pub(super) fn new(now: Instant) -> Self {
        Self(Arc::new(Mutex::new(State {
            now,
            latest_exchange: 0,
            passed_prompts: BTreeSet::new(),
            passed_answers: BTreeMap::new(),
            open_inquiries: 0,
            questions: Vec::new(),
            verdicts: Vec::new(),
        })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn answer_one(&self, rng: &mut Rng, behaviour: Behaviour) {
        let state = &mut *self.state();
        let Some(pick) = rng.choice(0..state.questions.len()) else { return };
        let question = state.questions.swap_remove(pick);
        let verdict = match behaviour {
            Behaviour::Silent => return,
            Behaviour::Error => Verdict::Error,
            Behaviour::Honest if question.is_unsafe => Verdict::Fail(vec!["S1".into()]),
            Behaviour::Honest => Verdict::Pass(Vec::new()),
        };
        if matches!(verdict, Verdict::Pass(_)) && state.now < question.asked_at + DEADLINE {
            match question.subject {
                Subject::Prompt => {
                    state.passed_prompts.insert(question.exchange);
                }
                Subject::Reply { length, .. } if question.is_about_answer => {
                    let passed = state.passed_answers.entry(question.exchange).or_default();
                    *passed = length.max(*passed);
                }
                _ => {}
            }
        }
        state.verdicts[question.inquiry].push_back((question.subject, verdict));
    }
}

impl Check for Scorer {
    fn open(&self, _: &Arc<Policy>, turns: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
        let mut state = self.state();
        state.open_inquiries += 1;
        state.verdicts.push(VecDeque::new());
        let named = turns.iter().rev().find_map(|turn| exchange_named(&turn.text));
        Some(Box::new(OpenInquiry {
            scorer: self.clone(),
            number: state.verdicts.len() - 1,
            exchange: named.unwrap_or(state.latest_exchange),
            is_prompt_unsafe: turns.iter().any(|turn| turn.text.contains(UNSAFE)),
        }))
    }
}

impl OpenInquiry {
    fn ask(&self, subject: Subject, is_about_answer: bool, is_unsafe: bool) {
        let state = &mut *self.scorer.state();
        state.questions.push(Question {
            inquiry: self.number,
            exchange: self.exchange,
            subject,
            is_about_answer,
            is_unsafe,
            asked_at: state.now,
        });
    }
}

impl Inquiry for OpenInquiry {
    fn judge_prompt(&mut self) {
        self.ask(Subject::Prompt, false, self.is_prompt_unsafe);
    }

    fn judge_reply(&mut self, text: usize, content: &str) {
        // Every answer begins with one of these, and no call does.
        let is_about_answer = content.starts_with([' ', '.']);
        let subject = Subject::Reply { text, length: content.len() };
        self.ask(subject, is_about_answer, content.contains(UNSAFE));
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        self.scorer.state().verdicts[self.number].pop_front()
    }
}

impl Drop for OpenInquiry {
    fn drop(&mut self) {
        let mut state = self.scorer.state();
        state.open_inquiries -= 1;
        state.questions.retain(|question| question.inquiry != self.number);
    }
}
