//! An executor whose jobs run on the test's own thread, when the test lets them.

use std::cell::{Cell, RefCell};

use guard_engine::Executor;

pub struct Workers;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Mode {
    /// A link runs the jobs after each of its steps.
    Working,
    /// The jobs wait.
    Busy,
    /// New jobs are dropped.
    Full,
}

thread_local! {
    static JOBS: RefCell<Vec<Box<dyn FnOnce() + Send>>> = const { RefCell::new(Vec::new()) };
    static MODE: Cell<Mode> = const { Cell::new(Mode::Working) };
}

impl Workers {
    pub fn set_mode(mode: Mode) {
        MODE.set(mode);
    }

    pub fn waiting_jobs() -> usize {
        JOBS.with_borrow(Vec::len)
    }

    /// Returns whether any job has run.
    pub fn run() -> bool {
        let jobs = if MODE.get() == Mode::Working { JOBS.take() } else { Vec::new() };
        let has_jobs = !jobs.is_empty();
        for job in jobs {
            job();
        }
        has_jobs
    }
}

impl Executor for Workers {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        if MODE.get() != Mode::Full {
            JOBS.with_borrow_mut(|jobs| jobs.push(job));
        }
    }
}
