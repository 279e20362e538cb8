//! A check that finds listed names, in place of the sidecar's model for entities.

use std::sync::Arc;
use std::task::{Poll, Waker};

use guard_engine::check::{Check, Entity, EntityKind, Inquiry, Subject, Turn, Verdict};
use guard_engine::{Host, Policy, VerdictSettings};
use parking_lot::Mutex;

use crate::workers::Workers;

/// Its clones share one state.
#[derive(Clone, Default)]
pub struct Tagger(pub Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    /// Each name is found only where the text before it ends in its cue.
    pub names: Vec<(&'static str, &'static str)>,
    pub is_silent: bool,
    pub questions: Vec<String>,
}

struct Open {
    tagger: Tagger,
    question: String,
}

impl Tagger {
    pub fn finding(names: &[(&'static str, &'static str)]) -> Self {
        Self(Arc::new(Mutex::new(State { names: names.into(), ..State::default() })))
    }

    pub fn host(&self, policy: &Arc<Policy>) -> Arc<Host> {
        let host = Host::new(policy.clone()).with_executor(Arc::new(Workers));
        Arc::new(host.with_check(VerdictSettings::CHECK, Arc::new(self.clone())))
    }
}

impl Check for Tagger {
    fn open(&self, _: &Arc<Policy>, _: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
        Some(Box::new(Open { tagger: self.clone(), question: String::new() }))
    }
}

impl Inquiry for Open {
    fn judge_prompt(&mut self) {}

    fn judge_reply(&mut self, _: usize, _: &str) {}

    fn find_entities(&mut self, windows: &str) {
        self.question = windows.to_owned();
        self.tagger.0.lock().questions.push(windows.to_owned());
    }

    fn poll_entities(&mut self) -> Poll<Option<Vec<Entity>>> {
        let state = self.tagger.0.lock();
        let mut entities = Vec::new();
        for (cue, name) in &state.names {
            let places = self.question.match_indices(name).map(|(at, _)| at);
            let places = places.filter(|&at| self.question[..at].ends_with(cue));
            entities.extend(
                places.map(|at| Entity { kind: EntityKind::Name, range: at..at + name.len() }),
            );
        }
        if state.is_silent { Poll::Pending } else { Poll::Ready(Some(entities)) }
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        None
    }
}
