//! An exchange's steps from the head of the server's reply to the end of its body.

use std::time::{Duration, Instant};

use super::delivery::Delivery;
use super::record::End;
use super::types::{Source, are_single_lines, content_length};
use super::{
    Ending, Exchange, ForwardedResponse, HeaderList, ID_HEADER, Phase, ResponseHead, ServerEnd,
    media,
};
use crate::dialect::JSON_LENGTH_HEADER;
use crate::error::{Interrupt, ServerFault};
use crate::gate::{Gate, Media, ReplyContext, Watch};
use crate::prefetch::Prefetch;
use crate::request::Carrier;
use crate::wire::compress::Decompressor;
use crate::wire::frames::Framing;
use crate::wire::http::Headers;

pub(super) struct Reply {
    pub(super) gate: Gate,
    /// The request's body is still on its way to the server.
    pub(super) is_uploading: bool,
    /// The server's status, once its head has come.
    pub(super) status: Option<u16>,
    decompressor: Option<Decompressor>,
    /// The decoded bytes so far.
    size: u64,
    /// All of the body has come, though the gate may still hold some.
    is_received: bool,
    /// The head has yet to say where binary tensors begin, which masking may move.
    owes_json_length: bool,
}

impl Exchange {
    /// The head of the server's reply has come.
    pub fn handle_response_head(&mut self, head: ResponseHead<'_>, now: Instant) {
        self.step(now, |exchange, now| exchange.take_response_head(head, now));
    }

    /// More of the reply's body has come, without its framing.
    #[inline]
    pub fn handle_response_body(&mut self, bytes: &[u8], now: Instant) {
        self.step(now, |exchange, now| match &mut exchange.phase {
            Phase::Reply(reply) if !reply.is_received => {
                reply.push(bytes, exchange.request.limits.reply, &mut exchange.delivery, now)
            }
            _ => Ok(()),
        });
    }

    /// The reply's framing has said that its body is whole.
    pub fn handle_response_end(&mut self, now: Instant) {
        self.end_response(true, now);
    }

    /// The server's connection or stream is over. That is a failure unless its reply was whole.
    pub fn handle_server_end(&mut self, end: ServerEnd, now: Instant) {
        if self.awaits_server() {
            self.fail(end.into(), now);
        }
    }

    /// Unless `is_framed`, the end is known only from a closed connection, as a crash is.
    pub(crate) fn end_response(&mut self, is_framed: bool, now: Instant) {
        self.step(now, |exchange, now| {
            let Phase::Reply(reply) = &mut exchange.phase else { return Ok(()) };
            if reply.status.is_none() {
                return Err(ServerFault::Died.into());
            }
            if reply.decompressor.take().is_some_and(|mut it| it.finish().is_err()) {
                reply.gate.give_up(ServerFault::Encoding.into())?;
            }
            if !std::mem::replace(&mut reply.is_received, true) {
                reply
                    .gate
                    .finish(is_framed, now, &mut |bytes| exchange.delivery.release(bytes, now))?;
            }
            exchange.complete_if_done(now);
            Ok(())
        });
    }

    /// The first byte of the reply has come, which may be long before its head is whole.
    #[inline]
    pub(crate) fn note_first_byte(&mut self, now: Instant) {
        self.delivery.traffic.first_byte_at.get_or_insert(now);
    }

    /// Whether the server has the request and has not said everything.
    #[inline]
    pub(crate) fn awaits_server(&self) -> bool {
        match &self.phase {
            Phase::Reply(reply) => !reply.is_received,
            Phase::Messaging(messaging) => !messaging.is_closing,
            Phase::Intake(_) | Phase::Ended => false,
        }
    }

    pub(super) fn advance_reply(&mut self, now: Instant) -> Result<(), Interrupt> {
        let Phase::Reply(reply) = &mut self.phase else { return Ok(()) };
        reply.gate.poll(now, &mut |bytes| self.delivery.release(bytes, now))?;
        if reply.sign_of_life_at(&self.delivery).is_some_and(|due| due <= now) {
            let framing = reply.gate.framing();
            let sign = match reply.gate.heartbeat() {
                _ if !self.delivery.has_begun() => String::new(),
                Some(event) => event.framed(framing),
                None if framing == Some(Framing::Sse) => ": keep-alive\n\n".to_owned(),
                None => String::new(),
            };
            self.delivery.send(sign.as_bytes(), now);
        }
        self.complete_if_done(now);
        Ok(())
    }

    /// Begins a head for the client with what the server has sent, less the `dropped` headers.
    pub(super) fn client_head(
        &self,
        head: ResponseHead<'_>,
        dropped: &[&str],
    ) -> Box<ForwardedResponse> {
        let mut headers = HeaderList::default();
        headers.push(ID_HEADER, self.request.id());
        headers.forward(Headers(head.headers), dropped);
        Box::new(ForwardedResponse {
            status: head.status,
            reason: head.reason.into(),
            headers,
            length: None,
            source: Source::Server,
        })
    }

