//! The recent text, for validators and exceptions.

use std::ops::Range;

use super::character;
use super::validate::{Candidate, Run};

#[derive(Clone, Default)]
pub(super) struct Window {
    pub(super) bytes: Vec<u8>,
    pub(super) start: usize,
    plain: Vec<u8>,
}

impl Window {
    pub(super) fn end(&self) -> usize {
        self.start + self.bytes.len()
    }

    #[inline]
    pub(super) fn before(&self, offset: usize) -> &[u8] {
        let index = offset - self.start;
        &self.bytes[index.saturating_sub(LOOK_BEHIND)..index]
    }

    pub(super) fn raw(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range.start - self.start..range.end - self.start]
    }

    /// The same, or nothing if some of it has been forgotten.
    pub(super) fn kept(&self, range: Range<usize>) -> &[u8] {
        let start = range.start.checked_sub(self.start);
        start.and_then(|start| self.bytes.get(start..start + range.len())).unwrap_or_default()
    }

    /// The text at `range` and a little before it, as a reader sees them.
    pub(super) fn candidate(&mut self, range: Range<usize>) -> Candidate<'_> {
        let length = self.read_before(range.start);
        let text = &self.bytes[range.start - self.start..range.end - self.start];
        character::plain(text, &mut self.plain);
        let (before, text) = self.plain.split_at(length);
        Candidate { before, text, written: text }
    }

    /// The text at `range` as it is written, and what stands around it.
    pub(super) fn run(&mut self, range: Range<usize>) -> Run<'_> {
        self.read_before(range.start);
        let next = self.bytes.get(range.end - self.start).copied();
        Run { before: &self.plain, text: self.raw(range), next }
    }

    /// Puts the text before `offset` into `plain`, and returns its length.
    fn read_before(&mut self, offset: usize) -> usize {
        let start = offset - self.start;
        self.plain.clear();
        character::plain(&self.bytes[start.saturating_sub(LOOK_BEHIND)..start], &mut self.plain);
        // Emphasis parts a value from what precedes it, as in `1.**4111`.
        if matches!(self.bytes[..start], [.., b'*' | b'`']) {
            self.plain.push(b' ');
        }
        self.plain.len()
    }

    /// The first character, from `offset` on, that still has all that a validator sees before it.
    pub(super) fn readable_from(&self, offset: usize) -> usize {
        let first = if self.start == 0 { 0 } else { self.start + LOOK_BEHIND };
        let from = offset.max(first).min(self.end());
        let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
        from + self.raw(from..self.end()).iter().take_while(is_continuation).count()
    }

    pub(super) fn forget_before(&mut self, offset: usize) {
        let excess = offset.saturating_sub(self.start + LOOK_BEHIND);
        if excess > LOOK_BEHIND && excess >= self.bytes.len() / 2 {
            self.bytes.drain(..excess);
            self.start += excess;
        }
    }

    pub(super) fn reset(&mut self) {
        self.bytes.clear();
        self.start = 0;
    }
}

/// How much of the text before a match a validator sees.
const LOOK_BEHIND: usize = 64;
