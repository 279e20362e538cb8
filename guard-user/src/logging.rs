//! The log on standard error. A daemon writes it from a thread of its own, so that a reader that
//! stalls holds up no stream.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use env_logger::{Builder, Env, Target};
use log::warn;

/// Takes one whole line at each write, and never blocks.
#[derive(Clone)]
pub(crate) struct LogQueue(mpsc::SyncSender<Vec<u8>>);

/// Sets up the `log` macros. Without a queue they write at once.
pub(crate) fn init(default_level: &str, queue: Option<LogQueue>) {
    let mut logger = Builder::from_env(Env::new().filter_or("STREAMGUARD_LOG", default_level));
    if writes_to_journal() {
        // The journal has its own clock, and reads a line's priority from its start.
        logger.format(|out, record| {
            let priority = [3, 4, 6, 7, 7][record.level() as usize - 1];
            for line in record.args().to_string().lines() {
                writeln!(out, "<{priority}>{line}")?;
            }
            Ok(())
        });
    }
    if let Some(queue) = queue {
        logger.target(Target::Pipe(Box::new(queue)));
    }
    logger.format_target(false).init();
}

/// How many lines have found the queue full.
pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

impl LogQueue {
    pub(crate) fn start() -> io::Result<Self> {
        let (queue, lines) = mpsc::sync_channel(MAX_LINES);
        thread::Builder::new().name("log".into()).spawn(move || write_lines(&lines))?;
        Ok(Self(queue))
    }

    pub(crate) fn push(&self, line: Vec<u8>) {
        UNWRITTEN.fetch_add(1, Ordering::Relaxed);
        if self.0.try_send(line).is_err() {
            UNWRITTEN.fetch_sub(1, Ordering::Relaxed);
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits a moment for the queued lines to be written.
    pub(crate) fn finish(self) {
        let start = Instant::now();
        while UNWRITTEN.load(Ordering::Relaxed) > 0 && start.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines(lines: &mpsc::Receiver<Vec<u8>>) {
    let mut reported = 0;
    for line in lines {
        let _nobody_reads = io::stderr().write_all(&line);
        // The report waits until the queue has room for it.
        let dropped = dropped_lines();
        if dropped > reported && UNWRITTEN.load(Ordering::Relaxed) < MAX_LINES as u64 / 2 {
            warn!("{} log lines were dropped, since they were read too slowly", dropped - reported);
            reported = dropped;
        }
        UNWRITTEN.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Children inherit the variable, so it is compared with the stream itself.
fn writes_to_journal() -> bool {
    let Ok(stat) = rustix::fs::fstat(io::stderr()) else { return false };
    env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stat.st_dev, stat.st_ino))
}

static UNWRITTEN: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);
const MAX_LINES: usize = 4096;
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
