//! The guard model as a check: a sidecar over shared memory, or a remote scorer.
//!
//! The daemon starts without it and connects by itself. Until then the check has no capacity.

mod client;
mod remote;
mod transport;

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::Duration;

use anyhow::Result;
use guard_engine::check::{Check, Inquiry, Turn};
use guard_engine::{Policy, Scorer, VerdictSettings};
use guard_verdict::link;
use log::{info, warn};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use socket2::Socket;

use self::client::Client;
use self::transport::Transport;
use crate::metrics::Metrics;

pub(crate) struct Verdicts {
    pub(crate) scorer: Scorer,
    /// Each relay thread has its own, so that no token waits for another thread's.
    clients: Vec<Arc<Client>>,
    /// With a sidecar, each relay thread also has one of these, and polls it from its own ring.
    worker_links: Vec<Arc<WorkerLink>>,
}

/// One relay thread's link to the sidecar.
pub(crate) struct WorkerLink {
    client: Arc<Client>,
    /// It is never read, since each write is an edge, and a peer could make a read block.
    notifier: OwnedFd,
}

/// Says when a scorer comes and goes, and not at each attempt.
struct Status {
    name: String,
    trouble: Option<String>,
    /// It is dropped after the first attempt.
    first: Option<mpsc::Sender<()>>,
}

impl Verdicts {
    /// Waits a moment for a scorer that is there, so that the first request finds it.
    pub(crate) fn start(
        settings: &VerdictSettings,
        folder: &Path,
        threads: usize,
        metrics: &Arc<Metrics>,
    ) -> Result<Arc<Self>> {
        let (first, tried) = mpsc::channel();
        let status = |name| Status { name, trouble: None, first: Some(first) };
        let thread = std::thread::Builder::new().name("verdict".into());
        let clients = Vec::from_iter((0..threads).map(|_| Client::new(metrics.clone())));
        let mut worker_links = Vec::new();
        match &settings.scorer {
            Scorer::Socket(path) => {
                for client in &clients {
                    let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
                    worker_links.push(Arc::new(WorkerLink { client: client.clone(), notifier }));
                }
                let path = folder.join(path);
                let watched = worker_links.clone();
                let status = status(path.display().to_string());
                thread.spawn(move || keep_linked(&watched, &path, status))?;
            }
            Scorer::Remote(remote) => {
                let connected = clients.clone();
                let remote = remote.clone();
                let categories = client::encode(settings).categories;
                let status = status(remote.url.clone());
                thread.spawn(move || {
                    remote::keep_connected(&connected, &remote, &categories, status)
                })?;
            }
        }
        let _either_way = tried.recv_timeout(Duration::from_secs(3));
        Ok(Arc::new(Self { scorer: settings.scorer.clone(), clients, worker_links }))
    }

    /// Whether the scorer is there, and how many streams wait for it.
    pub(crate) fn state(&self) -> (bool, usize) {
        (
            self.clients.iter().all(|client| client.is_attached()),
            self.clients.iter().map(|client| client.waiting()).sum(),
        )
    }

    /// Makes a client the calling relay thread's own, and gives the link that it must poll.
    pub(crate) fn enter(&self, thread: usize) -> Option<Arc<WorkerLink>> {
        RELAY_THREAD.set(Some(thread));
        self.worker_links.get(thread).cloned()
    }
}

impl Check for Verdicts {
    fn open(
        &self,
        policy: &Arc<Policy>,
        conversation: &[Turn],
        waker: &Waker,
    ) -> Option<Box<dyn Inquiry>> {
        self.clients[RELAY_THREAD.get()?].open(policy, conversation, waker)
    }
}

impl WorkerLink {
    /// Call whenever its descriptor has been written to.
    pub(crate) fn pump(&self) {
        self.client.pump();
    }
}

impl AsFd for WorkerLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

impl Status {
    fn up(&mut self) {
        info!("connected to the guard model at {}", self.name);
        self.trouble = None;
        self.first = None;
    }

    fn down(&mut self, cause: String) {
        if self.trouble.as_ref() != Some(&cause) {
            warn!(
                "the guard model at {} is out of reach: {}",
                self.name,
                cause.replace(char::is_control, " ")
            );
        }
        self.trouble = Some(cause);
        self.first = None;
        std::thread::sleep(RETRY);
    }
}

fn keep_linked(worker_links: &[Arc<WorkerLink>], path: &Path, mut status: Status) -> ! {
    loop {
        let attach = |worker_link: &Arc<WorkerLink>| {
            let link = link::connect(path, worker_link.as_fd())?;
            worker_link.client.attach(Transport::Ring(Box::new(link.endpoint)), link.capacity);
            worker_link.pump();
            Ok(link.socket)
        };
        let cause = match worker_links.iter().map(attach).collect::<std::io::Result<Vec<_>>>() {
            Ok(sockets) => {
                status.up();
                while !has_hung_up(&sockets)
                    && worker_links.iter().all(|worker_link| worker_link.client.is_attached())
                {
                }
                "its link has ended".to_owned()
            }
            Err(error) => error.to_string(),
        };
        for worker_link in worker_links {
            worker_link.client.detach();
        }
        status.down(cause);
    }
}

/// Waits up to a second for one of the sockets to hang up.
fn has_hung_up(sockets: &[Arc<Socket>]) -> bool {
    let mut polled: Vec<_> =
        sockets.iter().map(|socket| PollFd::new(&**socket, PollFlags::RDHUP)).collect();
    poll(&mut polled, Some(&Timespec { tv_sec: 1, tv_nsec: 0 })).is_ok_and(|ready| ready > 0)
}

thread_local! {
    static RELAY_THREAD: Cell<Option<usize>> = const { Cell::new(None) };
}

const RETRY: Duration = Duration::from_millis(250);
