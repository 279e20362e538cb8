//! How one exchange ended. It never holds matched text.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::context::Context;
use super::delivery::Traffic;
use crate::detect::{Action, Detector};
use crate::dialect::is_label;
use crate::entities::EntityLookup;
use crate::error::{Breach, ClientFault, Interrupt, RefusedCall, ServerFault, Stop};
use crate::flows::Escalation;
use crate::gate::{CheckResult, Finding, GateReport};
use crate::policy::Contract;
use crate::request::RequestInfo;

/// Serialises as a record of the audit log, less its time, and displays as a line for people.
#[derive(Clone, Debug, Serialize)]
pub struct Record {
    id: String,
    outcome: &'static str,
    mode: &'static str,
    caller: Caller,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_hash: Option<String>,
    port: u16,
    method: String,
    route: String,
    model: Option<String>,
    scope: Option<String>,
    contract: Contract,
    revision: String,
    status: Option<u16>,
    /// What ended the reply or, failing that, first matched.
    rule: Option<String>,
    cause: Option<String>,
    findings: Vec<Finding>,
    checks: Vec<CheckResult>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) refused_calls: Vec<CallRecord>,
    /// The flow that answered or refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    flow: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) escalations: Vec<Escalation>,
    /// The part of the session's token for which it was ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    bad_token: Option<&'static str>,
    unknown_stream: bool,
    bytes_released: u64,
    /// A stream has about one event for each token.
    events: u64,
    /// For how long something waited and nothing left.
    held_ms: f64,
    timeline_ms: Timeline,
    #[serde(skip)]
    duration: Duration,
    #[serde(skip)]
    note: Option<String>,
    #[serde(skip)]
    is_fault: bool,
    #[serde(skip)]
    pub(crate) stop: Option<Stop>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct CallRecord {
    tool: String,
    pub(crate) cause: String,
    /// These two say where its arguments have broken their schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keyword: Option<String>,
    /// The reply has gone on without it.
    pub(crate) dropped: bool,
}

#[derive(Clone, Debug, Serialize)]
struct Caller {
    address: IpAddr,
    key_sha256: Option<String>,
}

/// These count from the end of the request's head.
#[derive(Clone, Debug, Serialize)]
struct Timeline {
    request: Option<f64>,
    first_server_byte: Option<f64>,
    unit_complete: Option<f64>,
    checks_complete: Option<f64>,
    first_release: Option<f64>,
    end: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) enum End<'a> {
    Complete,
    Refused(&'a ClientFault),
    Interrupted(&'a Interrupt),
    ClientLeft,
    /// It has not ended.
    Open,
}

impl<'a> From<&'a Stop> for End<'a> {
    fn from(stop: &'a Stop) -> Self {
        match stop {
            Stop::Refused(fault) => Self::Refused(fault),
            Stop::Interrupted(interrupt) => Self::Interrupted(interrupt),
        }
    }
}

impl Record {
    /// Whether anything happened besides a clean reply.
    pub fn is_notable(&self) -> bool {
        self.note.is_some()
            || self.unknown_stream
            || !self.findings.is_empty()
            || !self.escalations.is_empty()
            || !self.refused_calls.is_empty()
    }

    /// Whether something went wrong, as opposed to the policy doing its work.
    pub fn is_fault(&self) -> bool {
        self.is_fault
    }

