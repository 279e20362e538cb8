//! Runs flows, one outside event at a time.
//!
//! An event is offered to all that wait for it. They run on, and start and end other flows, until
//! no internal signal is left. Then the flows that want to emit something compete, and the winners
//! run on in turn.

mod conflict;
mod evaluate;
mod lifecycle;
mod offer;
mod state;
mod step;

use std::collections::VecDeque;
use std::sync::Arc;

use self::state::{Origin, Scores};
pub(super) use self::state::{State, Status};
use super::pattern::Matcher;
use super::program::Program;
use super::value::{Event, Id, Value};
use super::{MAX_CONVERSATION_STEPS, MAX_EVENT_STEPS};

/// Why flows cannot go on. It never quotes a value.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{place}{message}")]
pub(crate) struct RunError {
    place: String,
    message: String,
}

impl From<String> for RunError {
    fn from(message: String) -> Self {
        Self { place: String::new(), message }
    }
}

/// The work on one outside event, with all that follows from it.
pub(super) struct Machine<'a> {
    program: &'a Program,
    pub(super) state: &'a mut State,
    signals: VecDeque<(Signal, Scores)>,
    /// These instances and branches want to emit.
    contenders: Vec<(Id, usize)>,
    /// These instances wait in a group of which some alternative has succeeded.
    joining: Vec<Id>,
    /// Each emitted event comes with the operator's flow that is behind it.
    pub(super) emitted: VecDeque<(Arc<Event>, Option<usize>)>,
    matcher: Matcher,
    steps: usize,
    /// This is the operator's flow and step that ran last.
    place: Option<(usize, usize)>,
}

enum Signal {
    Start(Id),
    /// An instance has started, finished or failed.
    Change(Id, Status),
    Event(Arc<Event>),
}

type Run<T = ()> = Result<T, String>;

impl<'a> Machine<'a> {
    pub(super) fn new(program: &'a Program, state: &'a mut State) -> Self {
        state.globals.resize(program.globals.len(), Value::None);
        Self {
            program,
            state,
            signals: VecDeque::new(),
            contenders: Vec::new(),
            joining: Vec::new(),
            emitted: VecDeque::new(),
            matcher: Matcher::default(),
            steps: 0,
            place: None,
        }
    }

    /// Starts `main` unless it runs and, the first time, the flows that are `@active`.
    pub(super) fn boot(&mut self) -> Result<(), RunError> {
        let program = self.program;
        let is_first = self.state.is_new();
        let has_ended =
            self.state.main.is_none_or(|main| self.state.status(main) > Status::Started);
        self.settle(|machine| {
            for flow in
                (0..program.flows.len()).filter(|&flow| is_first && program.flows[flow].is_active)
            {
                let origin = machine.origin(flow, Vec::new(), None)?;
                machine.activate(flow, origin, Scores::new())?;
            }
            Ok(())
        })?;
        let Some(main) = program.main.filter(|_| has_ended) else { return Ok(()) };
        self.settle(|machine| {
            let origin = machine.origin(main, Vec::new(), None)?;
            machine.state.main = Some(machine.spawn(main, origin, Scores::new())?);
            Ok(())
        })
    }

    /// Starts a flow for the host, in a loop of its own.
    pub(super) fn start(&mut self, flow: usize, arguments: Vec<Value>) -> Result<Id, RunError> {
        self.settle(|machine| {
            let origin = machine.origin(flow, arguments.into_iter().enumerate().collect(), None)?;
            machine.spawn(flow, Origin { loop_id: "rails".into(), ..origin }, Scores::new())
        })
    }

    pub(super) fn send(&mut self, event: Arc<Event>) -> Result<(), RunError> {
        self.settle(|machine| {
            machine.signals.push_back((Signal::Event(event), Scores::new()));
            Ok(())
        })
    }

    /// Tells the flows that an action has started and finished.
    pub(super) fn finish_action(&mut self, id: Id, result: (&str, Value)) -> Result<(), RunError> {
        let Some(action) = self.state.actions.get(&id).cloned() else { return Ok(()) };
        let arguments = ("action_arguments", Value::dictionary(&action.fields));
        let about = |event: Event| Arc::new(Event { source: Value::Action(id), ..event });
        self.send(about(Event::new(&format!("{}Started", action.name), [arguments.clone()])))?;
        let fields = [result, ("is_success", Value::Bool(true)), arguments];
        let finished = Event::new(&format!("{}Finished", action.name), fields);
        let fields = [&action.fields[..], &finished.fields[..2]].concat();
        self.state
            .actions
            .insert(id, about(Event { name: action.name.clone(), fields, source: Value::None }));
        self.state.ended += 1;
        self.send(about(finished))
    }

    pub(super) fn global(&mut self, name: &str) -> Option<&mut Value> {
        self.state
            .globals
            .get_mut(self.program.globals.iter().position(|global| **global == *name)?)
    }

    pub(super) fn variable(&self, id: Id, name: &str) -> Option<&Value> {
        let instance = self.state.instances.get(&id)?;
        let names = &self.program.flows[instance.flow].variables;
        instance.variables.get(names.iter().position(|variable| **variable == *name)?)
    }

    pub(super) fn error(&self, message: String) -> RunError {
        let place = self.place.and_then(|(flow, step)| {
            let flow = &self.program.flows[flow];
            Some(format!("{}:{}: ", self.program.files[flow.file?], flow.steps.get(step)?.1))
        });
        RunError { place: place.unwrap_or_default(), message }
    }

    fn settle<T>(&mut self, begin: impl FnOnce(&mut Self) -> Run<T>) -> Result<T, RunError> {
        let run = || {
            let result = begin(self)?;
            self.drain()?;
            Ok(result)
        };
        run().map_err(|message| self.error(message))
    }

    fn drain(&mut self) -> Run {
        loop {
            self.spend(1)?;
            if let Some((signal, scores)) = self.signals.pop_front() {
                match signal {
                    Signal::Start(id) => self.run(id, scored(scores, 1.0))?,
                    Signal::Change(id, status) => self.offer_change(id, status, &scores)?,
                    Signal::Event(event) => self.offer_event(&event, &scores)?,
                }
            } else if !self.joining.is_empty() {
                let id = self.joining.remove(0);
                self.resume(id, true)?;
            } else if !self.contenders.is_empty() {
                self.resolve_conflicts()?;
            } else {
                return Ok(());
            }
        }
    }

    fn spend(&mut self, steps: usize) -> Run {
        self.steps += steps;
        self.state.steps += steps;
        if self.steps > MAX_EVENT_STEPS {
            return Err(format!(
                "one event has taken over {MAX_EVENT_STEPS} steps; look for a loop, or an activated flow, that never waits for the user"
            ));
        }
        if self.state.steps > MAX_CONVERSATION_STEPS {
            return Err(format!("the conversation has taken over {MAX_CONVERSATION_STEPS} steps"));
        }
        Ok(())
    }
}

/// Appends a score to a chain. The first differences decide, so a long chain need not grow.
fn scored(mut scores: Scores, score: f64) -> Scores {
    if scores.len() < 64 {
        scores.push(score);
    }
    scores
}

/// Orders two chains of scores with the better first. A chain that has ended counts as scoring 1.
fn rank(a: &Scores, b: &Scores) -> std::cmp::Ordering {
    let at = |scores: &Scores, place: usize| scores.get(place).copied().unwrap_or(1.0);
    let mut orders = (0..a.len().max(b.len())).map(|place| at(b, place).total_cmp(&at(a, place)));
    orders.find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
}
