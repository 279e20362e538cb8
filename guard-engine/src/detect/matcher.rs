//! Runs a program over a text, a character at a time, from every start at once.
//!
//! A character that can be read in several ways forks each attempt: as it is written, as its ASCII
//! form, or passed over. So offsets stay those of the text, and no reading can hide another.

use std::ops::Range;

use super::character::{Character, Role, Word};
use super::links::MAX_LINK;
use super::machine::{DEAD, Judge, Machine, Target};
use super::program::Program;
use super::sieve::{ESCAPES, Sieve};
use super::window::Window;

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
    /// The end, length and kind of the last character that it took.
    end: usize,
    last_length: u8,
    word: Word,
    /// Marks of emphasis passed over since then, and what they ask of the next character.
    marks: u8,
    needs: Needs,
    /// By [`Judge`]: the pattern that was accepted, or the length of the longest match.
    note: Option<u32>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Needs {
    Anything,
    NoWord,
    Punctuation,
}

impl Matcher {
    /// `text` ends with a whole character.
    pub(super) fn push(&mut self, program: &Program, sieve: &Sieve, text: &[u8]) {
        self.window.bytes.extend_from_slice(text);
        let end = self.window.end();
        let mut unsure_until = self.read;
        let mut listed = None;
        while self.read < end {
            let at = self.read;
            if !self.attempts.is_empty() || at < unsure_until || self.is_near_escape(at) {
                self.read_character(program);
                continue;
            }
            let rest = self.window.raw(at..end);
            let first_listed =
                || sieve.first_listed(program, rest).map_or(end, |offset| at + offset);
            let limit =
                *listed.insert(listed.filter(|known| *known >= at).unwrap_or_else(first_listed));
            let skip = sieve.skip(self.word == Word::Latin, &rest[..limit - at]);
            if skip.length > 0 {
                self.word = Character::first(&rest[skip.length - 1..]).word;
                self.read += skip.length;
            }
            if skip.doubt.is_none() && limit == end && end - self.read <= MAX_UNREAD {
                return;
            }
            unsure_until = skip.doubt.map_or(limit, |offset| at + offset) + 1;
        }
    }

    /// Reads the window again, from `from` on, with the machines that `added` starts.
    pub(super) fn catch_up(&mut self, added: &Program, from: usize) {
        let before = self.window.before(from);
        let last = before.iter().rposition(|byte| byte & 0xc0 != 0x80);
        let word = last.map_or(Word::None, |at| Character::first(&before[at..]).word);
        let window = std::mem::take(&mut self.window);
        let mut late = Self { window, read: from, word, ..Self::default() };
        while late.read < self.read {
            late.read_character(added);
        }
        self.attempts.append(&mut late.attempts);
        self.matches.append(&mut late.matches);
        self.window = late.window;
    }

    /// The machine of each open attempt.
    pub(super) fn machines_in_use(&self) -> impl Iterator<Item = u32> {
        self.attempts.iter().map(|attempt| attempt.machine)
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
        self.attempts.iter().filter(counts).map(|attempt| attempt.start).min()
    }

    /// Nothing before this offset will be matched.
    #[inline]
    pub(super) fn oldest(&self) -> usize {
        self.attempts.iter().fold(self.read, |oldest, attempt| oldest.min(attempt.start))
    }

    pub(super) fn abandon(&mut self) {
        self.attempts.clear();
    }

    pub(super) fn reset(&mut self) {
        self.attempts.clear();
        self.merge_at = 0;
        self.read = 0;
        self.word = Word::None;
        self.window.reset();
    }

    fn read_character(&mut self, program: &Program) {
        let at = self.read;
        let character = Character::first(self.window.raw(at..self.window.end()));
        let in_word = self.word.joins(character.word) && !self.window.follows_escape(at);
        self.word = character.word;
        self.read = at + usize::from(character.length);
        let starters = program.starters(in_word, character.lead());
        for &machine in starters {
            self.begin(program, machine, at);
        }
        for machine in character.folded.map_or(&[][..], |byte| program.starters(in_word, byte)) {
            if !starters.contains(machine) {
                self.begin(program, *machine, at);
            }
        }
        if !self.attempts.is_empty() {
            self.step(program, at, &character);
        }
    }

    #[inline]
    fn is_near_escape(&self, at: usize) -> bool {
        self.window.before(at).iter().rev().take(3).any(|byte| ESCAPES.contains(byte))
    }

