//! The daemon's status and metrics, with those of the draining processes added in.

use std::time::Instant;

use anyhow::Result;
use guard_engine::Policy;

use super::{Daemon, Listeners};
use crate::control::proto::{DaemonStatus, Port, Scorer};
use crate::metrics;

/// Sums over the exchanges that have not ended.
#[derive(Clone, Copy, Default)]
pub(super) struct OpenStreams {
    pub(super) streams: u64,
    pub(super) holds: u64,
    pub(super) events: u64,
    pub(super) held_seconds: f64,
}

impl OpenStreams {
    pub(super) fn add(&mut self, other: Self) {
        self.streams += other.streams;
        self.holds += other.holds;
        self.events += other.events;
        self.held_seconds += other.held_seconds;
    }
}

impl Daemon {
    /// Unless `is_fresh`, what is slow to find out may be a little old.
    pub(crate) fn status(&mut self, is_fresh: bool) -> Result<DaemonStatus> {
        let policy = self.shared.host.policy();
        let ports = self.ports(&policy, is_fresh)?;
        let mut open = self.open_streams()?;
        open.add(self.predecessors.open);
        let mut counts = self.shared.audit.metrics.total();
        if let Listeners::Namespaces(namespaces) = &self.listeners {
            metrics::add_all(&mut counts.kernel, namespaces.counters());
        }
        let metrics_address = self.scrape.as_ref().and_then(|listener| listener.local_addr().ok());
        Ok(DaemonStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            revision: policy.revision().to_owned(),
            mode: if policy.monitors() { "monitor" } else { "enforce" }.to_owned(),
            when_down: if policy.service().refuses_when_down { "refuse" } else { "pass" }
                .to_owned(),
            driver: self.relay.driver.to_owned(),
            ports,
            open_streams: open.streams,
            events: counts.events + open.events,
            held_seconds: counts.hold_seconds.unwrap_or_default().sum + open.held_seconds,
            holds: open.holds,
            outcomes: counts.outcomes,
            findings: counts.findings,
            kernel: counts.kernel,
            scorer: self.scorer(),
            audit_dropped: counts.audit_dropped,
            syslog_dropped: counts.syslog_dropped,
            log_dropped: counts.log_dropped,
            metrics_address: metrics_address.map(|address| address.to_string()).unwrap_or_default(),
            gate: self.listeners.in_place().and_then(|it| it.gatekeeper.status()),
            kubernetes: self.listeners.in_place().and_then(|it| it.pods.status()),
            draining: self.predecessors.processes.clone(),
        })
    }

    pub(crate) fn render_metrics(&mut self) -> Result<String> {
        let status = self.status(false)?;
        Ok(metrics::render(&status, self.shared.audit.metrics.total()))
    }

    /// Covers this process alone.
    pub(super) fn open_streams(&self) -> Result<OpenStreams> {
        let streams = self.relay.visit_exchanges(|exchange| {
            let record = exchange.snapshot(Instant::now())?;
            Some(OpenStreams {
                streams: 1,
                holds: exchange.holds().count() as u64,
                events: record.events(),
                held_seconds: record.held_seconds(),
            })
        })?;
        let mut sum = OpenStreams::default();
        for stream in streams {
            sum.add(stream);
        }
        Ok(sum)
    }

    fn ports(&mut self, policy: &Policy, is_fresh: bool) -> Result<Vec<Port>> {
        match &mut self.listeners {
            Listeners::Namespaces(namespaces) => namespaces.port_states(policy, is_fresh),
            Listeners::Proxy { address, upstream, .. } => {
                let trouble = is_fresh.then(|| upstream.probe().err()).flatten();
                Ok(vec![Port {
                    port: address.port().into(),
                    place: format!("proxy {address}"),
                    state: if trouble.is_some() { "no_server" } else { guarded_state(policy) }
                        .to_owned(),
                    detail: match trouble {
                        Some(error) => format!("cannot connect to {upstream}: {error}"),
                        None => format!("only for clients that do not dial {upstream}"),
                    },
                    tls: self.shared.certificates.load().has(upstream.port),
                    path: "tcp".to_owned(),
                    path_detail: "a proxy has no shortcut".to_owned(),
                    ..Port::default()
                }])
            }
        }
    }

    fn scorer(&self) -> Option<Scorer> {
        let (connected, waiting) = self.shared.verdicts.as_ref()?.state();
        let open = self.shared.audit.metrics.verdict_open.get() as u64;
        let required = self.shared.host.policy().requires_verdict();
        Some(Scorer { connected, open, waiting: waiting as u64, required })
    }
}

/// The state of a port whose traffic passes the guard.
pub(super) fn guarded_state(policy: &Policy) -> &'static str {
    if policy.monitors() { "monitored" } else { "protected" }
}
