//! The machines of a set of rules, and which of them can start at a byte.
//!
//! One unanchored DFA for all rules would grow exponentially with their counted repeats, and
//! would not know where a match began. Anchored machines stay small; the matcher starts one
//! wherever its first byte appears.

use super::machine::{Machine, Target, Traits};

#[derive(Clone)]
pub(super) struct Program {
    pub(super) machines: Vec<Machine>,
    /// The machines that can start at a byte, for each reading and place.
    starters: Vec<Vec<u32>>,
    /// Whether any machine starts in decoded text.
    pub(super) reads_decoded: bool,
}

/// A rule with `disguises` has each of its machines twice, one for each reading.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Reading {
    #[default]
    Plain,
    Decoded,
}

/// Where a character stands.
#[derive(Clone, Copy)]
pub(super) enum Place {
    WordStart,
    /// It goes on from an ASCII letter or digit.
    InAsciiWord,
    InOtherWord,
}

impl Program {
    /// The machines before `first_started` never start.
    pub(super) fn new(mut machines: Vec<Machine>, first_started: usize) -> Self {
        let started = machines.split_off(first_started);
        let starters = vec![Vec::new(); slot(Reading::Decoded, Place::InOtherWord, 255) + 1];
        Self { machines, starters, reads_decoded: false }.with(started)
    }

    /// Returns the same machines, of which none starts.
    pub(super) fn silenced(&self) -> Self {
        Self::new(self.machines.clone(), self.machines.len())
    }

    /// Adds machines, which do start.
    pub(super) fn with(self, added: Vec<Machine>) -> Self {
        let Self { mut machines, mut starters, mut reads_decoded } = self;
        let first_added = machines.len();
        machines.extend(added);
        for (index, machine) in machines.iter().enumerate().skip(first_added) {
            let Traits { reading, starts_word, follows_context, .. } = machine.traits;
            reads_decoded |= reading == Reading::Decoded && !follows_context;
            let after_letter = [machine.start(Some(b'a'))];
            let places = [
                (Place::WordStart, machine.starts(), !follows_context),
                (Place::InAsciiWord, &after_letter, !follows_context && !starts_word),
                (Place::InOtherWord, machine.starts(), !follows_context && !starts_word),
            ];
            for (place, starts, _) in places.into_iter().filter(|(.., may_start)| *may_start) {
                for byte in (0..=255).filter(|&byte| machine.can_start_with(starts, byte)) {
                    starters[slot(reading, place, byte)].push(index as u32);
                }
            }
        }
        Self { machines, starters, reads_decoded }
    }

    /// The rules whose values, or whose context, a machine matches.
    pub(super) fn rules_of(&self, machine: usize) -> impl Iterator<Item = usize> {
        self.machines[machine].targets.iter().map(|&(mut target)| {
            loop {
                match target {
                    Target::Context(next) => target = self.machines[next as usize].targets[0],
                    Target::Value(value) => return value.rule,
                }
            }
        })
    }

    #[inline]
    pub(super) fn starters(&self, reading: Reading, place: Place, byte: u8) -> &[u32] {
        &self.starters[slot(reading, place, byte)]
    }
}

#[inline]
fn slot(reading: Reading, place: Place, byte: u8) -> usize {
    (reading as usize * 3 + place as usize) << 8 | usize::from(byte)
}
