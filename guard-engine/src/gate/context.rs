//! What a gate needs to know besides the reply's bytes.

use std::sync::Arc;
use std::task::Waker;

use super::release::FlowState;
use super::{SentPrompt, Watch};
use crate::detect::{ExchangeValues, ValueAccess};
use crate::dialect::Conversation;
use crate::entities::EntityLookup;
use crate::host::Host;
use crate::policy::{Policy, Profile};
use crate::task::Spawner;

/// What one reply is judged under.
#[derive(Clone)]
pub(crate) struct ReplyContext {
    pub(crate) host: Arc<Host>,
    pub(crate) waker: Waker,
    pub(crate) policy: Arc<Policy>,
    pub(crate) profile: Arc<Profile>,
    /// It is empty unless the profile had a use for it when the request came.
    pub(crate) conversation: Arc<Conversation>,
    pub(crate) sent_prompt: Arc<SentPrompt>,
    pub(crate) values: Option<Arc<ExchangeValues>>,
    pub(crate) entities: Option<Arc<EntityLookup>>,
    pub(crate) flow_state: Option<Arc<FlowState>>,
    /// This is false for a WebSocket that waits for its next prompt.
    pub(crate) has_new_prompt: bool,
    /// The prompt is checked and indexed only when the reply begins, since more of it may follow.
    pub(crate) defers_prompt: bool,
    /// This is false on routes such as that of embeddings.
    pub(crate) may_have_text: bool,
    /// Some of the reply has left already, so it cannot be judged as one document.
    pub(crate) joins_late: bool,
    /// It is present in monitor mode.
    pub(crate) watch: Option<Arc<Watch>>,
    /// Its method is `POST` or `PUT`.
    pub(crate) has_body: bool,
    /// The reply's status says that the request has failed.
    pub(crate) is_error: bool,
    pub(crate) wants_usage: bool,
    pub(crate) is_socket: bool,
    /// The request's longest stop string. Servers keep that much text behind their token ids.
    pub(crate) stop_length: usize,
}

impl ReplyContext {
    pub(super) fn spawner(&self) -> Spawner {
        self.host.spawner(&self.waker)
    }

    pub(super) fn request_size(&self) -> usize {
        self.conversation.size + self.sent_prompt.memory()
    }

    pub(super) fn generates(&self) -> bool {
        self.has_body || !self.conversation.turns.is_empty()
    }

    /// Returns the lookup, if the rules for replies seek entities.
    pub(super) fn entity_lookup(&self) -> Option<&Arc<EntityLookup>> {
        self.entities.as_ref().filter(|_| self.profile.replies.seeks_entities())
    }

    /// Returns the values, if the reply may have stand-ins.
    pub(super) fn values_to_restore(&self) -> Option<&Arc<ExchangeValues>> {
        self.values.as_ref().filter(|values| self.is_socket || !values.vault.is_empty())
    }

    pub(super) fn value_access(&self) -> Option<ValueAccess> {
        let is_tagged = self.entity_lookup().is_some();
        Some(ValueAccess { is_tagged, ..ValueAccess::reading(self.values.as_ref()?) })
    }

    pub(super) fn answers_json(&self) -> bool {
        self.conversation.json.is_some() && !self.joins_late
    }

    /// Whether a contract, a check or a flow stands behind the masking.
    pub(super) fn needs_release_stage(&self) -> bool {
        let is_followed =
            self.flow_state.as_ref().is_some_and(|flow_state| flow_state.config.follow_replies());
        (self.profile.needs_release_stage() || is_followed) && self.may_have_text
    }

    pub(super) fn refuses_ids_alone(&self) -> bool {
        let is_generated = self.generates() && self.may_have_text && !self.is_error;
        self.policy.refuses_token_ids() && is_generated && !self.joins_late
    }
}
