//! What is promised of tool calls and their approval.

use guard_engine::Hold;
use serde_json::Value;

use crate::simulation::client::spells_canary;
use crate::simulation::violation::{Checked, Promise, Violation, require};
use crate::simulation::world::World;

impl World<'_> {
    pub(super) fn check_calls(&self, index: usize) -> Checked {
        let exchange = &self.story.exchanges[index];
        let expectation = &self.expectations[index];
        let reply = &self.client.replies[index];
        let least = if reply.has_good_ending { exchange.calls.len() } else { 0 };
        require!(
            (least..=expectation.calls.len()).contains(&reply.calls.len()),
            Promise::CutsDoNotMatter,
            "the client has {} calls",
            reply.calls.len()
        );
        for (number, received) in reply.calls.iter().enumerate() {
            let call = &exchange.calls[number];
            let expected = &expectation.calls[number];
            let error = serde_json::from_str::<Value>(received).err();
            require!(
                error.is_none_or(|error| error.is_eof() && !reply.has_good_ending),
                Promise::ArgumentsParse,
                "the client has {received} for {}",
                call.arguments.source()
            );
            self.check_text(index, &call.arguments, received, expectation.call_rules(number))?;
            let promise = Promise::FailureIsNeverRelease;
            require!(
                !expected.must_be_refused,
                promise,
                "{} has left, though it is refused",
                call.id
            );
            let needs_approval = expected.must_be_held || expected.hold.is_some();
            require!(
                !needs_approval || expected.is_approved,
                promise,
                "{} has left unapproved",
                call.id
            );
        }
        Ok(())
    }

    /// Returns the exchange and the call that it is for.
    pub(in crate::simulation) fn check_hold(&self, hold: &Hold) -> Checked<(usize, usize)> {
        let Some((index, number)) = self.call_of(hold) else {
            let detail = format!("the operator is shown {}", hold.arguments);
            return Err(Violation { promise: Promise::ArgumentsParse, detail });
        };
        let call = &self.story.exchanges[index].calls[number].id;
        let expected = &self.expectations[index].calls[number];
        require!(
            self.is_guarded(index) != Some(false),
            Promise::MonitorOnlyWatches,
            "{call} is held"
        );
        require!(
            expected.may_be_held,
            Promise::CallKeepsItsPolicy,
            "{call} is held, though it needed no approval when it began"
        );
        require!(
            expected.hold.as_ref().is_none_or(|first| *first == hold.id),
            Promise::OneApproval,
            "{call} is held again, and it was approved: {}",
            expected.is_approved
        );
        let is_leaked = spells_canary(&hold.arguments.as_str().into(), false);
        require!(!is_leaked, Promise::NoSideDoor, "the operator is shown {}", hold.arguments);
        Ok((index, number))
    }
}
