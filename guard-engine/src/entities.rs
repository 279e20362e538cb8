//! Asks the sidecar for the names and addresses in an exchange's texts.
//!
//! Scanners cut their texts into windows, and nothing leaves while a window waits. What the model
//! finds joins the exchange's rules as literals. So an entity is masked like any other value: in
//! escapes, repeats and logprobs too, and wherever it recurs in the text that has not left.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use crate::check::Inquiry;
use crate::detect::{
    Action, Cutter, Detector, ExchangeValues, Redactor, Syntax, Tags, ValueAccess, Vault,
};
use crate::dialect::{Role, Speaker};
use crate::error::{Interrupt, ServerFault};
use crate::host::Host;
use crate::policy::{Policy, VerdictSettings};

/// A request and its reply share one. It has at most one question open.
pub(crate) struct EntityLookup {
    host: Arc<Host>,
    policy: Arc<Policy>,
    waker: Waker,
    values: Arc<ExchangeValues>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    inquiry: Option<Box<dyn Inquiry>>,
    /// The open question must be answered by then.
    due: Option<Instant>,
    has_answered: bool,
    has_failed: bool,
}

/// Finds the entities in one whole text, for a [`Redactor`] that masks those too.
pub struct EntitySearch {
    lookup: EntityLookup,
    rules: Arc<Detector>,
}

/// The check that finds entities is not there, or has not answered in time.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct EntityError(Interrupt);

impl EntityLookup {
    /// Records call it by this name.
    pub(crate) const CHECK: &str = "entities";

    pub(crate) fn new(
        host: &Arc<Host>,
        policy: &Arc<Policy>,
        waker: &Waker,
        values: &Arc<ExchangeValues>,
    ) -> Self {
        Self {
            host: host.clone(),
            policy: policy.clone(),
            waker: waker.clone(),
            values: values.clone(),
            state: Mutex::default(),
        }
    }

    /// Fails if `rules` need the sidecar and it has no room, so that nothing is generated in vain.
    pub(crate) fn reserve(&self, rules: &Detector) -> Result<(), Interrupt> {
        let is_open = self.open(&mut self.state.lock()).is_some();
        if is_open || !rules.requires_entities() { Ok(()) } else { Err(unanswered()) }
    }

    /// Takes answers and asks on. Returns true once no window waits. Unless `rules` require an
    /// answer, the windows that get none are let go.
    pub(crate) fn poll(&self, rules: &Detector, now: Instant) -> Result<bool, Interrupt> {
        let mut state = self.state.lock();
        // A sidecar that hangs must not delay each sentence.
        let is_given_up = state.has_failed && !rules.requires_entities();
        if is_given_up || self.ask(&mut state, now).is_none() {
            *state = State { has_failed: true, ..State::default() };
            if rules.requires_entities() {
                return Err(unanswered());
            }
            self.tags().give_up();
        }
        if self.tags().count() > Tags::MAX_FOUND {
            return Err(ServerFault::TooManyEntities(Tags::MAX_FOUND).into());
        }
        Ok(self.is_settled())
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.tags().is_settled()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.state.lock().due
    }

    /// Tells whether every question was answered, if any was asked.
    pub(crate) fn is_complete(&self) -> Option<bool> {
        let state = self.state.lock();
        (state.has_answered || state.has_failed).then_some(!state.has_failed)
    }

    fn tags(&self) -> &Tags {
        &self.values.tags
    }

    /// Returns `None` if the sidecar has failed.
    fn ask(&self, state: &mut State, now: Instant) -> Option<()> {
        loop {
            if let Some(due) = state.due {
                let Poll::Ready(entities) = state.inquiry.as_mut()?.poll_entities() else {
                    return (now < due).then_some(());
                };
                self.tags().answer(&entities?).then_some(())?;
                state.due = None;
                state.has_answered = true;
            }
            let Some(question) = self.tags().next_question() else { return Some(()) };
            self.open(state)?.find_entities(&question);
            state.due = Some(now + self.policy.timeouts.entities);
        }
    }

    fn open<'a>(&self, state: &'a mut State) -> Option<&'a mut Box<dyn Inquiry>> {
        if state.inquiry.is_none() {
            let sidecar = self.host.check(VerdictSettings::CHECK)?;
            state.inquiry = sidecar.open(&self.policy, &[], &self.waker);
        }
        state.inquiry.as_mut()
    }
}

impl EntitySearch {
    /// Goes by the top level's rules for replies. `waker` is woken when it is worth polling again.
    pub fn new(host: &Arc<Host>, text: &[u8], waker: &Waker) -> Self {
        Self::under(host.policy().base.replies.clone(), host, text, waker)
    }

    /// Goes by the rules for requests instead, and takes the text for the user's latest message.
    pub fn in_request(host: &Arc<Host>, text: &[u8], waker: &Waker) -> Self {
        let speaker = Speaker { role: Role::User, is_in_earlier_turn: false };
        Self::under(host.policy().base.requests_for(Some(speaker)).clone(), host, text, waker)
    }

    /// Gives the redactor for the text, once all of that has been looked through.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Redactor>, EntityError> {
        let EntityLookup { policy, values, .. } = &self.lookup;
        if !self.lookup.poll(&self.rules, now).map_err(EntityError)? {
            return Ok(None);
        }
        let mut redactor =
            Redactor::new(self.rules.clone(), Syntax::Plain, policy.limits.held_text);
        if self.rules.rules().any(|rule| rule.action == Action::Pseudonymize) {
            redactor.attach(Some(ValueAccess::reading(values)));
        }
        redactor.learn_entities(&values.tags);
        Ok(Some(redactor.without_restoring()))
    }

    /// When to poll at the latest.
    pub fn deadline(&self) -> Option<Instant> {
        self.lookup.deadline()
    }

    fn under(rules: Arc<Detector>, host: &Arc<Host>, text: &[u8], waker: &Waker) -> Self {
        let policy = host.policy();
        let values = ExchangeValues::new(Vault::new(&[0; 32], ""));
        if rules.seeks_entities() {
            let mut cutter = Cutter::default();
            cutter.push(text, &values.tags);
            cutter.flush(&values.tags);
        }
        Self { lookup: EntityLookup::new(host, &policy, waker, &values), rules }
    }
}

fn unanswered() -> Interrupt {
    Interrupt::Unanswered { check: EntityLookup::CHECK.to_owned(), refuses: false }
}