    fn take_response_head(
        &mut self,
        head: ResponseHead<'_>,
        now: Instant,
    ) -> Result<(), Interrupt> {
        if !matches!(&self.phase, Phase::Reply(reply) if reply.status.is_none()) {
            return Ok(());
        }
        self.note_first_byte(now);
        if !are_single_lines(head.headers) {
            return Err(ServerFault::Malformed("a header has a line break in it").into());
        }
        let headers = Headers(head.headers);
        if let Some(origin) = &self.request.origin {
            self.context.host.cors.note(self.request.caller.port, origin, head.status, headers);
        }
        let watch = self.context.watch.as_deref();
        let unreadable = |fault: ServerFault| Watch::excuse(watch, fault.into());
        let mut media = media::of(&self.request, head.status, headers)
            .or_else(|fault| unreadable(fault).map(|()| Media::Opaque))?;
        let is_opaque = media == Media::Opaque || self.delivery.is_relayed;
        let dropped = [ID_HEADER, "content-encoding", JSON_LENGTH_HEADER];
        let mut forwarded =
            self.client_head(head, if is_opaque { &dropped[..1] } else { &dropped });
        let length = content_length(headers);
        if self.request.method == "HEAD" || matches!(head.status, 204 | 304) {
            forwarded.length = length;
            self.delivery.withhold_head(forwarded, now);
            self.delivery.send(&[], now);
            self.finish(End::Complete, Ending::Complete, now);
            return Ok(());
        }
        if length > Some(self.request.limits.reply) {
            return Err(ServerFault::TooLarge(self.request.limits.reply).into());
        }

        let Phase::Reply(reply) = &mut self.phase else { return Ok(()) };
        forwarded.length = length.filter(|_| is_opaque);
        reply.owes_json_length = !is_opaque && headers.first(JSON_LENGTH_HEADER).is_some();
        if media != Media::Opaque {
            match Decompressor::new(headers) {
                Ok(decompressor) => reply.decompressor = decompressor,
                Err(_) => media = unreadable(ServerFault::Encoding).map(|()| Media::Opaque)?,
            }
        }
        reply.status = Some(head.status);
        reply.gate.begin(media, head.status >= 400);
        self.delivery.withhold_head(forwarded, now);
        // A gRPC client may wait for the head before it sends, and is refused in the trailers.
        if self.request.carrier == Carrier::GrpcCall || self.delivery.is_relayed {
            self.delivery.send(&[], now);
        }
        Ok(())
    }

    fn complete_if_done(&mut self, now: Instant) {
        let Phase::Reply(reply) = &self.phase else { return };
        if !reply.is_received || !reply.gate.is_done() {
            return;
        }
        // While the head is still here, all of the body is too.
        let length = self.delivery.memory();
        let is_relayed = self.delivery.is_relayed;
        if let Some(head) = self.delivery.head_mut() {
            if reply.owes_json_length && length > 0 {
                head.headers.push(
                    JSON_LENGTH_HEADER,
                    length.saturating_sub(reply.gate.binary_length()).to_string(),
                );
            }
            if reply.gate.framing().is_none() && !is_relayed {
                head.length = Some(length as u64);
            }
        }
        self.delivery.send(&[], now);
        self.finish(End::Complete, Ending::Complete, now);
    }
}

impl Reply {
    /// Fails if the gate cannot take the request on.
    pub(super) fn new(
        context: ReplyContext,
        is_uploading: bool,
        now: Instant,
    ) -> Result<Self, Interrupt> {
        Ok(Self {
            gate: Gate::new(context, now)?,
            is_uploading,
            status: None,
            decompressor: None,
            size: 0,
            is_received: false,
            owes_json_length: false,
        })
    }

    #[inline]
    pub(super) fn deadline(&self, delivery: &Delivery) -> Option<Instant> {
        self.gate.deadline().into_iter().chain(self.sign_of_life_at(delivery)).min()
    }

    /// How many more bytes may go to the client. What the gate holds has yet to go.
    #[inline]
    pub(super) fn room(&self, limit: u64) -> u64 {
        let counted = self.size.saturating_sub(self.gate.repeated());
        limit.saturating_sub(counted).saturating_add(self.gate.memory() as u64)
    }

    #[inline]
    fn push(
        &mut self,
        mut content: &[u8],
        limit: u64,
        delivery: &mut Delivery,
        now: Instant,
    ) -> Result<(), Interrupt> {
        if delivery.is_relayed {
            delivery.send(content, now);
        }
        let mut admit = |content: &[u8]| {
            self.size += content.len() as u64;
            if self.size.saturating_sub(self.gate.repeated()) > limit {
                return Err(ServerFault::TooLarge(limit).into());
            }
            self.gate.push(content, now, &mut |bytes| delivery.release(bytes, now))
        };
        let Some(decompressor) = &mut self.decompressor else { return admit(content) };
        loop {
            match decompressor.next(&mut content) {
                Ok(Some(block)) => admit(block)?,
                Ok(None) => return Ok(()),
                Err(_) => break,
            }
        }
        self.decompressor = None;
        self.gate.give_up(ServerFault::Encoding.into())
    }

    /// When a stream's client should next hear that its request is alive: first by the head, and
    /// then, while the guard keeps it waiting, by comments or by events that say nothing.
    #[inline]
    fn sign_of_life_at(&self, delivery: &Delivery) -> Option<Instant> {
        if !delivery.has_begun() {
            let may_begin = self.gate.framing().is_some() && self.gate.may_begin();
            return may_begin.then(|| delivery.last_at + HEAD_WAIT);
        }
        let since = self.gate.stuck_since().filter(|_| !delivery.is_relayed)?;
        let has_a_sign = self.gate.framing()? == Framing::Sse || self.gate.holds_call();
        has_a_sign
            .then(|| since.max(delivery.last_at) + self.gate.context().policy.timeouts.keep_alive)
    }
}

impl Prefetch for Reply {
    #[inline]
    fn prefetch(&self) {
        self.gate.prefetch();
    }
}

/// How long a stream's head waits: long enough for a first token that is already on its way, and
/// too short to be felt.
const HEAD_WAIT: Duration = Duration::from_millis(200);
