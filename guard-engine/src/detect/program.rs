//! Compiles patterns into anchored machines.
//!
//! One unanchored DFA for all rules would grow exponentially with their counted repeats, and
//! would not know where a match began. Anchored machines stay small; the matcher starts one
//! wherever its first byte appears.

use std::collections::BTreeMap;

use regex_automata::MatchKind;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, Look};

use super::builtin::Form;
use super::dfa::Dfa;
use super::machine::{Automaton, Judge, Machine, Target, Traits, Value};
use super::shared::{Fingerprint, Shared};
use super::trie::Trie;
use super::{Action, Pattern, PatternError, Rule, canary, character, links};

pub(super) struct Program {
    pub(super) machines: Vec<Machine>,
    /// The machines that can start at a byte; the upper half is for bytes inside a word.
    starters: Vec<Vec<u32>>,
}

impl Program {
    /// The machines before `first_started` never start.
    pub(super) fn new(machines: Vec<Machine>, first_started: usize) -> Self {
        let mut starters = vec![Vec::new(); 512];
        for (index, machine) in machines.iter().enumerate().skip(first_started) {
            let starts =
                |&byte: &u8| !machine.traits.follows_context && machine.can_start_with(byte);
            for byte in (0..=255).filter(starts).map(usize::from) {
                starters[byte].push(index as u32);
                if !machine.traits.starts_word {
                    starters[256 + byte].push(index as u32);
                }
            }
        }
        Self { machines, starters }
    }

    pub(super) fn compile(
        rules: &[Rule],
        patterns: Vec<Vec<Pattern>>,
    ) -> Result<Self, (usize, PatternError)> {
        let mut draft = Draft::default();
        for (index, (rule, patterns)) in rules.iter().zip(patterns).enumerate() {
            let traits = Traits {
                holds: rule.action != Action::Log,
                is_exact: rule.is_exact,
                defers: rule.defers(),
                ..Traits::default()
            };
            for pattern in patterns {
                draft.add(index, traits, pattern).map_err(|error| (index, error))?;
            }
        }
        draft.finish()
    }

    /// The rules whose values, or whose context, a machine matches.
    pub(super) fn rules_of(&self, machine: usize) -> impl Iterator<Item = usize> {
        self.machines[machine].targets.iter().filter_map(|target| {
            let value = match *target {
                Target::Context(value_machine) => self.machines[value_machine as usize].targets[0],
                value => value,
            };
            if let Target::Value(value) = value { Some(value.rule) } else { None }
        })
    }

    #[inline]
    pub(super) fn starters(&self, in_word: bool, byte: u8) -> &[u32] {
        &self.starters[usize::from(in_word) << 8 | usize::from(byte)]
    }
}

#[derive(Default)]
struct Draft {
    machines: Vec<Machine>,
    /// Long lists stay apart from short ones, so that a new literal does not rebuild them.
    literals: BTreeMap<(Traits, bool), Group<Literal>>,
    /// Canaries come in numbered batches, so that no automaton grows too large.
    regexes: BTreeMap<(Traits, usize), Group<Hir>>,
    canaries: usize,
}

/// A literal, with the number of its target.
type Literal = (Vec<u8>, u32);

/// Patterns that will share a machine.
struct Group<T> {
    first_rule: usize,
    patterns: Vec<T>,
    targets: Vec<Target>,
}

impl<T> Group<T> {
    fn join<K: Ord>(groups: &mut BTreeMap<K, Self>, key: K, rule: usize) -> &mut Self {
        let new = || Self { first_rule: rule, patterns: Vec::new(), targets: Vec::new() };
        groups.entry(key).or_insert_with(new)
    }

    fn push(&mut self, pattern: T, target: Target) {
        self.patterns.push(pattern);
        self.targets.push(target);
    }
}

