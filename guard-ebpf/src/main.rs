//! Steers the protected ports to the daemon, cuts connections that pass their byte ceiling, and
//! hands the servers' tokens to the daemon by a shortcut.
#![no_std]
#![no_main]
// The map and program macros export their items by name.
#![allow(unsafe_code)]

mod ceiling;
mod maps;
mod packet;
mod segment;
mod shortcut;
mod socket;
mod steer;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, sk_action, xdp_action};
use aya_ebpf::macros::{classifier, sk_lookup, sk_msg, xdp};
use aya_ebpf::programs::{SkLookupContext, SkMsgContext, TcContext, XdpContext};
use guard_common::Direction;

use crate::ceiling::Verdict;
use crate::segment::{FIN, RST, SYN, Segment};

#[sk_lookup]
fn sg_steer(ctx: SkLookupContext) -> u32 {
    steer::steer(&ctx)
}

#[xdp(frags)]
fn sg_request_xdp(ctx: XdpContext) -> u32 {
    match ceiling::request(&ctx) {
        Verdict::Pass => xdp_action::XDP_PASS,
        Verdict::Drop => xdp_action::XDP_DROP,
        Verdict::SendReset => xdp_action::XDP_TX,
    }
}

// `TC_ACT_UNSPEC` lets the next program run, under both tcx and clsact.
#[classifier]
fn sg_request_tc(ctx: TcContext) -> i32 {
    match ceiling::request(&ctx) {
        Verdict::Pass => TC_ACT_UNSPEC,
        Verdict::Drop => TC_ACT_SHOT,
        Verdict::SendReset => packet::send_back(&ctx),
    }
}

#[classifier]
fn sg_reply_tc(ctx: TcContext) -> i32 {
    let Some(segment) = Segment::parse(&ctx, Direction::Reply) else { return TC_ACT_UNSPEC };
    let verdict = if segment.flags & (SYN | FIN | RST) != 0
        && let Some(origin) = maps::exemption(&segment.key)
    {
        shortcut::watch(&ctx, &segment, origin)
    } else {
        ceiling::reply(&ctx, &segment)
    };
    match verdict {
        Verdict::Pass | Verdict::SendReset => TC_ACT_UNSPEC,
        Verdict::Drop => TC_ACT_SHOT,
    }
}

/// A write that is not redirected goes by TCP.
#[sk_msg]
fn sg_send(ctx: SkMsgContext) -> u32 {
    shortcut::send(&ctx);
    sk_action::SK_PASS
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that can panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
