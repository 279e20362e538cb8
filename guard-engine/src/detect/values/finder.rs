//! Finds the vault's stand-ins in a text that arrives in pieces.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::vault::{Entry, Start, Vault};

/// It reads a text as it is written. A stand-in has no character that needs an escape.
#[derive(Clone, Default)]
pub(in crate::detect) struct Finder {
    /// The end of the text, if a stand-in begins with that.
    partial: Vec<u8>,
    /// They are in order, and none overlaps another.
    found: VecDeque<Found>,
}

#[derive(Clone)]
pub(in crate::detect) struct Found {
    pub(in crate::detect) range: Range<usize>,
    pub(in crate::detect) entry: Arc<Entry>,
}

impl Finder {
    /// `text` lies at `offset` of the whole.
    pub(in crate::detect) fn push(&mut self, vault: &Vault, offset: usize, text: &[u8]) {
        if vault.is_empty() {
            return;
        }
        let entries = vault.entries();
        let offset = offset - self.partial.len();
        self.partial.extend_from_slice(text);
        let mut at = 0;
        while at < self.partial.len() {
            match entries.start_of(&self.partial[at..]) {
                Start::StandIn(length, entry) => {
                    let range = offset + at..offset + at + length;
                    self.found.push_back(Found { range, entry: entry.clone() });
                    at += length;
                }
                Start::Partial => break,
                Start::Other => at += 1,
            }
        }
        self.partial.drain(..at);
    }

    /// Returns how many bytes at the text's end could still become a stand-in.
    pub(in crate::detect) fn pending(&self) -> usize {
        self.partial.len()
    }

    pub(in crate::detect) fn within(&self, range: Range<usize>) -> impl Iterator<Item = &Found> {
        let first = self.found.partition_point(|found| found.range.end <= range.start);
        self.found.range(first..).take_while(move |found| found.range.start < range.end)
    }

    /// Whether a match has nothing but stand-ins in it, and single bytes such as spaces.
    pub(in crate::detect) fn covers(&self, range: Range<usize>) -> bool {
        let mut covered = range.start;
        for found in self.within(range.clone()) {
            if found.range.start > covered + 1 {
                return false;
            }
            covered = found.range.end;
        }
        covered > range.start && range.end <= covered + 1
    }

    pub(in crate::detect) fn forget_before(&mut self, offset: usize) {
        while self.found.pop_front_if(|found| found.range.end <= offset).is_some() {}
    }

    pub(super) fn settle(&mut self) {
        self.partial.clear();
    }

    pub(super) fn clear(&mut self) {
        self.partial.clear();
        self.found.clear();
    }
}
