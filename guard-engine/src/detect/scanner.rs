//! Follows one text, and keeps the union of its matches.

use std::collections::VecDeque;
use std::ops::Range;

use super::decode::{Decoder, Syntax};
use super::deferred::{Deferred, MAX_DEFERRED};
use super::encodings::Decoders;
use super::machine::Machine;
use super::matcher::{MAX_CANDIDATE, Match, Matcher};
use super::values::{Found, ValueScan};
use super::{Detector, Exempt, Last4, ValueAccess, Vault};
use crate::prefetch::{self, Prefetch};

/// All offsets count the bytes that were pushed, before any decoding.
#[derive(Clone, Default)]
pub(crate) struct Scanner {
    decoder: Decoder,
    matcher: Matcher,
    /// They are present once a rule with `disguises` has read some of the text.
    disguises: Option<Box<Decoders>>,
    deferred: Deferred,
    exempt: Option<Box<Exempt>>,
    values: Option<Box<ValueScan>>,
    /// They are in order, and no two touch.
    spans: VecDeque<Span>,
    length: usize,
    settled: usize,
    /// How much of the text has left. The rest is kept, since a reload may add rules for it. It is
    /// `None` for a text that is scanned in one go.
    released: Option<usize>,
    /// The length at which the text was last [settled](Self::settle).
    ended_at: Option<usize>,
}

/// A rule's match.
#[derive(Clone)]
pub(crate) struct Hit {
    pub(crate) rule: usize,
    pub(crate) range: Range<usize>,
    /// If an entry of a file has matched, this is its line.
    pub(crate) line: Option<u32>,
}

/// Text to be hidden.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) end: usize,
    /// Whose mask is written: the rule that starts first and, of those, was known first.
    pub(crate) rule: usize,
    pub(super) last4: Last4,
    known_at: usize,
}

impl Span {
    /// The same match, where another text repeats it or has a part of it.
    pub(crate) fn moved_to(&self, range: Range<usize>) -> Self {
        Self { start: range.start, end: range.end, ..*self }
    }
}

impl Scanner {
    /// Makes a scanner for a text that leaves piece by piece.
    pub(crate) fn new(syntax: Syntax) -> Self {
        let mut scanner = Self { released: Some(0), ..Self::default() };
        scanner.reset(syntax);
        scanner
    }

    /// Calls `found` with each match, and again when a match grows.
    pub(crate) fn push(&mut self, detector: &Detector, text: &[u8], found: &mut impl FnMut(Hit)) {
        for block in text.chunks(BLOCK) {
            if let Some(values) = &mut self.values {
                values.finder.push(&values.access.values.vault, self.length, block);
            }
            self.length += block.len();
            if let Some(exempt) = &mut self.exempt {
                exempt.push(block);
            }
            self.decoder.push(block, &mut |text| {
                read(detector, &mut self.matcher, &mut self.disguises, &mut self.values, text)
            });
            self.collect(detector, false, found);
        }
    }

    /// Decides all that is pending, as if the text ended here. If it goes on after all, the rest of a match
    /// that began before is still found.
    pub(crate) fn settle(&mut self, detector: &Detector, found: &mut impl FnMut(Hit)) {
        self.decoder.flush(&mut |text| {
            read(detector, &mut self.matcher, &mut self.disguises, &mut self.values, text)
        });
        if let Some(values) = &mut self.values {
            values.settle();
        }
        self.matcher.settle(&detector.program);
        if let Some(disguises) = &mut self.disguises {
            disguises.settle(&detector.program, &mut self.matcher.matches);
        }
        self.collect(detector, true, found);
        self.settled = self.length;
        self.ended_at = Some(self.length);
    }

