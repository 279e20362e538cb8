//! Flows as they are run: a list of steps for each, with names resolved.

use super::value::{Name, Value};

#[derive(Default)]
pub(crate) struct Program {
    /// The flows are in source order, and the library's come last.
    pub(super) flows: Vec<Flow>,
    pub(super) files: Vec<String>,
    pub(super) globals: Vec<Name>,
    /// Some flow matches each of these events by name. No other event needs to be made.
    pub(super) events: Vec<Name>,
    /// Flows wait for these events to go unhandled. `None` stands for any event.
    pub(super) unhandled: Vec<Option<Name>>,
    pub(super) has_checks: bool,
    pub(super) reads_session: bool,
    pub(super) has_intents: bool,
    /// These intents are written out in the source.
    pub(super) intents: Vec<Name>,
    pub(super) main: Option<usize>,
    pub(super) input_rails: Option<usize>,
    pub(super) output_rails: Option<usize>,
    pub(super) tool_rails: Option<usize>,
}

pub(super) struct Flow {
    pub(super) name: Name,
    /// This indexes [`Program::files`]. A flow of the library has no file.
    pub(super) file: Option<usize>,
    /// The parameters come first.
    pub(super) variables: Vec<Name>,
    pub(super) parameters: usize,
    /// These are the initial values of the first variables.
    pub(super) defaults: Vec<Option<Expression>>,
    /// The flow reads these variables and never sets them.
    pub(super) unset: Vec<Name>,
    /// This flow, or one that it starts, has a `refuse`.
    pub(super) may_refuse: bool,
    pub(super) is_active: bool,
    pub(super) loop_name: Option<Name>,
    pub(super) loop_priority: i64,
    /// Each step comes with its line number.
    pub(super) steps: Vec<(Step, usize)>,
}

pub(super) enum Step {
    Set(Variable, Expression),
    Jump(usize),
    JumpUnless(Expression, usize),
    Priority(Expression),
    Return(Option<Expression>),
    Abort,
    /// This step is the label `start_new_flow_instance`.
    Renew,
    Wait(Wait),
}

/// Any statement about events, actions or other flows.
pub(super) struct Wait {
    /// The alternatives run side by side, and the first to succeed counts.
    pub(super) alternatives: Vec<Alternative>,
    /// The flow goes on at this step if all alternatives fail.
    pub(super) otherwise: Option<usize>,
    /// The best alternative is chosen only once no internal event is left.
    pub(super) is_group: bool,
    /// The flows that the statement has started end with it.
    pub(super) is_scope: bool,
    pub(super) result: Option<Variable>,
}

pub(super) struct Alternative {
    /// The parts begin in order, and all must succeed.
    pub(super) parts: Vec<Part>,
    pub(super) then: usize,
}

#[derive(Clone)]
pub(super) struct Part {
    pub(super) operation: Operation,
    pub(super) capture: Option<Variable>,
}

#[derive(Clone)]
pub(super) enum Operation {
    Start { call: Call, awaits: bool },
    Activate(Call),
    Deactivate(Call),
    Act { name: Name, fields: Fields, awaits: bool },
    Send(EventForm),
    Match(EventForm),
}

#[derive(Clone)]
pub(super) struct Call {
    pub(super) flow: usize,
    /// Each argument comes with the index of its parameter.
    pub(super) arguments: Vec<(usize, Expression)>,
    /// This many arguments were given without a name.
    pub(super) positional: usize,
}

#[derive(Clone)]
pub(super) struct EventForm {
    /// This refers to a flow or an action. `name` is then only `Finished` or the like.
    pub(super) of: Option<Expression>,
    pub(super) name: Name,
    pub(super) fields: Fields,
}

pub(super) type Fields = Vec<(Name, Expression)>;

#[derive(Clone, Copy)]
pub(super) enum Variable {
    Local(usize),
    Global(usize),
    /// This is the global `$bot_message`. Each run of the output rails has a separate one, so that
    /// two messages that are checked at once cannot be mixed up.
    Draft(usize),
}

#[derive(Clone)]
pub(super) enum Expression {
    Constant(Value),
    Variable(Variable),
    Session,
    ThisFlow,
    /// This is a string with values in it.
    Joined(Vec<Self>),
    List(Vec<Self>),
    Set(Vec<Self>),
    Dictionary(Vec<(Self, Self)>),
    Attribute(Box<Self>, Name),
    Index(Box<[Self; 2]>),
    Slice(Box<[Self; 3]>),
    Function(&'static str, Vec<Self>),
    Not(Box<Self>),
    /// Operators of one precedence apply from the left.
    Chain(Box<Self>, Vec<(&'static str, Self)>),
}

impl Flow {
    pub(super) fn operations(&self) -> impl Iterator<Item = &Operation> {
        let alternatives = self.steps.iter().flat_map(|(step, _)| match step {
            Step::Wait(wait) => &wait.alternatives[..],
            _ => &[],
        });
        alternatives.flat_map(|alternative| &alternative.parts).map(|part| &part.operation)
    }
}

impl Program {
    pub(super) fn mark_refusers(&mut self) {
        let is_new = |flows: &[Flow], flow: &Flow| {
            !flow.may_refuse
                && flow.operations().any(|operation| match operation {
                    Operation::Start { call, .. } => flows[call.flow].may_refuse,
                    Operation::Act { name, .. } => **name == *REFUSE,
                    _ => false,
                })
        };
        while let Some(flow) = self.flows.iter().position(|flow| is_new(&self.flows, flow)) {
            self.flows[flow].may_refuse = true;
        }
    }

    pub(super) fn matches(&self, event: &str) -> bool {
        self.events.iter().any(|name| **name == *event)
    }

    pub(super) fn matches_unhandled(&self, event: &str) -> bool {
        self.unhandled.iter().any(|name| name.as_deref().is_none_or(|name| name == event))
    }
}

pub(super) const SAY: &str = "UtteranceBotAction";
pub(super) const CHECK: &str = "CheckPromptAction";
pub(super) const REFUSE: &str = "RefuseAction";
pub(super) const ESCALATE: &str = "EscalateAction";
pub(super) const DRAFT: &str = "bot_message";
