//! What a session and its driver tell each other, besides bytes.

use crate::policy::Policy;

/// What a driver must do with its sockets.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Command {
    /// Open a connection to the server.
    Connect,
    /// Reset the connection to the server. That is what stops generation.
    ResetServer,
    /// Send the client a FIN, and go on reading.
    FinishClient,
    /// Close the client's connection. The session is over.
    CloseClient,
    /// Reset the client's connection. The session is over.
    ResetClient,
    /// Move the kernel's ceiling.
    Allow(Allowance),
}

/// The most that a connection should carry, counted from its first byte: what it has carried, what
/// the limits still allow, and some slack.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Allowance {
    /// The bytes from the client.
    pub request: u64,
    /// The bytes to the client.
    pub reply: u64,
}

impl Allowance {
    /// Widens it for a connection whose bytes are wrapped, as in TLS records.
    #[must_use]
    pub fn with_overhead(self) -> Self {
        let widen = |bytes: u64| bytes.saturating_mul(2).saturating_add(4 * SLACK);
        Self { request: widen(self.request), reply: widen(self.reply) }
    }

    /// What a connection starts with.
    pub fn first(policy: &Policy) -> Self {
        if policy.monitors() {
            return Self { request: u64::MAX, reply: u64::MAX };
        }
        Self {
            request: policy.limits.request.saturating_add(SLACK),
            reply: policy.limits.reply.saturating_add(SLACK),
        }
    }
}

/// How far the kernel's ceiling lies above the limit.
pub(super) const SLACK: u64 = 16 * 1024;
