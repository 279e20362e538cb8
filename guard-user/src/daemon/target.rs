//! What is to be guarded: the policy's `[[protect]]` tables, and the command line's ports.

use std::collections::BTreeSet;
use std::fmt;

use guard_engine::{Place, PodSelector, Policy};

#[derive(Clone, PartialEq)]
pub(super) struct Target {
    pub(super) port: u16,
    pub(super) selector: Selector,
    pub(super) has_tls: bool,
}

/// It tells in which network namespaces a port is meant.
#[derive(Clone, PartialEq)]
pub(super) enum Selector {
    Host,
    Process(String),
    Namespace(String),
    Pods(PodSelector),
}

pub(super) fn all(policy: &Policy, host_ports: &[u16]) -> Vec<Target> {
    let service = policy.service();
    let places = service.protected.iter().map(|entry| {
        let selector = match &entry.place {
            Place::Host => Selector::Host,
            Place::Process(name) => Selector::Process(name.clone()),
            Place::Namespace(path) => Selector::Namespace(path.clone()),
        };
        (entry.port, selector)
    });
    let pods = service.protected_pods.iter();
    let pods = pods.map(|entry| (entry.port, Selector::Pods(entry.pods.clone())));
    let host = host_ports.iter().map(|&port| (port, Selector::Host));
    let mut targets = Vec::new();
    for (port, selector) in places.chain(pods).chain(host) {
        let has_tls = service.tls().any(|(tls_port, _)| tls_port == port);
        let target = Target { port, selector, has_tls };
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    targets
}

pub(super) fn ports<'a>(targets: impl IntoIterator<Item = &'a Target>) -> BTreeSet<u16> {
    targets.into_iter().map(|target| target.port).collect()
}

impl Target {
    /// Whether its namespaces come and go.
    pub(super) fn is_followed(&self) -> bool {
        self.selector != Selector::Host
    }

    pub(super) fn is_pods(&self) -> bool {
        matches!(self.selector, Selector::Pods(_))
    }

    /// Whether it means the same servers, even if their TLS has changed.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.port == other.port && self.selector == other.selector
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(formatter, "host"),
            Self::Process(name) => write!(formatter, "process {name}"),
            Self::Namespace(path) => write!(formatter, "netns {path}"),
            Self::Pods(selector) => write!(formatter, "pods {selector}"),
        }
    }
}
