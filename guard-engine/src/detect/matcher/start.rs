//! Decides where attempts begin, and goes from one such place to the next.

use super::fork::Needs;
use super::judge::Note;
use super::{Attempt, Matcher};
use crate::detect::character::{Character, Word};
use crate::detect::escape;
use crate::detect::gaps::Groups;
use crate::detect::program::{Place, Program, Reading};
use crate::detect::sieve::{self, Starts};

/// Which machines start at a character.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Begins {
    None,
    All(Reading),
    /// Those of the plain reading that the text at hand does not rule out.
    AfterTrial,
}

impl Matcher {
    /// Reads as far as `starts` knows, and begins attempts only where it says.
    #[inline(never)]
    pub(super) fn skim(&mut self, program: &Program, starts: &Starts) {
        let base = self.read;
        while self.read < base + starts.end {
            if self.attempts.is_empty() {
                let mut next = starts.next(self.read - base);
                while next < starts.end && self.is_ruled_out(program, base + next) {
                    next = starts.next(next + 1);
                }
                self.jump_to(base + next);
                if next == starts.end {
                    return;
                }
            }
            let is_start = starts.contains(self.read - base);
            self.read_character(program, if is_start { Begins::AfterTrial } else { Begins::None });
        }
    }

    fn is_ruled_out(&self, program: &Program, at: usize) -> bool {
        sieve::rules_out(program, self.window.before(at), self.window.raw(at..self.window.end()))
    }

    #[inline]
    fn fails(&self, program: &Program, machine: u32, at: usize) -> bool {
        let before = self.window.before(at).last().copied();
        sieve::fails(program, machine, before, self.window.raw(at..self.window.end()))
    }

    /// Goes on at a character, with no attempt open.
    pub(super) fn jump_to(&mut self, at: usize) {
        let before = self.window.before(at);
        let last = Character::last(before);
        self.word = last.map_or(Word::None, |last| last.word);
        self.is_unsure = last.is_some_and(|last| last.length > 1) || escape::is_near(before);
        self.read = at;
    }

    pub(super) fn read_character(&mut self, program: &Program, begins: Begins) {
        let at = self.read;
        let character = Character::first(self.window.raw(at..self.window.end()));
        if begins != Begins::None {
            let reading = if let Begins::All(reading) = begins { reading } else { Reading::Plain };
            let place = self.place(at, &character);
            let starters = program.starters(reading, place, character.lead());
            for &machine in starters {
                if begins != Begins::AfterTrial || !self.fails(program, machine, at) {
                    self.begin(program, machine, at);
                }
            }
            let folded = character.folded.map(|byte| program.starters(reading, place, byte));
            for machine in folded.unwrap_or_default() {
                if !starters.contains(machine) {
                    self.begin(program, *machine, at);
                }
            }
        }
        self.word = character.word;
        self.read = at + usize::from(character.length);
        self.is_unsure = match character.lead() {
            0x80.. => character.word == Word::Latin,
            byte if escape::may_begin_with(byte) => true,
            _ => self.is_unsure && escape::is_near(self.window.before(self.read)),
        };
        if !self.attempts.is_empty() {
            self.step(program, at, &character);
        }
    }

    #[inline]
    fn place(&self, at: usize, character: &Character) -> Place {
        if !self.word.joins(character.word) {
            return Place::WordStart;
        }
        match self.window.before(at) {
            [.., 0x80..=0xff] => Place::InOtherWord,
            before if self.is_unsure && escape::ends(before) => Place::WordStart,
            _ => Place::InAsciiWord,
        }
    }

    #[inline]
    fn begin(&mut self, program: &Program, machine: u32, start: usize) -> &mut Attempt {
        let before = self.window.before(start);
        let starter = &program.machines[machine as usize];
        let is_attached = starter.traits.shows_attached
            && is_attached(before, self.window.raw(start..start + 1)[0]);
        self.attempts.push_mut(Attempt {
            machine,
            state: starter.start(before.last().copied()),
            start,
            is_attached,
            end: start,
            last_length: 0,
            word: Word::None,
            marks: 0,
            needs: Needs::Anything,
            groups: Groups::default(),
            note: Note::None,
        })
    }

    /// Several labels may end in one place, as `secret_key=` and `key=` do.
    pub(super) fn begin_after_context(
        &mut self,
        program: &Program,
        machine: u32,
        groups: Groups,
        at: usize,
    ) {
        let is_same =
            |last: &Attempt| last.machine == machine && last.end == at && last.start == at;
        if !self.attempts.iter().rev().take(4).any(is_same) {
            self.begin(program, machine, at).groups = groups;
        }
    }
}

/// Tells whether a byte goes on from a word or a number, and so is unlikely to begin a value.
#[inline]
fn is_attached(before: &[u8], byte: u8) -> bool {
    match (before, byte) {
        ([.., b'a'..=b'z' | b'A'..=b'Z', b'a'..=b'z', b'\''], b'a'..=b'z') => true,
        ([.., b'0'..=b'9', b'.'], b'0'..=b'9') => true,
        ([.., last], b'-') => last.is_ascii_alphanumeric() && !escape::ends(before),
        _ => false,
    }
}
