//! Sockets that pass from one daemon to the next: through systemd's store after a crash or a
//! restart, and from hand to hand in an upgrade.
//!
//! In an upgrade the old daemon starts the new one, or a new container's daemon calls the old one
//! on a socket in the state folder. The old one sends the listeners, and then:
//!
//! 1. the new one loads everything, and says that it is ready;
//! 2. the old one stops accepting, so that connections queue;
//! 3. the new one attaches its steering;
//! 4. the old one detaches its own, and from then on only finishes its streams;
//! 5. the new one accepts, and says that it is up.
//!
//! If the new one fails before step 4, the old one goes on.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sd_notify::NotifyState;
use socket2::{Domain, Socket, Type};

use crate::control::socket;

#[derive(Default)]
pub(crate) struct Inheritance {
    files: HashMap<String, Vec<OwnedFd>>,
    pub(super) predecessor: Option<Peer>,
}

/// The other daemon of an upgrade.
pub(super) struct Peer(Socket);

impl Inheritance {
    /// Call it before the process opens any file. A second call fails.
    #[allow(unsafe_code)]
    pub(crate) fn receive() -> Result<Self> {
        static IS_RECEIVED: AtomicBool = AtomicBool::new(false);
        ensure!(!IS_RECEIVED.swap(true, Ordering::Relaxed), "the inherited files have an owner");
        let mut inheritance = Self::default();
        for (descriptor, name) in sd_notify::listen_fds_with_names()? {
            // SAFETY: systemd has opened it for this very process, and the flag above lets only
            // one call take it.
            let file = unsafe { OwnedFd::from_raw_fd(descriptor) };
            inheritance.files.entry(name).or_default().push(file);
        }
        // A restart by systemd does not bring the variable.
        if std::env::var_os(SUCCEEDS).is_some() {
            inheritance.receive_from(Peer(io::stdout().as_fd().try_clone_to_owned()?.into()))?;
        }
        Ok(inheritance)
    }

    /// Asks the daemon of this state folder to hand over, if one runs.
    pub(super) fn ask_running_daemon(&mut self, state: &Path) -> Result<()> {
        if self.predecessor.is_some() {
            return Ok(());
        }
        let Ok(socket) = socket::connect(&socket::handover(state), Type::SEQPACKET) else {
            return Ok(());
        };
        socket.set_read_timeout(Some(Duration::from_secs(STEP_SECONDS)))?;
        self.receive_from(Peer(socket)).context("the running daemon does not hand over")
    }

    fn receive_from(&mut self, peer: Peer) -> Result<()> {
        loop {
            let mut name = [0; 64];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let length = recvmsg(
                &peer.0,
                &mut [IoSliceMut::new(&mut name)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?
            .bytes;
            let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else {
                self.predecessor = Some(peer);
                return Ok(());
            };
            self.files
                .entry(String::from_utf8_lossy(&name[..length]).into())
                .or_default()
                .extend(files);
        }
    }

    pub(super) fn take(&mut self, name: &str) -> Vec<OwnedFd> {
        self.files.remove(name).unwrap_or_default()
    }

    /// Each file comes with the rest of its name.
    pub(super) fn take_prefixed(&mut self, prefix: &str) -> Vec<(String, OwnedFd)> {
        let mut taken = Vec::new();
        for (name, files) in self.files.extract_if(|name, _| name.starts_with(prefix)) {
            taken.extend(files.into_iter().map(|file| (name[prefix.len()..].to_owned(), file)));
        }
        taken
    }

    pub(super) fn listeners(&mut self, name: &str) -> Vec<Arc<Socket>> {
        self.take(name).into_iter().map(|file| Arc::new(file.into())).collect()
    }

    /// A listener that nobody has taken would keep its namespace alive.
    pub(super) fn decline_the_rest(&mut self) {
        for (name, _) in self.files.drain() {
            unstore(&name);
        }
    }
}

impl Peer {
    /// Starts `program` with this process's arguments. A shell stands in between and leaves, so
    /// that the new daemon becomes systemd's child and its death is noticed.
    pub(super) fn start(program: &Path) -> Result<Self> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", r#""$0" "$@" &"#])
            .arg(program)
            .args(std::env::args_os().skip(1))
            .env(SUCCEEDS, "1")
            // Names of descriptors that it does not get would be an error there.
            .env_remove("LISTEN_FDNAMES");
        ensure!(
            shell.stdout(OwnedFd::from(theirs)).status()?.success(),
            "cannot start {}",
            program.display()
        );
        Ok(Self(ours))
    }

    /// Opens the socket on which a new container's daemon calls.
    pub(super) fn listen(state: &Path) -> Result<Socket> {
        socket::bind(&socket::handover(state), Type::SEQPACKET, 0o600)
    }

    pub(super) fn accept(listener: &Socket) -> Option<Self> {
        listener.accept().ok().map(|(socket, _)| Self(socket))
    }

    pub(super) fn send(&self, files: &[(String, BorrowedFd<'_>)]) -> Result<()> {
        self.0.set_write_timeout(Some(Duration::from_secs(10)))?;
        for (name, file) in files {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(std::slice::from_ref(file)));
            sendmsg(&self.0, &[IoSlice::new(name.as_bytes())], &mut control, SendFlags::NOSIGNAL)
                .context(FAILED)?;
        }
        Ok(())
    }

    /// Says that this side has done its step. Every such message is its sender's process id.
    pub(super) fn tell(&self) -> Result<()> {
        self.0
            .send_with_flags(&std::process::id().to_ne_bytes(), libc::MSG_NOSIGNAL)
            .context(FAILED)
            .map(drop)
    }

    /// Tells, and waits for the other side's step.
    pub(super) fn exchange(&self) -> Result<u32> {
        self.tell()?;
        self.0.set_read_timeout(Some(Duration::from_secs(1)))?;
        for _ in 0..STEP_SECONDS {
            let mut pid = [0; 4];
            match (&self.0).read(&mut pid) {
                Ok(4) => return Ok(u32::from_ne_bytes(pid)),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    notify(NotifyState::Watchdog);
                }
                _ => break,
            }
        }
        bail!(FAILED)
    }
}

/// Opens a handle that cannot come to mean another process.
pub(super) fn process(pid: u32) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()
}

/// Does nothing without systemd.
pub(super) fn notify(state: NotifyState<'_>) {
    let _nobody_listens = sd_notify::notify(&[state]);
}

/// Leaves the listeners with systemd, so that connections queue on them while no daemon runs.
pub(super) fn store(name: &str, listeners: &[Arc<Socket>]) {
    let files: Vec<_> = listeners.iter().map(|listener| listener.as_fd()).collect();
    let _nobody_listens =
        sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(name)], &files);
}

pub(super) fn unstore(name: &str) {
    let _nobody_listens =
        sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
}

const STEP_SECONDS: u64 = 120;
const SUCCEEDS: &str = "STREAMGUARD_SUCCEEDS";
const FAILED: &str = "the other daemon has failed; the log says why";

#[cfg(test)]
mod tests {
    #[test]
    fn inherited_files_are_taken_only_once() {
        assert!(super::Inheritance::receive().is_ok());
        assert!(super::Inheritance::receive().is_err());
    }
}