    /// What its client has in `X-Streamguard-Id`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The outcome is as in the log, or `open` for an exchange that has not ended.
    pub fn outcome(&self) -> &'static str {
        self.outcome
    }

    /// The rules that matched, and the check, policy table or flow that ended it.
    pub fn rules(&self) -> impl Iterator<Item = &str> {
        let found = self.findings.iter().map(|finding| finding.rule.as_str());
        let other = self.rule.as_deref().filter(|rule| !found.clone().any(|name| name == *rule));
        found.chain(other)
    }

    /// The name of its scope, unless the policy's top level has applied.
    pub fn scope(&self) -> Option<&str> {
        self.scope.as_deref()
    }

    /// How many events of a stream have left.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// For how many seconds something waited and nothing left.
    pub fn held_seconds(&self) -> f64 {
        self.held_ms / 1e3
    }

    /// How long before its end the exchange began.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    pub(super) fn new(
        context: &Context,
        request: &RequestInfo,
        (report, mut traffic): (GateReport, Traffic),
        end: End<'_>,
        now: Instant,
    ) -> Self {
        let reported = ServerFault::Reported.into();
        let would_stop = context.watch.as_ref().and_then(|watch| watch.stop());
        if let Some(stop) =
            would_stop.filter(|_| traffic.released == 0 && !request.wants_websocket())
        {
            let speaks = matches!(stop, Stop::Interrupted(it) if it.speech().is_some());
            traffic.status =
                Some(if speaks && request.synthetic.is_some() { 200 } else { stop.status().0 });
        }
        let end = match end {
            End::Open => end,
            _ if let Some(stop) = would_stop => stop.into(),
            End::Complete if report.has_server_failed => End::Interrupted(&reported),
            end => end,
        };
        let profile = &request.inspected.profile;
        let since = |at: Option<Instant>| Some((at? - request.began).as_micros() as f64 / 1e3);
        // A client may put anything in these.
        let censored = |text: &str| {
            let matches = |rules: &Detector| rules.matches(text.as_bytes());
            if text.len() > 4096 || matches(&profile.requests) || matches(&profile.replies) {
                return "[REDACTED]".to_owned();
            }
            text.chars().take(200).collect()
        };
        let in_request = request.inspected.findings.iter();
        let in_request = in_request.map(|it| Finding { field: censored(&it.field), ..it.clone() });
        let findings = Vec::from_iter(in_request.chain(report.findings));
        let call = |call: &RefusedCall, dropped| CallRecord {
            tool: if is_label(call.tool.as_bytes()) {
                censored(&call.tool)
            } else {
                "[REDACTED]".to_owned()
            },
            cause: call.to_string(),
            path: call.mismatch.path.as_deref().map(censored),
            keyword: call.mismatch.keyword.clone(),
            dropped,
        };
        let mut refused_calls =
            Vec::from_iter(report.dropped_calls.iter().map(|it| call(it, true)));
        if let End::Interrupted(Interrupt::Call(refused)) = end {
            refused_calls.push(call(refused, false));
        }
        let is_acted_on = |finding: &&Finding| finding.action == Action::Abort && !finding.monitor;
        let matched = findings
            .iter()
            .find(is_acted_on)
            .or(findings.first())
            .map(|finding| finding.rule.as_str());
        let matched =
            if report.dropped_calls.is_empty() { matched } else { matched.or(Some("tools")) };
        let decision = match end {
            End::Interrupted(Interrupt::Decided(decision)) => Some(&**decision),
            _ => None,
        };
        let escalations =
            match decision.or(request.flow_state.as_ref().map(|state| state.dialogue.decision())) {
                Some(decided) if decided.escalations.len() > report.escalations.len() => {
                    &decided.escalations
                }
                _ => &report.escalations,
            };
        let escalation = |Escalation { flow, reason }: &Escalation| Escalation {
            flow: flow.clone(),
            reason: censored(reason),
        };
        let is_answer =
            decision.is_some_and(|decision| !decision.refuses) && !report.has_released_text;
        let (rule, cause, note) = match end {
            End::Complete | End::Open => (matched, None, None),
            End::ClientLeft => {
                (matched, Some("the client left, or stopped reading".to_owned()), None)
            }
            End::Refused(fault) => (
                matched,
                Some(fault.to_string()),
                Some(format!("refused with {}: {fault}", fault.status().0)),
            ),
            End::Interrupted(interrupt) => {
                let is_told = is_answer
                    || matches!(
                        interrupt,
                        Interrupt::Rule(_) | Interrupt::Breach(Breach::PromptLeak)
                    );
                let cause = Some(interrupt.to_string());
                (culprit(interrupt).or(matched), cause.clone(), cause.filter(|_| !is_told))
            }
        };
        let entities = request.inspected.entities.as_ref().and_then(|lookup| lookup.is_complete());
        let entities =
            entities.map(|is_whole| CheckResult::of_lookup(EntityLookup::CHECK, is_whole));
        Self {
            id: request.id(),
            outcome: match end {
                End::Complete => "completed",
                End::Open => "open",
                _ if is_answer && traffic.status == Some(200) => "completed",
                End::Interrupted(Interrupt::Unanswered { .. }) => "unresolved",
                End::ClientLeft if report.awaits_checks => "unresolved",
                _ if report.has_released_text && traffic.released > 0 => "partially_delivered",
                _ => "withheld",
            },
            mode: if context.watch.is_some() { "monitor" } else { "enforce" },
            caller: Caller {
                address: request.caller.address,
                key_sha256: request.caller.keys.first().cloned(),
            },
            request_id: request.request_id.as_deref().map(censored),
            trace_id: request.trace_id.as_deref().map(censored),
            user_hash: request.inspected.user.clone(),
            refused_calls,
            stop: match end {
                End::Refused(fault) => Some(fault.clone().into()),
                End::Interrupted(interrupt) => Some(interrupt.clone().into()),
                End::Complete | End::ClientLeft | End::Open => None,
            },
            port: request.caller.port,
            method: censored(&request.method),
            route: censored(&request.path),
            model: request.inspected.model.as_deref().map(censored),
            scope: profile.name.clone(),
            contract: profile.contract,
            revision: context.policy.revision().to_owned(),
            status: traffic.status,
            rule: rule.map(str::to_owned),
            cause,
            flow: decision.and_then(|decision| decision.flow.clone()),
            escalations: escalations.iter().map(escalation).collect(),
            bad_token: request.token_flaw,
            checks: report.checks.into_iter().chain(entities).collect(),
            unknown_stream: report.is_unknown_stream,
            bytes_released: traffic.released,
            events: report.events,
            held_ms: report.held.as_micros() as f64 / 1e3,
            timeline_ms: Timeline {
                request: since(traffic.asked_at),
                first_server_byte: since(traffic.first_byte_at),
                unit_complete: since(report.text_complete_at),
                checks_complete: since(report.checks_complete_at),
                first_release: since(traffic.first_release_at),
                end: since(Some(now)),
            },
            duration: now - request.began,
            note,
            is_fault: match end {
                End::Refused(fault) => !matches!(
                    fault,
                    ClientFault::Filtered(_) | ClientFault::Revoked | ClientFault::Quarantined
                ),
                End::Interrupted(interrupt) => {
                    matches!(
                        interrupt,
                        Interrupt::Fault(_) | Interrupt::Flows(_) | Interrupt::Unanswered { .. }
                    )
                }
                End::Complete | End::ClientLeft | End::Open => false,
            },
            findings,
        }
    }
}

