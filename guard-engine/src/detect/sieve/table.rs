//! One automaton for the first letters of all machines. A state is a set of open attempts; only the
//! likeliest sets find room.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::attempts::{Attempt, step};
use crate::detect::character::{Character, Role};
use crate::detect::escape;
use crate::detect::program::{Place, Program, Reading};

#[derive(Default)]
pub(super) struct Table {
    /// Each state has a row, with a slot for each ASCII byte.
    next: Vec<[State; ROW]>,
    /// This says for each state whether all of its open attempts are of context.
    is_context: Vec<bool>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) struct State(u16);

impl State {
    pub(super) const STOP: Self = Self(u16::MAX);

    /// Returns the state in which no attempt is open.
    #[inline]
    pub(super) fn clean(follows_latin: bool) -> Self {
        Self(follows_latin.into())
    }

    #[inline]
    pub(super) fn is_clean(self) -> bool {
        self.0 < 2
    }
}

impl Table {
    pub(super) fn new(program: &Program) -> Self {
        let mut builder = Builder::new(program);
        let mut waiting = BinaryHeap::from([Reverse((0, 0)), Reverse((0, 1))]);
        let mut rows = Vec::new();
        while let Some(Reverse((rarity, set))) = waiting.pop().filter(|_| rows.len() < MAX_ROWS) {
            if builder.sets[set].state != State::STOP {
                continue;
            }
            builder.sets[set].state = State(rows.len() as u16);
            let row: [_; ROW] = std::array::from_fn(|byte| builder.after(set, byte as u8));
            for (byte, next) in (0..).zip(row) {
                let Some(next) = next else { continue };
                let rarity = rarity + rarity_of(byte);
                if rarity < builder.sets[next].rarity {
                    builder.sets[next].rarity = rarity;
                    waiting.push(Reverse((rarity, next)));
                }
            }
            rows.push((set, row));
        }

        let state_of = |set: Option<usize>| set.map_or(State::STOP, |set| builder.sets[set].state);
        let is_context = |set: usize| {
            let mut attempts = builder.sets[set].attempts.iter();
            attempts.all(|attempt| program.machines[attempt.machine as usize].is_context())
        };
        Self {
            next: rows.iter().map(|(_, row)| row.map(state_of)).collect(),
            is_context: rows.iter().map(|(set, _)| is_context(*set)).collect(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.next.is_empty()
    }

    #[inline(always)]
    pub(super) fn next(&self, state: State, byte: u8) -> State {
        let slot = self.next.get(usize::from(state.0)).and_then(|row| row.get(usize::from(byte)));
        slot.copied().unwrap_or(State::STOP)
    }

    #[inline]
    pub(super) fn is_context(&self, state: State) -> bool {
        self.is_context.get(usize::from(state.0)) == Some(&true)
    }
}

/// Numbers the sets of attempts as they turn up.
struct Builder<'a> {
    program: &'a Program,
    sets: Vec<Set>,
    /// The first map is for sets after no letter or digit.
    numbers: [FxHashMap<Rc<[Attempt]>, usize>; 2],
    /// The set that each byte leads to from a clean state.
    fresh: [[Option<usize>; ROW]; 2],
    next: Vec<Attempt>,
}

struct Set {
    follows_latin: bool,
    attempts: Rc<[Attempt]>,
    rarity: u32,
    /// It is `STOP` until the set gets a row.
    state: State,
}

impl<'a> Builder<'a> {
    fn new(program: &'a Program) -> Self {
        let mut builder = Self {
            program,
            sets: Vec::new(),
            numbers: Default::default(),
            fresh: [[None; ROW]; 2],
            next: Vec::new(),
        };
        builder.number(false);
        builder.number(true);
        builder.fresh = [false, true].map(|follows_latin| {
            std::array::from_fn(|byte| builder.begun_at(follows_latin, byte as u8))
        });
        builder
    }

    fn begun_at(&mut self, follows_latin: bool, byte: u8) -> Option<usize> {
        if escape::may_begin_with(byte) {
            return None;
        }
        let is_latin = byte.is_ascii_alphanumeric();
        let place = if follows_latin && is_latin { Place::InAsciiWord } else { Place::WordStart };
        self.next.clear();
        for &number in self.program.starters(Reading::Plain, place, byte) {
            let machine = &self.program.machines[number as usize];
            let after_letter = [machine.start(Some(b'a'))];
            for &state in if follows_latin { &after_letter } else { machine.starts() } {
                step(self.program, Attempt { machine: number, state }, byte, &mut self.next)
                    .ok()?;
            }
        }
        self.number(is_latin)
    }

    /// Returns the set after a byte, or `None` if a match may end here.
    fn after(&mut self, set: usize, byte: u8) -> Option<usize> {
        let Set { follows_latin, attempts, .. } = &self.sets[set];
        let fresh = self.fresh[usize::from(*follows_latin)][usize::from(byte)]?;
        self.next.clear();
        // A mark of emphasis may also be passed over.
        if Character::first(&[byte]).role != Role::Text {
            self.next.extend_from_slice(attempts);
        }
        for &attempt in attempts.iter() {
            step(self.program, attempt, byte, &mut self.next).ok()?;
        }
        if self.next.is_empty() {
            return Some(fresh);
        }
        self.next.extend_from_slice(&self.sets[fresh].attempts);
        self.number(byte.is_ascii_alphanumeric())
    }

    /// Returns the number of the set that has been gathered in `next`, unless it is too large.
    fn number(&mut self, follows_latin: bool) -> Option<usize> {
        self.next.sort_unstable();
        self.next.dedup();
        if self.next.len() > MAX_ATTEMPTS {
            return None;
        }
        let numbers = &mut self.numbers[usize::from(follows_latin)];
        if let Some(&known) = numbers.get(&self.next[..]) {
            return Some(known);
        }
        let attempts = Rc::<[Attempt]>::from(&self.next[..]);
        numbers.insert(attempts.clone(), self.sets.len());
        self.sets.push(Set { follows_latin, attempts, rarity: u32::MAX, state: State::STOP });
        Some(self.sets.len() - 1)
    }
}

/// Returns roughly the negative logarithm of a byte's share in ordinary text.
fn rarity_of(byte: u8) -> u32 {
    match byte {
        b' ' | b'a' | b'e' | b'i' | b'n' | b'o' | b'r' | b's' | b't' => 3,
        b'0'..=b'9' => 4,
        b'j' | b'q' | b'x' | b'z' => 7,
        b'a'..=b'z' => 4,
        _ => 7,
    }
}

const ROW: usize = 128;
/// These limits bound the time that building the table takes.
const MAX_ROWS: usize = 1024;
const MAX_ATTEMPTS: usize = 48;
