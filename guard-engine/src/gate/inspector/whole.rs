//! Masks a text that is complete within one field.

use super::lists::{Hidden, letters};
use super::{Inspector, restore};
use crate::detect::{Landing, Masker, Syntax};
use crate::dialect::{Encoding, Field, FieldKind, Kind, is_label};
use crate::gate::channels::Channels;
use crate::gate::findings::{Counts, Reading};
use crate::gate::part::{EventPart, FieldSpan};
use crate::wire::edits::Edits;
use crate::wire::escape;
use crate::wire::json::{Token, Tokenizer, embedded_objects, is_document};
use crate::wire::strict::JsonPrefix;

impl Inspector {
    /// `hidden` is what has matched across this field and others.
    pub(super) fn whole(
        &mut self,
        event: &[u8],
        field: &Field,
        hidden: &[Hidden],
        has_items: bool,
    ) -> Option<EventPart> {
        if field.span.len() > 4 * PIECE && hidden.is_empty() {
            let known = self.channels.findings.clone();
            if self.is_clean(event, field) {
                return None;
            }
            self.channels.findings = known;
        }
        let mut scratch = std::mem::take(&mut self.decoded);
        let mut text = field.encoding.decode(&event[field.span.clone()], &mut scratch);
        let mut nested = None;
        self.channels.findings.enter(self.reading(field));
        let syntax = match field.meaning {
            FieldKind::Argument(syntax, _) => syntax,
            // Such as a tool's result. The model's own text is masked as it would be in a stream.
            FieldKind::Whole(_, Kind::Echo | Kind::Unlisted) if is_document(text) => {
                nested = self.mask_nested(text, MAX_NESTING).filter(|_| hidden.is_empty());
                Syntax::Json
            }
            FieldKind::Whole(Syntax::Plain, Kind::Echo | Kind::Unlisted) => {
                nested = self.mask_embedded(text).filter(|_| hidden.is_empty());
                Syntax::Plain
            }
            _ if self.answers_json && JsonPrefix::default().push(text).is_ok() => Syntax::Json,
            FieldKind::Whole(syntax, _) => syntax,
            _ => Syntax::Plain,
        };
        text = nested.as_deref().unwrap_or(text);

        let is_argument = matches!(field.meaning, FieldKind::Argument(..));
        let reading = self.reading(field);
        let Channels { detector, findings, .. } = &mut self.channels;
        let mut record = findings.recorder(detector, reading);
        self.whole.reset(syntax);
        let landing = restore::landing(field);
        // A server's own word, such as a status, must not need the sidecar. A tool may be called
        // anything, and masking its name would break the call.
        let is_word = text.first().is_some_and(u8::is_ascii_lowercase)
            || matches!(field.meaning, FieldKind::Whole(_, Kind::ToolName));
        if landing.is_none() && is_label(text) && is_word {
            self.whole.skip_tagging();
        }
        if is_argument {
            self.whole.exempt(self.exemptions.exempt(field, has_items));
        }
        if matches!(field.meaning, FieldKind::Argument(Syntax::Plain, _)) {
            // Its key is its label, as it would be if the arguments were one string.
            let before = &event[..field.span.start];
            self.whole.precede(detector, &before[before.len().saturating_sub(MAX_KEY)..]);
        }
        self.whole.push(detector, text, &mut record);
        let drops_pending = self.has_broken_off && field.encoding != Encoding::Number;
        let kept = if drops_pending { self.whole.settled() } else { text.len() };
        self.whole.settle(detector, &mut record);
        drop(record);

        let is_changed = kept < text.len() || nested.is_some() || !hidden.is_empty();
        let is_masked = is_changed || self.whole.touches(0..kept);
        let landing = landing.filter(|_| self.restores && self.whole.has_stand_in(0..kept));
        let part = (is_masked || landing.is_some())
            .then(|| self.replacement(&FieldSpan::of(field), &text[..kept], hidden, landing));
        self.exemptions.has_masked |= is_argument && is_masked;
        self.decoded = scratch;
        part
    }

    /// Writes `text`, which has just been scanned alone, with its own masks and with `hidden`.
    /// With a `landing`, it is restored too.
    pub(super) fn replacement(
        &mut self,
        place: &FieldSpan,
        text: &[u8],
        hidden: &[Hidden],
        landing: Option<Landing>,
    ) -> EventPart {
        // A match of its own keeps its mask, even where it touches one of the field before.
        let continues = !self.whole.touches(0..1) && hidden.iter().any(|hidden| hidden.continues);
        for hidden in hidden {
            self.whole.hide(hidden.span);
        }
        let mut masker = if continues { Masker::continuing() } else { Masker::default() };
        let restored = landing.map(|landing| {
            let text =
                restore::whole((&self.channels.detector, &self.whole), masker, landing, text);
            let mut restored = Vec::new();
            place.encoding.encode(&text, &mut restored);
            restored.into()
        });
        self.masked.clear();
        masker.write(&self.channels.detector, &self.whole, 0, text, &mut self.masked);
        let mut with = Vec::new();
        place.encoding.encode(&self.masked, &mut with);
        let hides_all = letters(text).all(|(at, _)| self.whole.touches(at..at + 1));
        EventPart::Replace { span: place.span.clone(), with, restored, hides_all }
    }

