//! Reads the server's reply, and passes its body through the gate.

use std::time::Instant;

use super::context::Context;
use super::delivery::{Delivery, Ending, HEAD_WAIT, Sink, end_head};
use super::record::Traffic;
use super::summary::RequestInfo;
use super::{ID_HEADER, media, refusal};
use crate::dialect::JSON_LENGTH_HEADER;
use crate::error::{Interrupt, ServerFault};
use crate::gate::{Gate, GateReport, Media};
use crate::wire::body::{BodyLength, BodyReader};
use crate::wire::compress::Decompressor;
use crate::wire::frames::Framing;
use crate::wire::http::{self, HeadBuffer, Headers, MAX_HEADERS};

pub(super) struct Reply {
    pub(super) request: RequestInfo,
    pub(super) gate: Gate,
    head: HeadBuffer,
    body: Option<Body>,
    traffic: Traffic,
}

pub(super) enum Step {
    Waiting,
    Complete {
        server_is_reusable: bool,
        ending: Ending,
    },
    Interrupted(Interrupt),
    /// What follows is WebSocket frames.
    Upgraded,
}

struct Body {
    status: u16,
    reader: BodyReader,
    decompressor: Option<Decompressor>,
    /// Decoded bytes so far.
    size: u64,
    /// All of it has come, though the gate may still hold some.
    is_received: bool,
    server_is_reusable: bool,
    /// The head has yet to say where binary tensors begin, which masking may move.
    owes_json_length: bool,
    delivery: Delivery,
}

impl Reply {
    /// Fails if the gate cannot take the request on.
    pub(super) fn new(
        context: &Context,
        request: RequestInfo,
        now: Instant,
    ) -> Result<Self, Interrupt> {
        let gate = Gate::new(context.terms(&request), now)?;
        let traffic = Traffic { asked_at: Some(now), ..Traffic::default() };
        Ok(Self { request, gate, head: HeadBuffer::default(), body: None, traffic })
    }

