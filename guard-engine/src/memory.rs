//! The budget of `limits.memory_bytes`, which all connections share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Default)]
pub(crate) struct MemoryBudget {
    /// The sum of all reservations.
    reserved: AtomicUsize,
    /// What caches keep beyond the exchange that has filled them.
    cached: AtomicUsize,
}

/// One holder's part of the budget. Dropping it gives that part back.
pub(crate) struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryBudget {
    pub(crate) fn reserved(&self) -> usize {
        self.reserved.load(Ordering::Relaxed)
    }

    pub(crate) fn set_cached(&self, bytes: usize) {
        self.cached.store(bytes, Ordering::Relaxed);
    }
}

impl MemoryReservation {
    pub(crate) const STEP: usize = 16 * 1024;

    pub(crate) fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    /// Counts `bytes` in any case, and returns false if that has grown the total past `limit`.
    ///
    /// Ordinary streams stay below one step. So they neither touch the shared counter nor suffer
    /// when others have used the budget up.
    #[inline]
    #[must_use]
    pub(crate) fn try_resize(&mut self, bytes: usize, limit: usize) -> bool {
        let bytes = bytes - bytes % Self::STEP;
        bytes == self.bytes || self.change(bytes, limit)
    }

    /// Counts memory that cannot be refused any more.
    #[inline]
    pub(crate) fn resize(&mut self, bytes: usize) {
        let _always_fits = self.try_resize(bytes, usize::MAX);
    }

    #[cold]
    fn change(&mut self, bytes: usize, limit: usize) -> bool {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let MemoryBudget { reserved, cached } = &*self.budget;
        if bytes < before {
            reserved.fetch_sub(before - bytes, Ordering::Relaxed);
            return true;
        }
        let growth = bytes - before;
        let total = reserved.fetch_add(growth, Ordering::Relaxed) + growth;
        total.saturating_add(cached.load(Ordering::Relaxed)) <= limit
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
