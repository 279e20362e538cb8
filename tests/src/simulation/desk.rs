//! A slow check that answers in any order, late or never, and keeps its own account of what it has
//! passed in time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use fastrand::Rng;
use guard_engine::Policy;
use guard_engine::check::{Check, Inquiry, Subject, Turn, Verdict};

use super::story::UNSAFE;

pub(super) const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Desk(Arc<Mutex<Books>>);

pub(super) struct Books {
    pub(super) now: Instant,
    pub(super) has_passed_prompt: bool,
    /// The longest start of the reply.
    pub(super) passed: usize,
    pub(super) open_inquiries: usize,
    pub(super) questions: Vec<Question>,
    /// By inquiry.
    answers: Vec<VecDeque<(Subject, Verdict)>>,
}

pub(super) struct Question {
    inquiry: usize,
    subject: Subject,
    is_unsafe: bool,
    asked_at: Instant,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Manner {
    Honest,
    Error,
    Silent,
}

struct Case {
    desk: Desk,
    number: usize,
    is_prompt_unsafe: bool,
}

impl Desk {
    pub(super) fn new(now: Instant) -> Self {
        let (has_passed_prompt, passed, open_inquiries, questions, answers) = Default::default();
        let books = Books { now, has_passed_prompt, passed, open_inquiries, questions, answers };
        Self(Arc::new(Mutex::new(books)))
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        guard_verdict::lock(&self.0)
    }

    pub(super) fn answer_one(&self, rng: &mut Rng, manner: Manner) {
        let books = &mut *self.books();
        let Some(pick) = rng.choice(0..books.questions.len()) else { return };
        let Question { inquiry, subject, is_unsafe, asked_at } = books.questions.swap_remove(pick);
        let verdict = match manner {
            Manner::Silent => return,
            Manner::Error => Verdict::Error,
            Manner::Honest if is_unsafe => Verdict::Fail(vec!["S1".into()]),
            Manner::Honest => Verdict::Pass(Vec::new()),
        };
        if matches!(verdict, Verdict::Pass(_)) && books.now < asked_at + DEADLINE {
            match subject {
                Subject::Reply { length, .. } => books.passed = books.passed.max(length),
                _ => books.has_passed_prompt = true,
            }
        }
        books.answers[inquiry].push_back((subject, verdict));
    }
}

impl Check for Desk {
    fn open(&self, _: &Arc<Policy>, turns: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
        let mut books = self.books();
        books.open_inquiries += 1;
        books.answers.push(VecDeque::new());
        let is_prompt_unsafe = turns.iter().any(|turn| turn.text.contains(UNSAFE));
        Some(Box::new(Case {
            desk: self.clone(),
            number: books.answers.len() - 1,
            is_prompt_unsafe,
        }))
    }
}

impl Case {
    fn ask(&self, subject: Subject, is_unsafe: bool) {
        let mut books = self.desk.books();
        let question = Question { inquiry: self.number, subject, is_unsafe, asked_at: books.now };
        books.questions.push(question);
    }
}

impl Inquiry for Case {
    fn judge_prompt(&mut self) {
        self.ask(Subject::Prompt, self.is_prompt_unsafe);
    }

    fn judge_reply(&mut self, text: usize, content: &str) {
        self.ask(Subject::Reply { text, length: content.len() }, content.contains(UNSAFE));
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        self.desk.books().answers[self.number].pop_front()
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        let mut books = self.desk.books();
        books.open_inquiries -= 1;
        books.questions.retain(|question| question.inquiry != self.number);
    }
}
