//! Takes HTTP/1's framing off a request and its reply, and gives the rest to their exchange.
//!
//! Both are read to their ends even if the exchange is over, since monitor mode must find the next.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{Reading, RequestTraits, Transaction};
use crate::error::{ClientFault, ServerFault};
use crate::exchange::{Context, Exchange, RequestHead, ResponseHead};
use crate::request::Carrier;
use crate::session::outbox::Outbox;
use crate::session::websocket::WebSocket;
use crate::wire::body::{BodyLength, BodyReader};
use crate::wire::http::{HeadBuffer, Headers, MAX_HEADERS};

/// Takes bytes off `input` up to the end of a request's head. Gives its transaction once the head
/// is whole, or has been refused.
pub(in crate::session) fn read_head(
    head: &mut HeadBuffer,
    input: &mut &[u8],
    context: &Context,
    now: Instant,
) -> Option<Box<Transaction>> {
    let is_whole = head.fill(input).map_err(|_| ClientFault::HeadTooLarge);
    let opened = match check_protocol(head.bytes()).and(is_whole) {
        Ok(false) => return None,
        Ok(true) => open(&head.take(), context, now),
        Err(fault) => Err(fault),
    };
    Some(opened.unwrap_or_else(|fault| Transaction::refused(context, fault, now)))
}

impl Transaction {
    /// Takes what is left of the request off `input`.
    pub(in crate::session) fn read_client(
        &mut self,
        input: &mut &[u8],
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if let Some(websocket) = &mut self.websocket {
            return websocket.read_client(std::mem::take(input), &mut self.exchange, outbox, now);
        }
        let Reading::Body(reader) = &mut self.request else { return };
        loop {
            match reader.next(input) {
                Ok(Some(content)) => self.exchange.handle_request_body(content, now),
                Ok(None) => break,
                Err(_) => {
                    self.request = Reading::Lost;
                    return self.exchange.refuse(ClientFault::Chunk, now);
                }
            }
        }
        if reader.is_done() {
            self.request = Reading::Done;
            self.exchange.handle_request_end(now);
        }
    }

    /// Takes what is left of the reply off `input`.
    #[inline]
    pub(in crate::session) fn read_server(
        &mut self,
        input: &mut &[u8],
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if let Err(fault) = self.read_response(input, now) {
            self.response = Reading::Lost;
            self.exchange.fail(fault, now);
        }
        if self.is_websocket() {
            self.read_server_frames(std::mem::take(input), outbox, now);
        }
    }

    #[inline]
    fn read_response(&mut self, input: &mut &[u8], now: Instant) -> Result<(), ServerFault> {
        while let Reading::Head(head) = &mut self.response {
            self.has_server_spoken = true;
            self.exchange.note_first_byte(now);
            if !head.fill(input).map_err(|_| ServerFault::HeadTooLarge)? {
                return Ok(());
            }
            let head = head.take();
            self.read_response_head(&head, now)?;
        }
        let Reading::Body(reader) = &mut self.response else { return Ok(()) };
        while let Some(content) = reader.next(input).map_err(|_| ServerFault::Chunk)? {
            self.exchange.handle_response_body(content, now);
        }
        if reader.is_done() {
            self.response = Reading::Done;
            self.exchange.handle_response_end(now);
        }
        Ok(())
    }

    fn read_server_frames(&mut self, bytes: &[u8], outbox: &mut Outbox, now: Instant) {
        // The head that agrees to the WebSocket leaves before any frame.
        if self.response_framing.is_none() {
            self.write_outputs(outbox);
        }
        if let Some(websocket) = &mut self.websocket {
            websocket.read_server(bytes, &mut self.exchange, outbox, now);
        }
    }

    fn read_response_head(&mut self, bytes: &[u8], now: Instant) -> Result<(), ServerFault> {
        let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut slots);
        let status = match (parsed.parse(bytes), parsed.code) {
            (Ok(_), Some(status)) => status,
            (Err(httparse::Error::TooManyHeaders), _) => return Err(ServerFault::HeadTooLarge),
            _ => return Err(ServerFault::Malformed("its head cannot be parsed")),
        };
        let headers = Headers(parsed.headers);
        let head = ResponseHead::new(status, parsed.headers)
            .with_reason(parsed.reason.unwrap_or_default());
        let is_websocket = self.traits.wants_websocket
            && headers.lists("upgrade", "websocket")
            && headers.first("sec-websocket-extensions").is_none();
        match status {
            101 if is_websocket => {
                self.response = Reading::Done;
                self.websocket = Some(Box::new(WebSocket::new(self.exchange.limits())));
                self.exchange.upgrade(head, now);
            }
            101 => return Err(ServerFault::Malformed("it switches protocols unasked")),
            ..200 => {}
            _ => {
                let is_http_11 = parsed.version == Some(1);
                let declared = headers.body_length(is_http_11).map_err(ServerFault::Malformed)?;
                let length = if self.has_no_body(status) {
                    BodyLength::Exactly(0)
                } else {
                    declared.unwrap_or(BodyLength::UntilClose)
                };
                self.server_is_reusable = headers.keeps_alive(is_http_11);
                self.response = Reading::Body(BodyReader::new(length));
                self.exchange.handle_response_head(head, now);
            }
        }
        Ok(())
    }

    pub(super) fn has_no_body(&self, status: u16) -> bool {
        self.traits.is_head || matches!(status, 204 | 304)
    }
}

/// Names what would otherwise fail as a bad head, or never complete one.
fn check_protocol(start: &[u8]) -> Result<(), ClientFault> {
    match start {
        [0x16, 0x03, ..] => Err(ClientFault::Tls),
        [0x16] | [b'!'..=b'~', ..] | [] => Ok(()),
        _ => Err(ClientFault::Malformed(httparse::Error::Token)),
    }
}

fn open(bytes: &[u8], context: &Context, now: Instant) -> Result<Box<Transaction>, ClientFault> {
    let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut slots);
    parsed.parse(bytes).map_err(|error| match error {
        httparse::Error::TooManyHeaders => ClientFault::HeadTooLarge,
        error => ClientFault::Malformed(error),
    })?;
    let (Some(method), Some(target), Some(version)) = (parsed.method, parsed.path, parsed.version)
    else {
        return Err(ClientFault::Malformed(httparse::Error::NewLine));
    };
    let headers = Headers(parsed.headers);
    let is_http_11 = version == 1;
    let declared = headers.body_length(is_http_11).map_err(ClientFault::Framing)?;
    let reader = BodyReader::new(declared.unwrap_or(BodyLength::Exactly(0)));
    let expectation = headers.first("expect").filter(|_| is_http_11);
    let traits = RequestTraits {
        is_http_10: !is_http_11,
        is_head: method == "HEAD",
        has_host: headers.first("host").is_some() || context.host.remote_server.is_some(),
        keeps_alive: headers.keeps_alive(is_http_11)
            && !context.host.is_draining.load(Ordering::Relaxed),
        expects_continue: expectation.is_some() && !reader.is_done(),
        wants_websocket: is_http_11 && method == "GET" && headers.lists("upgrade", "websocket"),
        declared,
    };
    let head = RequestHead::new(method, target, parsed.headers);
    let exchange = if expectation.is_some_and(|value| !value.eq_ignore_ascii_case(b"100-continue"))
    {
        Exchange::refused(context.clone(), Some(head), Carrier::Http, ClientFault::Expectation, now)
    } else {
        let carrier = if traits.wants_websocket { Carrier::WebSocket } else { Carrier::Http };
        Exchange::open(context.clone(), head, carrier, now)
    };
    Ok(Transaction::new(exchange, Reading::Body(reader), traits))
}
