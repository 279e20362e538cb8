//! Texts that wait for a scorer. Inquiries take turns, so that one with thousands of texts, as a
//! long chat has, keeps no other waiting.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};

use crate::lock;

pub(super) struct Queue<T> {
    /// None is empty. A text whose inquiry has been closed is skipped.
    turns: Mutex<VecDeque<Turn<T>>>,
    filled: Condvar,
    pub(super) inquiries: AtomicUsize,
}

struct Turn<T> {
    inquiry: usize,
    texts: VecDeque<Weak<T>>,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        let (turns, filled, inquiries) = Default::default();
        Self { turns, filled, inquiries }
    }

    pub(super) fn push(&self, inquiry: usize, text: &Arc<T>) {
        let (mut turns, text) = (lock(&self.turns), Arc::downgrade(text));
        match turns.iter_mut().rfind(|turn| turn.inquiry == inquiry) {
            Some(turn) => turn.texts.push_back(text),
            None => turns.push_back(Turn { inquiry, texts: [text].into() }),
        }
        self.filled.notify_one();
    }

    /// Waits until something has been pushed.
    pub(super) fn take(&self, most: usize) -> Vec<Arc<T>> {
        let turns = self.filled.wait_while(lock(&self.turns), |turns| turns.is_empty());
        let mut turns = turns.unwrap_or_else(PoisonError::into_inner);
        let next = || {
            let mut turn = turns.pop_front()?;
            let text = turn.texts.pop_front();
            turns.extend((!turn.texts.is_empty()).then_some(turn));
            text
        };
        std::iter::from_fn(next).filter_map(|text| text.upgrade()).take(most).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inquiries_take_turns_and_a_closed_one_is_skipped() {
        let queue = Queue::new();
        let mut texts = Vec::from([10, 11, 12, 20, 21, 30].map(Arc::new));
        texts.iter().for_each(|text| queue.push(**text / 10, text));
        texts.pop();
        let take = |most| Vec::from_iter(queue.take(most).iter().map(|text| **text));
        assert_eq!([take(2), take(9)], [vec![10, 20], vec![11, 21, 12]]);
    }
}
