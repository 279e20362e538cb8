//! The least of a runtime: a queue of the parts of one connection that `h2` has woken.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use crate::prefetch::{self, Prefetch};

#[derive(Clone, Copy)]
pub(super) enum Task {
    Client,
    Server,
    Stream(usize),
}

#[derive(Default)]
pub(super) struct Woken(Arc<Queue>);

type Queue = Mutex<VecDeque<Arc<Entry>>>;

struct Entry {
    task: Task,
    is_queued: AtomicBool,
    queue: Arc<Queue>,
}

impl Woken {
    /// The task starts out woken.
    pub(super) fn waker(&self, task: Task) -> Waker {
        let entry = Entry { task, is_queued: AtomicBool::new(false), queue: self.0.clone() };
        let waker = Waker::from(Arc::new(entry));
        waker.wake_by_ref();
        waker
    }

    /// A stream may have ended, or its key have been reused, since it was woken.
    #[inline]
    pub(super) fn next(&self) -> Option<Task> {
        let entry = self.0.lock().pop_front()?;
        entry.is_queued.store(false, Ordering::Relaxed);
        Some(entry.task)
    }
}

impl Prefetch for Woken {
    #[inline]
    fn prefetch(&self) {
        prefetch::whole(&*self.0);
    }
}

impl Drop for Woken {
    /// The queue and its entries keep each other alive, so this must be dropped after all that wakes.
    fn drop(&mut self) {
        self.0.lock().clear();
    }
}

impl Wake for Entry {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, Ordering::Relaxed) {
            self.queue.lock().push_back(self.clone());
        }
    }
}
