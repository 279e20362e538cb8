//! A connection that has become a WebSocket. Each message of the server is an event, and each of
//! the client a request; the limits are for one message, and each reply has its own record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::context::Context;
use super::record::{End, Record, Traffic};
use super::summary::RequestInfo;
use crate::error::{ClientFault, Interrupt, ServerFault, Stop};
use crate::gate::{Gate, GateReport, Media};
use crate::policy::Profile;
use crate::wire::frames::Framing;
use crate::wire::websocket::{self, CLOSE, FrameError, MessageReader, TEXT};

pub(super) struct Socket {
    pub(super) request: RequestInfo,
    pub(super) gate: Gate,
    from_client: MessageReader,
    from_server: MessageReader,
    traffic: Traffic,
    /// The server's close frame, until what came before it has left.
    close: Option<Vec<u8>>,
    is_closing: bool,
}

/// Where a socket's results go.
pub(super) struct Outputs<'a> {
    pub(super) to_client: &'a mut Vec<u8>,
    pub(super) to_server: &'a mut Vec<u8>,
    pub(super) records: &'a mut VecDeque<Record>,
}

/// A session's [`Outputs`], with its other fields left free.
macro_rules! outputs {
    ($session:ident) => {
        &mut $crate::session::socket::Outputs {
            to_client: &mut $session.to_client,
            to_server: &mut $session.to_server,
            records: &mut $session.records,
        }
    };
}
pub(super) use outputs;

impl Socket {
    pub(super) fn new(request: RequestInfo, mut gate: Gate) -> Self {
        gate.begin(Media::Events(Framing::Message), false);
        Self {
            from_client: MessageReader::new(request.limits.request),
            from_server: MessageReader::new(request.limits.reply.min(request.limits.event as u64)),
            request,
            gate,
            traffic: Traffic { status: Some(101), ..Traffic::default() },
            close: None,
            is_closing: false,
        }
    }

    /// Bytes of messages that are not whole yet.
    pub(super) fn unfinished(&self) -> usize {
        self.from_client.unfinished() + self.from_server.unfinished()
    }

    /// If it refuses, the client has been told.
    pub(super) fn push_client(
        &mut self,
        context: &Context,
        bytes: &[u8],
        now: Instant,
        out: &mut Outputs<'_>,
    ) -> Result<(), Stop> {
        self.from_client.push(bytes);
        let (code, fault) = loop {
            let message = match self.from_client.next() {
                Ok(Some(message)) => message,
                Ok(None) => return Ok(()),
                Err(FrameError::TooLarge) => {
                    break (TOO_BIG, ClientFault::TooLarge(self.request.limits.request));
                }
                Err(FrameError::Malformed) => {
                    break (PROTOCOL_ERROR, ClientFault::Framing("a WebSocket frame is malformed"));
                }
            };
            if message.is_control {
                websocket::write(message.bytes, message.mask, out.to_server);
                continue;
            }
            if let Err(fault) = context.admit(&self.request.caller, now) {
                break (POLICY_VIOLATION, fault);
            }
            let (opcode, payload) = message.bytes.split_at(1);
            let RequestInfo { prompt, caller, path, .. } = &mut self.request;
            let before = prompt.clone();
            let judged = prompt.judge(&context.policy, (caller, path), payload);
            // A reload, or another model, may have brought them in.
            if prompt.profile.flows.is_some() {
                break (POLICY_VIOLATION, ClientFault::FlowsOnSocket);
            }
            match judged {
                Ok(payload) => {
                    prompt.sent.scan(&payload, &prompt.profile.replies);
                    if prompt.is_new || !Arc::ptr_eq(&prompt.profile, &before.profile) {
                        self.gate
                            .revise(context.terms(&self.request), now)
                            .map_err(Stop::Interrupted)?;
                    }
                    self.traffic.asked_at.get_or_insert(now);
                    websocket::write(&[opcode, &payload].concat(), message.mask, out.to_server);
                }
                // Only this message is refused; the session goes on.
                Err(fault) => {
                    self.tell(context, &fault, out.to_client);
                    let refused =
                        context.close(&self.request, Default::default(), End::Refused(&fault), now);
                    out.records.push_back(refused);
                    self.request.prompt = before;
                }
            }
        };
        self.tell(context, &fault, out.to_client);
        write_close(code, out.to_client);
        Err(Stop::Refused(fault))
    }

