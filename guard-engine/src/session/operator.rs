//! What an operator can see of a session, and do to it. A driver follows each change as it does a
//! `handle_*` call.

use std::time::Instant;

use super::{Command, Session, State};
use crate::exchange::{Exchange, Record};
use crate::gate::Hold;

impl Session {
    /// The exchanges that have not ended. Only HTTP/2, or monitor mode, can have several at once.
    pub fn exchanges(&self) -> Vec<&Exchange> {
        let mut all = match &self.state {
            State::Transaction(transaction) => vec![&transaction.exchange],
            State::Monitor(monitor) => monitor.exchanges().collect(),
            State::Http2(http2) => http2.exchanges(),
            _ => Vec::new(),
        };
        all.retain(|exchange| !exchange.has_ended());
        all
    }

    /// The record of the first of its [exchanges](Self::exchanges), as far as that has come.
    pub fn snapshot(&self, now: Instant) -> Option<Record> {
        self.exchanges().first()?.snapshot(now)
    }

    /// Whether closing its connection would cut nothing short, once the driver has sent what it has.
    pub fn is_idle(&self) -> bool {
        let is_between = match &self.state {
            State::Head(head) => head.bytes().is_empty(),
            State::Monitor(monitor) => monitor.is_between_exchanges() && self.pipelined.is_empty(),
            State::Http2(http2) => http2.is_idle(),
            State::Closing(_) | State::Closed => true,
            State::Transaction(_) => false,
        };
        is_between && !self.awaits_send()
    }

    /// Ends each of its exchanges, as an abort does. If it guards none, the connection is reset.
    pub fn kill(&mut self, now: Instant) {
        let ids = Vec::from_iter(self.exchanges().into_iter().map(Exchange::id));
        if ids.is_empty() {
            self.close(Command::ResetClient, now);
        }
        for id in ids {
            self.kill_exchange(&id, now);
        }
    }

    /// Ends the exchange whose record has this id, as an abort does. Returns whether it has one.
    pub fn kill_exchange(&mut self, id: &str, now: Instant) -> bool {
        if !self.exchanges().iter().any(|exchange| exchange.id() == id) {
            return false;
        }
        match &mut self.state {
            State::Monitor(_) => self.close(Command::ResetClient, now),
            State::Http2(http2) => http2.reset_if_monitored(id),
            _ => {}
        }
        self.operate(now, |exchange| {
            if exchange.id() == id {
                exchange.kill(now);
            }
        });
        true
    }

    /// Ends each exchange whose caller is in quarantine.
    pub fn enforce_bans(&mut self, now: Instant) {
        self.operate(now, |exchange| exchange.enforce_bans(now));
    }

    /// The tool calls that wait for approval.
    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.exchanges().into_iter().flat_map(Exchange::holds)
    }

    /// Approves or denies a tool call. Returns whether it had that hold open.
    pub fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        let mut was_open = false;
        self.operate(now, |exchange| was_open |= exchange.decide(hold, approves, now));
        was_open
    }

    /// Acts on each exchange that is being guarded.
    fn operate(&mut self, now: Instant, mut action: impl FnMut(&mut Exchange)) {
        match &mut self.state {
            State::Transaction(transaction) => action(&mut transaction.exchange),
            State::Http2(http2) => http2.operate(&mut action),
            _ => return,
        }
        self.follow_up(now);
        self.update_accounting(now);
    }
}
