//! A stream's end at the client.

use std::task::Context;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::header::EXPECT;
use http::request::Parts;
use http::{Response, StatusCode};

use super::Peers;
use crate::session::http2::flow::{self, Inflow, Sent};
use crate::session::http2::messages::{End, Head, Outgoing};

pub(super) struct Downstream {
    pub(super) body: Inflow,
    reply: Reply,
}

enum Reply {
    Awaited(SendResponse<Bytes>),
    Begun(SendStream<Bytes>),
    Sent,
}

impl Downstream {
    /// Unless it `may_continue`, a client that asks before it sends its body is not told to.
    pub(super) fn new(
        head: &Parts,
        body: RecvStream,
        mut responder: SendResponse<Bytes>,
        may_continue: bool,
    ) -> Self {
        if head.headers.contains_key(EXPECT) && may_continue && !body.is_end_stream() {
            let head = Head { status: StatusCode::CONTINUE, ..Head::default() };
            let _is_reset = responder.send_informational(response(head));
        }
        Self { body: Inflow::new(body), reply: Reply::Awaited(responder) }
    }

    #[inline]
    pub(super) fn is_reset(&mut self, task: &mut Context<'_>) -> bool {
        match &mut self.reply {
            Reply::Awaited(responder) => responder.poll_reset(task).is_ready(),
            Reply::Begun(stream) => stream.poll_reset(task).is_ready(),
            Reply::Sent => false,
        }
    }

    pub(super) fn reset(&mut self, reason: Reason) {
        match std::mem::replace(&mut self.reply, Reply::Sent) {
            Reply::Awaited(mut responder) => responder.send_reset(reason),
            Reply::Begun(mut stream) => stream.send_reset(reason),
            Reply::Sent => {}
        }
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        reply: &mut Outgoing,
        peers: &mut Peers<'_>,
        task: &mut Context<'_>,
    ) -> Sent {
        if matches!(self.reply, Reply::Awaited(_)) {
            self.send_head(reply, peers, task);
        }
        let sent = match &mut self.reply {
            Reply::Awaited(_) => return Sent::SoFar,
            Reply::Begun(stream) => {
                flow::send(reply, stream, (peers.client, &peers.outbox.to_client), task)
            }
            Reply::Sent => Sent::All,
        };
        if sent == Sent::All {
            *self = Self { body: Inflow::default(), reply: Reply::Sent };
        }
        sent
    }

    fn send_head(&mut self, reply: &mut Outgoing, peers: &mut Peers<'_>, task: &mut Context<'_>) {
        let Reply::Awaited(responder) = &mut self.reply else { return };
        match (reply.head.take(), &reply.end) {
            (Some(head), end) => {
                let is_whole = reply.body.is_empty() && matches!(end, Some(End::Complete(None)));
                let stream = responder.send_response(response(head), is_whole).ok();
                self.reply = stream.filter(|_| !is_whole).map_or(Reply::Sent, Reply::Begun);
                // A reset must wait for the head too.
                peers.client.unwritten += 1;
                // From now on a reset is heard through the new handle.
                task.waker().wake_by_ref();
            }
            (None, Some(End::Reset(reason) | End::Truncated(reason))) => self.reset(*reason),
            (None, _) => {}
        }
    }
}

fn response(Head { status, headers }: Head) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}
