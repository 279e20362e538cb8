//! An exchange's steps from a request's head until the server has the request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::delivery::Delivery;
use super::reply::Reply;
use super::types::{are_single_lines, content_length};
use super::{Context, Exchange, ForwardedRequest, HeaderList, Output, Phase, RequestHead};
use crate::caller::MAX_KEYS;
use crate::dialect::JSON_LENGTH_HEADER;
use crate::error::{ClientFault, Stop};
use crate::host::Host;
use crate::memory::MemoryReservation;
use crate::request::{Carrier, ROLLBACK_HEADER, RequestInfo, Screening, resumes_a_stream};
use crate::wire::compress::Decompressor;
use crate::wire::http::Headers;

/// The request is forwarded whole, so the server never sees one that is refused.
pub(super) struct Intake {
    pub(super) screening: Screening,
    head: Box<ForwardedRequest>,
    /// The header that says where binary tensors begin, which masking may move.
    json_length: Option<Vec<u8>>,
}

impl Exchange {
    /// More of the request's body has come, without its framing.
    pub fn handle_request_body(&mut self, bytes: &[u8], now: Instant) {
        self.step(now, |exchange, now| {
            match exchange.take_request_body(bytes) {
                Ok(()) => exchange.advance_intake(now),
                Err(stop) => exchange.stop(&stop, now),
            }
            Ok(())
        });
    }

    /// The request's body is whole. This follows every request, also one without a body.
    pub fn handle_request_end(&mut self, now: Instant) {
        self.step(now, |exchange, now| {
            match &mut exchange.phase {
                Phase::Intake(intake) => intake.screening.finish(),
                Phase::Reply(reply) if reply.is_uploading => {
                    reply.is_uploading = false;
                    exchange.outputs.push_back(Output::RequestEnd);
                }
                _ => {}
            }
            exchange.request_room = exchange.request.limits.request;
            exchange.advance_intake(now);
            Ok(())
        });
    }

    pub(crate) fn open(
        context: Context,
        head: RequestHead<'_>,
        carrier: Carrier,
        now: Instant,
    ) -> Self {
        let mut exchange = Self::unstarted(context, head, carrier, now);
        if let Err(stop) = exchange.start(head, now) {
            exchange.turn_away(&stop, now);
        }
        exchange
    }

    /// Answers a request that its front cannot carry. `head` is as much as is known of it.
    pub(crate) fn refused(
        context: Context,
        head: Option<RequestHead<'_>>,
        carrier: Carrier,
        stop: impl Into<Stop>,
        now: Instant,
    ) -> Self {
        let head = head.unwrap_or(RequestHead::new("", "", &[]));
        let mut exchange = Self::unstarted(context, head, carrier, now);
        exchange.turn_away(&stop.into(), now);
        exchange
    }

    /// The head that the server will get, while the request is still being received or judged.
    pub(crate) fn coming_head(&self) -> Option<&ForwardedRequest> {
        if let Phase::Intake(intake) = &self.phase { Some(&intake.head) } else { None }
    }

    /// Whether the request is whole, and waits for a worker or the sidecar.
    pub(crate) fn is_screening(&self) -> bool {
        match &self.phase {
            Phase::Intake(intake) => intake.screening.has_ended(),
            Phase::Messaging(messaging) => messaging.is_screening(),
            Phase::Reply(_) | Phase::Ended => false,
        }
    }

    pub(super) fn advance_intake(&mut self, now: Instant) {
        let Phase::Intake(intake) = &mut self.phase else { return };
        let admitted = self.context.admit(&self.request.caller, now).map_err(Stop::from);
        let screened = admitted.and_then(|()| intake.screening.poll(&self.context.policy, now));
        let has_ended = intake.screening.has_ended();
        let is_monitored = intake.screening.info().map(|info| info.inspected.profile.is_monitored);
        let result = match screened {
            Ok(false) => Ok(()),
            Ok(true) => self.forward(now),
            Err(stop)
                if stop.is_of_scope()
                    && has_ended
                    && is_monitored.is_some_and(|it| it || self.context.is_dry_run) =>
            {
                self.context.watch.get_or_insert_default().note(stop);
                self.forward(now)
            }
            Err(stop) => Err(stop),
        };
        if let Err(stop) = result {
            self.turn_away(&stop, now);
        }
    }

    fn unstarted(
        mut context: Context,
        head: RequestHead<'_>,
        carrier: Carrier,
        now: Instant,
    ) -> Self {
        context.watch = context.is_dry_run.then(Arc::default);
        let Context { host, policy, .. } = &context;
        let mut request = RequestInfo::new(
            host,
            policy,
            context.caller(),
            (head.method, head.target),
            Headers(head.headers),
            now,
        );
        request.carrier = carrier;
        if request.is_grpc() {
            request.limits.is_upload = carrier == Carrier::GrpcCall;
        }
        Self {
            memory: MemoryReservation::new(&host.memory),
            request_room: request.limits.request,
            context,
            request,
            phase: Phase::Ended,
            outputs: VecDeque::new(),
            delivery: Delivery::new(now),
            screened_message: None,
            stop: None,
            remains: None,
        }
    }

