//! Rewrites a settled event that a finding touches.

use std::ops::Range;

use super::lists::Hidden;
use super::{Inspector, restore};
use crate::detect::{Landing, Masker, Syntax};
use crate::dialect::{Encoding, Kind};
use crate::error::Interrupt;
use crate::gate::cumulative::CumulativeDetector;
use crate::gate::part::{EventPart, FieldSpan, Stretch};
use crate::wire::buffer::recycle;
use crate::wire::edits::Edits;

/// Each event takes each pass once, in order. Only a reload repeats a preview.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::gate) enum Pass {
    /// The release stage is to read its texts.
    Preview,
    /// It leaves, so the scanners may forget its texts.
    Render,
}

impl Inspector {
    /// Finds the [edits](Self::edits) of a settled event.
    #[inline]
    pub(in crate::gate) fn edit(
        &mut self,
        event: &[u8],
        parts: &[EventPart],
        pass: Pass,
    ) -> Result<(), Interrupt> {
        self.edits.clear();
        let mut hidden_whole = Vec::new();
        let mut has_token_echo = false;
        for part in parts {
            match part {
                EventPart::Delta { place, stretch }
                    if self.mask_delta(event, place, stretch, pass) =>
                {
                    self.put_masked(place)
                }
                EventPart::Growing { place, .. } if self.mask_growing(event, part, pass) => {
                    self.put_masked(place)
                }
                EventPart::Unlisted { .. } => {
                    if let Some(replacement) = self.mask_unlisted(event, part, pass) {
                        self.put(&replacement, pass, &mut hidden_whole);
                    }
                }
                EventPart::Replace { .. } => self.put(part, pass, &mut hidden_whole),
                EventPart::TokenEcho { .. } => has_token_echo = true,
                EventPart::Token { channel, end } if pass == Pass::Render => {
                    self.channels.channels[*channel].scanner.forget_before(*end)
                }
                _ => {}
            }
        }
        if has_token_echo {
            self.empty_token_echoes(event, parts, hidden_whole);
        }
        if self.edits.is_empty() {
            return Ok(());
        }
        self.edits.settle();
        // Only now does a streamed call turn out to be masked.
        self.verdict()
    }

    /// The bytes that leave for the event that was last edited.
    #[inline]
    pub(in crate::gate) fn render<'a>(&'a mut self, event: &'a [u8]) -> &'a [u8] {
        if self.edits.is_empty() {
            return event;
        }
        recycle(&mut self.rendered);
        self.edits.apply(event, 0..event.len(), &mut self.rendered);
        &self.rendered
    }

    /// The JSON at `span` of an event with its complete texts masked and its token echoes empty, which
    /// an ending may repeat parts of at any time.
    pub(in crate::gate) fn safe_copy(
        event: &[u8],
        span: Range<usize>,
        parts: &[EventPart],
    ) -> Vec<u8> {
        let mut edits = Edits::default();
        let mut copy = Vec::new();
        for part in parts {
            match part {
                EventPart::Replace { span, with, .. } => edits.push(span.clone(), with.clone()),
                EventPart::TokenEcho { place, .. } => {
                    edits.push(place.span.clone(), blank(event, place))
                }
                _ => {}
            }
        }
        edits.settle();
        edits.apply(event, span, &mut copy);
        copy
    }

    fn put(&mut self, part: &EventPart, pass: Pass, hidden_whole: &mut Vec<usize>) {
        if let EventPart::Replace { span, with, restored, hides_all } = part {
            hidden_whole.extend(hides_all.then_some(span.start));
            let with = restored.as_deref().filter(|_| pass == Pass::Render).unwrap_or(with);
            self.edits.push(span.clone(), with.to_vec());
        }
    }

    fn put_masked(&mut self, place: &FieldSpan) {
        let mut with = Vec::new();
        place.encoding.encode(&self.masked, &mut with);
        self.edits.push(place.span.clone(), with);
    }

    /// A string of which only a mask is left needs no emptying. `hidden_whole` has their starts.
    fn empty_token_echoes(
        &mut self,
        event: &[u8],
        parts: &[EventPart],
        mut hidden_whole: Vec<usize>,
    ) {
        hidden_whole.sort_unstable();
        for part in parts {
            if let EventPart::TokenEcho { place, may_spell_prompt, .. } = part
                && (self.channels.findings.has_masks
                    || (*may_spell_prompt && self.prompt_scan.may_have_finding()))
            {
                let is_quoted = place.encoding == Encoding::Raw && event[place.span.start] == b'"';
                let content = place.span.start + usize::from(is_quoted);
                if hidden_whole.binary_search(&content).is_err() {
                    self.edits.push(place.span.clone(), blank(event, place));
                }
            }
        }
    }

