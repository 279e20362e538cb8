//! Hands new connections for a protected port to the daemon's listener.

use aya_ebpf::bindings::sk_action::{SK_DROP, SK_PASS};
use aya_ebpf::programs::SkLookupContext;
use guard_common::{Counter, FlowKey, LISTENER_V4, LISTENER_V6};

use crate::maps;
use crate::segment::{TCP, mapped};

/// Reads one field of the context. Volatile, because the verifier refuses merged loads.
macro_rules! field {
    ($ctx:expr, $($field:tt)+) => {
        // SAFETY: the kernel passes a valid context that outlives the program.
        unsafe { (&raw const (*$ctx.lookup).$($field)+).read_volatile() }
    };
}

#[inline(always)]
pub(crate) fn steer(ctx: &SkLookupContext) -> u32 {
    let server_port = field!(ctx, local_port) as u16;
    if field!(ctx, protocol) != u32::from(TCP) || !maps::is_protected(server_port) {
        return SK_PASS;
    }

    let client_v4 = mapped(field!(ctx, remote_ip4).to_ne_bytes());
    let server_v4 = mapped(field!(ctx, local_ip4).to_ne_bytes());
    let mut key = FlowKey {
        client: client_v4,
        server: server_v4,
        client_port: u16::from_be(field!(ctx, remote_port)),
        server_port,
    };
    let mut listener = LISTENER_V4;
    if field!(ctx, family) != AF_INET {
        listener = LISTENER_V6;
        for word in 0..4 {
            let bytes = word * 4..word * 4 + 4;
            key.client[bytes.clone()].copy_from_slice(&field!(ctx, remote_ip6[word]).to_ne_bytes());
            key.server[bytes].copy_from_slice(&field!(ctx, local_ip6[word]).to_ne_bytes());
        }
    }

    // A pinned program outlives the daemon, whose ports anyone may then bind.
    if maps::is_exempt(&key) && maps::daemon_is_alive() {
        // A local client may have had these ports before; its ceiling must not carry over.
        maps::forget(&key);
        return SK_PASS;
    }
    if maps::LISTENERS.redirect_sk_lookup(ctx, listener, REPLACE).is_err() {
        // Passing would reach the server unguarded.
        maps::count(Counter::NoListener as u32);
        return SK_DROP;
    }
    maps::expect_handshake(&key);
    maps::count(Counter::Steered as u32);
    SK_PASS
}

const AF_INET: u32 = 2;
/// `BPF_SK_LOOKUP_F_REPLACE`: a predecessor's program may still be attached.
const REPLACE: u64 = 1;
