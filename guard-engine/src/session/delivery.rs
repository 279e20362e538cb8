//! Frames what the gate releases. The head waits for the first content, so that a refusal before
//! then is a real status.

use std::time::{Duration, Instant};

use super::record::Traffic;
use super::summary::RequestInfo;
use crate::wire::body::{self, BodyLength};
use crate::wire::buffer::recycle;
use crate::wire::http;

pub(super) struct Delivery {
    /// From the gate, not yet framed.
    pub(super) released: Vec<u8>,
    state: State,
    /// When the head came or, after that, when the client was last sent anything.
    pub(super) last_at: Instant,
}

enum State {
    Withheld {
        status: u16,
        head: Vec<u8>,
        /// The length that the client will be told, if the gate cannot change it.
        length: Option<u64>,
    },
    Begun(BodyLength),
}

/// What becomes of the client's connection after a reply.
pub(super) enum Ending {
    KeepAlive,
    Close,
    Reset,
}

/// Where a delivery writes, and what it has to know for that.
pub(super) struct Sink<'a> {
    pub(super) request: &'a RequestInfo,
    pub(super) traffic: &'a mut Traffic,
    pub(super) now: Instant,
    pub(super) out: &'a mut Vec<u8>,
}

impl Delivery {
    pub(super) fn new(status: u16, head: Vec<u8>, length: Option<u64>, now: Instant) -> Self {
        Self { released: Vec::new(), state: State::Withheld { status, head, length }, last_at: now }
    }

    /// Sends what has been released, after the head if that still waits.
    #[inline]
    pub(super) fn send(&mut self, sink: &mut Sink<'_>) -> BodyLength {
        let framing = self.send_head(None, sink);
        if !self.released.is_empty() {
            sink.traffic.released += self.released.len() as u64;
            sink.traffic.first_release_at.get_or_insert(sink.now);
            write(framing, &self.released, sink.out);
            recycle(&mut self.released);
        }
        self.last_at = sink.now;
        framing
    }

    /// Ends the body. If none of it has left, and it `is_whole`, the client is told its length.
    pub(super) fn send_last(&mut self, is_whole: bool, sink: &mut Sink<'_>) -> Ending {
        self.send_head(is_whole.then_some(self.released.len() as u64), sink);
        match self.send(sink) {
            BodyLength::UntilClose => return Ending::Close,
            BodyLength::Chunked => body::write_chunk(&[], sink.out),
            BodyLength::Exactly(_) => {}
        }
        if sink.request.keeps_alive { Ending::KeepAlive } else { Ending::Close }
    }

    /// Sends bytes of the guard's own, which do not count as released.
    pub(super) fn send_own(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> BodyLength {
        let framing = self.send(sink);
        if !bytes.is_empty() {
            write(framing, bytes, sink.out);
        }
        framing
    }

    /// Does nothing once the head has left.
    pub(super) fn add_header(&mut self, name: &str, value: &str) {
        if let State::Withheld { head, .. } = &mut self.state {
            http::write_header(name, value, head);
        }
    }

    pub(super) fn has_head_left(&self) -> bool {
        matches!(self.state, State::Begun(_))
    }

    #[inline]
    fn send_head(&mut self, whole: Option<u64>, sink: &mut Sink<'_>) -> BodyLength {
        let (status, head, length) = match &self.state {
            State::Begun(framing) => return *framing,
            State::Withheld { status, head, length } => (*status, head, *length),
        };
        let open_ended =
            if sink.request.is_http_11 { BodyLength::Chunked } else { BodyLength::UntilClose };
        let framing = whole.or(length).map_or(open_ended, BodyLength::Exactly);
        sink.out.extend_from_slice(head);
        end_head(sink.request, Some(framing), sink.out);
        sink.traffic.status = Some(status);
        self.state = State::Begun(framing);
        framing
    }
}

pub(super) fn end_head(request: &RequestInfo, framing: Option<BodyLength>, out: &mut Vec<u8>) {
    if let Some(framing) = framing {
        http::write_body_length(framing, out);
    }
    if !request.keeps_alive || framing == Some(BodyLength::UntilClose) {
        http::write_header("Connection", "close", out);
    } else if !request.is_http_11 {
        http::write_header("Connection", "keep-alive", out);
    }
    out.extend_from_slice(b"\r\n");
}

#[inline]
fn write(framing: BodyLength, bytes: &[u8], out: &mut Vec<u8>) {
    match framing {
        BodyLength::Chunked => body::write_chunk(bytes, out),
        _ => out.extend_from_slice(bytes),
    }
}

/// How long a stream's head waits: long enough for a first token that is already on its way, and
/// too short to be felt.
pub(super) const HEAD_WAIT: Duration = Duration::from_millis(200);
