//! Passes over ordinary text at one table look-up a byte.
//!
//! Most attempts die within a few letters. The sieve is one automaton for those first letters of
//! all machines at once. It finds nothing: it only tells the matcher how far it may skip, and stops
//! wherever it is not sure.

mod prefixes;
mod table;

use self::prefixes::Prefixes;
use self::table::{State, Table};
use super::program::Program;

/// The default sieve skips nothing.
#[derive(Default)]
pub(super) struct Sieve {
    table: Table,
    /// These filters stand in for the lists of literals that would fill the table.
    lists: Vec<Prefixes>,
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
        let lists: Vec<_> = (0..program.machines.len())
            .filter_map(|machine| Prefixes::of(program, machine))
            .collect();
        let is_listed = |machine: u32| lists.iter().any(|list| list.machine == machine as usize);
        Self { table: Table::new(program, is_listed), lists }
    }

    /// Finds where the first literal of a long list may begin, if that is before the text's end.
    #[inline]
    pub(super) fn first_listed(&self, program: &Program, text: &[u8]) -> Option<usize> {
        self.lists.iter().map(|list| list.first(program, text)).min().filter(|&at| at < text.len())
    }

    /// Skips ahead in a text before which no attempt is open. This knows nothing of long lists.
    #[inline]
    pub(super) fn skip(&self, follows_latin: bool, text: &[u8]) -> Skip {
        // Text with many stops is not worth a stride.
        let start = self.step(State::clean(follows_latin), &text[..text.len().min(TRIAL_BYTES)]);
        if text.len() <= TRIAL_BYTES || start.doubt.is_some_and(|at| at < TRIAL_BYTES) {
            return start;
        }
        let state_at = |at: usize| {
            State::clean(text[..at].last().map_or(follows_latin, u8::is_ascii_alphanumeric))
        };
        let mut at = start.length;
        let mut passed = LANES;
        while passed == LANES {
            passed = self.stride(&text[at..], |lane| state_at(at + lane * LANE_BYTES));
            at += passed * LANE_BYTES;
        }
        let rest = self.step(state_at(at), &text[at..]);
        Skip { length: at + rest.length, doubt: rest.doubt.map(|offset| at + offset) }
    }

    #[inline]
    fn step(&self, mut state: State, text: &[u8]) -> Skip {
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

    /// Each look-up waits for the one before, so several stretches are read side by side. Gives how
    /// many of them, from the first on, begin no attempt that survives.
    fn stride(&self, text: &[u8], first_state: impl Fn(usize) -> State) -> usize {
        let Some(lanes) = text.as_chunks::<LANE_BYTES>().0.first_chunk::<LANES>() else { return 0 };
        let mut states: [State; LANES] = std::array::from_fn(first_state);
        for at in 0..LANE_BYTES {
            for (state, lane) in states.iter_mut().zip(lanes) {
                *state = self.table.next_if_ascii(*state, lane[at]);
            }
        }
        let dies_out = |&(lane, mut state): &(usize, State)| {
            if !lanes[lane].is_ascii() {
                return false;
            }
            let mut rest = text[(lane + 1) * LANE_BYTES..].iter().take(LANE_BYTES);
            while state != State::STOP && !state.is_clean() {
                state = rest.next().map_or(State::STOP, |&byte| self.table.next(state, byte));
            }
            state.is_clean()
        };
        states.into_iter().enumerate().take_while(dies_out).count()
    }
}

/// A word may begin in what looks like the middle of one, up to three bytes after these.
pub(super) const ESCAPES: [u8; 2] = *b"\\%";
const LANES: usize = 8;
const LANE_BYTES: usize = 32;
const TRIAL_BYTES: usize = 32;

#[cfg(test)]
mod tests {
    use super::super::matcher::Matcher;
    use super::*;
    use crate::Policy;

