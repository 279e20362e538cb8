//! Finds the ports on which a server can be reached past the guard.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;

use super::{Check, bad, good};
use crate::control::proto::Port;
use crate::kernel::{Namespace, Process, tcp};

/// A process that listens, and belongs to a known or a guarded server.
struct Door<'a> {
    process: &'a Process,
    name: String,
    is_loopback: bool,
    /// The same server has this port guarded.
    guarded_port: Option<u16>,
}

pub(super) fn check(ports: &[Port]) -> Result<Vec<Check>> {
    let host = Namespace::current()?.id;
    let processes = Process::all()?;
    let mut checks: Vec<_> = doors(&processes, ports)
        .iter()
        .map(|(&(namespace, port), door)| door.check(namespace, port, namespace == host))
        .collect();
    if checks.iter().all(|check| check.ok) {
        checks.push(good("servers", "no known server listens unprotected".into()));
    }
    Ok(checks)
}

/// The keys are the doors' namespaces and ports.
fn doors<'a>(processes: &'a [Process], ports: &[Port]) -> BTreeMap<(u64, u16), Door<'a>> {
    let is_guarded = |namespace, port: u16| {
        ports.iter().any(|known| known.namespace == namespace && known.port == u32::from(port))
    };
    let mut tables = HashMap::new();
    let mut listeners = Vec::new();
    let mut guarded_ports = HashMap::new();
    for process in processes {
        let Some(namespace) = process.namespace else { continue };
        let table = tables.entry(namespace).or_insert_with(|| {
            let sockets = tcp::sockets(&process.pid.to_string()).into_iter();
            Vec::from_iter(sockets.filter(|socket| socket.is_listening))
        });
        let inodes = HashSet::<_>::from_iter(process.sockets());
        for socket in table.iter().filter(|socket| inodes.contains(&socket.inode)) {
            if !is_guarded(namespace, socket.local.port()) {
                listeners.push((process, namespace, socket.local));
            // All processes descend from systemd, which may hold a server's socket.
            } else if process.pid != 1 {
                guarded_ports.insert(process.pid, socket.local.port());
            }
        }
    }

    let parents: HashMap<_, _> =
        processes.iter().filter_map(|process| Some((process.pid, process.parent()?))).collect();
    let mut doors = BTreeMap::new();
    for (process, namespace, address) in listeners {
        let names = process.names().unwrap_or_default();
        let known = names.iter().find(|name| SERVERS.contains(&name.as_str()));
        let lineage = std::iter::successors(Some(process.pid), |pid| parents.get(pid).copied());
        let guarded_port = lineage.take(MAX_DEPTH).find_map(|pid| guarded_ports.get(&pid).copied());
        let is_loopback = address.ip().to_canonical().is_loopback();
        // Servers talk to their own workers on such ports.
        let is_internal = is_loopback && address.port() >= FIRST_EPHEMERAL_PORT;
        if guarded_port.is_some() || (known.is_some() && !is_internal) {
            let name = known.or(names.get(1)).or(names.first()).cloned().unwrap_or_default();
            doors.insert(
                (namespace, address.port()),
                Door { process, name, is_loopback, guarded_port },
            );
        }
    }
    doors
}

impl Door<'_> {
    fn check(&self, namespace: u64, port: u16, is_on_host: bool) -> Check {
        let name = &self.name;
        let selector = if is_on_host { String::new() } else { format!(" --process {name}") };
        let protect = format!("streamguard protect {port}{selector}");
        let open = format!("{name} listens unprotected on port {port}, in namespace {namespace}");
        let Some(guarded) = self.guarded_port else { return bad("servers", open, &protect) };

        let open = format!("{open}, beside its guarded port {guarded}");
        let is_internal = self.is_loopback && port >= FIRST_EPHEMERAL_PORT;
        let is_runner = name == "llama-server" || self.process.has_argument("runner");
        if is_internal && !is_on_host {
            good("servers", format!("{open}; only its container's processes reach that"))
        } else if is_internal && is_runner {
            bad(
                "servers",
                format!("{open}; it is a model's runner, which any local user can prompt"),
                "run the server in a container, where only its own processes reach that port",
            )
        } else if is_internal {
            good("servers", format!("{open}; it is on loopback, and seems to be for its workers"))
        } else if name == "tritonserver" && port == TRITON_METRICS {
            good("servers", format!("{open}; that is Triton's port for metrics"))
        } else {
            bad(
                "servers",
                open,
                &format!("{protect}, which refuses gRPC; or have the server close it"),
            )
        }
    }
}

const SERVERS: [&str; 7] = [
    "vllm",
    "ollama",
    "llama-server",
    "text-generation-router",
    "sglang",
    "tritonserver",
    "trtllm-serve",
];
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
const TRITON_METRICS: u16 = 8002;
/// A number that is used again could make a process its own ancestor.
const MAX_DEPTH: usize = 64;
