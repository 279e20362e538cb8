//! Tells what kind of body a reply has, and masks it.

use super::document::{Document, DocumentError};
use super::part::EventPart;
use super::piece::Pieces;
use super::stream::Stream;
use super::{Media, ReplyContext};
use crate::detect::{Redactor, RedactorError, Syntax};
use crate::dialect::Effect;
use crate::error::{Interrupt, ServerFault};
use crate::wire::frames::{Framer, Framing};
use crate::wire::json::JsonError;
use crate::wire::sse::BOM;

pub(super) enum Body {
    /// The reply's head has not come.
    Awaited,
    Opaque,
    /// Too little has come to tell. Servers mislabel bodies, so the first bytes decide.
    Undecided(Media, Vec<u8>),
    Events(Framer, Box<Stream>),
    Document(Box<Document>),
    Text(Box<Text>),
}

pub(super) struct Text {
    redactor: Redactor,
    matched: Vec<usize>,
}

/// Bytes that are masked.
pub(super) enum Masked<'a> {
    Opaque(&'a [u8]),
    Event(Event<'a>),
    /// One JSON value, or a part of it if nothing reads its pieces.
    Document(&'a [u8], Option<&'a Pieces>),
    Text(&'a [u8]),
}

pub(super) struct Event<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) parts: &'a [EventPart],
    pub(super) effect: Option<Effect>,
    /// Present if a contract, unit or check reads them.
    pub(super) pieces: Option<&'a Pieces>,
}

