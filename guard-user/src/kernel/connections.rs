//! The kernel's entries for single connections. Each is removed when its owner is dropped.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use anyhow::Result;
use arc_swap::ArcSwap;
use aya::Ebpf;
use aya::maps::{self, IterableMap, Map, MapData};
use guard_common::{Ceiling, FLOW_BYTES, FlowKey};
use guard_engine::Allowance;
use log::warn;
use parking_lot::Mutex;
use socket2::Socket;

use super::Namespace;
use super::shortcut::{Membership, Progress, Slots};

/// The connections of one network namespace.
pub(crate) struct Connections {
    settings: Arc<ArcSwap<Settings>>,
    /// Each relay thread has one, so that none waits for another's system calls.
    tables: Vec<Arc<ConnectionTable>>,
}

#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) ports: BTreeSet<u16>,
    /// The pods that serve the ports.
    pub(super) pods: BTreeMap<u16, Arc<str>>,
    /// These are present while connections may join the shortcut.
    pub(super) slots: Option<Arc<Slots>>,
}

/// The connections of one relay thread.
pub(crate) struct ConnectionTable {
    namespace: Namespace,
    settings: Arc<ArcSwap<Settings>>,
    /// Only the daemon's main thread ever competes for this lock.
    tables: Mutex<Tables>,
}

struct Tables {
    exempt: maps::HashMap<MapData, FlowKey, u32>,
    ceilings: maps::HashMap<MapData, FlowKey, Ceiling>,
    steered: maps::HashMap<MapData, FlowKey, [u8; FLOW_BYTES]>,
    clients: HashMap<FlowKey, Weak<Socket>>,
    /// The source ports of exemptions that have ended, the oldest first.
    spare_ports: VecDeque<u16>,
    joining: Vec<Weak<Membership>>,
}

/// A client's connection, which the kernel counts.
pub(crate) struct TrackedConnection {
    connections: Arc<ConnectionTable>,
    key: FlowKey,
    has_moved: bool,
    pub(crate) pod: Option<Arc<str>>,
}

/// Lets one connection of the daemon's own reach the server.
pub(crate) struct Exemption {
    progress: Progress,
    connections: Arc<ConnectionTable>,
    key: FlowKey,
}

impl Connections {
    pub(super) fn new(programs: &mut Ebpf, namespace: &Namespace, threads: usize) -> Result<Self> {
        let settings = Arc::<ArcSwap<Settings>>::default();
        let first = Tables::new(
            super::take(programs, "EXEMPT")?,
            super::take(programs, "CEILINGS")?,
            super::take(programs, "FLOWS")?,
        );
        let mut tables = (1..threads).map(|_| first.reopen()).collect::<Result<Vec<_>>>()?;
        tables.push(first);
        let table = |tables| {
            let (namespace, settings) = (namespace.clone(), settings.clone());
            Arc::new(ConnectionTable { namespace, settings, tables: Mutex::new(tables) })
        };
        Ok(Self { tables: tables.into_iter().map(table).collect(), settings })
    }

    pub(crate) fn of_thread(&self, thread: usize) -> Arc<ConnectionTable> {
        self.tables[thread % self.tables.len()].clone()
    }

    pub(crate) fn pod(&self, port: u16) -> Option<Arc<str>> {
        self.settings.load().pods.get(&port).cloned()
    }

    pub(crate) fn set_pods(&self, pods: &BTreeMap<u16, Arc<str>>) {
        self.change(|settings| settings.pods.clone_from(pods));
    }

    /// Only the daemon's main thread calls this.
    pub(super) fn change<T>(&self, edit: impl FnOnce(&mut Settings) -> T) -> T {
        let mut settings = Settings::clone(&self.settings.load());
        let result = edit(&mut settings);
        self.settings.store(Arc::new(settings));
        result
    }

    pub(super) fn is_steered(&self, key: &FlowKey) -> bool {
        self.tables[0].tables.lock().steered.get(key, 0).is_ok()
    }

    /// Takes the connections that want the shortcut.
    pub(super) fn take_joining(&self) -> Vec<Arc<Membership>> {
        let mut all = Vec::new();
        for table in &self.tables {
            let joining = std::mem::take(&mut table.tables.lock().joining);
            for membership in joining.iter().filter_map(Weak::upgrade) {
                let origin = table.tables.lock().exempt.get(&membership.flow, 0);
                membership.set_origin(origin.unwrap_or(0));
                all.push(membership);
            }
        }
        all
    }

