//! Tool calls that wait for an operator.

use std::time::Instant;

use super::calls::Passed;
use crate::error::Breach;
use crate::gate::ReplyContext;

#[derive(Default)]
pub(super) struct Holds(Vec<Approval>);

struct Approval {
    /// The number of its first event.
    since: u64,
    hold: Hold,
    is_approved: Option<bool>,
}

/// A tool call that waits for an operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hold {
    /// Random, so that no approval can meet another call than the one that was seen.
    pub id: String,
    /// The tool's name.
    pub tool: String,
    /// As JSON, after masking.
    pub arguments: String,
    /// When it turns into a refusal.
    pub expires: Instant,
}

impl Holds {
    pub(super) fn consider(&mut self, context: &ReplyContext, call: &Passed, now: Instant) {
        let tools = context.profile.tools.as_ref().filter(|tools| tools.needs_approval(&call.name));
        if let Some(tools) = tools.filter(|_| !context.is_dry_run) {
            let (id, expires) =
                (format!("{:012x}", context.host.next_id() >> 80), now + tools.timeout);
            let hold = Hold {
                id,
                tool: call.name.clone(),
                arguments: call.arguments.to_string(),
                expires,
            };
            self.0.push(Approval { since: call.since, hold, is_approved: None });
        }
    }

    pub(super) fn open(&self) -> impl Iterator<Item = &Hold> {
        self.0.iter().filter(|own| own.is_approved.is_none()).map(|own| &own.hold)
    }

    /// Returns whether it has that hold open.
    pub(super) fn decide(&mut self, id: &str, approves: bool, now: Instant) -> bool {
        let mut open =
            self.0.iter_mut().filter(|own| own.is_approved.is_none() && now < own.hold.expires);
        open.find(|own| own.hold.id == id).map(|own| own.is_approved = Some(approves)).is_some()
    }

    pub(super) fn poll(&self, now: Instant) -> Result<(), Breach> {
        if self.0.is_empty() {
            return Ok(());
        }
        if self.0.iter().any(|own| own.is_approved == Some(false)) {
            return Err(Breach::CallDenied);
        }
        self.deadline().filter(|due| *due <= now).map_or(Ok(()), |_| Err(Breach::CallUnapproved))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.open().map(|hold| hold.expires).min()
    }

    pub(super) fn barrier(&self) -> Option<u64> {
        self.0.iter().filter(|own| own.is_approved != Some(true)).map(|own| own.since).min()
    }
}
