//! A client's first TLS message, which waits for its answer until the server has chosen a protocol.

use rustls::server::Acceptor;

/// Which versions of HTTP one side offers the other, by ALPN.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::relay) enum Offer {
    Http1,
    Http2,
    Both,
}

pub(super) struct Greeting {
    /// The client's connection reads these again, once it has its configuration.
    pub(super) bytes: Vec<u8>,
    /// It is absent once the message is whole.
    acceptor: Option<Acceptor>,
    pub(super) offer: Offer,
}

impl Offer {
    pub(in crate::relay) const ALL: [Self; 3] = [Self::Http1, Self::Http2, Self::Both];

    pub(in crate::relay) fn protocols(self) -> Vec<Vec<u8>> {
        let names: &[&[u8]] = match self {
            Self::Http1 => &[HTTP1],
            Self::Http2 => &[HTTP2],
            Self::Both => &[HTTP2, HTTP1],
        };
        names.iter().map(|name| name.to_vec()).collect()
    }
}

impl Greeting {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            bytes: Vec::new(),
            acceptor: Some(Acceptor::default()),
            offer: Offer::Http1,
        })
    }

    /// Gives the name that the client asks for, if any, once the message is whole or has failed.
    pub(super) fn read(&mut self, mut bytes: &[u8]) -> Option<Option<String>> {
        self.bytes.extend_from_slice(bytes);
        let acceptor = self.acceptor.as_mut()?;
        let accepted = loop {
            if bytes.is_empty() {
                return None;
            }
            match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
                Some(None) => {}
                // The client's connection finds the same fault, and sends the alert.
                outcome => break outcome.flatten(),
            }
        };
        self.acceptor = None;
        let Some(hello) = accepted.as_ref().map(|it| it.client_hello()) else { return Some(None) };
        let has = |name| hello.alpn().is_some_and(|mut names| names.any(|it| it == name));
        self.offer = match (has(HTTP2), has(HTTP1)) {
            (false, _) => Offer::Http1,
            (true, false) => Offer::Http2,
            (true, true) => Offer::Both,
        };
        Some(hello.server_name().map(str::to_owned))
    }
}

const HTTP1: &[u8] = b"http/1.1";
pub(super) const HTTP2: &[u8] = b"h2";
