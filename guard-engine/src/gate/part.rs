//! What an event has in it, as far as its release is concerned.

use std::ops::Range;

use crate::dialect::{Field, Mark, Spelling};

/// Something in an event that it has to wait for, or that may have to be rewritten.
pub(super) enum Part {
    Delta {
        place: Place,
        stretch: Stretch,
    },
    /// A delta or all the text so far, with where it lies in the channel of each reading.
    Growing {
        place: Place,
        choice: u32,
        key: u64,
        epoch: u32,
        whole: (usize, usize),
        delta: Option<Stretch>,
    },
    /// A string that is read alone, as a delta and, inside a list, as a part of that.
    Unlisted {
        place: Place,
        delta: Stretch,
        in_list: Option<Stretch>,
        matches_alone: bool,
    },
    Mirror {
        place: Place,
        /// If it waits: a choice, and how much of its text must be settled.
        reach: Option<(usize, usize)>,
        /// It may spell a prompt that holds something masked.
        shows_prompt: bool,
    },
    /// Text inside a mirror, up to this offset of its channel.
    Token {
        channel: usize,
        end: usize,
    },
    /// A whole text, already masked.
    Replace {
        span: Range<usize>,
        with: Vec<u8>,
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
    /// A field that contracts, units and checks will read once it is masked.
    Read(Field),
}

pub(super) struct Place {
    pub(super) span: Range<usize>,
    pub(super) spelling: Spelling,
}

/// Where a text lies in a channel.
pub(super) struct Stretch {
    pub(super) channel: usize,
    pub(super) range: Range<usize>,
}

impl Part {
    #[inline]
    pub(super) fn mark(&self) -> Option<Mark> {
        match *self {
            Self::Delta { .. } | Self::Growing { .. } | Self::Unlisted { .. } | Self::Call => {
                Some(Mark::Text)
            }
            Self::Choice { key, ends } => Some(Mark::Choice { key, ends }),
            _ => None,
        }
    }
}

impl Place {
    pub(super) fn of(field: &Field) -> Self {
        Self { span: field.span.clone(), spelling: field.spelling }
    }
}
