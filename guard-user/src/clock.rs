//! A clock that all processes of the host share, unlike `Instant`, and that never steps back.

use rustix::time::{ClockId, clock_gettime};

pub(crate) fn monotonic_nanos() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
