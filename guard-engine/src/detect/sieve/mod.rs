//! Tells the matcher which text it need not read. It finds nothing, and stops wherever it is not
//! sure.
//!
//! Most attempts die within a few letters. A [`Table`] follows those first letters of all machines
//! at once, at one look-up a byte, which suits a token. In long text, `aho-corasick` first looks
//! for the [openings] of all patterns, and the matcher reads only those that pass a [trial].

mod attempts;
mod openings;
mod outline;
mod search;
mod table;
#[cfg(test)]
mod tests;
mod trial;

use self::search::Search;
pub(super) use self::search::Starts;
use self::table::{State, Table};
pub(super) use self::trial::{fails, rules_out};
use super::program::Program;

/// The default sieve skips nothing.
#[derive(Default)]
pub(super) struct Sieve {
    table: Table,
    /// There is none if some pattern can open with almost anything, as an e-mail address can.
    search: Option<Search>,
}

/// Nothing that matters begins before `length`.
pub(super) struct Skip {
    pub(super) length: usize,
    /// The sieve stopped at this byte, or at the text's end. This is `None` if the rest can only be
    /// context so far, which holds nothing and may be looked at again with more text.
    pub(super) doubt: Option<usize>,
}

impl Sieve {
    pub(super) fn new(program: &Program) -> Self {
        Self { table: Table::new(program), search: Search::new(program) }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Finds where matches may begin in the first part of `text[from..]`, if that is worth a search.
    #[inline]
    pub(super) fn starts(&self, text: &[u8], from: usize) -> Option<Starts> {
        if text.len() - from < LONG_TEXT {
            return None;
        }
        Some(self.search.as_ref()?.starts(text, from))
    }

    /// Skips ahead in a text before which no attempt is open.
    #[inline]
    pub(super) fn skip(&self, follows_latin: bool, text: &[u8]) -> Skip {
        let mut state = State::clean(follows_latin);
        let mut length = 0;
        for (at, &byte) in text.iter().enumerate() {
            state = self.table.next(state, byte);
            if state == State::STOP {
                return Skip { length, doubt: Some(at) };
            }
            length = if state.is_clean() { at + 1 } else { length };
        }
        Skip { length, doubt: (!self.table.is_context(state)).then_some(text.len()) }
    }
}

const LONG_TEXT: usize = 192;
