//! Moves bytes between sockets and sessions, on one of two drivers.

mod certificates;
pub(crate) mod descriptors;
mod epoll;
mod mail;
mod outgoing;
mod sockets;
mod tls;
mod transport;
mod upstream;
mod uring;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use arc_swap::ArcSwap;
use clap::{Args, ValueEnum};
use guard_engine::{Exchange, Host, Session};
use log::{error, info, warn};
use socket2::Socket;

pub(crate) use self::certificates::{Certificates, trusted_roots};
use self::mail::{Mailbox, WorkerMessage};
use self::outgoing::Outgoing;
pub(crate) use self::sockets::{Route, listen};
pub(crate) use self::upstream::Upstream;
use crate::audit::Audit;
use crate::verdict::{Verdicts, WorkerLink};

#[derive(Args, Default)]
pub(crate) struct Options {
    /// Relay threads [default: one for each core, at most 32]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// How sockets are driven
    #[arg(long, value_enum, default_value_t)]
    driver: Driver,
    /// Under load, let tokens wait up to this long, so that several share one wake-up (io_uring)
    #[arg(long, value_name = "MICROSECONDS", value_parser = clap::value_parser!(u64).range(1..=10_000))]
    batch: Option<u64>,
}

#[derive(Clone, Copy, Default, Eq, PartialEq, ValueEnum)]
enum Driver {
    /// io_uring where the host allows it, else tokio
    #[default]
    Auto,
    #[value(alias = "io_uring")]
    IoUring,
    Tokio,
}

pub(crate) struct Relay {
    pub(crate) driver: &'static str,
    threads: Vec<(Mailbox, Waker)>,
    failure: UnixStream,
}

/// What all connections share.
#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) host: Arc<Host>,
    pub(crate) audit: Audit,
    pub(crate) certificates: Arc<ArcSwap<Certificates>>,
    pub(crate) verdicts: Option<Arc<Verdicts>>,
}

/// What one relay thread works with.
struct Worker {
    shared: Shared,
    worker_link: Option<Arc<WorkerLink>>,
    mailbox: Mailbox,
    batch: Option<Duration>,
}

impl Options {
    pub(crate) fn threads(&self) -> usize {
        let cores =
            || thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        self.threads.map_or_else(cores, NonZeroUsize::get)
    }

    fn uses_uring(&self) -> Result<bool> {
        if self.driver == Driver::Tokio {
            return Ok(false);
        }
        let Err(error) = uring::probe() else { return Ok(true) };
        let cause = explain(&error);
        if self.driver == Driver::IoUring {
            return Err(error).context(format!("io_uring cannot be used: {cause}"));
        }
        warn!("io_uring cannot be used, so the tokio driver takes over: {cause}: {error}");
        Ok(false)
    }
}

impl Relay {
    /// Returns once every thread takes messages.
    pub(crate) fn start(shared: &Shared, options: &Options) -> Result<Self> {
        descriptors::raise_limit();
        let uses_uring = options.uses_uring()?;
        let batch = options.batch.map(Duration::from_micros);
        if batch.is_some() && !uses_uring {
            warn!("--batch has no effect on the tokio driver");
        }
        let (failure, failed) = UnixStream::pair()?;
        let mut threads = Vec::new();
        for index in 0..options.threads() {
            let shared = shared.clone();
            let mailbox = Mailbox::default();
            let (started, start) = mpsc::channel();
            let mut failed = failed.try_clone()?;
            let posted = mailbox.clone();
            thread::Builder::new().name(format!("relay-{index}")).spawn(move || {
                let worker_link =
                    shared.verdicts.as_ref().and_then(|verdicts| verdicts.enter(index));
                let worker = Worker { shared, worker_link, mailbox, batch };
                let ready = move |waker| started.send(waker).map_err(io::Error::other);
                let run = if uses_uring { uring::run } else { epoll::run };
                if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| run(worker, &ready))) {
                    error!("relay thread {index} failed: {error}");
                }
                let _daemon_is_gone = failed.write_all(b"!");
            })?;
            threads.push((
                posted,
                start.recv().map_err(|_| anyhow!("a relay thread could not start"))?,
            ));
        }
        let driver = if uses_uring { "io_uring" } else { "tokio" };
        info!("driver: {driver}; relay threads: {}", threads.len());
        Ok(Self { driver, threads, failure })
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads.len()
    }

    /// Deals a group's listeners out to the threads. `route` is given a thread's number.
    pub(crate) fn listen(
        &self,
        group: u64,
        listeners: &[Arc<Socket>],
        route: impl Fn(usize) -> Route,
    ) {
        let threads = self.threads.iter().enumerate().cycle();
        for (listener, (thread, (mailbox, waker))) in listeners.iter().zip(threads) {
            mailbox.post(WorkerMessage::Listen(group, listener.clone(), route(thread)), waker);
        }
    }

    pub(crate) fn unlisten(&self, group: u64) {
        self.post(|| WorkerMessage::Unlisten(group));
    }

    /// Waits until every thread has carried out its messages.
    pub(crate) fn confirm(&self) -> Result<()> {
        let (done, all) = mpsc::channel();
        self.post(move || WorkerMessage::Confirm(done.clone()));
        collect(&all).map(drop)
    }

    /// Runs `look` on every session, each on its own thread.
    pub(crate) fn visit<T: Send + 'static>(
        &self,
        look: impl Fn(&mut Session) -> Option<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        self.visit_connections(move |session, _| look(session))
    }

    /// Runs `look` on every exchange that has not ended, each on its own thread.
    pub(crate) fn visit_exchanges<T: Send + 'static>(
        &self,
        look: impl Fn(&Exchange) -> Option<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let found = self.visit(move |session| {
            Some(Vec::from_iter(session.exchanges().into_iter().filter_map(&look)))
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Whether any connection has an exchange open, or bytes that have not reached their peer.
    /// If `closes_idle`, each of the others is closed before it can begin another exchange.
    pub(crate) fn is_busy(&self, closes_idle: bool) -> Result<bool> {
        let busy = self.visit_connections(move |session, outgoing| {
            // This is when an HTTP/2 connection that is silent learns of the upgrade.
            session.handle_wake(Instant::now());
            if !session.is_idle() || !outgoing.is_empty() {
                return Some(());
            }
            if closes_idle {
                session.handle_client_end(Instant::now());
            }
            None
        })?;
        Ok(!busy.is_empty())
    }

    fn visit_connections<T: Send + 'static>(
        &self,
        look: impl Fn(&mut Session, Outgoing<'_>) -> Option<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let (found, all) = mpsc::channel();
        let visit = Arc::new(move |session: &mut Session, outgoing: Outgoing<'_>| {
            if let Some(value) = look(session, outgoing) {
                let _daemon_has_given_up = found.send(value);
            }
        });
        self.post(move || WorkerMessage::Visit(visit.clone()));
        collect(&all)
    }

    /// This is readable once a thread has stopped, whose listener would then serve nobody.
    pub(crate) fn failure(&self) -> BorrowedFd<'_> {
        self.failure.as_fd()
    }

    fn post(&self, message: impl Fn() -> WorkerMessage) {
        for (mailbox, waker) in &self.threads {
            mailbox.post(message(), waker);
        }
    }
}

