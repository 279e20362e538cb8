//! What an operator can see of an exchange, and do to it. A front polls after each change, as it
//! does after a `handle_*` call.

use std::time::Instant;

use super::record::End;
use super::{Exchange, Phase, Record};
use crate::error::{ClientFault, Interrupt};
use crate::gate::{Gate, Hold};

impl Exchange {
    /// Its record as far as it has come, unless it has ended.
    pub fn snapshot(&self, now: Instant) -> Option<Record> {
        let request = match &self.phase {
            Phase::Ended => return None,
            Phase::Intake(intake) => intake.screening.info().unwrap_or(&self.request),
            _ => &self.request,
        };
        Some(Record::new(&self.context, request, self.report(), End::Open, now))
    }

    /// Ends it, as an abort does.
    pub fn kill(&mut self, now: Instant) {
        self.stop(&Interrupt::Killed.into(), now);
    }

    /// Ends it if its caller is in quarantine.
    pub fn enforce_bans(&mut self, now: Instant) {
        let is_banned =
            matches!(self.context.admit(&self.request.caller, now), Err(ClientFault::Quarantined));
        if is_banned && self.gate().is_some() {
            self.interrupt(&Interrupt::Revoked, now);
        }
    }

    /// The tool calls that wait for approval.
    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.gate().into_iter().flat_map(Gate::holds)
    }

    /// Approves or denies a tool call. Returns whether it had that hold open.
    pub fn decide(&mut self, hold: &str, approves: bool, now: Instant) -> bool {
        let was_open = self.phase.gate_mut().is_some_and(|gate| gate.decide(hold, approves, now));
        if was_open {
            self.handle_wake(now);
        }
        was_open
    }
}