    /// Fails for what the head alone tells.
    fn start(&mut self, head: RequestHead<'_>, now: Instant) -> Result<(), Stop> {
        let Context { host, policy, waker, .. } = &self.context;
        let headers = Headers(head.headers);
        let limits = self.request.limits;
        let length = content_length(headers);
        if !are_single_lines(head.headers) {
            return Err(ClientFault::Malformed(httparse::Error::HeaderValue).into());
        } else if length > Some(limits.request) {
            return Err(ClientFault::TooLarge(limits.request).into());
        } else if self.request.caller.keys.len() > MAX_KEYS {
            return Err(ClientFault::TooManyKeys.into());
        } else if head.method == "CONNECT" {
            return Err(ClientFault::Tunnel.into());
        } else if policy.withholds_replies() && resumes_a_stream(head.target) {
            return Err(ClientFault::Resumes.into());
        }
        self.context.admit(&self.request.caller, now)?;

        let mut forwarded = forwarded_head(host, &self.request, head);
        let json_length = headers.first(JSON_LENGTH_HEADER).map(<[u8]>::to_vec);
        if limits.is_upload {
            forwarded.length = length;
            return self.begin_reply(forwarded, json_length, now);
        }
        let decompressor = Decompressor::new(headers).map_err(|_| ClientFault::Encoding)?;
        let screening =
            Screening::new(host, policy, waker, self.request.clone(), decompressor, length);
        self.phase = Phase::Intake(Box::new(Intake { screening, head: forwarded, json_length }));
        Ok(())
    }

    fn take_request_body(&mut self, bytes: &[u8]) -> Result<(), Stop> {
        let room = self.request_room.checked_sub(bytes.len() as u64);
        self.request_room = room.ok_or(ClientFault::TooLarge(self.request.limits.request))?;
        match &mut self.phase {
            Phase::Intake(intake) if !intake.screening.has_ended() => {
                intake.screening.push(bytes)?
            }
            Phase::Reply(reply) if reply.is_uploading && !bytes.is_empty() => {
                self.outputs.push_back(Output::RequestBody(bytes.to_vec()));
            }
            _ => {}
        }
        Ok(())
    }

    fn forward(&mut self, now: Instant) -> Result<(), Stop> {
        let Phase::Intake(intake) = std::mem::replace(&mut self.phase, Phase::Ended) else {
            return Ok(());
        };
        let Intake { screening, mut head, mut json_length } = *intake;
        let mut draft = screening.into_draft().ok_or(ClientFault::Overloaded)?;
        if draft.info.inspected.profile.is_monitored {
            draft.undo_edits();
        }
        let (info, body) = draft.into_request();
        let kept = (info.inspected.conversation.clone(), info.inspected.sent.clone());
        self.remains = self.context.host.disposer().defer(body.len(), kept);
        self.request = info;
        // The server must cut the body where the guard has. A length of 0 means no JSON at all.
        let inspected = &self.request.inspected;
        if let Some(header) = json_length.as_mut().filter(|header| *header != b"0")
            && (inspected.is_rewritten || inspected.binary_length > 0)
        {
            *header = body.len().saturating_sub(inspected.binary_length).to_string().into_bytes();
        }
        head.length = Some(body.len() as u64);
        self.begin_reply(head, json_length, now)?;
        if !body.is_empty() {
            self.outputs.push_back(Output::RequestBody(body));
        }
        self.outputs.push_back(Output::RequestEnd);
        Ok(())
    }

    fn begin_reply(
        &mut self,
        mut head: Box<ForwardedRequest>,
        json_length: Option<Vec<u8>>,
        now: Instant,
    ) -> Result<(), Stop> {
        if self.request.inspected.profile.is_monitored && !self.context.is_dry_run {
            self.context.watch.get_or_insert_default();
            self.delivery.is_relayed = true;
        }
        let reply = Reply::new(
            self.context.for_reply(&self.request, true),
            self.request.limits.is_upload,
            now,
        )?;
        // The reply is not generated if what is kept of the request does not fit.
        if !self.memory.try_resize(reply.gate.request_memory(), self.context.policy.limits.memory) {
            return Err(ClientFault::OutOfMemory.into());
        }
        if let Some(length) = json_length {
            head.headers.push(JSON_LENGTH_HEADER, length);
        }
        self.phase = Phase::Reply(Box::new(reply));
        self.delivery.traffic.asked_at = Some(now);
        self.outputs.push_back(Output::RequestHead(head));
        Ok(())
    }
}

fn forwarded_head(
    host: &Host,
    request: &RequestInfo,
    head: RequestHead<'_>,
) -> Box<ForwardedRequest> {
    let sent = Headers(head.headers);
    let replaced = &REPLACED[usize::from(request.limits.is_upload)..];
    let mut headers = HeaderList::default();
    match &host.remote_server {
        // Whoever runs that server has no need of the clients' addresses.
        Some(authority) => {
            headers.push("Host", authority);
            headers.forward(sent, &[replaced, &["host"]].concat());
        }
        None => {
            headers.forward(sent, replaced);
            let client = request.caller.address.to_string();
            let chain = Vec::from_iter(sent.values("x-forwarded-for").chain([client.as_bytes()]));
            headers.push("X-Forwarded-For", chain.join(&b", "[..]));
        }
    }

    // Some versions of llama.cpp serve their web page only in gzip.
    let is_page =
        head.method == "GET" && sent.items("accept").any(|kind| kind.starts_with(b"text/html"));
    let takes_gzip = is_page && sent.lists("accept-encoding", "gzip");
    headers.push("Accept-Encoding", if takes_gzip { "gzip" } else { "identity" });
    Box::new(ForwardedRequest {
        method: head.method.into(),
        target: head.target.into(),
        headers,
        length: None,
    })
}

/// Headers that the guard answers, rewrites or forbids. An upload keeps the first.
const REPLACED: &[&str] = &[
    "content-encoding",
    "accept-encoding",
    "expect",
    "http2-settings",
    "x-forwarded-for",
    ROLLBACK_HEADER,
    JSON_LENGTH_HEADER,
    // With these, a client could fetch a secret in pieces too short to match.
    "if-range",
    "range",
    // Compressed frames could not be read.
    "sec-websocket-extensions",
    // llama.cpp would go on generating after a reset.
    "x-conversation-id",
];
