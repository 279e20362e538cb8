//! What stands between the two ends of a stream: one exchange, or one for each gRPC request.

use std::time::Instant;

use http::request::Parts;

use super::grpc::{Call, Method};
use super::messages::{self, Outputs, Part};
use super::plain::Plain;
use crate::error::{ClientFault, Stop};
use crate::exchange::{Context, Exchange, RequestHead};
use crate::prefetch::Prefetch;
use crate::request::Carrier;
use crate::wire::http::MAX_HEAD;

pub(super) trait Guard: Prefetch + Send {
    fn handle_request(&mut self, part: &Part, now: Instant);

    fn handle_reply(&mut self, part: Part, now: Instant);

    /// Ends it for a fault that the stream has found.
    fn stop(&mut self, stop: Stop, now: Instant);

    /// Ends it because the client is gone, and moves its records to `outputs`.
    fn abandon(&mut self, outputs: &mut Outputs, now: Instant);

    /// Takes every step that it can, and moves what its exchanges give to `outputs`.
    fn write(&mut self, outputs: &mut Outputs, now: Instant);

    fn status(&self) -> GuardStatus;

    fn exchanges(&self) -> Vec<&Exchange>;

    fn operate(&mut self, action: &mut dyn FnMut(&mut Exchange));
}

#[derive(Default)]
pub(super) struct GuardStatus {
    pub(super) deadline: Option<Instant>,
    /// It has enough of that side's bytes for now.
    pub(super) pauses_client: bool,
    pub(super) pauses_server: bool,
    /// It has a part of something that it needs whole.
    pub(super) awaits_client: bool,
    pub(super) awaits_server: bool,
    /// A request is whole, and waits for a worker or the sidecar.
    pub(super) is_screening: bool,
    pub(super) has_ended: bool,
    /// How many more bytes its limits allow from the client and to it.
    pub(super) room: (u64, u64),
    /// Its exchanges count their own.
    pub(super) memory: usize,
}

pub(super) fn open(
    context: Context,
    request: &Parts,
    is_call: bool,
    now: Instant,
) -> Box<dyn Guard> {
    let target = request.uri.path_and_query().map_or("", |target| target.as_str());
    let headers = messages::listed(&request.headers);
    let head = RequestHead::new(request.method.as_str(), target, &headers);
    let method = is_call.then(|| Method::of(target, &context.policy));
    let carrier = if method.is_some() { Carrier::GrpcCall } else { Carrier::Http };
    let exchange = match method {
        _ if messages::is_too_large(&request.headers) || target.len() > MAX_HEAD => {
            Exchange::refused(context, None, carrier, ClientFault::HeadTooLarge, now)
        }
        Some(Method::Inspected { is_streamed }) => {
            return Box::new(Call::open(context, request, is_streamed, now));
        }
        Some(Method::Refused(fault)) => Exchange::refused(context, Some(head), carrier, fault, now),
        Some(Method::Passed) | None => Exchange::open(context, head, carrier, now),
    };
    Box::new(Plain::new(exchange))
}

impl GuardStatus {
    /// Adds what one of its exchanges says.
    #[inline]
    pub(super) fn add(&mut self, exchange: &Exchange) {
        self.deadline = self.deadline.into_iter().chain(exchange.deadline()).min();
        self.pauses_server |= !exchange.reads_response();
        self.awaits_server |= exchange.awaits_server();
        self.is_screening |= exchange.is_screening();
        let (request, reply) = exchange.room();
        self.room = (self.room.0.saturating_add(request), self.room.1.saturating_add(reply));
    }
}
