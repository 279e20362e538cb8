//! Literals, as an anchored automaton.
//!
//! States lie in breadth-first order, so the first letters of 100,000 literals share a few cache
//! lines, and ordinary text seldom gets further.

use std::collections::VecDeque;
use std::ops::Range;

pub(super) struct Trie {
    states: Vec<State>,
    /// Each state's label is the byte that leads to it. Siblings lie side by side.
    labels: Vec<u8>,
    /// These are the literals' pattern numbers, in the literals' sorted order.
    patterns: Vec<u32>,
}

#[derive(Default)]
struct State {
    children: Range<u32>,
    literals: Range<u32>,
}

impl Trie {
    pub(super) const START: u32 = 1;

    /// Takes each literal with its pattern number.
    pub(super) fn new(mut literals: Vec<(Vec<u8>, u32)>) -> Self {
        literals.sort_unstable();
        literals.dedup();
        let patterns = literals.iter().map(|(_, pattern)| *pattern).collect();
        // State 0 is the dead one.
        let mut trie = Self { states: vec![State::default()], labels: vec![0, 0], patterns };
        let mut waiting = VecDeque::from([(0..literals.len(), 0)]);
        while let Some((range, depth)) = waiting.pop_front() {
            let first_child = trie.labels.len() as u32;
            let label = |(literal, _): &(Vec<u8>, u32)| literal.get(depth).copied();
            let mut at = range.start;
            let mut ending = 0..0;
            for run in literals[range].chunk_by(|a, b| label(a) == label(b)) {
                match label(&run[0]) {
                    None => ending = at as u32..(at + run.len()) as u32,
                    Some(byte) => {
                        trie.labels.push(byte);
                        waiting.push_back((at..at + run.len(), depth + 1));
                    }
                }
                at += run.len();
            }
            let children = first_child..trie.labels.len() as u32;
            trie.states.push(State { children, literals: ending });
        }
        trie
    }

    /// Returns the number of literals.
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.patterns.len()
    }

    /// Leaves out those that begin with another.
    pub(super) fn for_each_literal(&self, visit: &mut impl FnMut(&[u8])) {
        let mut literal = Vec::new();
        let mut path = vec![self.states[Self::START as usize].children.clone()];
        while let Some(siblings) = path.last_mut() {
            let Some(state) = siblings.next() else {
                path.pop();
                continue;
            };
            literal.truncate(path.len() - 1);
            literal.push(self.labels[state as usize]);
            if self.matches(state).is_empty() {
                path.push(self.states[state as usize].children.clone());
            } else {
                visit(&literal);
            }
        }
    }

    #[inline]
    pub(super) fn next(&self, state: u32, byte: u8) -> u32 {
        let Range { start, end } = self.states[state as usize].children;
        let place = match &self.labels[start as usize..end as usize] {
            [only] => (*only == byte).then_some(0),
            labels => memchr::memchr(byte, labels),
        };
        place.map_or(0, |place| start + place as u32)
    }

    /// Returns the patterns whose literal ends in this state.
    #[inline]
    pub(super) fn matches(&self, state: u32) -> &[u32] {
        let Range { start, end } = self.states[state as usize].literals;
        &self.patterns[start as usize..end as usize]
    }

    #[inline]
    pub(super) fn is_leaf(&self, state: u32) -> bool {
        self.states[state as usize].children.is_empty()
    }
}
