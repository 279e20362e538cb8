//! What an event has in it, as far as its release is concerned.

use std::ops::Range;

use crate::dialect::{Field, Mark, Spelling};

/// Something in an event that it has to wait for, or that may have to be rewritten.
pub(super) enum Part {
    Delta {
        place: Place,
        channel: usize,
        range: Range<usize>,
    },
    /// A delta or all the text so far, with where it lies in the channel of each reading.
    Growing {
        place: Place,
        key: u64,
        epoch: u32,
        whole: (usize, usize),
        delta: Option<(usize, Range<usize>)>,
    },
    Mirror {
        span: Range<usize>,
        choice: usize,
        reach: Option<usize>,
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
    },
    /// The event names a tool.
    Call,
    /// The event belongs to this choice.
    Choice {
        key: u64,
        ends: bool,
    },
}

pub(super) struct Place {
    pub(super) span: Range<usize>,
    pub(super) spelling: Spelling,
}

impl Part {
    #[inline]
    pub(super) fn mark(&self) -> Option<Mark> {
        match *self {
            Self::Delta { .. } | Self::Growing { .. } | Self::Call => Some(Mark::Text),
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
