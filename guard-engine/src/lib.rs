//! streamguard's logic, without I/O: bytes and the time go in, bytes and decisions come out.
//!
//! A [`Policy`] says what to look for, and a [`Host`] shares it among connections. There are three
//! ways to apply it:
//!
//! - a [`Redactor`] masks plain text;
//! - an [`Exchange`] guards one request and its reply, whatever carries them;
//! - a [`Session`] guards a connection in HTTP/1 or HTTP/2, whose bytes a driver moves.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod caller;
pub mod check;
mod cors;
mod detect;
mod dialect;
mod entities;
mod error;
pub mod exchange;
mod flows;
mod gate;
mod host;
mod memory;
mod policy;
mod prefetch;
mod quarantine;
mod rehearsal;
mod request;
mod schema;
mod session;
mod task;
pub mod text;
pub mod trial;
mod wildcard;
mod wire;

pub use caller::Offender;
pub use detect::{Action, Finding, Redactor, RedactorError};
pub use dialect::unlisted_fields;
pub use entities::{EntityError, EntitySearch};
pub use exchange::{Exchange, Origin, Record, ServerEnd};
pub use gate::Hold;
pub use host::{Host, user_hash};
pub use policy::{
    AuditSettings, Place, PodSelector, Protected, ProtectedPods, Service, Syslog, TlsFiles,
};
pub use policy::{
    Policy, PolicyError, Protocol, Question, Remote, Scorer, Topic, UnknownScope, VerdictSettings,
};
pub use rehearsal::{Reaction, Rehearsal};
pub use session::{Allowance, Command, Session};
pub use task::Executor;
