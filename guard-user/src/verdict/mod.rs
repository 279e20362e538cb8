//! The guard model as a check: a sidecar over shared memory, or a remote scorer.
//!
//! The daemon starts without it and connects by itself. Until then the check has no capacity.

mod client;
mod remote;
mod transport;

use std::cell::OnceCell;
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
    backend: Backend,
}

enum Backend {
    /// Each relay thread has one, and polls it from its own ring.
    Sidecar(Vec<Arc<WorkerLink>>),
    Remote(Arc<Client>),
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
        let backend = match &settings.scorer {
            Scorer::Socket(path) => {
                let worker_link = |_| {
                    Ok(Arc::new(WorkerLink {
                        client: Client::new(metrics.clone()),
                        notifier: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                    }))
                };
                let worker_links = (0..threads).map(worker_link).collect::<Result<Vec<_>>>()?;
                let path = folder.join(path);
                let watched = worker_links.clone();
                let status = status(path.display().to_string());
                thread.spawn(move || keep_linked(&watched, &path, status))?;
                Backend::Sidecar(worker_links)
            }
            Scorer::Remote(remote) => {
                let client = Client::new(metrics.clone());
                let connected = client.clone();
                let remote = remote.clone();
                let categories = client::encode(settings).categories;
                let status = status(remote.url.clone());
                thread.spawn(move || {
                    remote::keep_connected(&connected, &remote, &categories, status)
                })?;
                Backend::Remote(client)
            }
        };
        let _either_way = tried.recv_timeout(Duration::from_secs(3));
        Ok(Arc::new(Self { scorer: settings.scorer.clone(), backend }))
    }

    /// Whether the scorer is there, and how many streams wait for it.
    pub(crate) fn state(&self) -> (bool, usize) {
        let clients = match &self.backend {
            Backend::Sidecar(worker_links) => {
                worker_links.iter().map(|worker_link| &worker_link.client).collect()
            }
            Backend::Remote(client) => vec![client],
        };
        (
            clients.iter().all(|client| client.is_attached()),
            clients.iter().map(|client| client.waiting()).sum(),
        )
    }

    /// Makes a link the calling relay thread's own.
    pub(crate) fn enter(&self, thread: usize) -> Option<Arc<WorkerLink>> {
        let Backend::Sidecar(worker_links) = &self.backend else { return None };
        Some(WORKER_LINK.with(|cell| cell.get_or_init(|| worker_links[thread].clone()).clone()))
    }
}

impl Check for Verdicts {
    fn open(
        &self,
        policy: &Arc<Policy>,
        conversation: &[Turn],
        waker: &Waker,
    ) -> Option<Box<dyn Inquiry>> {
        match &self.backend {
            Backend::Sidecar(_) => {
                WORKER_LINK.with(|cell| cell.get()?.client.open(policy, conversation, waker))
            }
            Backend::Remote(client) => client.open(policy, conversation, waker),
        }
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
    static WORKER_LINK: OnceCell<Arc<WorkerLink>> = const { OnceCell::new() };
}

const RETRY: Duration = Duration::from_millis(250);
