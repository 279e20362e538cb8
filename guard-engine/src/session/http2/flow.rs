//! Flow control: each body moves only as fast as the peer at its other end takes it.
//!
//! What `h2` has received is always taken from it at once, so that all of it counts against the
//! budget. A sender is slowed by not widening its stream's window.

use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};

use super::messages::{End, Outgoing, Part};
use super::pipe::Pipe;
use crate::session::send_buffer::SendBuffer;
use crate::wire::http::MAX_HEAD;

pub(super) const STREAM_WINDOW: u32 = 256 * 1024;
/// This is wider than the windows of all streams together, so none takes any from another.
pub(super) const CONNECTION_WINDOW: u32 = i32::MAX as u32;
/// `h2` refuses more than this by itself. Up to here, the guard can say why it refuses.
pub(super) const MAX_HEADER_LIST: u32 = 2 * MAX_HEAD as u32;

/// A body that is being received.
#[derive(Default)]
pub(super) struct Inflow {
    /// It is absent before the head and after the end.
    stream: Option<RecvStream>,
    /// The sender's window is narrower by this much.
    taken: usize,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Sent {
    /// All that there is so far has been sent, or will be without the peer's help.
    SoFar,
    /// The peer's window is shut.
    Blocked,
    /// The stream takes no more.
    All,
}

impl Inflow {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self { stream: Some(stream), taken: 0 }
    }

    #[inline]
    pub(super) fn next(&mut self, context: &mut Context<'_>) -> Option<Result<Part, h2::Error>> {
        let stream = self.stream.as_mut()?;
        let last = match stream.poll_data(context) {
            Poll::Pending => return None,
            Poll::Ready(Some(Ok(bytes))) => {
                self.taken += bytes.len();
                return Some(Ok(Part::Body(bytes)));
            }
            Poll::Ready(Some(Err(error))) => Err(error),
            Poll::Ready(None) => match stream.poll_trailers(context) {
                Poll::Pending => return None,
                Poll::Ready(trailers) => trailers.map(Part::End),
            },
        };
        self.stream = None;
        Some(last)
    }

    /// Lets the sender go on. A few bytes are not worth a lock.
    #[inline]
    pub(super) fn widen_window(&mut self) {
        if let Some(stream) = self.stream.as_mut().filter(|_| self.taken >= SMALL) {
            let _is_closed =
                stream.flow_control().release_capacity(std::mem::take(&mut self.taken));
        }
    }
}

/// Sends as much of a message's body and end as the peer's window and the socket's buffer take.
#[inline]
pub(super) fn send(
    message: &mut Outgoing,
    stream: &mut SendStream<Bytes>,
    (pipe, queued): (&mut Pipe, &SendBuffer),
    context: &mut Context<'_>,
) -> Sent {
    let sent = send_body(message, stream, (pipe, queued), context);
    match message.end.take() {
        _ if sent == Sent::All => {}
        Some(End::Complete(trailers)) if message.body.is_empty() => {
            let _is_closed = match trailers {
                Some(trailers) => stream.send_trailers(trailers),
                None => stream.send_data(Bytes::new(), true),
            };
        }
        // A reset drops what `h2` has not written yet, so that goes first.
        end @ Some(End::Reset(_) | End::Truncated(_)) if pipe.unwritten > 0 => {
            message.end = end;
            pipe.waker.wake_by_ref();
            context.waker().wake_by_ref();
            return sent;
        }
        Some(End::Truncated(reason)) if message.body.is_empty() => stream.send_reset(reason),
        Some(End::Reset(reason)) => stream.send_reset(reason),
        end => {
            message.end = end;
            return sent;
        }
    }
    *message = Outgoing::default();
    Sent::All
}

#[inline]
fn send_body(
    message: &mut Outgoing,
    stream: &mut SendStream<Bytes>,
    (pipe, queued): (&mut Pipe, &SendBuffer),
    context: &mut Context<'_>,
) -> Sent {
    let body = &mut message.body;
    while !body.is_empty() {
        let wanted =
            if body.len() < SMALL { body.len() } else { body.len().min(pipe.room(queued)) };
        if wanted == 0 {
            pipe.is_awaited = true;
            return Sent::SoFar;
        }
        stream.reserve_capacity(wanted);
        let length = wanted.min(stream.capacity());
        if length == 0 {
            match stream.poll_capacity(context) {
                Poll::Pending => return Sent::Blocked,
                Poll::Ready(Some(Ok(_))) => continue,
                Poll::Ready(_) => return Sent::All,
            }
        }
        let piece = body.split_to(length).freeze();
        let is_last = body.is_empty() && matches!(message.end, Some(End::Complete(None)));
        pipe.unwritten += length;
        if stream.send_data(piece, is_last).is_err() || is_last {
            return Sent::All;
        }
        if body.is_empty() && length + body.capacity() >= SMALL {
            *body = BytesMut::new();
        }
    }
    Sent::SoFar
}

/// A token's event is smaller than this, and never waits behind another stream's large body.
const SMALL: usize = 4096;