pub(super) type Emit<'a> = &'a mut dyn FnMut(Masked<'_>) -> Result<(), Interrupt>;

impl Body {
    pub(super) fn new(context: &ReplyContext, media: Media) -> Self {
        match media {
            Media::Opaque => Self::Opaque,
            Media::Events(Framing::Message) => Self::events(context, Framing::Message),
            _ => Self::Undecided(media, Vec::new()),
        }
    }

    /// The body that reads on from here, in what this one emits.
    pub(super) fn successor(&self, context: &ReplyContext, has_output: bool) -> Self {
        match self {
            Self::Awaited => Self::Awaited,
            Self::Opaque => Self::Opaque,
            Self::Undecided(media, _) => Self::new(context, *media),
            Self::Events(framer, stream) => {
                Self::Events(Framer::new(framer.framing()), Box::new(stream.successor(context)))
            }
            Self::Document(_) if has_output => Self::text(context, Syntax::Json),
            Self::Document(_) => Self::new(context, Media::Other),
            Self::Text(_) => Self::text(context, Syntax::Plain),
        }
    }

    /// Takes the next bytes of the body, or one message of a WebSocket.
    #[inline]
    pub(super) fn push(
        &mut self,
        context: &ReplyContext,
        bytes: &[u8],
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        match self {
            Self::Awaited | Self::Opaque => emit(Masked::Opaque(bytes)),
            Self::Undecided(media, start) => {
                start.extend_from_slice(bytes);
                let Some(body) = Self::choose(context, *media, start) else { return Ok(()) };
                let start = std::mem::take(start);
                self.restart(context, body, &start, emit)
            }
            Self::Events(framer, stream) if framer.framing() == Framing::Message => {
                stream.push(bytes, emit)
            }
            Self::Events(framer, stream) => {
                framer.push(bytes, |event| stream.push(event, emit))?;
                Ok(stream.check_size(framer.tail().len())?)
            }
            Self::Document(document) => {
                let result = document.push(bytes, false, emit);
                result.or_else(|error| self.recover(context, error, emit))
            }
            Self::Text(text) => text.run(|redactor, out| redactor.push(bytes, out), emit),
        }
    }

    /// The body has ended. Unless `is_framed`, that is known only from a closed connection,
    /// which a crash looks like too.
    pub(super) fn finish(
        &mut self,
        context: &ReplyContext,
        is_framed: bool,
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        match self {
            Self::Awaited | Self::Opaque => Ok(()),
            Self::Undecided(_, start) => {
                let start = std::mem::take(start);
                self.restart(context, Self::text(context, Syntax::Plain), &start, emit)?;
                self.finish(context, is_framed, emit)
            }
            Self::Events(framer, stream) => {
                if !framer.tail().is_empty() {
                    stream.push(framer.tail(), emit)?;
                }
                stream.finish(is_framed, emit)
            }
            Self::Document(document) => match document.push(&[], true, emit) {
                Ok(()) => Ok(()),
                Err(DocumentError::NotJson(..)) if !is_framed => Err(ServerFault::Died.into()),
                Err(error) => {
                    self.recover(context, error, emit)?;
                    self.finish(context, is_framed, emit)
                }
            },
            Self::Text(text) => text.run(Redactor::finish, emit),
        }
    }

    pub(super) fn stream(&self) -> Option<&Stream> {
        match self {
            Self::Events(_, stream) => Some(stream),
            _ => None,
        }
    }

    /// How much of what has left is binary tensors.
    pub(super) fn binary_length(&self) -> usize {
        if let Self::Document(document) = self { document.binary_length } else { 0 }
    }

    /// Whether text waits because it could still become a match.
    #[inline]
    pub(super) fn has_pending_text(&self) -> bool {
        match self {
            Self::Events(_, stream) => stream.is_holding(),
            Self::Text(text) => text.redactor.held() > 0,
            _ => false,
        }
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        match self {
            Self::Events(framer, stream) => framer.tail().len() + stream.memory(),
            Self::Document(document) => document.memory(),
            Self::Text(text) => text.redactor.held(),
            Self::Awaited | Self::Opaque | Self::Undecided(..) => 0,
        }
    }

    /// The rules that have matched.
    pub(super) fn matched(&self) -> &[usize] {
        match self {
            Self::Events(_, stream) => stream.matched(),
            Self::Document(document) => document.matched(),
            Self::Text(text) => &text.matched,
            Self::Awaited | Self::Opaque | Self::Undecided(..) => &[],
        }
    }

    fn restart(
        &mut self,
        context: &ReplyContext,
        body: Self,
        bytes: &[u8],
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        *self = body;
        self.push(context, bytes, emit)
    }

    /// Reads a body that is no JSON document as what it is instead.
    fn recover(
        &mut self,
        context: &ReplyContext,
        error: DocumentError,
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        match error {
            DocumentError::Interrupt(interrupt) => Err(interrupt),
            DocumentError::NotJson(JsonError::Trailing, bytes)
                if starts_with_json_lines(&bytes) =>
            {
                self.restart(context, Self::events(context, Framing::Lines), &bytes, emit)
            }
            DocumentError::NotJson(JsonError::TooDeep, _) => Err(JsonError::TooDeep.into()),
            // A lenient client might find a tool call in it, which no unit has seen.
            DocumentError::NotJson(error, bytes)
                if context.profile.tools.is_some() && starts_with_json_lines(&bytes) =>
            {
                Err(error.into())
            }
            // Read as JSON all the same, so that an escape hides nothing from a lenient client.
            DocumentError::NotJson(_, bytes) => {
                let syntax = if bytes.contains(&b'"') { Syntax::Json } else { Syntax::Plain };
                self.restart(context, Self::text(context, syntax), &bytes, emit)
            }
        }
    }

    fn choose(context: &ReplyContext, media: Media, start: &[u8]) -> Option<Self> {
        const SSE_STARTS: [&[u8]; 6] = [b"data:", b"event:", b"id:", b"retry:", b": ", b":\n"];
        let first = start.strip_prefix(BOM).unwrap_or(start).trim_ascii_start();
        let is_short = start.len() < 1024;
        if is_short && (first.is_empty() || BOM.starts_with(start)) {
            return None;
        }
        Some(match (media, first.first()) {
            (Media::Events(Framing::Lines), _) => Self::events(context, Framing::Lines),
            (_, Some(b'{' | b'[' | b'"')) => {
                Self::Document(Box::new(Document::new(context, start.len() - first.len())))
            }
            (Media::Events(Framing::Sse), _) => Self::events(context, Framing::Sse),
            _ if SSE_STARTS.iter().any(|field| first.starts_with(field)) => {
                Self::events(context, Framing::Sse)
            }
            _ if is_short && SSE_STARTS.iter().any(|field| field.starts_with(first)) => {
                return None;
            }
            _ => Self::text(context, Syntax::Plain),
        })
    }

    fn events(context: &ReplyContext, framing: Framing) -> Self {
        Self::Events(Framer::new(framing), Box::new(Stream::new(context, framing)))
    }

    fn text(ReplyContext { policy, profile, .. }: &ReplyContext, syntax: Syntax) -> Self {
        let redactor = Redactor::new(profile.replies.clone(), syntax, policy.limits.held_text);
        Self::Text(Box::new(Text { redactor, matched: Vec::new() }))
    }
}

impl Text {
    fn run(
        &mut self,
        step: impl FnOnce(&mut Redactor, &mut Vec<u8>) -> Result<(), RedactorError>,
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        let mut masked = Vec::new();
        let result = step(&mut self.redactor, &mut masked);
        for rule in self.redactor.drain_rules() {
            if !self.matched.contains(&rule) {
                self.matched.push(rule);
            }
        }
        if !masked.is_empty() {
            emit(Masked::Text(&masked))?;
        }
        result.map_err(|error| match error {
            RedactorError::Aborted(_) => Interrupt::Rule,
            RedactorError::HeldTooMuch(limit) => ServerFault::HeldTooMuch(limit).into(),
        })
    }
}

/// Whether a JSON value with more after it begins a stream of objects, and not prose such as
/// `[1] Smith`.
fn starts_with_json_lines(bytes: &[u8]) -> bool {
    bytes.strip_prefix(BOM).unwrap_or(bytes).trim_ascii_start().starts_with(b"{")
}
