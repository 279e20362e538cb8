//! Leads from the output of a decoding stage back to its input.

use std::collections::VecDeque;
use std::ops::Range;

/// Only the places where the two differ are stored, so plain text costs nothing.
#[derive(Clone, Default)]
pub(super) struct OffsetMap {
    changes: VecDeque<Change>,
    read: usize,
    written: usize,
}

#[derive(Clone)]
struct Change {
    input: Range<usize>,
    output: Range<usize>,
}

impl OffsetMap {
    /// How much input has been turned into output.
    pub(super) fn read(&self) -> usize {
        self.read
    }

    #[inline]
    pub(super) fn copy(&mut self, length: usize) {
        self.read += length;
        self.written += length;
    }

    /// Records that `input` bytes became `output` bytes, which stand or fall together.
    pub(super) fn replace(&mut self, input: usize, output: usize) {
        let input = self.read..self.read + input;
        let output = self.written..self.written + output;
        self.read = input.end;
        self.written = output.end;
        self.changes.push_back(Change { input, output });
    }

    /// Where the output byte at `offset` begins in the input.
    pub(super) fn start(&self, offset: usize) -> usize {
        match self.last_where(|change| change.output.start <= offset) {
            Some(change) if offset < change.output.end => change.input.start,
            Some(change) => change.input.end + (offset - change.output.end),
            None => offset,
        }
    }

    /// Where the output byte before `offset` ends in the input.
    pub(super) fn end(&self, offset: usize) -> usize {
        match self.last_where(|change| change.output.start < offset) {
            Some(change) => change.input.end + offset.saturating_sub(change.output.end),
            None => offset,
        }
    }

    /// No output offset below this will be asked for again.
    pub(super) fn forget_before(&mut self, offset: usize) {
        while self.changes.get(1).is_some_and(|next| next.output.end < offset) {
            self.changes.pop_front();
        }
    }

    pub(super) fn reset(&mut self) {
        self.changes.clear();
        self.read = 0;
        self.written = 0;
    }

    #[inline]
    fn last_where(&self, is_before: impl FnMut(&Change) -> bool) -> Option<&Change> {
        self.changes.get(self.changes.partition_point(is_before).checked_sub(1)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_lead_back_over_escapes_also_after_earlier_ones_are_forgotten() {
        let mut map = OffsetMap::default();
        for _ in 0..100 {
            map.copy(1);
            map.replace(6, 2);
        }
        map.forget_before(297);
        assert!(map.changes.len() <= 3);
        assert_eq!([297, 298, 299, 300].map(|at| map.start(at)), [693, 694, 694, 700]);
        assert_eq!([297, 298, 299, 300].map(|at| map.end(at)), [693, 694, 700, 700]);
        map.reset();
        assert_eq!((map.read(), map.start(300)), (0, 300));
    }
}
