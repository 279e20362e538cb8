//! One interface over XDP's and tc's packets. The kernel's helpers check every offset.

use core::mem::MaybeUninit;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_PSEUDO_HDR;
use aya_ebpf::helpers::{
    bpf_ktime_get_ns, bpf_redirect, bpf_skb_change_tail, bpf_skb_load_bytes, bpf_xdp_adjust_tail,
    bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes,
};
use aya_ebpf::programs::{TcContext, XdpContext};
use guard_common::FlowKey;

use crate::segment::fold;

pub(crate) trait Packet: EbpfContext {
    fn length(&self) -> u32;
    /// Writes nothing but bytes of the packet, and fills all of `bytes` unless it fails.
    fn copy_to(&self, at: u32, bytes: &mut [MaybeUninit<u8>]) -> Option<()>;
    fn store<const N: usize>(&self, at: u32, bytes: &[u8; N]) -> Option<()>;
    fn truncate(&self, length: u32) -> Option<()>;
    /// Fills in a zeroed TCP checksum from the sums of the pseudo-header and of the segment.
    fn set_checksum(&self, at: u32, pseudo_header: u32, segment: u32) -> Option<()>;

    /// For short fields only: each byte of the result may take a stack slot of eight.
    #[inline(always)]
    fn load<const N: usize>(&self, at: u32) -> Option<[u8; N]> {
        // Zeroing them would be a call to a loop over bytes, for every packet.
        let mut bytes = [MaybeUninit::uninit(); N];
        self.copy_to(at, &mut bytes)?;
        // SAFETY: they have all been written.
        Some(unsafe { bytes.as_ptr().cast::<[u8; N]>().read() })
    }

    #[inline(always)]
    fn load_into(&self, at: u32, bytes: &mut [u8]) -> Option<()> {
        // SAFETY: the layout is the same, and `copy_to` leaves no byte uninitialised.
        self.copy_to(at, unsafe { &mut *(&raw mut *bytes as *mut [MaybeUninit<u8>]) })
    }
}

impl Packet for XdpContext {
    #[inline(always)]
    fn length(&self) -> u32 {
        // SAFETY: the context is the running program's.
        unsafe { bpf_xdp_get_buff_len(self.ctx) as u32 }
    }

    #[inline(always)]
    fn copy_to(&self, at: u32, bytes: &mut [MaybeUninit<u8>]) -> Option<()> {
        let (to, length) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
        // SAFETY: the context is the running program's, and `bytes` has room for `length`.
        (unsafe { bpf_xdp_load_bytes(self.ctx, at, to, length) } == 0).then_some(())
    }

    #[inline(always)]
    fn store<const N: usize>(&self, at: u32, bytes: &[u8; N]) -> Option<()> {
        let from = bytes.as_ptr().cast_mut().cast();
        // SAFETY: the context is the running program's, and the helper only reads `N` bytes.
        (unsafe { bpf_xdp_store_bytes(self.ctx, at, from, N as u32) } == 0).then_some(())
    }

    #[inline(always)]
    fn truncate(&self, length: u32) -> Option<()> {
        let change = length.wrapping_sub(self.length()) as i32;
        // SAFETY: the context is the running program's, and no pointer into the packet is held.
        (unsafe { bpf_xdp_adjust_tail(self.ctx, change) } == 0).then_some(())
    }

    #[inline(always)]
    fn set_checksum(&self, at: u32, pseudo_header: u32, segment: u32) -> Option<()> {
        self.store(at, &(!fold(pseudo_header + segment)).to_ne_bytes())
    }
}

impl Packet for TcContext {
    #[inline(always)]
    fn length(&self) -> u32 {
        self.len()
    }

    #[inline(always)]
    fn copy_to(&self, at: u32, bytes: &mut [MaybeUninit<u8>]) -> Option<()> {
        let (to, length) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
        // SAFETY: the context is the running program's, and `bytes` has room for `length`.
        (unsafe { bpf_skb_load_bytes(self.as_ptr(), at, to, length) } == 0).then_some(())
    }

    #[inline(always)]
    fn store<const N: usize>(&self, at: u32, bytes: &[u8; N]) -> Option<()> {
        TcContext::store(self, at as usize, bytes, 0).ok()
    }

    #[inline(always)]
    fn truncate(&self, length: u32) -> Option<()> {
        // SAFETY: the context is the running program's, and no pointer into the packet is held.
        (unsafe { bpf_skb_change_tail(self.skb.skb, length, 0) } == 0).then_some(())
    }

    #[inline(always)]
    fn set_checksum(&self, at: u32, pseudo_header: u32, segment: u32) -> Option<()> {
        // Under checksum offload the field must hold the pseudo-header's sum alone. The helper
        // knows which applies, and ignores the second call then.
        let flags = u64::from(BPF_F_PSEUDO_HDR);
        self.l4_csum_replace(at as usize, 0, u64::from(pseudo_header), flags).ok()?;
        self.l4_csum_replace(at as usize, 0, u64::from(segment), 0).ok()
    }
}

/// Makes a key whose addresses are both `::ffff:0.0.0.0`.
#[inline(always)]
pub(crate) fn key_of_ports(client_port: u16, server_port: u16) -> FlowKey {
    let mut key = MaybeUninit::<FlowKey>::uninit();
    let fields = key.as_mut_ptr();
    // SAFETY: a key is aligned to 4, and is two addresses of four words and then the two ports. All
    // are written. The stores are volatile, or they would become a call to a loop over bytes.
    unsafe {
        for index in 0..8 {
            let word = if index % 4 == 2 { u32::from_ne_bytes([0, 0, 0xff, 0xff]) } else { 0 };
            fields.cast::<u32>().add(index).write_volatile(word);
        }
        (&raw mut (*fields).client_port).write(client_port);
        (&raw mut (*fields).server_port).write(server_port);
        key.assume_init()
    }
}

/// Sends an arriving packet out of the interface that it came in on.
#[inline(always)]
pub(crate) fn send_back(ctx: &TcContext) -> i32 {
    // SAFETY: the context is the running program's.
    unsafe { bpf_redirect((*ctx.skb.skb).ifindex, 0) as i32 }
}

/// Nanoseconds since boot.
#[inline(always)]
pub(crate) fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}
