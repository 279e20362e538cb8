//! What a write's program needs to know of its socket.

use aya_ebpf::Global;
use aya_ebpf::helpers::bpf_skc_to_tcp_sock;
use aya_ebpf::programs::SkMsgContext;

#[inline(always)]
pub(crate) fn peer_port(message: &SkMsgContext) -> u16 {
    // SAFETY: the kernel passes a valid context. The verifier wants the field read whole.
    u32::from_be(unsafe { (&raw const (*message.msg).remote_port).read_volatile() }) as u16
}

/// The sequence number that the next byte written to TCP would get.
#[inline(always)]
pub(crate) fn next_sequence(message: &SkMsgContext) -> Option<u32> {
    // SAFETY: the context is valid, and the verifier checks the offset against the kernel's type.
    unsafe {
        let tcp = bpf_skc_to_tcp_sock((*message.msg).__bindgen_anon_3.sk.cast());
        if tcp.is_null() {
            return None;
        }
        Some(tcp.cast::<u8>().add(WRITE_SEQ_AT.load() as usize).cast::<u32>().read_volatile())
    }
}

/// Where `write_seq` lies in this kernel's `tcp_sock`. The daemon fills it in.
#[unsafe(no_mangle)]
static WRITE_SEQ_AT: Global<u32> = Global::new(0);