/// The part of the policy that ended a reply, unless that is a rule.
fn culprit(interrupt: &Interrupt) -> Option<&str> {
    match interrupt {
        Interrupt::Check(check) | Interrupt::Unanswered { check, .. } => Some(check),
        Interrupt::Breach(Breach::PromptLeak) | Interrupt::Rule(_) | Interrupt::Fault(_) => None,
        Interrupt::Breach(Breach::JsonSyntax | Breach::JsonSchema { .. }) => Some("enforce_json"),
        _ if interrupt.blames_schema() => Some("schema"),
        Interrupt::Breach(_) | Interrupt::Call(_) => Some("tools"),
        Interrupt::Revoked => Some("callers"),
        Interrupt::Killed => Some("operator"),
        Interrupt::Decided(decision) => decision.flow.as_deref(),
        Interrupt::Expired | Interrupt::Flows(_) => Some("flows"),
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let finding = |finding: &Finding| {
            let verb = match (finding.action, finding.monitor) {
                (Action::Mask, false) => "masked part of",
                (Action::Mask, true) => "would have masked part of",
                (Action::Abort, false) => "aborted",
                (Action::Abort, true) => "would have aborted",
                (Action::Pseudonymize, false) => "pseudonymized",
                (Action::Pseudonymize, true) => "would have pseudonymized",
                (Action::Log, _) => "matched in",
            };
            let side = if finding.on == "request" { "request" } else { "reply" };
            format!("rule {:?} {verb} the {side}", finding.rule)
        };
        let unknown = self.unknown_stream.then(|| {
            "the reply is a stream in an unknown format, and was scanned path by path".to_owned()
        });
        let escalations = self
            .escalations
            .iter()
            .map(|Escalation { flow, reason }| format!("flow {flow:?} escalated: {reason:?}"));
        let dropped = self.refused_calls.iter().filter(|call| call.dropped);
        let dropped =
            dropped.map(|call| format!("dropped a call to {:?}: {}", call.tool, call.cause));
        let notes: Vec<_> = self
            .findings
            .iter()
            .map(finding)
            .chain(unknown)
            .chain(escalations)
            .chain(dropped)
            .chain(self.note.clone())
            .collect();
        if self.mode == "monitor" {
            formatter.write_str("(monitor) ")?;
        }
        if !self.method.is_empty() {
            write!(formatter, "{} {}: ", self.method, self.route.escape_debug())?;
        }
        formatter.write_str(&notes.join("; "))
    }
}
