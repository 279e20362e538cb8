//! The windows that wait for the model that finds entities, and what it has found.

use std::collections::{HashSet, VecDeque};
use std::hash::BuildHasher;
use std::ops::Range;

use parking_lot::Mutex;

use crate::detect::character::Character;

/// Something that only a model can find.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum EntityKind {
    /// A person's name.
    Name,
    /// A street address.
    Address,
    /// A town, a country or the like.
    Place,
    /// A company or another body.
    Organization,
}

/// An entity in a text that a check was asked about.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Entity {
    /// What it is.
    pub kind: EntityKind,
    /// The offsets count the text's bytes.
    pub range: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Tags(Mutex<State>);

#[derive(Default)]
struct State {
    unasked: VecDeque<String>,
    /// The question that is open.
    asked: Option<String>,
    /// A window is asked about once. These are keyed hashes.
    seen: HashSet<u64>,
    /// This only grows, so a reader needs to keep no more than a count.
    found: Vec<(EntityKind, Vec<u8>)>,
    /// These are the bytes of the texts above.
    text_bytes: usize,
}

impl EntityKind {
    pub(crate) const ALL: [Self; 4] = [Self::Name, Self::Address, Self::Place, Self::Organization];

    /// Returns the kind that a policy, or the sidecar, calls by this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Address => "address",
            Self::Place => "place",
            Self::Organization => "organization",
        }
    }
}

impl Tags {
    pub(crate) const MAX_FOUND: usize = 10_000;

    /// Whether every window has been answered for.
    pub(crate) fn is_settled(&self) -> bool {
        let state = self.0.lock();
        state.unasked.is_empty() && state.asked.is_none()
    }

    /// Joins the next windows with NULs. The question is open until it is answered.
    pub(crate) fn next_question(&self) -> Option<String> {
        let mut state = self.0.lock();
        let mut question = state.unasked.pop_front()?;
        state.text_bytes -= question.len();
        while question.len() < QUESTION_BYTES
            && let Some(window) = state.unasked.pop_front()
        {
            state.text_bytes -= window.len();
            question.extend(["\0", &window]);
        }
        Some(state.asked.insert(question).clone())
    }

    /// Returns false if the answer does not fit the question.
    pub(crate) fn answer(&self, entities: &[Entity]) -> bool {
        let mut state = self.0.lock();
        let question = state.asked.take().unwrap_or_default();
        for Entity { kind, range } in entities {
            if question.get(range.clone()).is_none_or(|text| text.is_empty() || text.contains('\0'))
            {
                return false;
            }
            let value = whole_words(question.as_bytes(), range.clone());
            if state.is_new((kind, value)) {
                state.text_bytes += value.len();
                state.found.push((*kind, value.to_vec()));
            }
        }
        true
    }

    /// The windows that wait will get no answer.
    pub(crate) fn give_up(&self) {
        let mut state = self.0.lock();
        let found = std::mem::take(&mut state.found);
        let text_bytes = found.iter().map(|(_, value)| value.len()).sum();
        *state = State { found, text_bytes, ..State::default() };
    }

    pub(crate) fn count(&self) -> usize {
        self.0.lock().found.len()
    }

    /// Returns what has been found since there were `known` entities.
    pub(in crate::detect) fn found_since(&self, known: usize) -> Vec<(EntityKind, Vec<u8>)> {
        self.0.lock().found[known..].to_vec()
    }

    pub(super) fn add(&self, window: &str) {
        let mut state = self.0.lock();
        if state.is_new(window) {
            state.text_bytes += window.len();
            state.unasked.push_back(window.to_owned());
        }
    }

    pub(super) fn memory(&self) -> usize {
        let state = self.0.lock();
        let detector = if state.found.is_empty() { 0 } else { DETECTOR_BYTES };
        state.text_bytes + state.seen.len() * 48 + state.found.len() * FOUND_BYTES + detector
    }
}

impl State {
    fn is_new(&mut self, item: impl std::hash::Hash) -> bool {
        self.seen.insert(self.seen.hasher().hash_one(item))
    }
}

/// An entity is looked for as whole words, so it must be that where it was found.
fn whole_words(text: &[u8], Range { mut start, mut end }: Range<usize>) -> &[u8] {
    let around = |at: usize| {
        let before = Character::last(&text[..at]).filter(|_| at < text.len())?;
        let after = Character::first(&text[at..]);
        before.word.joins(after.word).then_some([before.length, after.length].map(usize::from))
    };
    while let Some([before, _]) = around(start) {
        start -= before;
    }
    while let Some([_, after]) = around(end) {
        end += after;
    }
    &text[start..end]
}

/// A CPU needs about a second for this much.
const QUESTION_BYTES: usize = 1500;
/// The exchange's own detector takes about this much, and this much more for each entity.
const DETECTOR_BYTES: usize = 128 * 1024;
const FOUND_BYTES: usize = 512;
