//! A session's steps from a request's first byte until the server has it, or it is turned away.

use std::mem;
use std::time::{Duration, Instant};

use super::record::{End, Traffic};
use super::reply::Reply;
use super::request::{self, Request};
use super::socket::outputs;
use super::summary::RequestInfo;
use super::{Command, Server, Session, State, refusal};
use crate::error::{ClientFault, Stop};
use crate::wire::http::HeadBuffer;

impl Session {
    pub(super) fn read_client(&mut self, mut input: &[u8], now: Instant) {
        while !input.is_empty() {
            let monitors = self.context.policy.monitors() && !self.context.is_dry_run;
            let result = match &mut self.state {
                State::Head(head) if monitors && head.bytes().is_empty() => {
                    (self.state, self.client_due) = (State::Monitor(Box::default()), None);
                    Ok(())
                }
                State::Monitor(monitor) if !monitors && monitor.is_between_exchanges() => {
                    monitor.client_ended(now);
                    monitor.drain(&mut self.records, now);
                    self.state = State::Head(HeadBuffer::default());
                    Ok(())
                }
                // It has no next request at which enforcement could begin.
                State::Monitor(monitor) if !monitors && monitor.is_raw() => {
                    return self.close(Command::ResetClient, now);
                }
                State::Monitor(monitor) => {
                    monitor.push_client(&self.context, input, now);
                    self.to_server.extend_from_slice(input);
                    return self.connect();
                }
                State::Head(_) => self.read_head(&mut input, now),
                State::Body(request) if request.is_waiting() => {
                    return self.pipelined.extend_from_slice(input);
                }
                State::Body(_) => self.read_body(&mut input, now),
                State::Exchange(_) if self.upload.is_some() => self.read_upload(&mut input, now),
                State::Exchange(_) => return self.pipelined.extend_from_slice(input),
                State::Socket(socket) => {
                    match socket.push_client(&self.context, input, now, outputs!(self)) {
                        Ok(()) => return,
                        Err(Stop::Refused(fault)) => return self.refuse(fault, now),
                        Err(Stop::Interrupted(interrupt)) => {
                            return self.interrupt(&interrupt, now);
                        }
                    }
                }
                State::Closing(closing) => {
                    closing.drain = closing.drain.saturating_sub(input.len() as u64);
                    if closing.drain == 0 {
                        self.close(Command::ResetClient, now);
                    }
                    return;
                }
                State::Closed => return,
            };
            if let Err(fault) = result {
                self.refuse(fault, now);
            }
        }
    }

    pub(super) fn refuse(&mut self, fault: ClientFault, now: Instant) {
        self.turn_away(&fault.into(), now);
    }

    fn read_head(&mut self, input: &mut &[u8], now: Instant) -> Result<(), ClientFault> {
        let State::Head(head) = &mut self.state else { return Ok(()) };
        let was_empty = head.bytes().is_empty();
        let is_complete = head.fill(input).map_err(|_| ClientFault::HeadTooLarge);
        request::check_protocol(head.bytes())?;
        if !is_complete? {
            if was_empty && !head.bytes().is_empty() {
                self.client_due = Some(now + STALL);
            }
            return Ok(());
        }
        let mut request = Request::parse(head.bytes(), &self.context, now)?;
        let (admitted, expects_continue) = (request.admit(), request.expects_continue);
        self.state = State::Body(Box::new(request));
        admitted?;
        if expects_continue && input.is_empty() {
            self.to_client.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
        }
        self.read_body(input, now)
    }

    fn read_body(&mut self, input: &mut &[u8], now: Instant) -> Result<(), ClientFault> {
        let State::Body(request) = &mut self.state else { return Ok(()) };
        self.context.admit(&request.summary.caller, now)?;
        if request.summary.limits.is_upload || request.push(input)? {
            self.dispatch(now);
            return self.read_upload(input, now);
        }
        self.client_due = Some(now + STALL);
        Ok(())
    }

    /// Sends a request on, unless it is turned away or has to wait.
    pub(super) fn dispatch(&mut self, now: Instant) {
        let State::Body(request) = &mut self.state else { return };
        self.client_due = None;
        let mut forward = || -> Result<_, Stop> {
            self.context.admit(&request.summary.caller, now)?;
            if request.summary.limits.is_upload {
                request.begin_upload(&mut self.to_server);
            } else if !request.forward(&self.context, now, &mut self.to_server)? {
                return Ok(None);
            }
            Ok(Some(Box::new(Reply::new(&self.context, request.summary.clone(), now)?)))
        };
        let reply = match forward() {
            Ok(Some(reply)) => reply,
            Ok(None) => return,
            Err(stop) => return self.turn_away(&stop, now),
        };
        let early_reply = mem::take(&mut request.early_reply);
        if let State::Body(request) = mem::replace(&mut self.state, State::Exchange(reply)) {
            self.upload = request.summary.limits.is_upload.then_some(request);
        }
        self.server_heard_at = now;
        self.connect();
        if !early_reply.is_empty() {
            self.read_server(&early_reply, now);
        }
    }

    fn read_upload(&mut self, input: &mut &[u8], now: Instant) -> Result<(), ClientFault> {
        if let Some(upload) = &mut self.upload
            && upload.upload(input, &mut self.to_server)?
        {
            (self.upload, self.server_heard_at) = (None, now);
        }
        Ok(())
    }

    fn connect(&mut self) {
        if self.server == Server::None {
            self.server = Server::Fresh;
            self.commands.push_back(Command::Connect);
        }
    }

    pub(super) fn read_pipelined(&mut self, now: Instant) {
        let pipelined = mem::take(&mut self.pipelined);
        self.read_client(&pipelined, now);
    }

    /// Answers a request that the server is not to have, or not all of.
    fn turn_away(&mut self, stop: &Stop, now: Instant) {
        let end = match stop {
            Stop::Refused(fault) => End::Refused(fault),
            Stop::Interrupted(interrupt) => End::Interrupted(interrupt),
        };
        let unread = RequestInfo::unread(&self.context, now);
        let request = match &self.state {
            State::Body(request) => &request.summary,
            State::Exchange(reply) if !reply.has_begun() => &reply.request,
            // The reply is under way, so a status can no longer be sent.
            State::Exchange(_) | State::Socket(_) => {
                let is_told = matches!(self.state, State::Socket(_));
                self.record(end, now);
                return self.finish(
                    if is_told { Command::FinishClient } else { Command::ResetClient },
                    now,
                );
            }
            _ => &unread,
        };
        let (status, ending) = refusal::write(&self.context, request, stop, &mut self.to_client);
        let traffic = Traffic { status: Some(status), ..Traffic::default() };
        self.records.push_back(self.context.close(
            request,
            (Default::default(), traffic),
            end,
            now,
        ));
        self.reset_server();
        self.end_exchange(ending, now);
    }
}

/// How long a client may take over a head, or be silent within a body.
const STALL: Duration = Duration::from_secs(60);
