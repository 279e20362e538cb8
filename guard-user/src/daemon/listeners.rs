//! How clients come to the daemon: steered by the kernel, or by dialling a proxy's address.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use guard_engine::Policy;
use socket2::Socket;

use super::namespaces::Namespaces;
use super::netns::NetnsState;
use super::target;
use crate::relay::{Relay, Route, Upstream};

pub(super) enum Listeners {
    Namespaces(Box<Namespaces>),
    Proxy { sockets: Vec<Arc<Socket>>, address: SocketAddr, upstream: Arc<Upstream> },
}

impl Listeners {
    pub(super) fn describe(&self, policy: &Policy) -> String {
        match self {
            Self::Proxy { address, upstream, .. } => {
                format!("listening on {address} for {upstream}")
            }
            Self::Namespaces(namespaces) => {
                let ports: Vec<_> =
                    target::ports(&namespaces.targets(policy)).iter().map(u16::to_string).collect();
                format!("protecting port {}", ports.join(", "))
            }
        }
    }

    pub(super) fn listen(&self, relay: &Relay) {
        for netns in self.namespaces() {
            netns.listen(relay);
        }
        if let Self::Proxy { sockets, address, upstream } = self {
            let route = |_| Route::Proxy { port: address.port(), server: upstream.clone() };
            relay.listen(PROXY_GROUP, sockets, route);
        }
    }

    pub(super) fn unlisten(&self, relay: &Relay) {
        for netns in self.namespaces() {
            relay.unlisten(netns.kernel.namespace.id);
        }
        relay.unlisten(PROXY_GROUP);
    }

    /// Each listener comes with the name under which a successor looks for it.
    pub(super) fn handover_fds(&self) -> Vec<(String, BorrowedFd<'_>)> {
        let mut files = Vec::new();
        for netns in self.namespaces() {
            files.extend(netns.listeners.iter().map(|socket| (netns.name(), socket.as_fd())));
        }
        if let Self::Proxy { sockets, .. } = self {
            files.extend(sockets.iter().map(|socket| (PROXY.to_owned(), socket.as_fd())));
        }
        files
    }

    /// Closes the listeners, and detaches the steering unless it is pinned.
    pub(super) fn close(&mut self) {
        match self {
            Self::Namespaces(namespaces) => namespaces.close(),
            Self::Proxy { sockets, .. } => sockets.clear(),
        }
    }

    /// Returns `None` for a proxy.
    pub(super) fn in_place(&self) -> Option<&Namespaces> {
        if let Self::Namespaces(namespaces) = self { Some(namespaces) } else { None }
    }

    pub(super) fn in_place_mut(&mut self) -> Option<&mut Namespaces> {
        if let Self::Namespaces(namespaces) = self { Some(namespaces) } else { None }
    }

    pub(super) fn namespaces(&self) -> impl Iterator<Item = &NetnsState> {
        self.in_place().into_iter().flat_map(|namespaces| namespaces.all.values())
    }

    pub(super) fn namespaces_mut(&mut self) -> impl Iterator<Item = &mut NetnsState> {
        self.in_place_mut().into_iter().flat_map(|namespaces| namespaces.all.values_mut())
    }
}

/// The name under which a proxy's listeners are handed on.
pub(super) const PROXY: &str = "proxy";
/// Other groups of listeners have their namespace's number.
const PROXY_GROUP: u64 = 0;
