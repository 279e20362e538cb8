//! Decodes base64, hex and percent-encoding as they stream by, for the rules with `disguises`.
//!
//! Any word may be the start of base64 or hex, so a run is begun at each, with a matcher of its
//! own. It ends as soon as it decodes to something other than text, which for an ordinary word is
//! within a letter or two. Percent-encoding has one run that never ends, and that run also reads all
//! text that is not encoded.

use std::ops::Range;

use super::machine::Machine;
use super::matcher::{MAX_CANDIDATE, Match, Matcher};
use super::program::{Place, Program, Reading};
use crate::wire::escape::{self, Unit};

/// All offsets that it takes and gives are those of the encoded text.
#[derive(Clone)]
pub(super) struct Decoders {
    runs: Vec<Run>,
    read: usize,
    previous: u8,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Encoding {
    Percent,
    Base64,
    Hex,
}

#[derive(Clone)]
struct Run {
    encoding: Encoding,
    /// The digits of the next byte, as far as they have come, and where they begin.
    bits: u32,
    bit_count: u32,
    byte_start: usize,
    /// What has come of a percent escape.
    escape: Vec<u8>,
    /// The bytes of a character that is not whole yet, and where it begins.
    character: Vec<u8>,
    character_start: usize,
    /// How many separators have come since the last digit.
    gap: usize,
    is_padded: bool,
    /// Another run reads the same, so this one lasts only while it has a match under way.
    is_spare: bool,
    matcher: Matcher,
    /// Where decoded characters came from, by their offsets in the decoded text.
    origins: Vec<(usize, Range<usize>)>,
}

impl Decoders {
    /// The first byte that is pushed has the offset `start`.
    pub(super) fn new(start: usize) -> Self {
        Self { runs: vec![Run::new(Encoding::Percent, false)], read: start, previous: b' ' }
    }

    /// Lets the matches that `older` has under way go on.
    pub(super) fn take_over(&mut self, older: Self) {
        let busy = older.runs.into_iter().filter(|run| !run.matcher.is_idle());
        self.runs.extend(busy.take(MAX_RUNS).map(|run| Run { is_spare: true, ..run }));
    }

    pub(super) fn push(&mut self, program: &Program, text: &[u8], matches: &mut Vec<Match>) {
        for &byte in text {
            let at = self.read;
            if !self.previous.is_ascii_alphanumeric() {
                self.begin(Encoding::Base64, byte);
            }
            if !self.previous.is_ascii_alphanumeric() || self.previous == b'x' {
                self.begin(Encoding::Hex, byte);
            }
            self.runs.retain_mut(|run| {
                let goes_on = run.push(program, byte, at);
                if !goes_on {
                    run.matcher.settle(program);
                }
                run.report(at + 1, matches);
                goes_on && !(run.is_spare && run.decoded() > 0 && run.matcher.is_idle())
            });
            self.previous = byte;
            self.read += 1;
        }
    }

    /// Reports what would match if the text ended here.
    pub(super) fn settle(&mut self, program: &Program, matches: &mut Vec<Match>) {
        for run in &mut self.runs {
            run.matcher.settle(program);
            run.report(self.read, matches);
        }
    }

    /// Where the earliest match of such a machine may begin.
    pub(super) fn earliest(
        &self,
        program: &Program,
        counts: impl Fn(&Machine) -> bool + Copy,
    ) -> Option<usize> {
        let earliest = |run: &Run| {
            let attempt =
                run.matcher.earliest(program, counts).map(|start| run.origin(start).start);
            attempt.or_else(|| run.undecoded(program, counts))
        };
        self.runs.iter().filter_map(earliest).min()
    }

    pub(super) fn machines_in_use(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().flat_map(|run| run.matcher.machines_in_use())
    }

    fn begin(&mut self, encoding: Encoding, byte: u8) {
        if encoding.digit(byte).is_some() && self.runs.len() < MAX_RUNS {
            let is_in_step = |run: &Run| {
                run.encoding == encoding && run.bit_count == 0 && !run.is_padded && !run.is_spare
            };
            self.runs.push(Run::new(encoding, self.runs.iter().any(is_in_step)));
        }
    }
}

impl Encoding {
    /// Returns a digit's value, and how many bits that has.
    fn digit(self, byte: u8) -> Option<(u32, u32)> {
        if self != Self::Base64 {
            return Some((char::from(byte).to_digit(16)?, 4));
        }
        let value = match byte {
            b'A'..=b'Z' => byte - b'A',
            b'a'..=b'z' => byte - b'a' + 26,
            b'0'..=b'9' => byte - b'0' + 52,
            b'+' | b'-' => 62,
            b'/' | b'_' => 63,
            _ => return None,
        };
        Some((value.into(), 6))
    }
}

impl Run {
    fn new(encoding: Encoding, is_spare: bool) -> Self {
        Self {
            encoding,
            bits: 0,
            bit_count: 0,
            byte_start: 0,
            escape: Vec::new(),
            character: Vec::new(),
            character_start: 0,
            gap: 0,
            is_padded: false,
            is_spare,
            matcher: Matcher::default(),
            origins: Vec::new(),
        }
    }

    /// Returns whether the run goes on.
    fn push(&mut self, program: &Program, byte: u8, at: usize) -> bool {
        match (self.encoding, self.encoding.digit(byte)) {
            (Encoding::Percent, _) => self.push_percent(program, byte, at),
            (_, Some(digit)) if !self.is_padded => return self.push_digit(program, digit, at),
            (Encoding::Base64, _) if byte == b'=' => {
                self.is_padded = true;
                self.gap += 1;
                if let Some((_, last)) = self.origins.last_mut() {
                    last.end = at + 1;
                }
                return self.gap <= 2;
            }
            // The zero was that of `0x`.
            (Encoding::Hex, _) if byte == b'x' && self.bits == 0 => self.bit_count = 0,
            _ => return self.push_separator(program, byte),
        }
        true
    }

