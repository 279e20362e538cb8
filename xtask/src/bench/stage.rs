//! A server's port with a contender before it, each on its own core.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Paths;
use super::contender::{Contender, Kind};
use crate::shell::Run;
use crate::tools;

pub(super) struct Stage {
    pub(super) server: TcpListener,
    pub(super) contender: Contender,
    /// The clients are in this one.
    namespace: Namespace,
    cores: Cores,
}

/// How clients reach the host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wiring {
    Loopback,
    Veth,
}

/// Holds none without the right to make one.
pub(super) struct Namespace(Option<File>);

#[derive(Clone, Copy)]
pub(super) struct Cores {
    pub(super) contender: usize,
    pub(super) load: usize,
    allowed: CpuSet,
}

impl Stage {
    pub(super) fn new(kind: &Kind, wiring: Wiring, cores: Cores) -> Result<Self> {
        // A namespace each, so that one path's hooks cost the others nothing.
        let host = Namespace::new()?;
        let is_in_place = matches!(kind, Kind::Guard { is_in_place: true, .. });
        ensure!(host.0.is_some() || !is_in_place, "{NO_NAMESPACE}");
        let outside = (wiring == Wiring::Veth).then(|| host.wire_to_new()).transpose()?;
        let (server, contender) = host.within(|| {
            let server =
                TcpListener::bind((if outside.is_some() { HOST } else { "127.0.0.1" }, 0))?;
            // A child inherits the cores that its parent is pinned to.
            if kind.threads() > 1 { cores.unpin() } else { pin(cores.contender) }?;
            let contender = Contender::start(kind, server.local_addr()?)?;
            Ok((server, contender))
        })?;
        Ok(Self { server, contender, namespace: outside.unwrap_or(host), cores })
    }

    pub(super) fn all(paths: &Paths, wiring: Wiring, cores: Cores) -> Result<Vec<Self>> {
        paths.iter().map(|(name, kind)| Self::new(kind, wiring, cores).context(*name)).collect()
    }

    /// Runs the load, in the stage's namespace.
    pub(super) fn play<T>(&self, load: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        pin(self.cores.load)?;
        self.namespace.within(|| load(self))
    }
}

/// The figures of each path, by round. The first round only warms up.
pub(super) fn rounds<T>(
    paths: &Paths,
    turns: u32,
    cores: Cores,
    turn: impl Fn(&Stage) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let stages = Stage::all(paths, Wiring::Loopback, cores)?;
    let mut figures: Vec<_> = stages.iter().map(|_| Vec::new()).collect();
    for round in 0..=turns {
        for ((stage, figures), (name, _)) in stages.iter().zip(&mut figures).zip(paths) {
            figures.extend(Some(stage.play(&turn).context(*name)?).filter(|_| round > 0));
        }
    }
    Ok(figures)
}

impl Namespace {
    pub(super) fn new() -> Result<Self> {
        let home = File::open(CURRENT)?;
        match unshare(CloneFlags::CLONE_NEWNET) {
            Err(Errno::EPERM) => return Ok(Self(None)),
            result => result.context("cannot make a network namespace")?,
        }
        let new = Self(Some(File::open(CURRENT)?));
        setns(home, CloneFlags::CLONE_NEWNET)?;
        let ip = tools::system("ip", "iproute2")?;
        new.within(|| Command::new(ip).args(["link", "set", "lo", "up"]).run())?;
        Ok(new)
    }

    /// Makes another namespace, from which this one is reached as [`HOST`] over a veth.
    pub(super) fn wire_to_new(&self) -> Result<Self> {
        let ip = |arguments: &str| Command::new("ip").args(arguments.split(' ')).run();
        let outside = Self::new()?;
        let file = self.0.as_ref().context("a veth needs root")?.as_raw_fd();
        let peer = format!("/proc/{}/fd/{file}", std::process::id());
        outside.within(|| ip(&format!("link add wire type veth peer name wire netns {peer}")))?;
        for (namespace, address) in [(self, HOST), (&outside, "192.0.2.2")] {
            namespace.within(|| {
                ip(&format!("address add {address}/24 dev wire"))?;
                ip("link set wire up")
            })?;
        }
        Ok(outside)
    }

    pub(super) fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(namespace) = &self.0 else { return work() };
        let home = File::open(CURRENT)?;
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET)?;
        result
    }
}

impl Cores {
    pub(super) fn find() -> Result<Self> {
        let cores = Self::shared_if_need_be()?;
        ensure!(cores.contender != cores.load, "the benchmark needs two cores");
        Ok(cores)
    }

    pub(super) fn shared_if_need_be() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let contender = cores.next().context("no core is allowed")?;
        Ok(Self { contender, load: cores.next_back().unwrap_or(contender), allowed })
    }

    pub(super) fn unpin(&self) -> Result<()> {
        Ok(sched_setaffinity(None, &self.allowed)?)
    }
}

pub(super) fn pin(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

pub(super) const HOST: &str = "192.0.2.1";
const NO_NAMESPACE: &str = "guarding in place needs the right to make a network namespace";
const CURRENT: &str = "/proc/thread-self/ns/net";
