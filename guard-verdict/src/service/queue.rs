//! Texts that wait for a scorer. Inquiries take turns, so that one with thousands of texts, as a
//! long chat has, keeps no other waiting.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};

pub(super) struct Queue<T> {
    /// No turn is empty. A text whose inquiry has been closed is skipped.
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
        Self { turns: Mutex::default(), filled: Condvar::new(), inquiries: AtomicUsize::new(0) }
    }

    pub(super) fn push(&self, inquiry: usize, text: &Arc<T>) {
        let mut turns = self.turns.lock();
        let text = Arc::downgrade(text);
        match turns.iter_mut().rfind(|turn| turn.inquiry == inquiry) {
            Some(turn) => turn.texts.push_back(text),
            None => turns.push_back(Turn { inquiry, texts: [text].into() }),
        }
        self.filled.notify_one();
    }

    /// Waits until something has been pushed, and takes up to `limit` texts.
    pub(super) fn take(&self, limit: usize) -> Vec<Arc<T>> {
        let mut turns = self.turns.lock();
        self.filled.wait_while(&mut turns, |turns| turns.is_empty());
        let mut texts = Vec::new();
        while texts.len() < limit
            && let Some(mut turn) = turns.pop_front()
        {
            if let Some(text) = turn.texts.pop_front().and_then(|text| text.upgrade()) {
                texts.push(text);
            }
            if !turn.texts.is_empty() {
                turns.push_back(turn);
            }
        }
        texts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inquiries_take_turns_and_a_closed_one_is_skipped() {
        let queue = Queue::new();
        let mut texts = Vec::from([10, 11, 12, 20, 21, 30].map(Arc::new));
        for text in &texts {
            queue.push(**text / 10, text);
        }
        texts.pop();
        let take = |limit| Vec::from_iter(queue.take(limit).iter().map(|text| **text));
        assert_eq!([take(2), take(9)], [vec![10, 20], vec![11, 21, 12]]);
    }
}
