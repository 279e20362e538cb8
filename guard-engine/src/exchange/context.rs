//! What an exchange knows besides its request and reply.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Instant;

use super::Origin;
use crate::caller::Caller;
use crate::dialect::may_have_text;
use crate::error::ClientFault;
use crate::gate::{ReplyContext, Watch};
use crate::host::Host;
use crate::policy::Policy;
use crate::request::{Carrier, RequestInfo};

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) host: Arc<Host>,
    pub(crate) policy: Arc<Policy>,
    generation: u64,
    pub(crate) waker: Waker,
    /// Waking it drops the request at the server.
    pub(crate) canceller: Option<Waker>,
    origin: Origin,
    /// The exchange only shows what would happen, and its bytes go nowhere.
    pub(crate) is_dry_run: bool,
    /// It is present in a dry run, and for an exchange whose scope is in monitor mode.
    pub(super) watch: Option<Arc<Watch>>,
}

impl Context {
    pub(crate) fn new(host: Arc<Host>, origin: Origin, waker: Waker) -> Self {
        // In this order, a reload in between is seen at the next refresh.
        let generation = host.generation();
        let policy = host.policy();
        Self {
            host,
            policy,
            generation,
            waker,
            canceller: None,
            origin,
            is_dry_run: false,
            watch: None,
        }
    }

    /// Returns whether a reply in flight has another policy to satisfy.
    #[inline]
    pub(crate) fn refresh(&mut self) -> bool {
        let generation = self.host.generation();
        if generation == self.generation {
            return false;
        }
        let before = std::mem::replace(&mut self.policy, self.host.policy());
        self.generation = generation;
        before.revision() != self.policy.revision() && (self.is_dry_run || !self.policy.monitors())
    }

    /// Fails unless the caller may make a request.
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

    /// The caller, before its keys are known.
    pub(super) fn caller(&self) -> Caller {
        Caller {
            address: self.origin.client.to_canonical(),
            port: self.origin.port,
            keys: Vec::new(),
        }
    }

    pub(super) fn for_reply(&self, request: &RequestInfo, has_new_prompt: bool) -> ReplyContext {
        ReplyContext {
            host: self.host.clone(),
            waker: self.waker.clone(),
            policy: self.policy.clone(),
            profile: request.inspected.profile.clone(),
            conversation: request.inspected.conversation.clone(),
            sent_prompt: request.inspected.sent.clone(),
            values: request.inspected.values.clone(),
            entities: request.inspected.entities.clone(),
            flow_state: request.flow_state.clone(),
            has_new_prompt,
            defers_prompt: false,
            may_have_text: may_have_text(&request.path) && request.carrier != Carrier::GrpcCall,
            joins_late: false,
            watch: self.watch.clone(),
            has_body: matches!(&*request.method, "POST" | "PUT"),
            is_error: false,
            wants_usage: request.inspected.wants_usage,
            is_socket: request.wants_websocket(),
            stop_length: request.inspected.stop_length,
        }
    }
}
