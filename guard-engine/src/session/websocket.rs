//! The WebSocket front: it takes the frames off messages, and passes control frames on.

use std::time::Instant;

use super::outbox::Outbox;
use crate::error::{ClientFault, ServerFault};
use crate::exchange::{Exchange, Message};
use crate::policy::Limits;
use crate::wire::websocket::{self, CLOSE, FrameError, MessageReader};

pub(super) struct WebSocket {
    from_client: MessageReader,
    from_server: MessageReader,
    /// The opcode and the mask of the client's message that is being judged.
    opcode: u8,
    mask: Option<[u8; 4]>,
    /// The server's close frame waits here until what came before it has left.
    close: Option<Vec<u8>>,
}

impl WebSocket {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            from_client: MessageReader::new(limits.request),
            from_server: MessageReader::new(limits.reply.min(limits.event as u64)),
            opcode: websocket::TEXT,
            mask: None,
            close: None,
        }
    }

    /// The bytes of messages that are not whole yet, or wait for their turn.
    pub(super) fn unfinished(&self) -> usize {
        self.from_client.unfinished() + self.from_server.unfinished()
    }

    /// Messages are judged one at a time, so that they keep their order.
    pub(super) fn read_client(
        &mut self,
        bytes: &[u8],
        exchange: &mut Exchange,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        self.from_client.push(bytes);
        while !exchange.is_screening() {
            self.write(exchange, outbox);
            let fault = match self.from_client.next() {
                Ok(None) => return,
                Ok(Some(_)) if exchange.has_ended() => continue,
                Ok(Some(message)) if message.is_control => {
                    websocket::write(message.bytes, message.mask, &mut outbox.to_server.bytes);
                    continue;
                }
                Ok(Some(message)) => {
                    let Some((&opcode, payload)) = message.bytes.split_first() else { continue };
                    self.opcode = opcode;
                    self.mask = message.mask;
                    exchange.handle_client_message(payload, now);
                    continue;
                }
                Err(FrameError::TooLarge) => ClientFault::TooLarge(exchange.limits().request),
                Err(FrameError::Malformed) => ClientFault::Framing(MALFORMED),
            };
            self.from_client = MessageReader::new(0);
            return exchange.refuse(fault, now);
        }
    }

    pub(super) fn read_server(
        &mut self,
        bytes: &[u8],
        exchange: &mut Exchange,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if !exchange.awaits_server() {
            return;
        }
        self.from_server.push(bytes);
        exchange.note_first_byte(now);
        while exchange.awaits_server() {
            match self.from_server.next() {
                Ok(None) => return,
                Ok(Some(message)) if !message.is_control => {
                    exchange.handle_server_message(message.bytes, now)
                }
                Ok(Some(message)) if message.bytes.first() == Some(&CLOSE) => {
                    self.close = Some(masked_control(exchange, message.bytes));
                    exchange.handle_server_close(now);
                }
                Ok(Some(message)) => {
                    let control = masked_control(exchange, message.bytes);
                    self.write(exchange, outbox);
                    websocket::write(&control, None, &mut outbox.to_client.bytes);
                }
                Err(error) => exchange.fail(server_fault(error, exchange.limits()), now),
            }
        }
    }

    pub(super) fn write(&mut self, exchange: &mut Exchange, outbox: &mut Outbox) {
        exchange.drain_messages(|message| match message {
            Message::ToClient(message) => {
                websocket::write(message, None, &mut outbox.to_client.bytes)
            }
            Message::ToServer(payload) => {
                websocket::write(
                    &[&[self.opcode], payload].concat(),
                    self.mask,
                    &mut outbox.to_server.bytes,
                );
            }
        });
        if let Some(frame) = self.close.take_if(|_| exchange.has_delivered_all()) {
            websocket::write(&frame, None, &mut outbox.to_client.bytes);
        }
    }
}

fn server_fault(error: FrameError, limits: Limits) -> ServerFault {
    match error {
        FrameError::TooLarge if limits.reply < limits.event as u64 => {
            ServerFault::TooLarge(limits.reply)
        }
        FrameError::TooLarge => ServerFault::EventTooLarge(limits.event),
        FrameError::Malformed => ServerFault::Malformed(MALFORMED),
    }
}

/// A close frame's reason can quote anything. If a rule matches in it, only the code is left.
fn masked_control(exchange: &Exchange, message: &[u8]) -> Vec<u8> {
    let header = if message.first() == Some(&CLOSE) { 3 } else { 1 };
    let (kept, text) = message.split_at(message.len().min(header));
    [kept, if exchange.would_mask(text) { &[] } else { text }].concat()
}

const MALFORMED: &str = "a WebSocket frame is malformed";
