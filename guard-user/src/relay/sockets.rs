//! Makes and configures sockets. Both drivers use it, so they differ only in how they wait.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use anyhow::{Context, Result};
use guard_engine::{Allowance, Command, Origin, ServerEnd};
use log::{Level, log};
use parking_lot::Mutex;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use super::transport::Transport;
use super::{Upstream, descriptors};
use crate::audit::Audit;
use crate::kernel::{ConnectionTable, Exemption, TrackedConnection};

/// How a client's server is found.
#[derive(Clone)]
pub(crate) enum Route {
    Proxy {
        port: u16,
        server: Arc<Upstream>,
    },
    /// It is the very address that the client dialled, so a loopback-only server stays private.
    Transparent(Arc<ConnectionTable>),
}

pub(super) struct Client {
    // This is dropped before the socket, so that its entries go while the ports are still ours.
    tracked: Option<TrackedConnection>,
    pub(super) socket: Arc<Socket>,
    address: SocketAddr,
    /// The port that it dialled.
    port: u16,
    /// A proxy takes the address from `upstream` anew for each connection.
    server: SocketAddr,
    upstream: Option<Arc<Upstream>>,
    canceller: Arc<Canceller>,
}

/// Resets the connection that a client has to its server, if it has one.
#[derive(Default)]
struct Canceller(Mutex<Weak<Socket>>);

pub(super) struct ServerSocket {
    // This is dropped before the socket, since anyone may bind the port once that closes.
    exemption: Option<Exemption>,
    pub(super) socket: Arc<Socket>,
}

/// Opens sockets that share one address, as many as there are relay threads.
pub(crate) fn listen(address: SocketAddr, count: usize) -> Result<Vec<Arc<Socket>>> {
    // One socket binds alone first, or `SO_REUSEPORT` would quietly share a port that is in use.
    let bind_all = || {
        let address = ip(listener(address, false)?.local_addr())?;
        (0..count).map(|_| listener(address, true).map(Arc::new)).collect::<io::Result<_>>()
    };
    bind_all().with_context(|| format!("cannot listen on {address}"))
}

