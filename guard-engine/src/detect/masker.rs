//! Writes settled text with its masks.

use super::decode::{Syntax, is_punctuation};
use super::{Action, Detector, Scanner, Span};
use crate::wire::escape;

/// Takes the pieces of one text in order, and writes one mask for each hidden run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Masker {
    in_mask: bool,
    position: JsonPosition,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum JsonPosition {
    #[default]
    Outside,
    /// The text is in a number or another unquoted word.
    InWord,
    InString,
    AfterBackslash,
    /// So many digits of a `\u` escape are still to come.
    InEscape(u8),
}

impl Masker {
    /// For a text that may start inside a mask which has been written already.
    pub(crate) fn continuing() -> Self {
        Self { in_mask: true, ..Self::default() }
    }

    /// Writes `text`, which lies at `offset` of what `scanner` has read.
    pub(crate) fn write(
        &mut self,
        detector: &Detector,
        scanner: &Scanner,
        offset: usize,
        text: &[u8],
        out: &mut Vec<u8>,
    ) {
        let mut at = 0;
        for span in scanner.spans(offset..offset + text.len()) {
            let start = span.start.saturating_sub(offset);
            let end = (span.end - offset).min(text.len());
            let mask = mask(detector, scanner, span, &text[start..end]);
            self.show(scanner.syntax(), &text[at..start], out);
            self.hide(scanner.syntax(), &text[start..end], mask.as_bytes(), out);
            at = end;
        }
        self.show(scanner.syntax(), &text[at..], out);
    }

    /// Steps over plain text that leaves as it came.
    pub(crate) fn skip_plain(&mut self) {
        self.in_mask = false;
    }

    fn show(&mut self, syntax: Syntax, text: &[u8], out: &mut Vec<u8>) {
        if syntax == Syntax::Plain {
            self.in_mask &= text.is_empty();
            out.extend_from_slice(text);
            return;
        }
        for &byte in text {
            // A mask stands for a whole number, so the rest of the number goes with it.
            self.in_mask &= self.is_bare(byte);
            if !self.in_mask {
                out.push(byte);
            }
            self.step(byte);
        }
    }

    fn hide(&mut self, syntax: Syntax, text: &[u8], mask: &[u8], out: &mut Vec<u8>) {
        if syntax == Syntax::Plain {
            if !text.is_empty() && !std::mem::replace(&mut self.in_mask, true) {
                out.extend_from_slice(mask);
            }
            return;
        }
        for &byte in text {
            let bare = self.is_bare(byte);
            let is_content = match self.position {
                JsonPosition::Outside | JsonPosition::InWord => bare,
                JsonPosition::InString | JsonPosition::InEscape(_) => byte != b'"',
                JsonPosition::AfterBackslash => true,
            };
            if !is_content {
                // Quotes and punctuation stay, or the document would not parse.
                out.push(byte);
            } else if !self.in_mask {
                self.write_json_mask(mask, out);
            }
            self.in_mask = is_content;
            self.step(byte);
        }
    }

    /// A reload can bring the first rule when half a number or escape has left. That half is
    /// completed, so that the document still parses.
    fn write_json_mask(&self, mask: &[u8], out: &mut Vec<u8>) {
        match self.position {
            JsonPosition::InWord => return out.push(b'0'),
            JsonPosition::Outside => out.push(b'"'),
            JsonPosition::InString => {}
            JsonPosition::AfterBackslash => out.push(b'\\'),
            JsonPosition::InEscape(digits) => out.extend(std::iter::repeat_n(b'0', digits.into())),
        }
        escape::escape(mask, out);
        if self.position == JsonPosition::Outside {
            out.push(b'"');
        }
    }

    fn is_bare(&self, byte: u8) -> bool {
        let is_outside = matches!(self.position, JsonPosition::Outside | JsonPosition::InWord);
        is_outside && byte != b'"' && !is_punctuation(byte)
    }

    fn step(&mut self, byte: u8) {
        use JsonPosition::*;
        self.position = match (self.position, byte) {
            (Outside | InWord, b'"') => InString,
            (Outside | InWord, _) if is_punctuation(byte) => Outside,
            (Outside | InWord, _) => InWord,
            (AfterBackslash, b'u') => InEscape(4),
            (InEscape(digits @ 2..), _) if byte.is_ascii_hexdigit() => InEscape(digits - 1),
            (InString | InEscape(_), b'"') => Outside,
            (InString | InEscape(_), b'\\') => AfterBackslash,
            (InString | InEscape(_) | AfterBackslash, _) => InString,
        };
    }
}

/// Returns what is written for a span. Only a request has stand-ins, and its texts come whole.
fn mask(detector: &Detector, scanner: &Scanner, span: &Span, text: &[u8]) -> String {
    let rule = &detector.rules[span.rule];
    match scanner.access().filter(|_| rule.action == Action::Pseudonymize) {
        Some(access) => {
            let mut value = Vec::new();
            match scanner.syntax() {
                Syntax::Json => escape::unescape(text, &mut value),
                Syntax::Plain => value.extend_from_slice(text),
            }
            access.values.vault.stand_in(rule, &value, access.is_restorable)
        }
        None => rule.replacement.render(span.last4),
    }
}
