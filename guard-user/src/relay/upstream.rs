//! The server behind a proxy: its name, and the addresses that this has now.

use std::fmt;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use hyper::Uri;
use log::{info, warn};

pub(crate) struct Upstream {
    /// An IPv6 address has no brackets here.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// It is present for an `https://` server, and is what its requests are addressed to.
    pub(crate) authority: Option<String>,
    /// The first is the one that is dialled. The list is never empty.
    addresses: ArcSwap<Vec<SocketAddr>>,
}

impl Upstream {
    /// Takes `HOST:PORT`, with or without `http://`, or `https://HOST[:PORT]`.
    pub(crate) fn parse(text: &str) -> Result<Arc<Self>> {
        const EXPECTED: &str = "expected HOST:PORT or https://HOST[:PORT]";
        let uri: Uri = text.trim().trim_end_matches('/').parse().context(EXPECTED)?;
        let authority = uri.authority().context(EXPECTED)?;
        ensure!(
            uri.path_and_query().is_none_or(|target| target == "/"),
            "leave the path out; each client gives its own, such as /v1/chat/completions"
        );
        ensure!(!authority.as_str().contains('@'), "leave the user out; clients send their keys");
        let is_https = match uri.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("https") => true,
            Some("http") | None => false,
            Some(_) => bail!(EXPECTED),
        };
        let has_port = authority.as_str() != authority.host();
        let port = authority.port_u16().or((is_https && !has_port).then_some(443));
        let port = port.context(EXPECTED)?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let addresses = resolve(&host, port).map_err(|error| anyhow::anyhow!("{host}: {error}"))?;
        let authority = is_https.then(|| authority.as_str().trim_end_matches(":443").to_owned());
        Ok(Arc::new(Self { host, port, authority, addresses: ArcSwap::from_pointee(addresses) }))
    }

    pub(crate) fn at(address: SocketAddr) -> Arc<Self> {
        let host = address.ip().to_string();
        let addresses = ArcSwap::from_pointee(vec![address]);
        Arc::new(Self { host, port: address.port(), authority: None, addresses })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.addresses.load()[0]
    }

    /// Fails unless one of its first addresses takes a connection. It sends nothing.
    pub(crate) fn probe(&self) -> io::Result<()> {
        let connect = |address| TcpStream::connect_timeout(address, PROBE_TIMEOUT).map(drop);
        let addresses = self.addresses.load_full();
        connect(&addresses[0]).or_else(|error| addresses.get(1).map_or(Err(error), connect))
    }

    /// The next connection tries another of its addresses.
    pub(super) fn note_unreachable(&self, address: SocketAddr) {
        self.addresses.rcu(|known| {
            let mut addresses = known.to_vec();
            addresses.rotate_left(usize::from(known[0] == address));
            addresses
        });
    }

    /// Keeps its addresses up to date. A look-up can take seconds, so it has a thread of its own.
    pub(crate) fn follow_name(self: &Arc<Self>) -> io::Result<()> {
        if self.host.parse::<IpAddr>().is_ok() {
            return Ok(());
        }
        let upstream = Arc::downgrade(self);
        thread::Builder::new().name("resolver".into()).spawn(move || follow(&upstream)).map(drop)
    }

    /// The address that is in use stays first for as long as the name has it.
    fn adopt(&self, mut found: Vec<SocketAddr>) {
        let current = self.address();
        match found.iter().position(|address| *address == current) {
            Some(in_use) => found.rotate_left(in_use),
            None => info!("{} is now at {}", self.host, found[0]),
        }
        self.addresses.store(Arc::new(found));
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.authority {
            Some(authority) => write!(formatter, "https://{authority}"),
            None => self.address().fmt(formatter),
        }
    }
}

/// Gives at least one address.
fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::from_iter((host, port).to_socket_addrs()?);
    // `localhost` has both families, and inference servers listen on IPv4 by default.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    addresses.first().ok_or_else(|| io::Error::other("the name has no address"))?;
    Ok(addresses)
}

fn follow(upstream: &Weak<Upstream>) {
    let mut has_failed = false;
    loop {
        thread::sleep(RESOLVE_EVERY);
        let Some(upstream) = upstream.upgrade() else { return };
        let found = resolve(&upstream.host, upstream.port);
        if let Some(error) = found.as_ref().err().filter(|_| !has_failed) {
            warn!("cannot resolve {}, so its last addresses stay: {error}", upstream.host);
        }
        has_failed = found.map(|found| upstream.adopt(found)).is_err();
    }
}

const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
/// The system's resolver does not tell how long an answer holds.
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
