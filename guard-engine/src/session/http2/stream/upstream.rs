//! A stream's end at the server.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::client::ResponseFuture;
use h2::{Reason, SendStream};
use http::header::{HOST, HeaderValue, TE};
use http::request::Parts;
use http::{Request, Uri};

use super::Peers;
use crate::exchange::ServerEnd;
use crate::session::http2::flow::{self, Inflow, Sent};
use crate::session::http2::messages::{End, Head, Outgoing, Part};
use crate::session::http2::server::{Server, Unprocessed};

pub(super) struct Upstream {
    /// This has the method and the target, until the request is sent.
    unsent: Option<Box<Request<()>>>,
    takes_trailers: bool,
    is_remote: bool,
    /// It stays after the request's end, so that the stream can still be reset.
    stream: Option<SendStream<Bytes>>,
    is_sent: bool,
    head: Option<ResponseFuture>,
    pub(super) body: Inflow,
}

impl Upstream {
    pub(super) fn new(head: &Parts, remote: Option<&str>) -> Self {
        let readdressed = |authority| {
            let target = head.uri.path_and_query()?.clone();
            Uri::builder().scheme("https").authority(authority).path_and_query(target).build().ok()
        };
        let mut request = Request::new(());
        *request.method_mut() = head.method.clone();
        *request.uri_mut() = remote.and_then(readdressed).unwrap_or_else(|| head.uri.clone());
        Self {
            unsent: Some(Box::new(request)),
            takes_trailers: head.headers.contains_key(TE),
            is_remote: remote.is_some(),
            stream: None,
            is_sent: false,
            head: None,
            body: Inflow::default(),
        }
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        request: &mut Outgoing,
        peers: &mut Peers<'_>,
        task: &mut Context<'_>,
    ) -> Result<(), Unprocessed> {
        if matches!(request.end, Some(End::Reset(_))) {
            self.cancel();
        } else if let Some(head) = request.head.take() {
            let is_whole =
                request.body.is_empty() && matches!(request.end, Some(End::Complete(None)));
            self.open(head, is_whole, peers)?;
            // The reply is heard of only once it has been asked for.
            task.waker().wake_by_ref();
        }
        if self.is_sent {
            if request.end.is_some() || request.body.capacity() > 0 {
                *request = Outgoing::default();
            }
        } else if let Some(stream) = &mut self.stream {
            let socket = (&mut peers.server.pipe, &peers.outbox.to_server);
            self.is_sent = flow::send(request, stream, socket, task) == Sent::All;
        }
        Ok(())
    }

    /// Resets the stream, which is what stops generation.
    pub(super) fn cancel(&mut self) {
        if let Some(mut stream) = self.stream.take() {
            stream.send_reset(Reason::CANCEL);
        }
        self.unsent = None;
        self.is_sent = true;
        self.head = None;
        self.body = Inflow::default();
    }

    /// Gives the next part of the reply.
    #[inline]
    pub(super) fn next(
        &mut self,
        server: &Server,
        task: &mut Context<'_>,
    ) -> Option<Result<Part, Unprocessed>> {
        let failed = Part::Failed(server.end.unwrap_or(ServerEnd::Broken));
        let Some(head) = &mut self.head else {
            return Some(Ok(self.body.next(task)?.unwrap_or(failed)));
        };
        let Poll::Ready(response) = Pin::new(head).poll(task) else { return None };
        self.head = None;
        Some(match response {
            Ok(response) => {
                let (head, body) = response.into_parts();
                self.body = Inflow::new(body);
                Ok(Part::Head(Head { status: head.status, headers: head.headers }))
            }
            Err(error) if is_unprocessed(&error) => Err(Unprocessed),
            Err(_) => Ok(failed),
        })
    }

    fn open(
        &mut self,
        head: Head,
        is_whole: bool,
        peers: &mut Peers<'_>,
    ) -> Result<(), Unprocessed> {
        let Some(mut request) = self.unsent.take() else { return Ok(()) };
        let headers = request.headers_mut();
        *headers = head.headers;
        if self.takes_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        // The target names that server already.
        if self.is_remote {
            headers.remove(HOST);
        }
        let (head, stream) = peers.server.open(*request, is_whole, peers.outbox)?;
        self.head = Some(head);
        self.stream = Some(stream);
        self.is_sent = is_whole;
        Ok(())
    }
}

/// See RFC 9113, section 8.7.
fn is_unprocessed(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}
