//! Rewrites a settled event that a finding touches.

use std::ops::Range;

use super::Inspector;
use crate::detect::{Masker, Syntax};
use crate::dialect::Phase;
use crate::error::Interrupt;
use crate::gate::growth::Growth;
use crate::gate::part::{Part, Place};

impl Inspector {
    /// The bytes that leave for a settled event: its own, unless a finding touches it.
    pub(in crate::gate) fn render<'a>(
        &'a mut self,
        event: &'a [u8],
        parts: &[Part],
    ) -> Result<&'a [u8], Interrupt> {
        let mut edits: Vec<_> = parts.iter().filter_map(|part| self.edit(event, part)).collect();
        if edits.is_empty() {
            return Ok(event);
        }
        // Only now does a streamed call turn out to be masked.
        self.verdict()?;
        edits.sort_by_key(|(span, _)| span.start);
        crate::recycle(&mut self.rendered);
        let mut at = 0;
        for (span, with) in edits {
            // An edit inside a stripped mirror has gone with it.
            if span.start >= at {
                self.rendered.extend_from_slice(&event[at..span.start]);
                self.rendered.extend_from_slice(&with);
                at = span.end;
            }
        }
        self.rendered.extend_from_slice(&event[at..]);
        Ok(&self.rendered)
    }

    fn edit(&mut self, event: &[u8], part: &Part) -> Option<(Range<usize>, Vec<u8>)> {
        let place = match part {
            Part::Delta { place, channel, range } => {
                self.mask_delta(event, place, *channel, range).then_some(place)?
            }
            Part::Growing { place, key, epoch, whole: (whole, length), delta } => {
                let has_grown = self.cumulative(*key, *epoch).is_some_and(Growth::has_grown);
                let is_certain = self.cumulative(*key, *epoch).is_some_and(Growth::is_certain);
                let as_delta = delta.as_ref().filter(|_| !is_certain);
                let masked_delta = as_delta
                    .is_some_and(|(channel, range)| self.mask_delta(event, place, *channel, range));
                let scanner = &self.channels.channels[*whole].scanner;
                if (has_grown || !masked_delta)
                    && self.cumulative(*key, *epoch).is_some()
                    && scanner.touches(0..*length)
                {
                    let text = place.spelling.decode(&event[place.span.clone()], &mut self.decoded);
                    self.masked.clear();
                    Masker::default().write(
                        &self.channels.detector,
                        scanner,
                        0,
                        text,
                        &mut self.masked,
                    );
                } else if !masked_delta {
                    return None;
                }
                place
            }
            Part::Mirror { span, .. } if self.channels.findings.has_masks => {
                let blank: &[u8] = match event[span.start] {
                    b'[' => b"[]",
                    b'{' => b"null",
                    b'"' => b"\"\"",
                    _ => b"0",
                };
                return Some((span.clone(), blank.to_vec()));
            }
            Part::Replace { span, with } => return Some((span.clone(), with.clone())),
            Part::Mirror { .. } | Part::Token { .. } | Part::Call | Part::Choice { .. } => {
                return None;
            }
        };
        let mut with = Vec::new();
        place.spelling.encode(&self.masked, &mut with);
        Some((place.span.clone(), with))
    }

    /// Returns whether masking changes the delta, and if so leaves the result in `masked`.
    fn mask_delta(
        &mut self,
        event: &[u8],
        place: &Place,
        channel: usize,
        range: &Range<usize>,
    ) -> bool {
        let channel = &mut self.channels.channels[channel];
        if channel.scanner.syntax() == Syntax::Plain && !channel.scanner.touches(range.clone()) {
            channel.masker.skip_plain();
            return false;
        }
        let text = place.spelling.decode(&event[place.span.clone()], &mut self.decoded);
        self.masked.clear();
        channel.masker.write(
            &self.channels.detector,
            &channel.scanner,
            range.start,
            text,
            &mut self.masked,
        );
        channel.scanner.forget_before(range.end);
        let is_changed = self.masked != text;
        self.tooling.has_masked |= is_changed && channel.phase == Some(Phase::ToolInput);
        is_changed
    }
}
