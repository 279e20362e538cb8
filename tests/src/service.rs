//! A state folder that outlives its daemons, and the CLI on it.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::Value;
use tempfile::TempDir;

use crate::eventually;
use crate::guard::{Guard, binary};

pub struct Service {
    folder: TempDir,
    /// They are no children of the test.
    successors: Vec<std::os::fd::OwnedFd>,
}

impl Service {
    pub fn new(policy: &str) -> Self {
        let service = Self { folder: tempfile::tempdir().unwrap(), successors: Vec::new() };
        service.set_policy(policy);
        service
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn set_policy(&self, policy: &str) {
        std::fs::write(
            self.path("policy.toml"),
            format!("metrics.listen = '127.0.0.1:0'\n{policy}"),
        )
        .unwrap();
    }

    /// Builds a `run` or `proxy` command from words that are separated by spaces.
    pub fn daemon(&self, words: &str) -> Command {
        let mut command = self.command(words);
        command.arg("--policy").arg(self.path("policy.toml"));
        command
    }

    pub fn start(&self, words: &str) -> Guard {
        Guard::launch(&mut self.daemon(words), tempfile::tempdir().unwrap())
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(binary("guard"));
        command.args(words.split(' ')).arg("--state-dir").arg(self.path("state"));
        command
    }

    /// Returns the exit code, and all that it has printed.
    pub fn cli(&self, words: &str) -> (i32, String) {
        let output = self.command(words).output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        let (code, output) = self.cli(words);
        assert_eq!(code, 0, "{words}: {output}");
        output
    }

    /// Returns one value for each line.
    pub fn json(&self, words: &str) -> Vec<Value> {
        self.cli(&format!("{words} --json"))
            .1
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// Returns each port's state, with spaces between.
    pub fn states(&self) -> String {
        let status = self.json("status").remove(0);
        status["ports"]
            .as_array()
            .unwrap()
            .iter()
            .map(|port| port["state"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn wait_for_record(&self, text: &str) {
        eventually(&format!("the audit log has {text:?}"), || {
            self.cli("audit --json").1.contains(text)
        });
    }

    pub fn upgrade(&mut self) {
        let pid: i32 = self.ok("upgrade").split(' ').nth(1).unwrap().parse().unwrap();
        self.successors.push(pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap());
        assert_eq!(self.json("status")[0]["pid"], pid);
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        for successor in &self.successors {
            let _has_left = pidfd_send_signal(successor, Signal::KILL);
        }
        for _ in 0..200 {
            if !self.cli("detach").1.contains("the daemon runs") {
                break;
            }
        }
    }
}
