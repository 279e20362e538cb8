//! Network namespaces, and the processes in them.

use std::fs::{self, File};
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

/// A process that the daemon may look at.
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) namespace: u64,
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

impl Process {
    pub(crate) fn all() -> io::Result<Vec<Self>> {
        let process = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            Some(Self { pid, namespace: fs::metadata(entry.path().join("ns/net")).ok()?.ino() })
        };
        Ok(fs::read_dir("/proc")?.flatten().filter_map(process).collect())
    }

    /// Fails if it has ended, or its number has gone to another.
    pub(crate) fn open_namespace(&self) -> io::Result<Namespace> {
        let namespace = Namespace::open(format!("/proc/{}/ns/net", self.pid))?;
        if namespace.id == self.namespace {
            Ok(namespace)
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    /// Returns what it runs: the program and, for Python, the script or the package.
    pub(crate) fn names(&self) -> Vec<String> {
        names(&String::from_utf8_lossy(
            &fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default(),
        ))
    }
}

fn names(command_line: &str) -> Vec<String> {
    let base = |word: &str| word.rsplit('/').next().unwrap_or(word).to_lowercase();
    let mut words = command_line.split(['\0', ' ']);
    let mut names = Vec::from_iter(words.next().map(base));
    if names.first().is_some_and(|program| program.starts_with("python")) {
        let script = words.find(|word| !word.starts_with('-')).map(base).unwrap_or_default();
        names.extend([script.split('.').next().unwrap_or_default().to_owned(), script]);
    }
    names
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_server_is_known_however_it_was_started_and_an_editor_is_not() {
        for (command_line, is_vllm) in [
            ("/opt/venv/bin/vllm\0serve\0", true),
            ("/usr/bin/python3.12\0/usr/local/bin/vllm\0serve\0", true),
            ("python3\0-u\0-m\0vllm.entrypoints.openai.api_server\0", true),
            ("vim\0vllm\0", false),
            ("python3\0client.py\0vllm\0", false),
        ] {
            assert_eq!(
                super::names(command_line).contains(&"vllm".to_owned()),
                is_vllm,
                "{command_line}"
            );
        }
    }
}
