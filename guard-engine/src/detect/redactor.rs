//! Masks a plain text of any length as it streams.

use std::ops::Range;
use std::sync::Arc;

use super::{Action, Detector, Hit, Landing, Masker, Restorer, Scanner, Syntax, Tags, ValueAccess};

/// Text in, masked text out. Only the tail that could still become a match is kept.
#[derive(Clone)]
pub struct Redactor {
    detector: Arc<Detector>,
    scanner: Scanner,
    masker: Masker,
    restorer: Option<Box<Restorer>>,
    /// How many of its exchange's entities it knows.
    entities: usize,
    tail: Vec<u8>,
    hold_limit: usize,
    matches: Vec<Hit>,
    /// How many of them have been looked at for an abort.
    acted_on: usize,
}

/// One rule's match, with those of its other matches that overlap it.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Finding<'a> {
    /// The rule's name.
    pub rule: &'a str,
    /// The rule's action.
    pub action: Action,
    /// The offsets count bytes from the start of the text.
    pub range: Range<usize>,
}

/// Why a text was cut short.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RedactorError {
    /// A rule with `action = "abort"` matched.
    #[error("rule {0:?} aborts")]
    Aborted(String),
    /// More than `unit_bytes` of text was pending at once.
    #[error("more than limits.unit_bytes ({0} bytes) of text could still become one match")]
    HeldTooMuch(usize),
}

impl Redactor {
    pub(crate) fn new(detector: Arc<Detector>, syntax: Syntax, hold_limit: usize) -> Self {
        Self {
            detector,
            scanner: Scanner::new(syntax),
            masker: Masker::default(),
            restorer: None,
            entities: 0,
            tail: Vec::new(),
            hold_limit,
            matches: Vec::new(),
            acted_on: 0,
        }
    }

    /// Appends to `out` all that is settled. After an error, nothing more may be pushed.
    pub fn push(&mut self, text: &[u8], out: &mut Vec<u8>) -> Result<(), RedactorError> {
        self.tail.extend_from_slice(text);
        self.scanner.push(&self.detector, text, &mut |hit| note(&mut self.matches, hit));
        self.release(out)?;
        if self.tail.len() > self.hold_limit {
            return Err(RedactorError::HeldTooMuch(self.hold_limit));
        }
        Ok(())
    }

    /// Ends the text and appends its tail.
    pub fn finish(&mut self, out: &mut Vec<u8>) -> Result<(), RedactorError> {
        self.scanner.settle(&self.detector, &mut |hit| note(&mut self.matches, hit));
        self.release(out)
    }

    /// How many of the bytes that were pushed still wait.
    pub fn held(&self) -> usize {
        self.tail.len()
    }

    /// What has matched so far, in order.
    pub fn findings(&self) -> Vec<Finding<'_>> {
        let mut sorted = self.matches.clone();
        sorted.sort_by_key(|hit| (hit.rule, hit.range.start));
        let mut merged = Vec::new();
        for hit in sorted {
            note(&mut merged, hit);
        }
        merged.sort_by_key(|hit| (hit.range.start, hit.rule));
        let finding = |Hit { rule, range, .. }| {
            let rule = self.detector.rule(rule);
            Finding { rule: &rule.name, action: rule.action, range }
        };
        merged.into_iter().map(finding).collect()
    }

    /// Removes the record of what has matched, and gives it to `found`.
    pub(crate) fn drain_hits(&mut self, found: impl FnMut(Hit)) {
        self.acted_on = 0;
        self.matches.drain(..).for_each(found);
    }

    pub(crate) fn detector(&self) -> &Arc<Detector> {
        &self.detector
    }

    /// Applies `newer`'s rules too, to all that has not been given out. The next push acts on them.
    pub(crate) fn extend(&mut self, newer: &Detector, hold_limit: usize) {
        self.hold_limit = self.hold_limit.min(hold_limit);
        if let Some(extended) = self.detector.extend(newer, self.scanner.machines_in_use()) {
            self.adopt(extended);
        }
    }

    /// Before any text has been pushed. Only plain text is restored, since JSON may hold a call.
    pub(crate) fn attach(&mut self, access: Option<ValueAccess>) {
        let restores = access.is_some() && self.scanner.syntax() == Syntax::Plain;
        self.restorer = restores.then(|| Box::new(Restorer::new(Syntax::Plain, Landing::Text)));
        self.scanner.attach(access);
    }

    /// Returns a copy that leaves the stand-ins as they are.
    pub(crate) fn without_restoring(&self) -> Self {
        Self { restorer: None, ..self.clone() }
    }

    /// Masks the entities that are new to it too. The next push acts on them.
    pub(crate) fn learn_entities(&mut self, tags: &Tags) {
        if let Some(extended) = self.detector.with_entities(tags, &mut self.entities) {
            self.adopt(Arc::new(extended));
        }
    }

    /// Forgets what has matched, for a text so long that the record would fill the memory.
    pub fn clear_findings(&mut self) {
        self.acted_on = 0;
        self.matches.clear();
    }

    fn adopt(&mut self, extended: Arc<Detector>) {
        self.detector = extended;
        self.scanner.catch_up(&self.detector, &mut |hit| note(&mut self.matches, hit));
    }

    fn release(&mut self, out: &mut Vec<u8>) -> Result<(), RedactorError> {
        let known = std::mem::replace(&mut self.acted_on, self.matches.len());
        let offset = self.scanner.len() - self.tail.len();
        let aborts = |hit: &&Hit| self.detector.rule(hit.rule).action == Action::Abort;
        let abort = self.matches[known..].iter().filter(aborts).min_by_key(|hit| hit.range.start);
        let end = abort.map_or(usize::MAX, |hit| hit.range.start.max(offset));
        let end = end.min(self.scanner.settled());

        let Self { detector, scanner, masker, .. } = self;
        let text = &self.tail[..end - offset];
        match &mut self.restorer {
            Some(restorer) => restorer.write(masker, (detector, scanner), offset, text, out),
            None => masker.write(detector, scanner, offset, text, out),
        }
        self.tail.drain(..end - offset);
        self.scanner.forget_before(end);
        match abort {
            Some(hit) => Err(RedactorError::Aborted(self.detector.rule(hit.rule).name.clone())),
            None => Ok(()),
        }
    }
}

fn note(matches: &mut Vec<Hit>, hit: Hit) {
    match matches.last_mut() {
        Some(last) if last.rule == hit.rule && last.range.contains(&hit.range.start) => {
            last.range.end = last.range.end.max(hit.range.end);
        }
        _ => matches.push(hit),
    }
}
