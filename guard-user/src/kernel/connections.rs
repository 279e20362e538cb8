//! The kernel's entries for single connections. Each is removed when its owner is dropped.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Weak};

use aya::maps::{self, MapData};
use guard_common::{Ceiling, FLOW_BYTES, FlowKey};
use guard_engine::Allowance;
use log::warn;
use parking_lot::Mutex;
use socket2::Socket;

use super::Namespace;

pub(crate) struct ConnectionTable {
    namespace: Namespace,
    tables: Mutex<Tables>,
}

struct Tables {
    ports: BTreeSet<u16>,
    /// The pods that serve the ports.
    pods: BTreeMap<u16, Arc<str>>,
    exempt: maps::HashMap<MapData, FlowKey, u8>,
    ceilings: maps::HashMap<MapData, FlowKey, Ceiling>,
    steered: maps::HashMap<MapData, FlowKey, [u8; FLOW_BYTES]>,
    clients: HashMap<FlowKey, Weak<Socket>>,
    /// The source ports of exemptions that have ended, the oldest first.
    spare_ports: VecDeque<u16>,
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
    connections: Arc<ConnectionTable>,
    key: FlowKey,
}

impl ConnectionTable {
    pub(super) fn new(
        namespace: Namespace,
        exempt: maps::HashMap<MapData, FlowKey, u8>,
        ceilings: maps::HashMap<MapData, FlowKey, Ceiling>,
        steered: maps::HashMap<MapData, FlowKey, [u8; FLOW_BYTES]>,
    ) -> Self {
        Self {
            namespace,
            tables: Mutex::new(Tables {
                ports: BTreeSet::new(),
                pods: BTreeMap::new(),
                exempt,
                ceilings,
                steered,
                clients: HashMap::new(),
                spare_ports: VecDeque::new(),
            }),
        }
    }

    /// Returns `None` if the client dialled the listener itself, which would make the daemon loop.
    pub(crate) fn admit(
        self: &Arc<Self>,
        socket: &Arc<Socket>,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Option<TrackedConnection> {
        let mut tables = self.tables.lock();
        if !tables.ports.contains(&server.port()) {
            return None;
        }
        let key = FlowKey::new(client, server);
        tables.clients.insert(key, Arc::downgrade(socket));
        let pod = tables.pods.get(&server.port()).cloned();
        Some(TrackedConnection { connections: self.clone(), key, has_moved: false, pod })
    }

    pub(crate) fn pod(&self, port: u16) -> Option<Arc<str>> {
        self.tables.lock().pods.get(&port).cloned()
    }

    pub(crate) fn set_pods(&self, pods: &BTreeMap<u16, Arc<str>>) {
        self.tables.lock().pods.clone_from(pods);
    }

    pub(super) fn is_steered(&self, key: &FlowKey) -> bool {
        self.tables.lock().steered.get(key, 0).is_ok()
    }

    pub(super) fn replace_ports(&self, ports: BTreeSet<u16>) -> BTreeSet<u16> {
        std::mem::replace(&mut self.tables.lock().ports, ports)
    }

    /// Wakes the relay with an end of input, so that it closes both sides.
    pub(super) fn end(&self, key: &FlowKey) {
        let socket = self.tables.lock().clients.get(key).and_then(Weak::upgrade);
        if let Some(socket) = socket {
            // Both fail only if the connection is already gone.
            let _ = socket.set_linger(Some(std::time::Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Both);
        }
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
        self.connections.tables.lock().exempt.insert(key, 1, 0).map_err(io::Error::other)?;
        Ok(Exemption { connections: self.connections.clone(), key })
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

const SPARE_PORTS: usize = 512;
