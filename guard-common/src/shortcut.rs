//! What the daemon and the kernel share about a connection that takes the shortcut.
//!
//! The shortcut hands a server's writes straight to the daemon's socket, without TCP. Each
//! connection's [`Slot`] lies in a map that both sides have in memory, so that a token costs no
//! system call.

/// One connection's state. Its index is the daemon's source port.
///
/// Positions count the bytes that the server has written by either path, and wrap at 4 GiB. `Word`
/// is 32 bits that the other side may change at any time.
#[repr(C, align(32))]
pub struct Slot<Word> {
    /// The daemon sets it while a connection has the slot.
    pub is_taken: Word,
    /// The position up to which the daemon has read.
    pub read: Word,
    /// The sequence number of the server's first byte. It is 0 until the connection joins.
    pub origin: Word,
    /// How many bytes have taken the shortcut.
    pub redirected: Word,
    /// The position after the last of them.
    pub redirected_end: Word,
    /// TCP's next sequence number at that time. If it has moved, TCP carries later bytes.
    pub sequence: Word,
    /// How many more writes may take the shortcut before the daemon has caught up.
    pub room: Word,
    /// How the server has ended the connection: 0, [`CLOSED`] or [`RESET`].
    pub ending: Word,
}

pub const CLOSED: u32 = 1;
/// The reset reaches the daemon as an end of input, after the bytes that it would have destroyed.
pub const RESET: u32 = 2;

/// There is a slot for each port.
pub const SLOTS: u32 = 1 << 16;

/// The key of a connection's two sockets in their maps. A port alone is not enough, since its next
/// connection must never get this one's bytes.
pub const fn name(port: u16, origin: u32) -> u64 {
    (origin as u64) << 16 | port as u64
}

/// Slots of the `COUNTERS` map, after those of [`Counter`](crate::Counter).
#[repr(u32)]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Counter {
    /// A server's write has taken the shortcut.
    ShortcutWrites = crate::Counter::ALL.len() as u32,
    /// A server's reset was held back, since it would have destroyed unread bytes.
    ResetDeferred,
}

impl Counter {
    pub const ALL: &[Self] = &[Self::ShortcutWrites, Self::ResetDeferred];
}
