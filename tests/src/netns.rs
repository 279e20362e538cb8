//! Throwaway network namespaces. They have no name, and end with the test.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};

use crate::cannot_run;

pub struct Namespace(File);

/// An inference host and a remote client, joined by a veth pair whose ends are both `eth0`.
pub struct Network {
    pub host: Namespace,
    pub remote: Namespace,
}

impl Network {
    pub const HOST_V4: &str = "192.0.2.1";
    pub const HOST_V6: &str = "[2001:db8::1]";
    pub const REMOTE_V4: &str = "192.0.2.2";
    pub const REMOTE_V6: &str = "2001:db8::2";

    /// Makes the namespaces. Without root, it says that the test cannot run and returns `None`.
    pub fn new() -> Option<Self> {
        if !has_root() {
            return None;
        }
        let network = Self { host: Namespace::new(), remote: Namespace::new() };
        network.wire();
        Some(network)
    }

    pub fn wire(&self) {
        let Self { host, remote } = self;
        host.run(&format!("ip link add eth0 type veth peer name eth0 netns {}", remote.path()));
        for (namespace, number) in [(host, 1), (remote, 2)] {
            namespace.run(&format!("ip address add 192.0.2.{number}/24 dev eth0"));
            namespace.run(&format!("ip address add 2001:db8::{number}/64 dev eth0 nodad"));
            namespace.run("ip link set eth0 up");
        }
    }
}

pub fn has_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        cannot_run("it needs root");
    }
    is_root
}

impl Namespace {
    pub fn new() -> Self {
        let made = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let namespace = Self(made.join().unwrap());
        namespace.run("ip link set lo up");
        namespace
    }

    /// Sockets, threads and processes that `work` makes belong to this namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            inside.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Runs a command whose words are separated by spaces, and returns what it printed.
    pub fn run(&self, command: &str) -> String {
        let words: Vec<_> = command.split(' ').collect();
        let output = self.enter(|| Command::new(words[0]).args(&words[1..]).output().unwrap());
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

impl Default for Namespace {
    fn default() -> Self {
        Self::new()
    }
}
