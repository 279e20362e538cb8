//! Work that would stall the other streams of a thread is handed to an [`Executor`].

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

/// Runs slow work, such as the scan of a long prompt, away from the threads that move bytes.
pub trait Executor: Send + Sync {
    /// Runs `job` on another thread, and must not block. An executor that is full drops the job,
    /// and its request is answered with 503.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);
}

/// Starts the tasks of one exchange, and wakes it when each has ended.
#[derive(Clone)]
pub(crate) struct Spawner {
    /// Without one, all work is done at once on the caller's thread.
    pub(crate) executor: Option<Arc<dyn Executor>>,
    pub(crate) waker: Waker,
}

/// A result that may not be there yet. Dropping it cancels a job that has not started.
pub(crate) enum Task<T> {
    Inline(Option<T>),
    Spawned(Arc<Slot<T>>),
}

/// The executor had no room for a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overloaded;

type Slot<T> = Mutex<Option<Result<thread::Result<T>, Overloaded>>>;

/// A job's side of its slot. It answers when it is dropped, whether the job has run or not.
struct Promise<T> {
    slot: Weak<Slot<T>>,
    waker: Waker,
    result: Option<thread::Result<T>>,
}

/// A value that jobs take with them while they work on it.
pub(crate) struct Lent<T, E> {
    value: Option<Box<T>>,
    task: Option<Task<Returned<T, E>>>,
}

/// Drops what is large on a worker. Giving 30 MB back to the kernel takes several milliseconds.
#[derive(Clone, Default)]
pub(crate) struct Disposer(pub(crate) Option<Arc<dyn Executor>>);

/// A value that is given to a [`Disposer`] when this is dropped.
pub(crate) struct Disposal {
    disposer: Disposer,
    size: usize,
    value: Option<Box<dyn Send + Sync>>,
}

/// The value that was lent, and how the work on it went.
type Returned<T, E> = (Box<T>, Result<(), E>);

impl Spawner {
    /// `cost` estimates the work at its slowest. Cheap work is done before this returns.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        cost: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Task<T> {
        let Some(executor) = self.executor.as_ref().filter(|_| cost > MAX_INLINE_COST) else {
            return Task::Inline(Some(work()));
        };
        let slot = Arc::new(Mutex::new(None));
        let promise =
            Promise { slot: Arc::downgrade(&slot), waker: self.waker.clone(), result: None };
        executor.spawn(Box::new(move || promise.keep(work)));
        Task::Spawned(slot)
    }
}

impl<T> Task<T> {
    /// Gives the result once. A job's panic goes on here, so that it ends this connection alone.
    pub(crate) fn poll(&mut self) -> Result<Option<T>, Overloaded> {
        match self {
            Self::Inline(result) => Ok(result.take()),
            Self::Spawned(slot) => {
                let result = slot.lock().take().transpose()?;
                Ok(result.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))))
            }
        }
    }
}

impl<T> Promise<T> {
    fn keep(mut self, work: impl FnOnce() -> T) {
        if self.slot.strong_count() > 0 {
            self.result = Some(catch_unwind(AssertUnwindSafe(work)));
        }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.upgrade() {
            *slot.lock() = Some(self.result.take().ok_or(Overloaded));
            self.waker.wake_by_ref();
        }
    }
}

impl<T: Send + 'static, E: From<Overloaded> + Send + 'static> Lent<T, E> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(Box::new(value)), task: None }
    }

    /// Gives `None` while a job has the value.
    pub(crate) fn get(&self) -> Option<&T> {
        self.value.as_deref()
    }

    pub(crate) fn into_inner(self) -> Option<Box<T>> {
        self.value
    }

    /// Lends the value to `work`, unless a job has it already.
    pub(crate) fn start(
        &mut self,
        spawner: &Spawner,
        cost: Duration,
        work: impl FnOnce(&mut T) -> Result<(), E> + Send + 'static,
    ) {
        if let Some(mut value) = self.value.take() {
            self.task = Some(spawner.start(cost, move || {
                let result = work(&mut value);
                (value, result)
            }));
        }
    }

    /// Takes the value back if its job has ended, and gives that job's error once.
    pub(crate) fn poll(&mut self) -> Result<Option<&mut T>, E> {
        if let Some(task) = &mut self.task
            && let Some((value, result)) = task.poll()?
        {
            self.task = None;
            self.value = Some(value);
            result?;
        }
        Ok(self.value.as_deref_mut())
    }
}

impl Disposer {
    /// `size` is the value's memory, roughly.
    pub(crate) fn dispose(&self, size: usize, value: impl Send + 'static) {
        if let Some(executor) = self.0.as_ref().filter(|_| size > MAX_INLINE_DROP) {
            executor.spawn(Box::new(move || drop(value)));
        }
    }

    /// Gives `None` for a value that is small enough to be dropped anywhere.
    pub(crate) fn defer(
        &self,
        size: usize,
        value: impl Send + Sync + 'static,
    ) -> Option<Box<Disposal>> {
        let defer = || Disposal { disposer: self.clone(), size, value: Some(Box::new(value)) };
        (size > MAX_INLINE_DROP).then(defer).map(Box::new)
    }
}

impl Drop for Disposal {
    fn drop(&mut self) {
        self.disposer.dispose(self.size, self.value.take());
    }
}

/// The cost of work that takes so many nanoseconds for each of `count` bytes or items.
pub(crate) fn cost(count: usize, nanoseconds: u64) -> Duration {
    Duration::from_nanos((count as u64).saturating_mul(nanoseconds))
}

/// Handing work over takes some tens of microseconds, and no client feels a millisecond.
const MAX_INLINE_COST: Duration = Duration::from_millis(1);
const MAX_INLINE_DROP: usize = 2 << 20;
