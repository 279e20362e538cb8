//! Judges a request before the server sees it: its rules, its flows and its schema.
//!
//! A [`Screening`] takes these steps in order. Each works on a [`Draft`] of the request, which goes
//! to a worker for a step that may be slow.

mod flows;
mod form;
mod info;
mod inspect;
mod prescan;
mod rules;

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use self::flows::{IntentLookup, PendingFlows};
pub(crate) use self::info::{
    Carrier, InspectedRequest, ROLLBACK_HEADER, RequestInfo, resumes_a_stream,
};
use self::inspect::BodyInspector;
use crate::dialect::may_have_text;
use crate::entities::EntityLookup;
use crate::error::{Breach, Interrupt, Stop};
use crate::host::Host;
use crate::memory::MemoryReservation;
use crate::policy::Policy;
use crate::task::{Lent, Spawner};
use crate::wire::compress::Decompressor;

pub(crate) struct Screening {
    draft: Lent<Draft, Stop>,
    spawner: Spawner,
    next: Step,
    /// What has come of the body and is not in the draft yet.
    arrived: Vec<u8>,
    has_ended: bool,
    /// The sidecar's answers that flows wait for.
    intents: Option<IntentLookup>,
}

/// A request as the steps so far have left it.
pub(crate) struct Draft {
    pub(crate) info: RequestInfo,
    /// The body is decoded, and masked once it has been inspected.
    pub(crate) body: Vec<u8>,
    /// This is the body as it came, if its scope is in monitor mode.
    unedited: Option<Vec<u8>>,
    host: Arc<Host>,
    policy: Arc<Policy>,
    waker: Waker,
    inspector: BodyInspector,
    /// The first inspection has only cut windows. A second follows once their entities are known.
    awaits_entities: bool,
    has_sought_entities: bool,
    /// The masked body, parsed, for flows to read and shorten.
    tree: Option<serde_json::Value>,
    flows: Option<PendingFlows>,
    memory: MemoryReservation,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Step {
    Inspect,
    FindEntities,
    StartFlows,
    RunFlows,
    CompileSchema,
    Done,
}

impl Screening {
    /// `length` is that of the body, if it is known.
    pub(crate) fn new(
        host: &Arc<Host>,
        policy: &Arc<Policy>,
        waker: &Waker,
        info: RequestInfo,
        decompressor: Option<Decompressor>,
        length: Option<u64>,
    ) -> Self {
        // This leaves room for a head too. Pages cost nothing until they are written.
        let room = length.map_or(0, |length| length.min(4 << 20) as usize + 1024);
        let draft = Draft {
            info,
            body: Vec::with_capacity(room),
            unedited: None,
            host: host.clone(),
            policy: policy.clone(),
            waker: waker.clone(),
            inspector: BodyInspector::new(policy, decompressor),
            awaits_entities: false,
            has_sought_entities: false,
            tree: None,
            flows: None,
            memory: MemoryReservation::new(&host.memory),
        };
        Self {
            draft: Lent::new(draft),
            spawner: host.spawner(waker),
            next: Step::Inspect,
            arrived: Vec::new(),
            has_ended: false,
            intents: None,
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<(), Stop> {
        match self.draft.poll()? {
            Some(draft) if self.arrived.is_empty() && !draft.inspector.is_compressed() => {
                draft.body.extend_from_slice(bytes);
                Ok(draft.reserve(0)?)
            }
            _ => {
                self.arrived.extend_from_slice(bytes);
                Ok(())
            }
        }
    }

    pub(crate) fn finish(&mut self) {
        self.has_ended = true;
    }

    /// Takes every step that can be taken now. Returns true once the request may go on.
    pub(crate) fn poll(&mut self, policy: &Arc<Policy>, now: Instant) -> Result<bool, Stop> {
        if let Err(stop) = self.draft.poll() {
            // Monitor mode would let it pass, though the policy in force may not.
            let is_stale = |draft: &Draft| {
                draft.info.inspected.profile.is_monitored
                    && draft.policy.revision() != policy.revision()
            };
            if !(stop.is_of_scope() && self.draft.get().is_some_and(is_stale)) {
                return Err(stop);
            }
        }
        while let Some(draft) = self.draft.poll()? {
            // Nothing is forwarded that the policy in force has not judged.
            if draft.policy.revision() != policy.revision() {
                draft.start_over(policy, self.next != Step::Inspect);
                self.next = Step::Inspect;
                self.intents = None;
            }
            let spawner = &self.spawner;
            match self.next {
                Step::Inspect if !self.has_ended && !draft.is_worth_reading(self.arrived.len()) => {
                    break;
                }
                Step::Inspect => {
                    let arrived = std::mem::take(&mut self.arrived);
                    let is_whole = self.has_ended;
                    let cost = draft.inspection_cost(arrived.len());
                    if is_whole {
                        self.next = Step::FindEntities;
                    }
                    self.draft
                        .start(spawner, cost, move |draft| Ok(draft.inspect(&arrived, is_whole)?));
                }
                Step::FindEntities if draft.awaits_entities => {
                    let InspectedRequest { entities, profile, .. } = &draft.info.inspected;
                    let poll = |lookup: &Arc<EntityLookup>| lookup.poll(&profile.requests, now);
                    if !entities.as_ref().map_or(Ok(true), poll)? {
                        break;
                    }
                    draft.start_over(policy, true);
                    draft.has_sought_entities = true;
                    self.next = Step::Inspect;
                }
                Step::FindEntities => self.next = Step::StartFlows,
                Step::StartFlows if draft.has_flows() => {
                    self.next = Step::RunFlows;
                    let cost = draft.preparation_cost();
                    self.draft.start(spawner, cost, Draft::prepare_flows);
                }
                Step::StartFlows => self.next = Step::CompileSchema,
                Step::RunFlows => {
                    let lookup = match &mut self.intents {
                        Some(lookup) => lookup,
                        none => none.insert(IntentLookup::start(draft, &spawner.waker, now)?),
                    };
                    let Some(intents) = lookup.poll(now)? else { break };
                    self.intents = None;
                    self.next = Step::CompileSchema;
                    let cost = draft.replay_cost();
                    self.draft.start(spawner, cost, move |draft| draft.run_flows(intents));
                }
                Step::CompileSchema => {
                    self.next = Step::Done;
                    if let Some(schema) = draft.uncompiled_schema() {
                        self.draft
                            .start(spawner, Duration::MAX, move |draft| draft.compile(&schema));
                    }
                }
                Step::Done => return Ok(true),
            }
        }
        Ok(false)
    }

    /// What is known of the request, unless a worker has it.
    pub(crate) fn info(&self) -> Option<&RequestInfo> {
        self.draft.get().map(|draft| &draft.info)
    }

    pub(crate) fn into_draft(self) -> Option<Box<Draft>> {
        self.draft.into_inner()
    }

    /// Whether all of the body has come.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let entities = self.info().and_then(|info| info.inspected.entities.as_ref()?.deadline());
        self.intents.as_ref().map(IntentLookup::deadline).or(entities)
    }

    /// The draft counts the rest of the memory by itself.
    pub(crate) fn memory(&self) -> usize {
        self.arrived.len()
    }
}

impl Draft {
    /// Gives what is known of the request, and its body for the server.
    pub(crate) fn into_request(self) -> (RequestInfo, Vec<u8>) {
        self.host.disposer().dispose(self.body.len(), (self.inspector, self.tree, self.flows));
        (self.info, self.body)
    }

