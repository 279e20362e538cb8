//! Who is calling: an address, and the API keys that a request shows.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use sha2::{Digest, Sha256};

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) address: IpAddr,
    /// The port that it dialled.
    pub(crate) port: u16,
    /// The SHA-256 of each API key that it shows. The server may take any one of them.
    pub(crate) keys: Vec<String>,
}

/// Whom a ban is for.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Offender {
    /// The SHA-256 of an API key, in hex.
    Key(String),
    /// A client's address.
    Address(IpAddr),
}

impl Caller {
    /// Returns its keys or, if it shows none, its address.
    pub(crate) fn identity(&self) -> String {
        let mut keys = self.keys.clone();
        keys.sort();
        if keys.is_empty() { self.address.to_string() } else { keys.concat() }
    }

    pub(crate) fn add_key(&mut self, key: &[u8]) {
        let hash = hex::encode(Sha256::digest(key));
        if !key.is_empty() && self.keys.len() <= MAX_KEYS && !self.keys.contains(&hash) {
            self.keys.push(hash);
        }
    }
}

impl FromStr for Offender {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address =
            text.parse().ok().map(|address: IpAddr| Self::Address(address.to_canonical()));
        address
            .or(key_hash(text).map(Self::Key))
            .ok_or("expected an address, or an API key's SHA-256 in hex")
    }
}

impl fmt::Display for Offender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(hash) => hash.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

pub(crate) fn key_hash(text: &str) -> Option<String> {
    (text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| text.to_lowercase())
}

/// Each key could become an offender, and so fill the table of offenders.
pub(crate) const MAX_KEYS: usize = 8;
