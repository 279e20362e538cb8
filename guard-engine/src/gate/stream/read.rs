//! Takes the framing off an event, tells the stream's dialect, and lists the event's fields.

use std::ops::Range;

use super::Stream;
use crate::detect::Syntax;
use crate::dialect::{Dialect, Effect, Encoding, Field, FieldKind, Kind, Recognition};
use crate::dialect::{Source, UNKNOWN, hash, is_base64, mix};
use crate::error::{Interrupt, ServerFault};
use crate::wire::frames::Framing;
use crate::wire::json::JsonError;
use crate::wire::sse::{self, BOM, Line};

impl Stream {
    /// Leaves the fields with the walker. `None` if it is no event of the dialect.
    pub(super) fn read(
        &mut self,
        event: &[u8],
        is_first: bool,
    ) -> Result<Option<Effect>, Interrupt> {
        match self.framing {
            Framing::Sse => self.read_sse(event, is_first),
            Framing::Lines => {
                let start = if event.starts_with(BOM) { BOM.len() } else { 0 };
                let line = event.strip_suffix(b"\0").unwrap_or(event);
                self.read_data(line, start..line.len())
            }
            Framing::Message => self.read_data(event, 1..event.len()),
        }
    }

    fn read_sse(&mut self, event: &[u8], is_first: bool) -> Result<Option<Effect>, Interrupt> {
        let mut data = 0..0;
        let mut data_lines = 0;
        for line in sse::lines(event, is_first) {
            match line {
                Line::Data(value) => {
                    data = if data_lines == 0 { value } else { data.start..value.end };
                    data_lines += 1;
                }
                Line::Other(value) if is_protocol_word(&event[value.clone()]) => {}
                Line::Other(value) => {
                    // Old llama.cpp puts JSON on a line that starts with `error:`.
                    let syntax = if event[value.clone()].contains(&b'\\') {
                        Syntax::Json
                    } else {
                        Syntax::Plain
                    };
                    self.walker
                        .fields
                        .push(Field::raw(value, FieldKind::Whole(syntax, Kind::Echo)));
                }
            }
        }
        if data_lines <= 1 {
            return self.read_data(event, data);
        }

        // The data's lines are joined in a copy in which each byte keeps its place.
        let mut joined = vec![b'\n'; data.end];
        let values = sse::lines(event, is_first).filter_map(|line| match line {
            Line::Data(value) => Some(value),
            Line::Other(_) => None,
        });
        let values: Vec<_> = values.collect();
        for value in &values {
            joined[value.clone()].copy_from_slice(&event[value.clone()]);
        }
        let others = self.walker.fields.len();
        let effect = self.read_data(&joined, data)?;
        // Its lines are not joined in the event itself, so an ending cannot repeat it.
        if self.next_first.take().is_some() {
            self.first = Some(Vec::new());
        }
        let spans_lines = |field: &Field| {
            !matches!(
                field.meaning,
                FieldKind::TokenEcho { .. } | FieldKind::Call { .. } | FieldKind::Member(_)
            ) && joined[field.span.clone()].contains(&b'\n')
        };
        match &self.walker.fields[others..] {
            [text] if text.encoding == Encoding::Raw && spans_lines(text) => {
                let meaning = text.meaning;
                self.walker.fields.truncate(others);
                self.walker
                    .fields
                    .extend(values.into_iter().map(|value| Field::raw(value, meaning)));
            }
            fields if fields.iter().any(spans_lines) => return Err(JsonError::Malformed.into()),
            _ => {}
        }
        Ok(effect)
    }

