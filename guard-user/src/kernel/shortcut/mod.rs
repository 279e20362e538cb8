//! The shortcut, on which a server's tokens reach the daemon without TCP and IP.
//!
//! `guard-ebpf/src/shortcut.rs` picks the way for each write. A relay thread only says how far it
//! has read, and the daemon's main thread puts the sockets into the kernel's maps.

mod btf;
mod owners;
mod slots;

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use aya::Ebpf;
use aya::maps::{MapData, SockHash};
use aya::programs::SkMsg;
use rustix::thread::CapabilitySet;
use socket2::Socket;

use self::owners::Owners;
pub(super) use self::slots::{Membership, Progress, Slots};
use super::hooks::program;
use super::{has, take};

/// The shortcut of one network namespace.
pub(super) struct Shortcut {
    pub(super) slots: Arc<Slots>,
    sockets: Sockets,
    owners: Owners,
    rests_until: Instant,
    pub(super) joined: u64,
    pub(super) refused: u64,
    /// Why a port's latest stream has stayed on TCP, if it has.
    pub(super) refusals: BTreeMap<u16, String>,
}

/// The kernel's maps of the servers' sockets, and of the daemon's.
struct Sockets {
    senders: SockHash<MapData, u64>,
    receivers: SockHash<MapData, u64>,
}

/// Where `write_seq` lies in this kernel's `tcp_sock`. The programs are loaded with it.
pub(super) static WRITE_SEQ_AT: LazyLock<Result<u32>> = LazyLock::new(|| {
    ensure!(has(CapabilitySet::SYS_PTRACE), "the daemon lacks CAP_SYS_PTRACE");
    btf::offset_of("tcp_sock", "write_seq")
});

impl Shortcut {
    pub(super) fn load(programs: &mut Ebpf) -> Result<Self> {
        WRITE_SEQ_AT.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let sockets = Sockets {
            senders: take(programs, "SENDERS")?,
            receivers: take(programs, "RECEIVERS")?,
        };
        let send = program::<SkMsg>(programs, "sg_send")?;
        send.load().context("the kernel refused the sk_msg program")?;
        send.attach(sockets.senders.fd())?;
        Ok(Self {
            slots: Arc::new(Slots::new(&take(programs, "SLOTS")?, sockets.receivers.fd())?),
            sockets,
            owners: Owners::default(),
            rests_until: Instant::now(),
            joined: 0,
            refused: 0,
            refusals: BTreeMap::new(),
        })
    }

    /// A look through a server's descriptors takes the longer, the more it has.
    pub(super) fn is_resting(&self) -> bool {
        Instant::now() < self.rests_until
    }

    /// Call this inside the namespace.
    pub(super) fn join(&mut self, connections: Vec<Arc<Membership>>, namespace: u64) {
        let start = Instant::now();
        let mut longest = MAX_REST;
        self.owners.find(connections, namespace, &mut |membership, server| {
            if server.is_err() {
                longest = REST_AFTER_SEARCH_IN_VAIN;
            }
            let server = server.context("the server's socket cannot be borrowed");
            let port = membership.flow.server_port;
            match server.and_then(|server| self.sockets.add(membership, &server)) {
                Ok(()) => {
                    self.joined += 1;
                    self.refusals.remove(&port);
                }
                Err(error) => {
                    self.refused += 1;
                    self.refusals.insert(port, format!("{error:#}"));
                }
            }
        });
        self.rests_until = Instant::now() + longest.min(100 * start.elapsed());
    }
}

impl Sockets {
    fn add(&mut self, membership: &Membership, server: &Socket) -> Result<()> {
        // A read that sleeps on a socket in the map takes any wake-up for a timeout.
        ensure!(server.nonblocking()?, "the server uses blocking sockets");
        let name = membership.name().context("no tc hook on lo has seen the handshake")?;
        // If the connection has just ended, there is nothing to report.
        let Some(socket) = membership.socket.upgrade() else { return Ok(()) };
        let added = self.receivers.insert(name, socket.as_raw_fd(), 0);
        let added = added.and_then(|()| self.senders.insert(name, server.as_raw_fd(), 0));
        added.context("the kernel refused the server's socket, as it does one with kernel TLS")
    }
}

const MAX_REST: Duration = Duration::from_secs(2);
const REST_AFTER_SEARCH_IN_VAIN: Duration = Duration::from_secs(60);
