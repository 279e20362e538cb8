//! Takes the framing off an event, tells the stream's dialect, and lists the event's fields.

use std::ops::Range;

use super::Stream;
use crate::detect::Syntax;
use crate::dialect::{Dialect, Effect, Field, Meaning, Recognition, Spelling};
use crate::dialect::{UNKNOWN, hash, is_base64, mix};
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
        let (mut data, mut data_lines) = (0..0, 0);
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
                    self.walker.fields.push(Field::raw(value, Meaning::Whole(syntax)));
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
        let spans_lines = |field: &Field| {
            !matches!(field.meaning, Meaning::Mirror { .. })
                && joined[field.span.clone()].contains(&b'\n')
        };
        match &self.walker.fields[others..] {
            [text] if text.spelling == Spelling::Raw && spans_lines(text) => {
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

        let (compiled, first) = (self.compiled(), self.walker.fields.len());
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
        let kind = fields.iter().find(|field| field.meaning == Meaning::Kind);
        let kind = kind.map_or(&[][..], |field| &event[field.span.clone()]);
        let effect = compiled.dialect.effect(kind);
        if compiled.dialect.is_typed {
            retype(event, fields, kind, effect);
        }
        if effect == Effect::EndsChoice {
            let choice = fields
                .iter()
                .find(|field| field.meaning == Meaning::Choice)
                .map_or(0, |field| field.choice);
            self.walker.fields.push(Field { choice, ..Field::raw(0..0, Meaning::Finish) });
        }
        let opens =
            self.first.is_none() || (effect == Effect::BeginsReply && self.open_replies == 0);
        if opens && self.dialect.is_some() {
            (self.first, self.reads_first) = (Some(content.to_vec()), true);
        }
        Ok(Some(effect))
    }

    fn read_text(&mut self, data: Range<usize>) -> Result<Option<Effect>, Interrupt> {
        if self.dialect.is_none() {
            self.accept_unknown()?;
        }
        let meaning = match self.is_unknown() {
            true => Meaning::Delta(Syntax::Plain, None),
            false => Meaning::Whole(Syntax::Plain),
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

/// In a typed dialect one field means different things by the event's kind.
fn retype(event: &[u8], fields: &mut [Field], kind: &[u8], effect: Effect) {
    let kind = hash(kind);
    for field in fields {
        field.channel = mix(field.channel, kind);
        field.meaning = match (field.meaning, effect) {
            (Meaning::Delta(_, Some(_)), Effect::Feeds(syntax, phase)) => {
                Meaning::Delta(syntax, Some(phase))
            }
            (Meaning::Delta(syntax, None), Effect::Feeds(..)) => Meaning::Delta(syntax, None),
            (Meaning::Delta(_, Some(_)), Effect::Speaks)
                if is_base64(&event[field.span.clone()]) =>
            {
                field.span = field.span.start - 1..field.span.end + 1;
                Meaning::Mirror { tokens: 0 }
            }
            (Meaning::Delta(syntax, _), _) => Meaning::Whole(syntax),
            (meaning, _) => meaning,
        };
    }
}
