//! What crosses a boundary: the BPF maps' keys, values and events, and the sidecar's [`ring`].
#![no_std]

#[cfg(not(target_arch = "bpf"))]
pub mod ring;
#[doc(hidden)]
pub mod shortcut;

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

/// One TCP connection. IPv4 addresses are stored as `::ffff:a.b.c.d`; ports are in host order.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct FlowKey {
    pub client: [u8; 16],
    pub server: [u8; 16],
    pub client_port: u16,
    pub server_port: u16,
}

impl FlowKey {
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self {
            client: octets(client),
            server: octets(server),
            client_port: client.port(),
            server_port: server.port(),
        }
    }

    pub fn client_address(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.client).to_canonical(), self.client_port)
    }
}

/// How many bytes a connection may carry each way, counted from its first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Ceiling {
    pub request: u64,
    pub reply: u64,
}

/// Sent to the daemon when the kernel cuts a connection.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CeilingHit {
    pub flow: FlowKey,
    /// A [`Direction`].
    pub direction: u32,
    /// The ceiling that was passed.
    pub ceiling: u64,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Direction {
    Request,
    Reply,
}

/// Slots of the `COUNTERS` map. Each reason for a drop has its own.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Counter {
    /// A connection attempt was handed to the daemon.
    Steered,
    /// A connection attempt was refused because the daemon has no listener for it.
    NoListener,
    /// A request packet past the ceiling was dropped while the daemon could still move it.
    RequestDeferred,
    /// A request packet of a cut connection was dropped.
    RequestDropped,
    /// A reply packet of a cut connection was dropped.
    ReplyDropped,
    /// A dropped packet was turned into a TCP reset.
    ResetSent,
    /// A [`CeilingHit`] did not fit into the ring buffer.
    HitLost,
    /// A packet from a quarantined address was dropped.
    Quarantined,
}

impl Counter {
    pub const ALL: [Self; 8] = [
        Self::Steered,
        Self::NoListener,
        Self::RequestDeferred,
        Self::RequestDropped,
        Self::ReplyDropped,
        Self::ResetSent,
        Self::HitLost,
        Self::Quarantined,
    ];
}

/// Slot of the IPv4 listener in the `LISTENERS` map.
pub const LISTENER_V4: u32 = 0;
/// Slot of the IPv6 listener in the `LISTENERS` map.
pub const LISTENER_V6: u32 = 1;
/// Slot of a socket that only the daemon holds, and that therefore goes when the daemon does.
pub const SIGN_OF_LIFE: u32 = 2;
/// The size of a value of the `FLOWS` map.
pub const FLOW_BYTES: usize = 64;

/// Where a port's bit lies in the `PORTS` bitmap: the word and the mask.
pub const fn port_bit(port: u16) -> (u32, u64) {
    (port as u32 / 64, 1 << (port % 64))
}

#[cfg(feature = "user")]
#[allow(unsafe_code)]
mod pod {
    // SAFETY: `repr(C)`, 36 bytes of integers with no padding; every bit pattern is valid.
    unsafe impl aya::Pod for super::FlowKey {}
    // SAFETY: `repr(C)`, two `u64`; every bit pattern is valid.
    unsafe impl aya::Pod for super::Ceiling {}
}
