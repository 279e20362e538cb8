//! What a gate has found, for the audit record.

use std::time::{Duration, Instant};

use super::{CheckResult, Finding};
use crate::error::RefusedCall;
use crate::flows::Escalation;

#[derive(Clone, Default)]
pub(crate) struct GateReport {
    pub(crate) findings: Vec<Finding>,
    pub(crate) checks: Vec<CheckResult>,
    pub(crate) dropped_calls: Vec<RefusedCall>,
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

impl GateReport {
    pub(super) fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            finding.add_to(&mut self.findings, usize::max);
        }
    }
}
