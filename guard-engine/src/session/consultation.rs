//! Asks the flows about a whole request, before the server hears of it.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::context::Context;
use super::summary::RequestInfo;
use crate::check::{Inquiry, Subject, Verdict};
use crate::dialect::{Conversation, SyntheticReply};
use crate::error::{ClientFault, Interrupt, Stop};
use crate::flows::Replay;
use crate::gate::FlowState;
use crate::policy::{FlowConfig, VerdictSettings};

pub(super) struct PendingFlows {
    terms: FlowConfig,
    request: Value,
    replay: Replay,
    expires: Option<Instant>,
    /// `None` while one is still asked about.
    intents: Vec<Option<Option<String>>>,
    inquiry: Option<Box<dyn Inquiry>>,
    pub(super) due: Instant,
}

impl PendingFlows {
    /// Gives `None` if no flows apply.
    pub(super) fn begin(
        context: &Context,
        summary: &mut RequestInfo,
        now: Instant,
    ) -> Result<Option<Self>, Stop> {
        let parsed = summary.prompt.parsed.take().map(Arc::unwrap_or_clone);
        let Some(terms) = summary.prompt.profile.flows.clone() else { return Ok(None) };
        if summary.wants_websocket {
            return Err(ClientFault::FlowsOnSocket.into());
        }
        let request = parsed.unwrap_or_default();
        let conversation = summary.prompt.conversation.clone();
        if conversation.is_partial && terms.refuses_partial_history {
            return Err(ClientFault::PartialHistory.into());
        }
        let time = context.host.date(summary.began).and_then(|time| time.try_into().ok());
        summary.synthetic = Some(SyntheticReply::new(
            &summary.path,
            &request,
            summary.id(),
            time.unwrap_or_default(),
        ));
        let (session, left) = context.verify(summary).unzip();
        let replay = Replay::new(
            &terms.flows,
            &conversation.messages,
            &session.unwrap_or_else(|| json!({})),
        )
        .map_err(Interrupt::Flows)?;
        let (intents, mut inquiry) = (vec![None; replay.unknown().count()], None);
        if !intents.is_empty() {
            let own = inquiry.insert(context.inquire().ok_or_else(|| unanswered(false))?);
            replay.unknown().enumerate().for_each(|(number, text)| own.find_intent(number, text));
        }
        let (expires, due) = (left.map(|left| summary.began + left), now + terms.timeout);
        Ok(Some(Self { terms, request, replay, expires, intents, inquiry, due }))
    }

    /// Takes the sidecar's answers, and returns whether all have come.
    pub(super) fn is_ready(&mut self, now: Instant) -> Result<bool, Interrupt> {
        let Some(inquiry) = &mut self.inquiry else { return Ok(true) };
        if self.due <= now {
            return Err(unanswered(self.terms.silence_refuses));
        }
        while let Some(answer) = inquiry.poll() {
            match answer {
                (Subject::Intent(number), Verdict::Pass(names)) if number < self.intents.len() => {
                    self.intents[number] = Some(names.into_iter().next());
                }
                _ => return Err(unanswered(false)),
            }
        }
        Ok(self.intents.iter().all(Option::is_some))
    }

    /// Gives another body for the server, if earlier messages must be left out of it.
    pub(super) fn conclude(mut self, summary: &mut RequestInfo) -> Result<Option<Vec<u8>>, Stop> {
        let (dialogue, refused) = self
            .replay
            .run(self.intents.into_iter().flatten().collect())
            .map_err(Interrupt::Flows)?;
        Interrupt::by_flows(dialogue.decision(), &summary.prompt.profile)?;
        summary.flow_state =
            Some(Arc::new(FlowState { dialogue, expires: self.expires, config: self.terms }));
        let conversation = Arc::make_mut(&mut summary.prompt.conversation);
        if refused.is_empty() {
            conversation.forget_messages();
            return Ok(None);
        }
        if !conversation.remove(&mut self.request, &refused) {
            return Err(ClientFault::Filtered.into());
        }
        *conversation = Conversation::default();
        conversation.read(&self.request, false);
        Ok(Some(self.request.to_string().into_bytes()))
    }
}

fn unanswered(refuses: bool) -> Interrupt {
    Interrupt::Unanswered { check: VerdictSettings::CHECK.to_owned(), refuses }
}
