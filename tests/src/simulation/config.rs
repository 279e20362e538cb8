//! The policies that schedules run under, and the changes that a reload makes to them.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

use fastrand::Rng;
use guard_engine::Policy;

use super::call::{Call, PAY, SCHEMA, TOOLS, WIPE};
use super::scorer::DEADLINE;
use super::text::{CANARY, DECOY, NEW_NUMBER, NEW_WORD, OFF_TOPIC};

/// The name of each check, and whether it is required.
pub(super) const CHECKS: [(&str, bool); 3] = [("first", true), ("second", true), ("third", false)];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Config {
    contract: &'static str,
    /// How many of [`CHECKS`] there are.
    pub(super) checks: usize,
    pub(super) aborts_at_canary: bool,
    pub(super) flows: Flows,
    pub(super) tools: Tools,
    pub(super) has_new_rule: bool,
    pub(super) monitors: bool,
    /// Which of [`UNRELATED`] it has.
    unrelated: usize,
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

/// Lines that have no bearing on any story.
const UNRELATED: [&str; 3] = ["", "# A comment.", "limits.request_bytes = 1000000"];

impl Config {
    pub(super) fn new(rng: &mut Rng, is_socket: bool, has_calls: bool, monitors: bool) -> Self {
        let flows = [Flows::Off, Flows::Off, Flows::Off, Flows::ModelSaid, Flows::OutputRail];
        let tools = [Tools::Off, Tools::Off, Tools::Validate, Tools::Approve, Tools::Approve];
        Self {
            contract: rng.choice(["stream", "stream", "window", "sentence", "buffer"]).unwrap(),
            checks: rng.choice([0, 0, 0, 1, 3]).unwrap(),
            aborts_at_canary: rng.u8(..4) == 0,
            // A policy with flows refuses every WebSocket.
            flows: if is_socket { Flows::Off } else { rng.choice(flows).unwrap() },
            tools: if has_calls { rng.choice(tools).unwrap() } else { Tools::Off },
            has_new_rule: false,
            monitors,
            unrelated: 0,
        }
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
        if self.flows == Flows::OutputRail { "buffer" } else { self.contract }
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

    /// Policies are kept, since compiling one takes longer than most schedules do.
    pub(super) fn policy(self) -> Arc<Policy> {
        static COMPILED: LazyLock<Mutex<BTreeMap<Config, Arc<Policy>>>> =
            LazyLock::new(Mutex::default);
        let read =
            |name: &str| Ok(if name == "rails.co" { self.rails() } else { SCHEMA.into() }.into());
        let compile =
            || Policy::parse(&self.source(), read).unwrap_or_else(|error| panic!("{error}"));
        let mut compiled = COMPILED.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        compiled.entry(self).or_insert_with(|| Arc::new(compile())).clone()
    }

    fn source(self) -> String {
        let mode = if self.monitors { "monitor" } else { "enforce" };
        let action = if self.aborts_at_canary { "abort" } else { "mask" };
        let mut lines = vec![
            format!("defaults = false\nmode = '{mode}'\nrelease.contract = '{}'", self.contract),
            "limits.hold_ms = 60000\nlimits.client_idle_ms = 30000".to_owned(),
            UNRELATED[self.unrelated].to_owned(),
        ];
        if self.has_flows() {
            lines.push("flows.files = 'rails.co'".to_owned());
        }
        lines.push("[[rule]]\ndetect = 'card'".to_owned());
        lines.push(format!("[[rule]]\nliterals = ['{CANARY}', '{DECOY}']\naction = '{action}'"));
        if self.has_new_rule {
            lines.push(format!(
                "[[rule]]\nname = 'new'\nliterals = ['{NEW_WORD}', '{NEW_NUMBER}']\nwhole_word = true"
            ));
        }
        if self.tools != Tools::Off {
            lines.push("[tools]".to_owned());
            lines.extend(TOOLS.map(|tool| format!("schemas.{tool} = 'schema.json'")));
        }
        match self.tools {
            Tools::Approve => lines.push(format!("approve = '{PAY}'\napprove_ms = 5000")),
            Tools::Deny => lines.push(format!("deny = '{PAY}'")),
            Tools::Off | Tools::Validate => {}
        }
        let deadline = DEADLINE.as_millis();
        for (name, required) in &CHECKS[..self.checks] {
            lines.push(format!(
                "[[check]]\nname = '{name}'\nrequired = {required}\ndeadline_ms = {deadline}"
            ));
        }
        lines.join("\n")
    }

    fn rails(self) -> String {
        let on_answer = if self.flows == Flows::OutputRail {
            format!("flow output rails $text\n  if '{OFF_TOPIC}' in $text\n    abort")
        } else {
            format!("@active\nflow stay on topic\n  model said (regex('{OFF_TOPIC}'))\n  refuse")
        };
        format!(
            "flow input rails $text\n  if '{OFF_TOPIC}' in $text\n    abort\n\n\
             flow tool rails $name $arguments\n  if $name == '{WIPE}'\n    abort\n\n{on_answer}\n"
        )
    }
}
