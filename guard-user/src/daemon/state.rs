//! What a daemon leaves in its state folder for the next one.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use anyhow::{Context, Result};
use jiff::Timestamp;
use log::{info, warn};
use serde::{Deserialize, Serialize};

use super::handover::Inheritance;
use super::pods::KnownPods;

/// A folder that this daemon alone controls.
pub(super) struct State {
    pub(super) folder: PathBuf,
    /// Its time is when a daemon was last seen alive.
    lock: Arc<File>,
    /// What the last daemon has left.
    pub(super) saved: Saved,
    /// A thread does the writing, so that a stalled disk holds up neither commands nor metrics.
    saves: mpsc::Sender<Save>,
    /// It is disconnected once the latest save has ended.
    latest_save: mpsc::Receiver<()>,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(super) struct Saved {
    /// Whether a daemon has guarded ports in place.
    pub(super) has_guarded: bool,
    /// The host's ports that must stay shut, even if the policy cannot be read any more.
    pub(super) shut_ports: Vec<u16>,
    /// The same for the ports that are followed into other namespaces.
    pub(super) gated_ports: Vec<u16>,
    /// With these, pods stay guarded through a restart while the API server is away.
    pub(super) pods: KnownPods,
    /// Each caller comes with the end of its ban, in seconds since 1970.
    pub(super) bans: Vec<(String, i64)>,
}

struct Save {
    saved: Saved,
    lock: Arc<File>,
    _done: mpsc::Sender<()>,
}

impl State {
    /// Returns `None` if another daemon has the folder.
    pub(super) fn claim(folder: &Path, inheritance: &mut Inheritance) -> Result<Option<Self>> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o750).create(folder)?;
            File::options().append(true).create(true).mode(0o600).open(folder.join(LOCK))
        };
        let lock = inheritance.take(LOCK).pop().map(File::from).map_or_else(open, Ok);
        let lock =
            lock.with_context(|| format!("cannot write the audit log in {}", folder.display()))?;
        if lock.try_lock().is_err() {
            return Ok(None);
        }
        let path = folder.join(SAVED);
        let saved: Saved =
            serde_json::from_slice(&fs::read(&path).unwrap_or_default()).unwrap_or_default();
        let on_disk = saved.clone();
        let (saves, queue) = mpsc::channel();
        thread::Builder::new()
            .name("state".into())
            .spawn(move || keep_saved(&path, on_disk, &queue))?;
        let latest_save = mpsc::channel().1;
        Ok(Some(Self {
            folder: folder.to_owned(),
            lock: Arc::new(lock),
            saved,
            saves,
            latest_save,
        }))
    }

    pub(super) fn last_alive(&self) -> Option<Timestamp> {
        self.lock.metadata().ok()?.modified().ok()?.try_into().ok()
    }

    /// Also marks the daemon as alive. It waits up to `timeout` for the disk. What could not be
    /// written, or met a save that was still under way, is made up for by the next call.
    pub(super) fn save(&mut self, saved: Saved, timeout: Duration) {
        if self.latest_save.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
            return;
        }
        let (done, ended) = mpsc::channel();
        let _thread_is_gone = self.saves.send(Save { saved, lock: self.lock.clone(), _done: done });
        let _either_way = ended.recv_timeout(timeout);
        self.latest_save = ended;
    }

    pub(super) fn handover_fds(&self) -> (String, BorrowedFd<'_>) {
        (LOCK.to_owned(), self.lock.as_fd())
    }
}

fn keep_saved(path: &Path, mut on_disk: Saved, saves: &mpsc::Receiver<Save>) {
    let mut has_failed = false;
    for save in saves {
        let _a_longer_gap_is_reported = save.lock.set_modified(SystemTime::now());
        if save.saved == on_disk {
            continue;
        }
        let written = write(path, &save.saved);
        match &written {
            Err(error) if !has_failed => warn!("cannot write {}: {error}", path.display()),
            Ok(()) if has_failed => info!("{} has been saved after all", path.display()),
            _ => {}
        }
        has_failed = written.is_err();
        if !has_failed {
            on_disk = save.saved;
        }
    }
}

fn write(path: &Path, saved: &Saved) -> io::Result<()> {
    let partial = path.with_added_extension("new");
    fs::write(&partial, serde_json::to_vec(saved)?)?;
    File::open(&partial)?.sync_data()?;
    fs::rename(&partial, path)
}

/// How long a command, an upgrade or a stop waits for the disk.
pub(super) const SAVE_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK: &str = "daemon.lock";
const SAVED: &str = "daemon.json";
