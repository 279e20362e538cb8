//! Follows the policy's servers into whatever namespaces they are in.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use guard_engine::Policy;
use log::{info, warn};

use super::discovery::{self, Discovery, Wanted};
use super::gatekeeper::Gatekeeper;
use super::handover::Inheritance;
use super::netns::NetnsState;
use super::pods::Pods;
use super::state::State;
use super::target::{self, Target};
use crate::audit::Audit;
use crate::kernel::{self, Gate, Nat, Pins};
use crate::relay::Relay;

pub(super) struct Namespaces {
    pub(super) all: BTreeMap<u64, NetnsState>,
    pub(super) gatekeeper: Gatekeeper,
    pub(super) pods: Pods,
    pub(super) failures: HashMap<u64, Failure>,
    /// These may have a server in a namespace that cannot be found, for the reason given.
    pub(super) unplaced: Vec<(Target, String)>,
    /// Listing NAT rules takes other programs, which is too slow for each scrape.
    pub(super) nat: HashMap<u64, (Instant, Nat)>,
    /// These ports come from the command line.
    ports: Vec<u16>,
    pins: Option<Pins>,
    has_followed: bool,
    /// The kernel's counters of the namespaces that have been left.
    counted: Vec<u64>,
}

pub(super) struct Failure {
    at: Instant,
    pub(super) cause: String,
    pub(super) targets: Vec<Target>,
}

impl Namespaces {
    pub(super) fn new(ports: Vec<u16>, state: Option<&State>) -> Self {
        Self {
            all: BTreeMap::new(),
            gatekeeper: Gatekeeper::default(),
            pods: Pods::new(state.map(|state| state.saved.pods.clone()).unwrap_or_default()),
            failures: HashMap::new(),
            unplaced: Vec::new(),
            nat: HashMap::new(),
            ports,
            pins: state.map(|state| Pins::new(&state.folder)),
            has_followed: false,
            counted: kernel::counter_names().map(|_| 0).collect(),
        }
    }

    pub(super) fn targets(&self, policy: &Policy) -> Vec<Target> {
        target::all(policy, &self.ports)
    }