    pub(super) fn push_server(
        &mut self,
        context: &Context,
        bytes: &[u8],
        now: Instant,
        out: &mut Outputs<'_>,
    ) -> Result<(), Interrupt> {
        self.from_server.push(bytes);
        self.traffic.first_byte_at.get_or_insert(now);
        let limits = self.request.limits;
        let fault = |error| match error {
            FrameError::TooLarge if limits.reply < limits.event as u64 => {
                ServerFault::TooLarge(limits.reply)
            }
            FrameError::TooLarge => ServerFault::EventTooLarge(limits.event),
            FrameError::Malformed => ServerFault::Malformed("a WebSocket frame is malformed"),
        };
        while let Some(message) =
            self.from_server.next().map_err(fault)?.filter(|_| !self.is_closing)
        {
            let profile = &self.request.prompt.profile;
            if !message.is_control {
                self.gate.push(
                    message.bytes,
                    now,
                    &mut release(&mut self.traffic, now, out.to_client),
                )?;
            } else if message.bytes.first() == Some(&CLOSE) {
                (self.close, self.is_closing) =
                    (Some(masked_control(profile, message.bytes)), true);
                self.gate.finish(true, now, &mut release(&mut self.traffic, now, out.to_client))?;
            } else {
                websocket::write(&masked_control(profile, message.bytes), None, out.to_client);
            }
            self.tidy(context, now, out)?;
        }
        Ok(())
    }

    /// Takes the checks' answers, and keeps the deadlines.
    pub(super) fn poll(
        &mut self,
        context: &Context,
        now: Instant,
        out: &mut Outputs<'_>,
    ) -> Result<(), Interrupt> {
        self.gate.poll(now, &mut release(&mut self.traffic, now, out.to_client))?;
        self.tidy(context, now, out)
    }

    /// Whether the server has sent its close frame.
    pub(super) fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Whether that frame has left too.
    pub(super) fn is_closed(&self) -> bool {
        self.is_closing && self.close.is_none()
    }

    pub(super) fn interrupt(&mut self, interrupt: &Interrupt, to_client: &mut Vec<u8>) {
        for event in self.gate.ending(interrupt, self.request.wants_rollback).into_iter().flatten()
        {
            write_text(&event.data, to_client);
        }
        write_close(if interrupt.is_refusal() { NORMAL } else { SERVER_ERROR }, to_client);
    }

    pub(super) fn account(&self) -> (GateReport, Traffic) {
        (self.gate.report(), self.traffic)
    }

    /// Whether anything has happened since the last record.
    pub(super) fn has_news(&self) -> bool {
        self.traffic.asked_at.is_some()
            || self.traffic.released > 0
            || self.gate.stuck_since().is_some()
    }

    /// Follows up on what has left.
    fn tidy(
        &mut self,
        context: &Context,
        now: Instant,
        out: &mut Outputs<'_>,
    ) -> Result<(), Interrupt> {
        if let Some(frame) = self.close.take_if(|_| self.gate.is_done()) {
            websocket::write(&frame, None, out.to_client);
        }
        if self.is_closing || !self.gate.is_between_replies() {
            return Ok(());
        }
        out.records.push_back(context.close(&self.request, self.account(), End::Complete, now));
        self.traffic = Traffic { status: Some(101), ..Traffic::default() };
        self.request.began = now;
        self.request.prompt.findings.clear();
        Arc::make_mut(&mut self.request.prompt.conversation).forget_prompt();
        self.request.prompt.is_new = false;
        self.gate.renew(context.terms(&self.request), now)
    }

    fn tell(&self, context: &Context, fault: &ClientFault, to_client: &mut Vec<u8>) {
        if let Some(event) = self.gate.error(&fault.message(&context.policy)) {
            write_text(&event.data, to_client);
        }
    }
}

fn release(traffic: &mut Traffic, now: Instant, to_client: &mut Vec<u8>) -> impl FnMut(&[u8]) {
    move |message| {
        traffic.released += message.len().saturating_sub(1) as u64;
        traffic.first_release_at.get_or_insert(now);
        websocket::write(message, None, to_client);
    }
}

/// A close frame's reason can quote anything. If a rule matches in it, only the code is left.
fn masked_control(profile: &Profile, message: &[u8]) -> Vec<u8> {
    let (kept, text) =
        message.split_at(message.len().min(if message.first() == Some(&CLOSE) { 3 } else { 1 }));
    [kept, if profile.would_change(text) { &[] } else { text }].concat()
}

fn write_text(text: &str, out: &mut Vec<u8>) {
    websocket::write(&[&[TEXT], text.as_bytes()].concat(), None, out);
}

fn write_close(code: u16, out: &mut Vec<u8>) {
    websocket::write(&[&[CLOSE], &code.to_be_bytes()[..]].concat(), None, out);
}

const NORMAL: u16 = 1000;
const PROTOCOL_ERROR: u16 = 1002;
const POLICY_VIOLATION: u16 = 1008;
const TOO_BIG: u16 = 1009;
const SERVER_ERROR: u16 = 1011;
