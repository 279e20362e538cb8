//! An anchored automaton, and what its matches lead to.

use std::sync::Arc;

use super::dfa::Dfa;
use super::program::Reading;
use super::trie::Trie;
use super::validate::Validator;
use super::{Destinations, Rule};

#[derive(Clone)]
pub(super) struct Machine {
    pub(super) automaton: Automaton,
    /// The automaton's pattern numbers index this.
    pub(super) targets: Vec<Target>,
    pub(super) traits: Traits,
    /// Its matches are links, and these are the ones that pass.
    pub(super) destinations: Option<Arc<Destinations>>,
}

#[derive(Clone)]
pub(super) enum Automaton {
    Dfa(Arc<Dfa>),
    Trie(Arc<Trie>),
}

/// What the match of one pattern leads to.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Value(Value),
    /// The match was context; this machine starts where it ends.
    Context(u32),
}

#[derive(Clone, Copy)]
pub(super) struct Value {
    pub(super) rule: usize,
    pub(super) validator: Option<Validator>,
    /// The last character of the match is context.
    pub(super) trails: bool,
    /// So is the first, since it was [attached](Traits::shows_attached).
    pub(super) leads: bool,
    pub(super) rank: Rank,
}

/// A key that is known by its format is not found a second time by its label. So what a policy
/// says of `github_token` holds for `TOKEN=ghp_…` too.
#[derive(Clone, Copy, Default, Eq, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Rank {
    #[default]
    Independent,
    Format,
    Fallback,
}

/// Patterns that agree in these can share a machine.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Traits {
    /// Text under an open attempt must wait.
    pub(super) holds: bool,
    pub(super) starts_word: bool,
    pub(super) ends_word: bool,
    /// Only context starts it.
    pub(super) follows_context: bool,
    /// It is the [start of a regex](super::prefix), so the machine after it takes over its match.
    pub(super) is_prefix: bool,
    /// It reads each character as it is written, and no other way.
    pub(super) is_exact: bool,
    pub(super) lower_case: bool,
    /// Its matches are judged only once they have stopped growing.
    pub(super) defers: bool,
    pub(super) judge: Judge,
    pub(super) reading: Reading,
    /// It passes over the gaps in a disguised value.
    pub(super) crosses_gaps: bool,
    /// A first character that goes on from the text before it, as in `it's`, `0.5` or `well-`, is
    /// neither held nor masked. One character of a built-in format gives nothing away.
    pub(super) shows_attached: bool,
}

/// Which matches from one start the validator sees.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Judge {
    /// Each until it accepts one; from then on the match only grows.
    #[default]
    Once,
    /// Every one, as a checksum needs. The pattern must be bounded in length.
    Each,
    /// Only the longest, which shows what a value is part of. Bounded too, unless it is a link.
    Longest,
    /// Only the longest, of which the validator says how much is the value.
    Run,
}

pub(super) const DEAD: u32 = Dfa::DEAD;

impl Value {
    /// Every match counts, and all of it.
    pub(super) fn of(rule: usize) -> Self {
        Self { rule, validator: None, trails: false, leads: false, rank: Rank::Independent }
    }
}

impl Traits {
    pub(super) fn of(rule: &Rule) -> Self {
        let (holds, is_exact, defers) = (rule.withholds(), rule.is_exact, rule.defers());
        Self { holds, is_exact, defers, ..Self::default() }
    }
}

impl Machine {
    /// Makes it match nothing, and lets go of its automaton.
    pub(super) fn retire(&mut self) {
        self.automaton = Automaton::Trie(Arc::new(Trie::new(Vec::new())));
    }

    #[inline]
    pub(super) fn start(&self, before: Option<u8>) -> u32 {
        match &self.automaton {
            Automaton::Dfa(dfa) => dfa.start(before),
            Automaton::Trie(_) => Trie::START,
        }
    }

    /// Every state that it can start in.
    pub(super) fn starts(&self) -> &[u32] {
        match &self.automaton {
            Automaton::Dfa(dfa) => dfa.distinct_starts(),
            Automaton::Trie(_) => &[Trie::START],
        }
    }

    /// The next state, and the patterns that turn out to have matched before `byte`.
    #[inline(always)]
    pub(super) fn next(&self, state: u32, byte: u8) -> (u32, &[u32]) {
        match &self.automaton {
            Automaton::Dfa(dfa) => {
                let next = dfa.next(state, byte);
                (next, if next == DEAD { &[] } else { dfa.ended(next) })
            }
            Automaton::Trie(trie) => (trie.next(state, byte), self.at_end(state)),
        }
    }

    /// The patterns that match if the text ends here, and that were not certain.
    #[inline]
    pub(super) fn at_end(&self, state: u32) -> &[u32] {
        match &self.automaton {
            Automaton::Dfa(dfa) => dfa.ended(dfa.next_at_end(state)),
            Automaton::Trie(trie) if self.traits.ends_word => trie.matches(state),
            Automaton::Trie(_) => &[],
        }
    }

    /// The patterns that match up to here whatever follows, and whether no other can.
    #[inline(always)]
    pub(super) fn certain(&self, state: u32) -> (&[u32], bool) {
        match &self.automaton {
            Automaton::Dfa(dfa) => (dfa.certain(state), dfa.is_spent(state)),
            Automaton::Trie(_) if self.traits.ends_word || state == DEAD => (&[], false),
            Automaton::Trie(trie) => (trie.matches(state), trie.is_leaf(state)),
        }
    }

    /// Whether its matches only start other machines, and are no part of their values.
    #[inline]
    pub(super) fn is_context(&self) -> bool {
        matches!(self.targets[0], Target::Context(_)) && !self.traits.is_prefix
    }

    pub(super) fn is_regex(&self) -> bool {
        matches!(self.automaton, Automaton::Dfa(_))
    }

    /// Whether it can take `byte` in any of these start states.
    pub(super) fn can_start_with(&self, starts: &[u32], byte: u8) -> bool {
        let fits = |byte| starts.iter().any(|&start| self.next(start, byte).0 != DEAD);
        match byte {
            _ if !self.traits.lower_case => fits(byte),
            ..0x80 => fits(byte.to_ascii_lowercase()),
            // A capital and its small letter need not start with the same byte.
            _ => true,
        }
    }
}