    /// Applies the rules that `detector` has just been [extended](Detector::extend) by to the text
    /// that has not left. They see what precedes it too, so `4012…` after `x = 0.` is no card.
    pub(crate) fn catch_up(&mut self, detector: &Detector, found: &mut impl FnMut(Hit)) {
        let Some(addition) = &detector.addition else { return };
        let released = self.released.unwrap_or(0).min(self.length);
        let from = self.matcher.window.readable_from(self.context_start());
        self.matcher.catch_up(&addition.program, from);
        self.matcher.push(&detector.program, &detector.sieve, &[]);
        if addition.program.reads_decoded {
            let Matcher { window, matches, .. } = &mut self.matcher;
            let mut decoders = Decoders::new(from);
            decoders.push(&detector.program, window.raw(from..window.end()), matches);
            if let Some(older) = self.disguises.take() {
                decoders.take_over(*older);
            }
            self.disguises = Some(Box::new(decoders));
        }
        let offsets = &self.decoder.offsets;
        let is_news =
            |new: &Match| new.rule >= addition.first_rule && offsets.end(new.end) > released;
        self.matcher.matches.retain(is_news);
        self.settled = released;
        if self.ended_at == Some(self.length) {
            self.settle(detector, found);
        } else {
            self.collect(detector, false, found);
        }
    }

    /// Gives up the matches that are under way, for a reading that has turned out to be wrong.
    pub(crate) fn abandon(&mut self) {
        self.matcher.abandon();
        self.disguises = None;
        self.deferred.clear();
        self.reset_values();
        self.settled = self.length;
    }

    /// The machines that have a match under way.
    pub(crate) fn machines_in_use(&self) -> impl Iterator<Item = u32> {
        let decoded = self.disguises.iter().flat_map(|decoders| decoders.machines_in_use());
        self.matcher.machines_in_use().chain(decoded)
    }

    /// Starts on a new text and keeps the allocations.
    pub(crate) fn reset(&mut self, syntax: Syntax) {
        self.decoder.reset(syntax);
        self.matcher.reset();
        self.disguises = None;
        self.deferred.clear();
        self.exempt = None;
        self.reset_values();
        self.spans.clear();
        self.length = 0;
        self.settled = 0;
        self.released = self.released.and(Some(0));
        self.ended_at = None;
    }

    /// Before any text has been pushed.
    pub(crate) fn exempt(&mut self, exempt: Option<Exempt>) {
        self.exempt = exempt.map(Box::new);
    }

    /// Before any text has been pushed. It holds for the later texts too.
    pub(crate) fn attach(&mut self, access: Option<ValueAccess>) {
        self.values = access.map(|access| Box::new(ValueScan::new(access)));
    }

    /// This one text does not go to the model that finds entities.
    pub(crate) fn skip_tagging(&mut self) {
        if let Some(values) = &mut self.values {
            values.cutter = None;
        }
    }

    /// Reads what stands before a text, such as its key, as context alone. No text has been
    /// pushed yet.
    pub(crate) fn precede(&mut self, detector: &Detector, context: &[u8]) {
        self.matcher.push(&detector.program, &detector.sieve, context);
        self.matcher.keep_only_context(&detector.program);
        self.decoder.offsets.replace(0, context.len());
    }

    /// Hides what has matched in another reading of the text.
    pub(crate) fn hide(&mut self, span: Span) {
        cover(&mut self.spans, span);
    }