    pub(super) fn push(
        &mut self,
        context: &Context,
        input: &mut &[u8],
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Step {
        self.traffic.first_byte_at.get_or_insert(now);
        self.read(context, input, now, out).unwrap_or_else(Step::Interrupted)
    }

    pub(super) fn server_closed(&mut self, now: Instant, out: &mut Vec<u8>) -> Step {
        match &self.body {
            Some(body) if body.reader.ends_at_close() => {
                self.finish(now, out).unwrap_or_else(Step::Interrupted)
            }
            _ => Step::Interrupted(ServerFault::Died.into()),
        }
    }

    /// Takes the checks' answers, and does what is due by the clock.
    pub(super) fn poll(&mut self, now: Instant, out: &mut Vec<u8>) -> Step {
        let mut unused = Vec::new();
        let released = self.body.as_mut().map_or(&mut unused, |body| &mut body.delivery.released);
        if let Err(interrupt) = self.gate.poll(now, &mut |bytes| released.extend_from_slice(bytes))
        {
            return Step::Interrupted(interrupt);
        }
        let step = self.deliver(now, out);
        if let (Step::Waiting, Some(due), Some(body)) =
            (&step, self.sign_of_life_at(), &mut self.body)
            && due <= now
        {
            let framing = self.gate.framing();
            let sign = match self.gate.heartbeat() {
                _ if !body.delivery.has_head_left() => String::new(),
                Some(event) => event.framed(framing),
                None if framing == Some(Framing::Sse) => ": keep-alive\n\n".to_owned(),
                None => String::new(),
            };
            body.delivery.send_own(
                sign.as_bytes(),
                &mut Sink { request: &self.request, traffic: &mut self.traffic, now, out },
            );
        }
        step
    }

    /// Tells the client, as well as can still be done.
    pub(super) fn interrupt(
        &mut self,
        context: &Context,
        interrupt: &Interrupt,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Ending {
        let resets = interrupt.resets(&self.gate.context().policy);
        let failure = self.body.as_ref().map(|body| body.status).filter(|&status| status >= 400);
        let has_begun =
            |body: &&mut Body| body.delivery.has_head_left() || !body.delivery.released.is_empty();
        let Some(Body { delivery, .. }) = self.body.as_mut().filter(has_begun) else {
            if resets {
                return Ending::Reset;
            }
            let (status, ending) = match (failure, interrupt.speech()) {
                (Some(code), Some(words)) => {
                    refusal::reword(context, &self.request, code, words, out)
                }
                _ => refusal::write(context, &self.request, &interrupt.clone().into(), out),
            };
            self.traffic.status = Some(status);
            return ending;
        };
        let sink = &mut Sink { request: &self.request, traffic: &mut self.traffic, now, out };
        let events = self.gate.ending(interrupt, self.request.wants_rollback).filter(|_| !resets);
        let ending: String =
            events.iter().flatten().map(|event| event.framed(self.gate.framing())).collect();
        match delivery.send_own(ending.as_bytes(), sink) {
            _ if resets => Ending::Reset,
            _ if events.is_some() && interrupt.is_refusal() => delivery.send_last(false, sink),
            // The body stays unfinished, so that no client takes it for a whole reply.
            BodyLength::UntilClose => Ending::Reset,
            _ => Ending::Close,
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.gate.deadline().into_iter().chain(self.sign_of_life_at()).min()
    }

    /// Whether the server has said anything.
    pub(super) fn has_begun(&self) -> bool {
        self.traffic.first_byte_at.is_some()
    }

    /// Whether the server has said everything.
    pub(super) fn is_received(&self) -> bool {
        self.body.as_ref().is_some_and(|body| body.is_received)
    }

    /// How much more of the body is allowed.
    #[inline]
    pub(super) fn room(&self) -> u64 {
        let counted =
            self.body.as_ref().map_or(0, |body| body.size.saturating_sub(self.gate.repeated()));
        // What the gate holds has yet to pass the kernel's ceiling.
        self.request.limits.reply.saturating_sub(counted).saturating_add(self.gate.memory() as u64)
    }

    pub(super) fn account(&self) -> (GateReport, Traffic) {
        (self.gate.report(), self.traffic)
    }

    /// When a stream's client should next hear that its request is alive: first by the head, and
    /// then, while the guard keeps it waiting, by comments or by events that say nothing.
    #[inline]
    fn sign_of_life_at(&self) -> Option<Instant> {
        let (delivery, framing) = (&self.body.as_ref()?.delivery, self.gate.framing()?);
        if !delivery.has_head_left() {
            return self.gate.may_begin().then(|| delivery.last_at + HEAD_WAIT);
        }
        let since = self
            .gate
            .stuck_since()
            .filter(|_| framing == Framing::Sse || self.gate.holds_call())?;
        Some(since.max(delivery.last_at) + self.gate.context().policy.timeouts.keep_alive)
    }

    fn read(
        &mut self,
        context: &Context,
        input: &mut &[u8],
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<Step, Interrupt> {
        let body = loop {
            if let Some(body) = &mut self.body {
                break body;
            }
            if !self.head.fill(input).map_err(|_| ServerFault::HeadTooLarge)? {
                return Ok(Step::Waiting);
            }
            if let Some(step) = self.read_head(context, input, now, out)? {
                return Ok(step);
            }
        };
        while let Some(content) = body.reader.next(input).map_err(|_| ServerFault::Chunk)? {
            body.push(&mut self.gate, content, self.request.limits.reply, now)?;
        }
        if body.reader.is_done() {
            body.server_is_reusable &= input.is_empty();
            return self.finish(now, out);
        }
        Ok(self.deliver(now, out))
    }

    fn finish(&mut self, now: Instant, out: &mut Vec<u8>) -> Result<Step, Interrupt> {
        if let Some(Body { reader, decompressor, delivery, is_received, .. }) = &mut self.body {
            decompressor
                .as_mut()
                .map_or(Ok(()), Decompressor::finish)
                .map_err(|_| ServerFault::Encoding)?;
            *is_received = true;
            let release = &mut |bytes: &[u8]| delivery.released.extend_from_slice(bytes);
            self.gate.finish(!reader.ends_at_close(), now, release)?;
        }
        Ok(self.deliver(now, out))
    }

    #[inline]
    fn deliver(&mut self, now: Instant, out: &mut Vec<u8>) -> Step {
        let Some(body) = &mut self.body else { return Step::Waiting };
        let sink = &mut Sink { request: &self.request, traffic: &mut self.traffic, now, out };
        if body.is_received && body.owes_json_length && !body.delivery.released.is_empty() {
            let length = body.delivery.released.len().saturating_sub(self.gate.binary_length());
            body.delivery.add_header(JSON_LENGTH_HEADER, &length.to_string());
        }
        if body.is_received && self.gate.is_done() {
            let ending = body.delivery.send_last(self.gate.framing().is_none(), sink);
            return Step::Complete { server_is_reusable: body.server_is_reusable, ending };
        }
        if !body.delivery.released.is_empty() {
            body.delivery.send(sink);
        }
        Step::Waiting
    }

    /// Gives a step if the head is all there is.
    fn read_head(
        &mut self,
        context: &Context,
        rest: &[u8],
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<Option<Step>, ServerFault> {
        let bytes = self.head.take();
        let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut slots);
        let status = match (parsed.parse(&bytes), parsed.code) {
            (Ok(_), Some(status)) => status,
            (Err(httparse::Error::TooManyHeaders), _) => return Err(ServerFault::HeadTooLarge),
            _ => return Err(ServerFault::Malformed("its head cannot be parsed")),
        };
        let (headers, is_http_11) = (Headers(parsed.headers), parsed.version == Some(1));
        let mut head =
            format!("HTTP/1.1 {status} {}\r\n", parsed.reason.unwrap_or_default()).into_bytes();
        http::write_header(ID_HEADER, self.request.id(), &mut head);
        match status {
            101 if self.request.wants_websocket
                && headers.lists("upgrade", "websocket")
                && headers.first("sec-websocket-extensions").is_none() =>
            {
                headers.forward(&[ID_HEADER], &mut head);
                out.extend_from_slice(&head);
                out.extend_from_slice(b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
                return Ok(Some(Step::Upgraded));
            }
            101 => return Err(ServerFault::Malformed("it switches protocols unasked")),
            ..200 => return Ok(None),
            _ => {}
        }
        if let Some(origin) = &self.request.origin {
            context.host.cors.note(self.request.caller.port, origin, status, headers);
        }
        let declared = headers.body_length(is_http_11).map_err(ServerFault::Malformed)?;
        let server_is_reusable = headers.keeps_alive(is_http_11);
        let media = media::of(&self.request, status, headers)?;
        let dropped = [ID_HEADER, "content-encoding", JSON_LENGTH_HEADER];
        headers.forward(if media == Media::Opaque { &dropped[..1] } else { &dropped }, &mut head);

        let known_length = match declared {
            Some(BodyLength::Exactly(length)) => Some(length),
            _ => None,
        };
        if self.request.method == "HEAD" || matches!(status, 204 | 304) {
            out.extend_from_slice(&head);
            end_head(&self.request, known_length.map(BodyLength::Exactly), out);
            self.traffic.status = Some(status);
            let ending = if self.request.keeps_alive { Ending::KeepAlive } else { Ending::Close };
            return Ok(Some(Step::Complete {
                server_is_reusable: server_is_reusable && rest.is_empty(),
                ending,
            }));
        }

        if known_length > Some(self.request.limits.reply) {
            return Err(ServerFault::TooLarge(self.request.limits.reply));
        }
        let decompressor = match media {
            Media::Opaque => None,
            _ => Decompressor::new(headers).map_err(|_| ServerFault::Encoding)?,
        };
        self.gate.begin(media, status >= 400);
        self.body = Some(Body {
            status,
            reader: BodyReader::new(declared.unwrap_or(BodyLength::UntilClose)),
            decompressor,
            size: 0,
            is_received: false,
            server_is_reusable,
            owes_json_length: media != Media::Opaque && headers.first(JSON_LENGTH_HEADER).is_some(),
            delivery: Delivery::new(
                status,
                head,
                known_length.filter(|_| media == Media::Opaque),
                now,
            ),
        });
        Ok(None)
    }
}

impl Body {
    #[inline]
    fn push(
        &mut self,
        gate: &mut Gate,
        mut content: &[u8],
        limit: u64,
        now: Instant,
    ) -> Result<(), Interrupt> {
        let mut admit = |content: &[u8]| {
            self.size += content.len() as u64;
            if self.size.saturating_sub(gate.repeated()) > limit {
                return Err(ServerFault::TooLarge(limit).into());
            }
            gate.push(content, now, &mut |bytes| self.delivery.released.extend_from_slice(bytes))
        };
        let Some(decompressor) = &mut self.decompressor else { return admit(content) };
        while let Some(block) =
            decompressor.next(&mut content).map_err(|_| ServerFault::Encoding)?
        {
            admit(block)?;
        }
        Ok(())
    }
}
