//! Compiles patterns into anchored machines, and decides which of them share one.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use icu_normalizer::ComposingNormalizerBorrowed;
use regex_automata::MatchKind;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind, Look};
use rustc_hash::FxHashMap;

use super::builtin::Form;
use super::dfa::Dfa;
use super::machine::{Automaton, Judge, Machine, Target, Traits, Value};
use super::program::{Program, Reading};
use super::shared::{Fingerprint, Shared};
use super::trie::Trie;
use super::{Pattern, PatternError, Rule, canary, character, links, prefix};

/// A failure also tells the index of the rule at fault.
pub(super) fn compile(
    rules: &[Rule],
    patterns: Vec<Vec<Pattern>>,
) -> Result<Program, (usize, PatternError)> {
    let mut draft = Draft::default();
    for (index, (rule, patterns)) in rules.iter().zip(patterns).enumerate() {
        let traits = Traits::of(rule);
        let disguised = Traits { reading: Reading::Decoded, crosses_gaps: true, ..traits };
        for pattern in patterns {
            if rule.finds_disguises && !matches!(pattern, Pattern::Canary(_)) {
                draft.add(index, disguised, pattern.clone()).map_err(|error| (index, error))?;
            }
            draft.add(index, traits, pattern).map_err(|error| (index, error))?;
        }
    }
    draft.finish()
}

#[derive(Default)]
struct Draft {
    machines: Vec<Machine>,
    literals: BTreeMap<(Traits, Batch), Group<Literal>>,
    regexes: BTreeMap<(Traits, Batch), Group<Hir>>,
    canaries: usize,
    /// Many forms have the same value, which is then parsed and compiled once.
    values: FxHashMap<(String, bool), Arc<Dfa>>,
}

/// Keeps apart patterns that could otherwise share a machine.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Batch {
    Common,
    /// Labels are context, which holds no text.
    Labels,
    /// A new literal must not rebuild a long list.
    LongLists,
    /// An automaton costs its states times the bytes that it tells apart, so built-in patterns
    /// share one only if they begin with the same byte, or with no fixed byte.
    Builtin {
        is_context: bool,
        first_byte: Option<u8>,
    },
    /// The large contexts of one rule are alike, and would multiply the states of any other.
    LargeContexts(usize),
    Prefixes,
    /// Canaries come in numbered batches, so that no automaton grows too large.
    Canaries(usize),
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

impl Group<Literal> {
    fn push_literals(&mut self, literals: impl Iterator<Item = String>, target: Target) {
        let number = self.targets.len() as u32;
        self.targets.push(target);
        self.patterns.extend(literals.map(|literal| (literal.into_bytes(), number)));
    }
}

impl Draft {
    fn add(&mut self, rule: usize, traits: Traits, pattern: Pattern) -> Result<(), PatternError> {
        let target = Target::Value(Value::of(rule));
        let bounded = |is_word| Traits { starts_word: is_word, ends_word: is_word, ..traits };
        match pattern {
            Pattern::Literals(mut literals, options) => {
                // One that was pasted with a no-break space, a curly quote or loose accents means the
                // plain form too.
                let others =
                    literals.iter().filter(|literal| !traits.is_exact && !literal.is_ascii());
                let plain: Vec<String> = others
                    .flat_map(|literal| {
                        [character::folded(literal).collect(), NFC.normalize(literal).into_owned()]
                    })
                    .collect();
                literals.extend(plain.into_iter().filter(|literal| !literal.trim().is_empty()));
                let traits =
                    Traits { lower_case: options.ignore_case, ..bounded(options.whole_word) };
                let batch =
                    if literals.len() < LONG_LIST { Batch::Common } else { Batch::LongLists };
                let spell = |literal: String| match options.ignore_case {
                    true => literal.chars().map(character::lower).collect(),
                    false => literal,
                };
                Group::join(&mut self.literals, (traits, batch), rule)
                    .push_literals(literals.into_iter().map(spell), target);
            }
            Pattern::Canary(canary) => {
                let batch = self.canaries / CANARIES_IN_A_BATCH;
                self.canaries += 1;
                for regex in canary::encodings(&canary) {
                    Group::join(&mut self.regexes, (traits, Batch::Canaries(batch)), rule)
                        .push(parse(&regex)?, target);
                }
            }
            Pattern::Regex(mut hir, options) => {
                if options.whole_word {
                    // So that `a|ab` goes on to its second choice.
                    hir = Hir::concat(vec![hir, Hir::look(Look::WordEndHalfAscii)]);
                }
                self.add_regex(rule, bounded(options.whole_word), hir, target)?;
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
                let traits = Traits { shows_attached: builtin.is_default, ..traits };
                for form in &builtin.forms {
                    self.add_form(rule, traits, form)?;
                }
            }
        }
        Ok(())
    }

