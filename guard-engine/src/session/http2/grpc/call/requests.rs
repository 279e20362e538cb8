//! A call's requests. They are judged one at a time, so that they keep their order.

use std::time::{Duration, Instant};

use super::Call;
use crate::dialect::MessageKind;
use crate::error::ClientFault;
use crate::session::http2::grpc::framing::{Decoded, Frame, FrameError};
use crate::session::http2::grpc::turn::Turn;
use crate::session::http2::guard::Guard;
use crate::session::http2::messages::{End, Outputs};
use crate::task::{self, Task};

/// A request that is being unpacked, and written as the document that its exchange is shown.
pub(super) struct Decoding {
    task: Task<Result<(Decoded, Vec<u8>), FrameError>>,
    length: usize,
}

impl Decoding {
    pub(super) fn memory(&self) -> usize {
        self.length
    }
}

impl Call {
    /// Begins the next turn if it can. Returns whether there is more to write.
    pub(super) fn read_request(&mut self, outputs: &mut Outputs, now: Instant) -> bool {
        let is_judging = self.open.last().is_some_and(|turn| turn.server_id.is_none());
        if is_judging || self.trailers.is_some() {
            return false;
        }
        self.try_read_request(outputs, now).unwrap_or_else(|fault| {
            self.stop(fault.into(), now);
            true
        })
    }

    /// Sends the request of the open turn at `index`, which has been judged.
    pub(super) fn forward(&mut self, index: usize, mut request: Decoded, outputs: &mut Outputs) {
        let message = &mut request.message;
        if self.is_streamed && !self.context.is_dry_run {
            let is_id_taken = self.has_evicted || self.find_open(message.id()).is_some();
            self.open[index].single_out(message, is_id_taken);
        }
        self.open[index].server_id = Some(message.id().to_owned());
        self.note_profile(&self.open[index].exchange.profile().clone());
        if self.request_head.is_some() {
            outputs.request.head = self.request_head.take();
        }
        request.write(&mut outputs.request.body);
    }

    pub(super) fn find_open(&self, server_id: &str) -> Option<usize> {
        self.open.iter().position(|turn| turn.server_id.as_deref() == Some(server_id))
    }

    fn try_read_request(
        &mut self,
        outputs: &mut Outputs,
        now: Instant,
    ) -> Result<bool, ClientFault> {
        if self.decoding.is_none() && self.has_free_turn(now) {
            match self.requests.next(self.limits.request)? {
                Some(_) if !self.is_streamed && self.request_count > 0 => {
                    return Err(ClientFault::Framing("ModelInfer takes one message"));
                }
                Some(frame) => self.start_decoding(frame),
                None if std::mem::take(&mut self.is_request_whole) => {
                    if self.requests.len() > 0 || self.request_head.is_some() {
                        return Err(ClientFault::Framing(
                            "a gRPC message is missing, or cut short",
                        ));
                    }
                    outputs.request.end = Some(End::Complete(None));
                }
                None => {}
            }
        }
        let Some(decoding) = &mut self.decoding else { return Ok(false) };
        let Some(decoded) = decoding.task.poll().map_err(|_| ClientFault::Overloaded)? else {
            return Ok(false);
        };
        self.decoding = None;
        let (request, document) = decoded?;
        let mut exchange = self.new_exchange(None, now);
        exchange.handle_request_body(&document, now);
        exchange.handle_request_end(now);
        self.open.push(Turn::new(exchange, Some(request), self.is_streamed));
        Ok(true)
    }

    fn start_decoding(&mut self, frame: Frame) {
        let limit = self.limits.request;
        let length = frame.len();
        let cost = if frame.is_compressed() { Duration::MAX } else { task::cost(length, 10) };
        let task = self.context.host.spawner(&self.context.waker).start(cost, move || {
            let request = frame.decode(MessageKind::Request, limit)?;
            let document = request.message.to_document().map_err(FrameError::Protobuf)?;
            Ok((request, document))
        });
        self.request_count += 1;
        self.decoding = Some(Decoding { task, length });
    }

    /// A server that does not mark its last replies would fill all places. Its oldest request that
    /// has had a reply is then taken to be done.
    fn has_free_turn(&mut self, now: Instant) -> bool {
        let limit = self.context.policy.http2.streams;
        let is_done = |turn: &Turn| turn.count > 0 && !turn.is_marked;
        if self.open.len() >= limit
            && self.requests.has_message()
            && let Some(index) = self.open.iter().position(is_done)
        {
            self.has_evicted = true;
            self.finish_turn(index, now);
            self.context.waker.wake_by_ref();
        }
        self.open.len() + self.answered.len() < limit || !self.requests.has_message()
    }
}

impl From<FrameError> for ClientFault {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::TooLarge(limit) => Self::TooLarge(limit),
            FrameError::Encoding => Self::Encoding,
            FrameError::Protobuf(error) => Self::Protobuf(error),
        }
    }
}
