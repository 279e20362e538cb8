//! Counts each steered connection by sequence number, so that retransmits are free, and cuts it
//! at its ceiling.

use aya_log_ebpf::{debug, warn};
use guard_common::{CeilingHit, Counter, Direction, FlowKey};

use crate::maps::{self, Flow, Progress};
use crate::packet::{self, Packet};
use crate::segment::{ACK, RST, SYN, Segment};

pub(crate) enum Verdict {
    Pass,
    Drop,
    /// The packet has been rewritten into a reset for the client.
    SendReset,
}

#[inline(always)]
pub(crate) fn request(packet: &impl Packet) -> Verdict {
    let Some(segment) = Segment::parse(packet, Direction::Request) else { return Verdict::Pass };
    // Only new connections: an open one must still get its ending, and is refused by the daemon.
    if segment.flags & (SYN | ACK) == SYN
        && maps::is_quarantined(&segment.key)
        && !maps::is_exempt(&segment.key)
    {
        maps::count(Counter::Quarantined as u32);
        return Verdict::Drop;
    }
    if segment.flags & (SYN | RST | ACK) != ACK || is_idle(&segment) {
        return Verdict::Pass;
    }
    let Some(flow) = maps::flow(&segment.key) else { return Verdict::Pass };
    if segment.payload == 0 && flow.over_since == 0 && flow.state != Flow::CUT {
        return Verdict::Pass;
    }
    let advance = flow.request.distance(segment.end());
    // TCP has not validated the segment yet, and a blind forgery must not cut a connection.
    if flow.state == 0 || advance.abs() > WINDOW || flow.reply.distance(segment.ack).abs() > WINDOW
    {
        return Verdict::Pass;
    }

    if flow.state == Flow::COUNTING {
        let ceiling = maps::ceiling(&segment.key).request;
        let reached = flow.request.bytes;
        let end = if segment.payload > 0 { reached + advance.max(0) as u64 } else { reached };
        if end <= ceiling {
            flow.request.bytes = end;
            flow.over_since = 0;
            return Verdict::Pass;
        }
        let now = packet::now();
        if flow.over_since == 0 || flow.over_ceiling != ceiling {
            maps::note_over_ceiling(&segment.key);
            flow.over_since = now;
            flow.over_ceiling = ceiling;
        }
        // A fast client can outrun a daemon that is about to move the ceiling, say to deliver a
        // 413. So the segment that crosses it passes, as it may hold the request's head, and later
        // ones are dropped for the client to send again.
        if now.wrapping_sub(flow.over_since) < GRACE_NS {
            if end == reached || end.saturating_sub(u64::from(segment.payload)) < ceiling {
                flow.request.bytes = end;
                return Verdict::Pass;
            }
            maps::count(Counter::RequestDeferred as u32);
            return Verdict::Drop;
        }
        cut(packet, flow, &segment.key, Direction::Request, ceiling);
    }
    // One reset can miss the client's window, so every later packet is answered too.
    maps::count(Counter::RequestDropped as u32);
    reset(packet, &segment, Direction::Request)
}

#[inline(always)]
pub(crate) fn reply(packet: &impl Packet, segment: &Segment) -> Verdict {
    if segment.flags & RST != 0 || (segment.flags & SYN == 0 && is_idle(segment)) {
        return Verdict::Pass;
    }
    let Some(flow) = maps::flow(&segment.key) else { return Verdict::Pass };
    if segment.flags & SYN != 0 {
        begin(flow, segment);
        return Verdict::Pass;
    }

    if flow.state == Flow::COUNTING {
        let advance = flow.reply.distance(segment.end());
        if advance <= 0 || segment.payload == 0 {
            return Verdict::Pass;
        }
        let bytes = flow.reply.bytes + advance as u64;
        if bytes <= flow.reply_allowed {
            flow.reply.bytes = bytes;
            return Verdict::Pass;
        }
        let ceiling = maps::ceiling(&segment.key).reply;
        if bytes <= ceiling {
            flow.reply.bytes = bytes;
            flow.reply_allowed = ceiling.min(bytes + LOOKUP_EVERY);
            return Verdict::Pass;
        }
        cut(packet, flow, &segment.key, Direction::Reply, ceiling);
    }
    if flow.state != Flow::CUT {
        return Verdict::Pass;
    }
    maps::count(Counter::ReplyDropped as u32);
    reset(packet, segment, Direction::Reply)
}

/// Whether it has nothing to count, and no connection to stop. Each token brings such an ACK.
#[inline(always)]
fn is_idle(segment: &Segment) -> bool {
    segment.payload == 0 && !maps::may_be_over_ceiling(&segment.key)
}

/// Starts counting at the SYN-ACK: the kernel wrote it, so both of its numbers can be trusted.
#[inline(always)]
fn begin(flow: &mut Flow, segment: &Segment) {
    let origin = u64::from(segment.sequence.wrapping_add(1));
    if flow.awaits_handshake != 0 {
        *flow = Flow {
            request: Progress { origin: u64::from(segment.ack), bytes: 0 },
            reply: Progress { origin, bytes: 0 },
            state: Flow::COUNTING,
            ..Flow::default()
        };
    } else if flow.reply.origin != origin {
        // A connection that was not steered has the ports of one that was.
        maps::forget(&segment.key);
    }
}

#[inline(always)]
fn cut(packet: &impl Packet, flow: &mut Flow, key: &FlowKey, direction: Direction, ceiling: u64) {
    maps::note_over_ceiling(key);
    flow.state = Flow::CUT;
    if maps::report(&CeilingHit { flow: *key, direction: direction as u32, ceiling }) {
        debug!(packet, "cut a connection at {} bytes", ceiling);
    } else {
        maps::count(Counter::HitLost as u32);
        warn!(packet, "cut a connection at {} bytes, but the event ring is full", ceiling);
    }
}

#[inline(always)]
fn reset(packet: &impl Packet, segment: &Segment, direction: Direction) -> Verdict {
    if segment.rewrite_as_reset(packet, direction).is_none() {
        return Verdict::Drop;
    }
    maps::count(Counter::ResetSent as u32);
    Verdict::SendReset
}

/// Further than this from the last byte seen, a segment is not taken for part of the connection.
const WINDOW: i64 = 32 << 20;
/// How long the daemon has to move a ceiling that a request has reached.
const GRACE_NS: u64 = 500_000_000;
/// Reply bytes between two looks at the ceiling; well within its slack.
const LOOKUP_EVERY: u64 = 4096;