/// Accepted sockets inherit these options.
fn listener(address: SocketAddr, is_shared: bool) -> io::Result<Socket> {
    let socket = tcp(address)?;
    // Steered sockets occupy the server's port; without this it could not bind again.
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(is_shared)?;
    socket.set_tcp_nodelay(true)?;
    // This notices a client that vanished while the server is silent.
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

impl Client {
    /// Returns `None` if the connection is gone, was not meant for a server, or is one too many.
    pub(super) fn admit(route: &Route, socket: Socket) -> Option<Self> {
        descriptors::admit_client(&socket).ok()?;
        let address = ip(socket.peer_addr()).ok()?;
        let socket = Arc::new(socket);
        Some(match route {
            Route::Proxy { port, server } => Self {
                tracked: None,
                socket,
                address,
                port: *port,
                server: server.address(),
                upstream: Some(server.clone()),
                canceller: Arc::default(),
            },
            Route::Transparent(table) => {
                let server = ip(socket.local_addr()).ok()?;
                Self {
                    tracked: Some(table.admit(&socket, address, server)?),
                    socket,
                    address,
                    port: server.port(),
                    server,
                    upstream: None,
                    canceller: Arc::default(),
                }
            }
        })
    }

    /// Starts to connect. A failure may also show in the first send or receive.
    pub(super) fn dial(&mut self) -> io::Result<ServerSocket> {
        self.server = self.upstream.as_ref().map_or(self.server, |upstream| upstream.address());
        let (socket, exemption) = match &self.tracked {
            Some(tracked) => {
                let bind = || bound_for(self.server, tracked.spare_port());
                let (socket, source) = tracked.namespace().enter(bind)??;
                (socket, Some(tracked.exempt(source, self.server)?))
            }
            None => (tcp(self.server)?, None),
        };
        let server_socket = ServerSocket { exemption, socket: Arc::new(socket) };
        *self.canceller.0.lock() = Arc::downgrade(&server_socket.socket);
        descriptors::admit_server(&server_socket.socket)?;
        server_socket.socket.set_tcp_nodelay(true)?;
        // It always ends in a reset, which stops generation and leaves no port in TIME_WAIT.
        server_socket.socket.set_linger(Some(Duration::ZERO))?;
        match server_socket.socket.connect(&self.server.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(server_socket),
        }
    }

    pub(super) fn canceller(&self) -> Waker {
        self.canceller.clone().into()
    }

    pub(super) fn allow(&mut self, allowance: Allowance) {
        if let Some(tracked) = &mut self.tracked {
            tracked.allow(allowance);
        }
    }

    pub(super) fn finish(&self) {
        let _already_gone = self.socket.shutdown(std::net::Shutdown::Write);
    }

    /// Makes the close a reset.
    pub(super) fn reset_on_close(&self) {
        let _already_gone = self.socket.set_linger(Some(Duration::ZERO));
    }

    pub(super) fn server_port(&self) -> u16 {
        self.server.port()
    }

    pub(super) fn origin(&self) -> Origin {
        Origin { client: self.address.ip(), port: self.port }
    }

    /// Returns the session's next command. Its records are kept first, unless that would delay a reset:
    /// generation is stopped before anything is written about it.
    #[inline]
    pub(super) fn next_command(&self, session: &mut Transport, audit: &Audit) -> Option<Command> {
        let command = session.poll_command();
        if command != Some(Command::ResetServer) {
            self.keep_records(session, audit);
        } else if std::mem::take(&mut session.was_unreachable)
            && let Some(upstream) = &self.upstream
        {
            upstream.note_unreachable(self.server);
        }
        command
    }

    #[inline]
    fn keep_records(&self, session: &mut Transport, audit: &Audit) {
        if session.has_panicked() {
            audit.event("panic", None, &format!("the connection of {} was reset", self.address));
        }
        while let Some(record) = session.poll_record() {
            if record.is_notable() {
                let level = if record.is_fault() { Level::Warn } else { Level::Info };
                log!(level, "{} {record}", self.address);
            }
            audit.add(record, self.tracked.as_ref().and_then(|tracked| tracked.pod.as_deref()));
        }
    }
}

impl ServerSocket {
    /// Call this for all that is read from it.
    #[inline]
    pub(super) fn note_read(&mut self, length: usize) {
        if let Some(exemption) = &mut self.exemption {
            exemption.note_read(&self.socket, length);
        }
    }

    /// Says what the end of its input means.
    pub(super) fn end(&self, has_send_failed: bool) -> ServerEnd {
        let was_reset = self.exemption.as_ref().is_some_and(Exemption::was_reset);
        if has_send_failed || was_reset { ServerEnd::Broken } else { ServerEnd::Closed }
    }

    /// Resets it at once. A close would have to wait until all have let go of the socket.
    pub(super) fn reset(self) {
        let _close_will_do_it = rustix::net::connect_unspec(&self.socket);
    }
}

impl Wake for Canceller {
    fn wake(self: Arc<Self>) {
        if let Some(socket) = self.0.lock().upgrade() {
            let _command_will_do_it = rustix::net::connect_unspec(&socket);
        }
    }
}

/// Says what an error on the server's socket means.
pub(super) fn server_end(error: &io::Error) -> ServerEnd {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
    match error.kind() {
        kind @ (ConnectionRefused | HostUnreachable | NetworkUnreachable | TimedOut) => {
            ServerEnd::Unreachable(kind)
        }
        _ => ServerEnd::Broken,
    }
}

/// Binds a socket to a source port that it keeps until it closes.
///
/// The kernel takes back a port that it chose as soon as the connection is reset, and a local user
/// could then bind it and use the exemption. A port that was asked for by number stays.
fn bound_for(server: SocketAddr, mut spare: Option<u16>) -> io::Result<(Socket, SocketAddr)> {
    let socket = tcp(server)?;
    let mut source = server;
    for _ in 0..8 {
        source.set_port(spare.unwrap_or(0));
        if spare.take().is_none() {
            let probe = tcp(server)?;
            probe.bind(&source.into())?;
            source = ip(probe.local_addr())?;
        }
        match socket.bind(&source.into()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            result => return result.map(|()| (socket, source)),
        }
    }
    Err(ErrorKind::AddrInUse.into())
}

fn tcp(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn ip(address: io::Result<SockAddr>) -> io::Result<SocketAddr> {
    address?.as_socket().ok_or_else(|| ErrorKind::Unsupported.into())
}
