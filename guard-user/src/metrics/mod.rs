//! Counts what the daemon does. The counts of the processes that it has taken over from go on.

mod histogram;
mod render;

use std::collections::HashMap;

use guard_engine::Record;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use thread_local::ThreadLocal;

pub(crate) use self::render::render;
use crate::control::proto::Counts;
use crate::{clock, logging};

pub(crate) struct Metrics {
    /// What this process has counted, apart from exchanges and verdicts.
    pub(crate) counts: Mutex<Counts>,
    /// Each thread counts those for itself, so that none waits for another.
    by_thread: ThreadLocal<Mutex<Counts>>,
    pub(crate) verdict_open: Gauge,
    /// What older processes have counted, by their start times.
    inherited: Mutex<HashMap<u64, Counts>>,
    started_at: u64,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self {
            counts: Mutex::default(),
            by_thread: ThreadLocal::new(),
            verdict_open: Gauge::default(),
            inherited: Mutex::default(),
            started_at: clock::monotonic_nanos(),
        }
    }

    pub(crate) fn count(&self, record: &Record) {
        let mut counts = self.by_thread.get_or_default().lock();
        add_to(&mut counts.outcomes, record.outcome(), 1);
        for rule in record.rules() {
            add_to(&mut counts.findings, rule, 1);
        }
        if let Some(name) = record.scope() {
            let scope = counts.scopes.entry(name.to_owned()).or_default();
            add_to(&mut scope.outcomes, record.outcome(), 1);
            for rule in record.rules() {
                add_to(&mut scope.findings, rule, 1);
            }
        }
        counts.events += record.events();
        counts.hold_seconds.get_or_insert_default().observe(record.held_seconds());
    }

    pub(crate) fn observe_verdict(&self, seconds: f64) {
        let mut counts = self.by_thread.get_or_default().lock();
        counts.verdict_seconds.get_or_insert_default().observe(seconds);
    }

    pub(crate) fn by_process(&self) -> HashMap<u64, Counts> {
        let mut counts = self.counts.lock().clone();
        for more in &self.by_thread {
            merge(&mut counts, more.lock().clone());
        }
        counts.taken_at = clock::monotonic_nanos();
        counts.log_dropped = logging::dropped_lines();
        let mut all = self.inherited.lock().clone();
        all.insert(self.started_at, counts);
        all
    }

    /// One process's counts may come by several ways, so only the latest are kept.
    pub(crate) fn inherit(&self, by_process: HashMap<u64, Counts>) {
        let mut inherited = self.inherited.lock();
        for (process, counts) in by_process {
            let known = inherited.entry(process).or_default();
            if counts.taken_at > known.taken_at {
                *known = counts;
            }
        }
    }

    pub(crate) fn total(&self) -> Counts {
        let mut total = Counts::default();
        for counts in self.by_process().into_values() {
            merge(&mut total, counts);
        }
        total
    }
}

fn merge(total: &mut Counts, counts: Counts) {
    add_all(&mut total.outcomes, counts.outcomes);
    add_all(&mut total.findings, counts.findings);
    add_all(&mut total.kernel, counts.kernel);
    for (name, counts) in counts.scopes {
        let scope = total.scopes.entry(name).or_default();
        add_all(&mut scope.outcomes, counts.outcomes);
        add_all(&mut scope.findings, counts.findings);
    }
    total.events += counts.events;
    total.hold_seconds.get_or_insert_default().add(counts.hold_seconds);
    total.verdict_seconds.get_or_insert_default().add(counts.verdict_seconds);
    total.audit_dropped += counts.audit_dropped;
    total.syslog_dropped += counts.syslog_dropped;
    total.log_dropped += counts.log_dropped;
}

pub(crate) fn add_all(
    sums: &mut HashMap<String, u64>,
    more: impl IntoIterator<Item = (String, u64)>,
) {
    for (name, count) in more {
        add_to(sums, &name, count);
    }
}

/// Allocates only for a new name, since relay threads call it.
fn add_to(sums: &mut HashMap<String, u64>, name: &str, count: u64) {
    if let Some(sum) = sums.get_mut(name) {
        *sum += count;
    } else {
        sums.insert(name.to_owned(), count);
    }
}