impl Draft {
    fn add(&mut self, rule: usize, traits: Traits, pattern: Pattern) -> Result<(), PatternError> {
        let target = Target::Value(Value { rule, validator: None, trails: false });
        let bounded = |is_word| Traits { starts_word: is_word, ends_word: is_word, ..traits };
        match pattern {
            Pattern::Literals(mut literals, options) => {
                // One that was pasted with a no-break space or a curly quote means the plain form too.
                let others =
                    literals.iter().filter(|literal| !traits.is_exact && !literal.is_ascii());
                let plain: Vec<String> =
                    others.map(|literal| character::folded(literal).collect()).collect();
                literals.extend(plain.into_iter().filter(|literal| !literal.trim().is_empty()));
                let traits =
                    Traits { lower_case: options.ignore_case, ..bounded(options.whole_word) };
                let group =
                    Group::join(&mut self.literals, (traits, literals.len() >= LONG_LIST), rule);
                let number = group.targets.len() as u32;
                group.targets.push(target);
                group.patterns.extend(literals.into_iter().map(|mut literal| {
                    if options.ignore_case {
                        literal = literal.chars().map(character::lower).collect();
                    }
                    (literal.into_bytes(), number)
                }));
            }
            Pattern::Canary(canary) => {
                let batch = 1 + self.canaries / CANARIES_IN_A_BATCH;
                self.canaries += 1;
                for regex in canary::encodings(&canary) {
                    Group::join(&mut self.regexes, (traits, batch), rule)
                        .push(parse(&regex)?, target);
                }
            }
            // Alone, because leftmost-first priority would otherwise reach across rules.
            Pattern::Regex(mut hir, options) => {
                if options.whole_word {
                    // So that `a|ab` goes on to its second choice.
                    hir = Hir::concat(vec![hir, Hir::look(Look::WordEndHalfAscii)]);
                }
                let traits = bounded(options.whole_word);
                self.push_dfa(&[hir], vec![target], MatchKind::LeftmostFirst, traits)?;
            }
            Pattern::Links { allowed, images_only } => {
                let first = self.machines.len();
                for form in links::forms(images_only) {
                    self.add_form(rule, traits, &form)?;
                }
                for machine in &mut self.machines[first..] {
                    machine.destinations = Some(allowed.clone());
                }
            }
            Pattern::Builtin(builtin) => {
                for form in &builtin.forms {
                    self.add_form(rule, traits, form)?;
                }
            }
        }
        Ok(())
    }

    fn add_form(&mut self, rule: usize, traits: Traits, form: &Form) -> Result<(), PatternError> {
        let Form { validator, trails, starts_word, ends_word, judge, .. } = *form;
        let target = Target::Value(Value { rule, validator, trails });
        let follows_context = form.context.is_some();
        let traits = Traits { starts_word, ends_word, follows_context, judge, ..traits };
        let value = parse(&form.value)?;
        if !follows_context && judge != Judge::Longest {
            Group::join(&mut self.regexes, (traits, 0), rule).push(value, target);
            return Ok(());
        }
        let then = Target::Context(self.machines.len() as u32);
        self.push_dfa(&[value], vec![target], MatchKind::All, traits)?;
        if let Some(context) = &form.context {
            // Apart from the values, which hold text and may look ahead differently.
            let key = (
                Traits { starts_word, is_exact: traits.is_exact, ..Traits::default() },
                usize::MAX,
            );
            Group::join(&mut self.regexes, key, rule).push(parse(context)?, then);
        }
        Ok(())
    }

    fn push_dfa(
        &mut self,
        hirs: &[Hir],
        targets: Vec<Target>,
        kind: MatchKind,
        traits: Traits,
    ) -> Result<(), PatternError> {
        // A value starts with the byte after its context, so context waits for that byte too.
        let looks_ahead =
            traits.ends_word || targets.iter().any(|t| matches!(t, Target::Context(_)));
        let sources: Vec<_> = hirs.iter().map(Hir::to_string).collect();
        let source = Fingerprint::of(&(sources, kind == MatchKind::All, looks_ahead));
        let automaton =
            Automaton::Dfa(DFAS.get_or_build(source, || Dfa::new(hirs, kind, looks_ahead))?);
        self.machines.push(Machine { automaton, targets, traits, destinations: None });
        Ok(())
    }

    fn finish(mut self) -> Result<Program, (usize, PatternError)> {
        for ((traits, _), group) in std::mem::take(&mut self.regexes) {
            self.push_dfa(&group.patterns, group.targets, MatchKind::All, traits)
                .map_err(|error| (group.first_rule, error))?;
        }
        for ((traits, _), group) in self.literals {
            let source = Fingerprint::of(&group.patterns);
            let automaton =
                Automaton::Trie(TRIES.get_or_build(source, || Ok(Trie::new(group.patterns)))?);
            self.machines.push(Machine {
                automaton,
                targets: group.targets,
                traits,
                destinations: None,
            });
        }

        Ok(Program::new(self.machines, 0))
    }
}

static DFAS: Shared<Dfa> = Shared::new();
static TRIES: Shared<Trie> = Shared::new();

/// Our own patterns are about bytes: their classes are ASCII, and a negated one takes any byte.
fn parse(source: &str) -> Result<Hir, PatternError> {
    let mut parser = ParserBuilder::new().unicode(false).utf8(false).build();
    parser.parse(source).map_err(|error| PatternError::Syntax(error.to_string()))
}

const CANARIES_IN_A_BATCH: usize = 32;
const LONG_LIST: usize = 1000;
