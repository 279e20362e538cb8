//! What each role of a request has sent, for the rules with `pass_if_sent`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use memchr::memmem;
use parking_lot::Mutex;

/// A set of roles, with a bit for each.
#[derive(Clone, Copy, Default, Eq, Hash, PartialEq)]
pub(crate) struct Senders(pub(crate) u8);

#[derive(Default)]
pub(crate) struct SentText {
    state: Mutex<State>,
    memory: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Each role's texts are joined by NULs.
    texts: HashMap<Senders, Vec<u8>>,
    /// A reply repeats its values, in later events and in its logprobs.
    answers: HashMap<(Senders, Vec<u8>), bool>,
    searched: usize,
}

impl Senders {
    pub(crate) fn overlap(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl SentText {
    pub(crate) fn add(&self, sender: Senders, text: &[u8]) {
        let mut state = self.state.lock();
        state.answers.clear();
        state.searched = 0;
        let all = state.texts.entry(sender).or_default();
        let before = all.len();
        all.extend_from_slice(text);
        all.push(0);
        // A model groups a number in its own way, so each is kept without its grouping too.
        for run in text.split(|byte| !is_in_number(byte)).filter(|run| run.len() > MIN_DIGITS) {
            if let Some(digits) = ungrouped(run).filter(|digits| digits != run.trim_ascii()) {
                all.extend(digits.into_iter().chain([0]));
            }
        }
        self.memory.fetch_add(all.len() - before, Ordering::Relaxed);
    }

    /// Whether one of these roles has sent the value, and not just as a part of a longer word.
    pub(in crate::detect) fn holds(&self, senders: Senders, value: &[u8]) -> bool {
        let State { texts, answers, searched } = &mut *self.state.lock();
        let question = (senders, value.to_vec());
        if let Some(&known) = answers.get(&question) {
            return known;
        }
        if *searched > MAX_SEARCHED || answers.len() >= MAX_ANSWERS {
            return false;
        }
        let digits = ungrouped(value);
        let mut texts = texts.iter().filter(|(sender, _)| sender.overlap(senders));
        let is_sent = texts.any(|(_, text)| {
            *searched += text.len();
            [value].into_iter().chain(digits.as_deref()).any(|value| has_word(text, value))
        });
        self.memory.fetch_add(value.len() + size_of_val(&question), Ordering::Relaxed);
        answers.insert(question, is_sent);
        is_sent
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.memory.load(Ordering::Relaxed)
    }
}

fn has_word(text: &[u8], word: &[u8]) -> bool {
    let joins = |one: Option<&u8>, next: Option<&u8>| {
        [one, next].iter().all(|byte| byte.is_some_and(u8::is_ascii_alphanumeric))
    };
    memmem::find_iter(text, word).any(|at| {
        !joins(text[..at].last(), word.first()) && !joins(word.last(), text.get(at + word.len()))
    })
}

/// Returns the digits of a text that is one long number.
fn ungrouped(text: &[u8]) -> Option<Vec<u8>> {
    let digits = Vec::from_iter(text.iter().copied().filter(u8::is_ascii_digit));
    (digits.len() >= MIN_DIGITS && text.iter().all(is_in_number)).then_some(digits)
}

fn is_in_number(byte: &u8) -> bool {
    matches!(byte, b'0'..=b'9' | b' ' | b'-' | b'(' | b')' | b'+')
}

const MIN_DIGITS: usize = 7;
/// Each new value costs a search of the request. Past either limit, further values are masked.
const MAX_SEARCHED: usize = 1 << 30;
const MAX_ANSWERS: usize = 10_000;
