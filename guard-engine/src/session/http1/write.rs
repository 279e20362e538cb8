//! Puts HTTP/1's framing on what an exchange gives.

use std::time::Instant;

use super::{Next, Transaction};
use crate::exchange::{Ending, ForwardedRequest, ForwardedResponse, Output, Source};
use crate::session::HIGH_WATER;
use crate::session::outbox::{Outbox, Server};
use crate::session::send_buffer::SendBuffer;
use crate::wire::body::{self, BodyLength};
use crate::wire::http;

impl Transaction {
    /// Moves all that the exchange has for either side into `outbox`.
    #[inline]
    pub(in crate::session) fn write(&mut self, outbox: &mut Outbox, now: Instant) -> Option<Next> {
        if let Some(websocket) = &mut self.websocket {
            websocket.write(&mut self.exchange, outbox);
            if outbox.server == Server::None && self.exchange.has_delivered_all() {
                self.exchange.handle_client_end(now);
                self.next = Some(Next::Close);
            }
        }
        self.write_outputs(outbox);
        self.next.take()
    }

    #[inline]
    pub(super) fn write_outputs(&mut self, outbox: &mut Outbox) {
        while let Some(output) = self.exchange.poll() {
            match output {
                Output::ResponseBody(bytes) if bytes.len() > outbox.max_copied => {
                    self.write_large_body(&mut outbox.to_client)
                }
                Output::ResponseBody(bytes) => {
                    write_body(self.response_framing, bytes, &mut outbox.to_client.bytes)
                }
                Output::RequestHead(head) => self.write_request_head(&head, outbox),
                Output::RequestBody(body) => self.write_request_body(body, outbox),
                Output::RequestEnd => end_body(self.request_framing, &mut outbox.to_server.bytes),
                Output::CancelRequest => outbox.reset_server(),
                Output::Record(record) => outbox.records.push_back(record),
                Output::ResponseHead(head) => {
                    self.write_response_head(&head, &mut outbox.to_client.bytes)
                }
                Output::End(ending) => self.next = Some(self.end(ending, outbox)),
            }
        }
    }

    /// The server always gets HTTP/1.1, whose framing tells a finished reply from a dead server.
    fn write_request_head(&mut self, head: &ForwardedRequest, outbox: &mut Outbox) {
        let out = &mut outbox.to_server.bytes;
        out.extend_from_slice(format!("{} {} HTTP/1.1\r\n", head.method, head.target).as_bytes());
        out.extend_from_slice(&head.headers.lines);
        if self.traits.is_http_10 && !self.traits.has_host {
            http::write_header("Host", "localhost", out);
        }
        if self.traits.wants_websocket {
            out.extend_from_slice(UPGRADE);
        }
        self.request_framing =
            self.traits.declared.map(|declared| head.length.map_or(declared, BodyLength::Exactly));
        if let Some(framing) = self.request_framing {
            http::write_body_length(framing, out);
        }
        out.extend_from_slice(b"\r\n");
        outbox.connect();
        self.next = Some(Next::Forwarded);
    }

    fn write_request_body(&self, body: Vec<u8>, outbox: &mut Outbox) {
        if self.exchange.limits().is_upload {
            write_body(self.request_framing, &body, &mut outbox.to_server.bytes);
        } else {
            outbox.send_request_body(body);
        }
    }

    fn write_response_head(&mut self, head: &ForwardedResponse, out: &mut Vec<u8>) {
        out.extend_from_slice(format!("HTTP/1.1 {} {}\r\n", head.status, head.reason).as_bytes());
        out.extend_from_slice(&head.headers.lines);
        let framing = match head.length {
            Some(length) => BodyLength::Exactly(length),
            None if self.is_websocket() || self.has_no_body(head.status) => BodyLength::Exactly(0),
            None if self.traits.is_http_10 => BodyLength::UntilClose,
            None => BodyLength::Chunked,
        };
        self.response_framing = Some(framing);
        if head.length.is_some() || framing == BodyLength::Chunked {
            http::write_body_length(framing, out);
        }
        self.closes |= head.source == Source::Refusal || framing == BodyLength::UntilClose;
        if self.is_websocket() {
            out.extend_from_slice(UPGRADE);
            self.next = Some(Next::Upgraded);
        } else if self.closes {
            http::write_header("Connection", "close", out);
        } else if self.traits.is_http_10 {
            http::write_header("Connection", "keep-alive", out);
        }
        out.extend_from_slice(b"\r\n");
        // A flow's answers to pipelined requests would pile up unread.
        self.closes |= head.source == Source::Flow && out.len() >= HIGH_WATER;
    }

    #[cold]
    fn write_large_body(&mut self, out: &mut SendBuffer) {
        let body = self.exchange.take_response_body();
        let is_chunked = self.response_framing == Some(BodyLength::Chunked);
        if is_chunked {
            out.bytes.extend_from_slice(format!("{:x}\r\n", body.len()).as_bytes());
        }
        out.push_large(body);
        if is_chunked {
            out.bytes.extend_from_slice(b"\r\n");
        }
    }

    fn end(&mut self, ending: Ending, outbox: &mut Outbox) -> Next {
        if self.is_response_read()
            && self.server_is_reusable
            && outbox.server != Server::None
            && outbox.to_server.len() == 0
        {
            outbox.server = Server::Reused;
        } else {
            outbox.reset_server();
        }
        match ending {
            Ending::Complete => {
                end_body(self.response_framing, &mut outbox.to_client.bytes);
                let goes_on = !self.closes && self.is_request_read() && !self.is_websocket();
                if goes_on { Next::KeepAlive } else { Next::Close }
            }
            // A close would look like this body's proper end.
            Ending::Truncated if self.response_framing == Some(BodyLength::UntilClose) => {
                Next::Reset
            }
            Ending::Truncated => Next::Close,
            Ending::Reset => Next::Reset,
        }
    }
}

#[inline]
fn write_body(framing: Option<BodyLength>, bytes: &[u8], out: &mut Vec<u8>) {
    if framing == Some(BodyLength::Chunked) {
        body::write_chunk(bytes, out);
    } else {
        out.extend_from_slice(bytes);
    }
}

fn end_body(framing: Option<BodyLength>, out: &mut Vec<u8>) {
    write_body(framing, &[], out);
}

const UPGRADE: &[u8] = b"Connection: Upgrade\r\nUpgrade: websocket\r\n";
