//! Remembers the CORS headers that the server gives to each origin.
//!
//! A browser hides any reply that lacks them, so a page could not tell a refusal from an outage.
//! The guard repeats what the server has answered, a preflight included, and allows nothing more.

use std::collections::HashMap;

use parking_lot::RwLock;

use crate::wire::http::{self, Headers};

/// It maps a port and an origin to header lines.
type Known = HashMap<(u16, Vec<u8>), Vec<u8>>;

#[derive(Default)]
pub(crate) struct CorsCache(RwLock<Known>);

impl CorsCache {
    /// Learns from the server's reply to a request from this origin.
    pub(crate) fn note(&self, port: u16, origin: &[u8], status: u16, reply: Headers<'_>) {
        let allowed = reply.first(ALLOW_ORIGIN);
        let mut lines = Vec::new();
        for name in [ALLOW_ORIGIN, "Access-Control-Allow-Credentials", EXPOSE_HEADERS] {
            for value in reply.values(name) {
                http::write_header(name, value, &mut lines);
            }
        }
        let entry = allowed.filter(|_| origin.len() + lines.len() <= MAX_ENTRY).map(|allowed| {
            if allowed != ANY {
                http::write_header("Vary", "Origin", &mut lines);
            }
            (if allowed == ANY { ANY } else { origin }, lines)
        });
        // Servers leave the headers out of their own crashes and unknown routes.
        if entry.is_none() && status >= 300 {
            return;
        }
        // Nearly every reply repeats what is known, so threads need not wait for each other.
        let is_known = |known: &Known| {
            let find = |key| Some((key, known.get(&(port, <[u8]>::to_vec(key)))?));
            find(origin).or_else(|| find(ANY)) == entry.as_ref().map(|(key, lines)| (*key, lines))
        };
        if is_known(&self.0.read()) {
            return;
        }
        let mut known = self.0.write();
        known.remove(&(port, origin.to_vec()));
        let Some((key, lines)) = entry else {
            known.remove(&(port, ANY.to_vec()));
            return;
        };
        // A client that makes up origins must not fill the memory.
        if known.len() >= MAX_ORIGINS {
            known.clear();
        }
        known.insert((port, key.to_vec()), lines);
    }

    /// Appends the header lines for this origin, if the server is known to allow it.
    pub(crate) fn write(&self, port: u16, origin: &[u8], out: &mut Vec<u8>) {
        let known = self.0.read();
        let lines = [origin, ANY].into_iter().find_map(|key| known.get(&(port, key.to_vec())));
        out.extend(lines.into_iter().flatten());
    }
}

const ALLOW_ORIGIN: &str = "Access-Control-Allow-Origin";
const EXPOSE_HEADERS: &str = "Access-Control-Expose-Headers";
const ANY: &[u8] = b"*";
const MAX_ORIGINS: usize = 1024;
const MAX_ENTRY: usize = 2048;
