//! Takes one instance through its steps.

use std::sync::Arc;

use super::state::{Branch, Phase, Scores, Status, Topic};
use super::{Machine, Run, Signal, rank};
use crate::flows::program::{Call, EventForm, Fields, Operation, Step, Wait};
use crate::flows::value::{Event, Id, Name, Value};

impl<'a> Machine<'a> {
    /// Runs an instance until it waits or ends.
    pub(super) fn run(&mut self, id: Id, mut scores: Scores) -> Run {
        while self.state.status(id) <= Status::Started {
            let program = self.program;
            let instance = self.state.instance(id);
            let flow = instance.flow;
            let at = instance.step;
            let Some((step, _)) = program.flows[flow].steps.get(at) else {
                return self.finish(id, &scores);
            };
            self.note_place(id);
            self.spend(1)?;
            let mut next = at + 1;
            match step {
                Step::Set(variable, value) => {
                    let value = self.evaluate(id, value)?;
                    *self.slot(id, *variable) = value;
                }
                Step::Jump(target) => next = *target,
                Step::JumpUnless(condition, target) if !self.evaluate(id, condition)?.is_true() => {
                    next = *target
                }
                Step::JumpUnless(..) => {}
                Step::Priority(value) => {
                    let priority = self
                        .evaluate(id, value)?
                        .number()
                        .filter(|number| (0.0..=1.0).contains(number));
                    let priority = priority.ok_or("a priority is a number from 0 to 1")?;
                    self.state.instance(id).priority = if priority == 0.0 { 1.0 } else { priority };
                }
                Step::Return(value) => {
                    let value = value.as_ref().map(|value| self.evaluate(id, value)).transpose()?;
                    self.state.instance(id).result = value;
                    return self.finish(id, &scores);
                }
                Step::Abort => return self.end(id, Status::Failed, &scores),
                Step::Renew if self.state.status(id) == Status::Started => {
                    self.renew(id, &scores)?
                }
                Step::Renew => {}
                Step::Wait(wait) => {
                    let branch = Branch { phase: Phase::Waiting, parts: Vec::new(), scores };
                    self.state.instance(id).branches = vec![branch; wait.alternatives.len()];
                    for branch in 0..wait.alternatives.len() {
                        self.begin_parts(id, branch)?;
                    }
                    let Some(later) = self.conclude(id, false)? else { return Ok(()) };
                    scores = later;
                    continue;
                }
            }
            self.state.instance(id).step = next;
        }
        Ok(())
    }

    /// Resumes an instance whose branches have changed. With `joins`, a group may pick its winner.
    pub(super) fn resume(&mut self, id: Id, joins: bool) -> Run {
        let Some(scores) = self.conclude(id, joins)? else { return Ok(()) };
        self.run(id, scores)
    }

