//! What a session knows besides its bytes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Origin;
use super::record::{End, Record, Traffic};
use super::summary::RequestInfo;
use crate::caller::Caller;
use crate::check::Inquiry;
use crate::dialect::may_have_text;
use crate::error::{Breach, ClientFault, Interrupt};
use crate::gate::{GateReport, ReplyContext};
use crate::host::Host;
use crate::policy::{Policy, VerdictSettings};

#[derive(Clone)]
pub(super) struct Context {
    pub(super) host: Arc<Host>,
    pub(super) policy: Arc<Policy>,
    generation: u64,
    waker: Waker,
    origin: Origin,
    /// The session only shows what would happen; its bytes go nowhere.
    pub(super) is_dry_run: bool,
}

impl Context {
    pub(super) fn new(host: Arc<Host>, origin: Origin, waker: Waker) -> Self {
        // In this order, a reload in between is seen at the next refresh.
        let (generation, policy) = (host.generation(), host.policy());
        Self { host, policy, generation, waker, origin, is_dry_run: false }
    }

    /// Returns whether a reply in flight has another policy to satisfy.
    #[inline]
    pub(super) fn refresh(&mut self) -> bool {
        let generation = self.host.generation();
        if generation == self.generation {
            return false;
        }
        let before = std::mem::replace(&mut self.policy, self.host.policy());
        self.generation = generation;
        before.revision() != self.policy.revision() && (self.is_dry_run || !self.policy.monitors())
    }

    /// Whether a caller may make a request.
    pub(super) fn admit(&self, caller: &Caller, now: Instant) -> Result<(), ClientFault> {
        if self.policy.has_revoked(caller) {
            Err(ClientFault::Revoked)
        } else if self.host.quarantine.bans(&self.policy.quarantine, caller, now) {
            Err(ClientFault::Quarantined)
        } else if self.host.is_unrecorded.load(Ordering::Relaxed) {
            Err(ClientFault::Unrecorded)
        } else {
            Ok(())
        }
    }

    /// Ends an exchange's books: a refusal for its content counts against its caller.
    pub(super) fn close(
        &self,
        request: &RequestInfo,
        account: (GateReport, Traffic),
        end: End<'_>,
        now: Instant,
    ) -> Record {
        let is_offence = matches!(
            end,
            End::Refused(ClientFault::Filtered)
                | End::Interrupted(
                    Interrupt::Rule | Interrupt::Check(_) | Interrupt::Breach(Breach::PromptLeak)
                )
        ) || matches!(end, End::Interrupted(Interrupt::Decided(decision)) if decision.refuses);
        if is_offence && !self.is_dry_run {
            // Any other refusal tells the SDK not to try again.
            let is_reset =
                matches!(end, End::Interrupted(interrupt) if interrupt.resets(&self.policy));
            let attempt = request.attempt.filter(|_| is_reset);
            self.host.quarantine.note_offence(
                &self.policy.quarantine,
                &request.caller,
                attempt,
                now,
            );
        }
        Record::new(self, request, account, end, now)
    }

    /// The claims of a request's token, and how long after the request's start they hold. Why a
    /// token is ignored is kept for the record.
    pub(super) fn verify(
        &self,
        request: &mut RequestInfo,
    ) -> Option<(serde_json::Value, Duration)> {
        let verifier = request.prompt.profile.flows.as_ref()?.verifier.as_ref()?;
        let (_, token) = request.tokens.iter().find(|(header, _)| *header == verifier.header)?;
        let verified = verifier.verify(token, self.host.date(request.began)?);
        verified.inspect_err(|&flaw| request.token_flaw = Some(flaw)).ok()
    }

    /// The sidecar, for questions that need no conversation.
    pub(super) fn inquire(&self) -> Option<Box<dyn Inquiry>> {
        self.host.check(VerdictSettings::CHECK)?.open(&self.policy, &[], &self.waker)
    }

    pub(super) fn is_draining(&self) -> bool {
        self.host.is_draining.load(Ordering::Relaxed)
    }

    /// Before its keys are known.
    pub(super) fn caller(&self) -> Caller {
        Caller {
            address: self.origin.client.to_canonical(),
            port: self.origin.port,
            keys: Vec::new(),
        }
    }

    pub(super) fn terms(&self, request: &RequestInfo) -> ReplyContext {
        ReplyContext {
            host: self.host.clone(),
            waker: self.waker.clone(),
            policy: self.policy.clone(),
            profile: request.prompt.profile.clone(),
            conversation: request.prompt.conversation.clone(),
            sent_prompt: request.prompt.sent.clone(),
            flow_state: request.flow_state.clone(),
            has_new_prompt: request.prompt.is_new,
            may_have_text: may_have_text(&request.path),
            joins_late: false,
            is_dry_run: self.is_dry_run,
            has_body: matches!(&*request.method, "POST" | "PUT"),
            is_error: false,
            wants_usage: request.prompt.wants_usage,
            is_socket: request.wants_websocket,
            stop_length: request.prompt.stop_length,
        }
    }
}