    fn push_percent(&mut self, program: &Program, byte: u8, at: usize) {
        if !self.escape.is_empty() && !byte.is_ascii_hexdigit() {
            for (at, byte) in (self.byte_start..).zip(std::mem::take(&mut self.escape)) {
                self.push_decoded(program, byte, at..at + 1);
            }
        }
        if byte == b'%' {
            self.byte_start = at;
        } else if self.escape.is_empty() {
            self.push_decoded(program, byte, at..at + 1);
            return;
        }
        self.escape.push(byte);
        if self.escape.len() == 3 {
            let decoded = percent_encoding::percent_decode(&self.escape).next().unwrap_or(byte);
            self.escape.clear();
            self.push_decoded(program, decoded, self.byte_start..at + 1);
        }
    }

    fn push_digit(&mut self, program: &Program, (value, width): (u32, u32), at: usize) -> bool {
        if self.bit_count == 0 {
            self.byte_start = at;
        }
        self.gap = 0;
        self.bits = self.bits << width | value;
        self.bit_count += width;
        let Some(rest) = self.bit_count.checked_sub(8) else { return true };
        let byte = (self.bits >> rest) as u8;
        self.bits &= (1 << rest) - 1;
        self.bit_count = rest;
        let start = std::mem::replace(&mut self.byte_start, at);
        let is_text = match byte {
            0x80..0xc0 => !self.character.is_empty(),
            b'\t' | b'\n' | b'\r' | 0x1b | b' '..=b'~' | 0xc2..0xf5 => self.character.is_empty(),
            _ => false,
        };
        if is_text {
            self.push_decoded(program, byte, start..at + 1);
        }
        is_text
    }

    /// Base64 may be wrapped into lines, and hex may have separators between its bytes.
    fn push_separator(&mut self, program: &Program, byte: u8) -> bool {
        let may_separate = match self.encoding {
            Encoding::Base64 => {
                let is_wrap = matches!(byte, b'\r' | b'\n') || (self.gap > 0 && byte == b' ');
                is_wrap && !self.is_padded && self.decoded() >= MIN_LINE
            }
            _ => self.bit_count == 0 && b" \r\n:,-\\".contains(&byte),
        };
        // What follows may be no part of the run, and would then spoil the end of a value.
        if may_separate && self.gap == 0 {
            self.matcher.settle(program);
        }
        self.gap += 1;
        may_separate && self.gap <= MAX_GAP
    }

    fn push_decoded(&mut self, program: &Program, byte: u8, origin: Range<usize>) {
        if self.character.is_empty() {
            self.character_start = origin.start;
        } else if byte & 0xc0 != 0x80 {
            self.end_character(program, origin.start);
            self.character_start = origin.start;
        }
        self.character.push(byte);
        if self.character.len() == 4
            || !matches!(escape::read_character(&self.character), Unit::Incomplete)
        {
            self.end_character(program, origin.end);
        }
    }

    fn end_character(&mut self, program: &Program, end: usize) {
        self.origins.push((self.decoded(), self.character_start..end));
        self.matcher.push_decoded(program, &self.character);
        self.character.clear();
    }

    fn report(&mut self, known_at: usize, matches: &mut Vec<Match>) {
        for index in 0..self.matcher.matches.len() {
            let Match { rule, start, end, .. } = self.matcher.matches[index];
            let start = self.origin(start).start;
            matches.push(Match { rule, start, end: self.origin(end - 1).end, known_at });
        }
        self.matcher.matches.clear();

        let recent = self.decoded().saturating_sub(MAX_CANDIDATE);
        let oldest = self.matcher.starts().fold(self.matcher.read(), usize::min);
        self.matcher.window.forget_before(oldest.max(recent));
        if self.origins.len() > 4 * MAX_CANDIDATE {
            let starts = Vec::from_iter(self.matcher.starts());
            self.origins.retain(|(offset, _)| *offset >= recent || starts.contains(offset));
        }
    }

    /// Returns where a byte that is not whole yet begins, if a match of such a machine can too.
    fn undecoded(&self, program: &Program, counts: impl Fn(&Machine) -> bool) -> Option<usize> {
        if !self.character.is_empty() {
            return Some(self.character_start);
        }
        if !self.escape.is_empty() {
            return Some(self.byte_start);
        }
        let unknown = (self.bit_count > 0 && !self.is_padded).then(|| 8 - self.bit_count)?;
        let may_start = |byte: u32| {
            let starters = program.starters(Reading::Decoded, Place::WordStart, byte as u8);
            // Any character beyond ASCII may be another form of one that starts a match.
            (0xc2..0xf5).contains(&byte)
                // So may any character after a label.
                || !self.matcher.is_idle()
                || starters.iter().any(|&machine| counts(&program.machines[machine as usize]))
        };
        (self.bits << unknown..(self.bits + 1) << unknown).any(may_start).then_some(self.byte_start)
    }

    fn decoded(&self) -> usize {
        self.matcher.window.end()
    }

    /// Returns where the character with this byte of the decoded text came from.
    fn origin(&self, offset: usize) -> Range<usize> {
        let after = self.origins.partition_point(|(start, _)| *start <= offset);
        self.origins[after.saturating_sub(1)].1.clone()
    }
}

const MAX_RUNS: usize = 8;
/// A line of base64 that decodes to less than this many bytes has not been wrapped.
const MIN_LINE: usize = 6;
const MAX_GAP: usize = 16;