    /// Returns the statement that an instance waits at.
    pub(super) fn wait_of(&self, id: Id) -> Option<&'a Wait> {
        let instance =
            self.state.instances.get(&id).filter(|instance| !instance.branches.is_empty())?;
        match &self.program.flows[instance.flow].steps.get(instance.step)?.0 {
            Step::Wait(wait) => Some(wait),
            _ => None,
        }
    }

    /// Begins a branch's remaining parts, as far as one that it must wait for before the next.
    pub(super) fn begin_parts(&mut self, id: Id, branch: usize) -> Run {
        let Some(wait) = self.wait_of(id) else { return Ok(()) };
        let Branch { parts, scores, .. } = &self.state.instances[&id].branches[branch];
        let begun = parts.len();
        let scores = scores.clone();
        for part in &wait.alternatives[branch].parts[begun..] {
            self.spend(1)?;
            let (part, phase) = self.begin(id, &part.operation, &scores)?;
            let progress = &mut self.state.instance(id).branches[branch];
            progress.parts.push(part);
            if let Some(phase) = phase {
                if matches!(phase, Phase::Contending(_)) {
                    self.contenders.push((id, branch));
                }
                progress.phase = phase;
                return Ok(());
            }
        }
        let progress = &mut self.state.instance(id).branches[branch];
        progress.phase = if progress.parts.iter().any(|(_, is_awaited)| *is_awaited) {
            Phase::Waiting
        } else {
            Phase::Done
        };
        Ok(())
    }

    pub(super) fn listen(&mut self, id: Id, topic: Topic) {
        self.state.waits.insert((topic, id));
        self.state.instance(id).topics.push(topic);
    }

    pub(super) fn leave_statement(&mut self, id: Id) -> Vec<Branch> {
        for topic in std::mem::take(&mut self.state.instance(id).topics) {
            self.state.waits.remove(&(topic, id));
        }
        self.contenders.retain(|(other, _)| *other != id);
        self.joining.retain(|other| *other != id);
        std::mem::take(&mut self.state.instance(id).branches)
    }

    /// Records the innermost of the operator's flows, for error messages.
    pub(super) fn note_place(&mut self, id: Id) {
        let mut lineage =
            self.state.lineage(id).map(|(_, instance)| (instance.flow, instance.step));
        self.place = lineage.find(|(flow, _)| self.program.flows[*flow].file.is_some());
    }

    fn begin(
        &mut self,
        id: Id,
        operation: &Operation,
        scores: &Scores,
    ) -> Run<((Value, bool), Option<Phase>)> {
        Ok(match operation {
            Operation::Start { call, .. } | Operation::Activate(call) => {
                let arguments = self.arguments(id, call)?;
                let mut origin = self.origin(call.flow, arguments, Some(id))?;
                origin.positional = call.positional;
                let started = match operation {
                    Operation::Activate(_) => self.activate(call.flow, origin, scores.clone())?,
                    _ => Some(self.spawn(call.flow, origin, scores.clone())?),
                };
                let Some(child) = started else { return Ok(((Value::None, false), None)) };
                self.listen(id, Topic::Source(child));
                (
                    (
                        Value::Flow(child),
                        matches!(operation, Operation::Start { awaits: true, .. }),
                    ),
                    Some(Phase::Starting),
                )
            }
            Operation::Deactivate(call) => {
                let flow = &self.program.flows[call.flow];
                let name = ("flow_id", Value::Text(flow.name.clone()));
                let mut event = Event::new("StopFlow", [name, ("deactivate", Value::Bool(true))]);
                let arguments = self.arguments(id, call)?.into_iter();
                event
                    .fields
                    .extend(arguments.map(|(place, value)| (flow.variables[place].clone(), value)));
                self.signals.push_back((Signal::Event(event.into()), scores.clone()));
                ((Value::None, false), None)
            }
            Operation::Act { name, fields, awaits } => {
                let fields = self.fields(id, fields)?;
                let source = Value::Action(self.state.new_id());
                let event =
                    Event { name: format!("Start{name}").into(), fields, source: source.clone() };
                ((source, *awaits), Some(Phase::Contending(event.into())))
            }
            Operation::Send(form) => {
                let event = Arc::new(self.event(id, form)?);
                let part = (Value::Event(event.clone()), false);
                if !matches!(&*event.name, "StopFlow" | "FinishFlow") {
                    return Ok((part, Some(Phase::Contending(event))));
                }
                self.signals.push_back((Signal::Event(event), scores.clone()));
                (part, None)
            }
            Operation::Match(EventForm { of, name, .. }) => {
                let source = of.as_ref().map(|of| self.evaluate(id, of)).transpose()?;
                let topic = match &source {
                    None => Topic::event(name),
                    Some(Value::Flow(source) | Value::Action(source)) => Topic::Source(*source),
                    Some(other) => {
                        return Err(format!("a {} has no event .{name}()", other.kind()));
                    }
                };
                self.listen(id, topic);
                ((source.unwrap_or_default(), true), None)
            }
        })
    }

    /// Leaves the statement if it is over, and then gives the scores to go on with.
    fn conclude(&mut self, id: Id, joins: bool) -> Run<Option<Scores>> {
        let Some(wait) = self.wait_of(id) else { return Ok(None) };
        let branches = &self.state.instances[&id].branches;
        let done =
            branches.iter().enumerate().filter(|(_, branch)| matches!(branch.phase, Phase::Done));
        let winner =
            done.min_by(|(_, a), (_, b)| rank(&a.scores, &b.scores)).map(|(number, _)| number);
        if winner.is_some() && wait.is_group && !joins {
            if !self.joining.contains(&id) {
                self.joining.push(id);
            }
            return Ok(None);
        }
        if winner.is_none() && !branches.iter().all(|branch| matches!(branch.phase, Phase::Failed))
        {
            if branches.iter().all(|branch| matches!(branch.phase, Phase::Waiting | Phase::Failed))
            {
                let scores = branches[branches.len() - 1].scores.clone();
                self.announce_start(id, &scores);
            }
            return Ok(None);
        }

        let mut branches = self.leave_statement(id);
        let scores = std::mem::take(&mut branches[winner.unwrap_or(0)].scores);
        for (number, (alternative, branch)) in wait.alternatives.iter().zip(branches).enumerate() {
            for (part, (value, _)) in alternative.parts.iter().zip(branch.parts) {
                if let (true, Operation::Start { .. }, Value::Flow(child)) =
                    (wait.is_scope, &part.operation, &value)
                {
                    self.end(*child, Status::Failed, &scores)?;
                }
                if winner != Some(number) {
                    continue;
                }
                if let Some(variable) = wait.result {
                    *self.slot(id, variable) =
                        self.attribute(&value, "return_value").unwrap_or_default();
                }
                if let Some(variable) = part.capture {
                    *self.slot(id, variable) = value;
                }
            }
        }
        let Some(next) = winner.map(|winner| wait.alternatives[winner].then).or(wait.otherwise)
        else {
            self.end(id, Status::Failed, &scores)?;
            return Ok(None);
        };
        self.state.instance(id).step = next;
        Ok(Some(scores))
    }

    /// An activated flow that has never waited stays as it is, and so does `main`.
    fn finish(&mut self, id: Id, scores: &Scores) -> Run {
        let is_active =
            self.state.instances[&id].origin.activation.is_some() || self.state.main == Some(id);
        let has_never_waited = self.announce_start(id, scores);
        if has_never_waited && is_active { Ok(()) } else { self.end(id, Status::Finished, scores) }
    }

    /// Signals that an instance has started, and returns false if that was signalled before.
    fn announce_start(&mut self, id: Id, scores: &Scores) -> bool {
        let is_starting = self.state.status(id) == Status::Starting;
        if is_starting {
            self.state.instance(id).status = Status::Started;
            self.signals.push_back((Signal::Change(id, Status::Started), scores.clone()));
        }
        is_starting
    }

    fn event(&mut self, id: Id, EventForm { of, name, fields }: &EventForm) -> Run<Event> {
        let fields = self.fields(id, fields)?;
        match of.as_ref().map(|of| self.evaluate(id, of)).transpose()? {
            None => Ok(Event { name: name.clone(), fields, source: Value::None }),
            Some(Value::Flow(flow)) => Ok(Event::new(
                &format!("{name}Flow"),
                [("flow_instance_uid", Value::Integer(flow.into()))],
            )),
            Some(Value::Action(action)) if let Some(started) = self.state.actions.get(&action) => {
                Ok(Event {
                    name: format!("{name}{}", started.name).into(),
                    fields,
                    source: Value::Action(action),
                })
            }
            Some(other) => Err(format!("a {} has no event .{name}()", other.kind())),
        }
    }

    fn fields(&mut self, id: Id, fields: &Fields) -> Run<Vec<(Name, Value)>> {
        fields.iter().map(|(name, value)| Ok((name.clone(), self.member(id, value)?))).collect()
    }

    fn arguments(&mut self, id: Id, call: &Call) -> Run<Vec<(usize, Value)>> {
        call.arguments.iter().map(|(place, value)| Ok((*place, self.member(id, value)?))).collect()
    }
}
