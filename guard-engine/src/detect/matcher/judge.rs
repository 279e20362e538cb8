//! Decides which of the matches from one start are reported, by each machine's [`Judge`].

use std::ops::Range;

use super::{Attempt, MAX_CANDIDATE, Match, Matcher};
use crate::detect::gaps;
use crate::detect::links::MAX_LINK;
use crate::detect::machine::{Judge, Machine, Rank, Target, Value};
use crate::detect::program::Program;
use crate::detect::validate::{Candidate, Validator};

/// What an attempt remembers of its matches so far.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Note {
    None,
    /// This pattern has been accepted, and its match only grows.
    Accepted(u32),
    /// The longest match has this length, and has not been judged yet.
    Longest(u32),
    /// It is too long to be judged whole, and is masked as it grows.
    TooLong,
    Ended,
}

impl Matcher {
    /// `pattern` matches all that the attempt has taken.
    pub(super) fn matched(
        &mut self,
        machine: &Machine,
        attempt: &mut Attempt,
        pattern: u32,
        known_at: usize,
    ) {
        let Target::Value(value) = machine.targets[pattern as usize] else { return };
        let value = &Value { leads: attempt.is_attached, ..value };
        let trail = if value.trails { usize::from(attempt.last_length) } else { 0 };
        let range = attempt.start..attempt.end - trail;
        match (machine.traits.judge, attempt.note) {
            (_, Note::Ended) => {}
            (Judge::Run, Note::TooLong) => match self.window.raw(range.end - 2..range.end) {
                [b'&' | b',' | b';', _]
                | [_, b'&' | b',' | b';' | b'<' | b'>' | b')' | b']' | b'}'] => {
                    attempt.note = Note::Ended;
                }
                // These may also end a sentence, so they count only if more follows.
                [_, b'.' | b':' | b'*'] => {}
                _ => self.report(value, range, known_at),
            },
            (Judge::Run, _) if range.len() > MAX_RUN => {
                let length = self.measure(value, range.clone(), known_at);
                let goes_on = length + MAX_TRIMMED >= range.len();
                attempt.note = if goes_on { Note::TooLong } else { Note::Ended };
            }
            (Judge::Longest, note) if range.len() > MAX_LINK || note == Note::TooLong => {
                attempt.note = Note::TooLong;
                self.report(value, range, known_at);
            }
            (Judge::Longest | Judge::Run, _) => attempt.note = Note::Longest(range.len() as u32),
            (Judge::Once, note) if note == Note::Accepted(pattern) => {
                if attempt.groups.extends_match() {
                    self.report(value, range, known_at);
                }
            }
            (judge, _) => {
                if self.validate(machine, value, range, known_at) && judge == Judge::Once {
                    attempt.note = Note::Accepted(pattern);
                }
            }
        }
    }

    /// The attempt has ended, so its longest match is known.
    #[inline]
    pub(super) fn conclude(&mut self, machine: &Machine, attempt: &Attempt, known_at: usize) {
        let Note::Longest(length) = attempt.note else { return };
        let Target::Value(value) = machine.targets[0] else { return };
        let value = &Value { leads: attempt.is_attached, ..value };
        let range = attempt.start..attempt.start + length as usize;
        if machine.traits.judge == Judge::Run {
            self.measure(value, range, known_at);
        } else {
            self.validate(machine, value, range, known_at);
        }
    }

    /// Reports a match if its validator accepts it.
    fn validate(
        &mut self,
        machine: &Machine,
        value: &Value,
        range: Range<usize>,
        known_at: usize,
    ) -> bool {
        let age = known_at - range.start;
        let accepted = match (&machine.destinations, value.validator) {
            (Some(allowed), _) if age <= 2 * MAX_LINK => {
                !allowed.allow(self.window.raw(range.clone()))
            }
            (_, Some(validator)) if age <= MAX_CANDIDATE => {
                let accepts = |candidate: &Candidate<'_>| validator.accepts(candidate);
                let candidate = self.window.candidate(range.clone());
                let accepts_closed = |keeps: fn(u8) -> bool| {
                    accepts(&Candidate { text: &gaps::close(candidate.text, keeps), ..candidate })
                };
                match machine.traits.crosses_gaps {
                    true => {
                        accepts_closed(|byte| byte.is_ascii_alphanumeric())
                            || accepts_closed(|byte| !byte.is_ascii_whitespace())
                    }
                    false => accepts(&candidate),
                }
            }
            _ => true,
        };
        if accepted {
            self.report(value, range, known_at);
        }
        accepted
    }

    /// Reports as much of a run as its validator takes for a value, and returns that length.
    fn measure(&mut self, value: &Value, run: Range<usize>, known_at: usize) -> usize {
        let length = match value.validator {
            Some(Validator::Measures(measure)) if known_at - run.start <= MAX_CANDIDATE => {
                measure(&self.window.run(run.clone())).unwrap_or(0)
            }
            _ => run.len(),
        };
        let range = run.start..run.start + length;
        let is_known = self.credential.start <= range.start && range.end <= self.credential.end;
        if length == 0 || (value.rank == Rank::Fallback && is_known) {
            return 0;
        }
        self.report(value, range, known_at);
        length
    }

    fn report(&mut self, value: &Value, Range { start, end }: Range<usize>, known_at: usize) {
        if value.rank == Rank::Format {
            self.credential = start..end;
        }
        let start = start + usize::from(value.leads);
        match self.matches.last_mut() {
            Some(last) if last.rule == value.rule && last.start == start => {
                last.end = last.end.max(end);
            }
            _ => self.matches.push(Match { rule: value.rule, start, end, known_at }),
        }
    }

    /// Runs that begin inside each other cannot be merged, as in `key=key=key=`. The oldest are
    /// judged as far as they have come.
    pub(super) fn end_oldest_runs(&mut self, program: &Program, known_at: usize) {
        let machine = |attempt: &Attempt| &program.machines[attempt.machine as usize];
        let is_run = |attempt: &Attempt| {
            machine(attempt).traits.judge == Judge::Run && attempt.note != Note::TooLong
        };
        while self.attempts.iter().filter(|attempt| is_run(attempt)).count() > MAX_RUNS {
            let runs = (0..self.attempts.len()).filter(|&index| is_run(&self.attempts[index]));
            let Some(oldest) = runs.min_by_key(|&index| self.attempts[index].start) else { break };
            let attempt = self.attempts.remove(oldest);
            self.conclude(machine(&attempt), &attempt, known_at);
        }
    }

    /// Links that begin inside each other cannot be merged, since each is judged whole. Too many
    /// are masked unread, as one that is too long is. Returns whether that has happened.
    pub(super) fn give_up_links(&mut self, program: &Program, known_at: usize) -> bool {
        let is_link = |attempt: &Attempt| {
            program.machines[attempt.machine as usize].destinations.is_some()
                && attempt.note != Note::TooLong
        };
        if self.attempts.iter().filter(|attempt| is_link(attempt)).count() <= MAX_LINKS {
            return false;
        }
        for index in 0..self.attempts.len() {
            let attempt = self.attempts[index];
            if let Target::Value(value) = &program.machines[attempt.machine as usize].targets[0]
                && is_link(&attempt)
                && attempt.start < attempt.end
            {
                self.attempts[index].note = Note::TooLong;
                self.report(value, attempt.start..attempt.end, known_at);
            }
        }
        true
    }
}

/// A longer run is judged by this much of it.
const MAX_RUN: usize = 256;
/// A value that ends further from the end of its run has really ended.
const MAX_TRIMMED: usize = 4;
const MAX_RUNS: usize = 12;
pub(super) const MAX_LINKS: usize = 32;
