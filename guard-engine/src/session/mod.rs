//! The fronts of one client connection, and of the server connection that serves it.
//!
//! They only frame, keep connections alive and watch their clocks. Each request is an
//! [`Exchange`](crate::exchange::Exchange), which decides what leaves.

mod accounting;
mod connection;
mod driver;
mod http1;
mod http2;
mod monitor;
mod operator;
mod outbox;
mod send_buffer;
mod websocket;

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use self::driver::{Allowance, Command};
use self::http1::Transaction;
use self::http2::Http2;
use self::monitor::Monitor;
use self::outbox::Outbox;
use crate::exchange::{Context, Origin, Record, ServerEnd};
use crate::host::Host;
use crate::memory::MemoryReservation;
use crate::prefetch::{self, Prefetch};
use crate::wire::http::HeadBuffer;

/// The state of one client connection.
///
/// After each `handle_*` call a driver must, in this order:
///
/// 1. run every [`poll_command`](Self::poll_command), and keep every
///    [`poll_record`](Self::poll_record);
/// 2. for each socket with no send in flight, send what [`poll_client`](Self::poll_client) or
///    [`poll_server`](Self::poll_server) gives, and run the commands again;
/// 3. read only while [`reads_client`](Self::reads_client) and
///    [`reads_server`](Self::reads_server) say so, and wake at [`deadline`](Self::deadline).
pub struct Session {
    context: Context,
    state: State,
    outbox: Outbox,
    /// Requests that came before the last was answered.
    pipelined: Vec<u8>,
    /// By then the client must send its request, or read what waits for it.
    client_due: Option<Instant>,
    /// The server's clock runs from here.
    server_heard_at: Instant,
    /// The bytes that the client has sent.
    received: u64,
    allowance: Allowance,
    memory: MemoryReservation,
}

enum State {
    /// The next request's head is awaited.
    Head(HeadBuffer),
    Transaction(Box<Transaction>),
    Monitor(Box<Monitor>),
    Http2(Box<Http2>),
    Closing(Closing),
    Closed,
}

/// Closing with unread input would send a reset, which can destroy the last reply. So the rest of
/// a refused request is read and thrown away, within bounds.
struct Closing {
    /// What to do once all output has been sent.
    then: Option<Command>,
    drain: u64,
}

impl Session {
    /// Begins a connection that has just been accepted. When `waker` is woken, the driver must
    /// call [`handle_wake`](Self::handle_wake).
    pub fn new(host: Arc<Host>, origin: Origin, waker: Waker, now: Instant) -> Self {
        let context = Context::new(host, origin, waker);
        let policy = &context.policy;
        Self {
            allowance: Allowance::first(policy),
            memory: MemoryReservation::new(&context.host.memory),
            client_due: (!policy.monitors()).then(|| now + policy.timeouts.client_idle),
            outbox: Outbox::new(&context.host),
            context,
            state: State::Head(HeadBuffer::default()),
            pipelined: Vec::new(),
            server_heard_at: now,
            received: 0,
        }
    }

    /// Stops generation sooner. `canceller` is woken from within a `handle_*` call, as soon as a reply
    /// is to be cut short, and should reset the server's connection there and then.
    /// [`Command::ResetServer`] follows as it always does.
    #[must_use]
    pub fn with_canceller(mut self, canceller: Waker) -> Self {
        self.context.canceller = Some(canceller);
        self
    }

    /// Bytes have come from the client.
    pub fn handle_client(&mut self, bytes: &[u8], now: Instant) {
        self.received += bytes.len() as u64;
        self.context.refresh();
        self.read_client(bytes, now);
        self.update_accounting(now);
    }

    /// The client has closed its side, or is gone.
    pub fn handle_client_end(&mut self, now: Instant) {
        self.close(Command::CloseClient, now);
    }

    /// Bytes have come from the server.
    pub fn handle_server(&mut self, bytes: &[u8], now: Instant) {
        self.prefetch();
        self.server_heard_at = now;
        self.context.refresh();
        self.read_server(bytes, now);
        self.update_accounting(now);
    }

    /// The server's connection is over.
    pub fn handle_server_end(&mut self, end: ServerEnd, now: Instant) {
        self.context.refresh();
        self.server_ended(end, now);
        self.update_accounting(now);
    }

    /// Call this at or after [`deadline`](Self::deadline), and when the waker has been woken. A
    /// call too many does no harm.
    pub fn handle_wake(&mut self, now: Instant) {
        self.context.refresh();
        self.keep_timeouts(now);
        match &mut self.state {
            State::Transaction(transaction) => transaction.wake(&mut self.outbox, now),
            State::Monitor(monitor) => monitor.wake(now),
            State::Http2(http2) => http2.wake(&self.outbox, now),
            _ => {}
        }
        self.follow_up(now);
        self.update_accounting(now);
    }