    pub(crate) fn syntax(&self) -> Syntax {
        self.decoder.syntax
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    /// Before this offset, every byte is known to be either hidden or clean.
    pub(crate) fn settled(&self) -> usize {
        self.settled
    }

    pub(crate) fn spans(&self, within: Range<usize>) -> impl Iterator<Item = &Span> {
        let first = self.spans.partition_point(|span| span.end <= within.start);
        self.spans.range(first..).take_while(move |span| span.start < within.end)
    }

    #[inline]
    pub(crate) fn touches(&self, range: Range<usize>) -> bool {
        !self.spans.is_empty() && !range.is_empty() && self.spans(range).next().is_some()
    }

    pub(crate) fn has_stand_in(&self, range: Range<usize>) -> bool {
        self.stand_ins(range).next().is_some()
    }

    pub(super) fn stand_ins(&self, within: Range<usize>) -> impl Iterator<Item = (&Vault, &Found)> {
        self.values.iter().flat_map(move |scan| {
            scan.finder.within(within.clone()).map(|found| (&scan.access.values.vault, found))
        })
    }

    pub(super) fn access(&self) -> Option<&ValueAccess> {
        self.values.as_ref().map(|values| &values.access)
    }

    /// The text before `offset` has been written out.
    #[inline]
    pub(crate) fn forget_before(&mut self, offset: usize) {
        self.released = Some(offset);
        // The last span stays: a match that is still growing starts inside it.
        while self.spans.get(1).is_some_and(|next| next.end < offset) {
            self.spans.pop_front();
        }
        if let Some(values) = &mut self.values {
            values.finder.forget_before(offset);
        }
    }

    fn reset_values(&mut self) {
        if let Some(values) = &mut self.values {
            values.reset();
        }
    }

    fn collect(&mut self, detector: &Detector, has_ended: bool, found: &mut impl FnMut(Hit)) {
        if !self.matcher.matches.is_empty() || !self.deferred.is_empty() {
            self.record(detector, has_ended, found);
        }
        let holds = |waiting: &Match| detector.rule(waiting.rule).withholds();
        let mut pending = if detector.withholds { self.decoder.undecided() } else { self.length };
        let attempt = self.earliest(detector, |machine| machine.traits.holds);
        if let Some(start) = attempt.into_iter().chain(self.deferred.earliest(holds)).min() {
            pending = pending.min(self.decoder.start(start));
        }
        // What is hidden for certain need not wait, so a secret of any length needs no buffer.
        if !self.spans.is_empty() {
            pending = self.spans(pending..pending + 1).next().map_or(pending, |span| span.end);
        }
        if let Some(values) = &self.values {
            pending = self.pending_with(values, pending);
        }
        self.settled = self.settled.max(pending);
        if self.matcher.window.bytes.len() >= SHORT_WINDOW {
            self.trim(detector);
        }
    }

    /// An unfinished window waits, and a stand-in is settled whole or not at all.
    fn pending_with(&self, ValueScan { finder, cutter, .. }: &ValueScan, pending: usize) -> usize {
        let mut pending = pending.min(self.length - finder.pending());
        if let Some(window) = cutter.as_ref().map(|cutter| cutter.pending()) {
            let start = self.matcher.window.end() - window;
            let start =
                if window > 0 { self.decoder.start(start) } else { self.decoder.undecided() };
            pending = pending.min(start);
        }
        finder.within(pending..pending).next().map_or(pending, |found| found.range.start)
    }

    fn record(&mut self, detector: &Detector, has_ended: bool, found: &mut impl FnMut(Hit)) {
        let open = self.earliest(detector, |machine| {
            !has_ended && (machine.traits.holds || machine.traits.defers)
        });
        let Self { decoder, matcher, deferred, spans, exempt, values, .. } = self;
        let sent = values.as_ref().map(|scan| &scan.access.values.sent);
        // Any match may turn out to be a stand-in, which no rule hides.
        let stand_ins = values.as_ref().filter(|scan| !scan.access.values.vault.is_empty());
        let stand_ins = stand_ins.map(|scan| &scan.finder);
        let partial = stand_ins.map(|finder| finder.pending()).filter(|&length| length > 0);
        let partial = partial.map(|length| matcher.window.end().saturating_sub(length));
        let mut whole = |Match { rule, start, end, known_at }, last4, text: &[u8]| {
            let start = decoder.start(start);
            let end = decoder.offsets.end(end);
            if exempt.as_ref().is_some_and(|exempt| exempt.covers(rule, &(start..end)))
                || stand_ins.is_some_and(|finder| finder.covers(start..end))
            {
                return;
            }
            let line = detector.rule(rule).lines.as_ref().and_then(|lines| lines.find(text));
            found(Hit { rule, range: start..end, line });
            if detector.rule(rule).withholds() {
                let known_at = decoder.offsets.end(known_at);
                cover(spans, Span { start, end, rule, last4, known_at });
            }
        };
        for new in matcher.matches.drain(..) {
            let defers = stand_ins.is_some() || detector.rule(new.rule).defers();
            if defers {
                deferred.add(new)
            } else {
                whole(new, None, matcher.window.kept(new.start..new.end))
            }
        }
        deferred.judge(
            &detector.rules,
            &mut matcher.window,
            sent,
            open.into_iter().chain(partial).min().unwrap_or(usize::MAX),
            &mut whole,
        );
    }

    /// Where the earliest match of such a machine may begin, in any reading.
    #[inline]
    fn earliest(
        &self,
        detector: &Detector,
        counts: impl Fn(&Machine) -> bool + Copy,
    ) -> Option<usize> {
        let plain = self.matcher.earliest(&detector.program, counts);
        let Some(decoders) = &self.disguises else { return plain };
        plain.into_iter().chain(decoders.earliest(&detector.program, counts)).min()
    }

    /// Forgets the text that nothing needs.
    fn trim(&mut self, detector: &Detector) {
        let end = self.matcher.window.end();
        // Context may go on for a whole line, and nothing asks where it began.
        let attempt = self.earliest(detector, |machine| !machine.is_context());
        let starts = attempt.into_iter().chain(self.deferred.earliest(|_| true));
        let oldest = starts.fold(self.matcher.read(), usize::min);
        let kept = if detector.reads_far_back { 2 * MAX_DEFERRED } else { MAX_CANDIDATE };
        let context = self.context_start();
        self.matcher.window.forget_before(oldest.max(end.saturating_sub(kept)).min(context));
        self.decoder.forget_before(oldest.min(context));
    }

    /// Where, in the decoded text, added rules would begin to read. Decoding never lengthens a
    /// text, so this is early enough.
    #[inline]
    fn context_start(&self) -> usize {
        let waiting = self.released.map_or(0, |released| self.length.saturating_sub(released));
        self.matcher.window.end().saturating_sub(waiting + LEFT_CONTEXT)
    }
}

impl Prefetch for Scanner {
    #[inline]
    fn prefetch(&self) {
        self.matcher.prefetch();
        if let Some(values) = &self.values {
            prefetch::whole(&**values);
        }
    }
}

/// Gives decoded text to the matcher, and to whatever else the rules ask for.
#[inline]
fn read(
    detector: &Detector,
    matcher: &mut Matcher,
    disguises: &mut Option<Box<Decoders>>,
    values: &mut Option<Box<ValueScan>>,
    text: &[u8],
) {
    if let Some(values) = values {
        values.push_decoded(text);
    }
    if detector.program.reads_decoded {
        let start = matcher.window.end();
        let decoders = disguises.get_or_insert_with(|| Box::new(Decoders::new(start)));
        decoders.push(&detector.program, text, &mut matcher.matches);
    }
    matcher.push(&detector.program, &detector.sieve, text);
}

/// Adds a span, merged with all that it touches.
fn cover(spans: &mut VecDeque<Span>, mut new: Span) {
    let first = spans.partition_point(|span| span.end < new.start);
    while let Some(&old) = spans.get(first).filter(|old| old.start <= new.end) {
        // The last digits of one match may be part of the other.
        let is_same = (old.start, old.end, old.rule) == (new.start, new.end, new.rule);
        let end = old.end.max(new.end);
        let last4 = old.last4.filter(|_| is_same);
        if (old.start, old.known_at, old.rule) < (new.start, new.known_at, new.rule) {
            new = old;
        }
        (new.end, new.last4) = (end, last4);
        spans.remove(first);
    }
    spans.insert(first, new);
}

/// Long text is scanned in blocks of this size, so that the matcher's copy stays small.
const BLOCK: usize = 4096;
/// How much of the text that has left a reload's new rules see. It has room for a secret's label.
const LEFT_CONTEXT: usize = 64;
/// A shorter window has too little to forget.
const SHORT_WINDOW: usize = 4 * LEFT_CONTEXT;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;

    fn policy(rule: &str) -> Policy {
        Policy::parse(&format!("defaults = false\nrule = [{rule}]"), |_| unreachable!()).unwrap()
    }

    #[test]
    fn a_long_text_leaves_only_its_end_behind() {
        let policy = policy("{ literals = 'secret' }");
        let mut scanner = Scanner::default();
        for _ in 0..2000 {
            scanner.push(&policy.base.replies, b"a secret, ", &mut |_| {});
            scanner.forget_before(scanner.settled());
            assert!(scanner.spans.len() <= 2 && scanner.matcher.window.bytes.len() < 300);
        }
        assert!(scanner.touches(19_992..19_993) && !scanner.touches(19_991..19_992));
    }

    #[test]
    fn no_match_outlives_a_reset() {
        let policy = policy("{ regex = 'a+', except = 'aa' }");
        let mut scanner = Scanner::default();
        scanner.push(&policy.base.replies, b"aaa", &mut |_| {});
        scanner.reset(Syntax::Plain);
        scanner.push(&policy.base.replies, b"bbbb", &mut |_| {});
        assert_eq!((scanner.settled(), scanner.spans.len()), (4, 0));
    }
}
