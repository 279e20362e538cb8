//! Finds the network namespaces that the targets mean, and those that it cannot be sure of.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use anyhow::Result;
use guard_engine::PodSelector;

use super::netns::NetnsState;
use super::pods::KnownPods;
use super::target::{Selector, Target};
use crate::kernel::{self, Namespace, Process};

#[derive(Default)]
pub(super) struct Discovery {
    pub(super) wanted: BTreeMap<u64, Wanted>,
    doubts: Vec<Doubt>,
}

/// A namespace that is to be guarded.
pub(super) struct Wanted {
    pub(super) namespace: Namespace,
    pub(super) targets: Vec<Target>,
    /// These are the pods that serve its ports, each as `NAMESPACE/NAME`.
    pub(super) pods: BTreeMap<u16, Arc<str>>,
}

/// A target that may or may not mean a namespace.
pub(super) struct Doubt {
    pub(super) target: Target,
    /// Without one, it could be any.
    namespace: Option<u64>,
    pub(super) reason: String,
}

/// A process, with what has been read of it.
type Described<'a, T> = (&'a Process, io::Result<T>);

pub(super) fn find(
    targets: &[Target],
    guarded: &BTreeMap<u64, NetnsState>,
    pods: &KnownPods,
) -> Result<Discovery> {
    if targets.iter().any(Target::is_followed) {
        kernel::ensure_container_privileges()?;
    }
    let seeks_names = targets.iter().any(|target| matches!(target.selector, Selector::Process(_)));
    let seeks_pods = targets.iter().any(Target::is_pods);
    let processes = if seeks_names || seeks_pods { Process::all()? } else { Vec::new() };
    let all_if = |is_sought| processes.iter().filter(move |_| is_sought);
    let names: Vec<_> = all_if(seeks_names).map(|process| (process, process.names())).collect();
    let uids: Vec<_> = all_if(seeks_pods).map(|process| (process, process.pod())).collect();
    let alive: HashSet<_> = processes.iter().filter_map(|process| process.namespace).collect();

    let mut found = Discovery::default();
    for target in targets {
        match &target.selector {
            Selector::Host => drop(found.add(Namespace::current()?, target)),
            Selector::Namespace(path) => match Namespace::open(path) {
                Ok(namespace) => drop(found.add(namespace, target)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => found.add_doubt(target, None, format!("cannot open it: {error}")),
            },
            Selector::Process(name) => found.add_named(target, &name.to_lowercase(), &names),
            Selector::Pods(selector) => found.add_pods(target, selector, &uids, pods)?,
        }
        for (id, netns) in guarded.iter().filter(|(_, netns)| netns.has(target)) {
            let is_doubted = found.doubts_about(*id).any(|doubt| doubt.target == *target);
            // A container outlives its server, which is then guarded from its first moment again.
            let stays = match target.selector {
                Selector::Process(_) => alive.contains(id),
                Selector::Pods(_) => alive.contains(id) && is_doubted,
                Selector::Host | Selector::Namespace(_) => is_doubted,
            };
            if stays {
                let wanted = found.add(netns.kernel.namespace.clone(), target);
                if let Some(pod) = netns.kernel.connections.pod(target.port) {
                    wanted.pods.entry(target.port).or_insert(pod);
                }
            }
        }
    }
    Ok(found)
}

impl Discovery {
    pub(super) fn doubts_about(&self, namespace: u64) -> impl Iterator<Item = &Doubt> {
        self.doubts.iter().filter(move |doubt| doubt.namespace.is_none_or(|id| id == namespace))
    }

    /// Returns the doubts that concern a process whose namespace cannot be seen, or a path.
    pub(super) fn unplaced_doubts(&self) -> impl Iterator<Item = &Doubt> {
        self.doubts.iter().filter(|doubt| doubt.namespace.is_none())
    }

    fn add_named(&mut self, target: &Target, name: &String, all: &[Described<'_, Vec<String>>]) {
        for (process, names) in all {
            match names {
                Ok(names) if names.contains(name) => drop(self.add_process(process, target)),
                Ok(_) => {}
                Err(error) => self.add_unreadable(process, target, error),
            }
        }
    }

    fn add_pods(
        &mut self,
        target: &Target,
        selector: &PodSelector,
        all: &[Described<'_, Option<String>>],
        pods: &KnownPods,
    ) -> Result<()> {
        let init = all.iter().find(|(process, _)| process.pid == 1);
        let host = init.and_then(|(init, _)| init.namespace).unwrap_or(Namespace::current()?.id);
        for (process, uid) in all {
            let uid = match uid {
                Ok(Some(uid)) => uid,
                Ok(None) => continue,
                Err(error) => {
                    self.add_unreadable(process, target, error);
                    continue;
                }
            };
            let Some(pod) = pods.get(uid) else {
                let reason = format!("the API server has not told of pod {uid}");
                self.add_doubt(target, process.namespace, reason);
                continue;
            };
            // A runtime keeps helpers in a pod's cgroup, but on the host's network.
            let is_helper = process.namespace == Some(host) && !pod.has_host_network;
            if !is_helper
                && selector.matches(&pod.namespace, &pod.labels)
                && let Some(wanted) = self.add_process(process, target)
            {
                wanted.pods.insert(target.port, format!("{}/{}", pod.namespace, pod.name).into());
            }
        }
        Ok(())
    }

    fn add_process(&mut self, process: &Process, target: &Target) -> Option<&mut Wanted> {
        match process.open_namespace() {
            Ok(namespace) => Some(self.add(namespace?, target)),
            Err(error) => {
                self.add_unreadable(process, target, &error);
                None
            }
        }
    }

    fn add(&mut self, namespace: Namespace, target: &Target) -> &mut Wanted {
        let id = namespace.id;
        let new = Wanted { namespace, targets: Vec::new(), pods: BTreeMap::new() };
        let wanted = self.wanted.entry(id).or_insert(new);
        if !wanted.targets.contains(target) {
            wanted.targets.push(target.clone());
        }
        wanted
    }

    fn add_unreadable(&mut self, process: &Process, target: &Target, error: &io::Error) {
        let reason = format!("cannot look at process {}: {error}", process.pid);
        self.add_doubt(target, process.namespace, reason);
    }

    fn add_doubt(&mut self, target: &Target, namespace: Option<u64>, reason: String) {
        if !self.doubts.iter().any(|doubt| doubt.namespace == namespace && doubt.target == *target)
        {
            self.doubts.push(Doubt { target: target.clone(), namespace, reason });
        }
    }
}
