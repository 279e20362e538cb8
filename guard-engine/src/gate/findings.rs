//! Counts each rule's matches. A text is often read more than once, and must count once.

use std::ops::Range;

use serde::Serialize;

use crate::detect::{Action, Detector, Hit, Rule};
use crate::dialect::Kind;
use crate::error::Interrupt;

/// A rule that has matched, as a record has it.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) rule: String,
    pub(crate) on: &'static str,
    pub(crate) action: Action,
    /// The action was not taken.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) monitor: bool,
    pub(crate) count: usize,
    /// This and the line are those of the first match.
    pub(crate) field: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) line: Option<u32>,
    /// Where that field begins in a request.
    #[serde(skip)]
    pub(crate) offset: usize,
}

#[derive(Clone, Default)]
pub(super) struct Findings {
    tallies: Vec<Tally>,
    /// Something is hidden, so logprobs and ids can no longer be trusted not to show it.
    pub(super) has_masks: bool,
    /// The first rule to abort.
    abort: Option<usize>,
    /// The complete text that was last read. Its other readings lie in the same field.
    field: Option<Reading>,
}

/// The text that is being scanned.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) kind: Kind,
    /// This tells it from other texts. For a complete text, it is its offset in its event.
    pub(super) text: usize,
    pub(super) counts: Counts,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Counts {
    Always,
    /// Its event or document may repeat all that has come before. The number tells such passes apart.
    InPass(u64),
    /// It is another reading of a text that counts.
    Never,
}

#[derive(Clone)]
struct Tally {
    rule: usize,
    first: Reading,
    line: Option<u32>,
    /// The last match that has counted, which may yet grow.
    last: Option<(Counts, usize, Range<usize>)>,
    always: usize,
    in_pass: (u64, usize),
    most_in_a_pass: usize,
}

impl Findings {
    #[inline]
    pub(super) fn recorder(&mut self, detector: &Detector, reading: Reading) -> impl FnMut(Hit) {
        move |hit| self.add(detector, reading, hit)
    }

    pub(super) fn enter(&mut self, field: Reading) {
        self.field = Some(field);
    }

    /// For another reading of a text that counts.
    pub(super) fn repeat(&self) -> Reading {
        let unknown = Reading { kind: Kind::Unlisted, text: 0, counts: Counts::Never };
        Reading { counts: Counts::Never, ..self.field.unwrap_or(unknown) }
    }

    #[inline]
    pub(super) fn verdict(&self, detector: &Detector) -> Result<(), Interrupt> {
        self.abort.map_or(Ok(()), |rule| Err(Interrupt::Rule(detector.rule(rule).message.clone())))
    }

    pub(super) fn list(
        &self,
        detector: &Detector,
        on: &'static str,
    ) -> impl Iterator<Item = Finding> {
        self.tallies.iter().map(move |tally| Finding {
            count: tally.always.max(tally.most_in_a_pass).max(1),
            line: tally.line,
            offset: tally.first.text,
            ..Finding::of(detector.rule(tally.rule), on, tally.first.kind)
        })
    }

    #[cold]
    fn add(&mut self, detector: &Detector, reading: Reading, Hit { rule, range, line }: Hit) {
        let action = detector.rule(rule).action;
        self.has_masks |= action != Action::Log;
        self.abort = self.abort.or((action == Action::Abort).then_some(rule));
        let index = self.tallies.iter().position(|tally| tally.rule == rule).unwrap_or_else(|| {
            let (always, in_pass, most_in_a_pass) = Default::default();
            self.tallies.push(Tally {
                rule,
                first: reading,
                line,
                last: None,
                always,
                in_pass,
                most_in_a_pass,
            });
            self.tallies.len() - 1
        });
        let tally = &mut self.tallies[index];
        tally.line = tally.line.or(line);
        if reading.counts != Counts::Never {
            tally.count(reading, range);
        }
    }
}

impl Tally {
    fn count(&mut self, reading: Reading, range: Range<usize>) {
        match &mut self.last {
            Some((counts, text, last))
                if (*counts, *text) == (reading.counts, reading.text)
                    && range.start < last.end
                    && last.start < range.end =>
            {
                return last.end = last.end.max(range.end);
            }
            Some(_) => {}
            None => self.first = reading,
        }
        self.last = Some((reading.counts, reading.text, range));
        if let Counts::InPass(pass) = reading.counts {
            self.in_pass = (pass, if self.in_pass.0 == pass { self.in_pass.1 + 1 } else { 1 });
            self.most_in_a_pass = self.most_in_a_pass.max(self.in_pass.1);
        } else {
            self.always += 1;
        }
    }
}

impl Finding {
    pub(super) fn of(rule: &Rule, on: &'static str, kind: Kind) -> Self {
        Self {
            rule: rule.name.clone(),
            on,
            action: rule.monitored.unwrap_or(rule.action),
            monitor: rule.monitored.is_some(),
            count: 1,
            field: kind.field().to_owned(),
            line: None,
            offset: 0,
        }
    }

    /// A list has each rule once. `join` makes one count of two.
    pub(crate) fn add_to(self, findings: &mut Vec<Self>, join: fn(usize, usize) -> usize) {
        let identity = |it: &Self| (it.on, it.action, it.monitor);
        match findings.iter_mut().find(|it| it.rule == self.rule && identity(it) == identity(&self))
        {
            Some(known) => known.count = join(known.count, self.count),
            None => findings.push(self),
        }
    }
}
