//! Keeps the last file descriptors from clients, so that the daemon can still write its log, follow
//! containers and answer its operator.
//!
//! The kernel gives out the lowest free number, so a high one shows that all below it are taken.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use log::warn;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::Socket;

/// The usual soft limit is 1,024, and each stream takes two.
pub(crate) fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _as_before = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Leaves descriptors with which the admitted clients can reach their server.
pub(super) fn admit_client(socket: &Socket) -> io::Result<()> {
    admit(socket, 2 * RESERVE)
}

pub(super) fn admit_server(socket: &Socket) -> io::Result<()> {
    admit(socket, RESERVE)
}

fn admit(socket: &Socket, reserve: u64) -> io::Result<()> {
    static LIMIT: LazyLock<u64> =
        LazyLock::new(|| getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
    static WARNED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    if socket.as_raw_fd() as u64 + reserve < *LIMIT {
        return Ok(());
    }
    let mut warned_at = WARNED_AT.lock();
    if warned_at.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
        *warned_at = Some(Instant::now());
        warn!("out of file descriptors, so connections are refused; the limit is {}", *LIMIT);
    }
    Err(io::ErrorKind::QuotaExceeded.into())
}

const RESERVE: u64 = 32;