    /// Gives it a machine of its own, because leftmost-first priority would reach across rules.
    fn add_regex(
        &mut self,
        rule: usize,
        traits: Traits,
        regex: Hir,
        target: Target,
    ) -> Result<(), PatternError> {
        let Some((prefix, rest)) = prefix::split(&regex).filter(|_| !traits.crosses_gaps) else {
            return self.push_dfa(&[regex], vec![target], MatchKind::LeftmostFirst, traits);
        };
        let rest_traits = Traits { follows_context: true, ..traits };
        self.push_dfa(&[rest], vec![target], MatchKind::LeftmostFirst, rest_traits)?;
        let rest = Target::Context(self.machines.len() as u32 - 1);
        let traits = Traits { is_prefix: true, ends_word: false, ..traits };
        Group::join(&mut self.regexes, (traits, Batch::Prefixes), rule).push(prefix, rest);
        Ok(())
    }

    fn add_form(&mut self, rule: usize, traits: Traits, form: &Form) -> Result<(), PatternError> {
        let Form { validator, trails, rank, starts_word, mut ends_word, mut judge, .. } = *form;
        let target = Target::Value(Value { rule, validator, trails, leads: false, rank });
        let crosses_gaps = traits.crosses_gaps && !form.is_contiguous;
        if crosses_gaps {
            // Past a gap, only a whole group shows whether it belongs to the value, and the longest
            // match may have run into the next number.
            ends_word = true;
            judge = if judge == Judge::Longest { Judge::Each } else { judge };
        }
        let follows_context = form.context.is_some() || !form.labels.is_empty();
        let shows_attached = traits.shows_attached && !follows_context && !traits.crosses_gaps;
        let traits = Traits {
            starts_word,
            ends_word,
            follows_context,
            judge,
            crosses_gaps,
            shows_attached,
            ..traits
        };
        if !follows_context && judge != Judge::Longest && !form.is_large {
            let value = parse(&form.value)?;
            let batch = Batch::Builtin { is_context: false, first_byte: first_byte(&value) };
            Group::join(&mut self.regexes, (traits, batch), rule).push(value, target);
            return Ok(());
        }

        let mut following = self.push_source(&form.value, target, traits)?;
        let Traits { is_exact, reading, .. } = traits;
        let context_traits = Traits { starts_word, is_exact, reading, ..Traits::default() };
        if let Some(bridge) = &form.bridge {
            let traits = Traits { follows_context: true, ..context_traits };
            following = self.push_source(bridge, following, traits)?;
        }
        if let Some(context) = &form.context {
            let context = parse(context)?;
            let batch = match form.is_large {
                true => Batch::LargeContexts(rule),
                false => Batch::Builtin { is_context: true, first_byte: first_byte(&context) },
            };
            let traits = Traits { crosses_gaps, ..context_traits };
            Group::join(&mut self.regexes, (traits, batch), rule).push(context, following);
        }
        if !form.labels.is_empty() {
            let traits = Traits { ends_word: true, lower_case: true, ..context_traits };
            Group::join(&mut self.literals, (traits, Batch::Labels), rule)
                .push_literals(form.labels.iter().cloned(), following);
        }
        Ok(())
    }

