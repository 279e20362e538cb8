//! Adds a reloaded policy's rules to those that a reply is being scanned with.
//!
//! The rules and machines that are there keep their numbers, so every match under way goes on.
//! Each scanner then [catches up](super::Scanner::catch_up) with the added ones.

use std::convert::Infallible;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::machine::{Machine, Target};
use super::program::Program;
use super::shared::Fingerprint;
use super::{DETECTORS, Detector, Sieve};

/// What the latest reload has added to a detector.
pub(super) struct Addition {
    /// It has all machines, and starts only the added ones.
    pub(super) program: Program,
    pub(super) first_rule: usize,
    /// For each machine, the rules that a reload has added it for. It is empty for the first
    /// policy's machines, which stay until the reply ends.
    pub(super) added_for: Vec<Vec<usize>>,
}

impl Detector {
    /// Gives `None` if `newer` has no rule that this one lacks.
    ///
    /// Rules of a policy in between, which `newer` has dropped, are retired unless a machine of
    /// theirs is `in_use`. So a long reply does not keep every policy's lists alive.
    pub(crate) fn extend(
        &self,
        newer: &Self,
        in_use: impl Iterator<Item = u32>,
    ) -> Option<Arc<Self>> {
        if self.fingerprint == newer.fingerprint
            || self.numbers_of(newer).iter().all(Option::is_some)
        {
            return None;
        }
        let mut kept = FxHashSet::from_iter(self.numbers_of(newer).into_iter().flatten());
        for machine in FxHashSet::from_iter(in_use) {
            kept.extend(self.program.rules_of(machine as usize));
        }
        let retires =
            |rules: &Vec<usize>| !rules.is_empty() && !rules.iter().any(|rule| kept.contains(rule));
        let retired: Vec<_> = self.added_for().iter().map(retires).collect();
        // All streams that a reload finds in the same state share the result.
        let fingerprint = Fingerprint::of(&(self.fingerprint, newer.fingerprint, &retired));
        let build = || Ok::<_, Infallible>(self.joined(newer, &retired, fingerprint));
        DETECTORS.get_or_build(fingerprint, build).ok()
    }

    /// For each of `other`'s rules, the number of the equal rule here.
    pub(crate) fn numbers_of(&self, other: &Self) -> Vec<Option<usize>> {
        let known: FxHashMap<_, _> = self.rule_fingerprints.iter().zip(0..).collect();
        other.rule_fingerprints.iter().map(|rule| known.get(rule).copied()).collect()
    }

    fn joined(&self, newer: &Self, retired: &[bool], fingerprint: Fingerprint) -> Self {
        let mut machines = self.program.machines.clone();
        let mut added_for = self.added_for();
        let mut rule_fingerprints = self.rule_fingerprints.clone();
        for number in (0..machines.len()).filter(|&number| retired[number]) {
            machines[number].retire();
            for rule in std::mem::take(&mut added_for[number]) {
                rule_fingerprints[rule] = None;
            }
        }

        let first_rule = self.rules.len();
        let mut rules = self.rules.clone();
        let mut rule_numbers = Vec::new();
        for (number, known) in self.numbers_of(newer).into_iter().enumerate() {
            rule_numbers.push(known.unwrap_or(rules.len()));
            if known.is_none() {
                rules.push(newer.rules[number].clone());
                rule_fingerprints.push(newer.rule_fingerprints[number]);
            }
        }

        // A value's machine precedes that of its context, so its new number is known by then.
        let first_machine = machines.len();
        let mut machine_numbers = FxHashMap::default();
        for (number, machine) in newer.program.machines.iter().enumerate() {
            let rules = newer.program.rules_of(number).map(|rule| rule_numbers[rule]);
            let new_rules: Vec<_> = rules.filter(|&rule| rule >= first_rule).collect();
            if !new_rules.is_empty() || machine.traits.follows_context {
                machine_numbers.insert(number as u32, machines.len() as u32);
                machines.push(renumbered(machine, &rule_numbers, &machine_numbers));
                added_for.push(new_rules);
            }
        }

        let added = Program::new(machines.clone(), first_machine);
        Self {
            rules,
            rule_fingerprints,
            fingerprint,
            program: Program::new(machines, 0),
            // Building a sieve would stall the thread, and tokens are too short to gain much by one.
            sieve: Sieve::default(),
            withholds: self.withholds || newer.withholds,
            reads_far_back: self.reads_far_back || newer.reads_far_back,
            addition: Some(Box::new(Addition { program: added, first_rule, added_for })),
        }
    }

    pub(super) fn added_for(&self) -> Vec<Vec<usize>> {
        match &self.addition {
            Some(addition) => addition.added_for.clone(),
            None => vec![Vec::new(); self.program.machines.len()],
        }
    }
}

fn renumbered(machine: &Machine, rules: &[usize], machines: &FxHashMap<u32, u32>) -> Machine {
    let mut machine = machine.clone();
    for target in &mut machine.targets {
        match target {
            Target::Value(value) => value.rule = rules[value.rule],
            Target::Context(value_machine) => *value_machine = machines[value_machine],
        }
    }
    machine
}

#[cfg(test)]
mod tests {
    use super::super::machine::Automaton;
    use super::*;
    use crate::Policy;

    fn detector(list: usize, literal: &str) -> Arc<Detector> {
        let phrases =
            String::from_iter((0..2000).map(|number| format!("phrase {list} {number}\n")));
        let source = format!("[[rule]]\nliterals_file = 'list'\n[[rule]]\nliterals = '{literal}'");
        Policy::parse(&source, |_| Ok(phrases.clone().into())).unwrap().base.replies.clone()
    }

    fn long_lists(detector: &Detector) -> Vec<*const ()> {
        let list = |machine: &Machine| match &machine.automaton {
            Automaton::Trie(trie) if trie.len() >= 2000 => Some(Arc::as_ptr(trie).cast()),
            _ => None,
        };
        detector.program.machines.iter().filter_map(list).collect()
    }

    #[test]
    fn unchanged_rules_are_shared() {
        let first = detector(0, "one");
        assert!(Arc::ptr_eq(&first, &detector(0, "one")));
        assert!(first.extend(&detector(0, "one"), [].into_iter()).is_none());
        let second = detector(0, "two");
        assert_eq!((long_lists(&second).len(), long_lists(&second)), (1, long_lists(&first)));
        let extended = first.extend(&second, [].into_iter()).unwrap();
        assert_eq!(long_lists(&extended), long_lists(&first));
    }

    #[test]
    fn only_the_first_and_the_latest_list_stay_unless_a_match_is_under_way() {
        let mut extended = detector(0, "one");
        for list in 1..5 {
            extended = extended.extend(&detector(list, "one"), [].into_iter()).unwrap();
            assert_eq!(long_lists(&extended).len(), 2);
        }
        for (text, matches) in [("phrase 0 7", true), ("phrase 2 7", false), ("phrase 4 7", true)] {
            assert_eq!(extended.matches(text.as_bytes()), matches, "{text}");
        }
        let all = 0..extended.program.machines.len() as u32;
        let again = extended.extend(&detector(2, "one"), all).unwrap();
        assert!(again.matches(b"phrase 4 7") && again.matches(b"phrase 2 7"));
    }
}
