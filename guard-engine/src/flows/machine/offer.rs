//! Offers an event to the branches that wait for it.

use std::sync::Arc;

use super::state::{Phase, Scores, Status, Topic};
use super::{Machine, Run, Signal, rank, scored};
use crate::flows::pattern::specificity;
use crate::flows::program::{EventForm, Operation};
use crate::flows::value::{Event, Id, Name, Value};

/// What an event does to one part of a branch.
struct Hit {
    id: Id,
    branch: usize,
    part: usize,
    effect: Effect,
    scores: Scores,
}

enum Effect {
    /// The part's flow has started, so the next part can.
    Starts,
    /// The part has ended. If it is a `match`, this holds the event.
    Ends(Option<Arc<Event>>),
    Fails,
}

impl Machine<'_> {
    pub(super) fn offer_event(&mut self, event: &Arc<Event>, scores: &Scores) -> Run {
        match &*event.name {
            "StopFlow" => return self.end_by_event(event, Status::Failed, scores),
            "FinishFlow" => return self.end_by_event(event, Status::Finished, scores),
            _ => {}
        }
        let action = if let Value::Action(action) = event.source { Some(action) } else { None };
        let topics = [Some(Topic::event(&event.name)), action.map(Topic::Source)];
        let hits =
            self.hits(topics, scores, |machine, id, operation, (awaited, is_awaited), _| {
                Ok(match operation {
                    _ if !is_awaited => None,
                    Operation::Act { .. }
                        if *awaited == event.source && event.name.ends_with("Finished") =>
                    {
                        Some((Effect::Ends(None), specificity(event.fields.len(), 1)))
                    }
                    Operation::Match(form) if form.of.is_none() && form.name == event.name => {
                        Some((Effect::Ends(Some(event.clone())), machine.score(id, form, event)?))
                    }
                    Operation::Match(form)
                        if form.of.is_some()
                            && *awaited == event.source
                            && event.name.ends_with(&*form.name) =>
                    {
                        Some((
                            Effect::Ends(Some(event.clone())),
                            machine.score(id, form, event)? / specificity(1, 0),
                        ))
                    }
                    _ => None,
                })
            })?;
        if &*event.name != UNHANDLED && self.program.matches_unhandled(&event.name) {
            self.report_unhandled(event, &hits, scores)?;
        }
        self.apply(hits)
    }

    pub(super) fn offer_change(&mut self, source: Id, status: Status, scores: &Scores) -> Run {
        let name = match status {
            Status::Starting | Status::Started => "FlowStarted",
            Status::Finished => "FlowFinished",
            Status::Failed => "FlowFailed",
        };
        let mut event = None;
        let flow = Value::Flow(source);
        let topics = [Some(Topic::event(name)), Some(Topic::Source(source))];
        let hits = self.hits(
            topics,
            scores,
            |machine, id, operation, (awaited, is_awaited), is_starting| {
                Ok(match operation {
                    Operation::Start { call, .. } | Operation::Activate(call)
                        if *awaited == flow =>
                    {
                        match status {
                            Status::Started if is_starting => {
                                let named = call.arguments.len() - call.positional;
                                let parameters = machine.program.flows[call.flow].parameters;
                                Some((Effect::Starts, specificity(1 + parameters, named)))
                            }
                            Status::Finished if *is_awaited => Some((Effect::Ends(None), 1.0)),
                            Status::Failed if *is_awaited || is_starting => {
                                Some((Effect::Fails, 1.0))
                            }
                            _ => None,
                        }
                    }
                    Operation::Match(form)
                        if *is_awaited && (form.of.is_none() || *awaited == flow) =>
                    {
                        if *form.name == *name || (form.of.is_some() && *form.name == name[4..]) {
                            let event = event.get_or_insert_with(|| machine.describe(source, name));
                            let score = machine.score(id, form, event)?;
                            // A reference leaves nothing open.
                            let score = if form.of.is_some() { score.ceil() } else { score };
                            Some((Effect::Ends(Some(event.clone())), score))
                        } else {
                            (form.of.is_some() && status > Status::Started)
                                .then_some((Effect::Fails, 1.0))
                        }
                    }
                    _ => None,
                })
            },
        )?;
        self.apply(hits)
    }

    /// Asks `judge` about each part of all that wait for the topics. It is also told whether the
    /// branch waits for that part to start.
    fn hits(
        &mut self,
        topics: [Option<Topic>; 2],
        scores: &Scores,
        mut judge: impl FnMut(
            &mut Self,
            Id,
            &Operation,
            &(Value, bool),
            bool,
        ) -> Run<Option<(Effect, f64)>>,
    ) -> Run<Vec<Hit>> {
        let waiting = topics.into_iter().flatten().flat_map(|topic| self.state.waiting_for(topic));
        let mut waiting: Vec<_> = waiting.collect();
        let mut hits = Vec::new();
        waiting.sort_unstable();
        waiting.dedup();
        self.spend(waiting.len())?;
        for id in waiting {
            let Some(wait) = self.wait_of(id) else { continue };
            let instance = self.state.instances[&id].clone();
            for (branch, (progress, alternative)) in
                instance.branches.iter().zip(&wait.alternatives).enumerate()
            {
                for (part, (begun, written)) in
                    progress.parts.iter().zip(&alternative.parts).enumerate()
                {
                    let is_starting = matches!(progress.phase, Phase::Starting)
                        && part + 1 == progress.parts.len();
                    if !matches!(progress.phase, Phase::Failed)
                        && let Some((effect, score)) =
                            judge(self, id, &written.operation, begun, is_starting)?
                        && score > 0.0
                    {
                        let scores = scored(scores.clone(), score * instance.priority);
                        hits.push(Hit { id, branch, part, effect, scores });
                    }
                }
            }
        }
        Ok(hits)
    }

    /// Applies the hits. The best match runs first, then the higher loop, then what was started
    /// first.
    fn apply(&mut self, mut hits: Vec<Hit>) -> Run {
        if hits.len() > 1 {
            hits.sort_by_cached_key(|hit| {
                let mut sites: Vec<_> =
                    self.state.lineage(hit.id).map(|(_, instance)| instance.origin.site).collect();
                sites.reverse();
                (-self.program.flows[self.state.instances[&hit.id].flow].loop_priority, sites)
            });
            hits.sort_by(|a, b| rank(&a.scores, &b.scores));
        }
        // All are marked before any runs, since running changes the branches.
        let mut touched = Vec::new();
        for Hit { id, branch: number, part, effect, scores } in hits {
            let branch = &mut self.state.instance(id).branches[number];
            branch.scores = scores;
            let goes_on = match effect {
                Effect::Starts => true,
                Effect::Ends(event) => {
                    let (value, is_awaited) = &mut branch.parts[part];
                    if let Some(event) = event {
                        *value = Value::Event(event);
                    }
                    *is_awaited = false;
                    matches!(branch.phase, Phase::Waiting)
                }
                Effect::Fails => {
                    branch.phase = Phase::Failed;
                    false
                }
            };
            if goes_on {
                self.begin_parts(id, number)?;
            }
            touched.push(id);
        }
        for id in touched {
            self.resume(id, false)?;
        }
        Ok(())
    }

    fn score(&mut self, id: Id, form: &EventForm, event: &Event) -> Run<f64> {
        let mut score = specificity(event.fields.len(), form.fields.len());
        for (name, pattern) in &form.fields {
            let Some(value) = event.get(name).filter(|_| score > 0.0) else { return Ok(0.0) };
            let pattern = match self.evaluate(id, pattern) {
                Ok(pattern) => pattern,
                Err(message) => {
                    self.note_place(id);
                    return Err(message);
                }
            };
            score *= self.matcher.score(value, &pattern);
        }
        Ok(score)
    }

    /// Reports an event as unhandled to the loops in which no flow has matched it.
    fn report_unhandled(&mut self, event: &Event, hits: &[Hit], scores: &Scores) -> Run {
        self.spend(self.state.instances.len() / 16)?;
        let mut loops: Vec<&Name> =
            hits.iter().map(|hit| &self.state.instances[&hit.id].origin.loop_id).collect();
        let handled = loops.len();
        for instance in
            self.state.instances.values().filter(|instance| instance.status <= Status::Started)
        {
            if !loops.contains(&&instance.origin.loop_id) {
                loops.push(&instance.origin.loop_id);
            }
        }
        loops[handled..].sort_unstable();
        if loops.len() > handled {
            let loops = Value::Set(
                loops[handled..].iter().map(|name| Value::Text(Name::clone(name))).collect(),
            );
            let mut report = Event::new(
                UNHANDLED,
                [("event", Value::Text(event.name.clone())), ("loop_ids", loops)],
            );
            report.fields.extend_from_slice(&event.fields);
            self.signals.push_back((Signal::Event(report.into()), scores.clone()));
        }
        Ok(())
    }

    /// Builds `FlowStarted` or a similar event. A positional argument is in it twice.
    fn describe(&self, id: Id, name: &str) -> Arc<Event> {
        let instance = &self.state.instances[&id];
        let uid = Value::Integer(id.into());
        let flow = &self.program.flows[instance.flow];
        let origin = &instance.origin;
        let flow_id = ("flow_id", Value::Text(flow.name.clone()));
        let mut event = Event::new(
            name,
            [flow_id, ("flow_instance_uid", uid.clone()), ("source_flow_instance_uid", uid)],
        );
        let places = (0..origin.positional).map(|place| format!("${place}").into());
        event.fields.extend(flow.variables.iter().cloned().zip(origin.arguments.iter().cloned()));
        event.fields.extend(places.zip(origin.arguments.iter().cloned()));
        let result = instance.result.clone().filter(|_| name == "FlowFinished");
        event.fields.extend(result.map(|result| ("return_value".into(), result)));
        Arc::new(Event { source: Value::Flow(id), ..event })
    }
}

const UNHANDLED: &str = "UnhandledEvent";
