//! The ring of receive buffers that the kernel picks from.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

/// Its memory is never freed, since the kernel may write to it until the ring is torn down.
pub(super) struct Buffers {
    entries: NonNull<BufRingEntry>,
    data: NonNull<u8>,
    tail: u16,
}

/// A buffer that the kernel has handed over, and will not touch until it is given back.
pub(super) struct Filled {
    id: u16,
    length: usize,
}

impl Filled {
    /// # Safety
    ///
    /// A completion of this thread's ring must have named this buffer and length, and no other
    /// `Filled` may be made from it.
    pub(super) unsafe fn new(id: u16, length: usize) -> Self {
        Self { id, length }
    }
}

impl Buffers {
    pub(super) const GROUP: u16 = 0;

    pub(super) fn register(ring: &IoUring) -> io::Result<Self> {
        let entries = allocate(usize::from(COUNT) * size_of::<BufRingEntry>())?.cast();
        let mut buffers = Self { entries, data: allocate(usize::from(COUNT) * SIZE)?, tail: 0 };
        // SAFETY: no entry holds an invalid value: each field is an integer. Zero makes the tail 0.
        unsafe { buffers.entries.write_bytes(0, usize::from(COUNT)) };
        // SAFETY: the memory is page-aligned, holds `COUNT` entries, and is never freed.
        unsafe {
            ring.submitter().register_buf_ring_with_flags(
                entries.as_ptr() as u64,
                COUNT,
                Self::GROUP,
                0,
            )
        }?;
        for id in 0..COUNT {
            buffers.give_back(Filled { id, length: 0 });
        }
        Ok(buffers)
    }

    pub(super) fn bytes<'a>(&'a self, filled: &'a Filled) -> &'a [u8] {
        // SAFETY: the kernel wrote `length` bytes of this buffer, and leaves it alone for as long
        // as `filled` exists.
        unsafe { std::slice::from_raw_parts(self.start(filled.id), filled.length) }
    }

    pub(super) fn give_back(&mut self, Filled { id, .. }: Filled) {
        // SAFETY: the index is below `COUNT`. There are no more buffers than entries, so the
        // kernel has consumed this one; and it reads the ring only while this thread is in it.
        let entry = unsafe { self.entries.add(usize::from(self.tail % COUNT)).as_mut() };
        entry.set_addr(self.start(id) as u64);
        entry.set_len(SIZE as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned `u16` in the first entry, which `entry` no longer borrows.
        let tail =
            unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries.as_ptr()).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }

    fn start(&self, id: u16) -> *const u8 {
        self.data.as_ptr().wrapping_add(usize::from(id) * SIZE)
    }
}

/// The memory is aligned for the largest page size, and untouched, so that it costs nothing yet.
fn allocate(size: usize) -> io::Result<NonNull<u8>> {
    let layout = Layout::from_size_align(size, 64 * 1024).map_err(io::Error::other)?;
    // SAFETY: both callers pass a size above zero.
    NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
}

/// Each is given back as soon as it has been parsed, so few are needed. It must be a power of two.
const COUNT: u16 = 256;
/// One busy socket can fill every buffer in a turn, and the other streams wait while those are parsed.
/// It is no multiple of the page size, or the buffers' starts would compete for one cache set.
const SIZE: usize = 4 * 1024 + 320;
