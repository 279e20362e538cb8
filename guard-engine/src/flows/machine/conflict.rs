//! Decides which of the flows that want to emit something may.

use std::sync::Arc;

use super::state::{Phase, Scores, Topic};
use super::{Machine, Run, rank};
use crate::flows::program::SAY;
use crate::flows::value::{Event, Id, Name, Value};

struct Contender {
    id: Id,
    branch: usize,
    event: Arc<Event>,
    scores: Scores,
    /// This is `None` for a contender that competes with nobody. A refusal, or the words before
    /// one, must not lose to a greeting.
    loop_id: Option<Name>,
}

impl Machine<'_> {
    /// In each loop the best emits. Those that wanted the same go on with it, and the others fail.
    pub(super) fn resolve_conflicts(&mut self) -> Run {
        let contenders = std::mem::take(&mut self.contenders);
        let contender = |(id, branch): (Id, usize)| {
            let instance = &self.state.instances[&id];
            let waiting = instance.branches.get(branch)?;
            let Phase::Contending(event) = &waiting.phase else { return None };
            let competes = !matches!(event.source, Value::Action(_)) || event.name.ends_with(SAY);
            let may_refuse =
                || self.authors(id).iter().any(|&flow| self.program.flows[flow].may_refuse);
            let loop_id = (competes && !may_refuse()).then(|| instance.origin.loop_id.clone());
            Some(Contender {
                id,
                branch,
                event: event.clone(),
                scores: waiting.scores.clone(),
                loop_id,
            })
        };
        let mut rest: Vec<_> = contenders.into_iter().filter_map(contender).collect();
        let mut winners = Vec::new();
        let mut losers = Vec::new();
        while !rest.is_empty() {
            self.spend(1 + rest.len() / 16)?;
            let mut rivals = vec![rest.remove(0)];
            let loop_id = rivals[0].loop_id.clone();
            rivals
                .extend(rest.extract_if(.., |rival| loop_id.is_some() && rival.loop_id == loop_id));
            rivals.sort_by(|a, b| rank(&a.scores, &b.scores));
            let tied = rivals.iter().take_while(|rival| rival.scores == rivals[0].scores);
            let best = tied
                .min_by_key(|rival| (self.authors(rival.id), rival.id, rival.branch))
                .unwrap_or(&rivals[0]);
            let event = best.event.clone();
            self.emit(best.id, &event);
            for rival in rivals {
                if rival.event.says_the_same(&event) {
                    winners.push((rival, event.clone()));
                } else {
                    losers.push(rival);
                }
            }
        }
        for Contender { id, branch, .. } in &losers {
            self.state.instance(*id).branches[*branch].phase = Phase::Failed;
        }
        for (Contender { id, branch, .. }, event) in &winners {
            let part = self.state.instance(*id).branches[*branch].parts.last_mut();
            if let (Some((value @ Value::Action(_), _)), Value::Action(action)) =
                (part, &event.source)
            {
                *value = event.source.clone();
                self.listen(*id, Topic::Source(*action));
            }
            self.begin_parts(*id, *branch)?;
        }
        for contender in losers.iter().chain(winners.iter().map(|(winner, _)| winner)) {
            self.resume(contender.id, false)?;
        }
        Ok(())
    }

    fn emit(&mut self, id: Id, event: &Arc<Event>) {
        if let (Value::Action(action), Some(name)) =
            (&event.source, event.name.strip_prefix("Start"))
        {
            let fields = event.fields.clone();
            let source = Value::None;
            self.state
                .actions
                .insert(*action, Arc::new(Event { name: name.into(), fields, source }));
        }
        self.note_place(id);
        self.emitted.push_back((event.clone(), self.place.map(|(flow, _)| flow)));
    }

    /// Returns the source positions of the operator's flows that an instance runs under, outermost
    /// first.
    fn authors(&self, id: Id) -> Vec<usize> {
        let flows = self.state.lineage(id).map(|(_, instance)| instance.flow);
        let is_author = |flow: &usize| {
            self.program.flows[*flow].file.is_some() && Some(*flow) != self.program.main
        };
        let mut authors: Vec<_> = flows.filter(is_author).collect();
        authors.reverse();
        if authors.is_empty() { Vec::from_iter(self.program.main) } else { authors }
    }
}
