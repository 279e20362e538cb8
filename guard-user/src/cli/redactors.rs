//! Gives `scan` a redactor for each text, with the sidecar's help if a rule needs that.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use guard_engine::{EntitySearch, Host, Redactor, VerdictSettings};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::daemon::Source;
use crate::metrics::Metrics;
use crate::verdict::{Verdicts, WorkerLink};

pub(super) struct Redactors {
    host: Arc<Host>,
    side: Side,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Side {
    Request,
    Response,
}

struct Unparker(Thread);

impl Redactors {
    pub(super) fn new(source: &Source, scope: Option<&str>, side: Side) -> Result<Self> {
        let policy = Arc::new(source.load()?.narrowed_to(scope)?);
        let mut host = Host::new(policy.clone());
        if let Some(settings) = policy.verdict().filter(|_| policy.seeks_entities()) {
            let verdicts =
                Verdicts::start(settings, source.folder(), 1, &Arc::new(Metrics::new()))?;
            if let Some(link) = verdicts.enter(0) {
                thread::Builder::new().spawn(move || keep_pumping(&link))?;
            }
            host = host.with_check(VerdictSettings::CHECK, verdicts);
        }
        Ok(Self { host: Arc::new(host), side })
    }

    pub(super) fn seek_entities(&self) -> bool {
        self.host.policy().seeks_entities()
    }

    pub(super) fn of(&self, text: &[u8]) -> Result<Redactor> {
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        let mut search = match self.side {
            Side::Request => EntitySearch::in_request(&self.host, text, &waker),
            Side::Response => EntitySearch::new(&self.host, text, &waker),
        };
        loop {
            if let Some(redactor) = search.poll(Instant::now()).context(NEEDS_SIDECAR)? {
                return Ok(redactor);
            }
            let time_left = |due: Instant| due.saturating_duration_since(Instant::now());
            thread::park_timeout(search.deadline().map(time_left).unwrap_or_default());
        }
    }
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Does for the link what a relay thread would.
fn keep_pumping(link: &WorkerLink) -> Result<()> {
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&poller, link.as_fd(), EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
    let mut events = Vec::with_capacity(1);
    loop {
        link.pump();
        events.clear();
        rustix::io::retry_on_intr(|| {
            epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), None)
        })?;
    }
}

const NEEDS_SIDECAR: &str =
    "names and addresses need `gpu-verdict serve --entities MODEL`, and its socket in [verdict]";
