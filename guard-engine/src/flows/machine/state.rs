//! Everything that a conversation's flows remember. A copy shares all flows that it leaves alone.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::flows::value::{Event, Id, Name, Value};

#[derive(Clone, Default)]
pub(in crate::flows) struct State {
    pub(super) instances: FxHashMap<Id, Arc<Instance>>,
    /// Holds each action's arguments, and later its results too.
    pub(super) actions: FxHashMap<Id, Arc<Event>>,
    pub(super) activations: FxHashMap<Id, Arc<Activation>>,
    /// Each pair is a topic and an instance that waits for it.
    pub(super) waits: BTreeSet<(Topic, Id)>,
    pub(super) globals: Vec<Value>,
    pub(super) main: Option<Id>,
    pub(super) last_id: Id,
    /// This many flows and actions have ended since the last sweep.
    pub(super) ended: usize,
    /// These count the steps taken, and the bytes of text made or received, in the whole
    /// conversation.
    pub(in crate::flows) steps: usize,
    pub(in crate::flows) bytes: usize,
    pub(in crate::flows) session: Value,
    pub(in crate::flows) has_read_session: bool,
}

/// One run of a flow.
#[derive(Clone)]
pub(super) struct Instance {
    pub(super) flow: usize,
    pub(super) origin: Origin,
    /// This is set once the instance's activation has started the next instance.
    pub(super) is_renewed: bool,
    pub(super) status: Status,
    pub(super) step: usize,
    pub(super) priority: f64,
    pub(super) variables: Vec<Value>,
    pub(super) result: Option<Value>,
    pub(super) children: Vec<Id>,
    /// The instance keeps these activations alive.
    pub(super) activated: Vec<Id>,
    /// There is one branch for each alternative of the current statement.
    pub(super) branches: Vec<Branch>,
    pub(super) topics: Vec<Topic>,
}

/// How an instance was started.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) parent: Option<Id>,
    /// The parent started the instance at this step.
    pub(super) site: usize,
    pub(super) activation: Option<Id>,
    /// Only flows of one loop compete.
    pub(super) loop_id: Name,
    pub(super) arguments: Arc<[Value]>,
    pub(super) positional: usize,
}

/// A flow that starts again whenever it ends.
#[derive(Clone)]
pub(super) struct Activation {
    pub(super) flow: usize,
    pub(super) origin: Origin,
    pub(super) owners: usize,
    pub(super) running: Vec<Id>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(in crate::flows) enum Status {
    /// The instance has not waited for anything yet.
    Starting,
    Started,
    Finished,
    Failed,
}

#[derive(Clone)]
pub(super) struct Branch {
    pub(super) phase: Phase,
    /// Each part that has begun has its flow, action or event, and whether it is still awaited.
    pub(super) parts: Vec<(Value, bool)>,
    pub(super) scores: Scores,
}

#[derive(Clone)]
pub(super) enum Phase {
    /// The branch waits for its latest part's flow to reach its first wait.
    Starting,
    /// The branch waits to emit this event, for which it may have to compete.
    Contending(Arc<Event>),
    Waiting,
    Done,
    Failed,
}

/// How well each match has fitted, from the outside event on.
pub(super) type Scores = Vec<f64>;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Topic {
    /// An event is known by the hash of its name.
    Event(u64),
    /// This is the id of a flow or an action.
    Source(Id),
}

impl State {
    /// Returns a rough upper bound on the memory that the state keeps alive.
    pub(in crate::flows) fn size(&self) -> usize {
        self.bytes + 512 * (1 + self.instances.len() + self.actions.len())
    }

    pub(in crate::flows) fn status(&self, id: Id) -> Status {
        self.instances.get(&id).map_or(Status::Failed, |instance| instance.status)
    }

    pub(in crate::flows) fn is_new(&self) -> bool {
        self.last_id == 0
    }

    pub(super) fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Returns an instance that runs or has just ended. No sweep comes within an event, so it is
    /// there.
    pub(super) fn instance(&mut self, id: Id) -> &mut Instance {
        Arc::make_mut(self.instances.get_mut(&id).expect("a running flow is never swept"))
    }

    /// Returns the instance, its parent, and so on.
    pub(super) fn lineage(&self, id: Id) -> impl Iterator<Item = (Id, &Instance)> {
        let find = |id| Some((id, &**self.instances.get(&id)?));
        std::iter::successors(find(id), move |(_, instance)| find(instance.origin.parent?))
    }

    pub(super) fn waiting_for(&self, topic: Topic) -> impl Iterator<Item = Id> {
        self.waits.range((topic, 0)..=(topic, Id::MAX)).map(|(_, id)| *id)
    }

    /// Forgets the flows and actions that have ended and that nothing refers to.
    pub(in crate::flows) fn sweep(&mut self) {
        if self.ended < 32 + self.instances.len() / 2 {
            return;
        }
        let running =
            self.instances.iter().filter(|(_, instance)| instance.status <= Status::Started);
        let roots: Vec<_> = running.map(|(id, _)| Value::Flow(*id)).collect();
        let arguments =
            self.activations.values().flat_map(|activation| activation.origin.arguments.iter());
        let mut open: Vec<_> = roots.iter().chain(&self.globals).chain(arguments).collect();
        let mut kept = FxHashSet::default();
        while let Some(value) = open.pop() {
            match value {
                Value::Flow(id) | Value::Action(id) if kept.insert(*id) => {
                    if let Some(instance) = self.instances.get(id) {
                        let parts = instance.branches.iter().flat_map(|branch| &branch.parts);
                        open.extend(parts.map(|(part, _)| part).chain(&instance.variables));
                        open.extend(instance.origin.arguments.iter().chain(&instance.result));
                    }
                    let fields = self.actions.get(id).into_iter().flat_map(|action| &action.fields);
                    open.extend(fields.map(|(_, value)| value));
                }
                _ => open.extend(value.inner()),
            }
        }
        self.instances.retain(|id, _| kept.contains(id));
        self.actions.retain(|id, _| kept.contains(id));
        self.ended = 0;
    }
}

impl Topic {
    pub(super) fn event(name: &str) -> Self {
        Self::Event(FxBuildHasher.hash_one(name))
    }
}