    /// Does step 1 of an upgrade. A container that fails here is tried again, and reported, later.
    pub(super) fn load(
        &mut self,
        policy: &Policy,
        threads: usize,
        inheritance: &mut Inheritance,
    ) -> Result<()> {
        let succeeds = inheritance.predecessor.is_some();
        for (id, wanted) in self.discover(&self.targets(policy))?.wanted {
            let is_current = wanted.namespace.is_current();
            if !is_current && self.all.len() >= MAX_NAMESPACES {
                continue;
            }
            let load = |mut netns: NetnsState| {
                let ports = target::ports(&wanted.targets);
                // A predecessor still has the locks.
                if !succeeds {
                    netns.kernel.lock(&ports)?;
                }
                netns.configure(&wanted, &ports, policy).map(|()| netns)
            };
            match NetnsState::load(wanted.namespace.clone(), threads, inheritance).and_then(load) {
                Ok(netns) => drop(self.all.insert(id, netns)),
                Err(error) if is_current || succeeds => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Does step 3 of an upgrade.
    pub(super) fn attach(&mut self, policy: &Policy) -> Result<()> {
        for netns in self.all.values_mut() {
            netns.kernel.attach()?;
            netns.set_lasting(self.pins.as_ref(), policy)?;
        }
        Ok(())
    }

    /// Brings the namespaces in line with the policy and the running processes. Of the failures to
    /// guard one, only that in the daemon's own namespace is an error.
    pub(super) fn follow(&mut self, policy: &Policy, relay: &Relay, audit: &Audit) -> Result<()> {
        let targets = self.targets(policy);
        let is_gated = |target: &&Target| target.is_followed() && policy.service().has_gate;
        let gated = target::ports(targets.iter().filter(is_gated));
        self.gatekeeper.list(&gated, &self.all)?;
        let discovery = self.discover(&targets)?;
        self.leave_unwanted(&discovery, relay);
        let mut result = Ok(());
        for (&id, wanted) in &discovery.wanted {
            let is_current = wanted.namespace.is_current();
            let has_just_failed = self.failures.get(&id).is_some_and(|it| it.at.elapsed() < RETRY);
            if has_just_failed && !is_current {
                continue;
            }
            match self.guard(wanted, policy, relay, audit) {
                Ok(()) => drop(self.failures.remove(&id)),
                Err(error) if is_current => result = Err(error),
                Err(error) => {
                    let cause = format!("{error:#}");
                    let targets = wanted.targets.clone();
                    let failure = Failure { at: Instant::now(), cause, targets };
                    if self.failures.insert(id, failure).is_none() {
                        warn!("cannot guard namespace {id}: {error:#}");
                    }
                }
            }
        }
        self.gatekeeper.release(&gated, &self.all, &discovery, self.pins.as_ref())?;
        // An earlier daemon's steering goes only once this one's gate stands in its place.
        if let Some(pins) = self.pins.as_ref().filter(|_| !self.has_followed) {
            pins.remove(|id, _| id != Gate::PIN && !self.all.contains_key(&id))?;
        }
        self.has_followed = true;
        result
    }

    /// Lets go of everything that a successor has taken over. What is pinned stays.
    pub(super) fn close(&mut self) {
        *self = Self::new(std::mem::take(&mut self.ports), None);
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        let mut totals = self.counted.clone();
        for netns in self.all.values() {
            add_counts(&mut totals, netns.kernel.counts());
        }
        let gated = self.gatekeeper.dropped().map(|count| ("Gated".to_owned(), count));
        kernel::counter_names().zip(totals).chain(gated)
    }

    fn discover(&mut self, targets: &[Target]) -> Result<Discovery> {
        self.pods.set_watching(targets.iter().any(Target::is_pods))?;
        let discovery = discovery::find(targets, &self.all, &self.pods.known())?;
        let unplaced = discovery.unplaced_doubts();
        self.unplaced =
            unplaced.map(|doubt| (doubt.target.clone(), doubt.reason.clone())).collect();
        Ok(discovery)
    }

    fn leave_unwanted(&mut self, Discovery { wanted, .. }: &Discovery, relay: &Relay) {
        for (id, netns) in self.all.extract_if(.., |id, _| !wanted.contains_key(id)) {
            info!("leaving namespace {id}");
            add_counts(&mut self.counted, netns.kernel.counts());
            netns.retire(relay, self.pins.as_ref());
        }
        self.failures.retain(|id, _| wanted.contains_key(id));
        self.nat.retain(|id, _| wanted.contains_key(id));
    }

    fn guard(
        &mut self,
        wanted: &Wanted,
        policy: &Policy,
        relay: &Relay,
        audit: &Audit,
    ) -> Result<()> {
        let id = wanted.namespace.id;
        let ports = target::ports(&wanted.targets);
        if !self.all.contains_key(&id) {
            ensure!(
                self.all.len() < MAX_NAMESPACES,
                "{MAX_NAMESPACES} namespaces are guarded already"
            );
            let namespace = wanted.namespace.clone();
            let mut netns =
                NetnsState::load(namespace, relay.threads(), &mut Inheritance::default())?;
            netns.kernel.attach()?;
            netns.listen(relay);
            self.all.insert(id, netns);
            let pod = wanted.pods.values().next().map(|pod| format!(", of pod {pod}"));
            let report = format!("guarding {ports:?} in namespace {id}{}", pod.unwrap_or_default());
            info!("{report}");
            audit.event("attach", None, &report);
        }
        let steered = self.ports_to_steer(wanted);
        let Some(netns) = self.all.get_mut(&id) else { return Ok(()) };
        netns.kernel.lock(&ports)?;
        netns.configure(wanted, &steered, policy)?;
        netns.set_lasting(self.pins.as_ref(), policy)?;
        netns.kernel.poll_events();
        netns.sweep(policy, audit)
    }

    /// The daemon accepts whatever is steered, which would pass the kubelet's TCP probe of a server
    /// that does not listen yet. Such a port is left to the gate.
    fn ports_to_steer(&self, wanted: &Wanted) -> BTreeSet<u16> {
        let is_left = |target: &Target| {
            target.is_pods() && self.gatekeeper.is_vacant(wanted.namespace.id, target.port)
        };
        target::ports(wanted.targets.iter().filter(|target| !is_left(target)))
    }
}

const RETRY: Duration = Duration::from_secs(2);
/// Each takes about 10 MiB of the kernel's memory.
const MAX_NAMESPACES: usize = 256;

fn add_counts(sums: &mut [u64], counts: impl Iterator<Item = u64>) {
    for (sum, count) in sums.iter_mut().zip(counts) {
        *sum += count;
    }
}