    fn read_data(&mut self, event: &[u8], data: Range<usize>) -> Result<Option<Effect>, Interrupt> {
        let content = event[data.clone()].trim_ascii();
        match content {
            [] if self.dialect.is_none() || data.is_empty() => return Ok(None),
            b"[DONE]" => return Ok(Some(Effect::EndsReply)),
            [b'{' | b'[' | b'"', ..] => {}
            _ => return self.read_text(data),
        }
        if self.dialect.is_none() {
            match Dialect::recognise(content) {
                Ok(Recognition::Known(compiled)) => self.dialect = Some(compiled),
                Ok(Recognition::Undecided) => {}
                Ok(Recognition::Unknown) => self.accept_unknown()?,
                Err(error) if content.starts_with(b"{\"") => return Err(error.into()),
                Err(_) => return self.read_text(data),
            }
        }

        let compiled = self.compiled();
        let first = self.walker.fields.len();
        self.walker.begin(data.start);
        match self.walker.walk(&compiled.table, &event[..data.end], true) {
            // In a stream of plain text, a token may happen to start like JSON.
            Err(_) if self.is_unknown() && !content.contains(&b'\\') => {
                self.walker.fields.truncate(first);
                return self.read_text(data);
            }
            result => result?,
        }
        let fields = &mut self.walker.fields[first..];
        let event_type = fields.iter().find(|field| field.meaning == FieldKind::EventType);
        // All fields of an event that has a type belong to one item.
        let (event_type, item) =
            event_type.map_or((&[][..], 0), |field| (&event[field.span.clone()], field.choice));
        let effect = compiled.dialect.effect(event_type);
        if compiled.dialect.has_items() {
            let channels = compiled.dialect.is_typed.then(|| hash(event_type));
            for field in fields.iter_mut() {
                retype(event, field, effect, channels);
            }
        }
        if effect == Effect::Echoes {
            // Such a call has been judged already, or is the client's own.
            self.walker.fields.retain(|field| !matches!(field.meaning, FieldKind::Call { .. }));
        }
        if matches!(effect, Effect::EndsText | Effect::EndsItem) {
            let end =
                Field::raw(0..0, FieldKind::EndOfPart { is_item: effect == Effect::EndsItem });
            self.walker.fields.push(Field { choice: item, ..end });
        }
        let opens =
            self.first.is_none() || (effect == Effect::BeginsReply && self.open_replies == 0);
        if opens && self.dialect.is_some() {
            self.next_first = Some(data);
        }
        Ok(Some(effect))
    }

    fn read_text(&mut self, data: Range<usize>) -> Result<Option<Effect>, Interrupt> {
        if self.dialect.is_none() {
            self.accept_unknown()?;
        }
        let meaning = match self.is_unknown() {
            true => FieldKind::Delta(Syntax::Plain, Kind::Aside),
            false => FieldKind::Whole(Syntax::Plain, Kind::Unlisted),
        };
        self.walker.fields.push(Field::raw(data, meaning));
        Ok(None)
    }

    fn accept_unknown(&mut self) -> Result<(), ServerFault> {
        if self.refuses_unknown {
            return Err(ServerFault::UnknownStream);
        }
        self.dialect = Some(&UNKNOWN);
        Ok(())
    }
}

/// An event's name or a keep-alive. A rule that happened to match it would break the protocol.
fn is_protocol_word(value: &[u8]) -> bool {
    value.len() <= 64 && value.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'_' | b'.' | b'-'))
}

/// One field means different things by the event's type. In a typed dialect, `channels` tells the
/// texts of this type from those of others.
fn retype(event: &[u8], field: &mut Field, effect: Effect, channels: Option<u64>) {
    field.channel = channels.map_or(field.channel, |channels| mix(field.channel, channels));
    field.meaning = match (field.meaning, effect) {
        (FieldKind::Call { form, .. }, Effect::BeginsItem) => {
            FieldKind::Call { form, is_whole: false }
        }
        (meaning, _) if channels.is_none() => meaning,
        (FieldKind::Delta(..), Effect::Feeds(syntax, kind)) => FieldKind::Delta(syntax, kind),
        (FieldKind::Whole(_, Kind::Aside), Effect::Feeds(syntax, Kind::Segment)) => {
            // Segments have ids of their own, and are one text all the same.
            field.channel = channels.unwrap_or_default();
            FieldKind::Delta(syntax, Kind::Segment)
        }
        (FieldKind::Unlisted, Effect::Feeds(..)) => FieldKind::Unlisted,
        (FieldKind::Delta(..), Effect::Speaks) if is_base64(&event[field.span.clone()]) => {
            field.span = field.span.start - 1..field.span.end + 1;
            FieldKind::TokenEcho { tokens: 0, source: Source::Reply }
        }
        (FieldKind::Whole(..) | FieldKind::Unlisted, Effect::Echoes) => {
            FieldKind::Whole(Syntax::Plain, Kind::Echo)
        }
        (FieldKind::Delta(..) | FieldKind::Unlisted, _) => {
            FieldKind::Whole(Syntax::Plain, Kind::Unlisted)
        }
        (meaning, _) => meaning,
    };
}
