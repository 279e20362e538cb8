//! Decides which listeners the [`Gate`] releases.
//!
//! Each round lists the listeners first, then finds and steers the servers, and only then releases
//! what it has listed. A listener's process is therefore always seen before it is released.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{info, warn};

use super::discovery::Discovery;
use super::netns::NetnsState;
use super::target::Target;
use crate::control::proto::GateStatus;
use crate::kernel::tcp::{self, Listener};
use crate::kernel::{Gate, Namespace, Pins, Process};

#[derive(Default)]
pub(super) struct Gatekeeper {
    gate: Option<Gate>,
    failure: Option<(Instant, String)>,
    /// These are the listeners on gated ports, by namespace.
    listeners: BTreeMap<u64, Vec<Listener>>,
    /// These wait for a doubt to be settled.
    pub(super) undecided: Vec<Undecided>,
    /// A listener may have appeared since they were last listed.
    is_woken: bool,
}

pub(super) struct Undecided {
    pub(super) namespace: u64,
    pub(super) target: Target,
    pub(super) reason: String,
}

type Guarded = BTreeMap<u64, NetnsState>;

impl Gatekeeper {
    /// Begins a round. With no ports, it lets go of the gate.
    pub(super) fn list(&mut self, ports: &BTreeSet<u16>, guarded: &Guarded) -> Result<()> {
        let may_load = self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= RETRY);
        if ports.is_empty() {
            *self = Self::default();
        } else if self.gate.is_none() && may_load {
            self.gate = Gate::load().inspect_err(|error| self.fail(error)).ok();
        }
        let Some(gate) = &self.gate else { return Ok(()) };

        let lists_all = self.is_woken || !self.undecided.is_empty() || gate.ports() != ports;
        self.is_woken = false;
        let mut listed = HashSet::new();
        for netns in guarded.values() {
            self.list_in(&netns.kernel.namespace, ports);
            listed.insert(netns.kernel.namespace.id);
        }
        if !lists_all {
            return Ok(());
        }
        for process in Process::all()? {
            if process.namespace.is_some_and(|id| !listed.contains(&id))
                && let Ok(Some(namespace)) = process.open_namespace()
            {
                self.list_in(&namespace, ports);
                listed.insert(namespace.id);
            }
        }
        self.listeners.retain(|id, _| listed.contains(id));
        Ok(())
    }

    /// Whether nothing listens on that port, and the gate would shut whatever began to.
    pub(super) fn is_vacant(&self, namespace: u64, port: u16) -> bool {
        let mut listeners = self.listeners.get(&namespace).into_iter().flatten();
        self.gate.as_ref().is_some_and(|gate| gate.ports().contains(&port))
            && listeners.all(|listener| listener.port != port)
    }

    /// Ends a round.
    pub(super) fn release(
        &mut self,
        ports: &BTreeSet<u16>,
        guarded: &Guarded,
        discovery: &Discovery,
        pins: Option<&Pins>,
    ) -> Result<()> {
        if let Err(error) = self.apply(ports, guarded, discovery, pins) {
            self.fail(&error);
        }
        match pins {
            // A gate that nobody keeps would shut out the daemon itself.
            Some(pins) if self.gate.is_none() => pins.remove_all_but(Gate::PIN, None),
            _ => Ok(()),
        }
    }

    /// Returns whether a round is due.
    pub(super) fn poll_events(&mut self) -> bool {
        self.is_woken |= self.gate.as_mut().is_some_and(Gate::take_events);
        self.is_woken
    }

    /// Returns what to wait on for events. They are of no use while a round is due anyway.
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.gate.as_ref().filter(|_| !self.is_woken).map(Gate::as_fd)
    }

    pub(super) fn is_woken(&self) -> bool {
        self.is_woken
    }

    pub(super) fn gated_ports(&self) -> Vec<u16> {
        self.gate.iter().flat_map(Gate::ports).copied().collect()
    }

    pub(super) fn dropped(&self) -> Option<u64> {
        self.gate.as_ref().map(Gate::dropped)
    }

    pub(super) fn status(&self) -> Option<GateStatus> {
        let detail = self.failure.as_ref().map(|(_, cause)| cause.clone());
        let attached = self.gate.is_some();
        (attached || detail.is_some())
            .then(|| GateStatus { attached, detail: detail.unwrap_or_default() })
    }

    /// After an error the last list stands, and new listeners stay shut.
    fn list_in(&mut self, namespace: &Namespace, ports: &BTreeSet<u16>) {
        if let Ok(Ok(mut listeners)) = namespace.enter(tcp::listeners) {
            listeners.retain(|listener| ports.contains(&listener.port));
            self.listeners.insert(namespace.id, listeners);
        }
    }

    fn apply(
        &mut self,
        ports: &BTreeSet<u16>,
        guarded: &Guarded,
        discovery: &Discovery,
        pins: Option<&Pins>,
    ) -> Result<()> {
        let Some(gate) = &mut self.gate else { return Ok(()) };
        let mut released = HashSet::new();
        self.undecided.clear();
        for (&namespace, listeners) in &self.listeners {
            for &Listener { port, cookie } in listeners {
                let wanted = discovery.wanted.get(&namespace);
                let doubt = discovery.doubts_about(namespace).find(|it| it.target.port == port);
                if wanted.is_some_and(|wanted| wanted.targets.iter().any(|it| it.port == port)) {
                    let is_steered = guarded.get(&namespace).is_some_and(|it| it.steers(port));
                    released.extend(is_steered.then_some(cookie));
                } else if let Some(doubt) = doubt.filter(|_| !gate.is_released(cookie)) {
                    let target = doubt.target.clone();
                    self.undecided.push(Undecided {
                        namespace,
                        target,
                        reason: doubt.reason.clone(),
                    });
                } else {
                    released.insert(cookie);
                }
            }
        }
        // The listeners are released first, so that those which were there already lose no packet.
        if let Err(error) = gate.release(released) {
            warn!("{error:#}");
        }
        let is_new = gate.ports() != ports;
        gate.set_ports(ports)?;
        gate.attach(pins.context("it needs a state folder that no other daemon has")?)?;
        if is_new {
            info!("the gate keeps new listeners on {ports:?} shut until they have been looked at");
            self.is_woken = true;
        }
        self.failure = None;
        Ok(())
    }

    fn fail(&mut self, error: &anyhow::Error) {
        if self.failure.is_none() {
            warn!(
                "the gate cannot attach, so a new container is open until it is found: {error:#}"
            );
        }
        let failure = Some((Instant::now(), format!("{error:#}")));
        *self = Self { failure, ..Self::default() };
    }
}

const RETRY: Duration = Duration::from_secs(10);
