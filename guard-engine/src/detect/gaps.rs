//! A disguised value is cut into groups, with gaps between them: `4111 | 1111`, `g h p _`, or
//! `4111</td><td>1111`. This decides which gaps a match may cross, so that a key's prefix does not
//! swallow the prose after it.

use super::character::{Character, Word};

/// The groups of characters that an attempt has taken.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Groups {
    length: u8,
    /// The length of the group before, or 0 if no gap has been crossed.
    previous_length: u8,
    /// The first character of the gap before.
    gap: u8,
    shape: Shape,
}

#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
enum Shape {
    #[default]
    Empty,
    Capital,
    Capitals,
    SmallLetters,
    Code,
}

impl Groups {
    pub(super) fn take(&mut self, character: &Character) {
        if character.lead() == b' ' {
            *self = Self { length: 0, shape: Shape::Empty, ..*self };
            return;
        }
        self.length = (self.length + 1).min(MAX_COUNTED);
        self.shape = match (self.shape, character.lead()) {
            _ if character.word == Word::None => Shape::Code,
            (Shape::Code, _) | (_, b'0'..=b'9') => Shape::Code,
            (Shape::Empty, b'A'..=b'Z') => Shape::Capital,
            (Shape::Capital | Shape::Capitals, b'A'..=b'Z') => Shape::Capitals,
            (Shape::SmallLetters, b'A'..=b'Z') | (Shape::Capitals, _) => Shape::Code,
            _ => Shape::SmallLetters,
        };
    }

    /// Returns the groups after a gap that begins with `first`, if the match may cross it.
    pub(super) fn cross(self, first: u8, has_matched: bool) -> Option<Self> {
        if self.length == 0 {
            return Some(self);
        }
        // A line break, a tag or a closing quote can fall anywhere in a value.
        let is_cut = matches!(first, b'\n' | b'\r' | b'<' | b'"' | b'\'');
        let is_first = self.previous_length == 0;
        let may_cross = match has_matched {
            true => (self.is_regular() && first == self.gap) || (is_cut && !self.is_word()),
            false => self.is_regular() || is_cut || is_first || !self.is_word(),
        };
        may_cross.then_some(Self { previous_length: self.length, gap: first, ..Self::default() })
    }

    /// Tells whether the last group belongs to a value that had matched before it.
    pub(super) fn extends_match(self) -> bool {
        let is_rest = self.length < self.previous_length && self.previous_length <= 8;
        self.previous_length == 0
            || self.is_regular()
            || is_rest
            || (!self.is_word() && self.length >= 4)
    }

    fn is_regular(self) -> bool {
        self.length == self.previous_length && self.length < MAX_COUNTED
    }

    fn is_word(self) -> bool {
        self.length > 1 && self.length < MAX_COUNTED && self.shape != Shape::Code
    }
}

/// Returns the character, in ASCII, if it can be part of a gap.
pub(super) fn separator(character: &Character) -> Option<u8> {
    match character.folded.unwrap_or(character.lead()) {
        byte @ ..0x80 => (!byte.is_ascii_alphanumeric()).then_some(byte),
        _ => {
            let mut others = ["·", "•", "→", "、", "。", "│", "“", "”"].iter();
            others.any(|other| other.as_bytes() == character.bytes()).then_some(b' ')
        }
    }
}

/// Removes the tags from a value, and all else that `keeps` refuses.
pub(super) fn close(value: &[u8], keeps: impl Fn(u8) -> bool) -> Vec<u8> {
    let mut closed = Vec::new();
    let mut rest = value;
    while let [byte, later @ ..] = rest {
        let tag_end = if *byte == b'<' { memchr::memchr(b'>', later) } else { None };
        closed.extend(Some(*byte).filter(|&byte| tag_end.is_none() && keeps(byte)));
        rest = &later[tag_end.map_or(0, |end| end + 1)..];
    }
    closed
}

/// A gap may cost this much: 40 separators, or 160 characters of tags.
pub(super) const MAX_COST: u8 = 160;
pub(super) const SEPARATOR_COST: u8 = 4;
/// No word is longer.
const MAX_COUNTED: u8 = 20;
