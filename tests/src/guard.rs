//! The daemon as a child process.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::TempDir;

use crate::{PATIENCE, eventually};

/// Runs `test` once for each driver, side by side.
pub fn on_both_drivers(test: impl Fn(&str) + Sync) {
    thread::scope(|scope| {
        for driver in ["io-uring", "tokio"] {
            let test = &test;
            let name = format!("{} on {driver}", thread::current().name().unwrap_or_default());
            thread::Builder::new().name(name).spawn_scoped(scope, move || test(driver)).unwrap();
        }
    });
}

/// A child that is killed when its test ends.
pub struct Process(pub Child);

impl Process {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
        if signal == Signal::STOP {
            // Returns once every thread has stopped.
            waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A server that leads a group of its own has children, such as Ollama's runner.
        let _ = rustix::process::kill_process_group(self.pid(), Signal::KILL);
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Guard {
    pub process: Process,
    log: Arc<Mutex<String>>,
    folder: TempDir,
}

impl Guard {
    pub fn proxy(driver: &str, policy: &str, upstream: SocketAddr) -> Self {
        Self::start(Self::proxy_command("guard", upstream).args(["--driver", driver]), policy)
    }

    pub fn proxy_command(program: &str, upstream: SocketAddr) -> Command {
        let mut command = Command::new(binary(program));
        command.args(["proxy", "--listen", "127.0.0.1:0", "--upstream", &upstream.to_string()]);
        command
    }

    /// Use this only from inside a namespace that the test has made.
    pub fn run_command(driver: &str, port: u16) -> Command {
        let mut command = Command::new(binary("guard"));
        command.args(["run", "--driver", driver, "--protect", &port.to_string()]);
        command
    }

    /// Returns once the daemon says that it is ready.
    pub fn start(command: &mut Command, policy: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy.toml");
        std::fs::write(&path, policy).unwrap();
        command.arg("--policy").arg(path).arg("--state-dir").arg(folder.path());
        Self::launch(command, folder)
    }

    /// Starts any program that says `ready: `, such as a sidecar.
    pub fn launch(command: &mut Command, folder: TempDir) -> Self {
        let mut process = Process(command.stderr(Stdio::piped()).spawn().unwrap());
        let log = Arc::new(Mutex::new(String::new()));
        let stderr = process.0.stderr.take().unwrap();
        let lines = log.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(stderr).lines().map_while(Result::ok) {
                *lines.lock().unwrap() += &format!("{line}\n");
            }
        });
        let guard = Self { process, log, folder };
        let start = Instant::now();
        while !guard.log().contains("ready: ") {
            assert!(
                !reader.is_finished() && start.elapsed() < 30 * PATIENCE,
                "{command:?} did not start"
            );
            thread::sleep(Duration::from_millis(5));
        }
        guard
    }

    /// Where a proxy listens.
    pub fn address(&self) -> SocketAddr {
        self.log()
            .split("listening on ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// The folder holds its state and its `policy.toml`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// Whether it has ended by itself, which it must do with success.
    pub fn has_exited(&mut self) -> bool {
        let Some(status) = self.process.0.try_wait().unwrap() else { return false };
        assert!(status.success(), "{status}");
        true
    }

    /// Stops it as systemd would, and returns its log.
    pub fn stop(mut self) -> String {
        self.process.signal(Signal::TERM);
        assert!(self.process.0.wait().unwrap().success());
        self.wait_for_log("stopping");
        self.log()
    }

    /// Other descriptors come and go, as those of the audit log.
    pub fn tcp_sockets(&self) -> usize {
        let is_tcp = |entry: &std::fs::DirEntry| {
            let mut name = [0; 32];
            rustix::fs::getxattr(entry.path(), "system.sockprotoname", &mut name[..]).is_ok()
                && name.starts_with(b"TCP")
        };
        let entries = std::fs::read_dir(format!("/proc/{}/fd", self.process.0.id())).unwrap();
        entries.flatten().filter(is_tcp).count()
    }

    /// Reads a size such as `VmHWM`, the most memory that it has had, from `/proc`.
    pub fn mebibytes(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.0.id()));
        let status = status.unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap().trim().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.process.0.id())).unwrap().count()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the guard's log:\n{}", self.log());
        }
    }
}

/// Returns the same command under a limit such as `nofile=100`.
pub fn limited(limit: &str, command: &Command) -> Command {
    let mut outer = Command::new("prlimit");
    outer.arg(format!("--{limit}")).arg(command.get_program()).args(command.get_args());
    outer
}

/// Finds one of this package's binaries, which lie one folder above the tests.
pub fn binary(name: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap();
    program.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().join(name)
}
