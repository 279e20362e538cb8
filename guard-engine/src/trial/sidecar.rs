//! Stands in for every slow check, with the answers that a conversation's turns give.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::check::{Check, Entity, EntityKind, Inquiry, Subject, Turn, Verdict};
use crate::policy::Policy;

#[derive(Default)]
pub(super) struct Sidecar(pub(super) Arc<Mutex<Answers>>);

#[derive(Default)]
pub(super) struct Answers {
    pub(super) is_prompt_unsafe: bool,
    pub(super) is_reply_unsafe: bool,
    /// Flows ask for the intents of the last of the user's messages, which have these.
    pub(super) intents: Vec<Option<String>>,
    pub(super) entities: Vec<(EntityKind, String)>,
}

struct Questions {
    answers: Arc<Mutex<Answers>>,
    verdicts: VecDeque<(Subject, Verdict)>,
    intents_asked: usize,
    windows: String,
}

impl Check for Sidecar {
    fn open(&self, _: &Arc<Policy>, _: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
        let (verdicts, intents_asked, windows) = Default::default();
        Some(Box::new(Questions { answers: self.0.clone(), verdicts, intents_asked, windows }))
    }
}

impl Inquiry for Questions {
    fn judge_prompt(&mut self) {
        self.verdicts.push_back((Subject::Prompt, verdict(self.answers.lock().is_prompt_unsafe)));
    }

    fn judge_reply(&mut self, text: usize, content: &str) {
        let subject = Subject::Reply { text, length: content.len() };
        self.verdicts.push_back((subject, verdict(self.answers.lock().is_reply_unsafe)));
    }

    fn find_intent(&mut self, _: usize, _: &str) {
        self.intents_asked += 1;
    }

    fn find_entities(&mut self, windows: &str) {
        self.windows = windows.to_owned();
    }

    fn poll_entities(&mut self) -> Poll<Option<Vec<Entity>>> {
        let mut found = Vec::new();
        for (kind, text) in self.answers.lock().entities.iter().filter(|it| !it.1.is_empty()) {
            let entity = |(start, _)| Entity { kind: *kind, range: start..start + text.len() };
            found.extend(self.windows.match_indices(text).map(entity));
        }
        found.sort_by_key(|entity| entity.range.start);
        Poll::Ready(Some(found))
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        let known = &self.answers.lock().intents;
        let asked = &known[known.len().saturating_sub(std::mem::take(&mut self.intents_asked))..];
        for (number, intent) in asked.iter().enumerate() {
            let names = Vec::from_iter(intent.clone());
            self.verdicts.push_back((Subject::Intent(number), Verdict::Pass(names)));
        }
        self.verdicts.pop_front()
    }
}

fn verdict(is_unsafe: bool) -> Verdict {
    if is_unsafe { Verdict::Fail(Vec::new()) } else { Verdict::Pass(Vec::new()) }
}
