//! One request of a gRPC call, its replies, and the exchange that judges both.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::BytesMut;

use super::framing::Decoded;
use crate::dialect::{KserveMessage, ProtobufError};
use crate::error::{Interrupt, ServerFault, Stop};
use crate::exchange::{Ending, Exchange, Header, Output, ResponseHead};
use crate::session::http2::messages::Outputs;

pub(super) struct Turn {
    pub(super) exchange: Exchange,
    /// The request waits here while the exchange judges it.
    request: Option<Decoded>,
    /// The client and the server know the request by these ids.
    client_id: String,
    pub(super) server_id: Option<String>,
    /// The client has asked to be told of the last reply, even by an empty one.
    wants_final_reply: bool,
    replies: Replies,
    /// How many replies have come.
    pub(super) count: u64,
    /// The server marks its last reply.
    pub(super) is_marked: bool,
}

/// The replies that the exchange has been shown, and has not released.
enum Replies {
    /// The one reply of `ModelInfer` comes with as much of its document as has been released.
    Document(Option<Box<Decoded>>, Vec<u8>),
    Events {
        waiting: VecDeque<Event>,
        memory: usize,
        /// The last reply ends the request for its client, so it waits for the last verdict.
        last: BytesMut,
    },
}

struct Event {
    number: u64,
    shown: Vec<u8>,
    reply: Decoded,
    is_last: bool,
}

/// What a turn has come to.
pub(super) enum Progress {
    /// Its request may go to the server.
    Judged(Box<Decoded>),
    Complete,
    Stopped(Stop),
    Reset,
}

impl Turn {
    /// Without a request, the exchange has been refused already.
    pub(super) fn new(exchange: Exchange, request: Option<Decoded>, is_streamed: bool) -> Self {
        let replies = match is_streamed {
            true => Replies::Events { waiting: VecDeque::new(), memory: 0, last: BytesMut::new() },
            false => Replies::Document(None, Vec::new()),
        };
        Self {
            exchange,
            client_id: request.as_ref().map(|it| it.message.id().to_owned()).unwrap_or_default(),
            request,
            server_id: None,
            wants_final_reply: true,
            replies,
            count: 0,
            is_marked: false,
        }
    }

    /// Makes the request one whose replies can be told from all others, and whose end is marked.
    /// A client could otherwise have two replies interleaved, so that no pattern would match.
    pub(super) fn single_out(&mut self, request: &mut KserveMessage, is_id_taken: bool) {
        if is_id_taken {
            request.set_id(&format!("streamguard-{}", self.exchange.id()));
        }
        self.wants_final_reply = request.ask_for_final_reply();
    }

    /// Shows the exchange a reply. Returns whether that is the last one.
    pub(super) fn read_reply(
        &mut self,
        mut reply: Decoded,
        now: Instant,
    ) -> Result<bool, ServerFault> {
        self.begin_reply(now);
        self.count += 1;
        let message = &mut reply.message;
        let Replies::Events { waiting, memory, .. } = &mut self.replies else {
            if self.count > 1 {
                return Err(ServerFault::UnknownId);
            }
            self.exchange.handle_response_body(&message.to_document()?, now);
            self.replies = Replies::Document(Some(Box::new(reply)), Vec::new());
            return Ok(false);
        };
        // Triton does not mark an error that has kept a request from running.
        let is_last = message.is_final().unwrap_or(!message.error().is_empty());
        self.is_marked |= message.is_final().is_some();
        if is_last && message.is_empty() && !self.wants_final_reply && self.count > 1 {
            return Ok(true);
        }
        message.set_id(&self.client_id);
        let shown = message.to_event(self.count)?;
        self.exchange.handle_response_body(&shown, now);
        let event = Event { number: self.count, shown, reply, is_last };
        *memory += event.size();
        waiting.push_back(event);
        Ok(is_last)
    }

