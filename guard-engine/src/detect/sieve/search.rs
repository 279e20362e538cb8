//! Finds the openings of all patterns in a long text, with `aho-corasick`.
//!
//! That crate's vector search takes at most 64 literals, and the built-in detectors alone have
//! several hundred. So its automata are stepped here, over several stretches of the text at once.

use std::sync::Arc;

use aho_corasick::Anchored;
use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::dfa::DFA;
use aho_corasick::nfa::contiguous::NFA;

use super::openings::{MAX_LENGTH, Openings};
use super::outline::{MAX_TEXT, Outline};
use super::trial::is_inside_word;
use crate::detect::program::{Program, Reading};
use crate::detect::shared::{Fingerprint, Shared};

pub(super) struct Search {
    common: DFA,
    /// This says for each opening of `common` whether it counts only at the start of a word.
    starts_word: Vec<bool>,
    /// A long list would make a DFA too large. Each comes with its own `starts_word`.
    lists: Vec<(Arc<NFA>, bool)>,
    misses_altered_characters: bool,
}

/// The offsets at which a match may begin, counted from where the search began.
pub(in crate::detect) struct Starts {
    bits: [u64; MAX_TEXT / 64 + 1],
    /// Nothing is known from here on, since the rest of an opening may be yet to come.
    pub(in crate::detect) end: usize,
}

impl Search {
    pub(super) fn new(program: &Program) -> Option<Self> {
        let mut common = Vec::new();
        let mut starts_word = Vec::new();
        let mut lists = Vec::new();
        let mut misses_altered_characters = false;
        for (number, machine) in program.machines.iter().enumerate() {
            if machine.traits.follows_context || machine.traits.reading != Reading::Plain {
                continue;
            }
            let Openings { mut literals, misses_altered_characters: misses } =
                Openings::of(program, number);
            let single_symbols = literals.iter().filter(|literal| literal.len() == 1).count();
            if literals.iter().any(Vec::is_empty) || single_symbols > MAX_SINGLE_SYMBOLS {
                return None;
            }
            misses_altered_characters |= misses;
            if literals.len() > LONG_LIST || common.len() + literals.len() > MAX_COMMON {
                let build = || NFA::builder().prefilter(false).build(&literals);
                let list = LISTS.get_or_build(Fingerprint::of(&literals), build).ok()?;
                lists.push((list, machine.traits.starts_word));
            } else {
                common.append(&mut literals);
                starts_word.resize(common.len(), machine.traits.starts_word);
            }
        }
        let common = DFA::builder().prefilter(false).build(common).ok()?;
        (lists.len() <= MAX_LISTS).then_some(Self {
            common,
            starts_word,
            lists,
            misses_altered_characters,
        })
    }

    /// Searches from `from` on. The text before shows whether a word begins there.
    pub(super) fn starts(&self, text: &[u8], from: usize) -> Starts {
        let mut outline = Outline::new();
        outline.read(&text[from..]);
        let known = outline.length.saturating_sub(MAX_LENGTH);
        // A pattern may begin with the marks before a symbol.
        let marks_before = |symbol: usize| match symbol.checked_sub(1) {
            Some(previous) => {
                let start = outline.origin(previous);
                let rest = text[from + start + 1..].iter();
                let is_whole = text[from + start] >= 0xc0;
                start
                    + 1
                    + rest.take(3).take_while(|&&byte| is_whole && byte & 0xc0 == 0x80).count()
            }
            None => 0,
        };
        let mut starts = Starts { bits: [0; _], end: 0 };
        let mut mark = |symbol: usize, starts_word: bool| {
            if symbol >= known {
                return;
            }
            let at = outline.origin(symbol);
            if !(starts_word && is_inside_word(&text[..from + at], text[from + at])) {
                for at in marks_before(symbol).min(at)..=at {
                    starts.bits[at / 64] |= 1 << (at % 64);
                }
            }
        };

        find(&self.common, &outline, |symbol, opening| mark(symbol, self.starts_word[opening]));
        for (list, starts_word) in &self.lists {
            find(&**list, &outline, |symbol, _| mark(symbol, *starts_word));
        }
        for &altered in outline.altered.iter().filter(|_| self.misses_altered_characters) {
            for symbol in altered.saturating_sub(MAX_LENGTH)..=altered {
                mark(symbol, false);
            }
        }
        // The last known symbol is left to the matcher too, so that `end` is where a character is.
        starts.end = known.checked_sub(1).map_or(0, |last| outline.origin(last));
        starts
    }
}

impl Starts {
    #[inline]
    pub(in crate::detect) fn contains(&self, at: usize) -> bool {
        self.bits[at / 64] >> (at % 64) & 1 == 1
    }

    /// Returns the first start from `at` on, or else the end.
    #[inline]
    pub(in crate::detect) fn next(&self, mut at: usize) -> usize {
        while at < self.end {
            match self.bits[at / 64] >> (at % 64) {
                0 => at = (at / 64 + 1) * 64,
                bits => return self.end.min(at + bits.trailing_zeros() as usize),
            }
        }
        self.end
    }
}

/// Calls `found` with the first symbol and the number of each opening in the outline.
///
/// Each step of an automaton waits for the one before, so several lanes are read side by side.
#[inline(always)]
fn find(automaton: &impl Automaton, outline: &Outline, mut found: impl FnMut(usize, usize)) {
    let Ok(start) = automaton.start_state(Anchored::No) else {
        unreachable!("the automata are built for unanchored searches")
    };
    let width = outline.length.div_ceil(LANES);
    // Lanes overlap, so that an opening across a border is whole in the earlier one.
    let steps = width + MAX_LENGTH - 1;
    let mut states = [start; LANES];
    let mut at = 0;
    while at < steps {
        let lanes = std::array::from_fn(|lane| &outline.symbols[lane * width..][at..steps]);
        at += advance(automaton, &mut states, lanes);
        for (lane, &state) in
            states.iter().enumerate().filter(|(_, state)| automaton.is_match(**state))
        {
            for index in 0..automaton.match_len(state) {
                let opening = automaton.match_pattern(state, index);
                found(lane * width + at - automaton.pattern_len(opening), opening.as_usize());
            }
        }
    }
}

/// Steps until an opening ends in some lane, and returns the number of steps. It calls nothing, so
/// that all states stay in registers.
#[inline(never)]
fn advance(
    automaton: &impl Automaton,
    states: &mut [StateID; LANES],
    lanes: [&[u8]; LANES],
) -> usize {
    let [a, b, c, d] = lanes.map(<[u8]>::iter);
    let mut now = *states;
    let mut steps = 0;
    for (((a, b), c), d) in a.zip(b).zip(c).zip(d) {
        for (state, &symbol) in now.iter_mut().zip([a, b, c, d]) {
            *state = automaton.next_state(Anchored::No, *state, symbol);
        }
        steps += 1;
        if now.iter().any(|&state| automaton.is_special(state)) {
            break;
        }
    }
    *states = now;
    steps
}

static LISTS: Shared<NFA> = Shared::new();

const LANES: usize = 4;
const LONG_LIST: usize = 1500;
const MAX_COMMON: usize = 8000;
/// With more passes than this, or with more symbols that open a match alone, the table is faster.
const MAX_LISTS: usize = 8;
const MAX_SINGLE_SYMBOLS: usize = 12;
