//! Slow checks for tests: one that answers when a test tells it to, and one that passes all.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::Waker;

use guard_engine::Policy;
use guard_engine::check::{Check, Inquiry, Subject, Turn, Verdict};
use parking_lot::Mutex;

pub struct Script {
    capacity: usize,
    inquiries: Mutex<Vec<Weak<Mutex<Case>>>>,
}

#[derive(Default)]
struct Case {
    prompt: String,
    questions: Vec<(Subject, String)>,
    answers: VecDeque<(Subject, Verdict)>,
}

struct Open(Arc<Mutex<Case>>);

impl Script {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, inquiries: Mutex::default() })
    }

    /// Answers every open question, and fails those whose text has `BAD` in it.
    pub fn judge(&self) {
        self.answer(usize::MAX, |text| {
            if text.contains("BAD") {
                Verdict::Fail(vec!["S1".into()])
            } else {
                Verdict::Pass(Vec::new())
            }
        });
    }

    /// Answers the oldest `count` questions of each inquiry.
    pub fn answer(&self, count: usize, verdict: impl Fn(&str) -> Verdict) {
        for case in self.cases() {
            let Case { questions, answers, .. } = &mut *case.lock();
            let taken = questions.drain(..count.min(questions.len()));
            answers.extend(taken.map(|(subject, text)| (subject, verdict(&text))));
        }
    }

    pub fn open_inquiries(&self) -> usize {
        self.cases().len()
    }

    fn cases(&self) -> Vec<Arc<Mutex<Case>>> {
        self.inquiries.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Check for Script {
    fn open(&self, _: &Arc<Policy>, conversation: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
        if self.open_inquiries() == self.capacity {
            return None;
        }
        let prompt =
            conversation.iter().map(|turn| format!("{}: {}\n", turn.role, turn.text)).collect();
        let case = Arc::new(Mutex::new(Case { prompt, ..Case::default() }));
        self.inquiries.lock().push(Arc::downgrade(&case));
        Some(Box::new(Open(case)))
    }
}

impl Inquiry for Open {
    fn judge_prompt(&mut self) {
        let case = &mut *self.0.lock();
        case.questions.push((Subject::Prompt, case.prompt.clone()));
    }

    fn judge_reply(&mut self, text: usize, content: &str) {
        self.0
            .lock()
            .questions
            .push((Subject::Reply { text, length: content.len() }, content.to_owned()));
    }

    fn find_intent(&mut self, number: usize, text: &str) {
        self.0.lock().questions.push((Subject::Intent(number), text.to_owned()));
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        self.0.lock().answers.pop_front()
    }
}

/// A check that passes every text at once, so that only the engine's part of it is measured.
pub struct Lenient;

struct Passes(VecDeque<Subject>);

impl Check for Lenient {
    fn open(&self, _: &Arc<Policy>, _: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
        Some(Box::new(Passes(VecDeque::new())))
    }
}

impl Inquiry for Passes {
    fn judge_prompt(&mut self) {
        self.0.push_back(Subject::Prompt);
    }

    fn judge_reply(&mut self, text: usize, content: &str) {
        self.0.push_back(Subject::Reply { text, length: content.len() });
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        Some((self.0.pop_front()?, Verdict::Pass(Vec::new())))
    }
}
