//! Rewrites a settled event that a finding touches.

use std::ops::Range;

use super::Inspector;
use super::lists::Hidden;
use crate::detect::{Masker, Syntax};
use crate::dialect::{Kind, Spelling};
use crate::error::Interrupt;
use crate::gate::growth::Growth;
use crate::gate::part::{Part, Place, Stretch};
use crate::gate::piece::Pieces;
use crate::wire::edits::Edits;

impl Inspector {
    /// Finds the [edits](Self::edits) of a settled event. Each event takes its turn once.
    #[inline]
    pub(in crate::gate) fn edit(&mut self, event: &[u8], parts: &[Part]) -> Result<(), Interrupt> {
        self.edits.clear();
        let (mut hidden_whole, mut has_mirror) = (Vec::new(), false);
        for part in parts {
            match part {
                Part::Delta { place, stretch } if self.mask_delta(event, place, stretch) => {
                    self.put_masked(place)
                }
                Part::Growing { place, .. } if self.mask_growing(event, part) => {
                    self.put_masked(place)
                }
                Part::Unlisted { .. } => {
                    if let Some(replacement) = self.mask_unlisted(event, part) {
                        self.put(&replacement, &mut hidden_whole);
                    }
                }
                Part::Replace { .. } => self.put(part, &mut hidden_whole),
                Part::Mirror { .. } => has_mirror = true,
                _ => {}
            }
        }
        if has_mirror {
            self.empty_mirrors(event, parts, hidden_whole);
        }
        if self.edits.is_empty() {
            return Ok(());
        }
        self.edits.settle();
        // Only now does a streamed call turn out to be masked.
        self.verdict()
    }

    /// The bytes that leave for the event that was last edited, and its pieces if any were read.
    #[inline]
    pub(in crate::gate) fn render<'a>(
        &'a mut self,
        event: &'a [u8],
    ) -> (&'a [u8], Option<&'a Pieces>) {
        let pieces = self.reader.as_ref().map(|reader| &reader.pieces);
        if self.edits.is_empty() {
            return (event, pieces);
        }
        crate::recycle(&mut self.rendered);
        self.edits.apply(event, 0..event.len(), &mut self.rendered);
        (&self.rendered, pieces)
    }

    /// The JSON at `span` of an event with its complete texts masked and its mirrors empty, which
    /// an ending may repeat parts of at any time.
    pub(in crate::gate) fn safe_copy(event: &[u8], span: Range<usize>, parts: &[Part]) -> Vec<u8> {
        let (mut edits, mut copy) = (Edits::default(), Vec::new());
        for part in parts {
            match part {
                Part::Replace { span, with, .. } => edits.push(span.clone(), with.clone()),
                Part::Mirror { place, .. } => edits.push(place.span.clone(), blank(event, place)),
                _ => {}
            }
        }
        edits.settle();
        edits.apply(event, span, &mut copy);
        copy
    }

    fn put(&mut self, part: &Part, hidden_whole: &mut Vec<usize>) {
        if let Part::Replace { span, with, hides_all } = part {
            hidden_whole.extend(hides_all.then_some(span.start));
            self.edits.push(span.clone(), with.clone());
        }
    }

    fn put_masked(&mut self, place: &Place) {
        let mut with = Vec::new();
        place.spelling.encode(&self.masked, &mut with);
        self.edits.push(place.span.clone(), with);
    }

    /// A string of which only a mask is left needs no emptying. `hidden_whole` has their starts.
    fn empty_mirrors(&mut self, event: &[u8], parts: &[Part], mut hidden_whole: Vec<usize>) {
        hidden_whole.sort_unstable();
        for part in parts {
            if let Part::Mirror { place, shows_prompt, .. } = part
                && (self.channels.findings.has_masks || *shows_prompt)
            {
                let is_quoted = place.spelling == Spelling::Raw && event[place.span.start] == b'"';
                let content = place.span.start + usize::from(is_quoted);
                if hidden_whole.binary_search(&content).is_err() {
                    self.edits.push(place.span.clone(), blank(event, place));
                }
            }
        }
    }

    /// Returns whether masking changes the delta, and if so leaves the result in `masked`.
    #[inline]
    fn mask_delta(&mut self, event: &[u8], place: &Place, stretch: &Stretch) -> bool {
        let (channel, range) = (&mut self.channels.channels[stretch.channel], &stretch.range);
        if channel.scanner.syntax() == Syntax::Plain && !channel.scanner.touches(range.clone()) {
            channel.masker.skip_plain();
            return false;
        }
        let text = place.spelling.decode(&event[place.span.clone()], &mut self.decoded);
        self.masked.clear();
        let detector = &self.channels.detector;
        channel.masker.write(detector, &channel.scanner, range.start, text, &mut self.masked);
        channel.scanner.forget_before(range.end);
        let is_changed = self.masked != text;
        self.tooling.has_masked |= is_changed && channel.kind == Kind::ToolInput;
        is_changed
    }

    /// The same for a text that may be cumulative.
    fn mask_growing(&mut self, event: &[u8], part: &Part) -> bool {
        let Part::Growing { place, key, epoch, whole: (whole, length), delta, .. } = part else {
            return false;
        };
        let growth = self.cumulative(*key, *epoch);
        let (is_cumulative, has_grown) = (growth.is_some(), growth.is_some_and(Growth::has_grown));
        let as_delta = delta.as_ref().filter(|_| !growth.is_some_and(Growth::is_certain));
        let masked_delta = as_delta.is_some_and(|delta| self.mask_delta(event, place, delta));
        let scanner = &self.channels.channels[*whole].scanner;
        if (masked_delta && !has_grown) || !is_cumulative || !scanner.touches(0..*length) {
            return masked_delta;
        }
        let text = place.spelling.decode(&event[place.span.clone()], &mut self.decoded);
        self.masked.clear();
        Masker::default().write(&self.channels.detector, scanner, 0, text, &mut self.masked);
        true
    }

    /// Hides what any of its readings has matched.
    fn mask_unlisted(&mut self, event: &[u8], part: &Part) -> Option<Part> {
        let Part::Unlisted { place, delta, in_list, matches_alone } = part else { return None };
        let mut hidden = Vec::new();
        for Stretch { channel, range } in in_list.iter().chain([delta]) {
            let scanner = &mut self.channels.channels[*channel].scanner;
            hidden.extend(scanner.spans(range.clone()).map(|span| Hidden::new(0, span, range)));
            scanner.forget_before(range.end);
        }
        if hidden.is_empty() && !matches_alone {
            return None;
        }
        let mut scratch = Vec::new();
        let text = place.spelling.decode(&event[place.span.clone()], &mut scratch);
        self.channels.scan(&mut self.whole, Syntax::Plain, text);
        Some(self.replacement(place, text, &hidden))
    }
}

/// An empty value of the same shape.
fn blank(event: &[u8], mirror: &Place) -> Vec<u8> {
    let blank: &[u8] = match event[mirror.span.start] {
        _ if mirror.spelling == Spelling::Binary => b"",
        b'[' => b"[]",
        b'{' => b"null",
        b'"' => b"\"\"",
        _ => b"0",
    };
    blank.to_vec()
}
