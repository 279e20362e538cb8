//! Tool calls that wait for an operator.

use std::time::Instant;

use super::judge::Passed;
use crate::error::Breach;
use crate::gate::ReplyContext;

#[derive(Default)]
pub(super) struct Holds(Vec<Approval>);

struct Approval {
    /// The number of its first event.
    since: u64,
    hold: Hold,
    is_denied: bool,
}

/// A tool call that waits for an operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hold {
    /// It is random, so that no approval can meet another call than the one that was seen.
    pub id: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments as JSON, masked and restored as the tool will get them.
    pub arguments: String,
    /// When it turns into a refusal.
    pub expires: Instant,
}

impl Holds {
    pub(super) fn add(&mut self, context: &ReplyContext, call: Passed, now: Instant) {
        let Some(tools) = context.profile.tools.as_ref().filter(|_| !context.is_dry_run) else {
            return;
        };
        let hold = Hold {
            id: format!("{:012x}", context.host.next_id() >> 80),
            tool: call.name,
            arguments: call.json,
            expires: now + tools.timeout,
        };
        self.0.push(Approval { since: call.since, hold, is_denied: false });
    }

    pub(super) fn open(&self) -> impl Iterator<Item = &Hold> {
        self.0.iter().filter(|approval| !approval.is_denied).map(|approval| &approval.hold)
    }

    /// Returns whether it has that hold open.
    pub(super) fn decide(&mut self, id: &str, approves: bool, now: Instant) -> bool {
        let is_it = |approval: &Approval| {
            approval.hold.id == id && !approval.is_denied && now < approval.hold.expires
        };
        let Some(index) = self.0.iter().position(is_it) else { return false };
        if approves {
            self.0.remove(index);
        } else {
            self.0[index].is_denied = true;
        }
        true
    }

    #[inline]
    pub(super) fn poll(&self, now: Instant) -> Result<(), Breach> {
        if self.0.iter().any(|approval| approval.is_denied) {
            return Err(Breach::CallDenied);
        }
        if self.open().any(|hold| hold.expires <= now) {
            Err(Breach::CallUnapproved)
        } else {
            Ok(())
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.open().map(|hold| hold.expires).min()
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.0.is_empty()
    }

    #[inline]
    pub(super) fn barrier(&self) -> Option<u64> {
        self.0.iter().map(|approval| approval.since).min()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.open().map(|hold| hold.arguments.len()).sum()
    }
}
