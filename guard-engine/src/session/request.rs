//! Reads a request whole, and writes it anew for the server, so that the two cannot disagree on
//! where it ends.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use super::consultation::PendingFlows;
use super::context::Context;
use super::summary::{ROLLBACK_HEADER, RequestInfo, resumes_a_stream};
use crate::caller::MAX_KEYS;
use crate::dialect::{JSON_LENGTH_HEADER, may_have_text};
use crate::error::{ClientFault, Stop};
use crate::gate::SentPrompt;
use crate::wire::body::{self, BodyLength, BodyReader};
use crate::wire::compress::Decompressor;
use crate::wire::http::{self, Headers, MAX_HEADERS};

pub(super) struct Request {
    pub(super) summary: RequestInfo,
    pub(super) expects_continue: bool,
    /// For the server, up to its framing.
    head: Vec<u8>,
    /// The header that says where binary tensors begin, which masking may move.
    json_length: Option<Vec<u8>>,
    declared: Option<BodyLength>,
    reader: BodyReader,
    decompressor: Option<Decompressor>,
    /// Bytes of the body so far, as they were sent.
    size: u64,
    body: Vec<u8>,
    /// Why the head alone is refused.
    fault: Option<ClientFault>,
    /// While flows wait for the sidecar.
    consultation: Option<Box<PendingFlows>>,
    /// In monitor mode, the server does not wait for that.
    pub(super) early_reply: Vec<u8>,
}

/// Names the protocols that would otherwise fail as a bad head, or never complete one.
pub(super) fn check_protocol(start: &[u8]) -> Result<(), ClientFault> {
    match start {
        [0x16, 0x03, ..] => Err(ClientFault::Tls),
        _ if start.starts_with(b"PRI * HTTP/2") => Err(ClientFault::Http2),
        [0x16] | [b'!'..=b'~', ..] | [] => Ok(()),
        _ => Err(ClientFault::Malformed(httparse::Error::Token)),
    }
}

impl Request {
    pub(super) fn parse(head: &[u8], context: &Context, now: Instant) -> Result<Self, ClientFault> {
        let policy = &context.policy;
        let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut slots);
        parsed.parse(head).map_err(|error| match error {
            httparse::Error::TooManyHeaders => ClientFault::HeadTooLarge,
            error => ClientFault::Malformed(error),
        })?;
        let (Some(method), Some(target), Some(version)) =
            (parsed.method, parsed.path, parsed.version)
        else {
            return Err(ClientFault::Malformed(httparse::Error::NewLine));
        };
        let (headers, is_http_11) = (Headers(parsed.headers), version == 1);
        let declared = headers.body_length(is_http_11).map_err(ClientFault::Framing)?;
        let summary = RequestInfo::new(context, (method, target), headers, is_http_11, now);
        let reader = BodyReader::new(declared.unwrap_or(BodyLength::Exactly(0)));
        let expectation = headers.first("expect").filter(|_| is_http_11);
        let decompressor =
            if summary.limits.is_upload { Ok(None) } else { Decompressor::new(headers) };

