//! What stands between the load's clients and its server.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::peers::Setting;

#[derive(Clone)]
pub(super) enum Kind {
    Direct,
    Bare,
    Nginx(PathBuf),
    NginxHttp2(PathBuf),
    Haproxy(PathBuf),
    LiteLlm(PathBuf),
    Guard { binary: PathBuf, is_in_place: bool, flags: &'static str, policy: String },
}

pub(super) struct Contender {
    pub(super) address: SocketAddr,
    /// It needs milliseconds for an event.
    pub(super) is_slow: bool,
    process: Option<Process>,
    _folder: TempDir,
}

pub(super) const TWO_THREADS: &str = "--threads=2";

/// It is ended when it is dropped.
pub(super) struct Process(Child);

impl Kind {
    pub(super) fn threads(&self) -> usize {
        if matches!(self, Self::Guard { flags: TWO_THREADS, .. }) { 2 } else { 1 }
    }
}

impl Contender {
    pub(super) fn start(kind: &Kind, server: SocketAddr) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let free = TcpListener::bind((server.ip(), 0))?.local_addr()?;
        let mut address = free;
        let setting = Setting { folder: folder.path(), listen: free, server };
        let mut command = match kind {
            Kind::Direct => {
                return Ok(Self {
                    address: server,
                    is_slow: false,
                    process: None,
                    _folder: folder,
                });
            }
            Kind::Bare => {
                let mut command = Command::new(std::env::current_exe()?);
                command.args(["bench", "relay", &free.to_string(), &server.to_string()]);
                command
            }
            Kind::Nginx(binary) => setting.nginx(binary, false)?,
            Kind::NginxHttp2(binary) => setting.nginx(binary, true)?,
            Kind::Haproxy(binary) => setting.haproxy(binary)?,
            Kind::LiteLlm(binary) => setting.litellm(binary)?,
            Kind::Guard { binary, is_in_place, flags, policy } => {
                let mode = if *is_in_place {
                    address = server;
                    format!("run --protect {}", server.port())
                } else {
                    format!("proxy --listen {free} --upstream {server}")
                };
                fs::write(folder.path().join("policy.toml"), policy)?;
                let mut command = Command::new(binary);
                command.args(mode.split(' ')).args(flags.split(' '));
                command.args((kind.threads() == 1).then_some("--threads=1"));
                command.args(["--policy", "policy.toml", "--state-dir"]).arg(folder.path());
                command.current_dir(folder.path());
                command
            }
        };
        let path = folder.path().join("log");
        let output = File::create(&path)?;
        let log = || fs::read_to_string(&path);
        let process = Process::start(command.stdout(output.try_clone()?).stderr(output))?;
        match kind {
            Kind::Guard { .. } => await_that(|| Ok(log()?.contains("ready: "))),
            _ => await_port(address),
        }
        .with_context(|| format!("{command:?} did not start: {}", log().unwrap_or_default()))?;
        let is_slow = matches!(kind, Kind::LiteLlm(_));
        Ok(Self { address, is_slow, process: Some(process), _folder: folder })
    }

    /// Time on the CPU so far, in user space and the kernel, over all threads.
    pub(super) fn cpu(&self) -> Result<Duration> {
        Ok(self.cpu_by_thread()?.into_iter().sum())
    }

    pub(super) fn cpu_by_thread(&self) -> Result<Vec<Duration>> {
        let Some(process) = &self.process else { return Ok(Vec::new()) };
        let mut times = Vec::new();
        for task in fs::read_dir(format!("/proc/{}/task", process.id()))? {
            let figures = fs::read_to_string(task?.path().join("schedstat"))?;
            let nanoseconds = figures.split(' ').next().context("empty schedstat")?;
            times.push(Duration::from_nanos(nanoseconds.parse()?));
        }
        Ok(times)
    }

    /// Resident KiB that are not files' pages.
    pub(super) fn memory(&self) -> Result<u64> {
        let Some(process) = &self.process else { return Ok(0) };
        let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
        let figure = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        Ok(figure.context("no RssAnon")?.parse()?)
    }
}

impl Process {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn()?))
    }

    pub(super) fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A guard that counts its branches writes them only if it ends by itself.
        let _already_gone = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let start = Instant::now();
        while matches!(self.0.try_wait(), Ok(None)) && start.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _already_gone = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// It opens no connection, which a relay would pass on.
pub(super) fn await_port(address: SocketAddr) -> Result<()> {
    let port = format!(":{:04X}", address.port());
    await_that(|| {
        let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
        let sockets = table("tcp")? + &table("tcp6").unwrap_or_default();
        Ok(sockets.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&port))
        }))
    })
}

pub(super) fn await_that(is_so: impl Fn() -> Result<bool>) -> Result<()> {
    for _ in 0..4500 {
        if is_so()? {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("waited for 90 seconds")
}
