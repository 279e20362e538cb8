//! A call of `ModelInfer` or `ModelStreamInfer`. Each of its requests is a [`Turn`], with an
//! exchange and a record of its own.
//!
//! gRPC cannot cancel one request of a stream, so whatever stops one turn ends the whole call.

mod replies;
mod requests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use h2::Reason;
use http::HeaderMap;
use http::request::Parts;

use self::requests::Decoding;
use super::framing::Framer;
use super::status;
use super::turn::{Progress, Turn};
use crate::error::{ClientFault, Stop};
use crate::exchange::{Context, Exchange, RequestHead};
use crate::policy::{Limits, Profile};
use crate::prefetch::Prefetch;
use crate::request::Carrier;
use crate::session::HIGH_WATER;
use crate::session::http2::guard::{Guard, GuardStatus};
use crate::session::http2::messages::{self, End, Head, Outgoing, Outputs, Part};

pub(in crate::session::http2) struct Call {
    context: Context,
    path: String,
    headers: HeaderMap,
    is_streamed: bool,
    limits: Limits,
    /// These are the rules of all its turns so far. They mask what belongs to none of them.
    profiles: Vec<Arc<Profile>>,
    /// These heads have yet to be sent.
    request_head: Option<Head>,
    reply_head: Option<Head>,
    requests: Framer,
    replies: Framer,
    request_count: u64,
    is_request_whole: bool,
    decoding: Option<Decoding>,
    /// Only the last of these can be one whose request is still being judged.
    open: Vec<Turn>,
    /// The server has finished these in this order, which their last replies keep.
    answered: VecDeque<Turn>,
    /// A turn has been ended to make room. Its replies may still come, and must reach no other.
    has_evicted: bool,
    /// An error has come that names no request, so any that is open may have broken off.
    has_stray_error: bool,
    stray_errors: bytes::BytesMut,
    /// The server has ended the call with these.
    trailers: Option<HeaderMap>,
    has_replied: bool,
    has_ended: bool,
}

impl Call {
    pub(in crate::session::http2) fn open(
        context: Context,
        request: &Parts,
        is_streamed: bool,
        now: Instant,
    ) -> Self {
        let path = request.uri.path().to_owned();
        let mut call = Self {
            limits: context.policy.limits_for(&path),
            context,
            path,
            headers: request.headers.clone(),
            is_streamed,
            profiles: Vec::new(),
            request_head: None,
            reply_head: None,
            requests: Framer::new(&request.headers),
            replies: Framer::default(),
            request_count: 0,
            is_request_whole: false,
            decoding: None,
            open: Vec::new(),
            answered: VecDeque::new(),
            has_evicted: false,
            has_stray_error: false,
            stray_errors: bytes::BytesMut::new(),
            trailers: None,
            has_replied: false,
            has_ended: false,
        };
        // These two would be taken for those of the JSON that the exchanges are shown.
        for name in ["content-length", "content-encoding"] {
            call.headers.remove(name);
        }
        call.admit(now);
        call
    }

    /// Has an exchange judge the head alone. It leaves no record unless it refuses.
    fn admit(&mut self, now: Instant) {
        let exchange = self.new_exchange(None, now);
        self.note_profile(exchange.profile());
        match exchange.coming_head() {
            Some(forwarded) => {
                let mut head = Head::new(200, &forwarded.headers, None);
                head.headers
                    .insert("grpc-accept-encoding", http::HeaderValue::from_static("identity"));
                self.request_head = Some(head);
            }
            None => self.open.push(Turn::new(exchange, None, self.is_streamed)),
        }
    }

    fn new_exchange(&self, stop: Option<Stop>, now: Instant) -> Exchange {
        let headers = messages::listed(&self.headers);
        let head = RequestHead::new("POST", &self.path, &headers);
        let mut context = self.context.clone();
        context.refresh();
        match stop {
            None => Exchange::open(context, head, Carrier::GrpcMessage, now),
            Some(stop) => Exchange::refused(context, Some(head), Carrier::GrpcMessage, stop, now),
        }
    }

    fn note_profile(&mut self, profile: &Arc<Profile>) {
        if !self.profiles.iter().any(|known| Arc::ptr_eq(known, profile)) {
            // A stream can outlast any number of reloads.
            self.profiles.drain(..self.profiles.len().saturating_sub(MAX_PROFILES));
            self.profiles.push(profile.clone());
        }
    }

    /// What belongs to no turn must pass the rules of a reload too.
    fn note_reload(&mut self, now: Instant) {
        let known = self.context.policy.clone();
        self.context.refresh();
        if !Arc::ptr_eq(&known, &self.context.policy) {
            let exchange = self.new_exchange(None, now);
            self.note_profile(exchange.profile());
        }
    }

    fn turns(&self) -> impl Iterator<Item = &Turn> {
        self.answered.iter().chain(&self.open)
    }

    /// Gives the turn that ends the call, if one does.
    fn write_turns(&mut self, outputs: &mut Outputs) -> Result<(), Box<(Turn, Progress)>> {
        while let Some(progress) = self.answered.front_mut().and_then(|turn| turn.poll(outputs)) {
            if let Some(turn) = self.answered.pop_front()
                && !matches!(progress, Progress::Complete)
            {
                return Err(Box::new((turn, progress)));
            }
        }
        let mut index = 0;
        while let Some(turn) = self.open.get_mut(index) {
            match turn.poll(outputs) {
                None => index += 1,
                Some(Progress::Judged(request)) => self.forward(index, *request, outputs),
                Some(Progress::Complete) => drop(self.open.remove(index)),
                Some(progress) => return Err(Box::new((self.open.remove(index), progress))),
            }
        }
        Ok(())
    }

