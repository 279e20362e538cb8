//! Finds the network namespaces that the policy's `[[protect]]` tables mean.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;

use anyhow::Result;
use guard_engine::{Place, Protected};

use super::netns::NetnsState;
use crate::kernel::{self, Namespace, Process};

type Wanted = BTreeMap<u64, (Namespace, Vec<Protected>)>;

/// `namespaces` are those that are guarded already.
pub(super) fn find(
    entries: &[Protected],
    namespaces: &BTreeMap<u64, NetnsState>,
) -> Result<Wanted> {
    let mut wanted = Wanted::new();
    let mut add = |namespace: Namespace, entry: &Protected| {
        let (_, known) = wanted.entry(namespace.id).or_insert((namespace, Vec::new()));
        if !known.contains(entry) {
            known.push(entry.clone());
        }
    };
    if entries.iter().any(|entry| entry.place != Place::Host) {
        kernel::ensure_container_privileges()?;
    }
    let seeks = entries.iter().any(|entry| matches!(entry.place, Place::Process(_)));
    let processes = if seeks { Process::all()? } else { Vec::new() };
    let (alive, names): (HashSet<_>, Vec<_>) =
        processes.iter().map(|process| (process.namespace, process.names())).unzip();
    for entry in entries {
        let is_same = |other: &Protected| (other.port, &other.place) == (entry.port, &entry.place);
        let guarded = || {
            let matching = namespaces.values().filter(|netns| netns.entries.iter().any(is_same));
            matching.map(|netns| &netns.kernel.namespace)
        };
        match &entry.place {
            Place::Host => add(Namespace::current()?, entry),
            Place::Namespace(path) => match Namespace::open(path) {
                Ok(namespace) => add(namespace, entry),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // Being out of descriptors, say, is no reason to stop guarding it.
                Err(_) => {
                    for namespace in guarded() {
                        add(namespace.clone(), entry);
                    }
                }
            },
            Place::Process(name) => {
                let name = name.to_lowercase();
                let servers =
                    processes.iter().zip(&names).filter(|(_, names)| names.contains(&name));
                for namespace in servers.flat_map(|(process, _)| process.open_namespace()) {
                    add(namespace, entry);
                }
                // A pod outlives its server, which is then guarded from its first moment again.
                for namespace in guarded().filter(|namespace| alive.contains(&namespace.id)) {
                    add(namespace.clone(), entry);
                }
            }
        }
    }
    Ok(wanted)
}
