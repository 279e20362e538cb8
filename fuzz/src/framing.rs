//! Where messages and events end. Each parser gets its input in pieces, and the library whole.

use std::convert::Infallible;
use std::io::{self, BufRead, Read, Write};

use eventsource_stream::Eventsource;
use futures_util::{FutureExt, StreamExt, stream};
use httparse::Status;
use tungstenite::protocol::{Role, WebSocketConfig};
use tungstenite::{Message, WebSocket};

use crate::cut;
use crate::wire::body::{BadChunk, BodyLength, BodyReader};
use crate::wire::frames::{Framer, Framing};
use crate::wire::http::{HeadBuffer, Headers, MAX_HEADERS};
use crate::wire::sse::{BOM, Line, lines};
use crate::wire::websocket::{CLOSE, FrameError, MessageReader, TEXT};

/// Compares the HTTP parser with `httparse`.
pub fn http(data: &[u8]) {
    let (step, input) = cut(data);
    let mut head = HeadBuffer::default();
    let mut taken = 0;
    let mut is_complete = false;
    for piece in input.chunks(step) {
        let mut rest = piece;
        is_complete = matches!(head.fill(&mut rest), Ok(true));
        taken += piece.len() - rest.len();
        if is_complete {
            break;
        }
    }
    let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut slots);
    let Ok(status) = request.parse(input) else { return };
    assert_eq!(status, if is_complete { Status::Complete(taken) } else { Status::Partial });
    if !is_complete {
        return;
    }
    let headers = Headers(request.headers);
    let rest = &input[taken..];
    let count = |name| headers.values(name).count();
    let Ok(length) = headers.body_length(request.version == Some(1)) else { return };
    assert_eq!(count("content-length") + count("transfer-encoding"), usize::from(length.is_some()));
    let Some(length) = length else { return };
    let ours = body(length, rest, step);
    assert_eq!(ours, body(length, rest, usize::MAX));
    match (length, ours) {
        (BodyLength::Exactly(length), Ok(Some((content, _)))) => {
            assert_eq!(content, rest[..length as usize])
        }
        // Each takes some chunk headers that the other does not, but they never differ on one.
        (BodyLength::Chunked, Ok(Some(ours))) => {
            assert!(dechunk(rest).is_none_or(|theirs| theirs == ours))
        }
        _ => {}
    }
}

/// Compares the SSE parser with `eventsource-stream`.
pub fn sse(data: &[u8]) {
    let (step, input) = cut(data);
    let mut ours = Vec::new();
    for (number, event) in frames(Framing::Sse, input, step).iter().enumerate() {
        let values = lines(event, number == 0).filter_map(|line| match line {
            Line::Data(value) => Some(&event[value]),
            Line::Other(_) => None,
        });
        let values: Vec<_> = values.collect();
        if !values.is_empty() {
            ours.push(values.join(&b'\n'));
        }
    }
    // The library panics at a BOM, wants UTF-8, and waits for what follows a last CR.
    let text = input.strip_prefix(BOM).unwrap_or(input);
    if text.starts_with(BOM) || str::from_utf8(text).is_err() {
        return;
    }
    let events = stream::iter([text, b":"].map(Ok::<_, Infallible>)).eventsource();
    let events = events.map(|event| event.unwrap().data.into_bytes());
    assert_eq!(Some(ours), events.collect().now_or_never());
}

/// Compares the NDJSON framer with the standard library's lines.
pub fn ndjson(data: &[u8]) {
    let (step, input) = cut(data);
    let without_end = |line: &Vec<u8>| line[..line.len() - 1].to_vec();
    let ours: Vec<_> = frames(Framing::Lines, input, step).iter().map(without_end).collect();
    // A NUL ends a value too. The last line is the unfinished one.
    let text: Vec<_> = input.iter().map(|&byte| if byte == 0 { b'\n' } else { byte }).collect();
    let mut theirs: Vec<_> = BufRead::split(text.chain(&b"\n"[..]), b'\n').flatten().collect();
    theirs.pop();
    assert_eq!(ours, theirs);
}

