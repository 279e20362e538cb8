//! An anchored DFA that also knows when a match is certain and when none can follow.
//!
//! `regex-automata` builds it. That crate reports each match one byte late, which would hold a
//! token back after every match and every near miss; the tables here remove the delay wherever
//! the next byte cannot matter.

use std::collections::BTreeSet;
use std::ops::Range;

use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::primitives::StateID;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use regex_syntax::hir::Hir;
use rustc_hash::FxHashMap;

use super::PatternError;

pub(super) struct Dfa {
    classes: [u8; 256],
    /// Each state has this many transitions: one for each byte class, and one for the end of the
    /// text.
    stride: usize,
    next: Vec<u32>,
    /// Start states are indexed by the byte before the start. The last is for the start of the
    /// text.
    starts: Vec<u32>,
    distinct_starts: Vec<u32>,
    states: Vec<State>,
    patterns: Vec<u32>,
}

#[derive(Clone, Default)]
struct State {
    ended: Range<u32>,
    certain: Range<u32>,
    spent: bool,
    /// It is alive, and has no match.
    is_quiet: bool,
}

impl Dfa {
    pub(super) const DEAD: u32 = 0;

    /// With `looks_ahead`, a match counts only once the byte after it has been seen.
    pub(super) fn new(
        hirs: &[Hir],
        kind: MatchKind,
        looks_ahead: bool,
    ) -> Result<Self, PatternError> {
        let nfa = thompson::Compiler::new()
            .configure(
                thompson::Config::new()
                    .which_captures(WhichCaptures::None)
                    .nfa_size_limit(Some(MAX_DFA_BYTES)),
            )
            .build_many_from_hir(hirs)
            .map_err(|_| PatternError::TooLarge)?;
        let config = dense::Config::new()
            .match_kind(kind)
            .start_kind(StartKind::Anchored)
            .accelerate(false)
            .dfa_size_limit(Some(MAX_DFA_BYTES))
            .determinize_size_limit(Some(MAX_DFA_BYTES));
        let dense = dense::Builder::new().configure(config).build_from_nfa(&nfa);
        let mut dfa = Self::copy(&dense.map_err(|_| PatternError::TooLarge)?);
        dfa.look_one_byte_ahead(looks_ahead);
        Ok(dfa)
    }

    pub(super) fn start(&self, before: Option<u8>) -> u32 {
        self.starts[before.map_or(256, usize::from)]
    }

    pub(super) fn distinct_starts(&self) -> &[u32] {
        &self.distinct_starts
    }

    #[inline]
    pub(super) fn next(&self, state: u32, byte: u8) -> u32 {
        self.next[state as usize * self.stride + usize::from(self.classes[usize::from(byte)])]
    }

    /// Steps over the ASCII bytes at which nothing matches or ends. Returns the state after them,
    /// and their number.
    #[inline]
    pub(super) fn run(&self, mut state: u32, text: &[u8]) -> (u32, usize) {
        for (at, &byte) in text.iter().enumerate() {
            let next = self.next(state, byte);
            if !(byte.is_ascii() && self.states[next as usize].is_quiet) {
                return (state, at);
            }
            state = next;
        }
        (state, text.len())
    }

    pub(super) fn next_at_end(&self, state: u32) -> u32 {
        self.successors(state)[self.stride - 1]
    }

    /// Returns the patterns whose match ended before the byte that led to this state.
    #[inline]
    pub(super) fn ended(&self, state: u32) -> &[u32] {
        self.list(&self.states[state as usize].ended)
    }

    /// Returns the patterns that match up to here, whatever follows.
    #[inline]
    pub(super) fn certain(&self, state: u32) -> &[u32] {
        self.list(&self.states[state as usize].certain)
    }

    /// Tells whether every match from this start is known.
    #[inline]
    pub(super) fn is_spent(&self, state: u32) -> bool {
        self.states[state as usize].spent
    }

    fn copy(dense: &dense::DFA<Vec<u32>>) -> Self {
        let classes: [u8; 256] = std::array::from_fn(|byte| dense.byte_classes().get(byte as u8));
        let samples: Vec<u8> = (0..=255)
            .filter(|&byte| {
                byte == 0 || classes[usize::from(byte)] != classes[usize::from(byte) - 1]
            })
            .collect();
        let mut dfa = Self {
            classes,
            stride: samples.len() + 1,
            next: vec![Self::DEAD; samples.len() + 1],
            starts: Vec::new(),
            distinct_starts: Vec::new(),
            states: vec![State::default()],
            patterns: Vec::new(),
        };

        let mut numbers = FxHashMap::default();
        let mut found: Vec<StateID> = Vec::new();
        let mut number = |id: StateID, found: &mut Vec<StateID>| {
            if dense.is_dead_state(id) {
                return Self::DEAD;
            }
            *numbers.entry(id).or_insert_with(|| {
                found.push(id);
                found.len() as u32
            })
        };
        for before in (0..=255).map(Some).chain([None]) {
            let config = start::Config::new().anchored(Anchored::Yes).look_behind(before);
            // This fails only for quit bytes and unanchored starts, and neither is configured.
            let start = dense.start_state(&config).expect("an anchored start state");
            dfa.starts.push(number(start, &mut found));
        }
        dfa.distinct_starts = BTreeSet::from_iter(dfa.starts.clone()).into_iter().collect();
        while let Some(&id) = found.get(dfa.states.len() - 1) {
            let successors = samples.iter().map(|&byte| dense.next_state(id, byte));
            for successor in successors.chain([dense.next_eoi_state(id)]) {
                dfa.next.push(number(successor, &mut found));
            }
            let matches = if dense.is_match_state(id) { dense.match_len(id) } else { 0 };
            let ended = dfa.store((0..matches).map(|at| dense.match_pattern(id, at).as_u32()));
            dfa.states.push(State { ended, ..State::default() });
        }
        dfa
    }

    fn look_one_byte_ahead(&mut self, looks_ahead: bool) {
        let states = 0..self.states.len() as u32;
        let last: Vec<bool> =
            states.clone().map(|s| self.successors(s).iter().all(|&s| s == Self::DEAD)).collect();
        for state in states {
            let successors = self.successors(state);
            let mut certain = self.ended(successors[0]).to_vec();
            certain
                .retain(|p| !looks_ahead && successors.iter().all(|&s| self.ended(s).contains(p)));
            let spent = successors
                .iter()
                .all(|&s| last[s as usize] && self.ended(s).iter().all(|p| certain.contains(p)));
            let certain = self.store(certain.into_iter());
            let state = &mut self.states[state as usize];
            state.is_quiet = !spent && certain.is_empty() && state.ended.is_empty();
            state.certain = certain;
            state.spent = spent;
        }
    }

    fn successors(&self, state: u32) -> &[u32] {
        &self.next[state as usize * self.stride..][..self.stride]
    }

    fn store(&mut self, patterns: impl Iterator<Item = u32>) -> Range<u32> {
        let start = self.patterns.len() as u32;
        self.patterns.extend(patterns);
        start..self.patterns.len() as u32
    }

    #[inline]
    fn list(&self, range: &Range<u32>) -> &[u32] {
        &self.patterns[range.start as usize..range.end as usize]
    }
}

const MAX_DFA_BYTES: usize = 32 << 20;
