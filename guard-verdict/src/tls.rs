//! The cryptography of every TLS connection, in the daemon and in the sidecar.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};

/// Keep it the only one in the build. With two, the Kubernetes client cannot choose, and panics.
#[expect(deprecated, reason = "it has no post-quantum exchange, but builds without cmake")]
pub fn tls_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}
