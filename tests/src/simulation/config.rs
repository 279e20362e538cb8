//! What a schedule's policy says, and how a reload changes that.

use fastrand::Rng;

use super::call::{Call, PAY, WIPE};
use super::policy::UNRELATED;

pub(super) const CONTRACTS: [&str; 4] = ["stream", "window", "sentence", "buffer"];
/// The name of each check, and whether it is required.
pub(super) const CHECKS: [(&str, bool); 3] = [("first", true), ("second", true), ("third", false)];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Config {
    /// As the policy writes it. [`Config::contract`] has the one in force.
    pub(super) written_contract: &'static str,
    /// How many of [`CHECKS`] there are.
    pub(super) checks: usize,
    pub(super) aborts_at_canary: bool,
    pub(super) flows: Flows,
    pub(super) tools: Tools,
    pub(super) has_new_rule: bool,
    pub(super) monitors: bool,
    /// Which of [`UNRELATED`] it has.
    pub(super) unrelated: usize,
}

/// Both kinds of flows have an input rail and a tool rail too.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Flows {
    Off,
    ModelSaid,
    OutputRail,
}

/// All but `Off` check the schemas.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Tools {
    Off,
    Validate,
    Approve,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    Unrelated,
    NewRule,
    NewTools,
    Mode,
}

impl Config {
    pub(super) fn new(rng: &mut Rng, is_socket: bool, has_calls: bool, monitors: bool) -> Self {
        let tools = [Tools::Off, Tools::Off, Tools::Validate, Tools::Approve, Tools::Approve];
        let mut config = Self {
            written_contract: "stream",
            checks: 0,
            aborts_at_canary: false,
            flows: Flows::Off,
            tools: if has_calls { rng.choice(tools).unwrap() } else { Tools::Off },
            has_new_rule: false,
            monitors,
            unrelated: 0,
        };
        // Text leaves soonest when nothing else is on, and so a reload most often splits a value.
        if rng.u8(..3) == 0 {
            return config;
        }
        config.written_contract = rng.choice(CONTRACTS).unwrap();
        config.checks = rng.choice([0, 0, 1, 3]).unwrap();
        config.aborts_at_canary = rng.u8(..3) == 0;
        // A policy with flows refuses every WebSocket.
        if !is_socket {
            config.flows =
                rng.choice([Flows::Off, Flows::Off, Flows::ModelSaid, Flows::OutputRail]).unwrap();
        }
        config
    }

    pub(super) fn changed(mut self, change: Change, rng: &mut Rng) -> Self {
        match change {
            Change::NewRule if !self.has_new_rule => self.has_new_rule = true,
            Change::NewRule | Change::Unrelated => {
                self.unrelated = (self.unrelated + rng.usize(1..UNRELATED.len())) % UNRELATED.len();
            }
            Change::NewTools => {
                let mut others = vec![Tools::Off, Tools::Validate, Tools::Approve, Tools::Deny];
                others.retain(|tools| *tools != self.tools);
                self.tools = rng.choice(others).unwrap();
            }
            Change::Mode => self.monitors = !self.monitors,
        }
        self
    }

    /// The contract in force, which an output rail overrides.
    pub(super) fn contract(self) -> &'static str {
        if self.flows == Flows::OutputRail { "buffer" } else { self.written_contract }
    }

    pub(super) fn has_flows(self) -> bool {
        self.flows != Flows::Off
    }

    pub(super) fn refuses(self, call: &Call) -> bool {
        (self.has_flows() && call.tool == WIPE)
            || (self.tools != Tools::Off && !call.fits_schema)
            || (self.tools == Tools::Deny && call.tool == PAY)
    }

    pub(super) fn holds(self, call: &Call) -> bool {
        self.tools == Tools::Approve && call.tool == PAY
    }
}
