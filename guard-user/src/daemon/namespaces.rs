//! Follows the policy's servers into whatever namespaces they are in.

use std::collections::{BTreeMap, HashMap};

use std::time::{Duration, Instant};

use anyhow::Result;
use guard_common::Counter;
use guard_engine::{Place, Policy, Protected};
use log::{info, warn};

use super::discovery;
use super::handover::Inheritance;
use super::netns::{self, NetnsState};
use crate::audit::Audit;
use crate::control::proto::Port;
use crate::kernel::{Namespace, Nat, Pins};
use crate::relay::Relay;

pub(super) struct Namespaces {
    pub(super) all: BTreeMap<u64, NetnsState>,
    /// These ports come from the command line.
    ports: Vec<u16>,
    pins: Option<Pins>,
    failures: HashMap<u64, Failure>,
    /// Listing NAT rules takes other programs, which is too slow for each scrape.
    nat: HashMap<u64, (Instant, Nat)>,
    /// The kernel's counters of the namespaces that have been left.
    counted: [u64; Counter::ALL.len()],
}

struct Failure {
    at: Instant,
    cause: String,
    entries: Vec<Protected>,
}

impl Namespaces {
    pub(super) fn new(ports: Vec<u16>, pins: Option<Pins>) -> Self {
        Self {
            all: BTreeMap::new(),
            ports,
            pins,
            failures: HashMap::new(),
            nat: HashMap::new(),
            counted: Default::default(),
        }
    }

    pub(super) fn entries(&self, policy: &Policy) -> Vec<Protected> {
        let mut entries = policy.service().protected.clone();
        for &port in &self.ports {
            if !entries.iter().any(|entry| entry.port == port && entry.place == Place::Host) {
                entries.push(Protected::on_host(port));
            }
        }
        entries
    }