    /// Returns whether masking changes the delta, and if so leaves the result in `masked`.
    #[inline]
    fn mask_delta(
        &mut self,
        event: &[u8],
        place: &FieldSpan,
        stretch: &Stretch,
        pass: Pass,
    ) -> bool {
        let channel = &mut self.channels.channels[stretch.channel];
        if channel.restorer.is_some() && pass == Pass::Render {
            return self.restore_delta(event, place, stretch);
        }
        let range = &stretch.range;
        let masker =
            if pass == Pass::Render { &mut channel.masker } else { &mut channel.preview_masker };
        if channel.scanner.syntax() == Syntax::Plain && !channel.scanner.touches(range.clone()) {
            masker.skip_plain();
            if pass == Pass::Render {
                channel.scanner.forget_before(range.end);
            }
            return false;
        }
        let text = place.encoding.decode(&event[place.span.clone()], &mut self.decoded);
        self.masked.clear();
        masker.write(
            &self.channels.detector,
            &channel.scanner,
            range.start,
            text,
            &mut self.masked,
        );
        if pass == Pass::Render {
            channel.scanner.forget_before(range.end);
        }
        let is_changed = self.masked != text;
        self.exemptions.has_masked |= is_changed && channel.kind == Kind::ToolInput;
        is_changed
    }

    /// Does the same for a text that may be cumulative.
    fn mask_growing(&mut self, event: &[u8], part: &EventPart, pass: Pass) -> bool {
        let EventPart::Growing { place, key, epoch, whole: (whole, length), delta, .. } = part
        else {
            return false;
        };
        let cumulative = self.cumulative(*key, *epoch);
        let is_cumulative = cumulative.is_some();
        let has_grown = cumulative.is_some_and(CumulativeDetector::has_grown);
        let as_delta =
            delta.as_ref().filter(|_| !cumulative.is_some_and(CumulativeDetector::is_certain));
        let masked_delta = as_delta.is_some_and(|delta| self.mask_delta(event, place, delta, pass));
        let scanner = &self.channels.channels[*whole].scanner;
        let restores = pass == Pass::Render && scanner.has_stand_in(0..*length);
        if (masked_delta && !has_grown)
            || !is_cumulative
            || !(restores || scanner.touches(0..*length))
        {
            return masked_delta;
        }
        let text = place.encoding.decode(&event[place.span.clone()], &mut self.decoded);
        if restores {
            let rules = (&*self.channels.detector, scanner);
            self.masked = restore::whole(rules, Masker::default(), Landing::Text, text);
            return true;
        }
        self.masked.clear();
        Masker::default().write(&self.channels.detector, scanner, 0, text, &mut self.masked);
        true
    }

    /// Hides what any of its readings has matched.
    fn mask_unlisted(&mut self, event: &[u8], part: &EventPart, pass: Pass) -> Option<EventPart> {
        let EventPart::Unlisted { place, delta, in_list, matches_alone } = part else {
            return None;
        };
        let mut hidden = Vec::new();
        for Stretch { channel, range } in in_list.iter().chain([delta]) {
            let scanner = &mut self.channels.channels[*channel].scanner;
            hidden.extend(scanner.spans(range.clone()).map(|span| Hidden::new(0, span, range)));
            if pass == Pass::Render {
                scanner.forget_before(range.end);
            }
        }
        if hidden.is_empty() && !matches_alone {
            return None;
        }
        let mut scratch = Vec::new();
        let text = place.encoding.decode(&event[place.span.clone()], &mut scratch);
        self.channels.scan(&mut self.whole, Syntax::Plain, text);
        Some(self.replacement(place, text, &hidden, None))
    }
}

/// An empty value of the same shape.
fn blank(event: &[u8], token_echo: &FieldSpan) -> Vec<u8> {
    let blank: &[u8] = match event[token_echo.span.start] {
        _ if token_echo.encoding == Encoding::Binary => b"",
        b'[' => b"[]",
        b'{' => b"null",
        b'"' => b"\"\"",
        _ => b"0",
    };
    blank.to_vec()
}
