//! The first decoding stage: joins characters that were cut in two, and undoes the escapes of a
//! text that is itself JSON.

use std::collections::VecDeque;
use std::ops::Range;

use super::offsets::OffsetMap;
use crate::wire::escape::{self, Unit};

/// How a text is to be read.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) enum Syntax {
    #[default]
    Plain,
    /// A JSON document, such as a tool call's arguments. It still parses after masking.
    Json,
}

#[derive(Clone, Default)]
pub(super) struct Decoder {
    pub(super) syntax: Syntax,
    pub(super) offsets: OffsetMap,
    /// The start of a character or escape whose end has not arrived.
    partial: Vec<u8>,
    in_string: bool,
    /// Numbers and other unquoted words. A mask replaces one whole, so it waits whole.
    words: VecDeque<Range<usize>>,
}

impl Decoder {
    pub(super) fn push(&mut self, mut text: &[u8], emit: &mut impl FnMut(&[u8])) {
        while !self.partial.is_empty() {
            let Some((&byte, rest)) = text.split_first() else { return };
            text = rest;
            let mut partial = std::mem::take(&mut self.partial);
            partial.push(byte);
            partial.drain(..self.decode(&partial, false, emit));
            self.partial = partial;
        }
        let used = self.decode(text, false, emit);
        self.partial.extend_from_slice(&text[used..]);
    }

    /// Gives up waiting for the rest of a character.
    pub(super) fn flush(&mut self, emit: &mut impl FnMut(&[u8])) {
        if !self.partial.is_empty() {
            let partial = std::mem::take(&mut self.partial);
            self.decode(&partial, true, emit);
        }
    }

    /// Where a mask must start to cover the decoded byte at `offset`.
    pub(super) fn start(&self, offset: usize) -> usize {
        let start = self.offsets.start(offset);
        let word = self.words.get(self.words.partition_point(|word| word.end <= start));
        word.map_or(start, |word| word.start.min(start))
    }

    /// Where the input that cannot be judged yet begins.
    pub(super) fn undecided(&self) -> usize {
        let read = self.offsets.read();
        self.words.back().filter(|word| word.end == read).map_or(read, |word| word.start)
    }

    pub(super) fn forget_before(&mut self, offset: usize) {
        let start = self.offsets.start(offset);
        while self.words.front().is_some_and(|word| word.end < start) {
            self.words.pop_front();
        }
        self.offsets.forget_before(offset);
    }

    pub(super) fn reset(&mut self, syntax: Syntax) {
        self.syntax = syntax;
        self.offsets.reset();
        self.partial.clear();
        self.in_string = false;
        self.words.clear();
    }

    /// Returns how many bytes it used. Runs that need no change are emitted where they lie.
    fn decode(&mut self, text: &[u8], is_last: bool, emit: &mut impl FnMut(&[u8])) -> usize {
        if self.syntax == Syntax::Plain && text.is_ascii() {
            self.offsets.copy(text.len());
            emit(text);
            return text.len();
        }
        let mut run = 0;
        let mut at = 0;
        if self.syntax == Syntax::Plain {
            at = str::from_utf8(text).map_or_else(|error| error.valid_up_to(), str::len);
            self.offsets.copy(at);
        }
        while let Some(&byte) = text.get(at) {
            let unit = match byte {
                b'\\' if self.in_string => escape::read_escape(&text[at..]),
                0x80.. => escape::read_character(&text[at..]),
                _ => Unit::Verbatim(1),
            };
            match unit {
                Unit::Incomplete if !is_last => break,
                Unit::Incomplete => at += self.copy(byte, text.len() - at),
                Unit::Verbatim(length) => at += self.copy(byte, length),
                Unit::Decoded(code_point, length) => {
                    emit(&text[run..at]);
                    let mut buffer = [0; 4];
                    let decoded = escape::encode(code_point, &mut buffer);
                    self.offsets.replace(length, decoded.len());
                    emit(decoded);
                    at += length;
                    run = at;
                }
            }
        }
        emit(&text[run..at]);
        at
    }

    fn copy(&mut self, first: u8, length: usize) -> usize {
        let at = self.offsets.read();
        self.offsets.copy(length);
        if self.syntax == Syntax::Json {
            if first == b'"' {
                self.in_string = !self.in_string;
            } else if !self.in_string && !is_punctuation(first) {
                match self.words.back_mut() {
                    Some(word) if word.end == at => word.end += length,
                    _ => self.words.push_back(at..at + length),
                }
            }
        }
        length
    }
}

/// Whether it is JSON's structure or white space.
pub(super) fn is_punctuation(byte: u8) -> bool {
    matches!(byte, b'{' | b'}' | b'[' | b']' | b':' | b',' | b' ' | b'\t' | b'\r' | b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(syntax: Syntax, text: &[u8]) -> Decoder {
        let mut decoder = Decoder::default();
        decoder.reset(syntax);
        for byte in text.chunks(1) {
            decoder.push(byte, &mut |_| {});
        }
        decoder
    }

    #[test]
    fn half_a_character_waits_until_the_text_ends() {
        let mut decoder = Decoder::default();
        let mut read = Vec::new();
        decoder.push(b"a\xe2\x82", &mut |text| read.extend_from_slice(text));
        assert_eq!((&read[..], decoder.undecided()), (&b"a"[..], 1));
        decoder.flush(&mut |text| read.extend_from_slice(text));
        assert_eq!((&read[..], decoder.undecided()), (&b"a\xe2\x82"[..], 3));
    }

    #[test]
    fn an_unquoted_word_waits_and_is_masked_whole() {
        for (json, undecided) in [("[1, 234", 4), ("[1, 234,", 8), ("[1, \"234", 8)] {
            assert_eq!(after(Syntax::Json, json.as_bytes()).undecided(), undecided, "{json}");
        }
        let decoder = after(Syntax::Json, br#"[12,345,"67"]"#);
        let starts = Vec::from_iter((0..12).map(|offset| decoder.start(offset)));
        assert_eq!(starts, [0, 1, 1, 3, 4, 4, 4, 7, 8, 9, 10, 11]);
    }

    #[test]
    fn words_that_have_left_are_forgotten() {
        let mut decoder = after(Syntax::Json, "123,".repeat(100).as_bytes());
        decoder.forget_before(398);
        assert_eq!((decoder.words.len(), decoder.start(398)), (1, 396));
    }
}
