//! What an operator can see of a session, and do to it. A driver follows each change as it does a
//! `handle_*` call.

use std::time::Instant;

use super::{Command, Session, State};
use crate::exchange::{Exchange, Record};
use crate::gate::Hold;

impl Session {
    /// The record of the exchange in hand, as far as it has come.
    pub fn snapshot(&self, now: Instant) -> Option<Record> {
        match &self.state {
            State::Transaction(transaction) => transaction.exchange.snapshot(now),
            State::Monitor(monitor) => monitor.snapshot(now),
            _ => None,
        }
    }

    /// Whether closing its connection would cut nothing short, once the driver has sent what it has.
    pub fn is_idle(&self) -> bool {
        let is_between = match &self.state {
            State::Head(head) => head.bytes().is_empty(),
            State::Monitor(monitor) => monitor.is_between_exchanges() && self.pipelined.is_empty(),
            State::Closing(_) | State::Closed => true,
            State::Transaction(_) => false,
        };
        is_between && !self.awaits_send()
    }

    /// Ends the exchange in hand, as an abort does.
    pub fn kill(&mut self, now: Instant) {
        if self.operate(now, |exchange| exchange.kill(now)).is_none() {
            self.close(Command::ResetClient, now);
        }
    }

    /// Ends the exchange in hand if its caller is in quarantine.
    pub fn enforce_bans(&mut self, now: Instant) {
        self.operate(now, |exchange| exchange.enforce_bans(now));
    }

    /// The tool calls that wait for approval.
    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.transaction().into_iter().flat_map(|transaction| transaction.exchange.holds())
    }

    /// Approves or denies a tool call. Returns whether it had that hold open.
    pub fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        self.operate(now, |exchange| exchange.decide(hold, approves, now)).unwrap_or(false)
    }

    /// Gives `None` if no exchange is being guarded.
    fn operate<T>(&mut self, now: Instant, action: impl FnOnce(&mut Exchange) -> T) -> Option<T> {
        let State::Transaction(transaction) = &mut self.state else { return None };
        let result = action(&mut transaction.exchange);
        self.follow_up(now);
        self.update_accounting(now);
        Some(result)
    }
}
