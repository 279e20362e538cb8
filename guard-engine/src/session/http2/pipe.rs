//! What `h2` takes for a socket: two buffers, which the session fills and empties.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::prefetch::{self, Prefetch};
use crate::session::send_buffer::SendBuffer;

/// The session's end of one connection.
pub(super) struct Pipe {
    pub(super) socket: Socket,
    /// This has the connection polled.
    pub(super) waker: Waker,
    /// Streams have given `h2` this much that it has yet to write.
    pub(super) unwritten: usize,
    /// A stream has more to send than there was room for.
    pub(super) is_awaited: bool,
}

#[derive(Clone, Default)]
pub(super) struct Socket(Arc<Mutex<Buffers>>);

#[derive(Default)]
struct Buffers {
    received: VecDeque<u8>,
    written: Vec<u8>,
}

impl Pipe {
    pub(super) fn new(waker: Waker) -> Self {
        Self { socket: Socket::default(), waker, unwritten: 0, is_awaited: false }
    }

    #[inline]
    pub(super) fn receive(&mut self, bytes: &[u8]) {
        self.socket.0.lock().received.extend(bytes);
        self.waker.wake_by_ref();
    }

    pub(super) fn unread(&self) -> usize {
        self.socket.0.lock().received.len()
    }

    /// Call this after each poll of the connection.
    #[inline]
    pub(super) fn flush(&mut self, out: &mut SendBuffer) {
        let Buffers { received, written } = &mut *self.socket.0.lock();
        out.bytes.append(written);
        self.unwritten = 0;
        if written.capacity().max(received.capacity()) > KEPT && received.is_empty() {
            (*received, *written) = Default::default();
        }
    }

    /// How much of large bodies may be written now. The rest waits with its stream, so that it
    /// does not stand before the tokens of others.
    #[inline]
    pub(super) fn room(&self, out: &SendBuffer) -> usize {
        MAX_QUEUED.saturating_sub(out.len() + self.unwritten)
    }

    #[inline]
    pub(super) fn has_found_room(&mut self, out: &SendBuffer) -> bool {
        let has_found = self.is_awaited && self.room(out) > 0;
        self.is_awaited &= !has_found;
        has_found
    }
}

impl Prefetch for Pipe {
    #[inline]
    fn prefetch(&self) {
        self.waker.prefetch();
        prefetch::whole(&*self.socket.0);
    }
}

impl AsyncRead for Socket {
    /// It keeps no waker, since [`Pipe::receive`] has its own.
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let received = &mut self.0.lock().received;
        if received.is_empty() {
            return Poll::Pending;
        }
        let space = buffer.initialize_unfilled_to(received.len().min(buffer.remaining()));
        Poll::Ready(received.read(space).map(|length| buffer.advance(length)))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.lock().written.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

const MAX_QUEUED: usize = 128 * 1024;
/// A larger buffer is not kept for its next use.
const KEPT: usize = 8 * 1024;
