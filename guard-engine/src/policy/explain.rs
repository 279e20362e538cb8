//! Shows one scope of a policy by itself: to be read, tested or scanned with.

use std::net::IpAddr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Policy, Profile};
use crate::caller::Caller;
use crate::detect::{Detector, Rule};

/// As much of a request as chooses its scope.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Question {
    /// The SHA-256 of its API key, in hex.
    pub key_sha256: Option<String>,
    /// Its `model`.
    pub model: Option<String>,
    /// Its path.
    pub path: String,
    /// The port that it is sent to.
    pub port: Option<u16>,
    /// The client's address.
    pub address: Option<IpAddr>,
}

/// A policy has no scope of this name.
#[derive(Debug, thiserror::Error)]
#[error("there is no scope {name:?}; the policy has {known:?}")]
pub struct UnknownScope {
    name: String,
    known: Vec<String>,
}

impl Policy {
    /// Gives a policy that enforces one scope, or else the top level, on every request.
    pub fn narrowed_to(&self, scope: Option<&str>) -> Result<Self, UnknownScope> {
        let Some(profile) = self.profiles().find(|profile| profile.name.as_deref() == scope) else {
            let known = self.profiles().filter_map(|profile| profile.name.clone()).collect();
            return Err(UnknownScope { name: scope.unwrap_or_default().to_owned(), known });
        };
        let mut profile = Profile { is_monitored: false, ..Profile::clone(profile) };
        // Its user may give a text another intent than the cache remembers.
        if let Some(config) = &mut profile.flows {
            config.flows = config.flows.uncached().into();
        }
        // A run of refused turns must not shut its own caller out.
        let mut quarantine = self.quarantine.clone();
        quarantine.offences = None;
        Ok(Self {
            quarantine,
            base: Arc::new(profile),
            scopes: Vec::new(),
            monitors: false,
            ..self.clone()
        })
    }

    /// Says what applies to a request, as `policy explain --json` prints it.
    pub fn explain(&self, question: &Question) -> Value {
        let caller = Caller {
            address: question.address.unwrap_or([0; 4].into()).to_canonical(),
            port: question.port.unwrap_or(0),
            keys: Vec::from_iter(question.key_sha256.as_deref().map(str::to_lowercase)),
        };
        let model = question.model.as_deref().unwrap_or_default();
        let passed_over = self.scopes.iter().map_while(|(selector, profile)| {
            let misfits = Vec::from_iter(selector.misfits(&caller, &question.path, model));
            (!misfits.is_empty()).then(|| json!({"scope": profile.name, "misfits": misfits}))
        });
        let profile = self.profile(&caller, &question.path, Some(model));
        let limits = self.limits_for(&question.path);
        let mut replies = rules(&profile.replies);
        replies.extend(profile.prompt_leak.as_ref().map(|rule| {
            json!({"rule": rule.name, "action": rule.action, "monitor": rule.is_monitored, "message": rule.message})
        }));
        let tools = profile.tools.as_ref().map(|tools| {
            json!({
                "validate": tools.validates, "allow": tools.allow, "deny": tools.deny, "approve": tools.approve,
                "schemas": Vec::from_iter(tools.schemas.iter().map(|(tool, _)| tool)),
                "when_masked": if tools.refuses_masked { "refuse" } else { "mask" },
                "when_refused": if tools.drops { "drop" } else { "abort" },
            })
        });
        let checks = profile
            .checks
            .iter()
            .map(|check| json!({"name": check.name, "required": check.is_required}));
        json!({
            "scope": profile.name, "passed_over": Vec::from_iter(passed_over),
            "revoked": self.has_revoked(&caller),
            "mode": if self.monitors || profile.is_monitored { "monitor" } else { "enforce" },
            "contract": profile.contract, "enforce_json": profile.enforces_json,
            "request_rules": rules(&profile.requests), "response_rules": replies,
            "tools": tools, "checks": Vec::from_iter(checks),
            "flows": profile.flows.as_ref().map_or(&[][..], |config| &config.files),
            "abort_message": profile.abort_message,
            "request_bytes": limits.request, "response_bytes": limits.reply,
        })
    }
}

fn rules(detector: &Detector) -> Vec<Value> {
    let describe = |rule: &Rule| {
        let action = rule.monitored.unwrap_or(rule.action);
        json!({"rule": rule.name, "action": action, "monitor": rule.monitored.is_some(), "message": rule.message.as_deref()})
    };
    let mut rules = Vec::from_iter(detector.rules().map(describe));
    rules.dedup();
    rules
}
