//! The host's side of a conversation: it runs the rails, sends the events and does the actions.

use std::collections::VecDeque;
use std::sync::Arc;

use super::decision::{Decision, Escalation};
use super::machine::{Machine, RunError, State, Status};
use super::program::{CHECK, ESCALATE, Program, REFUSE, SAY};
use super::value::{Event, Id, Value};

/// The flows of one conversation.
#[derive(Clone)]
pub(crate) struct Dialogue {
    program: Arc<Program>,
    state: State,
    host: Host,
}

#[derive(Clone, Default)]
struct Host {
    backlog: VecDeque<Input>,
    /// This rail is judging an input.
    rail: Option<(Id, usize, Input)>,
    /// These actions wait for the guard model.
    checks: Vec<Id>,
    verdict: Option<Value>,
    decision: Decision,
}

/// Something that flows hear of.
#[derive(Clone)]
pub(crate) enum Input {
    User {
        text: Arc<str>,
        intent: Option<String>,
    },
    /// The request has no message of the user's. Only the input rails run, on an empty text.
    Silence,
    /// The message is from neither the user nor the assistant.
    Message {
        role: String,
        text: Arc<str>,
    },
    Call {
        name: String,
        arguments: serde_json::Value,
    },
    /// The reply has grown by `delta`, and now ends in `tail`.
    Growth {
        tail: String,
        delta: String,
    },
    Reply(Arc<str>),
}

impl Dialogue {
    pub(super) fn new(program: Arc<Program>, session: Value) -> Self {
        let mut state = State::default();
        state.session = session;
        Self { program, state, host: Host::default() }
    }

    /// Starts the flows. Nobody hears what they say before the first message, unless they refuse.
    pub(super) fn boot(&mut self) -> Result<(), RunError> {
        let machine = &mut Machine::new(&self.program, &mut self.state);
        machine.boot()?;
        self.host.perform(&self.program, machine)?;
        if !self.host.decision.refuses {
            self.host.decision = Decision::default();
        }
        Ok(())
    }

    /// Tells whether nothing in the dialogue belongs to one caller or request.
    pub(super) fn is_common(&self) -> bool {
        !self.state.has_read_session && !self.awaits_check() && !self.host.decision.refuses
    }

    pub(super) fn set_session(&mut self, session: Value) {
        self.state.session = session;
    }

    /// Feeds an input to the flows. An input from the reply waits for any check that is under way.
    pub(crate) fn feed(&mut self, input: Input) -> Result<(), RunError> {
        match &input {
            Input::User { text, .. } | Input::Message { text, .. } => {
                self.state.bytes += text.len()
            }
            // A reply has limits of its own.
            _ => self.state.steps = 0,
        }
        self.host.backlog.push_back(input);
        self.proceed()
    }

    /// Answers the open checks, and all later ones.
    pub(crate) fn give_verdict(
        &mut self,
        is_unsafe: bool,
        categories: &[String],
    ) -> Result<(), RunError> {
        let categories =
            Value::List(categories.iter().map(|category| category.as_str().into()).collect());
        let fields =
            [("is_unsafe".into(), Value::Bool(is_unsafe)), ("categories".into(), categories)];
        self.host.verdict = Some(Value::dictionary(&fields));
        self.proceed()
    }

    pub(super) fn forget_verdict(&mut self) {
        self.host.verdict = None;
    }

    pub(crate) fn awaits_check(&self) -> bool {
        !self.host.checks.is_empty()
    }

    pub(crate) fn has_read_session(&self) -> bool {
        self.state.has_read_session
    }

    pub(crate) fn decision(&self) -> &Decision {
        &self.host.decision
    }

    pub(crate) fn decision_mut(&mut self) -> &mut Decision {
        &mut self.host.decision
    }

    pub(super) fn size(&self) -> usize {
        self.state.size()
    }

    fn proceed(&mut self) -> Result<(), RunError> {
        while self.host.advance(&self.program, &mut Machine::new(&self.program, &mut self.state))? {
            if self.host.rail.is_none() {
                self.state.sweep();
            }
        }
        Ok(())
    }
}

impl Host {
    /// Takes one input as far as it can go, and returns whether there may be more to do.
    fn advance(&mut self, program: &Program, machine: &mut Machine<'_>) -> Result<bool, RunError> {
        self.perform(program, machine)?;
        if self.rail.is_none() {
            let is_due = |input: &mut Input| {
                self.checks.is_empty()
                    || matches!(input, Input::User { .. } | Input::Silence | Input::Message { .. })
            };
            let Some(input) = self.backlog.pop_front_if(is_due) else { return Ok(false) };
            let (rail, arguments) = match &input {
                Input::User { text, .. } => {
                    machine.boot()?;
                    self.perform(program, machine)?;
                    for name in ["user_message", "last_user_message"] {
                        if let Some(global) = machine.global(name) {
                            *global = Value::Text(text.clone());
                        }
                    }
                    (program.input_rails, vec![Value::Text(text.clone())])
                }
                Input::Silence => (program.input_rails, vec!["".into()]),
                Input::Call { name, arguments } => {
                    (program.tool_rails, vec![name.as_str().into(), arguments.into()])
                }
                Input::Reply(text) => (program.output_rails, vec![Value::Text(text.clone())]),
                Input::Message { .. } | Input::Growth { .. } => (None, Vec::new()),
            };
            let Some(rail) = rail else {
                self.deliver(program, machine, input)?;
                return Ok(true);
            };
            self.rail = Some((machine.start(rail, arguments)?, rail, input));
            self.perform(program, machine)?;
        }
        let is_over = |(id, ..): &mut (Id, _, _)| {
            self.checks.is_empty() || machine.state.status(*id) > Status::Started
        };
        let Some((id, rail, input)) = self.rail.take_if(is_over) else { return Ok(false) };
        let name = &program.flows[rail].name;
        match (machine.state.status(id), machine.variable(id, super::program::DRAFT), &input) {
            (Status::Failed, ..) => self.decision.by(name).refuses = true,
            (Status::Finished, Some(draft), Input::Reply(text)) if draft.text() != Some(text) => {
                self.decision.by(name).said.push(draft.to_string());
            }
            (Status::Finished, ..) => self.deliver(program, machine, input)?,
            _ => {
                return Err(
                    machine.error(format!("`{name}` waits for an event, and must finish or abort"))
                );
            }
        }
        Ok(true)
    }

