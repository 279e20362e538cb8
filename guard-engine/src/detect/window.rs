//! The recent text, for validators and exceptions.

use std::ops::Range;

use super::character;
use super::validate::Candidate;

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

    /// Whether what stands before `offset` is an escape, as in quoted code or a URL. It looks like
    /// the start of a word and is none.
    #[inline]
    pub(super) fn follows_escape(&self, offset: usize) -> bool {
        matches!(
            self.before(offset),
            [.., b'\\', b'n' | b'r' | b't']
                | [.., b'%', b'0'..=b'7', b'0'..=b'9' | b'A'..=b'F' | b'a'..=b'f']
        )
    }

    pub(super) fn raw(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range.start - self.start..range.end - self.start]
    }

    /// The text at `range` and a little before it, as a reader sees them.
    pub(super) fn candidate(&mut self, range: Range<usize>) -> Candidate<'_> {
        let start = range.start - self.start;
        let end = range.end - self.start;
        self.plain.clear();
        character::plain(&self.bytes[start.saturating_sub(LOOK_BEHIND)..start], &mut self.plain);
        // Emphasis parts a value from what precedes it, as in `1.**4111`.
        if matches!(self.bytes[..start], [.., b'*' | b'`']) {
            self.plain.push(b' ');
        }
        let length = self.plain.len();
        character::plain(&self.bytes[start..end], &mut self.plain);
        let (before, text) = self.plain.split_at(length);
        Candidate { before, text }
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
        if excess > 2 * LOOK_BEHIND && excess >= self.bytes.len() / 2 {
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
const LOOK_BEHIND: usize = 32;
