//! What an event has in it, as far as its release is concerned.

use std::ops::Range;

use crate::dialect::{Encoding, Field, ProgressMark};

/// Something in an event that it has to wait for, or that may have to be rewritten.
pub(super) enum EventPart {
    Delta {
        place: FieldSpan,
        stretch: Stretch,
    },
    /// A delta or all the text so far, with where it lies in the channel of each reading.
    Growing {
        place: FieldSpan,
        choice: u32,
        key: u64,
        epoch: u32,
        whole: (usize, usize),
        delta: Option<Stretch>,
    },
    /// A string that is read alone, as a delta and, inside a list, as a part of that.
    Unlisted {
        place: FieldSpan,
        delta: Stretch,
        in_list: Option<Stretch>,
        matches_alone: bool,
    },
    TokenEcho {
        place: FieldSpan,
        /// If it waits, this has a choice and how much of its text must be settled.
        reach: Option<(usize, usize)>,
        /// It is also emptied if the prompt holds something that the rules mask.
        may_spell_prompt: bool,
    },
    /// Text inside a token echo, up to this offset of its channel.
    Token {
        channel: usize,
        end: usize,
    },
    /// A whole text, already masked.
    Replace {
        span: Range<usize>,
        with: Vec<u8>,
        /// The same with the values of its stand-ins, if it has any.
        restored: Option<Box<[u8]>>,
        /// No letter or digit of the text is left.
        hides_all: bool,
    },
    /// The event names a tool.
    Call,
    /// The event belongs to this choice.
    Choice {
        key: u64,
        ends: bool,
    },
    /// A field that the release stage will read once it is masked.
    Read(Field),
}

pub(super) struct FieldSpan {
    pub(super) span: Range<usize>,
    pub(super) encoding: Encoding,
}

/// Where a text lies in a channel.
pub(super) struct Stretch {
    pub(super) channel: usize,
    pub(super) range: Range<usize>,
}

impl EventPart {
    #[inline]
    pub(super) fn mark(&self) -> Option<ProgressMark> {
        match *self {
            Self::Delta { .. } | Self::Growing { .. } | Self::Unlisted { .. } | Self::Call => {
                Some(ProgressMark::Text)
            }
            Self::Choice { key, ends } => Some(ProgressMark::Choice { key, ends }),
            _ => None,
        }
    }
}

impl FieldSpan {
    pub(super) fn of(field: &Field) -> Self {
        Self { span: field.span.clone(), encoding: field.encoding }
    }
}
