//! Events that wait, as they came and in the order in which they came.
//!
//! A cursor divides them. Those before it are settled, and the release stage has previewed them.

use std::collections::VecDeque;

use crate::dialect::Effect;
use crate::prefetch::{self, Prefetch};
use crate::wire::buffer::recycle;

/// Each event has some parts of type `Part` with it.
pub(super) struct Queue<Part> {
    events: VecDeque<Entry>,
    bytes: Vec<u8>,
    parts: Vec<Part>,
    /// Where the first event that has not left begins in `bytes` and `parts`.
    front: Offsets,
    /// Where the first event after the cursor begins, and how many lie before it.
    cursor: Offsets,
    previewed: usize,
}

pub(super) struct Queued<'a, Part> {
    pub(super) number: u64,
    pub(super) bytes: &'a [u8],
    pub(super) parts: &'a [Part],
    pub(super) effect: Option<Effect>,
}

struct Entry {
    number: u64,
    lengths: Offsets,
    effect: Option<Effect>,
    /// It is known once the cursor has passed the event.
    lookahead: Option<u32>,
}

#[derive(Clone, Copy, Default)]
struct Offsets {
    bytes: usize,
    parts: usize,
}

impl<Part> Default for Queue<Part> {
    fn default() -> Self {
        Self {
            events: VecDeque::new(),
            bytes: Vec::new(),
            parts: Vec::new(),
            front: Offsets::default(),
            cursor: Offsets::default(),
            previewed: 0,
        }
    }
}

impl<Part> Queue<Part> {
    /// Takes the parts out of `parts`.
    #[inline]
    pub(super) fn push(
        &mut self,
        number: u64,
        event: &[u8],
        parts: &mut Vec<Part>,
        effect: Option<Effect>,
    ) {
        let lengths = Offsets { bytes: event.len(), parts: parts.len() };
        self.bytes.extend_from_slice(event);
        self.parts.append(parts);
        self.events.push_back(Entry { number, lengths, effect, lookahead: None });
    }

