//! The outline of a text has one symbol for all ways of writing a character, so that a search for
//! literals sees every reading that the matcher would.
//!
//! Letters are in lower case, every digit is `0`, and what is not ASCII in any form is [`OTHER`].
//! Marks of emphasis and invisible characters are left out.

use crate::detect::character::{self, Character, Role, is_mark};

pub(super) struct Outline {
    pub(super) symbols: [u8; CAPACITY],
    pub(super) length: usize,
    /// Each pair is a symbol and the offset of its character in the text. From one pair to the
    /// next, each symbol is one byte further.
    origins: Vec<(u16, u16)>,
    /// The offsets of the symbols at which a character stood that has another reading.
    pub(super) altered: Vec<usize>,
}

impl Outline {
    pub(super) fn new() -> Self {
        Self { symbols: [0; CAPACITY], length: 0, origins: vec![(0, 0)], altered: Vec::new() }
    }

    /// Reads the characters that begin in the first [`MAX_TEXT`] bytes.
    pub(super) fn read(&mut self, text: &[u8]) {
        let end = text.len().min(MAX_TEXT);
        // This loop has no branch, so that it becomes vector instructions.
        for (symbol, &byte) in self.symbols.iter_mut().zip(&text[..end]) {
            *symbol = if is_mark(byte) | !byte.is_ascii() { OTHER } else { symbol_of_ascii(byte) };
        }
        let mut at = 0;
        while at < end {
            let ascii = memchr::memchr(OTHER, &self.symbols[at..end]).unwrap_or(end - at);
            if self.length < at {
                self.symbols.copy_within(at..at + ascii, self.length);
            }
            self.length += ascii;
            at += ascii;
            while at < end && self.symbols[at] == OTHER {
                at += self.push(&Character::first(&text[at..]), at);
            }
        }
    }

    /// Returns the offset in the text of a symbol's character.
    pub(super) fn origin(&self, symbol: usize) -> usize {
        let after = self.origins.partition_point(|&(first, _)| usize::from(first) <= symbol);
        let (first, origin) = self.origins[after - 1];
        usize::from(origin) + symbol - usize::from(first)
    }

    /// Returns the character's length.
    #[inline]
    fn push(&mut self, character: &Character, at: usize) -> usize {
        let symbol = symbol_of(character);
        if character.length > 1 && symbol != Some(OTHER) {
            self.altered.push(self.length);
        }
        if let Some(symbol) = symbol {
            self.symbols[self.length] = symbol;
            self.length += 1;
        }
        let length = usize::from(character.length);
        self.origins.push((self.length as u16, (at + length) as u16));
        length
    }
}

/// Returns the symbols of a literal.
pub(super) fn symbols(mut literal: &[u8]) -> impl Iterator<Item = u8> {
    let characters = std::iter::from_fn(move || {
        let character = (!literal.is_empty()).then(|| Character::first(literal))?;
        literal = &literal[usize::from(character.length)..];
        Some(character)
    });
    characters.filter_map(|character| symbol_of(&character))
}

#[inline]
fn symbol_of(character: &Character) -> Option<u8> {
    let ascii = match character.folded.unwrap_or(character.lead()) {
        byte @ ..0x80 => byte,
        _ if character.role == Role::Invisible => return None,
        _ => match character::lower_case_ascii(character.bytes()) {
            Some(byte) => byte,
            None => return Some(OTHER),
        },
    };
    (!is_mark(ascii)).then(|| symbol_of_ascii(ascii))
}

#[inline(always)]
pub(super) fn symbol_of_ascii(byte: u8) -> u8 {
    if byte.is_ascii_digit() { b'0' } else { byte.to_ascii_lowercase() }
}

pub(super) const OTHER: u8 = 0x80;
/// A block of the scanner fits, with the tail of the block before.
pub(super) const MAX_TEXT: usize = 4096 + 64;
/// The search reads a little past the last symbol.
const CAPACITY: usize = MAX_TEXT + 64;
