//! Starts, activates and ends flows.

use std::sync::Arc;

use super::state::{Activation, Instance, Origin, Scores, Status};
use super::{Machine, Run, Signal};
use crate::flows::program::DRAFT;
use crate::flows::value::{Event, Id, Value};

impl Machine<'_> {
    /// Builds the origin of a flow that `parent` starts at its current step.
    pub(super) fn origin(
        &mut self,
        flow: usize,
        given: Vec<(usize, Value)>,
        parent: Option<Id>,
    ) -> Run<Origin> {
        let definition = &self.program.flows[flow];
        let mut arguments = vec![None; definition.parameters];
        for (place, value) in given {
            arguments[place] = Some(value);
        }
        let complete = |(place, given): (usize, Option<Value>)| {
            given.map_or_else(|| self.default(flow, place), Ok)
        };
        let arguments = arguments.into_iter().enumerate().map(complete).collect::<Run<_>>()?;
        let caller = parent.map(|parent| &self.state.instances[&parent]);
        Ok(Origin {
            parent,
            site: caller.map_or(flow, |caller| caller.step),
            activation: None,
            loop_id: caller.map_or_else(|| "main".into(), |caller| caller.origin.loop_id.clone()),
            arguments,
            positional: 0,
        })
    }

    /// Creates an instance, which runs when its signal's turn has come.
    pub(super) fn spawn(&mut self, flow: usize, mut origin: Origin, scores: Scores) -> Run<Id> {
        let definition = &self.program.flows[flow];
        let id = self.state.new_id();
        if self.state.instances.len() >= MAX_INSTANCES {
            return Err(format!("over {MAX_INSTANCES} flows run at once"));
        }
        let mut variables = origin.arguments.to_vec();
        for place in definition.parameters..definition.variables.len() {
            let is_draft =
                Some(flow) == self.program.output_rails && *definition.variables[place] == *DRAFT;
            variables.push(if is_draft {
                variables[0].clone()
            } else {
                self.default(flow, place)?
            });
        }
        match definition.loop_name.as_deref() {
            Some("NEW") => origin.loop_id = format!("loop {id}").into(),
            _ => origin.loop_id = definition.loop_name.clone().unwrap_or(origin.loop_id),
        }
        match (
            origin.activation.and_then(|activation| self.state.activations.get_mut(&activation)),
            origin.parent,
        ) {
            (Some(activation), _) => Arc::make_mut(activation).running.push(id),
            (None, Some(parent)) => self.state.instance(parent).children.push(id),
            (None, None) => {}
        }
        let instance = Instance {
            flow,
            origin,
            is_renewed: false,
            status: Status::Starting,
            step: 0,
            priority: 1.0,
            variables,
            result: None,
            children: Vec::new(),
            activated: Vec::new(),
            branches: Vec::new(),
            topics: Vec::new(),
        };
        self.state.instances.insert(id, Arc::new(instance));
        self.signals.push_back((Signal::Start(id), scores));
        Ok(id)
    }

    /// Activates a flow and returns its first instance, unless it is active with these arguments
    /// already.
    pub(super) fn activate(
        &mut self,
        flow: usize,
        mut origin: Origin,
        scores: Scores,
    ) -> Run<Option<Id>> {
        self.spend(self.state.activations.len() / 64)?;
        let is_same = |activation: &Activation| {
            activation.flow == flow && activation.origin.arguments == origin.arguments
        };
        let known = self.state.activations.iter_mut().find(|(_, activation)| is_same(activation));
        let is_known = known.is_some();
        let id = match known {
            Some((&id, activation)) => {
                Arc::make_mut(activation).owners += 1;
                id
            }
            None => self.state.new_id(),
        };
        if let Some(parent) = origin.parent {
            self.state.instance(parent).activated.push(id);
        }
        if is_known {
            return Ok(None);
        }
        origin.activation = Some(id);
        let activation =
            Activation { flow, origin: origin.clone(), owners: 1, running: Vec::new() };
        self.state.activations.insert(id, Arc::new(activation));
        self.spawn(flow, origin, scores).map(Some)
    }

    /// Starts an activated flow's next instance, ahead of all that waits.
    pub(super) fn renew(&mut self, id: Id, scores: &Scores) -> Run {
        let instance = self.state.instance(id);
        let Some(activation) = instance.origin.activation else { return Ok(()) };
        if instance.is_renewed {
            return Ok(());
        }
        instance.is_renewed = true;
        if let Some(activation) = self.state.activations.get(&activation).cloned() {
            self.spawn(activation.flow, activation.origin.clone(), scores.clone())?;
            self.signals.rotate_right(1);
        }
        Ok(())
    }

    /// Handles `StopFlow` and `FinishFlow`, which name an instance, or a flow and its arguments.
    pub(super) fn end_by_event(&mut self, event: &Event, status: Status, scores: &Scores) -> Run {
        let by_id = event.get("flow_instance_uid").and_then(Value::integer);
        let fits = |id: Id, instance: &Instance| {
            let flow = &self.program.flows[instance.flow];
            let agrees = |(name, value): (&Arc<str>, &Value)| {
                event.get(name).is_none_or(|given| given == value)
            };
            by_id.map_or_else(
                || {
                    event.get("flow_id").and_then(Value::text) == Some(&flow.name)
                        && flow.variables.iter().zip(&*instance.origin.arguments).all(agrees)
                },
                |wanted| wanted == i64::from(id),
            )
        };
        let all =
            self.state.instances.iter().filter(|(id, instance)| {
                instance.status <= Status::Started && fits(**id, instance)
            });
        let mut all: Vec<_> = all.map(|(id, instance)| (*id, instance.origin.activation)).collect();
        all.sort_unstable();
        self.spend(self.state.instances.len() / 16)?;
        let deactivates = event.get("deactivate").is_some_and(Value::is_true)
            || (by_id.is_some() && status == Status::Failed);
        let mut released = Vec::new();
        for (id, activation) in all {
            match activation.filter(|_| deactivates) {
                Some(activation) if released.contains(&activation) => {}
                Some(activation) => {
                    released.push(activation);
                    for id in self.release(activation) {
                        self.end(id, status, scores)?;
                    }
                }
                None => self.end(id, status, scores)?,
            }
        }
        Ok(())
    }

    /// Ends an instance. All that it has started fails first.
    pub(super) fn end(&mut self, id: Id, status: Status, scores: &Scores) -> Run {
        // Each entry says whether the instance's descendants have been dealt with.
        let mut open = vec![(id, false)];
        while let Some((current, are_descendants_ended)) = open.pop() {
            if self.state.status(current) > Status::Started {
                continue;
            }
            self.spend(1)?;
            let instance = self.state.instance(current);
            if !are_descendants_ended {
                let mut below = std::mem::take(&mut instance.children);
                let activated = std::mem::take(&mut instance.activated);
                for activation in activated {
                    below.extend(self.release(activation));
                }
                open.push((current, true));
                open.extend(below.into_iter().rev().map(|child| (child, false)));
                continue;
            }
            instance.status = if current == id { status } else { Status::Failed };
            let change = instance.status;
            let Origin { parent, activation, .. } = &instance.origin;
            let parent = *parent;
            let activation = *activation;
            self.leave_statement(current);
            self.state.ended += 1;
            if let Some(activation) =
                activation.and_then(|activation| self.state.activations.get_mut(&activation))
            {
                Arc::make_mut(activation).running.retain(|other| *other != current);
            } else if let Some(parent) =
                parent.filter(|parent| self.state.status(*parent) <= Status::Started)
            {
                self.state.instance(parent).children.retain(|other| *other != current);
            }
            self.signals.push_back((Signal::Change(current, change), scores.clone()));
            self.renew(current, scores)?;
        }
        Ok(())
    }

    /// Removes one owner from an activation, and returns the instances that must end as a result.
    fn release(&mut self, id: Id) -> Vec<Id> {
        let Some(activation) = self.state.activations.get_mut(&id).map(Arc::make_mut) else {
            return Vec::new();
        };
        activation.owners -= 1;
        if activation.owners > 0 {
            return Vec::new();
        }
        self.state
            .activations
            .remove(&id)
            .map(|activation| activation.running.clone())
            .unwrap_or_default()
    }

    fn default(&mut self, flow: usize, variable: usize) -> Run<Value> {
        let default = self.program.flows[flow].defaults.get(variable).and_then(Option::as_ref);
        default.map_or(Ok(Value::None), |default| self.evaluate(0, default))
    }
}

const MAX_INSTANCES: usize = 50_000;
