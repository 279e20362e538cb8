//! Adds the values that one exchange has found to its rules, so that they match wherever they recur.
//!
//! To a scanner that is like a reload, and it [catches up](super::Scanner::catch_up) the same way.

use std::sync::Arc;

use super::extend::Addition;
use super::machine::{Automaton, Machine, Target, Traits, Value};
use super::shared::Fingerprint;
use super::trie::Trie;
use super::{Detector, Rule, Sieve, Tags};

impl Detector {
    /// Adds the entities that have been found since there were `known`, which is then updated.
    /// Gives `None` if no rule seeks any of them.
    pub(crate) fn with_entities(&self, tags: &Tags, known: &mut usize) -> Option<Self> {
        let found = tags.found_since(*known);
        *known += found.len();
        let seekers = self.rules.iter().filter(|rule| !rule.entities.is_empty());
        let values = seekers.map(|rule| {
            let sought = found.iter().filter(|(kind, _)| rule.entities.contains(kind));
            (rule.clone(), Vec::from_iter(sought.map(|(_, value)| value.clone())))
        });
        self.with_values(&Vec::from_iter(values.filter(|(_, values)| !values.is_empty())))
    }

    /// Each value matches as whole words, for its rule. Gives `None` if there are none.
    pub(crate) fn with_values(&self, all: &[(Arc<Rule>, Vec<Vec<u8>>)]) -> Option<Self> {
        all.first()?;
        let mut rules = self.rules.clone();
        let mut machines = Vec::new();
        for (rule, values) in all {
            let number = rules.iter().position(|known| known == rule).unwrap_or(rules.len());
            rules.extend((number == rules.len()).then(|| rule.clone()));
            let literals = values.iter().map(|value| (value.clone(), 0)).collect();
            machines.push(Machine {
                automaton: Automaton::Trie(Arc::new(Trie::new(literals))),
                targets: vec![Target::Value(Value::of(number))],
                traits: Traits { starts_word: true, ends_word: true, ..Traits::of(rule) },
                destinations: None,
            });
        }
        let mut rule_fingerprints = self.rule_fingerprints.clone();
        rule_fingerprints.resize(rules.len(), None);
        // No reload may retire them.
        let mut added_for = self.added_for();
        added_for.resize(added_for.len() + machines.len(), Vec::new());
        let added = self.program.silenced().with(machines.clone());
        Some(Self {
            withholds: self.withholds || all.iter().any(|(rule, _)| rule.withholds()),
            reads_far_back: self.reads_far_back || all.iter().any(|(rule, _)| rule.defers()),
            fingerprint: Fingerprint::of(&(self.fingerprint, all)),
            program: self.program.clone().with(machines),
            sieve: Sieve::default(),
            addition: Some(Box::new(Addition { program: added, first_rule: 0, added_for })),
            rules,
            rule_fingerprints,
        })
    }

    /// Makes it fast on a long text. That takes too long for a relay thread.
    pub(crate) fn with_sieve(self) -> Self {
        Self { sieve: Sieve::new(&self.program), ..self }
    }
}
