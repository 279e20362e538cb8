//! The server's connection, on which the guard is an HTTP/2 client.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{Builder, Connection, ResponseFuture, SendRequest};
use http::Request;

use super::flow::{CONNECTION_WINDOW, MAX_HEADER_LIST, STREAM_WINDOW};
use super::pipe::{Pipe, Socket};
use crate::exchange::ServerEnd;
use crate::policy::Policy;
use crate::session::outbox::Outbox;

pub(super) struct Server {
    connection: Option<(Connection<Socket, Bytes>, SendRequest<Bytes>)>,
    pub(super) pipe: Pipe,
    remembered_resets: usize,
    /// How the last connection has ended, which is why its streams fail.
    pub(super) end: Option<ServerEnd>,
    /// It has sent its settings, on this connection or an earlier one.
    has_answered: bool,
    /// It has sent GOAWAY, and takes no more streams on this connection.
    is_going_away: bool,
}

/// The server has not seen the request, so its client may safely send it again.
pub(super) struct Unprocessed;

impl Server {
    pub(super) fn new(waker: Waker, policy: &Policy) -> Self {
        Self {
            connection: None,
            pipe: Pipe::new(waker),
            remembered_resets: 2 * policy.http2.streams,
            end: None,
            has_answered: false,
            is_going_away: false,
        }
    }

    pub(super) fn connect(&mut self, outbox: &mut Outbox) {
        self.pipe = Pipe::new(self.pipe.waker.clone());
        let handshake = Builder::new()
            .enable_push(false)
            // No stream is opened before the server has said how many it takes.
            .initial_max_send_streams(0)
            .max_header_list_size(MAX_HEADER_LIST)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_concurrent_reset_streams(self.remembered_resets)
            .reset_stream_duration(Duration::MAX)
            .handshake(self.pipe.socket.clone());
        // It only writes, and the pipe takes all.
        if let Poll::Ready(Ok((requests, connection))) =
            pin!(handshake).poll(&mut Context::from_waker(Waker::noop()))
        {
            self.connection = Some((connection, requests));
            self.is_going_away = false;
            self.pipe.waker.wake_by_ref();
            outbox.connect();
        }
    }

    /// Dropping the connection wakes each of its streams, with an error.
    pub(super) fn disconnect(&mut self, end: ServerEnd) {
        self.connection = None;
        self.end = Some(end);
        self.pipe.waker.wake_by_ref();
    }

    /// Reads what has come and writes what is ready.
    #[inline]
    pub(super) fn poll(&mut self, outbox: &mut Outbox) {
        let Some((connection, requests)) = &mut self.connection else {
            self.pipe.unwritten = 0;
            return;
        };
        let context = &mut Context::from_waker(&self.pipe.waker);
        let has_ended = Pin::new(&mut *connection).poll(context).is_ready();
        if (!self.has_answered || self.end.is_some())
            && connection.max_concurrent_send_streams() > 0
        {
            self.has_answered = true;
            self.end = None;
        }
        self.is_going_away |= matches!(requests.poll_ready(context), Poll::Ready(Err(_)));
        self.pipe.flush(&mut outbox.to_server);
        if has_ended {
            outbox.reset_server();
            self.disconnect(ServerEnd::Broken);
        }
    }

    pub(super) fn open(
        &mut self,
        request: Request<()>,
        is_whole: bool,
        outbox: &mut Outbox,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), Unprocessed> {
        if self.connection.is_none() {
            self.connect(outbox);
        }
        let (_, requests) = self.connection.as_ref().ok_or(Unprocessed)?;
        // A handle takes no second request while its first waits for a free stream.
        requests.clone().send_request(request, is_whole).map_err(|_| Unprocessed)
    }

    /// How many streams a client may be offered, or `None` while that is not known. A server that
    /// cannot be reached sets no limit, so that each request can be told why it fails.
    pub(super) fn max_streams(&self) -> Option<usize> {
        match &self.connection {
            Some((connection, _)) => {
                Some(connection.max_concurrent_send_streams()).filter(|&count| count > 0)
            }
            None => (!self.lacks_http2()).then_some(usize::MAX),
        }
    }

    pub(super) fn lacks_http2(&self) -> bool {
        !self.has_answered && matches!(self.end, Some(ServerEnd::Closed | ServerEnd::Broken))
    }

    #[inline]
    pub(super) fn is_leaving(&self) -> bool {
        self.has_answered && (self.is_going_away || self.connection.is_none())
    }
}
