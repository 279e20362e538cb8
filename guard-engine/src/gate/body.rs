//! Tells what format a reply's body has, and passes it to that format's reader.

use super::document::{Document, DocumentError};
use super::outlet::{Contexts, Outlet};
use super::plain::Plain;
use super::release::BegunCalls;
use super::stream::Stream;
use super::{Finding, Media};
use crate::detect::Syntax;
use crate::error::{Interrupt, ServerFault};
use crate::prefetch::Prefetch;
use crate::wire::frames::{Framer, Framing};
use crate::wire::json::JsonError;
use crate::wire::sse::BOM;

#[derive(Default)]
pub(super) struct Body {
    format: Format,
    /// Once the body has ended, this tells whether its framing said so. A closed connection alone
    /// could also be a crash.
    end: Option<bool>,
}

#[derive(Default)]
enum Format {
    /// The reply's head has not come.
    #[default]
    Awaited,
    /// Too little has come to tell. Servers mislabel bodies, so the first bytes decide.
    Undecided(Media, Vec<u8>),
    Events(Framer, Box<Stream>),
    Document(Box<Document>),
    Plain(Box<Plain>),
}

impl Body {
    pub(super) fn new(media: Media, contexts: &Contexts) -> Self {
        let format = match media {
            Media::Opaque => Format::Plain(Box::default()),
            Media::Events(Framing::Message) => Format::events(Framing::Message, contexts),
            _ => Format::Undecided(media, Vec::new()),
        };
        Self { format, end: None }
    }

    /// The body of a WebSocket's next reply, or of one that has not begun.
    pub(super) fn successor(&self, contexts: &Contexts) -> Self {
        let Format::Events(framer, stream) = &self.format else { return Self::default() };
        let stream = Box::new(stream.successor(contexts));
        Self { format: Format::Events(Framer::new(framer.framing()), stream), end: self.end }
    }

    /// Takes the next bytes of the body, or one message of a WebSocket.
    #[inline]
    pub(super) fn push(
        &mut self,
        mut bytes: &[u8],
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        match &mut self.format {
            Format::Events(framer, stream) if framer.framing() == Framing::Message => {
                stream.push(bytes, outlet)
            }
            Format::Events(framer, stream) => {
                if framer.tail().len() > Stream::MAX_SMALL_EVENT
                    && let Some(event) = framer.complete_tail(&mut bytes)
                {
                    stream.push_large(event, outlet)?;
                }
                framer.push(bytes, |event| stream.push(event, outlet))?;
                Ok(stream.check_size(framer.tail().len())?)
            }
            Format::Awaited => Ok(()),
            Format::Undecided(media, start) => {
                start.extend_from_slice(bytes);
                let Some(format) = Format::choose(*media, start, outlet.contexts) else {
                    return Ok(());
                };
                let start = std::mem::take(start);
                self.read_again(format, &start, outlet)
            }
            Format::Document(document) => {
                document.push(bytes);
                self.poll(outlet)
            }
            Format::Plain(plain) => plain.push(bytes, outlet),
        }
    }

    pub(super) fn finish(
        &mut self,
        is_framed: bool,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        self.end = Some(is_framed);
        match &mut self.format {
            Format::Awaited => outlet.end(),
            Format::Undecided(_, start) => {
                let start = std::mem::take(start);
                self.read_again(Format::text(Syntax::Plain, outlet.contexts), &start, outlet)
            }
            Format::Events(framer, stream) => {
                if !framer.tail().is_empty() {
                    stream.push(framer.tail(), outlet)?;
                }
                stream.finish(is_framed, outlet)
            }
            Format::Document(document) => {
                document.finish();
                self.poll(outlet)
            }
            Format::Plain(plain) => plain.finish(outlet),
        }
    }

    /// Sends what checks, workers or a reload have let go since the last call.
    pub(super) fn poll(&mut self, outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        match &mut self.format {
            Format::Awaited | Format::Undecided(..) => outlet.barrier().map(drop),
            Format::Events(_, stream) => stream.poll(outlet),
            Format::Document(document) => match document.poll(outlet) {
                Ok(()) => Ok(()),
                Err(DocumentError::Interrupt(interrupt)) => Err(interrupt),
                Err(DocumentError::NotJson(error, bytes)) => self.recover(error, &bytes, outlet),
            },
            Format::Plain(plain) => plain.poll(outlet),
        }
    }

