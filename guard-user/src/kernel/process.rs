//! The host's processes, and what `/proc` tells of them.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use super::Namespace;

/// A process that ends while it is looked at has no names and is in no pod.
pub(crate) struct Process {
    pub(crate) pid: u32,
    /// It is `None` if the daemon may not look, as AppArmor can decide.
    pub(crate) namespace: Option<u64>,
}

impl Process {
    pub(crate) fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for entry in fs::read_dir("/proc")? {
            let entry = entry?;
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            match fs::metadata(entry.path().join("ns/net")) {
                Err(error) if has_ended(&error) => {}
                found => all.push(Self { pid, namespace: found.ok().map(|file| file.ino()) }),
            }
        }
        Ok(all)
    }

    /// Returns `None` if it has ended or moved, or its number has gone to another.
    pub(crate) fn open_namespace(&self) -> io::Result<Option<Namespace>> {
        match Namespace::open(format!("/proc/{}/ns/net", self.pid)) {
            Err(error) if has_ended(&error) => Ok(None),
            opened => Ok(Some(opened?).filter(|namespace| Some(namespace.id) == self.namespace)),
        }
    }

    /// Returns what it runs: the program and, for Python, the script or the package.
    pub(crate) fn names(&self) -> io::Result<Vec<String>> {
        Ok(names(&self.read("cmdline")?))
    }

    pub(crate) fn has_argument(&self, wanted: &str) -> bool {
        self.read("cmdline").is_ok_and(|line| line.split('\0').any(|word| word == wanted))
    }

    /// Returns the UID of the Kubernetes pod that it belongs to.
    pub(crate) fn pod(&self) -> io::Result<Option<String>> {
        Ok(pod(&self.read("cgroup")?))
    }

    pub(crate) fn parent(&self) -> Option<u32> {
        // The name before the parenthesis may have spaces.
        self.read("stat").ok()?.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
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

    fn read(&self, file: &str) -> io::Result<String> {
        match fs::read(format!("/proc/{}/{file}", self.pid)) {
            Err(error) if has_ended(&error) => Ok(String::new()),
            bytes => Ok(String::from_utf8_lossy(&bytes?).into_owned()),
        }
    }
}

fn has_ended(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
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

/// The kubelet names a pod's cgroup by its UID, with underscores for hyphens under systemd.
fn pod(cgroups: &str) -> Option<String> {
    cgroups.split(['/', '\n', ':']).find_map(|name| {
        let uid = name.rsplit_once("pod")?.1.trim_end_matches(".slice").replace('_', "-");
        let is_uid = uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        (is_uid && uid.len() >= 32).then_some(uid)
    })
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

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        let uid = "0b5e7a52-1c3d-4e6f-8a9b-0c1d2e3f4a5b";
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for cgroups in [
            format!("0::/kubepods/besteffort/pod{uid}/77ab\n"),
            format!("0::/kubepods.slice/kubepods-burstable.slice/{slice}/crio-77ab.scope\n"),
            format!("0::/../../{slice}/cri-containerd-77ab.scope\n"),
            format!("4:memory:/system.slice/{slice}:cri-containerd:77ab\n0::/\n"),
        ] {
            assert_eq!(super::pod(&cgroups).as_deref(), Some(uid), "{cgroups}");
        }
        let podman = format!("0::/machine.slice/libpod-{}.scope\n", "ab".repeat(32));
        assert_eq!([super::pod(&podman), super::pod("0::/kubepods\n")], [None, None]);
    }
}