    fn deliver(
        &mut self,
        program: &Program,
        machine: &mut Machine<'_>,
        input: Input,
    ) -> Result<(), RunError> {
        let text = |text: &str| Value::from(text);
        let event = match input {
            Input::User { text: transcript, intent } => {
                let mut event = Event::new(USER, [("final_transcript", Value::Text(transcript))]);
                let intent = intent.as_deref().map(text).unwrap_or_default();
                if program.has_intents {
                    event.fields.push(("intent".into(), intent));
                }
                event
            }
            Input::Silence => return Ok(()),
            Input::Message { role, text: content } => {
                Event::new(MESSAGE, [("role", text(&role)), ("text", Value::Text(content))])
            }
            Input::Call { name, arguments } => {
                Event::new(CALL, [("name", text(&name)), ("arguments", (&arguments).into())])
            }
            Input::Growth { tail, delta } => {
                Event::new(GROWTH, [("text", text(&tail)), ("delta", text(&delta))])
            }
            Input::Reply(content) => Event::new(REPLY, [("text", Value::Text(content))]),
        };
        machine.send(event.into())?;
        self.perform(program, machine)
    }

    /// Flows hear all that they emit, before any action finishes.
    fn perform(&mut self, program: &Program, machine: &mut Machine<'_>) -> Result<(), RunError> {
        let mut finished = VecDeque::new();
        loop {
            if let Some((event, flow)) = machine.emitted.pop_front() {
                let flow = flow.map_or("", |flow| &program.flows[flow].name);
                if let (&Value::Action(id), Some(action)) =
                    (&event.source, event.name.strip_prefix("Start"))
                {
                    let result = self
                        .act(id, action, &event, flow)
                        .map_err(|message| machine.error(message))?;
                    finished.extend(result.map(|result| (id, result)));
                }
                machine.send(event)?;
            } else if let Some((id, result)) = finished.pop_front() {
                machine.finish_action(id, result)?;
            } else if let Some(verdict) = self.verdict.as_ref().filter(|_| !self.checks.is_empty())
            {
                finished.extend(
                    self.checks.drain(..).map(|id| (id, ("return_value", verdict.clone()))),
                );
            } else {
                return Ok(());
            }
        }
    }

    /// Performs an action and returns its result, unless that comes later.
    fn act(
        &mut self,
        id: Id,
        action: &str,
        event: &Event,
        flow: &str,
    ) -> Result<Option<(&'static str, Value)>, String> {
        match action {
            SAY => {
                let script = event.get("script").cloned().unwrap_or_default();
                let text = script.text().ok_or_else(|| {
                    format!("the bot can say a str, and this is a {}", script.kind())
                })?;
                self.decision.by(flow).say(text.to_owned())?;
                return Ok(Some(("final_script", script)));
            }
            CHECK => {
                self.checks.push(id);
                return Ok(None);
            }
            REFUSE => self.decision.by(flow).refuses = true,
            ESCALATE => {
                let reason = event.get("reason").map(Value::to_string).unwrap_or_default();
                self.decision.escalate(Escalation { flow: flow.to_owned(), reason });
            }
            _ => {}
        }
        Ok(Some(("return_value", Value::None)))
    }
}

impl Input {
    /// `text` has grown from `before` bytes. Only its end is shown, so that a long reply costs no
    /// more for each token.
    pub(crate) fn growth(text: &str, before: usize) -> Self {
        let start = text.floor_char_boundary(before.saturating_sub(TAIL_BYTES));
        // The tail begins at a word's start, so that no phrase is found in half a word.
        let word = text[start..before].find(char::is_whitespace).filter(|&at| start > 0 && at < 64);
        Self::Growth {
            tail: text[start + word.unwrap_or(0)..].to_owned(),
            delta: text[before..].to_owned(),
        }
    }
}

pub(super) const USER: &str = "UtteranceUserActionFinished";
pub(super) const MESSAGE: &str = "MessageReceived";
pub(super) const CALL: &str = "ToolCalled";
pub(super) const GROWTH: &str = "ReplyUpdated";
pub(super) const REPLY: &str = "ReplyFinished";
const TAIL_BYTES: usize = 512;
