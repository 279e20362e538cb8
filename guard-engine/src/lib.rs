//! streamguard's logic, without I/O: bytes and the time go in, bytes and decisions come out.
//!
//! A driver makes one [`Session`] for each client connection of a [`Host`] and moves its bytes. A
//! [`Policy`] says what to look for; its [`Redactor`] masks plain text without any HTTP.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod caller;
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
mod rehearsal;
mod schema;
mod session;
pub mod text;
mod wildcard;
mod wire;

pub use caller::Offender;
pub use detect::{Action, Finding, Redactor, RedactorError};
pub use dialect::unlisted_fields;
pub use gate::Hold;
pub use host::Host;
pub use policy::{AuditSettings, Place, Protected, Service, Syslog, TlsFiles};
pub use policy::{Policy, PolicyError, Protocol, Remote, Scorer, Topic, VerdictSettings};
pub use rehearsal::{Reaction, Rehearsal};
pub use session::{Allowance, Command, Origin, Record, ServerEnd, Session};
