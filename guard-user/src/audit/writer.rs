//! The audit log's thread. It writes records in batches, and passes the lines on to syslog.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use guard_engine::Host;
use log::{error, info, warn};

use super::backlog::Backlog;
use super::file::{Appender, Log};
use super::syslog::Forwarder;
use super::{MAX_WAITING, Message, event, object};
use crate::metrics::Metrics;

pub(super) struct AuditWriter {
    log: Option<Log>,
    appender: Appender,
    forwarder: Option<Forwarder>,
    host: Arc<Host>,
    backlog: Arc<Backlog>,
    metrics: Arc<Metrics>,
    pending: Vec<String>,
    /// How many dropped records the log has been told of.
    reported: u64,
}

impl AuditWriter {
    pub(super) fn new(
        log: Option<Log>,
        host: Arc<Host>,
        backlog: Arc<Backlog>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            log,
            appender: Appender::new(),
            forwarder: None,
            host,
            backlog,
            metrics,
            pending: Vec::new(),
            reported: 0,
        }
    }

    pub(super) fn run(mut self, messages: &mpsc::Receiver<Message>) {
        let mut synced_at = Instant::now();
        loop {
            let first = match messages.recv_timeout(SYNC.saturating_sub(synced_at.elapsed())) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            for message in first.into_iter().chain(messages.try_iter().take(MAX_WAITING)) {
                match message {
                    Message::Record(time, record) => self.pending.push(object(time, &record)),
                    Message::Event(object) => self.pending.push(object),
                    Message::Finish { syslog_timeout, done } => {
                        self.finish(syslog_timeout);
                        return drop(done);
                    }
                }
            }
            self.write();
            if synced_at.elapsed() >= SYNC {
                self.sync();
                synced_at = Instant::now();
            }
            self.backlog.review();
            // Under load, a relay thread then seldom has to wake this one.
            thread::sleep(BATCH);
        }
    }

    fn finish(&mut self, syslog_timeout: Duration) {
        self.write();
        self.sync();
        if let Some(forwarder) = self.forwarder.take() {
            forwarder.finish(syslog_timeout);
        }
        let unsent = self.metrics.counts.lock().syslog_dropped;
        if unsent > 0 {
            let report = format!(
                "{unsent} records of process {} were not sent to syslog",
                std::process::id()
            );
            warn!("{report}");
            if self.append(&[event("unsent", None, &report)]).is_some() {
                self.sync();
            }
        }
    }

    fn write(&mut self) {
        let records = self.pending.len();
        if self.log.is_none() {
            self.pending.clear();
            return self.backlog.release(records);
        }
        let policy = self.host.policy();
        let settings = &policy.service().audit;
        if self.forwarder.as_ref().map(|forwarder| &forwarder.settings) != settings.syslog.as_ref()
        {
            self.forwarder = match &settings.syslog {
                Some(syslog) => Forwarder::start(syslog, &self.metrics).ok(),
                None => None,
            };
        }
        let mut batch = std::mem::take(&mut self.pending);
        let dropped = self.metrics.counts.lock().audit_dropped;
        if dropped > self.reported {
            let report = format!("{} records could not be written", dropped - self.reported);
            batch.push(event("lost", None, &report));
        }
        if batch.is_empty() {
            return;
        }
        if let Some(lines) = self.append(&batch) {
            self.reported = dropped;
            if let Some(forwarder) = &self.forwarder {
                for line in lines.lines() {
                    forwarder.send(line);
                }
            }
        } else if settings.refuses_when_full {
            // The requests that were let in must still be recorded.
            batch.truncate(records);
            self.pending = batch;
            return;
        } else {
            self.metrics.counts.lock().audit_dropped += records as u64;
        }
        self.backlog.release(records);
    }

    /// Returns the lines as they were written, or `None` if none was.
    fn append(&mut self, objects: &[String]) -> Option<String> {
        let log = self.log.as_mut()?;
        let policy = self.host.policy();
        let written =
            self.backlog.watch(|| log.append(objects, &policy.service().audit, &self.appender));
        let had_failed = self.backlog.set_failed(written.is_err());
        match &written {
            Err(cause) if !had_failed => error!("cannot write the audit log: {cause}"),
            Ok(_) if had_failed => info!("the audit log is written again"),
            _ => {}
        }
        written.ok()
    }

    fn sync(&mut self) {
        if let Some(log) = &mut self.log
            && let Err(error) = self.backlog.watch(|| log.sync())
        {
            error!("cannot sync the audit log: {error}");
        }
    }
}

const BATCH: Duration = Duration::from_millis(10);
const SYNC: Duration = Duration::from_secs(1);
