//! Loads the eBPF programs for one network namespace, and listens to what they report.

mod connections;
mod gate;
mod hooks;
pub(crate) mod interface;
mod namespace;
mod nat;
mod pins;
mod process;
mod shortcut;
pub(crate) mod tcp;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, Map, MapData, MapError, PerCpuArray, RingBuf, SockMap};
use aya::programs::SkLookup;
use aya::programs::links::FdLink;
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use guard_common::{
    Ceiling, CeilingHit, Counter, Direction, FlowKey, LISTENER_V4, LISTENER_V6, SIGN_OF_LIFE,
    port_bit,
};
use guard_engine::Allowance;
use log::{debug, info, warn};
use rustix::thread::CapabilitySet;
use socket2::Socket;

pub(crate) use self::connections::{ConnectionTable, Connections, Exemption, TrackedConnection};
pub(crate) use self::gate::Gate;
use self::hooks::Hooks;
pub(crate) use self::namespace::Namespace;
pub(crate) use self::nat::Nat;
pub(crate) use self::pins::Pins;
pub(crate) use self::process::Process;
use self::shortcut::{Shortcut, WRITE_SEQ_AT};

/// Unless it is pinned, the steering is gone when this is dropped or the process dies.
pub(crate) struct Kernel {
    pub(crate) namespace: Namespace,
    programs: Ebpf,
    steering: Option<FdLink>,
    pin: Option<PathBuf>,
    hooks: Hooks,
    pub(crate) connections: Connections,
    /// If there is none, this says why.
    shortcut: Result<Shortcut, String>,
    uses_shortcut: bool,
    listeners: SockMap<MapData>,
    counters: PerCpuArray<MapData, u64>,
    quarantine: aya::maps::HashMap<MapData, [u8; 16], u8>,
    hits: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
    locks: BTreeMap<u16, File>,
    _sign_of_life: UdpSocket,
}

