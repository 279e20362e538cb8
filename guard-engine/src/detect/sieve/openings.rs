//! An opening is a literal with which the [outline](super::outline) of a match can begin, its
//! context included. Each match of a machine begins with one of that machine's openings.

use std::collections::{BTreeMap, VecDeque};

use super::attempts::{Attempt, MatchEnd, step};
use super::outline::{self, OTHER};
use crate::detect::character::is_mark;
use crate::detect::machine::Automaton;
use crate::detect::program::Program;

#[derive(Default)]
pub(super) struct Openings {
    pub(super) literals: Vec<Vec<u8>>,
    /// A regex can take a character such as `’` as it is written, where the outline has `'`.
    pub(super) misses_altered_characters: bool,
}

impl Openings {
    pub(super) fn of(program: &Program, number: usize) -> Self {
        let machine = &program.machines[number];
        let mut openings = Self::default();
        if let Automaton::Trie(trie) = &machine.automaton {
            trie.for_each_literal(&mut |literal| {
                openings.literals.push(outline::symbols(literal).take(LITERAL_LENGTH).collect());
            });
            openings.literals.sort_unstable();
            openings.literals.dedup();
        } else {
            let attempt = |&state| Attempt { machine: number as u32, state };
            let budget = 200 + 50 * machine.targets.len().max(MIN_PATTERNS);
            openings.explore(program, machine.starts().iter().map(attempt).collect(), budget);
        }
        openings
    }

    /// Lengthens the literals, shortest first, for as long as that makes them much rarer.
    fn explore(&mut self, program: &Program, starts: Vec<Attempt>, budget: usize) {
        let mut waiting = VecDeque::from([(Vec::new(), Some(starts))]);
        while let Some((literal, attempts)) = waiting.pop_front() {
            let has_room = self.literals.len() + waiting.len() < budget;
            let branches = attempts
                .filter(|_| has_room && literal.len() < MAX_LENGTH && rarity(&literal) < RARE)
                .and_then(|attempts| branches(program, attempts))
                .filter(|branches| is_worth_branching(&literal, branches));
            let Some(branches) = branches else {
                self.literals.push(literal);
                continue;
            };
            self.misses_altered_characters |= branches.contains_key(&OTHER);
            for (symbol, attempts) in branches {
                waiting.push_back(([&literal[..], &[symbol]].concat(), attempts));
            }
        }
    }
}

/// The attempts after each symbol. They are `None` where the literal must end.
type Branches = BTreeMap<u8, Option<Vec<Attempt>>>;

/// Returns `None` if a match may end before the next symbol.
fn branches(program: &Program, mut attempts: Vec<Attempt>) -> Option<Branches> {
    attempts.sort_unstable();
    attempts.dedup();
    let mut next = Vec::new();
    // The outline does not show marks, so any number of them may have been taken.
    let mut index = 0;
    while let Some(&attempt) = attempts.get(index) {
        index += 1;
        for mark in (0..0x80).filter(|&byte| is_mark(byte)) {
            step(program, attempt, mark, &mut next).ok()?;
        }
        for attempt in next.drain(..) {
            if !attempts.contains(&attempt) {
                attempts.push(attempt);
            }
        }
        if attempts.len() > MAX_ATTEMPTS {
            return None;
        }
    }

    let mut branches = Branches::new();
    for byte in (0..=255).filter(|&byte| !is_mark(byte)) {
        let mut must_end = false;
        for &attempt in &attempts {
            match step(program, attempt, byte, &mut next) {
                Err(MatchEnd::BeforeIt) => return None,
                Err(MatchEnd::AfterIt) => must_end = true,
                Ok(()) => {}
            }
        }
        if !must_end && next.is_empty() {
            continue;
        }
        let symbol = if byte.is_ascii() { outline::symbol_of_ascii(byte) } else { OTHER };
        match branches.entry(symbol).or_insert(Some(Vec::new())) {
            Some(branch) if !must_end && symbol != OTHER => branch.append(&mut next),
            branch => *branch = None,
        }
        next.clear();
    }
    Some(branches)
}

/// Where almost anything may follow, longer literals would be many and no rarer.
fn is_worth_branching(literal: &[u8], branches: &Branches) -> bool {
    match literal.len() {
        0 => true,
        1 => branches.len() <= 40,
        2 => branches.len() <= 16,
        _ => branches.len() <= 8 && !branches.contains_key(&OTHER),
    }
}

/// Returns roughly the negative logarithm of how often a literal occurs in prose, code and logs.
fn rarity(literal: &[u8]) -> usize {
    literal.iter().map(|symbol| if matches!(symbol, b'0' | b' ' | b'-') { 1 } else { 4 }).sum()
}

pub(super) const MAX_LENGTH: usize = 12;
const LITERAL_LENGTH: usize = 8;
const RARE: usize = 24;
const MAX_ATTEMPTS: usize = 32;
/// A single pattern may be a long list of alternatives.
const MIN_PATTERNS: usize = 8;
