//! One network namespace in which ports are guarded.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use anyhow::{Context, Result};
use guard_engine::{Allowance, Policy};
use log::{info, warn};
use socket2::Socket;

use super::discovery::Wanted;
use super::handover::{self, Inheritance};
use super::target::{self, Target};
use crate::audit::Audit;
use crate::kernel::{Kernel, Namespace, Nat, Pins, tcp};
use crate::relay::{self, Relay, Route};

pub(super) struct NetnsState {
    pub(super) kernel: Kernel,
    pub(super) listeners: Vec<Arc<Socket>>,
    /// The targets that mean this namespace.
    pub(super) targets: Vec<Target>,
    steered: BTreeSet<u16>,
    /// The ports whose connections have all been steered, or been dealt with.
    swept: BTreeSet<u16>,
    /// An earlier daemon's connections may be open, which this one's maps do not know.
    is_inherited: bool,
    /// Connections that predate the steering, and are still open.
    unguarded: Vec<tcp::Entry>,
    is_stored: Option<bool>,
}

/// What is needed to tell whether traffic goes round the guard.
pub(super) struct Survey {
    sockets: Vec<tcp::Entry>,
    pub(super) nat: Option<Nat>,
}

impl NetnsState {
    /// Loads the programs and opens the listeners, but attaches nothing yet.
    pub(super) fn load(
        namespace: Namespace,
        threads: usize,
        inheritance: &mut Inheritance,
    ) -> Result<Self> {
        let mut listeners = inheritance.listeners(&name(namespace.id));
        let is_inherited = !listeners.is_empty();
        let mut kernel = Kernel::load(namespace.clone(), threads)?;
        if listeners.is_empty() {
            listeners =
                namespace.enter(|| relay::listen((Ipv4Addr::LOCALHOST, 0).into(), threads))??;
            // The address is unspecified, since a host may lack `::1`. Direct connections are refused.
            match namespace.enter(|| relay::listen((Ipv6Addr::UNSPECIFIED, 0).into(), threads))? {
                Ok(ipv6) => listeners.extend(ipv6),
                Err(error) => info!("IPv6 connections will be refused: {error:#}"),
            }
        }
        for listener in &listeners {
            kernel.steer_to(listener)?;
        }
        Ok(Self {
            kernel,
            listeners,
            targets: Vec::new(),
            steered: BTreeSet::new(),
            swept: BTreeSet::new(),
            is_inherited,
            unguarded: Vec::new(),
            is_stored: None,
        })
    }

    pub(super) fn name(&self) -> String {
        name(self.kernel.namespace.id)
    }

    pub(super) fn has(&self, target: &Target) -> bool {
        self.targets.iter().any(|known| known.is_same(target))
    }

    /// Whether no client reaches this port's server directly, even if the daemon dies.
    pub(super) fn steers(&self, port: u16) -> bool {
        self.steered.contains(&port) && self.is_stored == Some(true)
    }

    pub(super) fn configure(
        &mut self,
        wanted: &Wanted,
        steered: &BTreeSet<u16>,
        policy: &Policy,
    ) -> Result<()> {
        self.targets.clone_from(&wanted.targets);
        self.kernel.connections.set_pods(&wanted.pods);
        let first = Allowance::first(policy);
        let has_tls = self.targets.iter().any(|target| target.has_tls);
        self.kernel.set_first_ceiling(if has_tls { first.with_overhead() } else { first })?;
        self.kernel.use_xdp(policy.service().uses_xdp)?;
        self.kernel.use_shortcut(policy.service().uses_shortcut);
        self.kernel.set_ports(steered)?;
        self.steered.clone_from(steered);
        Ok(())
    }

    /// Makes the steering outlive the daemon, or not.
    pub(super) fn set_lasting(&mut self, pins: Option<&Pins>, policy: &Policy) -> Result<()> {
        let lasts = policy.service().refuses_when_down;
        if self.is_stored == Some(lasts) {
            return Ok(());
        }
        if lasts || pins.is_some() {
            let pins = pins
                .context("when_down = \"refuse\" needs a state folder that no other daemon has")?;
            self.kernel.set_pinned(pins, lasts)?;
        }
        self.is_stored = Some(lasts);
        if lasts {
            handover::store(&self.name(), &self.listeners)
        } else {
            handover::unstore(&self.name())
        }
        Ok(())
    }

    pub(super) fn listen(&self, relay: &Relay) {
        let route = |thread| Route::Transparent(self.kernel.connections.of_thread(thread));
        relay.listen(self.kernel.namespace.id, &self.listeners, route);
    }

    /// Resets the connections that were open before their port was steered. A pooled client would
    /// otherwise stay unguarded.
    pub(super) fn sweep(&mut self, policy: &Policy, audit: &Audit) -> Result<()> {
        let ports = target::ports(&self.targets);
        let known = self.unguarded.len();
        let new = &ports - &std::mem::replace(&mut self.swept, ports.clone());
        if (new.is_empty() && known == 0) || std::mem::take(&mut self.is_inherited) {
            return Ok(());
        }
        let is_known = |socket: &tcp::Entry| {
            self.unguarded
                .iter()
                .any(|known| known.inode == socket.inode && known.remote == socket.remote)
        };
        let mut unguarded = self.kernel.unguarded(&ports)?;
        unguarded.retain(|socket| new.contains(&socket.local.port()) || is_known(socket));
        let found = unguarded.len();
        let mut cause = "monitor mode closes nothing".to_owned();
        if !policy.monitors() {
            for socket in std::mem::take(&mut unguarded) {
                if let Err(error) = self.kernel.close(&socket) {
                    cause = error.to_string();
                    unguarded.push(socket);
                }
            }
        }
        let report = match unguarded.len() {
            0 => format!("{found} connections predate the guard, and have been closed"),
            open => format!("{open} connections predate the guard, and stay open: {cause}"),
        };
        if found > 0 && (!new.is_empty() || unguarded.len() < found) {
            warn!("{report}");
            audit.event("predating", None, &report);
        }
        self.unguarded = unguarded;
        Ok(())
    }

    pub(super) fn survey(&self, reads_nat: bool) -> Result<Survey> {
        Ok(self.kernel.namespace.enter(|| Survey {
            sockets: tcp::sockets("thread-self"),
            nat: reads_nat.then(Nat::read),
        })?)
    }

    /// Returns a port's state and its reason, unless all that reaches its server passes the guard.
    pub(super) fn problem(
        &self,
        port: u16,
        survey: &Survey,
        nat: &Nat,
    ) -> Option<(&'static str, String)> {
        let unguarded = self.unguarded.iter().filter(|socket| socket.local.port() == port).count();
        if nat.diverts(port) {
            Some((
                "bypassed",
                "a NAT rule sends this port elsewhere; name the server by process or netns".into(),
            ))
        } else if unguarded > 0 {
            Some(("bypassed", format!("{unguarded} connections predate the guard")))
        } else if !survey
            .sockets
            .iter()
            .any(|socket| socket.is_listening && socket.local.port() == port)
        {
            Some((
                "no_server",
                "nothing listens on it here; a container needs process or netns".into(),
            ))
        } else {
            None
        }
    }

    /// Stops guarding this namespace for good, which a handover does not.
    pub(super) fn retire(mut self, relay: &Relay, pins: Option<&Pins>) {
        relay.unlisten(self.kernel.namespace.id);
        handover::unstore(&self.name());
        if let Some(pins) = pins
            && let Err(error) = self.kernel.set_pinned(pins, false)
        {
            warn!("cannot unpin the steering: {error:#}");
        }
    }
}

fn name(namespace: u64) -> String {
    format!("netns-{namespace}")
}
