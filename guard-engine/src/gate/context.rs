//! What goes into a gate besides bytes, and what comes out.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::SentPrompt;
use super::release::{CheckResult, FlowState};
use crate::detect::{Action, Rule};
use crate::dialect::Conversation;
use crate::flows::Escalation;
use crate::host::Host;
use crate::policy::{Policy, Profile};

/// What one reply is judged under.
#[derive(Clone)]
pub(crate) struct ReplyContext {
    pub(crate) host: Arc<Host>,
    pub(crate) waker: Waker,
    pub(crate) policy: Arc<Policy>,
    pub(crate) profile: Arc<Profile>,
    /// Empty unless the profile had a use for it when the request came.
    pub(crate) conversation: Arc<Conversation>,
    pub(crate) sent_prompt: Arc<SentPrompt>,
    pub(crate) flow_state: Option<Arc<FlowState>>,
    /// False for a WebSocket that waits for its next prompt.
    pub(crate) has_new_prompt: bool,
    /// False on routes such as that of embeddings.
    pub(crate) may_have_text: bool,
    /// Some of the reply has left already, so it cannot be judged as one document.
    pub(crate) joins_late: bool,
    /// In monitor mode, where nobody is asked to approve anything.
    pub(crate) is_dry_run: bool,
    /// Its method is `POST` or `PUT`.
    pub(crate) has_body: bool,
    /// The reply's status says that the request has failed.
    pub(crate) is_error: bool,
    pub(crate) wants_usage: bool,
    pub(crate) is_socket: bool,
    /// The request's longest stop string. Servers keep that much text behind their token ids.
    pub(crate) stop_length: usize,
}

/// What a gate has found, for the record.
#[derive(Default)]
pub(crate) struct GateReport {
    pub(crate) findings: Vec<Finding>,
    pub(crate) checks: Vec<CheckResult>,
    /// The request's too, if flows have followed the reply.
    pub(crate) escalations: Vec<Escalation>,
    pub(crate) is_unknown_stream: bool,
    pub(crate) has_released_text: bool,
    pub(crate) has_server_failed: bool,
    pub(crate) events: u64,
    pub(crate) held: Duration,
    pub(crate) awaits_checks: bool,
    pub(crate) unit_complete_at: Option<Instant>,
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

impl ReplyContext {
    pub(super) fn generates(&self) -> bool {
        self.has_body || !self.conversation.turns.is_empty()
    }

    pub(super) fn answers_json(&self) -> bool {
        self.conversation.json.is_some() && !self.joins_late
    }

    /// Whether a contract, a unit, a check or a flow stands behind the masking.
    pub(super) fn has_release(&self) -> bool {
        let is_followed =
            self.flow_state.as_ref().is_some_and(|flow_state| flow_state.config.follow_replies());
        (self.profile.needs_release_stage() || is_followed) && self.may_have_text
    }

    pub(super) fn refuses_ids_alone(&self) -> bool {
        let is_generated = self.generates() && self.may_have_text && !self.is_error;
        self.policy.refuses_token_ids() && is_generated && !self.joins_late
    }
}

impl Finding {
    pub(super) fn in_reply(rule: &str, action: Action, monitor: bool) -> Self {
        Self { rule: rule.to_owned(), on: "response", action, monitor }
    }

    pub(super) fn of(rule: &Rule, on: &'static str) -> Self {
        let action = rule.monitored.unwrap_or(rule.action);
        Self { rule: rule.name.clone(), on, action, monitor: rule.monitored.is_some() }
    }
}