    #[inline]
    fn begin(&mut self, program: &Program, machine: u32, start: usize) {
        let before = self.window.before(start).last().copied();
        self.attempts.push(Attempt {
            machine,
            state: program.machines[machine as usize].start(before),
            start,
            end: start,
            last_length: 0,
            word: Word::None,
            marks: 0,
            needs: Needs::Anything,
            note: None,
        });
    }

    fn step(&mut self, program: &Program, at: usize, character: &Character) {
        let is_ambiguous = character.folded.is_some() || character.role != Role::Text;
        // Context that ends here appends attempts, which the loop then reaches.
        let mut index = 0;
        let mut kept = 0;
        while let Some(&(mut attempt)) = self.attempts.get(index) {
            index += 1;
            let machine = &program.machines[attempt.machine as usize];
            let goes_on_folded =
                is_ambiguous && self.fork(program, machine, attempt, at, character);
            if self.advance(program, machine, &mut attempt, at, character) {
                self.attempts[kept] = attempt;
                kept += 1;
            } else if !goes_on_folded {
                self.conclude(machine, &attempt, at + usize::from(character.length));
            }
        }
        self.attempts.truncate(kept);
        if is_ambiguous {
            self.attempts.append(&mut self.forks);
        }
        let is_tangled = self.attempts.len() > MAX_LINKS && self.give_up_links(program, at);
        if is_tangled || self.attempts.len() > self.merge_at.max(FEW_ATTEMPTS) {
            self.merge(program);
        }
    }

    /// Tries the other readings of a character. Returns whether the one in ASCII goes on.
    #[cold]
    fn fork(
        &mut self,
        program: &Program,
        machine: &Machine,
        mut fork: Attempt,
        at: usize,
        character: &Character,
    ) -> bool {
        if machine.traits.is_exact {
            return false;
        }
        let Some(folded) = character.fold() else {
            self.forks.extend(fork.pass_over(machine, character));
            return false;
        };
        let goes_on = self.advance(program, machine, &mut fork, at, &folded);
        if goes_on {
            self.forks.push(fork);
        } else {
            self.conclude(machine, &fork, at + usize::from(character.length));
        }
        goes_on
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
                    Target::Context(value) => self.begin(program, value, at),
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
        let (certain, is_spent) = machine.certain(state);
        for &pattern in certain {
            self.matched(machine, attempt, pattern, end);
        }
        !is_spent
    }

    /// `pattern` matches all that the attempt has taken.
    fn matched(&mut self, machine: &Machine, attempt: &mut Attempt, pattern: u32, known_at: usize) {
        let Target::Value(value) = machine.targets[pattern as usize] else { return };
        let trail = if value.trails { usize::from(attempt.last_length) } else { 0 };
        let range = attempt.start..attempt.end - trail;
        match machine.traits.judge {
            Judge::Longest if range.len() > MAX_LINK || attempt.note == Some(TOO_LONG) => {
                attempt.note = Some(TOO_LONG);
                self.report(value.rule, range, known_at);
            }
            Judge::Longest => attempt.note = Some(range.len() as u32),
            Judge::Once if attempt.note == Some(pattern) => {
                self.report(value.rule, range, known_at)
            }
            judge => {
                if self.validate(machine, pattern, range, known_at) && judge == Judge::Once {
                    attempt.note = Some(pattern);
                }
            }
        }
    }

    /// The attempt has ended, so its longest match is known.
    #[inline]
    fn conclude(&mut self, machine: &Machine, attempt: &Attempt, known_at: usize) {
        if let (Judge::Longest, Some(length)) = (machine.traits.judge, attempt.note)
            && length != TOO_LONG
        {
            self.validate(machine, 0, attempt.start..attempt.start + length as usize, known_at);
        }
    }

    /// Reports a match if its validator accepts it.
    fn validate(
        &mut self,
        machine: &Machine,
        pattern: u32,
        range: Range<usize>,
        known_at: usize,
    ) -> bool {
        let Target::Value(value) = machine.targets[pattern as usize] else { return false };
        let age = known_at - range.start;
        let accepted = match (&machine.destinations, value.validator) {
            (Some(allowed), _) if age <= 2 * MAX_LINK => {
                !allowed.allow(self.window.raw(range.clone()))
            }
            (_, Some(accepts)) if age <= MAX_CANDIDATE => {
                accepts(&self.window.candidate(range.clone()))
            }
            _ => true,
        };
        if accepted {
            self.report(value.rule, range, known_at);
        }
        accepted
    }

