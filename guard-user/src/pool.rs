//! The threads that do slow work, such as the scan of a long prompt, for the relay threads.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use guard_engine::Executor;
use log::warn;
use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

/// Its threads end when it is dropped.
pub(crate) struct Pool(mpsc::SyncSender<Job>);

impl Pool {
    pub(crate) fn start(relay_threads: usize) -> io::Result<Self> {
        // With a second thread, one long job does not hold up all the short ones.
        Self::with_size(relay_threads.max(2), MAX_WAITING_JOBS)
    }

    fn with_size(threads: usize, max_waiting: usize) -> io::Result<Self> {
        let (queue, jobs) = mpsc::sync_channel(max_waiting);
        let jobs = Arc::new(Mutex::new(jobs));
        for index in 0..threads {
            let jobs = jobs.clone();
            thread::Builder::new().name(format!("worker-{index}")).spawn(move || work(&jobs))?;
        }
        Ok(Self(queue))
    }
}

impl Executor for Pool {
    fn spawn(&self, job: Job) {
        let _dropping_it_answers_503 = self.0.try_send(job);
    }
}

fn work(jobs: &Mutex<mpsc::Receiver<Job>>) {
    // On Linux this is the priority of the calling thread alone.
    if let Err(error) = rustix::process::nice(NICENESS) {
        warn!("a worker keeps the relay threads' priority, and may delay their tokens: {error}");
    }
    loop {
        let Ok(job) = jobs.lock().recv() else { return };
        job();
    }
}

/// An exchange has about one job at a time, so this many clients can send long prompts at once.
const MAX_WAITING_JOBS: usize = 1024;
/// A relay thread takes the core from a worker, but a server that fills every core does not starve it.
const NICENESS: i32 = 10;

#[cfg(test)]
mod tests {
    use std::sync::mpsc::TryRecvError;

    use super::*;

    #[test]
    fn a_full_pool_drops_a_job_at_once_and_takes_more_when_there_is_room() {
        let pool = Pool::with_size(1, 1).unwrap();
        let (resume, resumed) = mpsc::channel::<()>();
        let spawn = |work: Job| {
            let (started, start) = mpsc::channel();
            pool.spawn(Box::new(move || {
                started.send(rustix::process::getpriority_process(None).unwrap()).unwrap();
                work();
            }));
            start
        };
        let niceness = spawn(Box::new(move || resumed.recv().unwrap())).recv().unwrap();
        let ours = rustix::process::getpriority_process(None).unwrap();
        assert_eq!(niceness, (ours + NICENESS).min(19));

        let waiting = spawn(Box::new(|| {}));
        assert_eq!(spawn(Box::new(|| {})).try_recv(), Err(TryRecvError::Disconnected));
        assert_eq!(waiting.try_recv(), Err(TryRecvError::Empty));
        resume.send(()).unwrap();
        waiting.recv().unwrap();
        spawn(Box::new(|| {})).recv().unwrap();
    }
}
