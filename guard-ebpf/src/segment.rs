//! Finds the TCP segment in an Ethernet frame, and rewrites it.

use aya_ebpf::programs::TcContext;
use guard_common::{Direction, FlowKey};

use crate::maps;
use crate::packet::{self, Packet};

pub(crate) struct Segment {
    pub(crate) key: FlowKey,
    pub(crate) sequence: u32,
    pub(crate) ack: u32,
    pub(crate) payload: u32,
    pub(crate) flags: u8,
    ipv6: bool,
    ip_at: u32,
    tcp_at: u32,
}

impl Segment {
    /// `None` for anything but TCP on a protected port. Fragments after the first have no ports
    /// and pass; the sequence number of the next segment counts their bytes.
    #[inline(always)]
    pub(crate) fn parse(packet: &impl Packet, direction: Direction) -> Option<Self> {
        let mut ip_at = 14;
        let mut ether_type = u16::from_be_bytes(packet.load(12)?);
        for _ in 0..2 {
            if ether_type == VLAN || ether_type == QINQ {
                ether_type = u16::from_be_bytes(packet.load(ip_at + 2)?);
                ip_at += 4;
            }
        }

        let (tcp_at, ip_end) = match ether_type {
            IPV4 => ipv4_payload(packet, ip_at)?,
            IPV6 => ipv6_payload(packet, ip_at)?,
            _ => return None,
        };
        let tcp: [u8; 14] = packet.load(tcp_at)?;
        let ports = (u16::from_be_bytes([tcp[0], tcp[1]]), u16::from_be_bytes([tcp[2], tcp[3]]));
        let (client_port, server_port) = orient(ports, direction);
        if !maps::is_protected(server_port) {
            return None;
        }

        let mut key = packet::key_of_ports(client_port, server_port);
        let (source, destination) = orient((&mut key.client, &mut key.server), direction);
        if ether_type == IPV4 {
            packet.load_into(ip_at + 12, &mut source[12..])?;
            packet.load_into(ip_at + 16, &mut destination[12..])?;
        } else {
            packet.load_into(ip_at + 8, source)?;
            packet.load_into(ip_at + 24, destination)?;
        }
        Some(Self {
            key,
            sequence: u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]),
            ack: u32::from_be_bytes([tcp[8], tcp[9], tcp[10], tcp[11]]),
            payload: ip_end.checked_sub(tcp_at + u32::from(tcp[12] >> 4) * 4)?,
            flags: tcp[13],
            ipv6: ether_type == IPV6,
            ip_at,
            tcp_at,
        })
    }

    /// The sequence number after the payload.
    pub(crate) fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.payload)
    }

    /// Turns a reset that has ACK into a FIN.
    #[inline(always)]
    pub(crate) fn rewrite_as_fin(&self, packet: &TcContext) -> Option<()> {
        Packet::store(packet, self.tcp_at + 13, &[FIN | ACK])?;
        let [before, after] = [self.flags, FIN | ACK].map(|flags| u16::from_ne_bytes([0, flags]));
        packet.l4_csum_replace(self.tcp_at as usize + 16, before.into(), after.into(), 2).ok()
    }

    /// Turns the packet into a reset from the server to the client. With IP options or extension
    /// headers it gives up, and the daemon's own reset has to do.
    #[inline(always)]
    pub(crate) fn rewrite_as_reset(
        &self,
        packet: &impl Packet,
        direction: Direction,
    ) -> Option<()> {
        if self.tcp_at != self.ip_at + if self.ipv6 { 40 } else { 20 } {
            return None;
        }
        packet.truncate(self.tcp_at + 20)?;

        let mut sequence = self.sequence;
        if direction == Direction::Request {
            sequence = self.ack;
            let (to, from): ([u8; 6], [u8; 6]) = (packet.load(0)?, packet.load(6)?);
            packet.store(0, &from)?;
            packet.store(6, &to)?;
        }

        let FlowKey { client, server, client_port, server_port } = &self.key;
        let addresses = if self.ipv6 {
            packet.store(self.ip_at, &[0x60, 0, 0, 0, 0, 20, TCP, HOPS])?;
            packet.store(self.ip_at + 8, server)?;
            packet.store(self.ip_at + 24, client)?;
            sum(server) + sum(client)
        } else {
            let mut ip = [0x45, 0, 0, 40, 0, 0, 0x40, 0, HOPS, TCP, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            ip[12..16].copy_from_slice(&server[12..]);
            ip[16..].copy_from_slice(&client[12..]);
            let checksum = !fold(sum(&ip));
            ip[10..12].copy_from_slice(&checksum.to_ne_bytes());
            packet.store(self.ip_at, &ip)?;
            sum(&ip[12..])
        };

        let mut tcp = [0; 20];
        tcp[..2].copy_from_slice(&server_port.to_be_bytes());
        tcp[2..4].copy_from_slice(&client_port.to_be_bytes());
        tcp[4..8].copy_from_slice(&sequence.to_be_bytes());
        tcp[12] = 5 << 4;
        tcp[13] = RST;
        packet.store(self.tcp_at, &tcp)?;
        packet.set_checksum(self.tcp_at + 16, addresses + sum(&[0, TCP, 0, 20]), sum(&tcp))
    }
}