    fn report(&mut self, rule: usize, Range { start, end }: Range<usize>, known_at: usize) {
        match self.matches.last_mut() {
            Some(last) if last.rule == rule && last.start == start => last.end = last.end.max(end),
            _ => self.matches.push(Match { rule, start, end, known_at }),
        }
    }

    /// Links that begin inside each other cannot be merged, since each is judged whole. Too many
    /// are masked unread, as one that is too long is. Returns whether that has happened.
    #[cold]
    fn give_up_links(&mut self, program: &Program, known_at: usize) -> bool {
        let is_link = |attempt: &Attempt| {
            program.machines[attempt.machine as usize].destinations.is_some()
                && attempt.note != Some(TOO_LONG)
        };
        if self.attempts.iter().filter(|attempt| is_link(attempt)).count() <= MAX_LINKS {
            return false;
        }
        for index in 0..self.attempts.len() {
            let attempt = self.attempts[index];
            if let Target::Value(value) = program.machines[attempt.machine as usize].targets[0]
                && is_link(&attempt)
                && attempt.start < attempt.end
            {
                self.attempts[index].note = Some(TOO_LONG);
                self.report(value.rule, attempt.start..attempt.end, known_at);
            }
        }
        true
    }

    /// Of attempts with the same future, the earliest covers the others. Without this, a pattern
    /// such as `a+b` would cost quadratic time.
    fn merge(&mut self, program: &Program) {
        let future = |a: &Attempt| (a.machine, a.state, a.note, a.word, a.needs, a.marks);
        self.attempts.sort_unstable_by_key(|attempt| (future(attempt), attempt.start, attempt.end));
        self.attempts.dedup_by(|later, earlier| {
            let judge = program.machines[later.machine as usize].traits.judge;
            let is_covered = future(later) == future(earlier)
                && (judge == Judge::Once
                    || later.note == Some(TOO_LONG)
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

impl Attempt {
    /// Whether a match may end before a character of this kind. Marks are passed over only inside
    /// a value, so `a$` does not match `a*`; context may be followed by them.
    #[inline]
    fn may_end(&self, machine: &Machine, next: Word) -> bool {
        if machine.traits.ends_word {
            !self.word.joins(next)
        } else {
            self.marks == 0 || machine.is_context()
        }
    }

    /// The attempt that goes on as if `character` were not there.
    fn pass_over(mut self, machine: &Machine, character: &Character) -> Option<Self> {
        if self.end == self.start {
            return None;
        }
        // A mark that the pattern asks for is no emphasis: a closing backtick ends the match.
        let (bytes, length) = character.spelling(false);
        let taken = bytes[..length].iter().fold(self.state, |state, &b| machine.next(state, b).0);
        let is_taken = taken != DEAD && !matches!(machine.certain(taken), ([], true));
        self.needs = match (character.role, self.needs) {
            (Role::Invisible, _) => return Some(self),
            _ if self.marks == MAX_MARKS || (is_taken && machine.is_regex()) => return None,
            (Role::Backslash, _) => Needs::Punctuation,
            (Role::Underscore, Needs::NoWord) => Needs::NoWord,
            (Role::Underscore, _) if self.marks == 0 && self.word != Word::None => Needs::NoWord,
            _ => Needs::Anything,
        };
        self.marks += 1;
        Some(self)
    }
}

impl Needs {
    fn allows(self, character: &Character) -> bool {
        match self {
            Self::Anything => true,
            Self::NoWord => character.word == Word::None,
            Self::Punctuation => b"_*-.+#@~`|[]()".contains(&character.lead()),
        }
    }
}

/// A match that is longer is taken without validation: no placeholder or number is that long.
pub(super) const MAX_CANDIDATE: usize = 512;
/// The sieve reads this much again with each piece of text.
const MAX_UNREAD: usize = 32;
/// The note of a link that is masked as it grows.
const TOO_LONG: u32 = u32::MAX;
/// A longer row of marks is a ruled line.
const MAX_MARKS: u8 = 8;
const MAX_LINKS: usize = 32;
const FEW_ATTEMPTS: usize = 16;

#[cfg(test)]
mod tests;
