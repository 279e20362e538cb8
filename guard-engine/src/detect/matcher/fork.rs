//! The other readings of a character: its ASCII form, a separator that the pattern asks for, or
//! none at all.

use super::judge::Note;
use super::{Attempt, Matcher};
use crate::detect::character::{Character, Role, Word};
use crate::detect::gaps;
use crate::detect::machine::{DEAD, Machine};
use crate::detect::program::Program;

/// What an attempt that has passed over something asks of the next character.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Needs {
    Anything,
    NoWord,
    Punctuation,
    /// It is inside a tag, and takes nothing before that has ended.
    EndOfTag,
}

impl Matcher {
    /// Tries the other readings of a character. Returns whether the one in ASCII goes on.
    #[cold]
    pub(super) fn fork(
        &mut self,
        program: &Program,
        machine: &Machine,
        mut fork: Attempt,
        at: usize,
        character: &Character,
    ) -> bool {
        if machine.traits.crosses_gaps && self.cross_gap(program, machine, fork, at, character) {
            return false;
        }
        if machine.traits.is_exact {
            return false;
        }
        let Some(folded) = character.fold() else {
            if character.role != Role::Text {
                self.forks.extend(fork.pass_over(machine, character));
            }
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

    /// Reads a character as part of a gap in a disguised value. Returns whether the attempt is
    /// inside a tag, where there is no other reading.
    fn cross_gap(
        &mut self,
        program: &Program,
        machine: &Machine,
        mut attempt: Attempt,
        at: usize,
        character: &Character,
    ) -> bool {
        let separator = gaps::separator(character);
        if attempt.needs == Needs::EndOfTag {
            if separator == Some(b'>') {
                attempt.needs = Needs::Anything;
            }
            if attempt.marks < gaps::MAX_COST && separator != Some(b'<') {
                self.forks.push(Attempt { marks: attempt.marks + 1, ..attempt });
            }
            return true;
        }
        let Some(separator) = separator.filter(|_| attempt.end > attempt.start) else {
            return false;
        };
        if attempt.marks == 0 {
            // A value that is whole already goes on under stricter terms.
            for &pattern in machine.at_end(attempt.state) {
                self.matched(machine, &mut attempt, pattern, at + usize::from(character.length));
            }
        }
        let groups = attempt.groups.cross(separator, attempt.note != Note::None);
        let first_fork = self.forks.len();
        // A literal's words end where the literal says, whatever their shape.
        let words_may_end = groups.is_some() || !machine.is_regex();
        if words_may_end && attempt.marks == 0 && attempt.word != Word::None {
            for usual in [b' ', b'-'].into_iter().filter(|&usual| usual != separator) {
                let mut fork = attempt;
                if self.advance(program, machine, &mut fork, at, &character.read_as(usual)) {
                    self.forks.push(Attempt { groups: groups.unwrap_or(fork.groups), ..fork });
                }
            }
        }
        if let Some(groups) = groups.filter(|_| attempt.marks < gaps::MAX_COST) {
            let marks = attempt.marks + gaps::SEPARATOR_COST;
            self.forks.push(Attempt { groups, marks, needs: Needs::Anything, ..attempt });
        }
        if separator == b'<' {
            for index in first_fork..self.forks.len() {
                self.forks.push(Attempt { needs: Needs::EndOfTag, ..self.forks[index] });
            }
        }
        false
    }
}

impl Attempt {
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
            _ if self.marks >= MAX_MARKS || (is_taken && machine.is_regex()) => return None,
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
    pub(super) fn allows(self, character: &Character) -> bool {
        match self {
            Self::Anything => true,
            Self::NoWord => character.word == Word::None,
            Self::Punctuation => b"_*-.+#@~`|[]()".contains(&character.lead()),
            Self::EndOfTag => false,
        }
    }
}

/// A longer row of marks is a ruled line.
const MAX_MARKS: u8 = 8;