/// Where the TCP header starts and the IP packet ends.
#[inline(always)]
fn ipv4_payload(packet: &impl Packet, at: u32) -> Option<(u32, u32)> {
    let ip: [u8; 10] = packet.load(at)?;
    let fragment_offset = u16::from_be_bytes([ip[6], ip[7]]) & 0x1fff;
    if ip[9] != TCP || fragment_offset != 0 {
        return None;
    }
    Some((at + u32::from(ip[0] & 0xf) * 4, end(packet, at, [ip[2], ip[3]])))
}

#[inline(always)]
fn ipv6_payload(packet: &impl Packet, at: u32) -> Option<(u32, u32)> {
    let ip: [u8; 7] = packet.load(at)?;
    let (mut next, mut next_at) = (ip[6], at + 40);
    for _ in 0..6 {
        if next == TCP {
            return Some((next_at, end(packet, at + 40, [ip[4], ip[5]])));
        }
        let header: [u8; 4] = packet.load(next_at)?;
        next_at += match next {
            HOP_BY_HOP | ROUTING | DESTINATION => (u32::from(header[1]) + 1) * 8,
            FRAGMENT if u16::from_be_bytes([header[2], header[3]]) >> 3 == 0 => 8,
            _ => return None,
        };
        next = header[0];
    }
    None
}

#[inline(always)]
fn end(packet: &impl Packet, from: u32, length: [u8; 2]) -> u32 {
    match u16::from_be_bytes(length) {
        // BIG TCP: an aggregate over 64 KiB leaves the field empty.
        0 => packet.length(),
        length => from + u32::from(length),
    }
}

/// From (source, destination) to (client, server), or back.
#[inline(always)]
fn orient<T>((source, destination): (T, T), direction: Direction) -> (T, T) {
    match direction {
        Direction::Request => (source, destination),
        Direction::Reply => (destination, source),
    }
}

#[inline(always)]
pub(crate) fn mapped([a, b, c, d]: [u8; 4]) -> [u8; 16] {
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d]
}

/// The Internet checksum's sum, before folding. It does not depend on byte order.
#[inline(always)]
fn sum(bytes: &[u8]) -> u32 {
    bytes.as_chunks().0.iter().map(|pair| u32::from(u16::from_ne_bytes(*pair))).sum()
}

#[inline(always)]
pub(crate) fn fold(sum: u32) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}

pub(crate) const TCP: u8 = 6;
pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const QINQ: u16 = 0x88a8;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION: u8 = 60;
const HOPS: u8 = 64;
