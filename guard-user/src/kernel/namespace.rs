//! Network namespaces.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use nix::sched::{CloneFlags, setns};

/// A network namespace. It stays alive for as long as this is held.
#[derive(Clone)]
pub(crate) struct Namespace {
    pub(crate) id: u64,
    pub(super) file: Arc<File>,
    /// The daemon's namespace, if that is another.
    home: Option<Arc<File>>,
}

impl Namespace {
    /// Opens the namespace of this thread.
    pub(crate) fn current() -> io::Result<Self> {
        let file = File::open("/proc/thread-self/ns/net")?;
        Ok(Self { id: file.metadata()?.ino(), file: Arc::new(file), home: None })
    }

    pub(crate) fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = File::open(path)?;
        let current = Self::current()?;
        let id = file.metadata()?.ino();
        Ok(if id == current.id {
            current
        } else {
            Self { id, file: Arc::new(file), home: Some(current.file) }
        })
    }

    pub(crate) fn is_current(&self) -> bool {
        self.home.is_none()
    }

    /// The sockets that `work` makes belong to this namespace, and it sees this one's interfaces.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        struct Return<'a>(&'a File);
        impl Drop for Return<'_> {
            fn drop(&mut self) {
                // A thread that stayed would dial a container's server for the host's clients.
                if setns(self.0, CloneFlags::CLONE_NEWNET).is_err() {
                    std::process::abort();
                }
            }
        }
        let Some(home) = &self.home else { return Ok(work()) };
        setns(&*self.file, CloneFlags::CLONE_NEWNET)?;
        let _return = Return(home);
        Ok(work())
    }
}
