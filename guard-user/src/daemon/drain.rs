//! The life of a process after an upgrade: it finishes its streams, and follows the daemon that has
//! taken over.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guard_engine::Offender;
use log::{info, warn};

use super::Daemon;
use super::bans::{decode_ban, encode_ban};
use super::signals::Signals;
use crate::clock::monotonic_nanos;
use crate::control::proto::{Ban, DrainingProcess, SyncReply, SyncRequest};

/// Times are those of the monotonic clock.
#[derive(Default)]
pub(super) struct Drain {
    /// These four are from the latest request that has been followed.
    followed_at: u64,
    reloaded_at: u64,
    banned_at: u64,
    acknowledged: u64,
    /// When each ban was first offered to the daemon, or 0 for one that the daemon has listed.
    offered_at: HashMap<Offender, u64>,
    reload_failure: String,
    pub(super) exit: Exit,
}

/// When a draining process exits.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Exit {
    /// It exits when its streams have ended, or at once if it is told to stop.
    #[default]
    DrainedOrStopped,
    /// A container is told to stop as soon as its successor is ready. If it exited before that, it
    /// would be restarted, and take over again.
    DrainedAndStopped,
    /// It has been told to stop, and goes on until its streams have ended.
    Drained,
}

impl Drain {
    pub(super) fn in_container() -> Self {
        Self { exit: Exit::DrainedAndStopped, ..Self::default() }
    }
}

impl Daemon {
    pub(super) fn drain(&mut self, signals: &Signals) -> Result<()> {
        self.finish_streams(signals)?;
        self.finish_audit(SYSLOG_TIMEOUT);
        // The daemon must have the last counts before they go with this process.
        let finished_at = monotonic_nanos();
        let start = Instant::now();
        while self.drain.as_ref().is_some_and(|drain| drain.acknowledged < finished_at)
            && start.elapsed() < LAST_SYNC_TIMEOUT
            && self.turn(signals)?
        {}
        if self.drain_mut()?.exit == Exit::DrainedAndStopped {
            self.control = None;
            info!("the last stream has ended; waiting to be stopped");
            signals.clear_stop()?;
        }
        Ok(())
    }

    /// An idle connection is closed only after a quiet time. By then a client that keeps asking
    /// has been told to reconnect, and no request meets a closing connection.
    fn finish_streams(&mut self, signals: &Signals) -> Result<()> {
        let start = Instant::now();
        let mut idle_since = None::<Instant>;
        while self.turn(signals)? {
            let is_quiet = idle_since.is_some_and(|since| since.elapsed() >= QUIET);
            // A relay thread that is too busy to answer has streams to finish.
            if self.relay.is_busy(is_quiet).unwrap_or(true) {
                idle_since = None;
            } else if is_quiet {
                break;
            } else {
                idle_since.get_or_insert_with(Instant::now);
            }
            if start.elapsed() >= MAX_DRAIN {
                warn!("the streams that are still open an hour after the upgrade are cut");
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn answer_sync(&mut self, request: &SyncRequest) -> Result<SyncReply> {
        // Requests that have queued up may come in any order.
        if request.sent_at > self.drain_mut()?.followed_at {
            self.follow_bans(request)?;
            self.follow_reload(request)?;
            let drain = self.drain_mut()?;
            drain.followed_at = request.sent_at;
            drain.acknowledged = request.acknowledged;
        }
        let open = self.open_streams()?;
        let sent_at = monotonic_nanos();
        let process = DrainingProcess {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            revision: self.shared.host.policy().revision().to_owned(),
            open_streams: open.streams,
            holds: open.holds,
            reachable: true,
            detail: self.drain_mut()?.reload_failure.clone(),
        };
        Ok(SyncReply {
            sent_at,
            process: Some(process),
            bans: self.offer_bans(sent_at)?,
            counts: self.shared.audit.metrics.by_process(),
            events: open.events,
            held_seconds: open.held_seconds,
        })
    }

    /// Takes the daemon's bans. One that the daemon has known of and no longer lists is lifted.
    fn follow_bans(&mut self, request: &SyncRequest) -> Result<()> {
        let host = self.shared.host.clone();
        let drain = self.drain_mut()?;
        let now = Instant::now();
        let mut listed = HashSet::new();
        for (offender, end) in request.bans.iter().flat_map(decode_ban) {
            host.ban(offender.clone(), end);
            drain.offered_at.insert(offender.clone(), 0);
            listed.insert(offender);
        }
        let is_lifted = |offender: &Offender, offered_at: &mut u64| {
            *offered_at <= request.acknowledged && !listed.contains(offender)
        };
        for (offender, _) in drain.offered_at.extract_if(is_lifted) {
            host.pardon(&offender, now);
        }
        if request.banned_at > drain.banned_at {
            self.end_banned_streams()?;
            self.drain_mut()?.banned_at = request.banned_at;
        }
        Ok(())
    }

    fn follow_reload(&mut self, request: &SyncRequest) -> Result<()> {
        if request.reloaded_at <= self.drain_mut()?.reloaded_at {
            return Ok(());
        }
        let result = self.reload();
        self.shared.audit.action("reload", None, &result);
        let drain = self.drain_mut()?;
        drain.reloaded_at = request.reloaded_at;
        // Only the outermost cause is passed on, since the others may quote the policy.
        drain.reload_failure = result.err().map(|error| error.to_string()).unwrap_or_default();
        Ok(())
    }

    /// Returns the bans that the daemon has not listed. They are offered until it acknowledges them.
    fn offer_bans(&mut self, sent_at: u64) -> Result<Vec<Ban>> {
        let bans = self.shared.host.bans(Instant::now());
        let drain = self.drain_mut()?;
        let mut offered = Vec::new();
        for (offender, end) in bans {
            if *drain.offered_at.entry(offender.clone()).or_insert(sent_at) > 0 {
                offered.push(encode_ban(&offender, end));
            }
        }
        Ok(offered)
    }

    fn drain_mut(&mut self) -> Result<&mut Drain> {
        self.drain.as_mut().context("it has not handed over")
    }
}

const QUIET: Duration = Duration::from_secs(2);
const MAX_DRAIN: Duration = Duration::from_secs(3600);
/// Nobody waits for a draining process, so it gives syslog longer than a stop does.
const SYSLOG_TIMEOUT: Duration = Duration::from_secs(5);
const LAST_SYNC_TIMEOUT: Duration = Duration::from_secs(10);