    #[test]
    fn prose_is_passed_in_strides_and_a_word_is_seen_wherever_a_lane_begins() {
        let list = Vec::from_iter((0..40).map(|number| format!("listed{number}")));
        let source = format!(
            "defaults = false\nrule = [{{ literals = 'Acme', whole_word = true }}, \
             {{ literals = {list:?} }}]"
        );
        let policy = Policy::parse(&source, |_| unreachable!()).unwrap();
        let sieve = &policy.base.replies.sieve;
        let program = &policy.base.replies.program;
        let prose = "An Acorn, a listener. ".repeat(20);
        assert_eq!(sieve.stride(prose.as_bytes(), |_| State::clean(false)), LANES);
        assert_eq!(sieve.first_listed(program, prose.as_bytes()), Some(prose.len() - 6));
        for text in
            ["so ｌisted7 and so on", "so l*isted7 and so on", "so l\u{200b}isted7 and so on"]
        {
            assert!(matches!(sieve.first_listed(program, text.as_bytes()), Some(..=3)), "{text}");
        }
        for place in 1..600 {
            let text = format!("{} Acme listed7 {prose}", "z".repeat(place - 1));
            let skip = sieve.skip(false, text.as_bytes());
            assert_eq!((skip.length, skip.doubt), (place, Some(place + 4)));
            assert_eq!(sieve.first_listed(program, text.as_bytes()), Some(place + 5));
        }
    }

    #[test]
    fn a_long_list_stops_at_each_of_its_literals_in_either_case_and_at_no_other_word() {
        let word = |number: u32| format!("{:08x}qz", number.wrapping_mul(0x9e37_79b9));
        let list = Vec::from_iter((1..500).map(word));
        let source = format!("defaults = false\n[[rule]]\nignore_case = true\nliterals = {list:?}");
        let policy = Policy::parse(&source, |_| unreachable!()).unwrap();
        let sieve = &policy.base.replies.sieve;
        let program = &policy.base.replies.program;
        for number in 1..1000 {
            let text = format!("so {} and so on", word(number).to_uppercase());
            let first = if number < 500 { 3 } else { text.len() - 7 };
            assert_eq!(sieve.first_listed(program, text.as_bytes()), Some(first), "{text}");
        }
    }

    #[test]
    fn the_matcher_finds_and_doubts_the_same_with_it_as_without() {
        const RULES: &str = r#"
            rule = [
              { detect = ["email", "phone", "ip", "shell"] },
              { literals = ["Acme", "a b", "x"], whole_word = true },
              { literals = ["corp", "Éa"], ignore_case = true },
              { regex = '\bT-\d+\b|(?m:^go$)|ab(ab)+x' },
            ]"#;
        let list = |first: &str, option: &str| {
            let more: Vec<_> = (0..100).map(|number| format!("the a{number}")).collect();
            format!("[[rule]]\n{option} = true\nliterals = ['{first}', '{}']\n", more.join("', '"))
        };
        let lists = list("acmecorp", "ignore_case") + &list("Acme", "whole_word");
        let pieces: Vec<_> =
            "the| | |a|b|ab|x|Acme|CO|rp|é|É|T-|go|\n|\\|n|%|20|*|_|`|\u{200b}|４|4111\
            |1111 |-|.|@|example.org|sk-|hf_|abcdefghij0123456789|secret key: |de|89|3704|0044|0532\
            |0130|00|://|:|ssn |219|09|9999|rm -rf /|the a|219-09-9999|4111111111111111"
                .split('|')
                .collect();
        let prose = "we go on, and we do not stop. ".repeat(40);
        let mut rng = fastrand::Rng::with_seed(9);
        let mut piece = || match rng.u8(..40) {
            0 => &prose[..rng.usize(..prose.len())],
            _ => *rng.choice(&pieces).unwrap(),
        };
        for (source, long_lists) in [("", 0), (RULES, 0), (&lists, 2)] {
            let policy = Policy::parse(source, |_| unreachable!()).unwrap();
            let detector = &policy.base.replies;
            let plain = Sieve::default();
            let program = &detector.program;
            let mut matches = 0;
            assert_eq!(detector.sieve.lists.len(), long_lists);
            assert!(source == RULES || detector.sieve.skip(false, prose.as_bytes()).length > 1000);
            for round in 0..3000 {
                let mut matchers = [Matcher::default(), Matcher::default()];
                let mut whole = String::new();
                for _ in 0..4 {
                    let text: String = (0..=round % 12).map(|_| piece()).collect();
                    whole += &text;
                    let [fast, slow] = [(0, &detector.sieve), (1, &plain)].map(|(index, sieve)| {
                        let matcher = &mut matchers[index];
                        matcher.push(program, sieve, text.as_bytes());
                        let found = matcher.matches.drain(..).map(|m| (m.rule, m.start, m.end));
                        (
                            Vec::from_iter(found),
                            matcher.earliest(program, |machine| machine.traits.holds),
                        )
                    });
                    matches += slow.0.len();
                    assert_eq!(fast, slow, "{whole:?}");
                }
            }
            assert!(matches > 100, "{matches}");
        }
    }
}
