//! What an operator can see of a session, and do to it. A driver follows each change as it does a
//! `handle_*` call.

use std::time::Instant;

use super::record::End;
use super::{Command, Record, Session, State};
use crate::error::{ClientFault, Interrupt};
use crate::gate::Hold;

impl Session {
    /// The record of the exchange in hand, as far as it has come.
    pub fn snapshot(&self, now: Instant) -> Option<Record> {
        let (request, account) = match &self.state {
            State::Body(request) => (&request.summary, Default::default()),
            State::Exchange(reply) => (&reply.request, reply.account()),
            State::Socket(socket) => (&socket.request, socket.account()),
            State::Monitor(monitor) => return monitor.oldest()?.snapshot(now),
            _ => return None,
        };
        Some(Record::new(&self.context, request, account, End::Open, now))
    }

    /// Whether closing its connection now would cut nothing short.
    pub fn is_idle(&self) -> bool {
        let is_between = match &self.state {
            State::Head(head) => head.bytes().is_empty(),
            State::Monitor(monitor) => monitor.is_between_exchanges(),
            State::Closing(_) | State::Closed => true,
            _ => false,
        };
        is_between && !self.awaits_send()
    }

    /// Ends the exchange in hand, as an abort does.
    pub fn kill(&mut self, now: Instant) {
        match self.state {
            State::Exchange(_) | State::Socket(_) => self.interrupt(&Interrupt::Killed, now),
            _ => self.close(Command::ResetClient, now),
        }
        self.update_accounting(now);
    }

    /// Ends the exchange in hand if its caller is in quarantine.
    pub fn enforce_bans(&mut self, now: Instant) {
        let caller = match &self.state {
            State::Exchange(reply) => &reply.request.caller,
            State::Socket(socket) => &socket.request.caller,
            _ => return,
        };
        if matches!(self.context.admit(caller, now), Err(ClientFault::Quarantined)) {
            self.interrupt(&Interrupt::Revoked, now);
            self.update_accounting(now);
        }
    }

    /// The tool calls that wait for approval.
    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.gate().into_iter().flat_map(|gate| gate.holds())
    }

    /// Returns whether it had that hold open.
    pub fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        let gate = match &mut self.state {
            State::Exchange(reply) => &mut reply.gate,
            State::Socket(socket) => &mut socket.gate,
            _ => return false,
        };
        gate.decide(hold, approves, now).then(|| self.handle_wake(now)).is_some()
    }
}
