//! What a rule looks for, before it is compiled.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Capture, Class, Hir, HirKind, Look, Repetition};

use super::Destinations;
use super::builtin::Builtin;

#[derive(Clone)]
pub(crate) enum Pattern {
    Literals(Vec<String>, Options),
    /// This matches the encodings of a literal.
    Canary(String),
    /// This is an operator's regex. From each start it matches what the `regex` crate would.
    Regex(Hir, Options),
    Builtin(&'static Builtin),
    /// This matches the destinations that are not on the list.
    Links {
        allowed: Arc<Destinations>,
        images_only: bool,
    },
}

#[derive(Clone, Copy, Hash)]
pub(crate) struct Options {
    pub(crate) ignore_case: bool,
    pub(crate) whole_word: bool,
}

impl Pattern {
    pub(crate) fn canaries(literals: &[String]) -> Result<Vec<Self>, PatternError> {
        let fits = |literal: &String| {
            literal.len() <= 256 && literal.chars().filter(|c| c.is_alphanumeric()).count() >= 6
        };
        if literals.len() > 1000 || !literals.iter().all(fits) {
            return Err(PatternError::UnfitCanary);
        }
        Ok(literals.iter().cloned().map(Self::Canary).collect())
    }

    pub(crate) fn regex(source: &str, options: Options) -> Result<Self, PatternError> {
        let mut parser = ParserBuilder::new().case_insensitive(options.ignore_case).build();
        let hir = parser.parse(source).map_err(|error| {
            PatternError::Syntax(match error {
                regex_syntax::Error::Parse(error) => error.kind().to_string(),
                regex_syntax::Error::Translate(error) => error.kind().to_string(),
                other => other.to_string(),
            })
        })?;
        match hir.properties().minimum_len() {
            Some(0) => return Err(PatternError::MatchesEmpty),
            None => return Err(PatternError::MatchesNothing),
            Some(_) => {}
        }
        if !hir.properties().look_set().contains_word_unicode() {
            return Ok(Self::Regex(hir, options));
        }
        with_ascii_boundaries(&hir).map(|hir| Self::Regex(hir, options))
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match self {
            Self::Literals(literals, options) => (literals, options).hash(state),
            Self::Canary(canary) => canary.hash(state),
            Self::Regex(hir, options) => (hir.to_string(), options).hash(state),
            Self::Builtin(builtin) => builtin.name.hash(state),
            Self::Links { allowed, images_only } => (allowed, images_only).hash(state),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PatternError {
    #[error("the regex cannot be used: {0}")]
    Syntax(String),
    #[error("the regex cannot be streamed: it matches empty text, so it would match everywhere")]
    MatchesEmpty,
    #[error("the regex can never match")]
    MatchesNothing,
    #[error(
        "the regex cannot be streamed: \\b knows only ASCII words here, and the regex has other \
         letters; leave \\b out"
    )]
    UnicodeBoundary,
    #[error(
        "the rule cannot be streamed: its automaton is too large; shorten counted repeats, or \
         start the regex with (?-u) to make \\w and \\d ASCII"
    )]
    TooLarge,
    #[error(
        "a canary needs 6 letters or digits, or ordinary text would spell it; it may have 256 \
         bytes, and a list 1,000 canaries"
    )]
    UnfitCanary,
}

/// A DFA that reads a byte at a time cannot look ahead by a whole character. An ASCII boundary
/// stands in, unless the regex spells out text at whose edge there would never be one.
fn with_ascii_boundaries(hir: &Hir) -> Result<Hir, PatternError> {
    let each = |parts: &[Hir]| parts.iter().map(with_ascii_boundaries).collect::<Result<_, _>>();
    Ok(match hir.kind() {
        HirKind::Literal(literal) if !literal.0.is_ascii() => {
            return Err(PatternError::UnicodeBoundary);
        }
        HirKind::Class(Class::Unicode(class)) if !class.iter().any(|r| r.start().is_ascii()) => {
            return Err(PatternError::UnicodeBoundary);
        }
        HirKind::Look(look) => Hir::look(match look {
            Look::WordUnicode => Look::WordAscii,
            Look::WordUnicodeNegate => Look::WordAsciiNegate,
            Look::WordStartUnicode => Look::WordStartAscii,
            Look::WordEndUnicode => Look::WordEndAscii,
            Look::WordStartHalfUnicode => Look::WordStartHalfAscii,
            Look::WordEndHalfUnicode => Look::WordEndHalfAscii,
            other => *other,
        }),
        HirKind::Repetition(repetition) => {
            let sub = Box::new(with_ascii_boundaries(&repetition.sub)?);
            Hir::repetition(Repetition { sub, ..*repetition })
        }
        HirKind::Capture(Capture { sub, .. }) => with_ascii_boundaries(sub)?,
        HirKind::Concat(parts) => Hir::concat(each(parts)?),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)?),
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => hir.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canaries_are_taken_up_to_their_limits() {
        let fits = |length, count| Pattern::canaries(&vec!["a".repeat(length); count]).is_ok();
        assert!(fits(6, 1) && fits(256, 1000));
        assert!(!fits(5, 1) && !fits(257, 1) && !fits(6, 1001));
    }

    #[test]
    fn a_word_boundary_beside_other_letters_is_refused() {
        let regex =
            |source| Pattern::regex(source, Options { ignore_case: false, whole_word: false });
        for source in [r"\bмир\b", r"\b[а-я]+\b"] {
            assert!(matches!(regex(source), Err(PatternError::UnicodeBoundary)), "{source}");
        }
        assert!(regex(r"\b\w+x\b").is_ok());
    }
}
