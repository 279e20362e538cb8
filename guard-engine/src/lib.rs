//! streamguard's logic, without I/O: bytes and the time go in, bytes and decisions come out.
//!
//! A driver makes one [`Session`] for each client connection of a [`Host`] and moves its bytes. A
//! [`Policy`] says what to look for; its [`Redactor`] masks plain text without any HTTP.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod check;
mod cors;
mod detect;
mod dialect;
mod error;
mod flows;
mod gate;
mod host;
mod policy;
mod quarantine;
mod session;
pub mod text;
mod wire;

pub use detect::{Action, Finding, Redactor, RedactorError};
pub use dialect::unlisted_fields;
pub use flows::{Reaction, Rehearsal};
pub use gate::Hold;
pub use host::Host;
pub use policy::{AuditSettings, Place, Protected, Service, Syslog, TlsFiles};
pub use policy::{Policy, PolicyError, Protocol, Remote, Scorer, Topic, VerdictSettings};
pub use quarantine::Offender;
pub use session::{Allowance, Command, Origin, Record, ServerEnd, Session};

/// Empties a buffer. It keeps its memory for the next event, unless one large event grew it.
fn recycle(buffer: &mut Vec<u8>) {
    if buffer.capacity() > 128 * 1024 {
        *buffer = Vec::new();
    }
    buffer.clear();
}

/// For a list of large items that seldom has a second. A `Vec` would make room for four.
fn push_sparingly<T>(list: &mut Vec<T>, item: T) {
    list.reserve_exact(usize::from(list.is_empty()));
    list.push(item);
}
