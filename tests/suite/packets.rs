//! The packet parsers, through `BPF_PROG_TEST_RUN`. Nothing is attached.

use std::net::SocketAddr;

use aya::maps::{Array, HashMap, MapData};
use aya::programs::{SchedClassifier, Xdp};
use aya::{Ebpf, TestRun, TestRunOptions};
use etherparse::{SlicedPacket, TransportSlice};
use guard_common::{Ceiling, FLOW_BYTES, FlowKey, port_bit};
use guard_tests::netns::has_root;

const PORT: u16 = 8000;
const REQUEST_HOOKS: [&str; 2] = ["sg_request_xdp", "sg_request_tc"];
const REPLY_HOOK: &str = "sg_reply_tc";
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    tags: &'static [u16],
    is_v6: bool,
    /// The IPv4 header has this many bytes of options.
    options: usize,
    /// A fragment's offset is in units of eight bytes.
    fragment: Option<u16>,
    /// These are the types of the IPv6 extension headers.
    headers: &'static [u8],
}

#[derive(Debug, PartialEq)]
enum Fate {
    Passed,
    Dropped,
    /// The packet became a reset with this sequence number and a right checksum.
    Reset(u32),
}

/// One steered connection, after its handshake.
struct Connection {
    programs: Ebpf,
    flows: HashMap<MapData, FlowKey, [u8; FLOW_BYTES]>,
    shape: Shape,
    /// Both sides start at this sequence number.
    origin: u32,
}

fn shapes() -> [Shape; 9] {
    let v4 = Shape::default();
    let v6 = Shape { is_v6: true, ..Shape::default() };
    [
        v4,
        v6,
        Shape { tags: &[0x8100], ..v4 },
        Shape { tags: &[0x88a8, 0x8100], ..v6 },
        Shape { options: 40, ..v4 },
        Shape { fragment: Some(0), ..v4 },
        Shape { headers: &[0, 60, 43], ..v6 },
        Shape { headers: &[44], fragment: Some(0), ..v6 },
        Shape { tags: &[0x8100], headers: &[0, 60, 43, 44, 60], ..v6 },
    ]
}

#[test]
fn every_shape_is_counted_and_cut_also_where_sequence_numbers_wrap() {
    for shape in shapes().into_iter().filter(|_| has_root()) {
        for origin in [u32::MAX - 150, i32::MAX as u32 - 150] {
            let connection = Connection::new(shape, origin, 300);
            for (hook, offset) in REQUEST_HOOKS.into_iter().zip([0, 100]) {
                // The second is a retransmit.
                assert_eq!(
                    [0; 2].map(|_| connection.send(hook, offset, 100)),
                    [const { Fate::Passed }; 2]
                );
            }
            assert_eq!(connection.send(REPLY_HOOK, 0, 300), Fate::Passed);
            assert_eq!(connection.send(REPLY_HOOK, 100, 200), Fate::Passed);
            assert_eq!(connection.counted(), (200, 300), "{shape:?} from {origin}");

            let cut = |at| match shape.options + shape.headers.len() {
                0 => Fate::Reset(origin.wrapping_add(at)),
                _ => Fate::Dropped,
            };
            assert_eq!(connection.send(REPLY_HOOK, 300, 1), cut(300), "{shape:?} from {origin}");
            for hook in REQUEST_HOOKS {
                assert_eq!(
                    connection.send(hook, 200, 1),
                    cut(0),
                    "{hook}: {shape:?} from {origin}"
                );
            }
        }
    }
}

#[test]
fn a_request_is_dropped_after_the_segment_that_crosses_its_ceiling() {
    for hook in REQUEST_HOOKS.into_iter().filter(|_| has_root()) {
        let connection = Connection::new(Shape::default(), u32::MAX - 350, 300);
        // This is a blind forgery, far outside the window.
        assert_eq!(
            (connection.send(hook, 1 << 30, 200), connection.counted()),
            (Fate::Passed, (0, 0))
        );
        let fates = [0, 200, 400].map(|offset| connection.send(hook, offset, 200));
        assert_eq!(fates, [Fate::Passed, Fate::Passed, Fate::Dropped]);
    }
}

