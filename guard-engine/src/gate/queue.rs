//! Events that wait, in the order in which they came.

use std::collections::VecDeque;

use crate::dialect::Effect;
use crate::wire::buffer::recycle;

/// Each event has some parts of type `EventPart` with it.
pub(super) struct Queue<EventPart> {
    events: VecDeque<(Lengths, Option<Effect>)>,
    bytes: Vec<u8>,
    parts: Vec<EventPart>,
    /// How much at the front of `bytes` and `parts` has left.
    gone: Lengths,
}

#[derive(Clone, Copy, Default)]
struct Lengths {
    bytes: usize,
    parts: usize,
}

impl<EventPart> Queue<EventPart> {
    pub(super) fn new() -> Self {
        Self {
            events: VecDeque::new(),
            bytes: Vec::new(),
            parts: Vec::new(),
            gone: Lengths::default(),
        }
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        event: &[u8],
        parts: impl IntoIterator<Item = EventPart>,
        effect: Option<Effect>,
    ) {
        let known = self.parts.len();
        self.bytes.extend_from_slice(event);
        self.parts.extend(parts);
        let lengths = Lengths { bytes: event.len(), parts: self.parts.len() - known };
        self.events.push_back((lengths, effect));
    }

    pub(super) fn len(&self) -> usize {
        self.events.len()
    }

    pub(super) fn front(&self) -> Option<(&[u8], &[EventPart], Option<Effect>)> {
        let (lengths, effect) = self.events.front()?;
        let bytes = &self.bytes[self.gone.bytes..][..lengths.bytes];
        Some((bytes, &self.parts[self.gone.parts..][..lengths.parts], *effect))
    }

    pub(super) fn pop(&mut self) {
        let Some((lengths, _)) = self.events.pop_front() else { return };
        self.gone.bytes += lengths.bytes;
        self.gone.parts += lengths.parts;
        if self.events.is_empty() {
            self.clear();
        } else if self.gone.bytes > self.bytes.len() / 2 {
            self.bytes.drain(..self.gone.bytes);
            self.parts.drain(..self.gone.parts);
            self.gone = Lengths::default();
        }
    }

    pub(super) fn clear(&mut self) {
        self.events.clear();
        self.parts.clear();
        recycle(&mut self.bytes);
        self.gone = Lengths::default();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// The memory that the waiting events take.
    pub(super) fn size(&self) -> usize {
        self.bytes.len() - self.gone.bytes + size_of_val(self.parts())
    }

    pub(super) fn parts(&self) -> &[EventPart] {
        &self.parts[self.gone.parts..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gate::part::EventPart;

    #[test]
    fn a_queue_that_never_empties_keeps_little_more_than_what_waits() {
        let mut queue = Queue::new();
        for number in 0..99 {
            queue.push(&[number; 10], [EventPart::Call, EventPart::Call], None);
            if number >= 3 {
                assert_eq!(queue.front().unwrap().0, [number - 3; 10]);
                queue.pop();
                assert_eq!(
                    (queue.size(), queue.parts().len()),
                    (30 + 6 * size_of::<EventPart>(), 6)
                );
                assert_eq!(queue.bytes.len(), 10 * (3 + usize::from(number - 2) % 4));
            }
        }
    }
}
