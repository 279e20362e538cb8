//! The relay threads' side of the shortcut: a slot for each connection, shared with the kernel.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use anyhow::Result;
use aya::maps::sock::SockMapFd;
use aya::maps::{Array, IterableMap, MapData};
use guard_common::FlowKey;
use guard_common::shortcut::{RESET, SLOTS, name};
use memmap2::{MmapOptions, MmapRaw};
use socket2::Socket;

type Slot = guard_common::shortcut::Slot<AtomicU32>;

/// The map `SLOTS`, in the daemon's memory.
pub(in crate::kernel) struct Slots {
    memory: MmapRaw,
    /// A socket that leaves this map loses the bytes that wait in it. So the map outlives the
    /// programs, which go at an upgrade, until the last connection has ended.
    _receivers: SockMapFd,
}

/// How far the daemon has read one server's connection.
#[derive(Default)]
pub(in crate::kernel) struct Progress {
    bytes: u32,
    small_reads: u32,
    joined: Option<Joined>,
}

/// It repeats where the slot is, which spares each token a look at the membership.
struct Joined {
    slots: Arc<Slots>,
    port: u16,
    membership: Arc<Membership>,
}

/// A connection that has a slot. Dropping it frees the slot.
pub(in crate::kernel) struct Membership {
    slots: Arc<Slots>,
    pub(in crate::kernel) flow: FlowKey,
    pub(super) socket: Weak<Socket>,
}

impl Slots {
    pub(super) fn new(
        map: &Array<MapData, [u8; size_of::<Slot>()]>,
        receivers: &SockMapFd,
    ) -> Result<Self> {
        let length = SLOTS as usize * size_of::<Slot>();
        let memory = MmapOptions::new().len(length).map_raw(map.map().fd().as_fd().as_raw_fd())?;
        Ok(Self { memory, _receivers: receivers.try_clone()? })
    }

    #[inline]
    #[allow(unsafe_code)]
    fn of(&self, port: u16) -> &Slot {
        // SAFETY: the mapping is page-aligned, writable, has a slot for each port, and lives as
        // long as `self`. A slot is only atomics, of which any bits are valid.
        unsafe { &*self.memory.as_ptr().cast::<Slot>().add(port.into()) }
    }
}

impl Progress {
    /// Returns true once, when the connection has shown that it streams.
    #[inline]
    pub(in crate::kernel) fn advance(&mut self, length: usize) -> bool {
        self.bytes = self.bytes.wrapping_add(length as u32);
        if let Some(Joined { slots, port, .. }) = &self.joined {
            slots.of(*port).read.store(self.bytes, Relaxed);
            return false;
        }
        if length > SMALL_READ {
            return false;
        }
        self.small_reads = self.small_reads.saturating_add(1);
        self.small_reads == READS_BEFORE_JOINING
    }

    /// Gives `None` if a connection from another of the host's addresses has the same port.
    #[cold]
    pub(in crate::kernel) fn take_slot(
        &mut self,
        slots: &Arc<Slots>,
        flow: FlowKey,
        socket: &Arc<Socket>,
    ) -> Option<Weak<Membership>> {
        let slot = slots.of(flow.client_port);
        slot.is_taken.compare_exchange(0, 1, Acquire, Relaxed).ok()?;
        for field in [&slot.redirected, &slot.room, &slot.ending] {
            field.store(0, Relaxed);
        }
        for field in [&slot.read, &slot.redirected_end] {
            field.store(self.bytes, Relaxed);
        }
        let membership = Membership { slots: slots.clone(), flow, socket: Arc::downgrade(socket) };
        let joined =
            Joined { slots: slots.clone(), port: flow.client_port, membership: membership.into() };
        Some(Arc::downgrade(&self.joined.insert(joined).membership))
    }

    pub(in crate::kernel) fn was_reset(&self) -> bool {
        self.joined.as_ref().is_some_and(|it| it.membership.slot().ending.load(Relaxed) == RESET)
    }
}

impl Membership {
    pub(in crate::kernel) fn set_origin(&self, origin: u32) {
        self.slot().origin.store(origin, Relaxed);
    }

    /// Gives `None` until the sequence number of the server's first byte is known.
    pub(super) fn name(&self) -> Option<u64> {
        let origin = self.slot().origin.load(Relaxed);
        (origin != 0).then(|| name(self.flow.client_port, origin))
    }

    #[inline]
    fn slot(&self) -> &Slot {
        self.slots.of(self.flow.client_port)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // The sockets leave the maps by themselves when they close.
        self.set_origin(0);
        self.slot().is_taken.store(0, Release);
    }
}

/// A short exchange would not win back what joining costs. By then the server has also ended its
/// TLS handshake, after which it may turn kernel TLS on.
const READS_BEFORE_JOINING: u32 = 16;
const SMALL_READ: usize = 2048;
