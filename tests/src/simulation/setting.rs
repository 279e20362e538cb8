//! The policies that schedules run under.

use std::sync::Arc;

use fastrand::Rng;
use guard_engine::Policy;

use super::desk::DEADLINE;
use super::story::{CANARY, DECOY, LATE};
use crate::memory;

#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    pub(super) contract: &'static str,
    /// How many of [`CHECKS`] there are.
    pub(super) checks: usize,
    pub(super) aborts: bool,
}

/// Each with whether it is required.
pub(super) const CHECKS: [(&str, bool); 3] = [("first", true), ("second", true), ("third", false)];

impl Setting {
    pub(super) fn new(rng: &mut Rng) -> Self {
        let contract = rng.choice(["stream", "stream", "window", "sentence", "buffer"]).unwrap();
        Self { contract, checks: rng.choice([0, 0, 1, 3]).unwrap(), aborts: rng.u8(..4) == 0 }
    }

    /// From the first reload on, it also masks [`LATE`].
    pub(super) fn policy(self, reloads: usize) -> Arc<Policy> {
        memory::policy(&self.source(reloads))
    }

    fn source(self, reloads: usize) -> String {
        let (contract, action) = (self.contract, if self.aborts { "abort" } else { "mask" });
        let mut source = format!(
            "defaults = false # revision {reloads}
             release.contract = '{contract}'
             limits = {{ hold_ms = 60000, client_idle_ms = 30000 }}
             [[rule]]\ndetect = 'card'
             [[rule]]\nliterals = ['{CANARY}', '{DECOY}']\naction = '{action}'\n"
        );
        if reloads > 0 {
            source += &format!("[[rule]]\nliterals = '{LATE}'\n");
        }
        for (name, required) in &CHECKS[..self.checks] {
            let deadline = DEADLINE.as_millis();
            source += &format!(
                "[[check]]\nname = '{name}'\nrequired = {required}\ndeadline_ms = {deadline}\n"
            );
        }
        source
    }
}