        let fault = match declared {
            Some(BodyLength::Exactly(length)) if length > summary.limits.request => {
                Some(ClientFault::TooLarge(summary.limits.request))
            }
            _ if summary.caller.keys.len() > MAX_KEYS => Some(ClientFault::TooManyKeys),
            _ if method == "CONNECT" => Some(ClientFault::Tunnel),
            _ if expectation.is_some_and(|value| !value.eq_ignore_ascii_case(b"100-continue")) => {
                Some(ClientFault::Expectation)
            }
            _ if decompressor.is_err() => Some(ClientFault::Encoding),
            _ if policy.withholds_replies() && resumes_a_stream(target) => {
                Some(ClientFault::Resumes)
            }
            _ => None,
        };
        Ok(Self {
            head: forwarded_head(&summary, target, headers),
            json_length: headers.first(JSON_LENGTH_HEADER).map(<[u8]>::to_vec),
            summary,
            expects_continue: expectation.is_some() && !reader.is_done(),
            declared,
            reader,
            decompressor: decompressor.unwrap_or_default(),
            size: 0,
            body: Vec::new(),
            fault,
            consultation: None,
            early_reply: Vec::new(),
        })
    }

    /// Refuses by the head alone.
    pub(super) fn admit(&mut self) -> Result<(), ClientFault> {
        self.fault.take().map_or(Ok(()), Err)
    }

    /// Takes the body off `input`, and returns whether it is complete.
    pub(super) fn push(&mut self, input: &mut &[u8]) -> Result<bool, ClientFault> {
        let limit = self.summary.limits.request;
        if let (Some(BodyLength::Exactly(length)), 0) = (self.declared, self.body.capacity()) {
            // With room for the head. Pages cost nothing until they are written.
            self.body.reserve(length.min(4 << 20) as usize + self.head.len() + 64);
        }
        while let Some(mut content) = self.next_content(input)? {
            let Some(decompressor) = &mut self.decompressor else {
                self.body.extend_from_slice(content);
                continue;
            };
            while let Some(block) =
                decompressor.next(&mut content).map_err(|_| ClientFault::Encoding)?
            {
                if (self.body.len() + block.len()) as u64 > limit {
                    return Err(ClientFault::TooLarge(limit));
                }
                self.body.extend_from_slice(block);
            }
        }
        if let Some(mut decompressor) = self.decompressor.take_if(|_| self.reader.is_done()) {
            decompressor.finish().map_err(|_| ClientFault::Encoding)?;
        }
        Ok(self.reader.is_done())
    }

    /// Judges the complete request, and appends it for the server. Returns false while flows wait
    /// for the sidecar.
    pub(super) fn forward(
        &mut self,
        context: &Context,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<bool, Stop> {
        if self.consultation.is_none() {
            let RequestInfo { prompt, caller, path, attempt, .. } = &mut self.summary;
            if let Some(attempt) = attempt.as_mut().filter(|_| context.policy.abort.resets) {
                attempt.body = context.host.fingerprint(&self.body);
            }
            let mut is_masked = false;
            if let Cow::Owned(masked) = prompt.judge(&context.policy, (caller, path), &self.body)? {
                self.body = masked;
                is_masked = true;
            }
            // The server must cut the body where the guard has. A length of 0 means no JSON at all.
            if let Some(header) = self.json_length.as_mut().filter(|header| *header != b"0")
                && (is_masked || prompt.binary_length > 0)
            {
                *header = (self.body.len() - prompt.binary_length).to_string().into_bytes();
            }
            if may_have_text(path) {
                self.consultation =
                    PendingFlows::begin(context, &mut self.summary, now)?.map(Box::new);
            }
        }
        if !self.consultation.as_mut().map_or(Ok(true), |own| own.is_ready(now))? {
            return Ok(false);
        }
        if let Some(shortened) = self
            .consultation
            .take()
            .map(|own| own.conclude(&mut self.summary))
            .transpose()?
            .flatten()
        {
            self.body = shortened;
        }
        self.remember_prompt(context);
        self.write_head(self.declared.map(|_| BodyLength::Exactly(self.body.len() as u64)), out);
        // The body's memory is warm, and a new buffer's would have to be faulted in.
        self.body.splice(..0, out.drain(..));
        *out = std::mem::take(&mut self.body);
        Ok(true)
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.consultation.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.consultation.as_ref().map(|own| own.due)
    }

    /// So that another policy judges it too.
    pub(super) fn stop_waiting(&mut self) {
        (self.consultation, self.summary.prompt.conversation) = (None, Arc::default());
    }

    pub(super) fn begin_upload(&self, out: &mut Vec<u8>) {
        self.write_head(self.declared, out);
    }

    /// Passes the body on as it comes, and returns whether it is complete.
    pub(super) fn upload(
        &mut self,
        input: &mut &[u8],
        out: &mut Vec<u8>,
    ) -> Result<bool, ClientFault> {
        let is_chunked = self.declared == Some(BodyLength::Chunked);
        while let Some(content) = self.next_content(input)? {
            if is_chunked {
                body::write_chunk(content, out)
            } else {
                out.extend_from_slice(content)
            }
        }
        if is_chunked && self.reader.is_done() {
            body::write_chunk(&[], out);
        }
        Ok(self.reader.is_done())
    }

    pub(super) fn memory(&self) -> usize {
        self.body.len() + self.early_reply.len() + self.summary.prompt.conversation.size
    }

    /// How much more of the body is allowed.
    pub(super) fn room(&self) -> u64 {
        self.summary.limits.request.saturating_sub(self.size)
    }

    /// In case the reply has the prompt's token ids. A prompt is not kept at the cost of others.
    fn remember_prompt(&mut self, context: &Context) {
        let RequestInfo { prompt, path, .. } = &mut self.summary;
        // A form holds files, and no server returns the ids of its fields.
        let is_form = prompt.boundary.is_some() && self.body.starts_with(b"--");
        if is_form || !may_have_text(path) {
            return;
        }
        let room = (context.policy.limits.memory / 2).saturating_sub(context.host.held());
        if self.body.len() <= SentPrompt::MAX_KEPT.min(room) {
            prompt.sent = Arc::new(SentPrompt::keep(&self.body));
        } else {
            prompt.sent.scan(&self.body, &prompt.profile.replies);
        }
    }

    fn next_content<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, ClientFault> {
        let content = self.reader.next(input).map_err(|_| ClientFault::Chunk)?;
        self.size += content.map_or(0, |content| content.len() as u64);
        if self.size > self.summary.limits.request {
            return Err(ClientFault::TooLarge(self.summary.limits.request));
        }
        Ok(content)
    }

    fn write_head(&self, length: Option<BodyLength>, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.head);
        if let Some(length) = &self.json_length {
            http::write_header(JSON_LENGTH_HEADER, length, out);
        }
        if let Some(length) = length {
            http::write_body_length(length, out);
        }
        out.extend_from_slice(b"\r\n");
    }
}

/// Always HTTP/1.1, whose framing tells a finished reply from a dead server.
fn forwarded_head(request: &RequestInfo, target: &str, headers: Headers<'_>) -> Vec<u8> {
    let mut head = format!("{} {target} HTTP/1.1\r\n", request.method).into_bytes();
    headers.forward(&REPLACED[usize::from(request.limits.is_upload)..], &mut head);
    if !request.is_http_11 && headers.first("host").is_none() {
        http::write_header("Host", "localhost", &mut head);
    }
    let client = request.caller.address.to_string();
    let chain: Vec<_> = headers.values("x-forwarded-for").chain([client.as_bytes()]).collect();
    http::write_header("X-Forwarded-For", chain.join(&b", "[..]), &mut head);

    // Some versions of llama.cpp serve their web page only in gzip.
    let is_page = request.method == "GET"
        && headers.items("accept").any(|kind| kind.starts_with(b"text/html"));
    let encoding =
        if is_page && headers.lists("accept-encoding", "gzip") { "gzip" } else { "identity" };
    http::write_header("Accept-Encoding", encoding, &mut head);
    if request.wants_websocket {
        head.extend_from_slice(b"Connection: Upgrade\r\nUpgrade: websocket\r\n");
    }
    head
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
