//! Borrows a server's end of a connection from the process that has it open.
//!
//! Only a descriptor can put a socket into the kernel's map: recent kernels no longer let a tc
//! program or an iterator do that.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Read};
use std::sync::{Arc, Weak};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::Socket;

use super::Membership;
use crate::kernel::{Process, tcp};

/// What is known of the processes that serve the ports.
#[derive(Default)]
pub(super) struct Owners {
    pids: BTreeSet<u32>,
    /// These descriptors need no second look while their connections last.
    taken: HashMap<(u32, i32), Weak<Membership>>,
}

/// The connections that are looked for, by the inodes of their servers' sockets.
type Wanted = HashMap<u64, (u64, Arc<Membership>)>;
/// Is given each connection, with its server's socket or the reason why there is none.
pub(super) type Found<'a> = &'a mut dyn FnMut(&Membership, io::Result<Socket>);

impl Owners {
    /// Connections that have ended are left out. Call this inside their namespace.
    pub(super) fn find(
        &mut self,
        connections: Vec<Arc<Membership>>,
        namespace: u64,
        found: Found<'_>,
    ) {
        self.taken.retain(|_, membership| membership.strong_count() > 0);
        let mut wanted = open(connections);
        for pid in self.pids.clone() {
            if self.search(pid, &mut wanted, found).is_err() {
                self.pids.remove(&pid);
            }
        }
        let mut wanted = open(wanted.into_values().map(|(_, membership)| membership));
        if wanted.is_empty() {
            return;
        }
        // A server that was handed its listener may be in another namespace.
        let mut processes = Process::all().unwrap_or_default();
        processes.sort_by_key(|it| (it.namespace != Some(namespace), std::cmp::Reverse(it.pid)));
        for Process { pid, .. } in processes {
            let _has_ended_or_is_hidden = self.search(pid, &mut wanted, found);
        }
        for (_, membership) in open(wanted.into_values().map(|(_, it)| it)).into_values() {
            found(&membership, Err(io::Error::other("its process is hidden from the daemon")));
        }
    }

    fn search(&mut self, pid: u32, wanted: &mut Wanted, found: Found<'_>) -> io::Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        // Unlike `fd`, this folder is open to whoever may trace the process.
        for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(number) = number.filter(|it| !self.taken.contains_key(&(pid, *it))) else {
                continue;
            };
            let Some(inode) = inode_of(&entry).filter(|it| wanted.contains_key(it)) else {
                continue;
            };
            let socket = borrow(pid, number);
            // A file of another file system may have the same inode.
            if socket.as_ref().is_ok_and(|socket| socket.cookie().ok() != Some(wanted[&inode].0)) {
                continue;
            }
            if let Some((_, membership)) = wanted.remove(&inode) {
                self.pids.insert(pid);
                self.taken.insert((pid, number), Arc::downgrade(&membership));
                found(&membership, socket);
            }
            if wanted.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

/// Keeps the connections whose server still has them open.
fn open(connections: impl IntoIterator<Item = Arc<Membership>>) -> Wanted {
    let identify = |membership: Arc<Membership>| {
        // While this is open, no other connection can have the same addresses.
        let socket = membership.socket.upgrade()?;
        let server = socket.peer_addr().ok()?.as_socket()?;
        let tcp::Identity { cookie, inode } =
            tcp::identify(server, membership.flow.client_address()).ok()??;
        (inode != 0).then_some((inode, (cookie, membership)))
    };
    connections.into_iter().filter_map(identify).collect()
}

fn inode_of(descriptor: &fs::DirEntry) -> Option<u64> {
    let mut start = [0; 128];
    let length = File::open(descriptor.path()).ok()?.read(&mut start).ok()?;
    let start = String::from_utf8_lossy(&start[..length]);
    start.lines().find_map(|line| line.strip_prefix("ino:"))?.trim().parse().ok()
}

fn borrow(pid: u32, descriptor: i32) -> io::Result<Socket> {
    let pid = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::NotFound)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    Ok(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?.into())
}