    /// Adds a machine for one of our own regexes, and returns the target that starts it.
    fn push_source(
        &mut self,
        source: &str,
        target: Target,
        traits: Traits,
    ) -> Result<Target, PatternError> {
        let looks_ahead = looks_ahead(&[target], traits);
        let dfa = match self.values.entry((source.to_owned(), looks_ahead)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => {
                slot.insert(shared_dfa(&[parse(source)?], MatchKind::All, looks_ahead)?).clone()
            }
        };
        let automaton = Automaton::Dfa(dfa);
        self.machines.push(Machine {
            automaton,
            targets: vec![target],
            traits,
            destinations: None,
        });
        Ok(Target::Context(self.machines.len() as u32 - 1))
    }

    fn push_dfa(
        &mut self,
        hirs: &[Hir],
        targets: Vec<Target>,
        kind: MatchKind,
        traits: Traits,
    ) -> Result<(), PatternError> {
        let automaton = Automaton::Dfa(shared_dfa(hirs, kind, looks_ahead(&targets, traits))?);
        self.machines.push(Machine { automaton, targets, traits, destinations: None });
        Ok(())
    }

    fn finish(mut self) -> Result<Program, (usize, PatternError)> {
        for ((traits, batch), group) in std::mem::take(&mut self.regexes) {
            let size = match batch {
                Batch::Builtin { .. } => MAX_BUILTINS,
                Batch::Prefixes => MAX_PREFIXES,
                _ => usize::MAX,
            };
            for (patterns, targets) in group.patterns.chunks(size).zip(group.targets.chunks(size)) {
                self.push_dfa(patterns, targets.to_vec(), MatchKind::All, traits)
                    .map_err(|error| (group.first_rule, error))?;
            }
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

fn first_byte(hir: &Hir) -> Option<u8> {
    match hir.kind() {
        HirKind::Literal(literal) => literal.0.first().copied(),
        HirKind::Concat(parts) => first_byte(parts.first()?),
        HirKind::Capture(group) => first_byte(&group.sub),
        HirKind::Alternation(choices) => {
            let first = first_byte(choices.first()?);
            first.filter(|_| choices.iter().all(|choice| first_byte(choice) == first))
        }
        _ => None,
    }
}

/// A value starts with the byte after its context, so context waits for that byte too.
fn looks_ahead(targets: &[Target], traits: Traits) -> bool {
    traits.ends_word || targets.iter().any(|target| matches!(target, Target::Context(_)))
}

fn shared_dfa(hirs: &[Hir], kind: MatchKind, looks_ahead: bool) -> Result<Arc<Dfa>, PatternError> {
    let sources: Vec<_> = hirs.iter().map(Hir::to_string).collect();
    let source = Fingerprint::of(&(sources, kind == MatchKind::All, looks_ahead));
    DFAS.get_or_build(source, || Dfa::new(hirs, kind, looks_ahead))
}

const NFC: ComposingNormalizerBorrowed<'_> = ComposingNormalizerBorrowed::new_nfc();
static DFAS: Shared<Dfa> = Shared::new();
static TRIES: Shared<Trie> = Shared::new();

/// Our own patterns are about bytes: their classes are ASCII, and a negated one takes any byte.
fn parse(source: &str) -> Result<Hir, PatternError> {
    let mut parser = ParserBuilder::new().unicode(false).utf8(false).build();
    parser.parse(source).map_err(|error| PatternError::Syntax(error.to_string()))
}

const CANARIES_IN_A_BATCH: usize = 32;
/// One machine takes this many built-in patterns. Those of numbers multiply each other's states.
const MAX_BUILTINS: usize = 14;
const MAX_PREFIXES: usize = 500;
const LONG_LIST: usize = 1000;
