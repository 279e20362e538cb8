//! An anchored automaton, and what its matches lead to.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Destinations;
use super::dfa::Dfa;
use super::trie::Trie;
use super::validate::Validator;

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
    /// It reads each character as it is written, and no other way.
    pub(super) is_exact: bool,
    pub(super) lower_case: bool,
    /// Its matches are judged only once they have stopped growing.
    pub(super) defers: bool,
    pub(super) judge: Judge,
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
}

pub(super) const DEAD: u32 = Dfa::DEAD;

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
    pub(super) fn starts(&self) -> Vec<u32> {
        let befores = (0..=255).map(Some).chain([None]);
        let starts: BTreeSet<_> = befores.map(|before| self.start(before)).collect();
        starts.into_iter().collect()
    }

    /// The next state, and the patterns that turn out to have matched before `byte`.
    #[inline]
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
    #[inline]
    pub(super) fn certain(&self, state: u32) -> (&[u32], bool) {
        match &self.automaton {
            Automaton::Dfa(dfa) => (dfa.certain(state), dfa.is_spent(state)),
            Automaton::Trie(_) if self.traits.ends_word => (&[], false),
            Automaton::Trie(trie) => (trie.matches(state), trie.is_leaf(state)),
        }
    }

    /// Whether its matches only start other machines.
    #[inline]
    pub(super) fn is_context(&self) -> bool {
        matches!(self.targets[0], Target::Context(_))
    }

    pub(super) fn is_regex(&self) -> bool {
        matches!(self.automaton, Automaton::Dfa(_))
    }

    pub(super) fn can_start_with(&self, byte: u8) -> bool {
        let fits = |byte| {
            let befores = [None, Some(b'\n'), Some(b'\r'), Some(b' '), Some(b'a')];
            befores.into_iter().any(|before| self.next(self.start(before), byte).0 != DEAD)
        };
        match byte {
            _ if !self.traits.lower_case => fits(byte),
            ..0x80 => fits(byte.to_ascii_lowercase()),
            // A capital and its small letter need not start with the same byte.
            _ => true,
        }
    }
}