    /// The first event, if it has been previewed.
    #[inline]
    pub(super) fn front(&self) -> Option<Queued<'_, Part>> {
        self.events.front().filter(|_| self.previewed > 0).map(|entry| self.at(self.front, entry))
    }

    /// Removes the first event, which must have been previewed.
    #[inline]
    pub(super) fn pop(&mut self) {
        let Some(entry) = self.events.pop_front() else { return };
        self.previewed -= 1;
        self.front.pass(entry.lengths);
        if self.events.is_empty() {
            self.clear();
        } else if self.front.bytes >= self.bytes.len() / 2 {
            self.bytes.drain(..self.front.bytes);
            self.parts.drain(..self.front.parts);
            self.cursor.bytes -= self.front.bytes;
            self.cursor.parts -= self.front.parts;
            self.front = Offsets::default();
        }
    }

    /// The first event after the cursor.
    #[inline]
    pub(super) fn next_to_preview(&self) -> Option<Queued<'_, Part>> {
        self.events.get(self.previewed).map(|entry| self.at(self.cursor, entry))
    }

    /// How many later events it took to settle the first event after the cursor. Only new rules
    /// can change that, so a mere rewind does not.
    #[inline]
    pub(super) fn lookahead(&self) -> u64 {
        let known = self.events.get(self.previewed).and_then(|entry| entry.lookahead);
        known.map_or(self.unpreviewed().saturating_sub(1) as u64, u64::from)
    }

    #[inline]
    pub(super) fn advance(&mut self) {
        let lookahead = self.lookahead();
        if let Some(entry) = self.events.get_mut(self.previewed) {
            entry.lookahead = lookahead.try_into().ok();
            self.cursor.pass(entry.lengths);
            self.previewed += 1;
        }
    }

    /// Moves the cursor to the front, so that every event is previewed again.
    pub(super) fn rewind(&mut self) {
        self.cursor = self.front;
        self.previewed = 0;
    }

    pub(super) fn discard_previewed(&mut self) {
        while self.previewed > 0 {
            self.pop();
        }
    }

    pub(super) fn discard_unpreviewed(&mut self) {
        self.events.truncate(self.previewed);
        self.bytes.truncate(self.cursor.bytes);
        self.parts.truncate(self.cursor.parts);
    }

    /// Lets `revise` change the parts of each event after the cursor. An error discards those.
    pub(super) fn revise<E>(
        &mut self,
        mut revise: impl FnMut(u64, &[u8], &mut Vec<Part>) -> Result<(), E>,
    ) -> Result<(), E> {
        let events = self.events.split_off(self.previewed);
        let bytes = self.bytes.split_off(self.cursor.bytes);
        let mut old_parts = self.parts.split_off(self.cursor.parts).into_iter();
        let mut at = 0;
        let mut parts = Vec::new();
        for Entry { number, lengths, effect, .. } in events {
            let event = &bytes[at..at + lengths.bytes];
            at += lengths.bytes;
            parts.extend(old_parts.by_ref().take(lengths.parts));
            revise(number, event, &mut parts).inspect_err(|_| self.discard_unpreviewed())?;
            self.push(number, event, &mut parts, effect);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    #[inline]
    pub(super) fn first_number(&self) -> Option<u64> {
        self.events.front().map(|entry| entry.number)
    }

    /// How many events lie before the cursor.
    #[inline]
    pub(super) fn previewed(&self) -> usize {
        self.previewed
    }

    /// How many events lie after the cursor.
    #[inline]
    pub(super) fn unpreviewed(&self) -> usize {
        self.events.len() - self.previewed
    }

    /// The bytes of the events before the cursor, each with an allowance for what is kept about it.
    #[inline]
    pub(super) fn previewed_size(&self) -> usize {
        self.cursor.bytes - self.front.bytes + self.previewed * EVENT_OVERHEAD
    }

    /// The memory that the events after the cursor take.
    pub(super) fn unpreviewed_size(&self) -> usize {
        self.bytes.len() - self.cursor.bytes + size_of_val(&self.parts[self.cursor.parts..])
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.bytes.len() + size_of_val(&self.parts[..]) + self.events.len() * EVENT_OVERHEAD
    }

    pub(super) fn parts(&self) -> &[Part] {
        &self.parts[self.front.parts..]
    }

    #[inline]
    fn at(&self, start: Offsets, entry: &Entry) -> Queued<'_, Part> {
        Queued {
            number: entry.number,
            bytes: &self.bytes[start.bytes..][..entry.lengths.bytes],
            parts: &self.parts[start.parts..][..entry.lengths.parts],
            effect: entry.effect,
        }
    }

    #[inline]
    fn clear(&mut self) {
        // Many events that once waited must not cost their size for the rest of the stream.
        if self.parts.capacity() > MAX_KEPT_PARTS {
            *self = Self::default();
        }
        self.parts.clear();
        recycle(&mut self.bytes);
        self.front = Offsets::default();
        self.cursor = Offsets::default();
    }
}

impl<Part> Prefetch for Queue<Part> {
    #[inline]
    fn prefetch(&self) {
        if !self.is_empty() {
            prefetch::front(&self.events);
            prefetch::start(&self.bytes);
            prefetch::start(&self.parts);
        }
    }
}

impl Offsets {
    #[inline]
    fn pass(&mut self, lengths: Self) {
        self.bytes += lengths.bytes;
        self.parts += lengths.parts;
    }
}

/// What the queue and the release stage keep for each event besides its bytes and parts.
const EVENT_OVERHEAD: usize = 72;
const MAX_KEPT_PARTS: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_never_empties_keeps_little_more_than_what_waits() {
        let mut queue = Queue::default();
        for number in 0..99 {
            queue.push(number.into(), &[number; 10], &mut vec![number; 2], None);
            queue.advance();
            if number >= 3 {
                assert_eq!(queue.front().unwrap().bytes, [number - 3; 10]);
                queue.pop();
                assert_eq!((queue.previewed(), queue.parts().len()), (3, 6));
                assert_eq!(queue.bytes.len(), 10 * (3 + usize::from(number - 2) % 3));
            }
        }
    }

    #[test]
    fn no_event_leaves_from_behind_the_cursor() {
        let mut queue = Queue::default();
        for number in 0..4 {
            queue.push(number.into(), &[number], &mut vec![number], None);
            queue.advance();
        }
        queue.pop();
        let add_part = |_, event: &[u8], parts: &mut Vec<u8>| {
            parts.push(10 * event[0]);
            Ok::<_, ()>(())
        };
        queue.rewind();
        queue.revise(add_part).unwrap();
        assert!(queue.front().is_none() && queue.parts() == [1, 10, 2, 20, 3, 30]);
        queue.advance();
        queue.discard_unpreviewed();
        assert_eq!((queue.front().unwrap().number, queue.parts()), (1, &[1, 10][..]));
    }
}
