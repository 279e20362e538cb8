//! Tries a policy on a made-up conversation. Each turn goes through a real
//! [`Exchange`](crate::exchange::Exchange), with a scripted server and scripted models around it.
//!
//! ```
//! use guard_engine::Policy;
//! use guard_engine::trial::{Outcome, Trial};
//!
//! let policy = Policy::parse("[[rule]]\nliterals = 'Falcon'\naction = 'abort'", |path| std::fs::read(path))?;
//! let mut trial = Trial::new(&policy, None, Default::default())?;
//! assert_eq!(trial.user("What is next?", None, false).outcome, Outcome::Passed);
//! assert_eq!(trial.reply("Project Falcon.", false).outcome, Outcome::Refused);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod chat;
mod sidecar;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::chat::Received;
use self::sidecar::Sidecar;
use crate::check::EntityKind;
use crate::error::{Interrupt, Stop};
use crate::host::Host;
use crate::policy::{Policy, UnknownScope, VerdictSettings};

/// One conversation in one scope, which is enforced whatever its mode is.
pub struct Trial {
    host: Arc<Host>,
    sidecar: Arc<Sidecar>,
    messages: Vec<Value>,
    /// The request's tools, each with its schema. Without any, it declares those that are called.
    tools: Map<String, Value>,
    /// The rest are about the latest message. A client does not send one again that a rule has refused.
    is_rejected: bool,
    answer: String,
    calls: Vec<Value>,
    escalations: Vec<String>,
}

/// What has become of a turn.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// It has reached the other side, perhaps masked.
    #[default]
    Passed,
    /// A flow has spoken in the model's place.
    Answered,
    /// The request was refused, or the reply aborted.
    Refused,
    /// The tool call would wait for an operator.
    Held,
    /// The reply has gone on without the tool call.
    Dropped,
    /// A flow has failed, or a limit was hit.
    Error,
}

/// What a policy has done about one turn.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TurnReport {
    /// What has become of it.
    pub outcome: Outcome,
    /// The text, or a call's arguments, as the other side has got them. It is null unless they have.
    pub received: Value,
    /// The words of a flow, or the policy's message.
    pub says: String,
    /// The flow that has answered or refused.
    pub flow: Option<String>,
    /// The rules that have matched, and the check or table that has ended it.
    pub rules: Vec<String>,
    /// The reasons that flows have given.
    pub escalations: Vec<String>,
    /// Why it has not passed.
    pub cause: Option<String>,
}

impl Trial {
    /// `session` stands for the claims of a signed token.
    pub fn new(
        policy: &Policy,
        scope: Option<&str>,
        session: Map<String, Value>,
    ) -> Result<Self, UnknownScope> {
        let sidecar = Arc::new(Sidecar::default());
        let mut host = Host::new(Arc::new(policy.narrowed_to(scope)?)).with_pseudonym_key(b"");
        for name in policy.checks().chain([VerdictSettings::CHECK]) {
            host = host.with_check(name, sidecar.clone());
        }
        host.assumed_claims = Some(session.into());
        let (messages, tools, is_rejected, answer, calls, escalations) = Default::default();
        Ok(Self {
            host: Arc::new(host),
            sidecar,
            messages,
            tools,
            is_rejected,
            answer,
            calls,
            escalations,
        })
    }

    /// Call this before the first turn.
    pub fn set_system_prompt(&mut self, text: &str) {
        self.messages.push(json!({"role": "system", "content": text}));
    }

    /// Has each request declare this tool, with a JSON Schema for its arguments.
    pub fn declare_tool(&mut self, name: &str, schema: Value) {
        self.tools.insert(name.to_owned(), schema);
    }

    /// Has the model for names and addresses find this text.
    pub fn add_entity(&mut self, kind: EntityKind, text: &str) {
        self.sidecar.0.lock().entities.push((kind, text.to_owned()));
    }

    /// The user sends a message. `intent` and `is_unsafe` are the models' answers about it.
    pub fn user(&mut self, text: &str, intent: Option<&str>, is_unsafe: bool) -> TurnReport {
        let mut answers = self.sidecar.0.lock();
        if self.is_rejected {
            self.messages.pop();
            answers.intents.pop();
        } else if !answers.intents.is_empty() {
            self.messages.push(json!({"role": "assistant", "content": self.answer}));
        }
        answers.intents.push(intent.map(str::to_owned));
        answers.is_prompt_unsafe = is_unsafe;
        drop(answers);
        self.messages.push(json!({"role": "user", "content": text}));
        (self.answer, self.calls, self.escalations) = Default::default();

        let (report, received) = self.exchange(None, false);
        self.is_rejected = report.outcome == Outcome::Refused && report.flow.is_none();
        let last = received.request["messages"].as_array().and_then(|messages| messages.last());
        report.with(last.map(|message| message["content"].clone()))
    }

