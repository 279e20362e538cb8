//! The guard model as a check: a sidecar over shared memory, or a remote scorer.
//!
//! The daemon starts without it and connects by itself. Until then the check has no capacity.

mod client;
mod line;
mod remote;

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
use self::line::Line;
use crate::metrics::Metrics;

pub(crate) struct Verdicts {
    pub(crate) scorer: Scorer,
    way: Way,
}

enum Way {
    /// Each relay thread has one, and polls it from its own ring.
    Lanes(Vec<Arc<Lane>>),
    Remote(Arc<Client>),
}

/// One relay thread's link to the sidecar.
pub(crate) struct Lane {
    client: Arc<Client>,
    /// It is never read, since each write is an edge, and a peer could make a read block.
    bell: OwnedFd,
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
        let way = match &settings.scorer {
            Scorer::Socket(path) => {
                let lane = |_| {
                    Ok(Arc::new(Lane {
                        client: Client::new(metrics.clone()),
                        bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                    }))
                };
                let lanes = (0..threads).map(lane).collect::<Result<Vec<_>>>()?;
                let path = folder.join(path);
                let watched = lanes.clone();
                let status = status(path.display().to_string());
                thread.spawn(move || keep_linked(&watched, &path, status))?;
                Way::Lanes(lanes)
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
                Way::Remote(client)
            }
        };
        let _either_way = tried.recv_timeout(Duration::from_secs(3));
        Ok(Arc::new(Self { scorer: settings.scorer.clone(), way }))
    }

    /// Whether the scorer is there, and how many streams wait for it.
    pub(crate) fn state(&self) -> (bool, usize) {
        let clients = match &self.way {
            Way::Lanes(lanes) => lanes.iter().map(|lane| &lane.client).collect(),
            Way::Remote(client) => vec![client],
        };
        (
            clients.iter().all(|client| client.is_attached()),
            clients.iter().map(|client| client.waiting()).sum(),
        )
    }

    /// Makes a lane the calling relay thread's own.
    pub(crate) fn enter(&self, thread: usize) -> Option<Arc<Lane>> {
        let Way::Lanes(lanes) = &self.way else { return None };
        Some(LANE.with(|cell| cell.get_or_init(|| lanes[thread].clone()).clone()))
    }
}

impl Check for Verdicts {
    fn open(
        &self,
        policy: &Arc<Policy>,
        conversation: &[Turn],
        waker: &Waker,
    ) -> Option<Box<dyn Inquiry>> {
        match &self.way {
            Way::Lanes(_) => LANE.with(|cell| cell.get()?.client.open(policy, conversation, waker)),
            Way::Remote(client) => client.open(policy, conversation, waker),
        }
    }
}

impl Lane {
    /// Call whenever its descriptor has been written to.
    pub(crate) fn pump(&self) {
        self.client.pump();
    }
}

impl AsFd for Lane {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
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
            warn!("the guard model at {} is out of reach: {cause}", self.name);
        }
        self.trouble = Some(cause);
        self.first = None;
        std::thread::sleep(RETRY);
    }
}

fn keep_linked(lanes: &[Arc<Lane>], path: &Path, mut status: Status) -> ! {
    loop {
        let attach = |lane: &Arc<Lane>| {
            let link = link::connect(path, lane.as_fd())?;
            lane.client.attach(Line::Ring(Box::new(link.endpoint)), link.capacity);
            lane.pump();
            Ok(link.socket)
        };
        let cause = match lanes.iter().map(attach).collect::<std::io::Result<Vec<_>>>() {
            Ok(sockets) => {
                status.up();
                while !has_hung_up(&sockets) && lanes.iter().all(|lane| lane.client.is_attached()) {
                }
                "its link has ended".to_owned()
            }
            Err(error) => error.to_string(),
        };
        for lane in lanes {
            lane.client.detach();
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
    static LANE: OnceCell<Arc<Lane>> = const { OnceCell::new() };
}

const RETRY: Duration = Duration::from_millis(250);