    /// Does step 1 of an upgrade. A container that fails here is tried again, and reported, later.
    pub(super) fn load(
        &mut self,
        policy: &Policy,
        threads: usize,
        inheritance: &mut Inheritance,
    ) -> Result<()> {
        let succeeds = inheritance.predecessor.is_some();
        for (id, (namespace, entries)) in discovery::find(&self.entries(policy), &self.all)? {
            let is_current = namespace.is_current();
            if !is_current && self.all.len() >= MAX_NAMESPACES {
                continue;
            }
            let load = |mut netns: NetnsState| {
                // A predecessor still has the locks.
                if !succeeds {
                    netns.kernel.lock(&netns::ports(&entries))?;
                }
                netns.configure(entries, policy).map(|()| netns)
            };
            match NetnsState::load(namespace, threads, inheritance).and_then(load) {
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
        if let Some(pins) = &self.pins {
            pins.remove(|namespace, _| !self.all.contains_key(&namespace))?;
        }
        Ok(())
    }

    /// Brings the namespaces in line with the policy and the running processes. Only a failure in the
    /// daemon's own namespace is an error.
    pub(super) fn follow(&mut self, policy: &Policy, relay: &Relay, audit: &Audit) -> Result<()> {
        let wanted = discovery::find(&self.entries(policy), &self.all)?;
        for (id, netns) in self.all.extract_if(.., |id, _| !wanted.contains_key(id)) {
            info!("leaving namespace {id}");
            for (sum, counter) in self.counted.iter_mut().zip(Counter::ALL) {
                *sum += netns.kernel.count(counter);
            }
            netns.retire(relay, self.pins.as_ref());
        }
        self.failures.retain(|id, _| wanted.contains_key(id));
        self.nat.retain(|id, _| wanted.contains_key(id));
        for (id, (namespace, entries)) in wanted {
            let is_current = namespace.is_current();
            if !is_current
                && self.failures.get(&id).is_some_and(|failure| failure.at.elapsed() < RETRY)
            {
                continue;
            }
            match self.guard(namespace, entries.clone(), policy, relay, audit) {
                Ok(()) => drop(self.failures.remove(&id)),
                Err(error) if is_current => return Err(error),
                Err(error) => {
                    let failure =
                        Failure { at: Instant::now(), cause: format!("{error:#}"), entries };
                    if self.failures.insert(id, failure).is_none() {
                        warn!("cannot guard namespace {id}: {error:#}");
                    }
                }
            }
        }
        Ok(())
    }

    /// Unless `is_fresh`, NAT rules may be a little old.
    pub(super) fn status(&mut self, policy: &Policy, is_fresh: bool) -> Result<Vec<Port>> {
        let row = |entry: &Protected, namespace, (state, detail): (&str, String)| Port {
            port: entry.port.into(),
            place: match &entry.place {
                Place::Host => "host".to_owned(),
                Place::Process(name) => format!("process {name}"),
                Place::Namespace(path) => format!("netns {path}"),
            },
            namespace,
            state: state.to_owned(),
            detail,
            tls: entry.tls.is_some(),
            ..Port::default()
        };
        let mut rows = Vec::new();
        for (&id, netns) in self.all.iter().filter(|(id, _)| !self.failures.contains_key(id)) {
            let is_stale = self.nat.get(&id).is_none_or(|(at, _)| {
                at.elapsed() > if is_fresh { Duration::ZERO } else { NAT_AGE }
            });
            let mut survey = netns.survey(is_stale)?;
            self.nat.extend(survey.nat.take().map(|nat| (id, (Instant::now(), nat))));
            for entry in &netns.entries {
                let state = netns
                    .problem(entry.port, &survey, &self.nat[&id].1)
                    .unwrap_or((super::status::guarded_state(policy), String::new()));
                let nat = self.nat[&id].1.state(entry.port).to_owned();
                rows.push(Port { uncapped: netns.kernel.uncapped(), nat, ..row(entry, id, state) });
            }
        }
        for (&id, failure) in &self.failures {
            rows.extend(
                failure
                    .entries
                    .iter()
                    .map(|entry| row(entry, id, ("failed", failure.cause.clone()))),
            );
        }
        for entry in self.entries(policy) {
            let waiting =
                row(&entry, 0, ("waiting", "there is no such process or namespace yet".into()));
            if !rows
                .iter()
                .any(|known| (known.port, &known.place) == (waiting.port, &waiting.place))
            {
                rows.push(waiting);
            }
        }
        Ok(rows)
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        let total = |(counter, gone): (Counter, u64)| {
            (
                format!("{counter:?}"),
                gone + self.all.values().map(|netns| netns.kernel.count(counter)).sum::<u64>(),
            )
        };
        Counter::ALL.into_iter().zip(self.counted).map(total)
    }

    fn guard(
        &mut self,
        namespace: Namespace,
        entries: Vec<Protected>,
        policy: &Policy,
        relay: &Relay,
        audit: &Audit,
    ) -> Result<()> {
        let id = namespace.id;
        let ports = netns::ports(&entries);
        if !self.all.contains_key(&id) {
            anyhow::ensure!(
                self.all.len() < MAX_NAMESPACES,
                "{MAX_NAMESPACES} namespaces are guarded already"
            );
            let mut netns =
                NetnsState::load(namespace, relay.threads(), &mut Inheritance::default())?;
            netns.kernel.attach()?;
            netns.listen(relay);
            self.all.insert(id, netns);
            let report = format!("guarding {ports:?} in namespace {id}");
            info!("{report}");
            audit.event("attach", None, &report);
        }
        let Some(netns) = self.all.get_mut(&id) else { return Ok(()) };
        netns.kernel.lock(&ports)?;
        netns.configure(entries, policy)?;
        netns.set_lasting(self.pins.as_ref(), policy)?;
        netns.kernel.poll_events();
        netns.sweep(policy, audit)
    }
}

const RETRY: Duration = Duration::from_secs(2);
const NAT_AGE: Duration = Duration::from_secs(30);
/// Each takes about 10 MiB of the kernel's memory.
const MAX_NAMESPACES: usize = 256;
