//! Keeps each listener on a followed port shut until the daemon has released it.
//!
//! Both programs hang on the root cgroup, so they see the sockets of every network namespace. The
//! gate goes by socket, since Linux 6.1 does not tell it a packet's namespace.
#![no_std]
#![no_main]
// The map and program macros export their items by name.
#![allow(unsafe_code)]

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_SOCK_OPS_TCP_LISTEN_CB, BPF_TCP_LISTEN};
use aya_ebpf::helpers::{bpf_get_socket_cookie, bpf_sk_fullsock};
use aya_ebpf::macros::{cgroup_skb, map, sock_ops};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::{SkBuffContext, SockOpsContext};
use guard_common::port_bit;

#[cgroup_skb(ingress)]
fn sg_gate(ctx: SkBuffContext) -> i32 {
    let Some(port) = listening_port(&ctx) else { return PASS };
    if !is_gated(port) {
        return PASS;
    }
    // SAFETY: the context is the running program's.
    let cookie = unsafe { bpf_get_socket_cookie(ctx.skb.skb.cast()) };
    if RELEASED.get_ptr(cookie).is_some() {
        return PASS;
    }
    if let Some(dropped) = DROPPED.get_ptr_mut(0) {
        // SAFETY: the slot belongs to this CPU, and the program is not migrated while it runs.
        unsafe { *dropped += 1 };
    }
    // The listener may be older than the gate, and so never have been announced.
    wake_daemon(port);
    DROP
}

#[sock_ops]
fn sg_listen(ctx: SockOpsContext) -> u32 {
    let port = ctx.local_port() as u16;
    if ctx.op() == BPF_SOCK_OPS_TCP_LISTEN_CB && is_gated(port) {
        wake_daemon(port);
    }
    PASS as u32
}

/// Returns the port of the socket that the packet is for, if that is a TCP listener.
#[inline(always)]
fn listening_port(ctx: &SkBuffContext) -> Option<u16> {
    // SAFETY: the kernel keeps the context and its socket alive while the program runs, and both
    // pointers are checked for null. The reads are volatile because merged loads are refused.
    unsafe {
        let socket = (&raw const (*ctx.skb.skb).__bindgen_anon_2.sk).read_volatile();
        if socket.is_null() || (&raw const (*socket).state).read_volatile() != BPF_TCP_LISTEN {
            return None;
        }
        let socket = bpf_sk_fullsock(socket);
        if socket.is_null() || (&raw const (*socket).protocol).read_volatile() != TCP {
            return None;
        }
        Some((&raw const (*socket).src_port).read_volatile() as u16)
    }
}

#[inline(always)]
fn is_gated(port: u16) -> bool {
    let (word, mask) = port_bit(port);
    PORTS.get(word).is_some_and(|bits| bits & mask != 0)
}

#[inline(always)]
fn wake_daemon(port: u16) {
    let _is_woken_already = EVENTS.output::<u16>(&port, 0);
}

/// A bit for each gated port.
#[map]
static PORTS: Array<u64> = Array::with_max_entries(1024, 0);

/// The cookies of the listeners that may be reached. The kernel never uses a cookie twice.
#[map]
static RELEASED: HashMap<u64, u8> = HashMap::with_max_entries(65_536, BPF_F_NO_PREALLOC);

#[map]
static DROPPED: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);

const PASS: i32 = 1;
const DROP: i32 = 0;
const TCP: u32 = 6;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that can panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