impl Kernel {
    /// Loads everything, and attaches nothing yet.
    pub(crate) fn load(namespace: Namespace, threads: usize) -> Result<Self> {
        ensure_privileges()?;
        let sign_of_life =
            namespace.enter(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))).context(NEEDS_MORE)??;
        let object = aya::include_bytes_aligned!("guard.bpf.o");
        let mut programs = EbpfLoader::new()
            .override_global("WRITE_SEQ_AT", WRITE_SEQ_AT.as_ref().unwrap_or(&0), true)
            .load(object)
            .context("cannot load the eBPF maps; Linux 6.1 or later is needed")?;
        let logger = EbpfLogger::init(&mut programs)?;
        steering(&mut programs)?.load().context("the kernel refused the steering program")?;
        let hooks = Hooks::load(&mut programs)?;
        let mut listeners: SockMap<_> = take(&mut programs, "LISTENERS")?;
        listeners.set(SIGN_OF_LIFE, &sign_of_life, 0)?;
        let connections = Connections::new(&mut programs, &namespace, threads)?;
        let shortcut = Shortcut::load(&mut programs);
        Ok(Self {
            namespace,
            steering: None,
            pin: None,
            hooks,
            connections,
            shortcut: shortcut.map_err(|error| first_line(&error)),
            uses_shortcut: false,
            listeners,
            counters: take(&mut programs, "COUNTERS")?,
            quarantine: take(&mut programs, "QUARANTINE")?,
            hits: take(&mut programs, "HITS")?,
            logger,
            programs,
            locks: BTreeMap::new(),
            _sign_of_life: sign_of_life,
        })
    }

    /// Two daemons on one port would steer each other's connections round in a circle.
    pub(crate) fn lock(&mut self, ports: &BTreeSet<u16>) -> Result<()> {
        self.locks.retain(|port, _| ports.contains(port));
        for &port in ports.iter().filter(|port| !self.locks.contains_key(port)).collect::<Vec<_>>()
        {
            let path = format!("{LOCKS}/{}-{port}.lock", self.namespace.id);
            match fs::create_dir_all(LOCKS)
                .and_then(|()| File::options().append(true).create(true).mode(0o600).open(&path))
            {
                Ok(file) if file.try_lock().is_ok() => drop(self.locks.insert(port, file)),
                Ok(_) => bail!("another streamguard already protects port {port}"),
                Err(error) => {
                    warn!("cannot check for another streamguard on port {port}: {path}: {error}")
                }
            }
        }
        Ok(())
    }

    pub(crate) fn set_ports(&mut self, ports: &BTreeSet<u16>) -> Result<()> {
        let before = self.connections.change(|it| std::mem::replace(&mut it.ports, ports.clone()));
        toggle_ports(&mut self.programs, before.symmetric_difference(ports))
    }

    /// Sets the ceiling of the connections whose ceiling has not been moved.
    pub(crate) fn set_first_ceiling(&mut self, first: Allowance) -> Result<()> {
        let mut ceiling: Array<_, Ceiling> =
            Array::try_from(map(&mut self.programs, "FIRST_CEILING")?)?;
        Ok(ceiling.set(0, connections::ceiling(first), 0)?)
    }

    pub(crate) fn use_xdp(&mut self, uses_xdp: bool) -> Result<()> {
        if uses_xdp != self.hooks.uses_xdp() {
            self.namespace.enter(|| self.hooks.use_xdp(uses_xdp))?;
        }
        Ok(())
    }

    /// Connections that have joined the shortcut stay on it.
    pub(crate) fn use_shortcut(&mut self, uses_shortcut: bool) {
        if std::mem::replace(&mut self.uses_shortcut, uses_shortcut) == uses_shortcut {
            return;
        }
        if let Some(cause) = self.shortcut.as_ref().err().filter(|_| uses_shortcut) {
            info!("tokens come from the server by TCP, and not by the shortcut: {cause}");
        }
        let shortcut = self.shortcut.as_ref().ok().filter(|_| uses_shortcut);
        self.connections.change(|settings| settings.slots = shortcut.map(|it| it.slots.clone()));
    }

    /// Says why tokens come from a port's server by TCP, if they do.
    pub(crate) fn shortcut_trouble(&self, port: u16) -> Option<&str> {
        match &self.shortcut {
            _ if !self.uses_shortcut => Some("the policy has shortcut = false"),
            Err(cause) => Some(cause),
            Ok(shortcut) => shortcut.refusals.get(&port).map(String::as_str),
        }
    }

    /// Names the listener for its address family. It stands for its whole `SO_REUSEPORT` group.
    pub(crate) fn steer_to(&mut self, listener: &Socket) -> Result<()> {
        let slot = if listener.local_addr()?.is_ipv4() { LISTENER_V4 } else { LISTENER_V6 };
        self.listeners.set(slot, listener, 0).context("cannot give the kernel a listener")
    }

    /// From here on, new connections to the ports come to the daemon.
    pub(crate) fn attach(&mut self) -> Result<()> {
        let program = steering(&mut self.programs)?;
        let link =
            program.attach(&*self.namespace.file).context("cannot attach the steering program")?;
        self.steering = Some(program.take_link(link)?.into());
        Ok(())
    }

    /// Also takes out the links that earlier daemons have pinned here, which would steer this one's
    /// own connections.
    pub(crate) fn set_pinned(&mut self, pins: &Pins, is_pinned: bool) -> Result<()> {
        if let Some(pin) = self.pin.take_if(|_| !is_pinned) {
            fs::remove_file(pin)?;
        }
        if is_pinned && self.pin.is_none() {
            let place = pins.place(self.namespace.id)?;
            let link = self.steering.take().context("nothing is attached")?;
            match link.pin(&place) {
                Ok(pinned) => {
                    self.steering = Some(pinned.into());
                    self.pin = Some(place);
                }
                // The link has gone with the attempt.
                Err(error) => {
                    return self
                        .attach()
                        .and(Err(error).context("cannot pin the steering program"));
                }
            }
        }
        pins.remove_all_but(self.namespace.id, self.pin.as_deref())
    }

    /// Lists the connections to these ports that have gone straight to the server.
    pub(crate) fn unguarded(&self, ports: &BTreeSet<u16>) -> Result<Vec<tcp::Entry>> {
        let mut all = self.namespace.enter(|| tcp::sockets("thread-self"))?;
        let is_served =
            |port| all.iter().any(|socket| socket.is_listening && socket.local.port() == port);
        let served: Vec<_> = ports.iter().copied().filter(|&port| is_served(port)).collect();
        all.retain(|socket| {
            let key = FlowKey::new(socket.remote, socket.local);
            !socket.is_listening
                && served.contains(&socket.local.port())
                && !self.connections.is_steered(&key)
        });
        Ok(all)
    }

    pub(crate) fn close(&self, connection: &tcp::Entry) -> std::io::Result<()> {
        self.namespace.enter(|| tcp::destroy(connection))?
    }

    /// These are readable when [`poll_events`](Self::poll_events) has work.
    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.hits.as_fd(), self.logger.as_fd()]
    }

    /// Ends the connections that the kernel has cut, hooks new interfaces, and lets streams join
    /// the shortcut.
    pub(crate) fn poll_events(&mut self) {
        self.logger.flush();
        while let Some(record) = self.hits.next() {
            let Some(CeilingHit { flow, direction, ceiling }) = decode_hit(&record) else {
                continue;
            };
            let side = if direction == Direction::Request as u32 { "request" } else { "reply" };
            warn!(
                "the kernel cut {} on port {} at its {side} ceiling of {ceiling} bytes",
                flow.client_address(),
                flow.server_port
            );
            self.connections.end(&flow);
        }
        let _as_at_load = self.namespace.enter(|| {
            self.hooks.refresh(&mut self.programs);
            if let Some(shortcut) = self.shortcut.as_mut().ok().filter(|it| !it.is_resting()) {
                shortcut.join(self.connections.take_joining(), self.namespace.id);
            }
        });
    }

    /// These addresses, and no others, can open no connection to the ports.
    pub(crate) fn shut_out(&mut self, addresses: &[IpAddr]) {
        let key = |&address: &IpAddr| FlowKey::new((address, 0).into(), (address, 0).into()).client;
        let wanted: HashSet<_> = addresses.iter().map(key).collect();
        let present: HashSet<_> = self.quarantine.keys().flatten().collect();
        for address in present.symmetric_difference(&wanted) {
            let changed = if wanted.contains(address) {
                self.quarantine.insert(address, 1, 0)
            } else {
                self.quarantine.remove(address)
            };
            if let Err(error) = changed {
                warn!("cannot change the kernel's quarantine: {error}");
            }
        }
    }

    /// Lists the interfaces that have no ceiling.
    pub(crate) fn uncapped(&self) -> Vec<String> {
        self.hooks.uncapped()
    }

    /// Gives what has been counted, in the order of [`counter_names`].
    pub(crate) fn counts(&self) -> impl Iterator<Item = u64> {
        let sums = (0..).map_while(|slot| Some(self.counters.get(&slot, 0).ok()?.iter().sum()));
        sums.chain(self.shortcut.iter().flat_map(|shortcut| [shortcut.joined, shortcut.refused]))
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // A clsact filter is removed by its interface's number, which only its namespace knows.
        let _as_at_load = self.namespace.enter(|| self.hooks.detach());
    }
}