    /// Applies the latest policy to all that has not left.
    pub(super) fn revise(&mut self, contexts: &Contexts) -> Result<(), Interrupt> {
        match &mut self.format {
            Format::Awaited | Format::Undecided(..) => {}
            Format::Events(_, stream) => stream.revise(contexts)?,
            Format::Document(document) => document.revise(),
            Format::Plain(plain) => plain.revise(contexts),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn stream(&self) -> Option<&Stream> {
        match &self.format {
            Format::Events(_, stream) => Some(stream),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn framing(&self) -> Option<Framing> {
        match &self.format {
            Format::Events(framer, _) => Some(framer.framing()),
            Format::Undecided(Media::Events(framing), _) => Some(*framing),
            _ => None,
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(self.format, Format::Awaited)
    }

    /// Whether this is a WebSocket on which nothing of a reply has come.
    pub(super) fn is_between_messages(&self) -> bool {
        self.framing() == Some(Framing::Message) && self.stream().is_some_and(Stream::is_untouched)
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// How much of what has left is binary tensors.
    pub(super) fn binary_length(&self) -> usize {
        if let Format::Document(document) = &self.format { document.binary_length } else { 0 }
    }

    /// Whether something waits that a client could already have used.
    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        match &self.format {
            Format::Events(_, stream) => stream.is_holding(),
            Format::Document(document) => document.is_holding(),
            Format::Plain(plain) => plain.is_holding(),
            Format::Awaited | Format::Undecided(..) => false,
        }
    }

    #[inline]
    pub(super) fn awaits_worker(&self) -> bool {
        match &self.format {
            Format::Events(_, stream) => stream.awaits_worker(),
            Format::Document(document) => document.awaits_worker(),
            _ => false,
        }
    }

    /// The bytes that only the release stage keeps back.
    pub(super) fn backlog(&self) -> usize {
        match &self.format {
            Format::Events(_, stream) => stream.backlog(),
            Format::Plain(plain) => plain.backlog(),
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        match &self.format {
            Format::Events(framer, stream) => framer.tail().len() + stream.memory(),
            Format::Document(document) => document.memory(),
            Format::Plain(plain) => plain.memory(),
            Format::Awaited | Format::Undecided(..) => 0,
        }
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        match &self.format {
            Format::Events(_, stream) => stream.findings().collect(),
            Format::Document(document) => document.findings.clone(),
            Format::Plain(plain) => plain.findings(),
            Format::Awaited | Format::Undecided(..) => Vec::new(),
        }
    }

    /// A document's calls begin when it is previewed, which the release stage knows by itself.
    pub(super) fn begun_calls(&self) -> BegunCalls {
        self.stream().map(Stream::begun_calls).unwrap_or_default()
    }

    /// Gives all bytes so far to the reader of another format.
    fn read_again(
        &mut self,
        format: Format,
        bytes: &[u8],
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        self.format = format;
        let end = self.end.take();
        self.push(bytes, outlet)?;
        end.map_or(Ok(()), |is_framed| self.finish(is_framed, outlet))
    }

    /// Reads a body that is no JSON document as what it is instead.
    fn recover(
        &mut self,
        error: JsonError,
        bytes: &[u8],
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        let contexts = outlet.contexts;
        let judges_calls = [&contexts.first, contexts.latest()]
            .iter()
            .any(|context| context.profile.tools.is_some());
        let format = match error {
            _ if self.end == Some(false) => return Err(ServerFault::Died.into()),
            JsonError::Trailing if starts_with_json_lines(bytes) => {
                Format::events(Framing::Lines, contexts)
            }
            JsonError::TooDeep => return Err(error.into()),
            // A lenient client might find a tool call in it, which nothing has judged.
            _ if judges_calls && starts_with_json_lines(bytes) => return Err(error.into()),
            // It is read as JSON all the same, so that an escape hides nothing from a lenient client.
            _ if bytes.contains(&b'"') => Format::text(Syntax::Json, contexts),
            _ => Format::text(Syntax::Plain, contexts),
        };
        self.read_again(format, bytes, outlet)
    }
}

impl Prefetch for Body {
    #[inline]
    fn prefetch(&self) {
        if let Format::Events(_, stream) = &self.format {
            stream.prefetch();
        }
    }
}

impl Format {
    fn choose(media: Media, start: &[u8], contexts: &Contexts) -> Option<Self> {
        const SSE_STARTS: [&[u8]; 6] = [b"data:", b"event:", b"id:", b"retry:", b": ", b":\n"];
        let first = start.strip_prefix(BOM).unwrap_or(start).trim_ascii_start();
        let is_short = start.len() < 1024;
        if is_short && (first.is_empty() || BOM.starts_with(start)) {
            return None;
        }
        Some(match (media, first.first()) {
            (Media::Events(Framing::Lines), _) => Self::events(Framing::Lines, contexts),
            (_, Some(b'{' | b'[' | b'"')) => {
                Self::Document(Box::new(Document::new(contexts, start.len() - first.len())))
            }
            (Media::Events(Framing::Sse), _) => Self::events(Framing::Sse, contexts),
            _ if SSE_STARTS.iter().any(|field| first.starts_with(field)) => {
                Self::events(Framing::Sse, contexts)
            }
            _ if is_short && SSE_STARTS.iter().any(|field| field.starts_with(first)) => {
                return None;
            }
            _ => Self::text(Syntax::Plain, contexts),
        })
    }

    fn events(framing: Framing, contexts: &Contexts) -> Self {
        Self::Events(Framer::new(framing), Box::new(Stream::new(framing, contexts)))
    }

    fn text(syntax: Syntax, contexts: &Contexts) -> Self {
        Self::Plain(Box::new(Plain::text(syntax, contexts)))
    }
}

/// Whether a JSON value with more after it begins a stream of objects, and not prose such as
/// `[1] Smith`.
fn starts_with_json_lines(bytes: &[u8]) -> bool {
    bytes.strip_prefix(BOM).unwrap_or(bytes).trim_ascii_start().starts_with(b"{")
}
