//! A stream that is one exchange: an ordinary request, or a gRPC call that is not read.

use std::time::Instant;

use h2::Reason;
use http::HeaderMap;

use super::grpc;
use super::guard::{Guard, GuardStatus};
use super::messages::{self, End, Head, Outgoing, Outputs, Part};
use crate::error::Stop;
use crate::exchange::{Ending, Exchange, Output, ResponseHead};
use crate::prefetch::Prefetch;
use crate::session::HIGH_WATER;

pub(super) struct Plain {
    exchange: Exchange,
    is_request_whole: bool,
    has_replied: bool,
    /// Only gRPC's trailers pass, as none do in HTTP/1.
    trailers: Option<HeaderMap>,
}

impl Plain {
    pub(super) fn new(exchange: Exchange) -> Self {
        Self { exchange, is_request_whole: false, has_replied: false, trailers: None }
    }

    #[cold]
    fn end(&mut self, ending: Ending, reply: &mut Outgoing) {
        reply.end = Some(match (ending, self.exchange.take_stop()) {
            (_, Some(stop)) => {
                return grpc::refuse(&self.exchange, &stop, self.has_replied, reply);
            }
            (Ending::Complete, _) => End::Complete(self.trailers.take()),
            (Ending::Truncated, _) => End::Truncated(Reason::INTERNAL_ERROR),
            (Ending::Reset, _) => End::Reset(Reason::CANCEL),
        });
    }

    fn mask_if_grpc(&self, headers: &mut HeaderMap) {
        if self.exchange.is_grpc() {
            grpc::mask_metadata(headers, std::slice::from_ref(self.exchange.profile()));
        }
    }
}

impl Prefetch for Plain {
    #[inline]
    fn prefetch(&self) {
        self.exchange.prefetch();
    }
}

impl Guard for Plain {
    fn handle_request(&mut self, part: &Part, now: Instant) {
        if let Part::Body(bytes) = part {
            self.exchange.handle_request_body(bytes, now);
        } else {
            self.is_request_whole = true;
            self.exchange.handle_request_end(now);
        }
    }

    #[inline]
    fn handle_reply(&mut self, part: Part, now: Instant) {
        match part {
            Part::Body(bytes) => self.exchange.handle_response_body(&bytes, now),
            Part::Head(Head { status, mut headers }) => {
                self.mask_if_grpc(&mut headers);
                let headers = messages::listed(&headers);
                self.exchange
                    .handle_response_head(ResponseHead::new(status.as_u16(), &headers), now);
            }
            // In monitor mode, the server may answer before the request is whole.
            Part::End(_) | Part::Failed(_) if !self.exchange.awaits_server() => {
                if !self.is_request_whole {
                    self.exchange.handle_client_end(now);
                }
            }
            Part::End(trailers) => {
                if let Some(mut trailers) = trailers.filter(|_| self.exchange.is_grpc()) {
                    self.mask_if_grpc(&mut trailers);
                    self.trailers = Some(trailers);
                }
                self.exchange.handle_response_end(now);
            }
            Part::Failed(end) => self.exchange.handle_server_end(end, now),
        }
    }

    fn stop(&mut self, stop: Stop, now: Instant) {
        self.exchange.stop(&stop, now);
    }

    fn abandon(&mut self, outputs: &mut Outputs, now: Instant) {
        self.exchange.handle_client_end(now);
        self.write(outputs, now);
    }

    #[inline]
    fn write(&mut self, outputs: &mut Outputs, _: Instant) {
        let Outputs { request, reply, records } = outputs;
        while let Some(output) = self.exchange.poll() {
            match output {
                Output::ResponseBody(bytes) if bytes.len() > HIGH_WATER => {
                    reply.push_large(self.exchange.take_response_body())
                }
                Output::ResponseBody(bytes) => reply.body.extend_from_slice(bytes),
                Output::RequestHead(head) => {
                    let length = head.length.filter(|&length| length > 0 || head.method != "GET");
                    request.head = Some(Head::new(200, &head.headers, length));
                }
                Output::RequestBody(body) => request.push_large(body),
                Output::RequestEnd => request.end = Some(End::Complete(None)),
                Output::CancelRequest => *request = Outgoing::reset(Reason::CANCEL),
                Output::Record(record) => records.push(record),
                Output::ResponseHead(head) => {
                    self.has_replied = true;
                    reply.head = Some(Head::new(head.status, &head.headers, head.length));
                }
                Output::End(ending) => self.end(ending, reply),
            }
        }
    }

    #[inline]
    fn status(&self) -> GuardStatus {
        let has_ended = self.exchange.has_ended();
        let is_receiving = !self.is_request_whole && !has_ended;
        let mut status = GuardStatus {
            awaits_client: is_receiving && !self.exchange.limits().is_upload,
            has_ended,
            ..GuardStatus::default()
        };
        status.add(&self.exchange);
        status.awaits_server &= !is_receiving;
        status
    }

    fn exchanges(&self) -> Vec<&Exchange> {
        vec![&self.exchange]
    }

    fn operate(&mut self, action: &mut dyn FnMut(&mut Exchange)) {
        action(&mut self.exchange);
    }
}