pub(crate) fn counter_names() -> impl Iterator<Item = String> {
    let shortcut = guard_common::shortcut::Counter::ALL.iter().map(|it| format!("{it:?}"));
    let of_programs = Counter::ALL.iter().map(|it| format!("{it:?}")).chain(shortcut);
    of_programs.chain(["ShortcutJoined", "ShortcutRefused"].map(str::to_owned))
}

pub(crate) fn ensure_privileges() -> Result<()> {
    ensure!(
        has(CapabilitySet::NET_ADMIN) && (has(CapabilitySet::BPF) || has(CapabilitySet::SYS_ADMIN)),
        "guarding a port in place needs root, or CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON; \
         `streamguard proxy` needs no privileges"
    );
    Ok(())
}

/// Without `CAP_SYS_PTRACE`, other users' processes would silently not be found.
pub(crate) fn ensure_container_privileges() -> Result<()> {
    ensure!(has(CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_PTRACE), NEEDS_MORE);
    Ok(())
}

fn has(wanted: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(wanted))
}

/// The verifier's log would follow.
fn first_line(error: &anyhow::Error) -> String {
    debug!("{error:#}");
    format!("{error:#}").lines().next().unwrap_or_default().to_owned()
}

fn steering(programs: &mut Ebpf) -> Result<&mut SkLookup> {
    hooks::program(programs, "sg_steer")
}

/// Flips these ports' bits in the map `PORTS`.
fn toggle_ports<'a>(programs: &mut Ebpf, ports: impl Iterator<Item = &'a u16>) -> Result<()> {
    let mut bitmap: Array<_, u64> = Array::try_from(map(programs, "PORTS")?)?;
    for &port in ports {
        let (word, mask) = port_bit(port);
        bitmap.set(word, bitmap.get(&word, 0)? ^ mask, 0)?;
    }
    Ok(())
}

fn map<'a>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut Map> {
    programs.map_mut(name).with_context(|| format!("the eBPF object has no map {name}"))
}

fn take<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Result<T> {
    Ok(programs
        .take_map(name)
        .with_context(|| format!("the eBPF object has no map {name}"))?
        .try_into()?)
}

fn decode_hit(record: &[u8]) -> Option<CeilingHit> {
    fn at<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
        record.get(offset..)?.first_chunk().copied()
    }
    Some(CeilingHit {
        flow: FlowKey {
            client: at(record, offset_of!(CeilingHit, flow.client))?,
            server: at(record, offset_of!(CeilingHit, flow.server))?,
            client_port: u16::from_ne_bytes(at(record, offset_of!(CeilingHit, flow.client_port))?),
            server_port: u16::from_ne_bytes(at(record, offset_of!(CeilingHit, flow.server_port))?),
        },
        direction: u32::from_ne_bytes(at(record, offset_of!(CeilingHit, direction))?),
        ceiling: u64::from_ne_bytes(at(record, offset_of!(CeilingHit, ceiling))?),
    })
}

const NEEDS_MORE: &str = "entering a container needs CAP_SYS_ADMIN and CAP_SYS_PTRACE; \
    `streamguard protect PORT --process NAME` gives them to the service";
const LOCKS: &str = "/run/streamguard";
