//! Finds secrets in text that arrives in pieces.
//!
//! A [`Detector`] is the compiled, shared form of a set of rules. A [`Scanner`] follows one text
//! through it and knows which bytes are masked and which are still in doubt. A [`Masker`] writes
//! the result.

pub(crate) mod builtin;
mod canary;
mod character;
mod decode;
mod deferred;
mod destinations;
mod dfa;
mod exempt;
mod links;
mod machine;
mod masker;
mod matcher;
mod offsets;
mod pattern;
mod program;
mod redactor;
mod rule;
mod scanner;
mod sieve;
mod trie;
mod validate;
mod window;

pub(crate) use self::character::{folded, is_invisible};
pub(crate) use self::decode::Syntax;
pub(crate) use self::destinations::Destinations;
pub(crate) use self::exempt::Exempt;
pub(crate) use self::masker::Masker;
pub(crate) use self::pattern::{Options, Pattern, PatternError};
use self::program::Program;
pub use self::redactor::{Finding, Redactor, RedactorError};
pub use self::rule::Action;
pub(crate) use self::rule::{Exceptions, Last4, Replacement, Rule};
pub(crate) use self::scanner::{Scanner, Span};
use self::sieve::Sieve;

/// A set of rules, compiled.
pub(crate) struct Detector {
    rules: Vec<Rule>,
    program: Program,
    sieve: Sieve,
    withholds: bool,
    reads_far_back: bool,
}

impl Detector {
    /// On failure, also tells the index of the rule at fault.
    pub(crate) fn new(rules: Vec<(Rule, Vec<Pattern>)>) -> Result<Self, (usize, PatternError)> {
        let (rules, patterns): (Vec<_>, Vec<_>) = rules.into_iter().unzip();
        let program = Program::compile(&rules, patterns)?;
        let withholds = rules.iter().any(|rule| rule.action != Action::Log);
        let reads_far_back = rules.iter().any(Rule::defers)
            || program.machines.iter().any(|machine| machine.destinations.is_some());
        Ok(Self { rules, sieve: Sieve::new(&program), program, withholds, reads_far_back })
    }

    pub(crate) fn rule(&self, index: usize) -> &Rule {
        &self.rules[index]
    }

    /// The numbers of the rules of this name.
    pub(crate) fn named(&self, name: &str) -> impl Iterator<Item = usize> {
        (0..self.rules.len()).filter(move |&index| self.rules[index].name == name)
    }

    /// Whether any rule matches in `text`, whatever its action.
    pub(crate) fn matches(&self, text: &[u8]) -> bool {
        let (mut scanner, mut has_match) = (Scanner::default(), false);
        scanner.push(self, text, &mut |_, _| has_match = true);
        scanner.settle(self, &mut |_, _| has_match = true);
        has_match
    }

    /// Whether any rule can keep text from its receiver.
    pub(crate) fn withholds(&self) -> bool {
        self.withholds
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }
}
