//! Runs flows alone on a made-up conversation. A `Trial` runs the whole policy.

use std::sync::Arc;

use crate::dialect::Message;
use crate::flows::{Decision, Dialogue, Flows, Input, Replay, RunError};
use crate::policy::{Policy, Profile};

/// One conversation with a policy's top-level flows. Each turn replays it, as a request does.
pub struct Rehearsal {
    flows: Arc<Flows>,
    profile: Arc<Profile>,
    session: serde_json::Value,
    messages: Vec<Message>,
    intents: Vec<Option<String>>,
    /// This is the state after the latest turn.
    dialogue: Option<Dialogue>,
    is_unsafe: bool,
}

/// What flows have done about one thing.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Reaction {
    /// What the flows have said, in order.
    pub said: Vec<String>,
    /// Whether a rail has aborted, or a flow has refused.
    pub refuses: bool,
    /// The first flow to speak or refuse.
    pub flow: Option<String>,
    /// The reasons.
    pub escalations: Vec<String>,
    /// A runtime error, with its file and line.
    pub error: Option<String>,
}

impl Rehearsal {
    /// `session` stands for a token's claims. Gives `None` if the policy has no flows.
    pub fn new(
        policy: &Policy,
        session: serde_json::Map<String, serde_json::Value>,
    ) -> Option<Self> {
        // A cache of its own, since another rehearsal may give the same text another intent.
        let flows = policy.base.flows.as_ref()?.flows.uncached().into();
        let session = session.into();
        Some(Self {
            flows,
            profile: policy.base.clone(),
            session,
            messages: Vec::new(),
            intents: Vec::new(),
            dialogue: None,
            is_unsafe: false,
        })
    }

    /// Adds an earlier turn, without running it.
    pub fn recall(&mut self, text: &str, intent: Option<&str>) {
        self.messages.extend([Message::new("user", text), Message::new("assistant", "")]);
        self.intents.push(intent.map(str::to_owned));
    }

    /// `intent` and `is_unsafe` stand for the sidecar's answers.
    pub fn user(&mut self, text: &str, intent: Option<&str>, is_unsafe: bool) -> Reaction {
        self.recall(text, intent);
        self.dialogue = None;
        self.is_unsafe = is_unsafe;
        self.react([])
    }

    /// The model answers the latest turn, a word at a time.
    pub fn reply(&mut self, text: &str) -> Reaction {
        let text = &*self.mask(text);
        let mut end = 0;
        let growth = text.split_inclusive(' ').map(|word| {
            end += word.len();
            Input::growth(&text[..end], end - word.len())
        });
        self.react(growth.chain([Input::Reply(text.into())]))
    }

    /// The model calls a tool.
    pub fn call(&mut self, name: &str, mut arguments: serde_json::Value) -> Reaction {
        let mut values = vec![&mut arguments];
        while let Some(value) = values.pop() {
            match value {
                serde_json::Value::String(text) => *text = self.mask(text),
                serde_json::Value::Array(elements) => values.extend(elements),
                serde_json::Value::Object(members) => values.extend(members.values_mut()),
                _ => {}
            }
        }
        self.react([Input::Call { name: name.to_owned(), arguments }])
    }

    /// Flows see a reply after the rules have.
    fn mask(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.profile.mask(text.as_bytes()).unwrap_or_default()).into()
    }

    fn react(&mut self, inputs: impl IntoIterator<Item = Input>) -> Reaction {
        match self.decide(inputs) {
            Ok(Decision { said, refuses, flow, escalations }) => {
                let escalations =
                    escalations.into_iter().map(|escalation| escalation.reason).collect();
                Reaction { said, refuses, flow, escalations, error: None }
            }
            Err(error) => {
                Reaction { refuses: true, error: Some(error.to_string()), ..Reaction::default() }
            }
        }
    }

    fn decide(&mut self, inputs: impl IntoIterator<Item = Input>) -> Result<Decision, RunError> {
        let mut dialogue = match self.dialogue.take() {
            Some(dialogue) => dialogue,
            None => {
                let replay = Replay::new(&self.flows, &self.messages, &self.session)?;
                let intents =
                    self.intents[self.intents.len() - replay.unknown().count()..].to_vec();
                replay.run(intents)?.0
            }
        };
        if !dialogue.decision().intervenes() {
            dialogue.give_verdict(self.is_unsafe, &[])?;
        }
        for input in inputs {
            if !dialogue.decision().intervenes() {
                dialogue.feed(input)?;
            }
        }
        Ok(std::mem::take(self.dialogue.insert(dialogue).decision_mut()))
    }
}
