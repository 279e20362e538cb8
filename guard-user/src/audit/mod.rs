//! The audit log: a record a line, written off the relay threads.

mod backlog;
pub(crate) mod chain;
mod file;
pub(crate) mod syslog;
mod writer;

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use guard_engine::{Host, Record};
use jiff::Timestamp;
use log::{error, info};
use serde::Serialize;
use serde_json::json;

use self::backlog::Backlog;
use self::file::Log;
use self::writer::AuditWriter;
use crate::metrics::Metrics;

/// Takes records from any thread, and never blocks it.
#[derive(Clone)]
pub(crate) struct Audit {
    /// The backlog keeps it bounded.
    queue: mpsc::Sender<Message>,
    backlog: Arc<Backlog>,
    pub(crate) metrics: Arc<Metrics>,
}

/// Who has asked for something on the control socket.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Operator {
    pub(crate) uid: u32,
    /// Who had logged in, before any `sudo`.
    pub(crate) login_uid: Option<u32>,
}

enum Message {
    Record(Timestamp, Box<PlacedRecord>),
    Event(String),
    /// The writer drops `done` when it has ended.
    Finish {
        syslog_timeout: Duration,
        done: mpsc::Sender<()>,
    },
}

/// An exchange's record, with what only the daemon knows of it.
#[derive(Serialize)]
struct PlacedRecord {
    #[serde(flatten)]
    record: Record,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<String>,
}

#[derive(Serialize)]
struct Line<T> {
    version: u32,
    time: String,
    #[serde(flatten)]
    rest: T,
}

impl Operator {
    /// `process` is its name under `/proc`.
    pub(crate) fn of(uid: u32, process: &str) -> Self {
        let text = std::fs::read_to_string(format!("/proc/{process}/loginuid")).unwrap_or_default();
        Self { uid, login_uid: text.parse().ok().filter(|&login_uid| login_uid != u32::MAX) }
    }
}

impl Audit {
    /// Without a state folder, records are only counted.
    pub(crate) fn open(
        state: Option<&Path>,
        host: Arc<Host>,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let open = |state: &Path| {
            Log::open(state)
                .with_context(|| format!("cannot write the audit log in {}", state.display()))
        };
        let log = state.map(open).transpose()?;
        let (queue, messages) = mpsc::channel();
        let backlog = Arc::new(Backlog::new(host.clone()));
        let audit = Self { queue, backlog: backlog.clone(), metrics: metrics.clone() };
        thread::Builder::new()
            .name("audit".into())
            .spawn(move || AuditWriter::new(log, host, backlog, metrics).run(&messages))?;
        Ok(audit)
    }

    /// The record is counted here, so that the metrics do not depend on the disk.
    pub(crate) fn add(&self, record: Record, pod: Option<&str>) {
        self.metrics.count(&record);
        let now = Timestamp::now();
        let began = now.checked_sub(record.duration()).unwrap_or(now);
        let has_released = record.outcome() != "withheld";
        let record = PlacedRecord { record, pod: pod.map(str::to_owned) };
        self.post(Message::Record(began, Box::new(record)), has_released);
    }

    /// Records something that the daemon or an operator has done.
    pub(crate) fn event(&self, name: &str, operator: Option<Operator>, detail: &str) {
        self.post(Message::Event(event(name, operator, detail)), true);
    }

    /// Logs and records how an action has ended.
    pub(crate) fn action(&self, name: &str, operator: Option<Operator>, result: &Result<String>) {
        match result {
            Ok(message) => info!("{message}"),
            Err(error) => error!("{error:#}"),
        }
        // A policy's error goes on with the line that it is about, which may hold a secret.
        let detail = result.as_ref().map_or_else(|error| format!("failed: {error}"), Clone::clone);
        self.event(name, operator, detail.lines().next().unwrap_or_default());
    }

    /// Call this regularly, since a writer that has stalled cannot say so itself.
    pub(crate) fn check_writer(&self) {
        self.backlog.review();
    }

    /// Waits a little for what has been added to be written and sent, and counts what is not.
    pub(crate) fn finish(&self, syslog_timeout: Duration) {
        let (done, ended) = mpsc::channel();
        let _writer_is_gone = self.queue.send(Message::Finish { syslog_timeout, done });
        let _either_way = ended.recv_timeout(syslog_timeout + EXIT_TIMEOUT);
        let unwritten = self.backlog.len();
        if unwritten > 0 {
            self.metrics.counts.lock().audit_dropped += unwritten as u64;
            error!("{unwritten} records could not be written to the audit log");
        }
    }

    fn post(&self, message: Message, is_essential: bool) {
        if !self.backlog.reserve(is_essential) || self.queue.send(message).is_err() {
            self.metrics.counts.lock().audit_dropped += 1;
        }
    }
}

fn event(name: &str, operator: Option<Operator>, detail: &str) -> String {
    object(Timestamp::now(), &json!({"event": name, "operator": operator, "detail": detail}))
}

fn object(time: Timestamp, rest: &impl Serialize) -> String {
    let json = serde_json::to_string(&Line { version: VERSION, time: format!("{time:.3}"), rest });
    crate::plain::json(&json.expect("a record has only strings for keys"))
}

const VERSION: u32 = 1;
/// How many records may wait for the disk, and how many for syslog.
const MAX_WAITING: usize = 16_384;
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
