//! What a gate has found, for the audit record.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::CheckResult;
use crate::detect::{Action, Rule};
use crate::flows::Escalation;

#[derive(Clone, Default)]
pub(crate) struct GateReport {
    pub(crate) findings: Vec<Finding>,
    pub(crate) checks: Vec<CheckResult>,
    /// These include the request's, if flows have followed the reply.
    pub(crate) escalations: Vec<Escalation>,
    pub(crate) is_unknown_stream: bool,
    pub(crate) has_released_text: bool,
    pub(crate) has_server_failed: bool,
    pub(crate) events: u64,
    pub(crate) held: Duration,
    pub(crate) awaits_checks: bool,
    pub(crate) text_complete_at: Option<Instant>,
    pub(crate) checks_complete_at: Option<Instant>,
}

/// A rule that has matched.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub(crate) struct Finding {
    pub(crate) rule: String,
    pub(crate) on: &'static str,
    pub(crate) action: Action,
    /// The action was not taken.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) monitor: bool,
}

impl GateReport {
    pub(super) fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            finding.add_to(&mut self.findings);
        }
    }
}

impl Finding {
    pub(super) fn in_reply(rule: &str, action: Action, monitor: bool) -> Self {
        Self { rule: rule.to_owned(), on: "response", action, monitor }
    }

    pub(crate) fn of(rule: &Rule, on: &'static str) -> Self {
        let action = rule.monitored.unwrap_or(rule.action);
        Self { rule: rule.name.clone(), on, action, monitor: rule.monitored.is_some() }
    }

    /// A list has each finding once.
    pub(crate) fn add_to(self, findings: &mut Vec<Self>) {
        if !findings.contains(&self) {
            findings.push(self);
        }
    }
}
