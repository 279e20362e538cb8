//! The maps, behind safe accessors.

use core::cell::UnsafeCell;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::helpers::{bpf_map_lookup_elem, bpf_sk_release};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf, SockHash, SockMap};
use guard_common::shortcut::{self, Slot};
use guard_common::{Ceiling, CeilingHit, Counter, FLOW_BYTES, FlowKey, SIGN_OF_LIFE, port_bit};

/// What the kernel knows of a steered connection. The daemon never writes it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Flow {
    pub(crate) request: Progress,
    pub(crate) reply: Progress,
    /// Up to here the reply is known to be under its ceiling.
    pub(crate) reply_allowed: u64,
    /// When a request packet first passed the present ceiling; 0 if none has.
    pub(crate) over_since: u64,
    /// The ceiling that `over_since` refers to.
    pub(crate) over_ceiling: u64,
    /// Set by sk_lookup and cleared by the SYN-ACK, which brings both sequence numbers.
    pub(crate) awaits_handshake: u32,
    pub(crate) state: u32,
}

const _: () = assert!(size_of::<Flow>() == FLOW_BYTES);

impl Flow {
    pub(crate) const COUNTING: u32 = 1;
    pub(crate) const CUT: u32 = 2;
}

/// How far one direction has come.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    /// The sequence number of the first data byte.
    pub(crate) origin: u64,
    /// The furthest byte seen. It goes on past 4 GiB, where sequence numbers wrap.
    pub(crate) bytes: u64,
}

impl Progress {
    /// How far `sequence` lies beyond the furthest byte seen.
    pub(crate) fn distance(&self, sequence: u32) -> i64 {
        i64::from(sequence.wrapping_sub(self.origin.wrapping_add(self.bytes) as u32) as i32)
    }
}

/// A field that the daemon reads and writes too. This target has no `AtomicU32`.
#[repr(transparent)]
pub(crate) struct Word(UnsafeCell<u32>);

// SAFETY: each access is one aligned load or store, which no CPU tears.
unsafe impl Sync for Word {}

impl Word {
    #[inline(always)]
    pub(crate) fn load(&self) -> u32 {
        // SAFETY: the cell is valid, and any bits are a `u32`.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub(crate) fn store(&self, value: u32) {
        // SAFETY: the cell is valid, and no reference to its content exists.
        unsafe { self.0.get().write_volatile(value) }
    }
}

#[inline(always)]
pub(crate) fn is_protected(port: u16) -> bool {
    let (word, mask) = port_bit(port);
    PORTS.get(word).is_some_and(|bits| bits & mask != 0)
}

#[inline(always)]
pub(crate) fn is_exempt(key: &FlowKey) -> bool {
    EXEMPT.get_ptr(key).is_some()
}

/// Gives the sequence number of the server's first byte, or 0, if the connection is the daemon's.
#[inline(always)]
pub(crate) fn exemption(key: &FlowKey) -> Option<&'static mut u32> {
    // SAFETY: the kernel keeps the entry alive while the program runs, and it is a plain integer.
    EXEMPT.get_ptr_mut(key).map(|origin| unsafe { &mut *origin })
}

#[inline(always)]
pub(crate) fn slot(port: u16) -> Option<&'static Slot<Word>> {
    SLOTS.get(port.into())
}

#[inline(always)]
pub(crate) fn daemon_is_alive() -> bool {
    let slot = SIGN_OF_LIFE;
    // SAFETY: a map's static is its definition, and the key is a `u32`. The lookup takes a
    // reference to the socket, which is given back at once.
    unsafe {
        let socket =
            bpf_map_lookup_elem((&raw const LISTENERS).cast_mut().cast(), (&raw const slot).cast());
        if socket.is_null() {
            return false;
        }
        bpf_sk_release(socket);
    }
    true
}

#[inline(always)]
pub(crate) fn is_quarantined(key: &FlowKey) -> bool {
    QUARANTINE.get_ptr(key.client).is_some()
}

#[inline(always)]
pub(crate) fn flow(key: &FlowKey) -> Option<&'static mut Flow> {
    // SAFETY: the kernel keeps the entry alive while the program runs. Another CPU may write it
    // at the same time; every field is a plain integer, and a lost update only undercounts until
    // the next packet.
    FLOWS.get_ptr_mut(key).map(|flow| unsafe { &mut *flow })
}