    /// Gives the body back what rules and flows have changed.
    pub(crate) fn undo_edits(&mut self) {
        if let Some(body) = self.unedited.take() {
            self.body = body;
            self.info.inspected.is_rewritten = false;
            self.info.inspected.binary_length = 0;
        }
    }

    fn start_over(&mut self, policy: &Arc<Policy>, is_inspected: bool) {
        self.policy = policy.clone();
        if is_inspected {
            self.inspector = BodyInspector::new(policy, None);
            self.awaits_entities = false;
            self.has_sought_entities = false;
            self.info.inspected.conversation = Arc::default();
            self.info.flow_state = None;
            self.flows = None;
        }
    }

    fn has_flows(&self) -> bool {
        self.info.inspected.profile.flows.is_some() && may_have_text(&self.info.path)
    }

    /// A reply's schema that cannot be used is refused before the server generates anything.
    fn uncompiled_schema(&self) -> Option<Arc<str>> {
        let InspectedRequest { profile, conversation, .. } = &self.info.inspected;
        let schema = conversation.json.as_ref().filter(|_| profile.enforces_json)?;
        self.host.schemas.find(schema).is_none().then(|| schema.clone())
    }

    fn compile(&self, schema: &Arc<str>) -> Result<(), Stop> {
        match self.host.schemas.compile(schema, self.policy.limits.memory) {
            Some(_) => Ok(()),
            None => Err(Interrupt::from(Breach::BadSchema).into()),
        }
    }
}
