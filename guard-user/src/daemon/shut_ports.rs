//! Shuts and opens ports while no daemon runs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use guard_engine::Host;
use log::warn;

use super::handover::Inheritance;
use super::state::{Saved, State};
use super::{Source, boot_unit};
use crate::audit::{Audit, Operator};
use crate::kernel::{self, Gate, Kernel, Namespace, Pins};
use crate::metrics::Metrics;

/// After a boot nothing is pinned, and a daemon that cannot start must not leave the ports open.
pub(super) fn keep_shut(pins: &Pins, saved: &Saved) -> Result<()> {
    let of_host = shut_host_ports(pins, &saved.shut_ports);
    shut_followed_ports(pins, &saved.gated_ports).and(of_host)
}

/// Shuts the ports that the last daemon has kept shut, as a boot needs.
pub(crate) fn shut(folder: &Path) -> Result<()> {
    kernel::ensure_privileges()?;
    match State::claim(folder, &mut Inheritance::default())? {
        Some(state) => keep_shut(&Pins::new(folder), &state.saved),
        // A daemon runs, and sees to that itself.
        None => Ok(()),
    }
}

fn shut_followed_ports(pins: &Pins, ports: &[u16]) -> Result<()> {
    if ports.is_empty() || pins.all().iter().any(|(id, _)| *id == Gate::PIN) {
        return Ok(());
    }
    let mut gate = Gate::load()?;
    gate.set_ports(&ports.iter().copied().collect())?;
    gate.attach(pins)?;
    warn!("{ports:?} stay shut in every namespace; `streamguard detach` opens them");
    Ok(())
}

fn shut_host_ports(pins: &Pins, ports: &[u16]) -> Result<()> {
    let namespace = Namespace::current()?;
    let ports = ports.iter().copied().collect::<BTreeSet<_>>();
    if ports.is_empty() || pins.all().iter().any(|(id, _)| *id == namespace.id) {
        return Ok(());
    }
    let mut kernel = Kernel::load(namespace, 1)?;
    kernel.lock(&ports)?;
    kernel.set_ports(&ports)?;
    kernel.attach()?;
    kernel.set_pinned(pins, true)?;
    warn!("{ports:?} stay shut; `streamguard detach` opens them");
    Ok(())
}

/// Opens the ports that a daemon has left shut, and returns how many links there were.
pub(crate) fn detach(folder: &Path) -> Result<usize> {
    kernel::ensure_privileges()?;
    if folder.exists() {
        let state = State::claim(folder, &mut Inheritance::default())?;
        let mut state =
            state.context("the daemon runs; stop it first, with `systemctl stop streamguard`")?;
        let saved =
            Saved { shut_ports: Vec::new(), gated_ports: Vec::new(), ..state.saved.clone() };
        state.save(saved, Duration::MAX);
        boot_unit::remove(folder)?;
    }
    let count = Pins::new(folder).remove(|_, _| true)?;
    if count > 0 && folder.exists() {
        let policy = Source::default()
            .parse("defaults = false\naudit.keep = 100_000\naudit.rotate_bytes = '1EiB'")?;
        let audit =
            Audit::open(Some(folder), Arc::new(Host::new(policy)), Arc::new(Metrics::new()))?;
        audit.event(
            "detach",
            Some(Operator::of(rustix::process::getuid().as_raw(), "self")),
            "the ports are open and unguarded",
        );
        audit.finish(Duration::ZERO);
    }
    Ok(count)
}
