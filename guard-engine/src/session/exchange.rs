//! A session's steps from the server's first byte to the end of an exchange.

use std::time::Instant;
use std::{io, mem};

use super::delivery::Ending;
use super::record::End;
use super::reply::Step;
use super::socket::{Socket, outputs};
use super::{Closing, Command, Server, ServerEnd, Session, State};
use crate::error::{Interrupt, ServerFault};
use crate::wire::buffer::recycle;
use crate::wire::http::HeadBuffer;

impl Session {
    /// Runs before anything can be released, so nothing leaves under a policy or an authority that
    /// has been revoked.
    #[inline]
    pub(super) fn refresh(&mut self, now: Instant) {
        if self.context.refresh() {
            self.revise(now);
        }
    }

    #[inline]
    pub(super) fn read_server(&mut self, mut bytes: &[u8], now: Instant) {
        if let State::Exchange(reply) = &mut self.state
            && !reply.is_received()
        {
            let step = reply.push(&self.context, &mut bytes, now, &mut self.to_client);
            let is_upgraded = matches!(step, Step::Upgraded);
            self.advance(step, now);
            if !is_upgraded {
                return;
            }
        }
        match &mut self.state {
            State::Socket(socket) => {
                if let Err(interrupt) =
                    socket.push_server(&self.context, bytes, now, outputs!(self))
                {
                    self.interrupt(&interrupt, now);
                }
            }
            State::Monitor(monitor) => {
                self.to_client.extend_from_slice(bytes);
                monitor.push_server(bytes, now);
            }
            State::Body(request) if request.is_waiting() && self.context.is_dry_run => {
                request.early_reply.extend_from_slice(bytes)
            }
            // Nothing was asked, so this connection cannot be trusted with another request.
            _ => self.reset_server(),
        }
    }

    pub(super) fn server_ended(&mut self, end: ServerEnd, now: Instant) {
        let was_reused = self.server == Server::Reused;
        self.reset_server();
        let step = match (&mut self.state, end) {
            (State::Monitor(monitor), _) => {
                monitor.server_ended(end, now);
                monitor.client_ended(now);
                monitor.drain(&mut self.records, now);
                let then = if end == ServerEnd::Closed {
                    Command::FinishClient
                } else {
                    Command::ResetClient
                };
                return self.finish(then, now);
            }
            (State::Exchange(reply), _) if reply.is_received() => return,
            // The server's keep-alive ran out as the request left. Clients retry when they see
            // that happen, so they are shown the same.
            (State::Exchange(reply), _) if was_reused && !reply.has_begun() => {
                self.record(End::Interrupted(&ServerFault::Died.into()), now);
                return self.finish(Command::FinishClient, now);
            }
            (State::Socket(socket), _) if socket.is_closing() => return self.poll_gate(now),
            (State::Exchange(reply), ServerEnd::Closed) => {
                reply.server_closed(now, &mut self.to_client)
            }
            (State::Exchange(_), ServerEnd::Unreachable(io::ErrorKind::QuotaExceeded)) => {
                Step::Interrupted(ServerFault::OutOfDescriptors.into())
            }
            (State::Exchange(_), ServerEnd::Unreachable(cause)) => {
                Step::Interrupted(ServerFault::Unreachable(cause).into())
            }
            (State::Exchange(_) | State::Socket(_), _) => {
                Step::Interrupted(ServerFault::Died.into())
            }
            _ => return,
        };
        self.advance(step, now);
    }

    pub(super) fn poll_gate(&mut self, now: Instant) {
        let step = match &mut self.state {
            State::Exchange(reply) => reply.poll(now, &mut self.to_client),
            State::Socket(socket) => match socket.poll(&self.context, now, outputs!(self)) {
                Ok(()) if socket.is_closed() && self.server == Server::None => {
                    Step::Complete { server_is_reusable: false, ending: Ending::Close }
                }
                result => result.map_or_else(Step::Interrupted, |()| Step::Waiting),
            },
            State::Monitor(monitor) => return monitor.poll(now),
            State::Body(request) if request.is_waiting() => return self.dispatch(now),
            _ => return,
        };
        self.advance(step, now);
    }

    /// The one way of all interrupts: reset the server, end the client's stream, write the record.
    pub(super) fn interrupt(&mut self, interrupt: &Interrupt, now: Instant) {
        self.reset_server();
        let ending = match &mut self.state {
            State::Exchange(reply) => {
                reply.interrupt(&self.context, interrupt, now, &mut self.to_client)
            }
            State::Socket(_) if interrupt.resets(&self.context.policy) => Ending::Reset,
            State::Socket(socket) => {
                socket.interrupt(interrupt, &mut self.to_client);
                Ending::Close
            }
            _ => return,
        };
        self.record(End::Interrupted(interrupt), now);
        self.end_exchange(ending, now);
    }

