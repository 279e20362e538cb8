//! Loads the gate, which drops what comes for a listener until the daemon has released that.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, PerCpuArray, RingBuf};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, SockOps};

use super::hooks::program;
use super::{Pins, take, tcp, toggle_ports};

/// Once it is attached, the gate stays until its pin is removed.
pub(crate) struct Gate {
    programs: Ebpf,
    root_cgroup: File,
    ports: BTreeSet<u16>,
    /// These are the keys of `released_map`.
    released: HashSet<u64>,
    released_map: HashMap<MapData, u64, u8>,
    dropped: PerCpuArray<MapData, u64>,
    events: RingBuf<MapData>,
    is_attached: bool,
}

impl Gate {
    /// Among the pins, the gate stands for a namespace of this number.
    pub(crate) const PIN: u64 = 0;

    /// Loads everything, and attaches nothing yet.
    pub(crate) fn load() -> Result<Self> {
        ensure_on_host()?;
        let root_cgroup = CGROUP_ROOTS.into_iter().find(|path| is_root_cgroup(path)).context(
            "the host's cgroup v2 hierarchy is at neither /sys/fs/cgroup nor /run/streamguard/cgroup",
        )?;
        tcp::listeners().context("this kernel cannot list listeners; it lacks tcp_diag")?;
        let mut programs = Ebpf::load(aya::include_bytes_aligned!("gate.bpf.o"))
            .context("cannot load the gate's maps")?;
        program::<CgroupSkb>(&mut programs, GATE)?.load().context(REFUSED)?;
        program::<SockOps>(&mut programs, LISTEN)?.load().context(REFUSED)?;
        Ok(Self {
            root_cgroup: File::open(root_cgroup)?,
            ports: BTreeSet::new(),
            released: HashSet::new(),
            released_map: take(&mut programs, "RELEASED")?,
            dropped: take(&mut programs, "DROPPED")?,
            events: take(&mut programs, "EVENTS")?,
            programs,
            is_attached: false,
        })
    }

    /// Attaches and pins the gate, unless that is done, and then takes out any earlier daemon's.
    pub(crate) fn attach(&mut self, pins: &Pins) -> Result<()> {
        if self.is_attached {
            return Ok(());
        }
        // A link takes no flags, and always lets other programs run too.
        let mode = CgroupAttachMode::Single;
        let listen = program::<SockOps>(&mut self.programs, LISTEN)?;
        listen.attach(&self.root_cgroup, mode).context(NOT_ATTACHED)?;
        let gate = program::<CgroupSkb>(&mut self.programs, GATE)?;
        let link = gate.attach(&self.root_cgroup, CgroupSkbAttachType::Ingress, mode);
        let link = FdLink::try_from(gate.take_link(link.context(NOT_ATTACHED)?)?)?;
        let place = pins.place(Self::PIN)?;
        link.pin(&place).context("cannot pin the gate")?;
        self.is_attached = true;
        pins.remove_all_but(Self::PIN, Some(&place))
    }

    pub(crate) fn ports(&self) -> &BTreeSet<u16> {
        &self.ports
    }

    pub(crate) fn set_ports(&mut self, ports: &BTreeSet<u16>) -> Result<()> {
        toggle_ports(&mut self.programs, self.ports.symmetric_difference(ports))?;
        self.ports.clone_from(ports);
        Ok(())
    }

    pub(crate) fn is_released(&self, cookie: u64) -> bool {
        self.released.contains(&cookie)
    }

    /// Lets the listeners with these cookies be reached, and no others.
    pub(crate) fn release(&mut self, cookies: HashSet<u64>) -> Result<()> {
        for cookie in self.released.difference(&cookies) {
            self.released_map.remove(cookie).context("cannot shut a listener")?;
        }
        for cookie in cookies.difference(&self.released) {
            self.released_map.insert(cookie, 1, 0).context("cannot release a listener")?;
        }
        self.released = cookies;
        Ok(())
    }

    /// Returns whether a listener has appeared, or a packet been dropped, since the last call.
    pub(crate) fn take_events(&mut self) -> bool {
        // The bound ends the loop under a flood.
        (0..MAX_EVENTS).take_while(|_| self.events.next().is_some()).count() > 0
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.get(&0, 0).map_or(0, |values| values.iter().sum())
    }
}

/// It is readable when there are events.
impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// The gate acts on the whole host, so a daemon that sees only a part of that must not attach it.
fn ensure_on_host() -> Result<()> {
    const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
    let inode = |path| fs::metadata(path).map(|metadata| metadata.ino()).context(path);
    ensure!(
        inode("/proc/self/ns/pid")? == INITIAL_PID_NAMESPACE,
        "the daemon does not see the host's processes; use --pid host, or hostPID"
    );
    // Each network namespace has a file of its own there, which takes no privilege to look at.
    ensure!(
        inode("/proc/thread-self/net/dev")? == inode("/proc/1/net/dev")?,
        "the daemon is not on the host's network; use --network host, or hostNetwork"
    );
    Ok(())
}

/// A container's own cgroup looks like a root, but only the true one has no type.
fn is_root_cgroup(path: &str) -> bool {
    rustix::fs::statfs(path)
        .is_ok_and(|stat| stat.f_type as u32 == libc::CGROUP2_SUPER_MAGIC as u32)
        && !Path::new(path).join("cgroup.type").exists()
}

const GATE: &str = "sg_gate";
const LISTEN: &str = "sg_listen";
const REFUSED: &str = "the kernel refused the gate's program";
const NOT_ATTACHED: &str = "the root cgroup does not take the gate's program";
/// A container is shown the host's hierarchy at the first.
const CGROUP_ROOTS: [&str; 3] =
    ["/run/streamguard/cgroup", "/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
const MAX_EVENTS: usize = 1024;
