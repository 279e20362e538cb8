//! Writes and compiles the policy for a [`Config`].
//!
//! Compiling rules takes longer than most schedules do. So what no reload changes stands in scopes,
//! which share their rules, and a schedule picks its scope by the port that it dials.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use guard_engine::Policy;

use super::call::{PAY, SCHEMA, TOOLS, WIPE};
use super::config::{CHECKS, CONTRACTS, Config, Flows, Tools};
use super::scorer::DEADLINE;
use super::text::{CANARY, DECOY, NEW_NUMBER, NEW_WORD, OFF_TOPIC};

/// Lines that have no bearing on any story.
pub(super) const UNRELATED: [&str; 3] = ["", "# A comment.", "limits.request_bytes = 1000000"];
const FIRST_PORT: u16 = 8000;

pub(super) fn compile(config: Config) -> Arc<Policy> {
    static COMPILED: Mutex<BTreeMap<Config, Arc<Policy>>> = Mutex::new(BTreeMap::new());
    let unscoped = Config { written_contract: "", checks: 0, flows: Flows::Off, ..config };
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let policy = compiled.entry(unscoped).or_insert_with(|| {
        let parsed = Policy::parse(&source(config), |name| Ok(file(name).into()));
        Arc::new(parsed.unwrap_or_else(|error| panic!("{error}")))
    });
    policy.clone()
}

pub(super) fn port(config: Config) -> u16 {
    let wanted = (config.written_contract, config.checks, config.flows);
    FIRST_PORT + scopes().iter().position(|scope| *scope == wanted).unwrap() as u16
}

/// The contract, the number of checks and the flows of each.
fn scopes() -> Vec<(&'static str, usize, Flows)> {
    let mut scopes = Vec::new();
    for contract in CONTRACTS {
        for checks in [0, 1, 3] {
            for flows in [Flows::Off, Flows::ModelSaid, Flows::OutputRail] {
                scopes.push((contract, checks, flows));
            }
        }
    }
    scopes
}

fn source(config: Config) -> String {
    let mode = if config.monitors { "monitor" } else { "enforce" };
    let action = if config.aborts_at_canary { "abort" } else { "mask" };
    let mut lines = vec![
        format!("defaults = false\nmode = '{mode}'"),
        "limits.hold_ms = 60000\nlimits.client_idle_ms = 30000".to_owned(),
        UNRELATED[config.unrelated].to_owned(),
        "[[rule]]\ndetect = 'card'".to_owned(),
        format!("[[rule]]\nliterals = ['{CANARY}', '{DECOY}']\naction = '{action}'"),
    ];
    if config.has_new_rule {
        lines.push(format!(
            "[[rule]]\nliterals = ['{NEW_WORD}', '{NEW_NUMBER}']\nwhole_word = true"
        ));
    }
    if config.tools != Tools::Off {
        lines.push("[tools]".to_owned());
        lines.extend(TOOLS.map(|tool| format!("schemas.{tool} = 'schema.json'")));
    }
    match config.tools {
        Tools::Approve => lines.push(format!("approve = '{PAY}'\napprove_ms = 5000")),
        Tools::Deny => lines.push(format!("deny = '{PAY}'")),
        Tools::Off | Tools::Validate => {}
    }
    let deadline = DEADLINE.as_millis();
    for (port, (contract, checks, flows)) in (FIRST_PORT..).zip(scopes()) {
        lines.push(format!("[[scope]]\nport = {port}\nrelease.contract = '{contract}'"));
        match flows {
            Flows::ModelSaid => lines.push("flows.files = 'said.co'".to_owned()),
            Flows::OutputRail => lines.push("flows.files = 'output.co'".to_owned()),
            Flows::Off => {}
        }
        for (name, required) in &CHECKS[..checks] {
            lines.push(format!(
                "[[scope.check]]\nname = '{name}'\nrequired = {required}\ndeadline_ms = {deadline}"
            ));
        }
    }
    lines.join("\n")
}

fn file(name: &str) -> String {
    let on_answer = match name {
        "said.co" => {
            format!("@active\nflow stay on topic\n  model said (regex('{OFF_TOPIC}'))\n  refuse")
        }
        "output.co" => format!("flow output rails $text\n  if '{OFF_TOPIC}' in $text\n    abort"),
        _ => return SCHEMA.to_owned(),
    };
    format!(
        "flow input rails $text\n  if '{OFF_TOPIC}' in $text\n    abort\n\n\
         flow tool rails $name $arguments\n  if $name == '{WIPE}'\n    abort\n\n{on_answer}\n"
    )
}
