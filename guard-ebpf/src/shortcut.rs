//! Hands a server's small writes straight to the daemon's socket, so that they skip TCP and IP.
//!
//! The kernel's redirect has no flow control, and a reader gets redirected bytes before those of
//! TCP. So a write is redirected only while nothing unread has gone by TCP, and only a few writes
//! ahead of the daemon. All else goes by TCP, which pushes back as it always does.

use aya_ebpf::bindings::sk_action::SK_PASS;
use aya_ebpf::programs::{SkMsgContext, TcContext};
use guard_common::shortcut::{CLOSED, Counter, RESET, name};

use crate::ceiling::Verdict;
use crate::maps;
use crate::segment::{ACK, RST, SYN, Segment};
use crate::socket;

/// Decides which way one write of a server goes. The kernel holds the socket's lock meanwhile.
#[inline(always)]
pub(crate) fn send(message: &SkMsgContext) -> Option<()> {
    let port = socket::peer_port(message);
    let sequence = socket::next_sequence(message)?;
    let slot = maps::slot(port)?;
    let origin = slot.origin.load();
    let redirected = slot.redirected.load();
    let written = sequence.wrapping_sub(origin).wrapping_add(redirected);
    // A socket whose slot has gone to another connection fails both tests, by its sequence number.
    let room = if written == slot.read.load() {
        MAX_UNREAD_WRITES
    } else if sequence == slot.sequence.load() {
        slot.room.load()
    } else {
        0
    };
    let size = message.size();
    if room == 0
        || size > MAX_WRITE
        || maps::RECEIVERS.redirect_msg(message, name(port, origin), INGRESS) != i64::from(SK_PASS)
    {
        slot.room.store(0);
        return None;
    }
    slot.room.store(room - 1);
    slot.sequence.store(sequence);
    slot.redirected.store(redirected.wrapping_add(size));
    slot.redirected_end.store(written.wrapping_add(size));
    maps::count(Counter::ShortcutWrites as u32);
    Some(())
}

/// Watches a server's SYN-ACK, FIN or reset on its way to the daemon.
#[inline(always)]
pub(crate) fn watch(packet: &TcContext, segment: &Segment, origin: &mut u32) -> Verdict {
    if segment.flags & SYN != 0 {
        *origin = segment.sequence.wrapping_add(1);
        return Verdict::Pass;
    }
    let Some(slot) = maps::slot(segment.key.client_port) else { return Verdict::Pass };
    if slot.origin.load() != *origin {
        return Verdict::Pass;
    }
    if segment.flags & RST == 0 {
        slot.ending.store(CLOSED);
        return Verdict::Pass;
    }
    let unread = slot.redirected_end.load().wrapping_sub(slot.read.load());
    if !(1..=MAX_UNREAD_WRITES * MAX_WRITE).contains(&unread) {
        return Verdict::Pass;
    }
    // A reset destroys the redirected bytes that wait, so it becomes a FIN, which follows them.
    // One without ACK only answers the daemon's packet to a socket that is gone already.
    maps::count(Counter::ResetDeferred as u32);
    if slot.ending.load() == 0
        && segment.flags & ACK != 0
        && segment.rewrite_as_fin(packet).is_some()
    {
        slot.ending.store(RESET);
        Verdict::Pass
    } else {
        Verdict::Drop
    }
}

/// `BPF_F_INGRESS`: the bytes go to the socket's reader, and not out of it.
const INGRESS: u64 = 1;
/// Each write takes about 1 KiB of the kernel's memory, besides its bytes.
const MAX_UNREAD_WRITES: u32 = 16;
/// A token's event is far smaller.
const MAX_WRITE: u32 = 4096;
