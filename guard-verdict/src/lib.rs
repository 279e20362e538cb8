//! What the daemon and the model sidecar share.
//!
//! The daemon sends [`proto::Request`]s over a [`link`] of shared memory, or over [`grpc`]. A
//! [`Service`] turns them into prompts and batches those for its [`Scorer`]s, which are local
//! models in the sidecar, or [`remote`] servers.

pub mod entities;
mod family;
mod fast;
pub mod grpc;
pub mod link;
mod region;
pub mod remote;
mod scorer;
mod service;
mod template;
mod tls;
mod windows;

pub use self::family::Family;
pub use self::fast::Embedder;
pub use self::scorer::{Job, Score, Scorer, SelfTest, parse_categories, probability};
pub use self::service::{Classifier, Connection, ENTITIES_MARK, ENTITIES_TEXT, Service};
pub use self::template::{Prompt, Taxonomy, Template};
pub use self::tls::tls_provider;

#[allow(unreachable_pub, clippy::all)]
pub mod proto {
    tonic::include_proto!("streamguard.verdict.v1");

    pub mod triton {
        tonic::include_proto!("inference");
    }
}

/// Locks a mutex, even if it is poisoned.
///
/// This is kept for compatibility. New code uses `parking_lot`, whose locks are never poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
