//! Masks a text that is complete within one field.

use super::Inspector;
use crate::detect::{Masker, Syntax};
use crate::dialect::{Field, Meaning, Spelling};
use crate::gate::channels::Channels;
use crate::gate::part::Part;
use crate::wire::strict::JsonPrefix;

impl Inspector {
    pub(super) fn whole(
        &mut self,
        event: &[u8],
        field: &Field,
        mut syntax: Syntax,
        has_items: bool,
    ) -> Option<Part> {
        if field.span.len() > 4 * PIECE && self.is_clean(event, field) {
            return None;
        }
        let text = field.spelling.decode(&event[field.span.clone()], &mut self.decoded);
        let is_argument = matches!(field.meaning, Meaning::Argument(..));
        if self.answers_json && !is_argument && JsonPrefix::default().push(text).is_ok() {
            syntax = Syntax::Json;
        }
        let Channels { detector, findings, .. } = &mut self.channels;
        let mut record = findings.recorder(detector);
        self.whole.reset(syntax);
        if is_argument {
            self.whole.exempt(self.tooling.exempt(field, has_items));
        }
        self.whole.push(detector, text, &mut record);
        let kept = if self.has_broken_off && field.spelling != Spelling::Number {
            self.whole.settled()
        } else {
            text.len()
        };
        self.whole.settle(detector, &mut record);
        if kept == text.len() && !self.whole.touches(0..kept) {
            return None;
        }
        self.tooling.has_masked |= is_argument;
        self.masked.clear();
        Masker::default().write(detector, &self.whole, 0, &text[..kept], &mut self.masked);
        let mut with = Vec::new();
        field.spelling.encode(&self.masked, &mut with);
        Some(Part::Replace { span: field.span.clone(), with })
    }

    /// Spares a long prompt its decoded copy. If in doubt, it says no.
    fn is_clean(&mut self, event: &[u8], field: &Field) -> bool {
        let is_usual = !self.answers_json && !self.has_broken_off;
        if !is_usual
            || (field.meaning, field.spelling) != (Meaning::Whole(Syntax::Plain), Spelling::Escaped)
        {
            return false;
        }
        let Channels { detector, findings, .. } = &mut self.channels;
        let (mut record, mut rest) = (findings.recorder(detector), &event[field.span.clone()]);
        self.whole.reset(Syntax::Plain);
        while !rest.is_empty() && !self.whole.touches(0..usize::MAX) {
            // No escape has a space in it.
            let space = rest.get(PIECE..).and_then(|later| memchr::memchr(b' ', later));
            let (piece, later) = rest.split_at(space.map_or(rest.len(), |at| PIECE + at));
            self.whole.push(detector, field.spelling.decode(piece, &mut self.decoded), &mut record);
            rest = later;
        }
        if rest.is_empty() {
            self.whole.settle(detector, &mut record);
        }
        !self.whole.touches(0..usize::MAX)
    }
}

/// A little under a block of the scanner.
const PIECE: usize = 4000;
