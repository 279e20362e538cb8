//! Replacements of spans in a text that is otherwise passed on as it is.

use std::borrow::Cow;
use std::ops::Range;

#[derive(Default)]
pub(crate) struct Edits(Vec<(Range<usize>, Vec<u8>)>);

impl Edits {
    /// Adds an edit, which takes effect once the edits are [settled](Self::settle).
    pub(crate) fn push(&mut self, span: Range<usize>, with: Vec<u8>) {
        self.0.push((span, with));
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    /// Sorts the edits. One that lies inside another is dropped, and of two with one span the later
    /// wins.
    pub(crate) fn settle(&mut self) {
        self.0.reverse();
        self.0.sort_by_key(|(span, _)| (span.start, usize::MAX - span.end));
        let mut end = 0;
        self.0.retain(|(span, _)| {
            let is_outside = span.start >= end;
            end = end.max(span.end);
            is_outside
        });
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(crate) fn applied<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        if self.is_empty() {
            return text.into();
        }
        let mut edited = Vec::with_capacity(text.len());
        self.apply(text, 0..text.len(), &mut edited);
        edited.into()
    }

    /// Appends this span of `text`, edited. Nothing is left of a span inside a larger edit.
    pub(crate) fn apply(&self, text: &[u8], span: Range<usize>, out: &mut Vec<u8>) {
        let mut at = span.start;
        for (edit, with) in self.within(span.clone()) {
            if edit.start < span.start || edit.end > span.end {
                return;
            }
            out.extend_from_slice(&text[at..edit.start]);
            out.extend_from_slice(with);
            at = edit.end;
        }
        out.extend_from_slice(&text[at..span.end]);
    }

    /// Returns how long a span becomes. No edit may reach out of it.
    pub(crate) fn length_of(&self, span: Range<usize>) -> usize {
        let edits = self.within(span.clone());
        edits.fold(span.len(), |length, (edit, with)| {
            (length + with.len()).saturating_sub(edit.len())
        })
    }

    #[inline]
    pub(crate) fn touch(&self, span: Range<usize>) -> bool {
        !self.is_empty() && self.within(span).next().is_some()
    }

    fn within(&self, span: Range<usize>) -> impl Iterator<Item = &(Range<usize>, Vec<u8>)> {
        let first = self.0.partition_point(|(edit, _)| edit.end <= span.start);
        self.0[first..].iter().take_while(move |(edit, _)| edit.start < span.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outermost_edit_wins() {
        let mut edits = Edits::default();
        for (span, with) in [(6..7, "G"), (2..3, "x"), (2..5, "_"), (3..4, "y")] {
            edits.push(span, with.into());
        }
        edits.settle();
        for (span, expected) in [(0..8, "ab_fGh"), (5..7, "fG"), (3..4, ""), (0..2, "ab")] {
            let mut out = Vec::new();
            edits.apply(b"abcdefgh", span, &mut out);
            assert_eq!(out, expected.as_bytes());
        }
        assert_eq!((edits.length_of(1..8), edits.touch(5..6), edits.touch(4..6)), (5, false, true));
    }
}