#[test]
fn a_later_fragment_passes_and_the_next_segment_counts_its_bytes() {
    for shape in shapes().into_iter().filter(|shape| shape.fragment.is_some() && has_root()) {
        let mut connection = Connection::new(shape, 1, 300);
        // Its data looks like a segment that is far over the ceiling.
        connection.shape.fragment = Some(8);
        for hook in REQUEST_HOOKS.into_iter().chain([REPLY_HOOK]) {
            assert_eq!(
                (connection.send(hook, 1000, 100), connection.counted()),
                (Fate::Passed, (0, 0))
            );
        }
        connection.shape = shape;
        connection.send(REQUEST_HOOKS[0], 200, 50);
        assert_eq!(connection.counted(), (250, 0));
    }
}

#[test]
fn counting_goes_on_past_four_gibibytes() {
    if has_root() {
        let connection = Connection::new(Shape::default(), 7, 5 << 30);
        for gibibytes in 1..=5 {
            assert_eq!(connection.send(REPLY_HOOK, (gibibytes << 30) - 1, 1), Fate::Passed);
        }
        assert_eq!(connection.counted(), (0, 5 << 30));
        assert_eq!(connection.send(REPLY_HOOK, 5 << 30, 1), Fate::Reset(7 + (1 << 30)));
    }
}

#[test]
fn a_frame_that_is_cut_short_or_is_for_another_port_passes_untouched() {
    for shape in shapes().into_iter().filter(|_| has_root()) {
        let connection = Connection::new(shape, 1, 0);
        assert_ne!(connection.send(REPLY_HOOK, 0, 1), Fate::Passed);
        let whole = shape.frame(false, [1, 1], ACK, 0);
        let tcp = whole.len() - 20;
        for length in 14..tcp + 14 {
            assert_eq!(
                connection.run(REQUEST_HOOKS[0], &whole[..length]),
                Fate::Passed,
                "{length}"
            );
        }
        let mut other = whole.clone();
        other[tcp + 3] += 1;
        for hook in REQUEST_HOOKS {
            assert_ne!(connection.run(hook, &whole), Fate::Passed);
            assert_eq!(connection.run(hook, &other), Fate::Passed);
        }
    }
}

impl Connection {
    fn new(shape: Shape, origin: u32, ceiling: u64) -> Self {
        let object = aya::include_bytes_aligned!("../../guard-user/src/kernel/guard.bpf.o");
        let mut programs = Ebpf::load(object).unwrap();
        for (name, program) in programs.programs_mut() {
            if name.ends_with("_xdp") {
                <&mut Xdp>::try_from(program).unwrap().load().unwrap();
            } else if name.ends_with("_tc") {
                <&mut SchedClassifier>::try_from(program).unwrap().load().unwrap();
            }
        }
        let mut map = |name| programs.take_map(name).unwrap();
        let (word, mask) = port_bit(PORT);
        Array::try_from(map("PORTS")).unwrap().set(word, mask, 0).unwrap();
        let ceiling = Ceiling { request: ceiling, reply: ceiling };
        Array::try_from(map("FIRST_CEILING")).unwrap().set(0, ceiling, 0).unwrap();
        // The steering leaves the flow so: `awaits_handshake` is the last field but one.
        let mut flows = HashMap::try_from(map("FLOWS")).unwrap();
        let mut flow = [0; FLOW_BYTES];
        flow[FLOW_BYTES - 8] = 1;
        flows.insert(shape.key(), flow, 0).unwrap();
        let connection = Self { programs, flows, shape, origin };
        let handshake = shape.frame(true, [origin.wrapping_sub(1), origin], SYN | ACK, 0);
        assert_eq!(connection.run(REPLY_HOOK, &handshake), Fate::Passed);
        connection
    }

    fn send(&self, hook: &str, offset: u64, payload: usize) -> Fate {
        let numbers = [self.origin.wrapping_add(offset as u32), self.origin];
        self.run(hook, &self.shape.frame(hook == REPLY_HOOK, numbers, ACK, payload))
    }

    /// Returns the bytes counted for the request and for the reply.
    fn counted(&self) -> (u64, u64) {
        let flow = self.flows.get(&self.shape.key(), 0).unwrap();
        let word = |index: usize| u64::from_ne_bytes(flow.as_chunks().0[index]);
        (word(1), word(3))
    }

