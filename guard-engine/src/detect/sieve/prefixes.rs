//! A bit for the hash of each literal's first bytes. Its size does not depend on how they branch.

use crate::detect::character::{Character, Role};
use crate::detect::machine::{Automaton, DEAD, Machine};
use crate::detect::program::Program;

pub(super) struct Prefixes {
    pub(super) machine: usize,
    /// The width is the length of the shortest literal, up to eight.
    width: usize,
    /// The bitmap's length is a power of two.
    bits: Vec<u64>,
}

impl Prefixes {
    /// Builds the filter, or returns `None` for a machine that is not a long list.
    pub(super) fn of(program: &Program, machine: usize) -> Option<Self> {
        let Automaton::Trie(trie) = &program.machines[machine].automaton else { return None };
        if trie.len() <= SHORT_LIST {
            return None;
        }
        let (width, starts) = trie.prefixes(size_of::<u64>());
        let mut prefixes = Self { machine, width, bits: vec![0; starts.len().next_power_of_two()] };
        for start in starts {
            let (word, bit) = prefixes.place(start);
            prefixes.bits[word] |= bit;
        }
        Some(prefixes)
    }

    /// Finds the first offset at which a literal may begin.
    pub(super) fn first(&self, program: &Program, text: &[u8]) -> usize {
        let mut recent = 0;
        for (at, &byte) in text.iter().enumerate() {
            let start = (at + 1).saturating_sub(self.width);
            recent = recent << 8 | u64::from(byte);
            let (word, bit) = self.place(recent);
            if !is_plain(byte)
                || (self.bits[word] & bit != 0
                    && survives(&program.machines[self.machine], &text[start..]))
            {
                return start;
            }
        }
        (text.len() + 1).saturating_sub(self.width)
    }

    /// Returns the word and the bit for the last `width` bytes of `recent`, in upper or lower case.
    #[inline]
    fn place(&self, recent: u64) -> (usize, u64) {
        let key = (recent | 0x2020_2020_2020_2020) & u64::MAX >> (64 - 8 * self.width);
        let hash = (key ^ key >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((hash >> 32) as usize & (self.bits.len() - 1), 1 << (hash >> 58))
    }
}

/// Tells whether a literal may begin with the text.
#[inline(never)]
fn survives(machine: &Machine, text: &[u8]) -> bool {
    let mut state = machine.start(None);
    for &byte in text.iter().take_while(|&&byte| is_plain(byte)) {
        let byte = if machine.traits.lower_case { byte.to_ascii_lowercase() } else { byte };
        match machine.next(state, byte) {
            (DEAD, []) => return false,
            (next, []) if machine.certain(next).0.is_empty() => state = next,
            _ => break,
        }
    }
    true
}

/// Tells whether the byte has only one reading.
#[inline]
fn is_plain(byte: u8) -> bool {
    byte.is_ascii() && Character::first(&[byte]).role == Role::Text
}

const SHORT_LIST: usize = 32;
