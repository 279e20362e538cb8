//! What the daemon knows of the older processes that still drain, and what it has to tell them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};

use super::Daemon;
use super::bans::decode_ban;
use super::handover::{self, Inheritance};
use super::status::OpenStreams;
use crate::clock::monotonic_nanos;
use crate::control::proto::{DrainingProcess, SyncReply, SyncRequest};

#[derive(Default)]
pub(super) struct Predecessors {
    /// Processes of the first release, by their ids. They have no socket, and take only signals.
    legacy: Vec<(u32, OwnedFd)>,
    /// These two are as of the last sync.
    pub(super) processes: Vec<DrainingProcess>,
    pub(super) open: OpenStreams,
    reloaded_at: u64,
    banned_at: u64,
}

impl Predecessors {
    pub(super) fn inherit(inheritance: &mut Inheritance) -> Self {
        let files = inheritance.take_prefixed(LEGACY).into_iter();
        let legacy = files.filter_map(|(pid, file)| Some((pid.parse().ok()?, file))).collect();
        Self { legacy, ..Self::default() }
    }

    pub(super) fn add_legacy(&mut self, pid: u32) {
        self.legacy.extend(handover::process(pid).map(|process| (pid, process)));
    }

    pub(super) fn handover_fds(&self) -> impl Iterator<Item = (String, BorrowedFd<'_>)> {
        self.legacy.iter().map(|(pid, process)| (format!("{LEGACY}{pid}"), process.as_fd()))
    }

    /// The next sync carries it.
    pub(super) fn pass_on_reload(&mut self) {
        self.reloaded_at = monotonic_nanos();
        for (_, process) in &self.legacy {
            let _has_exited = pidfd_send_signal(process, Signal::HUP);
        }
    }

    /// The next sync carries it.
    pub(super) fn pass_on_ban(&mut self) {
        self.banned_at = monotonic_nanos();
    }
}

impl Daemon {
    pub(crate) fn sync_request(&self) -> SyncRequest {
        SyncRequest {
            sent_at: monotonic_nanos(),
            acknowledged: 0,
            reloaded_at: self.predecessors.reloaded_at,
            banned_at: self.predecessors.banned_at,
            bans: self.bans(),
        }
    }

    /// Adopts their bans and counts, and returns every process that drains.
    pub(crate) fn take_sync_replies(
        &mut self,
        replies: Vec<(u32, Result<SyncReply>)>,
    ) -> Vec<DrainingProcess> {
        let unreachable = |pid, detail| DrainingProcess { pid, detail, ..Default::default() };
        let mut processes = Vec::new();
        let mut open = OpenStreams::default();
        let mut has_new_bans = false;
        for (pid, reply) in replies {
            let reply = match reply {
                Ok(reply) => reply,
                Err(error) => {
                    processes.push(unreachable(pid, error.to_string()));
                    continue;
                }
            };
            for (offender, end) in reply.bans.iter().flat_map(decode_ban) {
                has_new_bans |= self.shared.host.ban(offender, end);
            }
            self.shared.audit.metrics.inherit(reply.counts);
            let process = reply.process.unwrap_or_default();
            open.add(OpenStreams {
                streams: process.open_streams,
                holds: process.holds,
                events: reply.events,
                held_seconds: reply.held_seconds,
            });
            processes.push(process);
        }
        if has_new_bans {
            self.apply_bans(Duration::ZERO);
        }
        self.predecessors.legacy.retain(|(_, process)| !has_exited(process));
        for (pid, _) in &self.predecessors.legacy {
            processes.push(unreachable(*pid, LEGACY_DETAIL.to_owned()));
        }
        processes.sort_by_key(|process| process.pid);
        self.predecessors.processes.clone_from(&processes);
        self.predecessors.open = open;
        processes
    }
}

fn has_exited(process: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(process, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

pub(crate) const LEGACY_DETAIL: &str = "its version follows reloads, and no other command";
/// With a process id after it, the name under which a legacy process is handed on.
const LEGACY: &str = "legacy-";