    #[cold]
    fn end_early(
        &mut self,
        (turn, progress): (Turn, Progress),
        outputs: &mut Outputs,
        now: Instant,
    ) {
        self.has_ended = true;
        outputs.request = Outgoing::reset(Reason::CANCEL);
        for mut other in self.answered.drain(..).chain(self.open.drain(..)) {
            other.exchange.refuse(ClientFault::CallEnded, now);
            let mut unsent = Outputs::default();
            while other.poll(&mut unsent).is_some() {}
            outputs.records.append(&mut unsent.records);
        }
        match progress {
            Progress::Stopped(stop) => {
                status::refuse(&turn.exchange, &stop, self.has_replied, &mut outputs.reply)
            }
            _ => outputs.reply.end = Some(End::Reset(Reason::CANCEL)),
        }
    }
}

impl Prefetch for Call {
    #[inline]
    fn prefetch(&self) {
        // Which of its exchanges a message is for is known only once that has been read.
    }
}

impl Guard for Call {
    fn handle_request(&mut self, part: &Part, _: Instant) {
        match part {
            _ if self.has_ended || self.trailers.is_some() => {}
            Part::Body(bytes) => self.requests.push(bytes),
            _ => self.is_request_whole = true,
        }
    }

    fn handle_reply(&mut self, part: Part, now: Instant) {
        if !self.has_ended && self.trailers.is_none() {
            self.read_reply(part, now);
        }
    }

    fn stop(&mut self, stop: Stop, now: Instant) {
        if self.has_ended {
            return;
        }
        self.requests = Framer::default();
        self.replies = Framer::default();
        self.decoding = None;
        // The first turn is the one that `write` asks first.
        let first = self.answered.iter_mut().chain(&mut self.open).next();
        match first.filter(|turn| !turn.exchange.has_ended()) {
            Some(turn) => turn.exchange.stop(&stop, now),
            None => {
                let turn = Turn::new(self.new_exchange(Some(stop), now), None, self.is_streamed);
                self.open.push(turn);
            }
        }
    }

    fn write(&mut self, outputs: &mut Outputs, now: Instant) {
        if self.has_ended {
            return;
        }
        // A stream's client may wait for the server's head before it sends anything.
        if self.is_streamed && self.request_head.is_some() {
            outputs.request.head = self.request_head.take();
        }
        if let Some(head) = self.reply_head.take() {
            outputs.reply.head = Some(head);
            self.has_replied = true;
        }
        outputs.reply.body.extend_from_slice(&self.stray_errors.split());
        loop {
            if let Err(cause) = self.write_turns(outputs) {
                return self.end_early(*cause, outputs, now);
            }
            if !self.read_request(outputs, now) {
                break;
            }
        }
        let is_drained = self.turns().next().is_none();
        if let Some(trailers) = self.trailers.take_if(|_| is_drained) {
            status::finish(trailers, self.has_replied, &mut outputs.reply);
            self.has_ended = true;
        }
    }

    fn status(&self) -> GuardStatus {
        let is_next_whole = self.requests.has_message();
        let is_first_awaited = !self.is_streamed && self.request_count == 0;
        let is_begun = !is_next_whole && self.requests.len() > 0;
        let mut status = GuardStatus {
            pauses_client: is_next_whole && self.requests.len() >= HIGH_WATER,
            awaits_client: !self.has_ended && (is_first_awaited || is_begun),
            is_screening: self.decoding.is_some(),
            has_ended: self.has_ended,
            room: (self.limits.request, 0),
            memory: self.requests.len() + self.replies.len(),
            ..GuardStatus::default()
        };
        status.memory += self.decoding.as_ref().map_or(0, Decoding::memory);
        for turn in self.turns() {
            status.add(&turn.exchange);
            status.memory += turn.memory();
        }
        // The first is counted as any other stream is.
        status.memory += TURN_MEMORY * self.turns().count().saturating_sub(1);
        // Replies that wait for a slow turn before them cannot be paused through their exchanges.
        status.pauses_server |=
            self.answered.iter().skip(1).map(Turn::memory).sum::<usize>() >= HIGH_WATER;
        status
    }

    fn exchanges(&self) -> Vec<&Exchange> {
        self.turns().map(|turn| &turn.exchange).collect()
    }

    fn operate(&mut self, action: &mut dyn FnMut(&mut Exchange)) {
        for turn in self.answered.iter_mut().chain(&mut self.open) {
            action(&mut turn.exchange);
        }
    }

    fn abandon(&mut self, outputs: &mut Outputs, now: Instant) {
        self.has_ended = true;
        for mut turn in self.answered.drain(..).chain(self.open.drain(..)) {
            turn.exchange.handle_client_end(now);
            while turn.poll(outputs).is_some() {}
        }
    }
}

/// An exchange takes about this much that it does not count itself.
const TURN_MEMORY: usize = 8 * 1024;
const MAX_PROFILES: usize = 16;
