//! Runs a program over a text, a character at a time, from every start at once.
//!
//! A character that can be read in several ways [forks](fork) each attempt: as it is written, as its
//! ASCII form, or passed over. So offsets stay those of the text, and no reading can hide another.

mod fork;
mod judge;
mod start;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::fork::Needs;
use self::judge::Note;
use self::start::Begins;
use super::character::{Character, Role, Word};
use super::gaps::Groups;
use super::machine::{DEAD, Judge, Machine, Target};
use super::program::{Program, Reading};
use super::sieve::Sieve;
use super::window::Window;
use crate::prefetch::{self, Prefetch};

/// All offsets count the bytes that were pushed.
#[derive(Clone, Default)]
pub(super) struct Matcher {
    attempts: Vec<Attempt>,
    forks: Vec<Attempt>,
    /// At this many attempts, those that have become alike are merged.
    merge_at: usize,
    /// Where the next character is. What follows has been seen to be at most context.
    read: usize,
    /// Whether the last character was part of a word.
    word: Word,
    /// The sieve cannot tell whether a word begins next, as after an escape or an `é`.
    is_unsure: bool,
    /// The latest match of a vendor's format.
    credential: Range<usize>,
    pub(super) window: Window,
    pub(super) matches: Vec<Match>,
}

#[derive(Clone, Copy)]
pub(super) struct Match {
    pub(super) rule: usize,
    pub(super) start: usize,
    pub(super) end: usize,
    /// How much text had been read when the match became known.
    pub(super) known_at: usize,
}

/// A match that began at `start` and may yet succeed, or grow.
#[derive(Clone, Copy)]
struct Attempt {
    machine: u32,
    state: u32,
    start: usize,
    /// Its first byte is context.
    is_attached: bool,
    /// The end, length and kind of the last character that it took.
    end: usize,
    last_length: u8,
    word: Word,
    /// How much has been passed over since then, and what that asks of the next character.
    marks: u8,
    needs: Needs,
    groups: Groups,
    note: Note,
}

impl Matcher {
    /// `text` ends with a whole character.
    pub(super) fn push(&mut self, program: &Program, sieve: &Sieve, text: &[u8]) {
        self.window.bytes.extend_from_slice(text);
        while let Some(starts) = sieve.starts(&self.window.bytes, self.read - self.window.start) {
            if starts.end == 0 {
                break;
            }
            self.skim(program, &starts);
        }

        let end = self.window.end();
        let begins =
            if sieve.is_empty() { Begins::All(Reading::Plain) } else { Begins::AfterTrial };
        let mut unsure_until = self.read;
        while self.read < end {
            let at = self.read;
            if !self.attempts.is_empty() || at < unsure_until || self.is_unsure {
                self.read_character(program, begins);
                continue;
            }
            let rest = self.window.raw(at..end);
            let skip = sieve.skip(self.word == Word::Latin, rest);
            if skip.length > 0 {
                self.word = Character::first(&rest[skip.length - 1..]).word;
                self.read += skip.length;
            }
            if skip.doubt.is_none() && end - self.read <= MAX_UNREAD {
                return;
            }
            unsure_until = skip.doubt.map_or(end, |offset| at + offset) + 1;
        }
    }

    /// Reads text that has been decoded, with the machines of the rules that ask for that.
    pub(super) fn push_decoded(&mut self, program: &Program, text: &[u8]) {
        self.window.bytes.extend_from_slice(text);
        while self.read < self.window.end() {
            self.read_character(program, Begins::All(Reading::Decoded));
        }
    }

    /// Reads the window again, from `from` on, with the machines that `added` starts.
    pub(super) fn catch_up(&mut self, added: &Program, from: usize) {
        let mut late = Self { window: std::mem::take(&mut self.window), ..Self::default() };
        late.jump_to(from);
        while late.read < self.read {
            late.read_character(added, Begins::AfterTrial);
        }
        self.attempts.append(&mut late.attempts);
        self.matches.append(&mut late.matches);
        self.window = late.window;
    }

    /// The machine of each open attempt.
    pub(super) fn machines_in_use(&self) -> impl Iterator<Item = u32> {
        self.attempts.iter().map(|attempt| attempt.machine)
    }

    /// Where each open attempt began.
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> {
        self.attempts.iter().map(|attempt| attempt.start)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.attempts.is_empty()
    }

    /// Reports what would match if the text ended here. The attempts stay open.
    pub(super) fn settle(&mut self, program: &Program) {
        let end = self.window.end();
        for index in 0..self.attempts.len() {
            let mut attempt = self.attempts[index];
            let machine = &program.machines[attempt.machine as usize];
            if attempt.may_end(machine, Word::None) {
                for &pattern in machine.at_end(attempt.state) {
                    self.matched(machine, &mut attempt, pattern, end);
                }
            }
            self.conclude(machine, &attempt, end);
        }
    }

    /// Where the earliest attempt began whose machine is of the given kind.
    #[inline]
    pub(super) fn earliest(
        &self,
        program: &Program,
        counts: impl Fn(&Machine) -> bool,
    ) -> Option<usize> {
        let counts = |attempt: &&Attempt| counts(&program.machines[attempt.machine as usize]);
        self.attempts.iter().filter(counts).map(Attempt::first_hidden).min()
    }

    /// No attempt will begin before this offset.
    #[inline]
    pub(super) fn read(&self) -> usize {
        self.read
    }

