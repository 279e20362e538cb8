//! Counts what the daemon does, and writes it for Prometheus.

use std::collections::HashMap;

use guard_engine::Record;
use guard_engine::text::is_deceptive;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::control::proto::DaemonStatus;

pub(crate) struct Metrics {
    pub(crate) ended: Mutex<Ended>,
    hold_seconds: Histogram,
    pub(crate) verdict_seconds: Histogram,
    pub(crate) verdict_open: Gauge,
    pub(crate) audit_dropped: Counter,
    pub(crate) syslog_dropped: Counter,
}

/// Of the exchanges that have ended. No key comes from a client.
#[derive(Clone, Default)]
pub(crate) struct Ended {
    pub(crate) outcomes: HashMap<String, u64>,
    pub(crate) findings: HashMap<String, u64>,
    pub(crate) events: u64,
    pub(crate) held_seconds: f64,
}

type Labels = Vec<(&'static str, String)>;

impl Metrics {
    pub(crate) fn new() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 16));
        let (ended, verdict_open, audit_dropped, syslog_dropped) = Default::default();
        Self {
            ended,
            hold_seconds: histogram(),
            verdict_seconds: histogram(),
            verdict_open,
            audit_dropped,
            syslog_dropped,
        }
    }

    pub(crate) fn count(&self, record: &Record) {
        let ended = &mut *self.ended.lock();
        *ended.outcomes.entry(record.outcome().to_owned()).or_default() += 1;
        record.rules().for_each(|rule| *ended.findings.entry(rule.to_owned()).or_default() += 1);
        ended.events += record.events();
        ended.held_seconds += record.held_seconds();
        self.hold_seconds.observe(record.held_seconds());
    }

    /// In the OpenMetrics text format.
    pub(crate) fn render(&self, status: &DaemonStatus) -> String {
        let mut registry = Registry::with_prefix("streamguard");
        let counters = |label: &'static str, counts: &HashMap<String, u64>| {
            let family = Family::<Labels, Counter>::default();
            for (name, count) in counts {
                family.get_or_create(&vec![(label, plain(name))]).inc_by(*count);
            }
            family
        };
        let ports = Family::<Labels, Gauge>::default();
        for port in &status.ports {
            let labels = vec![
                ("port", port.port.to_string()),
                ("place", plain(&port.place)),
                ("state", port.state.clone()),
            ];
            ports.get_or_create(&labels).inc();
        }
        registry.register("ports", "Guarded ports in each state", ports);
        registry.register(
            "streams",
            "Exchanges that are open",
            ConstGauge::new(status.open_streams),
        );
        registry.register(
            "holds",
            "Tool calls that wait for approval",
            ConstGauge::new(status.holds),
        );
        registry.register(
            "replies",
            "Exchanges that have ended",
            counters("outcome", &status.outcomes),
        );
        registry.register(
            "findings",
            "Exchanges in which a rule matched",
            counters("rule", &status.findings),
        );
        registry.register(
            "events",
            "Events of streams that have ended",
            ConstCounter::new(self.ended.lock().events),
        );
        registry.register(
            "hold_seconds",
            "How long each reply was held in all",
            self.hold_seconds.clone(),
        );
        registry.register(
            "kernel",
            "What the eBPF programs have steered and dropped",
            counters("counter", &status.kernel),
        );
        registry.register(
            "audit_dropped",
            "Records that were not written",
            self.audit_dropped.clone(),
        );
        registry.register(
            "syslog_dropped",
            "Records that were not sent",
            self.syslog_dropped.clone(),
        );
        if let Some(scorer) = status.scorer {
            registry.register(
                "verdict_up",
                "Whether the scorer is connected",
                ConstGauge::new(u64::from(scorer.connected)),
            );
            registry.register(
                "verdict_waiting",
                "Streams that wait for the scorer",
                ConstGauge::new(scorer.waiting),
            );
            registry.register(
                "verdict_seconds",
                "From a question to its answer",
                self.verdict_seconds.clone(),
            );
        }
        let mut text = String::new();
        let _cannot_fail = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

fn plain(label: &str) -> String {
    label.replace(|character: char| is_deceptive(character) || matches!(character, '"' | '\\'), "_")
}
