//! Sends the log's lines to a SIEM: RFC 5424 messages, each after its length, over TCP or TLS.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guard_engine::Syslog;
use guard_verdict::tls_provider;
use jiff::Timestamp;
use log::{info, warn};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::metrics::Metrics;
use crate::relay::trusted_roots;

/// When this is dropped, its thread sends what it can without a retry, and counts the rest.
pub(super) struct Forwarder {
    pub(super) settings: Syslog,
    queue: mpsc::SyncSender<String>,
    progress: Arc<Progress>,
}

struct Progress {
    /// The lines that are queued or being sent.
    waiting: AtomicU64,
    is_wanted: AtomicBool,
    metrics: Arc<Metrics>,
}

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

struct Connection {
    socket: TcpStream,
    stream: Box<dyn Stream>,
}

impl Forwarder {
    pub(super) fn start(settings: &Syslog, metrics: &Arc<Metrics>) -> io::Result<Self> {
        let (queue, lines) = mpsc::sync_channel(super::MAX_WAITING);
        let progress = Arc::new(Progress {
            waiting: AtomicU64::new(0),
            is_wanted: AtomicBool::new(true),
            metrics: metrics.clone(),
        });
        let forwarder = Self { settings: settings.clone(), queue, progress: progress.clone() };
        let settings = settings.clone();
        thread::Builder::new().name("syslog".into()).spawn(move || {
            forward(&settings, &lines, &progress);
            progress.give_up();
        })?;
        Ok(forwarder)
    }

    pub(super) fn send(&self, line: &str) {
        self.progress.waiting.fetch_add(1, Ordering::Relaxed);
        if self.queue.try_send(line.to_owned()).is_err() {
            self.progress.settle_one();
            self.progress.metrics.counts.lock().syslog_dropped += 1;
        }
    }

    /// Waits for what is queued, and counts what is left then as dropped.
    pub(super) fn finish(self, timeout: Duration) {
        let start = Instant::now();
        while self.progress.waiting.load(Ordering::Relaxed) > 0 && start.elapsed() < timeout {
            thread::sleep(Duration::from_millis(5));
        }
        self.progress.give_up();
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.progress.is_wanted.store(false, Ordering::Relaxed);
    }
}

impl Progress {
    fn settle_one(&self) {
        let less = |waiting: u64| waiting.checked_sub(1);
        let _was_given_up = self.waiting.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
    }

    fn give_up(&self) {
        self.metrics.counts.lock().syslog_dropped += self.waiting.swap(0, Ordering::Relaxed);
    }
}

fn forward(settings: &Syslog, lines: &mpsc::Receiver<String>, progress: &Progress) {
    let mut connection = None::<Connection>;
    let mut has_failed = false;
    let name = &settings.host;
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .replace(|character: char| !character.is_ascii_graphic(), "_");
    for line in lines {
        // The facility is "log audit", and the severity "informational".
        let message = format!(
            "<110>1 {:.3} {host} streamguard {} audit - \u{feff}{line}",
            Timestamp::now(),
            std::process::id()
        );
        let frame = format!("{} {message}", message.len());
        let mut send = || {
            let mut open = connection
                .take()
                .and_then(Connection::if_open)
                .map_or_else(|| Connection::new(settings), Ok)?;
            open.stream.write_all(frame.as_bytes()).and_then(|()| open.stream.flush())?;
            connection = Some(open);
            anyhow::Ok(())
        };
        while let Err(error) = send() {
            if !std::mem::replace(&mut has_failed, true) {
                warn!("cannot send the audit log to {name}: {error:#}");
            }
            if !progress.is_wanted.load(Ordering::Relaxed) {
                return;
            }
            thread::sleep(Duration::from_millis(500));
        }
        progress.settle_one();
        if std::mem::take(&mut has_failed) {
            info!("the audit log reaches {name} again");
        }
    }
}

impl Connection {
    fn new(settings: &Syslog) -> Result<Self> {
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in (settings.host.as_str(), settings.port).to_socket_addrs()? {
            socket = TcpStream::connect_timeout(&address, TIMEOUT);
            if socket.is_ok() {
                break;
            }
        }
        let socket = socket?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let stream: Box<dyn Stream> = if settings.is_tls {
            let tls =
                ClientConnection::new(config(settings)?.into(), settings.host.clone().try_into()?)?;
            Box::new(StreamOwned::new(tls, socket.try_clone()?))
        } else {
            Box::new(socket.try_clone()?)
        };
        Ok(Self { socket, stream })
    }

    /// A write to a peer that has closed would succeed, and be lost.
    fn if_open(mut self) -> Option<Self> {
        self.socket.set_nonblocking(true).ok()?;
        let is_open = self
            .stream
            .read(&mut [0])
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        (is_open && self.socket.set_nonblocking(false).is_ok()).then_some(self)
    }
}

pub(crate) fn config(settings: &Syslog) -> Result<ClientConfig> {
    let roots = trusted_roots(settings.ca.as_deref()).context("syslog_ca_file")?;
    Ok(ClientConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

const TIMEOUT: Duration = Duration::from_secs(5);