    /// Makes sure that no match begins in the text so far.
    pub(super) fn keep_only_context(&mut self, program: &Program) {
        self.attempts.retain(|attempt| program.machines[attempt.machine as usize].is_context());
        self.matches.clear();
    }

    pub(super) fn abandon(&mut self) {
        self.attempts.clear();
    }

    pub(super) fn reset(&mut self) {
        self.attempts.clear();
        self.merge_at = 0;
        self.read = 0;
        self.word = Word::None;
        self.is_unsure = false;
        self.credential = 0..0;
        self.window.reset();
    }

    fn step(&mut self, program: &Program, at: usize, character: &Character) {
        let is_ambiguous = character.folded.is_some() || character.role != Role::Text;
        // Context that ends here appends attempts, which the loop then reaches.
        let mut index = 0;
        let mut kept = 0;
        while let Some(&(mut attempt)) = self.attempts.get(index) {
            index += 1;
            let machine = &program.machines[attempt.machine as usize];
            let goes_on_folded = (is_ambiguous || machine.traits.crosses_gaps)
                && self.fork(program, machine, attempt, at, character);
            if self.advance(program, machine, &mut attempt, at, character) {
                self.attempts[kept] = attempt;
                kept += 1;
            } else if !goes_on_folded {
                self.conclude(machine, &attempt, at + usize::from(character.length));
            }
        }
        self.attempts.truncate(kept);
        if !self.forks.is_empty() {
            self.attempts.append(&mut self.forks);
        }
        if self.attempts.len() > FEW_ATTEMPTS {
            self.thin_out(program, at);
        }
    }

    /// Returns whether the attempt goes on.
    #[inline(always)]
    fn advance(
        &mut self,
        program: &Program,
        machine: &Machine,
        attempt: &mut Attempt,
        at: usize,
        character: &Character,
    ) -> bool {
        if attempt.needs != Needs::Anything && !attempt.needs.allows(character) {
            return false;
        }
        let end = at + usize::from(character.length);
        let (bytes, length) = character.spelling(machine.traits.lower_case);
        let (mut state, ended) = machine.next(attempt.state, bytes[0]);
        if !ended.is_empty() && attempt.may_end(machine, character.word) {
            for &pattern in ended {
                match machine.targets[pattern as usize] {
                    Target::Context(rest) if machine.traits.is_prefix => {
                        let state = program.machines[rest as usize].start(None);
                        self.attempts.push(Attempt { machine: rest, state, ..*attempt });
                    }
                    Target::Context(following) => {
                        self.begin_after_context(program, following, attempt.groups, at)
                    }
                    Target::Value(_) => self.matched(machine, attempt, pattern, end),
                }
            }
        }
        for &byte in &bytes[1..length] {
            state = machine.next(state, byte).0;
        }
        if state == DEAD {
            return false;
        }
        attempt.state = state;
        attempt.end = end;
        attempt.last_length = character.length;
        attempt.word = character.word;
        attempt.marks = 0;
        attempt.needs = Needs::Anything;
        if machine.traits.crosses_gaps {
            attempt.groups.take(character);
        }
        let (certain, is_spent) = machine.certain(state);
        for &pattern in certain {
            self.matched(machine, attempt, pattern, end);
        }
        !is_spent && attempt.note != Note::Ended
    }

    /// Keeps the number of attempts bounded, whatever the text.
    #[cold]
    fn thin_out(&mut self, program: &Program, at: usize) {
        self.end_oldest_runs(program, at);
        let is_tangled = self.give_up_links(program, at);
        if is_tangled || self.attempts.len() > self.merge_at {
            self.merge(program);
        }
    }

    /// Of attempts with the same future, the earliest covers the others. Without this, a pattern
    /// such as `a+b` would cost quadratic time.
    fn merge(&mut self, program: &Program) {
        let future = |a: &Attempt| (a.machine, a.state, a.note, a.word, a.needs, a.marks, a.groups);
        self.attempts.sort_unstable_by_key(|attempt| (future(attempt), attempt.start, attempt.end));
        self.attempts.dedup_by(|later, earlier| {
            let judge = program.machines[later.machine as usize].traits.judge;
            let is_covered = future(later) == future(earlier)
                && (judge == Judge::Once
                    || later.note == Note::TooLong
                    || later.start == earlier.start);
            if is_covered && later.end > earlier.end {
                earlier.end = later.end;
                earlier.last_length = later.last_length;
            }
            is_covered
        });
        self.merge_at = 2 * self.attempts.len();
    }
}

impl Prefetch for Matcher {
    #[inline]
    fn prefetch(&self) {
        prefetch::end(&self.window.bytes);
        prefetch::start(&self.attempts);
    }
}

impl Attempt {
    #[inline]
    fn first_hidden(&self) -> usize {
        self.start + usize::from(self.is_attached)
    }

    /// Whether a match may end before a character of this kind. Marks are passed over only inside
    /// a value, so `a$` does not match `a*`; context may be followed by them.
    #[inline]
    fn may_end(&self, machine: &Machine, next: Word) -> bool {
        if machine.traits.ends_word {
            !self.word.joins(next)
        } else {
            self.marks == 0 || machine.is_context() || machine.traits.is_prefix
        }
    }
}

/// A match that is longer is taken without validation: no placeholder or number is that long.
pub(super) const MAX_CANDIDATE: usize = 512;
/// The sieve reads this much again with each piece of text.
const MAX_UNREAD: usize = 32;
const FEW_ATTEMPTS: usize = 16;