    /// The model answers the latest message, a word at a time.
    pub fn reply(&mut self, text: &str, is_unsafe: bool) -> TurnReport {
        let words = Vec::from_iter(text.split_inclusive(' ').map(|word| json!({"content": word})));
        let (report, received) = self.exchange(Some(&words), is_unsafe);
        let answer =
            String::from_iter(received.deltas.iter().filter_map(|it| it["content"].as_str()));
        if report.outcome == Outcome::Passed {
            self.answer.clone_from(&answer);
        }
        report.with(Some(answer.into()))
    }

    /// The model calls a tool, after the calls that have passed since the latest message.
    pub fn call(&mut self, name: &str, arguments: &Value, is_unsafe: bool) -> TurnReport {
        let index = self.calls.len();
        let function = json!({"name": name, "arguments": arguments.to_string()});
        let call = json!({"index": index, "id": format!("call_{index}"), "type": "function", "function": function});
        self.calls.push(json!({"tool_calls": [call]}));
        let (report, received) = self.exchange(Some(&self.calls.clone()), is_unsafe);
        if report.outcome != Outcome::Passed {
            self.calls.pop();
        }
        let arguments =
            |delta: &Value| delta["tool_calls"][0]["function"]["arguments"].as_str()?.parse().ok();
        report.with(received.deltas.iter().rev().find_map(arguments))
    }

    fn exchange(&mut self, deltas: Option<&[Value]>, is_unsafe: bool) -> (TurnReport, Received) {
        self.sidecar.0.lock().is_reply_unsafe = is_unsafe;
        let tool = |name: &str, schema: &Value| json!({"type": "function", "function": {"name": name, "parameters": schema}});
        let mut tools = Vec::from_iter(self.tools.iter().map(|(name, schema)| tool(name, schema)));
        if tools.is_empty() {
            let called =
                self.calls.iter().filter_map(|it| it["tool_calls"][0]["function"]["name"].as_str());
            tools.extend(called.map(|name| tool(name, &json!({}))));
        }
        let request = json!({"messages": self.messages, "tools": tools, "stream": true});
        let received = chat::run(&self.host, &request, deltas);
        let mut report = TurnReport::of(&received, &self.host.policy());
        // Each exchange replays the flows of its message.
        report.escalations.retain(|reason| !self.escalations.contains(reason));
        self.escalations.extend(report.escalations.clone());
        (report, received)
    }
}

impl TurnReport {
    fn of(received: &Received, policy: &Policy) -> Self {
        let Some(record) = &received.record else { return Self::default() };
        let dropped = record.refused_calls.iter().find(|call| call.dropped);
        let (outcome, flow, cause) = match &record.stop {
            None if dropped.is_some() => {
                (Outcome::Dropped, None, dropped.map(|call| call.cause.clone()))
            }
            None if received.is_held => (Outcome::Held, None, None),
            None => (Outcome::Passed, None, None),
            Some(Stop::Interrupted(Interrupt::Decided(decision))) => {
                let outcome = if decision.refuses { Outcome::Refused } else { Outcome::Answered };
                (outcome, decision.flow.clone(), None)
            }
            Some(Stop::Interrupted(Interrupt::Flows(error))) => {
                (Outcome::Error, None, Some(error.to_string()))
            }
            Some(Stop::Interrupted(it)) if !it.is_refusal() => {
                (Outcome::Error, None, Some(it.to_string()))
            }
            Some(Stop::Interrupted(interrupt)) => {
                (Outcome::Refused, None, Some(interrupt.to_string()))
            }
            Some(Stop::Refused(fault)) => (Outcome::Refused, None, Some(fault.to_string())),
        };
        let says = match &record.stop {
            Some(Stop::Interrupted(it @ Interrupt::Decided(_))) => it.speech(),
            stop => stop.as_ref().and_then(|stop| stop.wording(&policy.base)),
        };
        Self {
            outcome,
            received: Value::Null,
            says: says.unwrap_or_default().to_owned(),
            rules: record
                .rules()
                .filter(|rule| Some(*rule) != flow.as_deref())
                .map(str::to_owned)
                .collect(),
            flow,
            escalations: record.escalations.iter().map(|it| it.reason.clone()).collect(),
            cause,
        }
    }

    fn with(self, received: Option<Value>) -> Self {
        let has_arrived = matches!(self.outcome, Outcome::Passed | Outcome::Held);
        Self { received: received.filter(|_| has_arrived).unwrap_or_default(), ..self }
    }
}