    fn run(&self, hook: &str, frame: &[u8]) -> Fate {
        let program = self.programs.program(hook).unwrap();
        let mut out = vec![0; 4096];
        let options =
            TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), ..Default::default() };
        // Each hook has its codes to pass a packet, to drop it, and to send it back.
        let (result, [pass, drop, back]) = match <&Xdp>::try_from(program) {
            Ok(xdp) => (xdp.test_run(options), [2, 1, 3]),
            _ => {
                (<&SchedClassifier>::try_from(program).unwrap().test_run(options), [u32::MAX, 2, 7])
            }
        };
        let result = result.unwrap();
        out.truncate(result.data_size_out as usize);
        if result.return_value == drop {
            return Fate::Dropped;
        }
        if result.return_value == pass && out == frame {
            return Fate::Passed;
        }
        assert_eq!(result.return_value, if hook == REPLY_HOOK { pass } else { back });
        let packet = SlicedPacket::from_ethernet(&out).unwrap();
        let Some(TransportSlice::Tcp(tcp)) = packet.transport else { panic!("{packet:?}") };
        let [client, server] = self.shape.ends();
        let checksum = match (server, client) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                tcp.calc_checksum_ipv4(from.ip().octets(), to.ip().octets())
            }
            _ => tcp.calc_checksum_ipv6(self.shape.key().server, self.shape.key().client),
        };
        assert!(tcp.rst() && tcp.payload().is_empty() && checksum == Ok(tcp.checksum()));
        assert_eq!((tcp.source_port(), tcp.destination_port()), (PORT, client.port()));
        assert_eq!(out[..12], [CLIENT_MAC, SERVER_MAC].concat());
        Fate::Reset(tcp.sequence_number())
    }
}

impl Shape {
    /// Returns the addresses of the client and the server.
    fn ends(self) -> [SocketAddr; 2] {
        let v4 = ["192.0.2.2", "192.0.2.1"];
        let v6 = ["[2001:db8::2]", "[2001:db8::1]"];
        let [client, server] = if self.is_v6 { v6 } else { v4 };
        [format!("{client}:40000"), format!("{server}:{PORT}")]
            .map(|address| address.parse().unwrap())
    }

    fn key(self) -> FlowKey {
        let [client, server] = self.ends();
        FlowKey::new(client, server)
    }

    fn frame(
        self,
        is_reply: bool,
        [sequence, ack]: [u32; 2],
        flags: u8,
        payload: usize,
    ) -> Vec<u8> {
        let [mut from, mut to] = self.ends();
        let mut macs = [SERVER_MAC, CLIENT_MAC];
        if is_reply {
            (from, to, macs) = (to, from, [CLIENT_MAC, SERVER_MAC]);
        }
        let mut tcp = [from.port(), to.port()].map(u16::to_be_bytes).concat();
        tcp.extend([sequence.to_be_bytes(), ack.to_be_bytes(), [5 << 4, flags, 255, 255]].concat());
        tcp.resize(20 + payload, 0);

        let mut frame = macs.concat();
        let addresses = FlowKey::new(from, to);
        for tag in self.tags {
            frame.extend([tag.to_be_bytes(), [0, 5]].concat());
        }
        if self.is_v6 {
            let mut kinds = self.headers.iter().copied().chain([6]);
            let mut rest = Vec::new();
            let first = kinds.next().unwrap();
            for (&kind, next) in self.headers.iter().zip(kinds) {
                let [high, low] = (self.fragment.unwrap_or(0) << 3 | 1).to_be_bytes();
                match kind {
                    44 => rest.extend([next, 0, high, low, 0, 0, 0, 0]),
                    _ => rest.extend([next, 1].into_iter().chain([0; 14])),
                }
            }
            let [high, low] = ((rest.len() + tcp.len()) as u16).to_be_bytes();
            frame.extend([0x86, 0xdd, 0x60, 0, 0, 0, high, low, first, 64]);
            frame.extend([&addresses.client[..], &addresses.server, &rest].concat());
        } else {
            let header = 20 + self.options;
            let fragment = self.fragment.map_or(0, |offset| 0x2000 | offset);
            frame.extend([0x08, 0, 0x40 | (header / 4) as u8, 0]);
            frame.extend([(header + tcp.len()) as u16, 0, fragment].map(u16::to_be_bytes).concat());
            frame.extend(
                [&[64, 6, 0, 0], &addresses.client[12..], &addresses.server[12..]].concat(),
            );
            frame.resize(frame.len() + self.options, 1);
        }
        [frame, tcp].concat()
    }
}

const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