    /// Sends what is queued, and then ends the connection.
    pub(super) fn finish(&mut self, then: Command, now: Instant) {
        self.reset_server();
        (self.pipelined, self.upload) = (Vec::new(), None);
        self.state = State::Closing(Closing { then: Some(then), drain: DRAIN });
        self.client_due = Some(now + self.context.policy.timeouts.client_idle);
    }

    pub(super) fn close(&mut self, how: Command, now: Instant) {
        self.reset_server();
        match &mut self.state {
            State::Closed => return,
            State::Monitor(monitor) => {
                monitor.client_ended(now);
                monitor.drain(&mut self.records, now);
            }
            State::Socket(socket) if socket.is_closed() => self.record(End::Complete, now),
            // Clients hang up at a stream's last event, without waiting for the body's end.
            State::Exchange(reply) if reply.gate.is_between_replies() => {
                self.record(End::Complete, now)
            }
            _ => self.record(End::ClientLeft, now),
        }
        (self.state, self.client_due) = (State::Closed, None);
        self.to_client = Vec::new();
        self.memory.resize(0, 0);
        self.commands.push_back(how);
    }

    #[cold]
    fn revise(&mut self, now: Instant) {
        let (request, gate) = match &mut self.state {
            State::Exchange(reply) => (&mut reply.request, &mut reply.gate),
            State::Socket(socket) => (&mut socket.request, &mut socket.gate),
            State::Body(request) if request.is_waiting() => {
                request.stop_waiting();
                return self.dispatch(now);
            }
            _ => return,
        };
        let (policy, prompt) = (&self.context.policy, &mut request.prompt);
        prompt.profile = policy.profile(&request.caller, &request.path, prompt.model.as_deref());
        let revised = if policy.has_revoked(&request.caller) {
            Err(Interrupt::Revoked)
        } else if gate.relies_on_session()
            && request.prompt.profile.flows.is_some()
            && self.context.verify(request).is_none()
        {
            Err(Interrupt::Expired)
        } else {
            gate.revise(self.context.terms(request), now)
        };
        if let Err(interrupt) = revised {
            self.interrupt(&interrupt, now);
        }
    }

    #[inline]
    fn advance(&mut self, step: Step, now: Instant) {
        match step {
            Step::Waiting => {}
            Step::Complete { server_is_reusable, ending } => {
                self.record(End::Complete, now);
                if server_is_reusable && self.server != Server::None && self.to_server.is_empty() {
                    self.server = Server::Reused;
                } else {
                    self.reset_server();
                }
                self.end_exchange(ending, now);
            }
            Step::Interrupted(interrupt) => self.interrupt(&interrupt, now),
            Step::Upgraded => {
                if let State::Exchange(reply) = mem::replace(&mut self.state, State::Closed) {
                    self.state = State::Socket(Box::new(Socket::new(reply.request, reply.gate)));
                }
                self.upload = None;
                self.read_pipelined(now);
            }
        }
    }

    pub(super) fn end_exchange(&mut self, ending: Ending, now: Instant) {
        match ending {
            Ending::KeepAlive if self.upload.is_none() => {
                self.state = State::Head(HeadBuffer::default());
                self.client_due = Some(now + self.context.policy.timeouts.client_idle);
                self.read_pipelined(now);
            }
            Ending::KeepAlive | Ending::Close => self.finish(Command::FinishClient, now),
            Ending::Reset => self.finish(Command::ResetClient, now),
        }
    }

    /// Records the end of the exchange in hand, if there is one.
    pub(super) fn record(&mut self, end: End<'_>, now: Instant) {
        let is_quiet = matches!(end, End::Complete | End::ClientLeft);
        let (request, account) = match &self.state {
            State::Body(request) => (&request.summary, Default::default()),
            State::Exchange(reply) => (&reply.request, reply.account()),
            State::Socket(socket) if socket.has_news() || !is_quiet => {
                (&socket.request, socket.account())
            }
            _ => return,
        };
        self.records.push_back(self.context.close(request, account, end, now));
    }

    pub(super) fn reset_server(&mut self) {
        recycle(&mut self.to_server);
        if mem::replace(&mut self.server, Server::None) != Server::None {
            self.commands.push_back(Command::ResetServer);
        }
    }
}

/// How much of a refused request is read, so that its sender gets to see the refusal.
const DRAIN: u64 = 256 << 20;
