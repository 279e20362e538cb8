//! Texts that wait for a model.
//!
//! A new prompt goes first, since its client sees nothing until it has passed. Otherwise inquiries
//! take turns, so that one with thousands of texts, as a long chat has, keeps no other waiting.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};

pub(super) struct Queue<T> {
    state: Mutex<State<T>>,
    filled: Condvar,
}

/// A text whose inquiry has been closed is skipped.
struct State<T> {
    prompts: VecDeque<Weak<T>>,
    /// No turn is empty.
    turns: VecDeque<Turn<T>>,
    prompts_in_a_row: usize,
    is_closed: bool,
}

struct Turn<T> {
    inquiry: usize,
    texts: VecDeque<Weak<T>>,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        let state = State {
            prompts: VecDeque::new(),
            turns: VecDeque::new(),
            prompts_in_a_row: 0,
            is_closed: false,
        };
        Self { state: Mutex::new(state), filled: Condvar::new() }
    }

    pub(super) fn push_prompt(&self, text: &Arc<T>) {
        self.state.lock().prompts.push_back(Arc::downgrade(text));
        self.filled.notify_one();
    }

    pub(super) fn push(&self, inquiry: usize, text: &Arc<T>) {
        let turns = &mut self.state.lock().turns;
        let text = Arc::downgrade(text);
        match turns.iter_mut().rfind(|turn| turn.inquiry == inquiry) {
            Some(turn) => turn.texts.push_back(text),
            None => turns.push_back(Turn { inquiry, texts: [text].into() }),
        }
        self.filled.notify_one();
    }

    /// Waits until something has been pushed, and takes up to `limit` texts. Returns `None` once
    /// the queue is closed.
    pub(super) fn take(&self, limit: usize) -> Option<Vec<Arc<T>>> {
        let mut state = self.state.lock();
        self.filled.wait_while(&mut state, |state| {
            state.prompts.is_empty() && state.turns.is_empty() && !state.is_closed
        });
        if state.is_closed {
            return None;
        }
        let texts = std::iter::from_fn(|| state.pop()).filter_map(|text| text.upgrade());
        Some(texts.take(limit).collect())
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.filled.notify_all();
    }
}

impl<T> State<T> {
    fn pop(&mut self) -> Option<Weak<T>> {
        if (self.prompts_in_a_row < MAX_PROMPTS_IN_A_ROW || self.turns.is_empty())
            && let Some(prompt) = self.prompts.pop_front()
        {
            self.prompts_in_a_row += 1;
            return Some(prompt);
        }
        self.prompts_in_a_row = 0;
        let mut turn = self.turns.pop_front()?;
        let text = turn.texts.pop_front();
        if !turn.texts.is_empty() {
            self.turns.push_back(turn);
        }
        text
    }
}

/// A flood of prompts must not leave the replies that are streaming unchecked.
const MAX_PROMPTS_IN_A_ROW: usize = 3;

#[cfg(test)]
mod tests {
    use super::*;

    fn take(queue: &Queue<usize>, limit: usize) -> Vec<usize> {
        queue.take(limit).unwrap().iter().map(|text| **text).collect()
    }

    #[test]
    fn inquiries_take_turns_and_a_closed_one_is_skipped() {
        let queue = Queue::new();
        let mut texts = Vec::from([10, 11, 12, 20, 21, 30].map(Arc::new));
        for text in &texts {
            queue.push(**text / 10, text);
        }
        texts.pop();
        assert_eq!([take(&queue, 2), take(&queue, 9)], [vec![10, 20], vec![11, 21, 12]]);
    }

    #[test]
    fn prompts_go_first_and_starve_no_reply() {
        let queue = Queue::new();
        let texts = [10, 20, 1, 2, 3, 4, 5].map(Arc::new);
        for text in &texts[..2] {
            queue.push(**text, text);
        }
        for text in &texts[2..] {
            queue.push_prompt(text);
        }
        assert_eq!([take(&queue, 1), take(&queue, 9)], [vec![1], vec![2, 3, 10, 4, 5, 20]]);
    }
}