    /// The next thing to do.
    #[inline]
    pub fn poll_command(&mut self) -> Option<Command> {
        self.outbox.commands.pop_front()
    }

    /// The next exchange that has ended.
    #[inline]
    pub fn poll_record(&mut self) -> Option<Record> {
        self.outbox.records.pop_front().map(|record| *record)
    }

    /// Replaces the content of `buffer`, which must have been sent, with the next bytes for the
    /// client. It is left empty if there are none.
    pub fn poll_client(&mut self, buffer: &mut Vec<u8>, now: Instant) {
        self.outbox.to_client.hand_out(buffer, &self.outbox.disposer);
        if buffer.len() >= HIGH_WATER {
            // The server was paused, which is not its silence.
            self.server_heard_at = now;
            self.client_due
                .take_if(|_| matches!(self.state, State::Transaction(_) | State::Http2(_)));
        }
        self.resume_streams();
        self.memory.resize(self.held());
        if let State::Closing(closing) = &mut self.state
            && buffer.is_empty()
        {
            match closing.then.take() {
                Some(Command::FinishClient) => {
                    self.outbox.commands.push_back(Command::FinishClient);
                    self.client_due = Some(now + LINGER);
                }
                Some(last) => self.close(last, now),
                None => {}
            }
        }
    }

    /// Does the same as [`poll_client`](Self::poll_client), for the server.
    pub fn poll_server(&mut self, buffer: &mut Vec<u8>) {
        if self.outbox.hand_out_to_server(buffer) {
            self.resume_streams();
            self.memory.resize(self.held());
        }
    }

    /// Whether something has to wait until a send that is in flight has completed.
    pub fn awaits_send(&self) -> bool {
        let is_closing = matches!(self.state, State::Closing(Closing { then: Some(_), .. }));
        is_closing || self.outbox.to_client.len() + self.outbox.to_server.len() > 0
    }

    /// Whether there is room for more from the client.
    pub fn reads_client(&self) -> bool {
        let has_room = self.pipelined.len() < HIGH_WATER;
        match &self.state {
            State::Transaction(transaction) => has_room && transaction.reads_client(&self.outbox),
            State::Monitor(monitor) => {
                has_room && self.outbox.to_server.len() < HIGH_WATER && !monitor.is_closing()
            }
            State::Http2(http2) => http2.reads_client(&self.outbox),
            _ => has_room,
        }
    }

    /// Whether there is room for more from the server.
    #[inline]
    pub fn reads_server(&self) -> bool {
        self.outbox.to_client.len() < HIGH_WATER
            && match &self.state {
                State::Transaction(transaction) => transaction.exchange.reads_response(),
                State::Http2(_) => Http2::reads_server(&self.outbox),
                _ => true,
            }
    }

    /// Whether the client speaks HTTP/2, so that the server's connection will too.
    pub fn speaks_http2(&self) -> bool {
        matches!(self.state, State::Http2(_))
    }

    /// When to call [`handle_wake`](Self::handle_wake). By default there is no limit on the
    /// server, since a cold model says nothing for minutes.
    pub fn deadline(&self) -> Option<Instant> {
        let in_state = match &self.state {
            State::Transaction(transaction) => transaction.exchange.deadline(),
            State::Monitor(monitor) => monitor.deadline(),
            State::Http2(http2) => http2.deadline(),
            _ => None,
        };
        in_state.into_iter().chain(self.client_due).chain(self.server_due()).min()
    }

    /// Streams that have found a socket's buffer full go on once it has room.
    #[inline]
    fn resume_streams(&mut self) {
        if let State::Http2(http2) = &mut self.state
            && http2.has_found_room(&self.outbox)
        {
            self.context.waker.wake_by_ref();
        }
    }

    #[inline]
    fn transaction(&self) -> Option<&Transaction> {
        if let State::Transaction(transaction) = &self.state { Some(transaction) } else { None }
    }
}

impl Prefetch for Session {
    #[inline]
    fn prefetch(&self) {
        prefetch::whole(self);
        prefetch::start(&self.outbox.to_client.bytes);
        match &self.state {
            State::Transaction(transaction) => transaction.prefetch(),
            State::Http2(http2) => http2.prefetch(),
            _ => {}
        }
    }
}

/// A socket is not read while this much waits for the other side.
const HIGH_WATER: usize = 64 * 1024;
/// How long a client may take over a head, or be silent within a body.
const STALL: Duration = Duration::from_secs(60);
/// How long a client has to close its side after ours.
const LINGER: Duration = Duration::from_secs(10);
