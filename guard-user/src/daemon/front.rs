//! How clients come to the daemon: steered by the kernel, or by dialling a proxy's address.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use guard_engine::Policy;
use socket2::Socket;

use super::site::{self, Site};
use super::sites::Sites;
use crate::relay::{Relay, Route};

pub(super) enum Front {
    Sites(Box<Sites>),
    Proxy { sockets: Vec<Arc<Socket>>, address: SocketAddr, upstream: SocketAddr },
}

impl Front {
    pub(super) fn describe(&self, policy: &Policy) -> String {
        match self {
            Self::Proxy { address, upstream, .. } => {
                format!("listening on {address} for {upstream}")
            }
            Self::Sites(sites) => {
                let ports: Vec<_> =
                    site::ports(&sites.entries(policy)).iter().map(u16::to_string).collect();
                format!("protecting port {}", ports.join(", "))
            }
        }
    }

    pub(super) fn listen(&self, relay: &Relay) {
        for site in self.sites() {
            site.listen(relay);
        }
        if let Self::Proxy { sockets, address, upstream } = self {
            let route = Route::Proxy { port: address.port(), server: *upstream };
            relay.listen(PROXY_GROUP, sockets, &route);
        }
    }

    pub(super) fn unlisten(&self, relay: &Relay) {
        for site in self.sites() {
            relay.unlisten(site.kernel.namespace.id);
        }
        relay.unlisten(PROXY_GROUP);
    }

    /// Each listener comes with the name under which a successor looks for it.
    pub(super) fn bequest(&self) -> Vec<(String, BorrowedFd<'_>)> {
        let mut files = Vec::new();
        for site in self.sites() {
            files.extend(site.listeners.iter().map(|socket| (site.name(), socket.as_fd())));
        }
        if let Self::Proxy { sockets, .. } = self {
            files.extend(sockets.iter().map(|socket| (PROXY.to_owned(), socket.as_fd())));
        }
        files
    }

    /// Closes the listeners, and detaches the steering unless it is pinned.
    pub(super) fn close(&mut self) {
        match self {
            Self::Sites(sites) => sites.all.clear(),
            Self::Proxy { sockets, .. } => sockets.clear(),
        }
    }

    pub(super) fn sites(&self) -> impl Iterator<Item = &Site> {
        let sites = if let Self::Sites(sites) = self { Some(&sites.all) } else { None };
        sites.into_iter().flat_map(|all| all.values())
    }

    pub(super) fn sites_mut(&mut self) -> impl Iterator<Item = &mut Site> {
        let sites = if let Self::Sites(sites) = self { Some(&mut sites.all) } else { None };
        sites.into_iter().flat_map(|all| all.values_mut())
    }
}

/// The name under which a proxy's listeners are handed on.
pub(super) const PROXY: &str = "proxy";
/// Other groups of listeners have their namespace's number.
const PROXY_GROUP: u64 = 0;
