//! The host's processes, and what `/proc` tells of them.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use super::Namespace;

/// A process that ends while it is looked at has no names.
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) namespace: u64,
}

impl Process {
    /// Lists those that the daemon may look at.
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
        if namespace.id == self.namespace { Ok(namespace) } else { Err(ErrorKind::NotFound.into()) }
    }

    /// Returns what it runs: the program and, for Python, the script or the package.
    pub(crate) fn names(&self) -> Vec<String> {
        names(&self.read("cmdline"))
    }

    pub(crate) fn has_argument(&self, wanted: &str) -> bool {
        self.read("cmdline").split('\0').any(|word| word == wanted)
    }

    pub(crate) fn parent(&self) -> Option<u32> {
        // The name before the parenthesis may have spaces.
        self.read("stat").rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    }

    /// Returns the inodes of the sockets that it has open.
    pub(crate) fn sockets(&self) -> Vec<u64> {
        let inode = |file: fs::DirEntry| {
            let target = fs::read_link(file.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        };
        let files = fs::read_dir(format!("/proc/{}/fd", self.pid));
        files.into_iter().flatten().flatten().filter_map(inode).collect()
    }

    fn read(&self, file: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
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
