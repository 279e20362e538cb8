//! What an event means to its client, after masking: texts, tool calls and ends.

use std::ops::Range;

use crate::dialect::{Field, Form, Kind};

/// The pieces of one event, with their texts in one buffer.
#[derive(Default)]
pub(super) struct Pieces {
    pub(super) text: String,
    pub(super) all: Vec<Piece>,
    pub(super) has_masks: bool,
}

pub(super) enum Piece {
    /// More of a text or, if its key [is whole](Key::is_whole), a complete one, which may repeat
    /// what has come as deltas.
    Text(Key, Range<usize>),
    /// More of a call's name and arguments.
    CallDelta(Key, Call<Range<usize>>),
    /// A complete call, which may repeat the open one.
    WholeCall(Call<Range<usize>>),
    /// Token ids that may spell the text of so many later events.
    Ids {
        lookahead: u64,
    },
    /// A content block or an output item has ended.
    EndOfItem(u64),
    EndOfChoice(u64),
}

/// Which text a piece continues.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) struct Key {
    pub(super) choice: u64,
    pub(super) item: u64,
    pub(super) kind: Kind,
    /// The text ends with its event.
    pub(super) is_whole: bool,
}

pub(super) struct Call<T> {
    pub(super) id: T,
    pub(super) namespace: T,
    pub(super) name: T,
    pub(super) arguments: T,
    pub(super) form: Form,
    /// It has two names or two sets of arguments, and clients differ in which they take.
    pub(super) is_ambiguous: bool,
    /// Masking has changed its arguments.
    pub(super) is_masked: bool,
}

impl Key {
    /// The key of a call that goes on from event to event. With `has_items`, all choices are parts
    /// of one answer.
    pub(super) fn of_call(field: &Field, has_items: bool) -> Self {
        let (choice, item) =
            if has_items { (0, field.choice) } else { (field.choice, field.channel) };
        Self { choice, item, kind: Kind::ToolInput, is_whole: false }
    }
}

impl Pieces {
    /// More of a body that is nothing but text.
    pub(super) fn of_text(bytes: &[u8]) -> Self {
        let mut pieces = Self::default();
        let key = Key { choice: 0, item: 0, kind: Kind::Aside, is_whole: false };
        let text = pieces.store(bytes);
        pieces.all.push(Piece::Text(key, text));
        pieces
    }

    #[inline]
    pub(super) fn store(&mut self, bytes: &[u8]) -> Range<usize> {
        let start = self.text.len();
        match str::from_utf8(bytes) {
            Ok(text) => self.text.push_str(text),
            Err(_) => self.text.push_str(&String::from_utf8_lossy(bytes)),
        }
        start..self.text.len()
    }

    #[inline]
    pub(super) fn get(&self, range: &Range<usize>) -> &str {
        &self.text[range.clone()]
    }

    pub(super) fn call(&self, call: &Call<Range<usize>>) -> Call<&str> {
        let [id, namespace, name, arguments] =
            [&call.id, &call.namespace, &call.name, &call.arguments].map(|range| self.get(range));
        let Call { form, is_ambiguous, is_masked, .. } = *call;
        Call { id, namespace, name, arguments, form, is_ambiguous, is_masked }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.all.clear();
        self.text.clear();
        // One large event must not cost its size for the rest of the stream.
        self.text.shrink_to(64 * 1024);
    }
}