    /// Wakes the relay with an end of input, so that it closes both sides.
    pub(super) fn end(&self, key: &FlowKey) {
        let find = |table: &Arc<ConnectionTable>| table.tables.lock().clients.get(key)?.upgrade();
        if let Some(socket) = self.tables.iter().find_map(find) {
            // Both fail only if the connection is already gone.
            let _ = socket.set_linger(Some(std::time::Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl ConnectionTable {
    /// Returns `None` if the client dialled the listener itself, which would make the daemon loop.
    pub(crate) fn admit(
        self: &Arc<Self>,
        socket: &Arc<Socket>,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Option<TrackedConnection> {
        let settings = self.settings.load();
        if !settings.ports.contains(&server.port()) {
            return None;
        }
        let key = FlowKey::new(client, server);
        self.tables.lock().clients.insert(key, Arc::downgrade(socket));
        let pod = settings.pods.get(&server.port()).cloned();
        Some(TrackedConnection { connections: self.clone(), key, has_moved: false, pod })
    }
}

impl Tables {
    fn new(
        exempt: maps::HashMap<MapData, FlowKey, u32>,
        ceilings: maps::HashMap<MapData, FlowKey, Ceiling>,
        steered: maps::HashMap<MapData, FlowKey, [u8; FLOW_BYTES]>,
    ) -> Self {
        let (clients, spare_ports, joining) = Default::default();
        Self { exempt, ceilings, steered, clients, spare_ports, joining }
    }

    /// Gives other descriptors of the same maps.
    fn reopen(&self) -> Result<Self> {
        let reopen = |map: &MapData| -> Result<Map> {
            Ok(Map::from_map_data(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)?)
        };
        Ok(Self::new(
            reopen(self.exempt.map())?.try_into()?,
            reopen(self.ceilings.map())?.try_into()?,
            reopen(self.steered.map())?.try_into()?,
        ))
    }
}

impl TrackedConnection {
    pub(crate) fn namespace(&self) -> &Namespace {
        &self.connections.namespace
    }

    pub(crate) fn allow(&mut self, allowance: Allowance) {
        self.has_moved = true;
        if let Err(error) =
            self.connections.tables.lock().ceilings.insert(self.key, ceiling(allowance), 0)
        {
            warn!("cannot move the ceiling of {}: {error}", self.key.client_address());
        }
    }

    /// Returns a port that is most likely free. The latest ones may not be closed yet.
    pub(crate) fn spare_port(&self) -> Option<u16> {
        let spare = &mut self.connections.tables.lock().spare_ports;
        if spare.len() > SPARE_PORTS / 2 { spare.pop_front() } else { None }
    }

    /// The caller must own `source`, and go on owning it until the exemption is dropped.
    pub(crate) fn exempt(&self, source: SocketAddr, server: SocketAddr) -> io::Result<Exemption> {
        let key = FlowKey::new(source, server);
        self.connections.tables.lock().exempt.insert(key, 0, 0).map_err(io::Error::other)?;
        Ok(Exemption { progress: Progress::default(), connections: self.connections.clone(), key })
    }
}

impl Exemption {
    /// Call this for all that is read from the server.
    #[inline]
    pub(crate) fn note_read(&mut self, socket: &Arc<Socket>, length: usize) {
        if self.progress.advance(length)
            && let Some(slots) = &self.connections.settings.load().slots
        {
            let membership = self.progress.take_slot(slots, self.key, socket);
            self.connections.tables.lock().joining.extend(membership);
        }
    }

    /// Whether the end of the server's bytes stands for a reset.
    pub(crate) fn was_reset(&self) -> bool {
        self.progress.was_reset()
    }
}

impl Drop for TrackedConnection {
    fn drop(&mut self) {
        let mut tables = self.connections.tables.lock();
        tables.clients.remove(&self.key);
        // This goes first, or bytes still on their way would count against the first ceiling.
        let _may_be_evicted = tables.steered.remove(&self.key);
        if self.has_moved {
            // The entry is absent if the move had failed.
            let _ = tables.ceilings.remove(&self.key);
        }
    }
}

impl Drop for Exemption {
    fn drop(&mut self) {
        let mut tables = self.connections.tables.lock();
        if let Err(error) = tables.exempt.remove(&self.key) {
            warn!("cannot remove the exemption of {}: {error}", self.key.client_address());
        }
        if tables.spare_ports.len() < SPARE_PORTS {
            tables.spare_ports.push_back(self.key.client_port);
        }
    }
}

pub(super) fn ceiling(allowance: Allowance) -> Ceiling {
    Ceiling { request: allowance.request, reply: allowance.reply }
}

/// Each relay thread keeps so many.
const SPARE_PORTS: usize = 128;