/// Compares the WebSocket reader with `tungstenite`, until that stops at bad UTF-8 or a bad close
/// code.
pub fn websocket(data: &[u8]) {
    let (step, input) = cut(data);
    let (ours, end) = messages(input, step);
    assert_eq!((ours.clone(), end), messages(input, usize::MAX));
    let config = WebSocketConfig::default()
        .accept_unmasked_frames(true)
        .read_buffer_size(512)
        .max_frame_size(Some(MAX_MESSAGE_BYTES))
        .max_message_size(Some(MAX_MESSAGE_BYTES));
    let mut library = WebSocket::from_raw_socket(ReadOnlySocket(input), Role::Server, Some(config));
    let mut ours = ours.into_iter();
    loop {
        let (opcode, payload) = match library.read() {
            Ok(Message::Text(text)) => (TEXT, text.into()),
            Ok(Message::Binary(bytes)) => (2, bytes),
            Ok(Message::Ping(bytes)) => (9, bytes),
            Ok(Message::Pong(bytes)) => (10, bytes),
            Ok(Message::Close(_)) => return assert_eq!(ours.next().unwrap()[0], CLOSE),
            Err(tungstenite::Error::Io(_)) => return assert_eq!(ours.next(), None),
            _ => return,
        };
        assert_eq!(ours.next(), Some([&[opcode], &payload[..]].concat()));
    }
}

/// Returns the content and its length on the wire, once the body is complete.
fn body(
    length: BodyLength,
    input: &[u8],
    step: usize,
) -> Result<Option<(Vec<u8>, usize)>, BadChunk> {
    let mut reader = BodyReader::new(length);
    let mut content = Vec::new();
    let mut taken = 0;
    for piece in input.chunks(step) {
        let mut rest = piece;
        while let Some(bytes) = reader.next(&mut rest)? {
            content.extend_from_slice(bytes);
        }
        taken += piece.len() - rest.len();
    }
    Ok(reader.is_done().then_some((content, taken)))
}

fn dechunk(input: &[u8]) -> Option<(Vec<u8>, usize)> {
    let mut content = Vec::new();
    let mut at = 0;
    loop {
        let Ok(Status::Complete((header, size))) = httparse::parse_chunk_size(&input[at..]) else {
            return None;
        };
        at += header;
        if size == 0 {
            let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let Ok(Status::Complete((trailers, _))) =
                httparse::parse_headers(&input[at..], &mut slots)
            else {
                return None;
            };
            return Some((content, at + trailers));
        }
        content.extend_from_slice(&input[at..][..size as usize]);
        at += size as usize + 2;
    }
}

/// Splits the input into events, and asserts that no byte is lost.
fn frames(framing: Framing, input: &[u8], step: usize) -> Vec<Vec<u8>> {
    let mut framer = Framer::new(framing);
    let mut events = Vec::new();
    for piece in input.chunks(step) {
        let Ok(()) = framer.push(piece, |event| {
            events.push(event.to_vec());
            Ok::<_, Infallible>(())
        });
    }
    assert_eq!([&events.concat(), framer.tail()].concat(), input);
    events
}

fn messages(input: &[u8], step: usize) -> (Vec<Vec<u8>>, Option<FrameError>) {
    let mut reader = MessageReader::new(MAX_MESSAGE_BYTES as u64);
    let mut all = Vec::new();
    for piece in input.chunks(step) {
        reader.push(piece);
        while let Some(message) = reader.next().transpose() {
            match message {
                Ok(message) => all.push(message.bytes.to_vec()),
                Err(error) => return (all, Some(error)),
            }
        }
    }
    (all, None)
}

/// A connection that has no more for now once its bytes are read, and drops what is written.
struct ReadOnlySocket<'a>(&'a [u8]);

impl Read for ReadOnlySocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }
}

impl Write for ReadOnlySocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const MAX_MESSAGE_BYTES: usize = 1000;