#[inline(always)]
pub(crate) fn may_be_over_ceiling(key: &FlowKey) -> bool {
    OVER_CEILING.get(u32::from(key.client_port) % BUCKETS).is_none_or(|flag| flag.load() != 0)
}

#[inline(always)]
pub(crate) fn note_over_ceiling(key: &FlowKey) {
    if let Some(flag) = OVER_CEILING.get(u32::from(key.client_port) % BUCKETS) {
        flag.store(1);
    }
}

#[inline(always)]
pub(crate) fn expect_handshake(key: &FlowKey) {
    match flow(key) {
        Some(flow) => flow.awaits_handshake = 1,
        None => {
            let flow = Flow { awaits_handshake: 1, ..Flow::default() };
            // Fails only when another CPU has just made the same entry.
            let _ = FLOWS.insert(key, flow, u64::from(BPF_NOEXIST));
        }
    }
}

#[inline(always)]
pub(crate) fn forget(key: &FlowKey) {
    let _ = FLOWS.remove(key);
}

#[inline(always)]
pub(crate) fn ceiling(key: &FlowKey) -> Ceiling {
    // SAFETY: the kernel keeps the entry alive while the program runs, and it is copied at once.
    match unsafe { CEILINGS.get(key) }.or_else(|| FIRST_CEILING.get(0)) {
        Some(ceiling) => *ceiling,
        None => Ceiling { request: u64::MAX, reply: u64::MAX },
    }
}

#[inline(always)]
pub(crate) fn count(counter: u32) {
    if let Some(slot) = COUNTERS.get_ptr_mut(counter) {
        // SAFETY: the slot belongs to this CPU, and the program is not migrated while it runs.
        unsafe { *slot += 1 };
    }
}

#[inline(always)]
pub(crate) fn report(hit: &CeilingHit) -> bool {
    HITS.output::<CeilingHit>(hit, 0).is_ok()
}

#[map]
pub(crate) static LISTENERS: SockMap = SockMap::with_max_entries(3, 0);

/// A bit for each protected port.
#[map]
static PORTS: Array<u64> = Array::with_max_entries(1024, 0);

/// The daemon's own connections to the server.
#[map]
static EXEMPT: HashMap<FlowKey, u32> = HashMap::with_max_entries(CONNECTIONS, BPF_F_NO_PREALLOC);

/// Addresses that are shut out. The daemon removes each when its time is up.
#[map]
static QUARANTINE: HashMap<[u8; 16], u8> =
    HashMap::with_max_entries(CONNECTIONS, BPF_F_NO_PREALLOC);

/// A connection that a flood evicts loses its backstop; the daemon's own limit still holds.
#[map]
static FLOWS: LruHashMap<FlowKey, Flow> = LruHashMap::with_max_entries(CONNECTIONS, 0);

/// Whether a connection has ever passed its ceiling, by buckets of the clients' ports. A flag that is
/// stale only costs a look-up in `FLOWS`.
#[map]
static OVER_CEILING: Array<Word> = Array::with_max_entries(BUCKETS, 0);

/// Ceilings that the daemon has moved. Other connections have `FIRST_CEILING`.
#[map]
static CEILINGS: HashMap<FlowKey, Ceiling> =
    HashMap::with_max_entries(CONNECTIONS, BPF_F_NO_PREALLOC);

#[map]
static FIRST_CEILING: Array<Ceiling> = Array::with_max_entries(1, 0);

#[map]
static COUNTERS: PerCpuArray<u64> =
    PerCpuArray::with_max_entries((Counter::ALL.len() + shortcut::Counter::ALL.len()) as u32, 0);

#[map]
static HITS: RingBuf = RingBuf::with_byte_size(64 * 1024, 0);

/// The servers' sockets that take the shortcut. Each of their writes runs `sg_send`.
#[map]
static SENDERS: SockHash<u64> = SockHash::with_max_entries(CONNECTIONS, 0);

/// The daemon's ends of the same connections.
#[map]
pub(crate) static RECEIVERS: SockHash<u64> = SockHash::with_max_entries(CONNECTIONS, 0);

#[map]
static SLOTS: Array<Slot<Word>> = Array::with_max_entries(shortcut::SLOTS, BPF_F_MMAPABLE);

const BUCKETS: u32 = 256;
const CONNECTIONS: u32 = 65_536;
