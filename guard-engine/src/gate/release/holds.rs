//! Tool calls that wait for an operator.

use std::time::Instant;

use super::judge::Passed;
use crate::error::{Breach, Interrupt, RefusedCall};
use crate::gate::ReplyContext;

#[derive(Default)]
pub(super) struct Holds(Vec<Approval>);

struct Approval {
    /// The number of its first event.
    since: u64,
    hold: Hold,
    is_denied: bool,
    call_id: String,
    /// Without an approval, the reply goes on without the call.
    is_droppable: bool,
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
        let Some(tools) = context.profile.tools.as_ref().filter(|_| context.watch.is_none()) else {
            return;
        };
        let hold = Hold {
            id: format!("{:012x}", context.host.next_id() >> 80),
            tool: call.name,
            arguments: call.json,
            expires: now + tools.timeout,
        };
        self.0.push(Approval {
            since: call.since,
            hold,
            is_denied: false,
            call_id: call.id,
            is_droppable: tools.drops,
        });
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

    /// Gives the next call that is to be dropped.
    #[inline]
    pub(super) fn poll(&mut self, now: Instant) -> Result<Option<RefusedCall>, Interrupt> {
        let is_refused = |it: &Approval| it.is_denied || it.hold.expires <= now;
        let Some(index) = self.0.iter().position(is_refused) else { return Ok(None) };
        let approval = &self.0[index];
        let breach = if approval.is_denied { Breach::CallDenied } else { Breach::CallUnapproved };
        let call = RefusedCall::new(breach, &approval.hold.tool, &approval.call_id, approval.since);
        if !approval.is_droppable {
            return Err(Interrupt::Call(Box::new(call)));
        }
        self.0.remove(index);
        Ok(Some(call))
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
