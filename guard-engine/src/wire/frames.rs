//! Cuts a stream into events. An event is parsed where it lies; only an unfinished one is copied.

use super::buffer::recycle;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Framing {
    /// A server-sent event reaches up to and including a blank line.
    Sse,
    /// Each line is one JSON value.
    Lines,
    /// An event is a WebSocket message, after one byte for its opcode. It needs no framer.
    Message,
}

pub(crate) struct Framer {
    framing: Framing,
    tail: Vec<u8>,
    line_is_empty: bool,
    after_cr: bool,
}

impl Framer {
    pub(crate) fn new(framing: Framing) -> Self {
        Self { framing, tail: Vec::new(), line_is_empty: true, after_cr: false }
    }

    pub(crate) fn framing(&self) -> Framing {
        self.framing
    }

    /// Calls `each` with every event that `bytes` completes, its ending included.
    pub(crate) fn push<E>(
        &mut self,
        mut bytes: &[u8],
        mut each: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(length) = self.event_length(bytes) {
            let (event, rest) = bytes.split_at(length);
            bytes = rest;
            if self.tail.is_empty() {
                each(event)?;
            } else {
                self.tail.extend_from_slice(event);
                each(&self.tail)?;
                recycle(&mut self.tail);
            }
        }
        self.tail.extend_from_slice(bytes);
        Ok(())
    }

    /// Takes the rest of the unfinished event off `bytes`, and gives that event away if it is whole.
    pub(crate) fn complete_tail(&mut self, bytes: &mut &[u8]) -> Option<Vec<u8>> {
        let length = self.event_length(bytes);
        self.tail.extend_from_slice(bytes.split_off(..length.unwrap_or(bytes.len()))?);
        length.map(|_| std::mem::take(&mut self.tail))
    }

    /// Returns the bytes of the unfinished event.
    pub(crate) fn tail(&self) -> &[u8] {
        &self.tail
    }

    fn event_length(&mut self, bytes: &[u8]) -> Option<usize> {
        if self.framing == Framing::Lines {
            // Early vLLM ends each value with a NUL.
            return memchr::memchr2(b'\n', 0, bytes).map(|at| at + 1);
        }
        let mut at = 0;
        // The blank line that ends an event needs no search.
        let line_end = |rest: &[u8]| match rest {
            [b'\n', ..] => Some(0),
            _ => memchr::memchr2(b'\n', b'\r', rest),
        };
        while let Some(distance) = line_end(&bytes[at..]) {
            let byte = bytes[at + distance];
            let completes_crlf = distance == 0 && self.after_cr && byte == b'\n';
            let ends_event = distance == 0 && self.line_is_empty && !completes_crlf;
            at += distance + 1;
            self.line_is_empty = true;
            self.after_cr = byte == b'\r';
            if ends_event && self.after_cr && bytes.get(at) == Some(&b'\n') {
                self.after_cr = false;
                return Some(at + 1);
            }
            // When a cut parts the CR and LF that end an event, the LF leaves as an empty event.
            if ends_event || (completes_crlf && at == 1 && self.tail.is_empty()) {
                return Some(at);
            }
        }
        if at < bytes.len() {
            self.line_is_empty = false;
            self.after_cr = false;
        }
        None
    }
}
