//! Writes the metrics in the OpenMetrics text format.

use std::collections::HashMap;

use guard_engine::text::is_deceptive;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::control::proto::{Counts, DaemonStatus};

type Labels = Vec<(&'static str, String)>;

pub(crate) fn render(status: &DaemonStatus, counts: Counts) -> String {
    let mut registry = Registry::with_prefix("streamguard");
    registry.register("ports", "Guarded ports in each state", ports(status));
    for (name, help, value) in [
        ("streams", "Exchanges that are open", status.open_streams),
        ("holds", "Tool calls that wait for approval", status.holds),
        ("draining", "Older processes that finish streams", status.draining.len() as u64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let scopes = || counts.scopes.iter();
    let replies =
        counters("outcome", &counts.outcomes, scopes().map(|(name, it)| (name, &it.outcomes)));
    registry.register("replies", "Exchanges that have ended", replies);
    let findings =
        counters("rule", &counts.findings, scopes().map(|(name, it)| (name, &it.findings)));
    registry.register("findings", "Exchanges in which a rule matched", findings);
    let kernel = counters("counter", &status.kernel, []);
    registry.register("kernel", "What the eBPF programs have steered and dropped", kernel);
    for (name, help, value) in [
        ("events", "Events of streams that have ended", counts.events),
        ("audit_dropped", "Records that were not written", counts.audit_dropped),
        ("syslog_dropped", "Records that were not sent", counts.syslog_dropped),
        ("log_dropped", "Lines that standard error did not take", counts.log_dropped),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    if let Some(gate) = &status.gate {
        let value = ConstGauge::new(u64::from(gate.attached));
        registry.register("gate_up", "Whether new listeners are shut until seen", value);
    }
    if let Some(kubernetes) = &status.kubernetes {
        let value = ConstGauge::new(u64::from(kubernetes.connected));
        registry.register("kubernetes_up", "Whether the API server is being watched", value);
    }
    let hold_seconds = counts.hold_seconds.unwrap_or_default();
    registry.register("hold_seconds", "How long each reply was held in all", hold_seconds);
    if let Some(scorer) = status.scorer {
        for (name, help, value) in [
            ("verdict_up", "Whether the scorer is connected", u64::from(scorer.connected)),
            ("verdict_waiting", "Streams that wait for the scorer", scorer.waiting),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        let verdict_seconds = counts.verdict_seconds.unwrap_or_default();
        registry.register("verdict_seconds", "From a question to its answer", verdict_seconds);
    }
    let mut text = String::new();
    let _cannot_fail = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

fn ports(status: &DaemonStatus) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    for port in &status.ports {
        let labels = vec![
            ("port", port.port.to_string()),
            ("place", label_value(&port.place)),
            ("state", port.state.clone()),
        ];
        family.get_or_create(&labels).inc();
    }
    family
}

/// What no scope has counted is the top level's. Prometheus takes a label that is absent for empty.
fn counters<'a>(
    label: &'static str,
    totals: &HashMap<String, u64>,
    scopes: impl IntoIterator<Item = (&'a String, &'a HashMap<String, u64>)>,
) -> Family<Labels, Counter> {
    let family = Family::<Labels, Counter>::default();
    let mut rest = totals.clone();
    for (scope, counts) in scopes {
        for (name, count) in counts {
            let labels = vec![(label, label_value(name)), ("scope", label_value(scope))];
            family.get_or_create(&labels).inc_by(*count);
            rest.entry(name.clone()).and_modify(|rest| *rest = rest.saturating_sub(*count));
        }
    }
    for (name, count) in rest {
        family.get_or_create(&vec![(label, label_value(&name))]).inc_by(count);
    }
    family
}

fn label_value(text: &str) -> String {
    text.replace(|character: char| is_deceptive(character) || matches!(character, '"' | '\\'), "_")
}
