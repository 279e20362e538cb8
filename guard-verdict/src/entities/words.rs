//! A text as words, each with what the model has made of its tokens.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use serde::{Deserialize, Deserializer};

use super::{EntityKind, Tagged};

pub(super) struct Word<'a> {
    pub(super) text: &'a str,
    pub(super) lower: String,
    pub(super) start: usize,
    /// This stands between the word before and this one.
    pub(super) gap: &'a str,
    /// This is the rest of the text.
    pub(super) after: &'a str,
    /// It is an everyday word, whatever its case.
    pub(super) is_common: bool,
    scores: [f32; 4],
}

/// `lexicon.toml` describes these.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Lexicon {
    pub(super) function_words: List,
    pub(super) speakers: List,
    pub(super) titles: List,
    pub(super) particles: List,
    pub(super) streets_after: List,
    pub(super) streets_before: List,
    pub(super) street_endings: List,
    pub(super) units: List,
    pub(super) military: List,
    pub(super) address_cues: List,
}

pub(super) struct List(HashSet<String>);

pub(super) static LEXICON: LazyLock<Lexicon> =
    LazyLock::new(|| toml::from_str(include_str!("lexicon.toml")).expect("the lexicon parses"));

pub(super) fn of<'a>(
    text: &'a str,
    tokens: &[Tagged],
    is_common: impl Fn(&str) -> bool,
) -> Vec<Word<'a>> {
    let mut end = 0;
    let word = |mut range: Range<usize>| {
        let possessive = ["'s", "’s"].iter().find(|it| text[range.clone()].ends_with(**it));
        range.end -= possessive.map_or(0, |it| it.len());
        let word = &text[range.clone()];
        // A model is trained on the first token of each word.
        let first = tokens.get(tokens.partition_point(|token| token.range.end <= range.start));
        let is_code = word
            .contains(|character: char| character == '_' || character.is_ascii_digit())
            || text[range.end..].starts_with('@')
            || text[..range.start].ends_with('@');
        let lower = word.to_lowercase();
        Word {
            text: word,
            is_common: is_common(&lower),
            lower,
            start: range.start,
            gap: &text[std::mem::replace(&mut end, range.end)..range.start],
            after: &text[range.end..],
            scores: first.filter(|_| !is_code).map_or([0.0; 4], |token| token.scores),
        }
    };
    split(text).map(word).collect()
}

/// A hyphen or an apostrophe inside a word belongs to it. Chinese and Japanese have no spaces, so
/// each of their characters is a word.
pub(super) fn split(text: &str) -> impl Iterator<Item = Range<usize>> {
    let stands_alone = |character| matches!(character, '\u{3040}'..='\u{9fff}');
    let is_letter = move |character: char| {
        let is_accent = matches!(character, '\u{300}'..='\u{36f}');
        (character.is_alphanumeric() || is_accent || character == '_') && !stands_alone(character)
    };
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = at + text[at..].find(char::is_alphanumeric)?;
        let mut characters = text[start..].chars().peekable();
        let first = characters.next()?;
        at = start + first.len_utf8();
        while let Some(next) = characters.next().filter(|_| !stands_alone(first)) {
            let is_joint = matches!(next, '-' | '\'' | '’')
                && characters.peek().copied().is_some_and(is_letter);
            if !is_letter(next) && !is_joint {
                break;
            }
            at += next.len_utf8();
        }
        // Markdown's emphasis is no part of the word.
        Some(start..start + text[start..at].trim_end_matches('_').len())
    })
}

impl Word<'_> {
    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub(super) fn score(&self, kind: EntityKind) -> f32 {
        self.scores[kind as usize]
    }

    /// Returns the probability that it is an entity of any kind.
    pub(super) fn entity_score(&self) -> f32 {
        self.scores.iter().sum()
    }

    /// Whether it is written as a proper noun is.
    pub(super) fn is_proper(&self) -> bool {
        self.text.starts_with(char::is_uppercase)
            && !self.text.contains(|character: char| character == '_' || character.is_ascii_digit())
            && !self.after.starts_with('@')
            && !LEXICON.function_words.has(self)
    }

    pub(super) fn is_initial(&self) -> bool {
        self.text.chars().count() == 1 && self.text.starts_with(char::is_uppercase)
    }
}

impl List {
    pub(super) fn has(&self, word: &Word<'_>) -> bool {
        self.0.contains(&word.lower)
    }

    pub(super) fn has_ending_of(&self, word: &Word<'_>) -> bool {
        word.lower.char_indices().skip(2).any(|(at, _)| self.0.contains(&word.lower[at..]))
    }
}

/// It is one string, with spaces between the words.
impl<'de> Deserialize<'de> for List {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(String::deserialize(deserializer)?.split_whitespace().map(String::from).collect()))
    }
}