/// Says why io_uring cannot be used here, if it cannot.
pub(crate) fn uring_trouble() -> Option<&'static str> {
    uring::probe().err().map(|error| explain(&error))
}

fn explain(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "it is disabled by kernel.io_uring_disabled or a seccomp profile"
        }
        Some(libc::ENOSYS) => "this kernel or sandbox lacks it",
        Some(libc::EINVAL) => "it needs Linux 6.1",
        _ => "a ring cannot be set up",
    }
}

/// Receives until every sender is gone.
fn collect<T>(receiver: &mpsc::Receiver<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    loop {
        match receiver.recv_timeout(Duration::from_secs(5)) {
            Ok(one) => all.push(one),
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(all),
            Err(mpsc::RecvTimeoutError::Timeout) => bail!("a relay thread does not answer"),
        }
    }
}

/// Tells [`Relay::start`] that a thread is set up, and how to make it read its mail.
type Ready<'a> = &'a dyn Fn(Waker) -> io::Result<()>;

/// Each thread has listeners in every guarded namespace, and a link to the sidecar.
const MAX_THREADS: usize = 32;
/// How long a listener rests after an error such as running out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use guard_engine::Policy;
    use guard_engine::check::{Check, Inquiry, Subject, Turn, Verdict};

    use super::*;
    use crate::metrics::Metrics;

    /// Stands in for a bug in the engine.
    struct Fragile;

    impl Check for Fragile {
        fn open(&self, _: &Arc<Policy>, _: &[Turn], _: &Waker) -> Option<Box<dyn Inquiry>> {
            Some(Box::new(Self))
        }
    }

    impl Inquiry for Fragile {
        fn judge_prompt(&mut self) {}

        fn judge_reply(&mut self, _: usize, content: &str) {
            assert!(!content.contains("fatal"));
        }

        fn poll(&mut self) -> Option<(Subject, Verdict)> {
            None
        }
    }

    #[test]
    fn a_panic_resets_both_sides_of_its_connection_and_no_other() {
        for driver in [Driver::IoUring, Driver::Tokio] {
            let policy = "[[check]]\nname = 'fragile'\nrequired = false";
            let policy = Arc::new(Policy::parse(policy, |_| unreachable!()).unwrap());
            let host = Arc::new(Host::new(policy).with_check("fragile", Arc::new(Fragile)));
            let audit = Audit::open(None, host.clone(), Arc::new(Metrics::new())).unwrap();
            let shared = Shared { host, audit, certificates: Arc::default(), verdicts: None };
            let options = Options { threads: Some(NonZeroUsize::MIN), driver, batch: None };
            let relay = Relay::start(&shared, &options).unwrap();
            let server = TcpListener::bind("127.0.0.1:0").unwrap();
            let listeners = listen(([127, 0, 0, 1], 0).into(), 1).unwrap();
            let front = listeners[0].local_addr().unwrap().as_socket().unwrap();
            let route = |_| Route::Proxy {
                port: front.port(),
                server: Upstream::at(server.local_addr().unwrap()),
            };
            relay.listen(0, &listeners, route);

            let open = || {
                let mut client = TcpStream::connect(front).unwrap();
                client.write_all(b"POST / HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}").unwrap();
                let mut ends = [client, server.accept().unwrap().0];
                for end in &ends {
                    end.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
                }
                assert!(ends[1].read(&mut [0; 1000]).unwrap() > 0);
                ends
            };
            let finish = |[mut client, mut server]: [TcpStream; 2], text: &str| {
                write!(server, "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n{text}").unwrap();
                let mut reply = String::new();
                let end = client.read_to_string(&mut reply).map(drop).map_err(|error| error.kind());
                (reply.ends_with(text), end, server.read(&mut [0]).map_err(|error| error.kind()))
            };
            let earlier = open();
            let reset = io::ErrorKind::ConnectionReset;
            assert_eq!(finish(open(), "fatal!"), (false, Err(reset), Err(reset)));
            assert_eq!(finish(earlier, "sound!"), (true, Ok(()), Err(reset)));
            assert_eq!(finish(open(), "later!"), (true, Ok(()), Err(reset)));
        }
    }
}