    pub(super) fn end_reply(&mut self, now: Instant) {
        self.begin_reply(now);
        self.exchange.handle_response_end(now);
    }

    /// Moves the replies that the exchange has released to `outputs`.
    pub(super) fn poll(&mut self, outputs: &mut Outputs) -> Option<Progress> {
        let fault = |error: ProtobufError| Stop::from(Interrupt::from(error));
        self.try_poll(outputs).unwrap_or_else(|error| Some(Progress::Stopped(fault(error))))
    }

    pub(super) fn memory(&self) -> usize {
        let size = |decoded: Option<&Decoded>| decoded.map_or(0, |it| it.message.size);
        size(self.request.as_ref())
            + match &self.replies {
                Replies::Document(reply, released) => size(reply.as_deref()) + released.len(),
                Replies::Events { memory, .. } => *memory,
            }
    }

    fn begin_reply(&mut self, now: Instant) {
        if self.count == 0 {
            let value: &[u8] = match self.replies {
                Replies::Document(..) => b"application/json",
                Replies::Events { .. } => b"application/x-ndjson",
            };
            let headers = [Header { name: "content-type", value }];
            self.exchange.handle_response_head(ResponseHead::new(200, &headers), now);
        }
    }

    fn try_poll(&mut self, outputs: &mut Outputs) -> Result<Option<Progress>, ProtobufError> {
        while let Some(output) = self.exchange.poll() {
            match output {
                Output::RequestBody(document) => {
                    if let Some(mut request) = self.request.take() {
                        request.message.follow_document(document.into())?;
                        return Ok(Some(Progress::Judged(Box::new(request))));
                    }
                }
                Output::ResponseBody(bytes) => {
                    self.replies.release(bytes, &mut outputs.reply.body)?
                }
                Output::Record(record) => outputs.records.push(record),
                Output::End(Ending::Reset) => return Ok(Some(Progress::Reset)),
                Output::End(_) => {
                    if let Some(stop) = self.exchange.take_stop() {
                        return Ok(Some(Progress::Stopped(stop)));
                    }
                    self.replies.complete(&mut outputs.reply.body)?;
                    return Ok(Some(Progress::Complete));
                }
                // The call has one head and one end on each side, whatever its turns are.
                _ => {}
            }
        }
        Ok(None)
    }

    /// Drops its replies, and with them the reason for which its exchange has been stopped.
    pub(super) fn forget(&mut self) {
        self.exchange.take_stop();
        match &mut self.replies {
            Replies::Document(reply, _) => *reply = None,
            Replies::Events { last, .. } => last.clear(),
        }
    }
}

impl Replies {
    fn release(&mut self, bytes: &[u8], out: &mut BytesMut) -> Result<(), ProtobufError> {
        let (waiting, memory, last) = match self {
            Self::Events { waiting, memory, last } => (waiting, memory, last),
            Self::Document(_, released) => {
                released.extend_from_slice(bytes);
                return Ok(());
            }
        };
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let number = KserveMessage::number_of(line).ok_or(ProtobufError::Malformed)?;
            // The exchange has dropped those before it.
            while let Some(mut event) = waiting.pop_front_if(|event| event.number <= number) {
                *memory -= event.size();
                if event.number == number {
                    if event.shown != line {
                        event.reply.message.follow_event(line)?;
                    }
                    event.reply.write(if event.is_last { last } else { out });
                }
            }
        }
        Ok(())
    }

    fn complete(&mut self, out: &mut BytesMut) -> Result<(), ProtobufError> {
        match self {
            Self::Events { last, .. } => out.extend_from_slice(last),
            Self::Document(reply, released) => {
                if let Some(mut reply) = reply.take() {
                    reply.message.follow_document(std::mem::take(released).into())?;
                    reply.write(out);
                }
            }
        }
        Ok(())
    }
}

impl Event {
    fn size(&self) -> usize {
        self.shown.len() + self.reply.message.size
    }
}
