//! The sieve's automaton. A state is a set of open attempts; only the likeliest sets find room.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::ESCAPES;
use crate::detect::character::{Character, Role, Word};
use crate::detect::machine::{DEAD, Target};
use crate::detect::program::Program;

pub(super) struct Table {
    /// The table is as long as any index can be, so that a look-up needs no bounds check.
    next: Box<[u16; SLOTS]>,
    /// This says for each row whether all of its open attempts are of context.
    is_context: [bool; ROWS],
}

/// The offset of a row.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) struct State(u16);

impl State {
    /// This state leads only to itself.
    pub(super) const STOP: Self = Self(0);

    /// Returns the state in which no attempt is open.
    #[inline]
    pub(super) fn clean(follows_latin: bool) -> Self {
        Self((1 + u16::from(follows_latin)) * ROW as u16)
    }

    #[inline]
    pub(super) fn is_clean(self) -> bool {
        self == Self::clean(false) || self == Self::clean(true)
    }
}

impl Table {
    pub(super) fn new(program: &Program, is_left_out: impl Fn(u32) -> bool) -> Self {
        let starts = (0..).zip(&program.machines).map(|(number, machine)| {
            if is_left_out(number) { Vec::new() } else { machine.starts() }
        });
        let starts: Vec<_> = starts.collect();
        let clean = |follows_latin| Reverse((0, Rc::new(Open(follows_latin, Vec::new()))));
        let mut waiting = BinaryHeap::from([clean(false), clean(true)]);
        let mut table = Self::default();
        let mut rows = FxHashMap::default();
        let mut edges = Vec::new();
        while let Some(Reverse((rarity, open))) = waiting.pop().filter(|_| rows.len() + 1 < ROWS) {
            if rows.contains_key(&open) {
                continue;
            }
            let row = rows.len() + 1;
            table.is_context[row] = open
                .1
                .iter()
                .all(|attempt| program.machines[attempt.machine as usize].is_context());
            for byte in 0..0x80 {
                if let Some(next) = open.after(program, &starts, byte).map(Rc::new) {
                    edges.push((row * ROW + usize::from(byte), next.clone()));
                    if !rows.contains_key(&next) {
                        waiting.push(Reverse((rarity + rarity_of(byte), next)));
                    }
                }
            }
            rows.insert(open, (row * ROW) as u16);
        }
        for (slot, next) in edges {
            table.next[slot] = rows.get(&next).copied().unwrap_or(State::STOP.0);
        }
        table
    }

    #[inline(always)]
    pub(super) fn next(&self, state: State, byte: u8) -> State {
        self.next_if_ascii(state, byte.min(0x80))
    }

    /// Returns the state after an ASCII byte. For any other byte the result means nothing.
    #[inline(always)]
    pub(super) fn next_if_ascii(&self, state: State, byte: u8) -> State {
        State(self.next[usize::from(state.0) + usize::from(byte)])
    }

    #[inline]
    pub(super) fn is_context(&self, state: State) -> bool {
        self.is_context[usize::from(state.0) / ROW]
    }
}

impl Default for Table {
    fn default() -> Self {
        let next = vec![State::STOP.0; SLOTS].try_into().expect("the length is the array's");
        Self { next, is_context: [false; ROWS] }
    }
}

/// Holds whether the last byte was a letter or digit, and the attempts that are open.
#[derive(Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Open(bool, Vec<Attempt>);

#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Attempt {
    machine: u32,
    state: u32,
}

impl Open {
    /// Returns the attempts after a byte, or `None` if a match may end here. It may keep attempts
    /// that the matcher would not, and never the reverse.
    fn after(&self, program: &Program, starts: &[Vec<u32>], byte: u8) -> Option<Self> {
        let Self(follows_latin, open) = self;
        let character = Character::first(&[byte]);
        if ESCAPES.contains(&byte) {
            return None;
        }
        let begin = |machine: u32| {
            starts[machine as usize].iter().map(move |&state| Attempt { machine, state })
        };
        let is_latin = character.word == Word::Latin;
        let starters = program.starters(*follows_latin && is_latin, byte);
        let mut waiting = open.clone();
        waiting.extend(starters.iter().flat_map(|&machine| begin(machine)));
        // A mark of emphasis may also be passed over.
        let mut kept = if character.role == Role::Text { Vec::new() } else { open.clone() };
        while let Some(attempt) = waiting.pop() {
            let machine = &program.machines[attempt.machine as usize];
            let (spelling, _) = character.spelling(machine.traits.lower_case);
            let (state, ended) = machine.next(attempt.state, spelling[0]);
            for &pattern in ended {
                let Target::Context(value) = machine.targets[pattern as usize] else { return None };
                waiting.extend(begin(value));
            }
            match (state != DEAD).then(|| machine.certain(state)) {
                None | Some(([], true)) => {}
                Some(([], false)) => kept.push(Attempt { state, ..attempt }),
                Some(_) => return None,
            }
        }
        kept.sort_unstable();
        kept.dedup();
        (kept.len() <= MAX_ATTEMPTS).then_some(Self(is_latin, kept))
    }
}

/// Returns roughly the negative logarithm of a byte's share in ordinary text.
fn rarity_of(byte: u8) -> u32 {
    match byte {
        b' ' | b'a'..=b'z' => 2,
        b'0'..=b'9' => 3,
        _ => 6,
    }
}

/// A row has a slot for each ASCII byte, and one for all other bytes.
const ROW: usize = 129;
/// There are as many rows as a `u16` can address.
const ROWS: usize = (1 << 16) / ROW;
const SLOTS: usize = (1 << 16) + 256;
/// This limit bounds the time that building the table takes.
const MAX_ATTEMPTS: usize = 32;
