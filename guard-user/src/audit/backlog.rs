//! Bounds the records that wait for the disk, and decides when `when_full = "refuse"` refuses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use guard_engine::Host;
use log::{error, info};
use parking_lot::Mutex;

use super::MAX_WAITING;

pub(super) struct Backlog {
    host: Arc<Host>,
    /// The records that have been taken, and have been neither written nor given up.
    waiting: AtomicUsize,
    refuses: AtomicBool,
    /// A relay thread takes this lock only when the backlog has just become full.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When the writer began the disk's work that it is still at.
    busy_since: Option<Instant>,
    has_failed: bool,
    is_stalled: bool,
}

impl Backlog {
    pub(super) fn new(host: Arc<Host>) -> Self {
        Self { host, waiting: 0.into(), refuses: false.into(), state: Mutex::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Returns whether there is room for one more record. While requests are refused, the second
    /// half of the room is kept from the refusals, for the replies that are still under way.
    pub(super) fn reserve(&self, is_essential: bool) -> bool {
        let is_kept = !is_essential && self.refuses.load(Relaxed);
        let room = if is_kept { HIGH_WATER } else { MAX_WAITING };
        let grow = |waiting| (waiting < room).then_some(waiting + 1);
        let before = self.waiting.fetch_update(Relaxed, Relaxed, grow);
        if before == Ok(HIGH_WATER - 1) {
            self.review();
        }
        before.is_ok()
    }

    pub(super) fn release(&self, records: usize) {
        self.waiting.fetch_sub(records, Relaxed);
    }

    /// Runs work that a disk may hold up for any time.
    pub(super) fn watch<T>(&self, work: impl FnOnce() -> T) -> T {
        self.state.lock().busy_since = Some(Instant::now());
        let result = work();
        self.state.lock().busy_since = None;
        result
    }

    /// Returns whether the write before had failed.
    pub(super) fn set_failed(&self, has_failed: bool) -> bool {
        std::mem::replace(&mut self.state.lock().has_failed, has_failed)
    }

    pub(super) fn review(&self) {
        let mut state = self.state.lock();
        let is_stalled = state.busy_since.is_some_and(|since| since.elapsed() > STALL_TIMEOUT);
        if is_stalled && !state.is_stalled {
            error!("the audit log's writer has stalled");
        } else if state.is_stalled && !is_stalled {
            info!("the audit log's writer goes on");
        }
        state.is_stalled = is_stalled;
        let is_full = state.has_failed || is_stalled || self.len() >= HIGH_WATER;
        let refuses = is_full && self.host.policy().service().audit.refuses_when_full;
        self.refuses.store(refuses, Relaxed);
        self.host.set_unrecorded(refuses);
    }
}

const HIGH_WATER: usize = MAX_WAITING / 2;
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
