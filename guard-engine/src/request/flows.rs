//! Asks the flows about a whole request, before the server hears of it.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use serde_json::json;

use super::Draft;
use crate::check::{Inquiry, Subject, Verdict};
use crate::dialect::{Conversation, SyntheticReply};
use crate::error::{ClientFault, Interrupt, Stop};
use crate::flows::Replay;
use crate::gate::FlowState;
use crate::policy::{FlowConfig, VerdictSettings};
use crate::task;

/// Flows that are ready to hear a request's messages.
pub(super) struct PendingFlows {
    config: FlowConfig,
    replay: Replay,
    /// When the caller's token expires.
    expires: Option<Instant>,
}

/// Asks the sidecar for the intent of each message that flows have not heard yet.
pub(super) struct IntentLookup {
    /// An entry is `None` until its answer has come.
    intents: Vec<Option<Option<String>>>,
    inquiry: Option<Box<dyn Inquiry>>,
    due: Instant,
    silence_refuses: bool,
}

impl Draft {
    /// Each message is hashed, and a signature may have to be verified.
    pub(super) fn preparation_cost(&self) -> Duration {
        let signature =
            if self.info.has_token() { Duration::from_millis(2) } else { Duration::ZERO };
        signature + task::cost(self.info.inspected.conversation.size, 10)
    }

    pub(super) fn prepare_flows(&mut self) -> Result<(), Stop> {
        let info = &mut self.info;
        let Some(config) = info.inspected.profile.flows.clone() else { return Ok(()) };
        if info.wants_websocket() {
            return Err(ClientFault::FlowsOnSocket.into());
        }
        if info.inspected.conversation.is_partial && config.refuses_partial_history {
            return Err(ClientFault::PartialHistory.into());
        }
        let time = self.host.date(info.began).and_then(|time| time.try_into().ok());
        let request = self.tree.get_or_insert_default();
        info.synthetic =
            Some(SyntheticReply::new(&info.path, request, info.id(), time.unwrap_or_default()));
        let (claims, lifetime) = info.verify_token(&self.host).unzip();
        let claims = claims.or(self.host.assumed_claims.clone()).unwrap_or_else(|| json!({}));
        let messages = &info.inspected.conversation.messages;
        let replay = Replay::new(&config.flows, messages, &claims).map_err(Interrupt::Flows)?;
        let expires = lifetime.map(|lifetime| info.began + lifetime);
        self.flows = Some(PendingFlows { config, replay, expires });
        Ok(())
    }

    /// The body is counted too, since its tree is freed and it may be written anew.
    pub(super) fn replay_cost(&self) -> Duration {
        let unheard = self.flows.iter().flat_map(|flows| flows.replay.unheard());
        let messages =
            unheard.map(|message| Duration::from_micros(300) + task::cost(message.text.len(), 100));
        messages.sum::<Duration>() + task::cost(self.body.len(), 50)
    }

    /// Earlier messages that flows have refused are left out of the body for the server.
    pub(super) fn run_flows(&mut self, intents: Vec<Option<String>>) -> Result<(), Stop> {
        let Some(PendingFlows { config, replay, expires }) = self.flows.take() else {
            return Ok(());
        };
        let mut request = self.tree.take().unwrap_or_default();
        let (dialogue, refused) = replay.run(intents).map_err(Interrupt::Flows)?;
        let inspected = &mut self.info.inspected;
        Interrupt::by_flows(dialogue.decision(), &inspected.profile)?;
        self.info.flow_state = Some(Arc::new(FlowState { dialogue, expires, config }));
        if refused.is_empty() {
            Arc::make_mut(&mut inspected.conversation).forget_messages();
        } else if inspected.conversation.remove(&mut request, &refused) {
            inspected.conversation = Arc::new(Conversation::of(&request, false));
            self.body = request.to_string().into_bytes();
        } else {
            return Err(ClientFault::Filtered(None).into());
        }
        self.remember_prompt();
        Ok(())
    }
}

impl IntentLookup {
    pub(super) fn start(draft: &Draft, waker: &Waker, now: Instant) -> Result<Self, Interrupt> {
        let mut lookup =
            Self { intents: Vec::new(), inquiry: None, due: now, silence_refuses: false };
        let Some(PendingFlows { config, replay, .. }) = &draft.flows else { return Ok(lookup) };
        lookup.intents = vec![None; replay.unknown().count()];
        lookup.due += config.timeout;
        lookup.silence_refuses = config.silence_refuses;
        if !lookup.intents.is_empty() {
            let sidecar = draft.host.check(VerdictSettings::CHECK);
            let inquiry = sidecar.and_then(|sidecar| sidecar.open(&draft.policy, &[], waker));
            let inquiry = lookup.inquiry.insert(inquiry.ok_or_else(|| unanswered(false))?);
            for (number, text) in replay.unknown().enumerate() {
                inquiry.find_intent(number, text);
            }
        }
        Ok(lookup)
    }

    /// Gives the intents once all have come.
    pub(super) fn poll(&mut self, now: Instant) -> Result<Option<Vec<Option<String>>>, Interrupt> {
        if self.inquiry.is_some() && self.due <= now {
            return Err(unanswered(self.silence_refuses));
        }
        while let Some(answer) = self.inquiry.as_mut().and_then(|inquiry| inquiry.poll()) {
            match answer {
                (Subject::Intent(number), Verdict::Pass(names)) if number < self.intents.len() => {
                    self.intents[number] = Some(names.into_iter().next());
                }
                _ => return Err(unanswered(false)),
            }
        }
        let are_all_known = self.intents.iter().all(Option::is_some);
        Ok(are_all_known.then(|| self.intents.iter().flatten().cloned().collect()))
    }

    pub(super) fn deadline(&self) -> Instant {
        self.due
    }
}

fn unanswered(refuses: bool) -> Interrupt {
    Interrupt::Unanswered { check: VerdictSettings::CHECK.to_owned(), refuses }
}
