//! Finds secrets in text that arrives in pieces.
//!
//! A [`Detector`] is the compiled, shared form of a set of rules. A [`Scanner`] follows one text
//! through it and knows which bytes are masked and which are still pending. A [`Masker`] writes
//! the result.

pub(crate) mod builtin;
mod canary;
mod character;
mod compile;
mod decode;
mod deferred;
mod destinations;
mod dfa;
mod encodings;
mod entry_lines;
mod escape;
mod exempt;
mod extend;
mod gaps;
mod links;
mod machine;
mod masker;
mod matcher;
mod offsets;
mod pattern;
mod prefix;
mod program;
mod recurring;
mod redactor;
mod restorer;
mod rule;
mod scanner;
mod shared;
mod sieve;
mod trie;
mod validate;
mod values;
mod window;

use std::sync::Arc;

pub(crate) use self::character::{folded, is_invisible};
pub(crate) use self::decode::Syntax;
pub(crate) use self::destinations::Destinations;
pub(crate) use self::entry_lines::EntryLines;
pub(crate) use self::exempt::Exempt;
use self::extend::Addition;
pub(crate) use self::masker::Masker;
pub(crate) use self::pattern::{Options, Pattern, PatternError};
use self::program::Program;
pub use self::redactor::{Finding, Redactor, RedactorError};
pub(crate) use self::restorer::{Landing, Restorer};
pub use self::rule::Action;
pub(crate) use self::rule::{Exceptions, Last4, Replacement, Rule};
pub(crate) use self::scanner::{Hit, Scanner, Span};
use self::shared::{Fingerprint, Shared};
use self::sieve::Sieve;
pub(crate) use self::values::{Cutter, ExchangeValues, Senders, Tags, ValueAccess, Vault};
pub use self::values::{Entity, EntityKind};

/// A set of rules, compiled.
pub(crate) struct Detector {
    rules: Vec<Arc<Rule>>,
    /// Each covers a rule with its patterns. A retired rule has none.
    rule_fingerprints: Vec<Option<Fingerprint>>,
    fingerprint: Fingerprint,
    program: Program,
    sieve: Sieve,
    withholds: bool,
    reads_far_back: bool,
    /// Present if this is a detector that a reload has extended.
    addition: Option<Box<Addition>>,
}

static DETECTORS: Shared<Detector> = Shared::new();

impl Detector {
    /// Gives the detector that is in use for equal rules, if there is one. A failure also tells
    /// the index of the rule at fault.
    pub(crate) fn new(
        rules: Vec<(Rule, Vec<Pattern>)>,
    ) -> Result<Arc<Self>, (usize, PatternError)> {
        let rule_fingerprints: Vec<_> =
            rules.iter().map(|rule| Some(Fingerprint::of(rule))).collect();
        let fingerprint = Fingerprint::of(&rule_fingerprints);
        DETECTORS.get_or_build(fingerprint, || {
            let (rules, patterns): (Vec<_>, Vec<_>) = rules.into_iter().unzip();
            let program = compile::compile(&rules, patterns)?;
            Ok(Self {
                withholds: rules.iter().any(Rule::withholds),
                reads_far_back: rules.iter().any(Rule::defers)
                    || program.machines.iter().any(|machine| machine.destinations.is_some()),
                rules: rules.into_iter().map(Arc::new).collect(),
                rule_fingerprints,
                fingerprint,
                sieve: Sieve::new(&program),
                program,
                addition: None,
            })
        })
    }

    pub(crate) fn rule(&self, index: usize) -> &Rule {
        &self.rules[index]
    }

    pub(crate) fn rule_count(&self) -> usize {
        self.rules.len()
    }

    /// The numbers of the rules of this name.
    pub(crate) fn named(&self, name: &str) -> impl Iterator<Item = usize> {
        (0..self.rules.len()).filter(move |&index| self.rules[index].name == name)
    }

    /// Whether any rule matches in `text`, whatever its action.
    pub(crate) fn matches(&self, text: &[u8]) -> bool {
        let mut scanner = Scanner::default();
        let mut has_match = false;
        scanner.push(self, text, &mut |_| has_match = true);
        scanner.settle(self, &mut |_| has_match = true);
        has_match
    }

    /// Whether any rule can keep text from its receiver.
    pub(crate) fn withholds(&self) -> bool {
        self.withholds
    }

    /// Whether a rule for links would keep a part of `text` back.
    pub(crate) fn withholds_link(&self, mut scanner: Scanner, text: &[u8]) -> bool {
        let mut has_link = false;
        let mut note = |Hit { rule, .. }| {
            has_link |= self.rule(rule).is_for_links && self.rule(rule).withholds()
        };
        scanner.push(self, text, &mut note);
        scanner.settle(self, &mut note);
        has_link
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(Arc::as_ref)
    }

    pub(crate) fn seeks_entities(&self) -> bool {
        self.rules().any(|rule| !rule.entities.is_empty())
    }

    /// Whether no text may pass that the model for entities has not read.
    pub(crate) fn requires_entities(&self) -> bool {
        self.rules().any(|rule| rule.withholds_entities() && rule.is_required)
    }

    /// Returns the roles whose values any rule lets pass.
    pub(crate) fn senders(&self) -> Senders {
        Senders(self.rules().fold(0, |all, rule| all | rule.pass_if_sent.0))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }
}