    fn reading(&self, field: &Field) -> Reading {
        let kind =
            if let FieldKind::Whole(_, kind) = field.meaning { kind } else { Kind::ToolInput };
        let counts = if kind == Kind::Segment { Counts::Never } else { self.whole_counts };
        Reading { kind, text: field.span.start, counts }
    }

    /// Masks the JSON that strings of `json` hold in their turn. Gives `None` if nothing changes.
    fn mask_nested(&mut self, json: &[u8], depth: usize) -> Option<Vec<u8>> {
        let mut tokenizer = Tokenizer::default();
        let mut edits = Edits::default();
        let mut inner = Vec::new();
        while let Some(token) = tokenizer.next_of_many(json).ok().flatten().filter(|_| depth > 0) {
            let Token::String(string) = token else { continue };
            let text = Encoding::Escaped.decode(&json[string.span.clone()], &mut inner);
            if !string.has_escapes || !is_document(text) {
                continue;
            }
            if let Some(masked) = self.mask_json(text, depth - 1) {
                let mut with = Vec::new();
                escape::escape(&masked, &mut with);
                edits.push(string.span, with);
            }
        }
        (!edits.is_empty()).then(|| edits.applied(json).into_owned())
    }

    /// The same for objects amid prose. Those without an escape read the same as plain text.
    fn mask_embedded(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        memchr::memchr(b'\\', text)?;
        let mut edits = Edits::default();
        for span in
            embedded_objects(text).into_iter().filter(|span| text[span.clone()].contains(&b'\\'))
        {
            if let Some(masked) = self.mask_json(&text[span.clone()], MAX_NESTING) {
                edits.push(span, masked);
            }
        }
        (!edits.is_empty()).then(|| edits.applied(text).into_owned())
    }

    fn mask_json(&mut self, json: &[u8], depth: usize) -> Option<Vec<u8>> {
        let nested = self.mask_nested(json, depth);
        let json = nested.as_deref().unwrap_or(json);
        self.channels.scan(&mut self.whole, Syntax::Json, json);
        if !self.whole.touches(0..json.len()) {
            return nested;
        }
        let mut masked = Vec::new();
        Masker::default().write(&self.channels.detector, &self.whole, 0, json, &mut masked);
        Some(masked)
    }

    /// Spares a long prompt its decoded copy. If in doubt, it says no.
    fn is_clean(&mut self, event: &[u8], field: &Field) -> bool {
        let mut rest = &event[field.span.clone()];
        let is_prose = matches!(field.meaning, FieldKind::Whole(Syntax::Plain, _))
            && field.encoding == Encoding::Escaped
            && !may_be_json(rest);
        if !is_prose || self.answers_json || self.has_broken_off {
            return false;
        }
        let reading = self.reading(field);
        let Channels { detector, findings, .. } = &mut self.channels;
        let mut record = findings.recorder(detector, reading);
        self.whole.reset(Syntax::Plain);
        while !rest.is_empty() && !self.whole.touches(0..usize::MAX) {
            // No escape has a space in it.
            let space = rest.get(PIECE..).and_then(|later| memchr::memchr(b' ', later));
            let (piece, later) = rest.split_at(space.map_or(rest.len(), |at| PIECE + at));
            self.whole.push(detector, field.encoding.decode(piece, &mut self.decoded), &mut record);
            rest = later;
        }
        if rest.is_empty() {
            self.whole.settle(detector, &mut record);
        }
        !self.whole.touches(0..usize::MAX) && !self.whole.has_stand_in(0..usize::MAX)
    }
}

/// Goes by a string that is still escaped: by its start, or by a brace and an escaped escape.
pub(crate) fn may_be_json(escaped: &[u8]) -> bool {
    let mut start = Vec::new();
    escape::unescape(&escaped[..escaped.len().min(PIECE)], &mut start);
    matches!(start.trim_ascii_start().first(), Some(b'{' | b'[') | None)
        || [&br"\\"[..], b"{"].iter().all(|mark| memchr::memmem::find(escaped, mark).is_some())
}

/// A little under a block of the scanner.
const PIECE: usize = 4000;
/// How many more levels of JSON inside strings are read as JSON.
const MAX_NESTING: usize = 3;
/// This much of what stands before an argument is read as its context.
const MAX_KEY: usize = 64;
