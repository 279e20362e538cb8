//! One client connection, and the server connection that serves it.
//!
//! This file is what a driver sees; `intake` has a request's steps, and `exchange` its reply's.

mod consultation;
mod context;
mod delivery;
mod driver;
mod exchange;
mod intake;
mod media;
mod monitor;
mod operator;
mod record;
mod refusal;
mod reply;
mod request;
mod socket;
mod summary;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use self::context::Context;
use self::driver::SLACK;
pub use self::driver::{Allowance, Command, Origin, ServerEnd};
use self::monitor::Monitor;
pub use self::record::Record;
use self::reply::Reply;
use self::request::Request;
use self::socket::Socket;
use crate::error::{ClientFault, ServerFault};
use crate::gate::Gate;
use crate::host::{Host, MemoryReservation};
use crate::wire::buffer::recycle;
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
    server: Server,
    /// During an exchange, a request whose body is still on its way to the server.
    upload: Option<Box<Request>>,
    /// Requests that came before the last was answered.
    pipelined: Vec<u8>,
    to_client: Vec<u8>,
    to_server: Vec<u8>,
    commands: VecDeque<Command>,
    records: VecDeque<Record>,
    /// The client's clock: to send its request, or to read what waits for it.
    client_due: Option<Instant>,
    /// The server's clock runs from here.
    server_heard_at: Instant,
    /// Bytes that the client has sent, and that have been handed out for it.
    received: u64,
    sent: u64,
    allowance: Allowance,
    memory: MemoryReservation,
}

enum State {
    Head(HeadBuffer),
    Body(Box<Request>),
    Exchange(Box<Reply>),
    Socket(Box<Socket>),
    Monitor(Box<Monitor>),
    Closing(Closing),
    Closed,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Server {
    None,
    Fresh,
    Reused,
}

/// Closing with unread input would send a reset, which can destroy the last reply. So the rest of
/// a refused request is read and thrown away, within bounds.
struct Closing {
    /// What to do once all output has been sent.
    then: Option<Command>,
    drain: u64,
}

impl Session {
    /// For a connection that has just been accepted. When `waker` is woken, the driver must call
    /// [`handle_wake`](Self::handle_wake).
    pub fn new(host: Arc<Host>, origin: Origin, waker: Waker, now: Instant) -> Self {
        Self::of(Context::new(host, origin, waker), now)
    }

    /// Bytes have come from the client.
    pub fn handle_client(&mut self, bytes: &[u8], now: Instant) {
        self.received += bytes.len() as u64;
        self.refresh(now);
        self.read_client(bytes, now);
        self.update_accounting(now);
    }

    /// The client has closed its side, or is gone.
    pub fn handle_client_end(&mut self, now: Instant) {
        self.close(Command::CloseClient, now);
    }

    /// Bytes have come from the server.
    pub fn handle_server(&mut self, bytes: &[u8], now: Instant) {
        self.server_heard_at = now;
        self.refresh(now);
        self.read_server(bytes, now);
        self.update_accounting(now);
    }

    /// The server's connection is over.
    pub fn handle_server_end(&mut self, end: ServerEnd, now: Instant) {
        self.refresh(now);
        self.server_ended(end, now);
        self.update_accounting(now);
    }

    /// Call at or after [`deadline`](Self::deadline), and when the waker has been woken. A call
    /// too many does no harm.
    pub fn handle_wake(&mut self, now: Instant) {
        self.refresh(now);
        if self.client_due.take_if(|due| *due <= now).is_some() {
            match &self.state {
                State::Head(head) if head.bytes().is_empty() && self.to_client.is_empty() => {
                    self.finish(Command::FinishClient, now);
                }
                State::Head(head) if !head.bytes().is_empty() => {
                    self.refuse(ClientFault::Stalled, now)
                }
                State::Body(_) => self.refuse(ClientFault::Stalled, now),
                State::Closing(Closing { then: None, .. }) => self.close(Command::CloseClient, now),
                _ => self.close(Command::ResetClient, now),
            }
        }
        if let (Some(due), Some(limit)) =
            (self.server_due(), self.context.policy.timeouts.server_idle)
            && due <= now
        {
            self.interrupt(&ServerFault::Silent(limit).into(), now);
        }
        if !self.reads_server() {
            self.server_heard_at = now;
        }
        self.poll_gate(now);
        self.update_accounting(now);
    }

    /// The next thing to do.
    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// The next exchange that has ended.
    pub fn poll_record(&mut self) -> Option<Record> {
        self.records.pop_front()
    }

    /// Replaces the content of `buffer`, which must have been sent, with the next bytes for the
    /// client. It is left empty if there are none.
    pub fn poll_client(&mut self, buffer: &mut Vec<u8>, now: Instant) {
        recycle(buffer);
        mem::swap(buffer, &mut self.to_client);
        self.sent += buffer.len() as u64;
        if buffer.len() >= HIGH_WATER {
            // The server was paused, which is not its silence.
            self.server_heard_at = now;
            self.client_due
                .take_if(|_| matches!(self.state, State::Exchange(_) | State::Socket(_)));
            self.memory.resize(self.held(), usize::MAX);
        }
        if let State::Closing(closing) = &mut self.state
            && buffer.is_empty()
        {
            match closing.then.take() {
                Some(Command::FinishClient) => {
                    self.commands.push_back(Command::FinishClient);
                    self.client_due = Some(now + LINGER);
                }
                Some(last) => self.close(last, now),
                None => {}
            }
        }
    }

    /// The same, for the server.
    pub fn poll_server(&mut self, buffer: &mut Vec<u8>) {
        recycle(buffer);
        mem::swap(buffer, &mut self.to_server);
        if self.upload.is_none() && matches!(self.state, State::Exchange(_)) {
            // No more is sent for as long as the reply takes.
            self.to_server = Vec::new();
        }
        if !buffer.is_empty() {
            self.memory.resize(self.held(), usize::MAX);
        }
    }

    /// Whether something has to wait until a send that is in flight has completed.
    pub fn awaits_send(&self) -> bool {
        let is_closing = matches!(self.state, State::Closing(Closing { then: Some(_), .. }));
        is_closing || !self.to_client.is_empty() || !self.to_server.is_empty()
    }

    /// Whether there is room for more from the client.
    pub fn reads_client(&self) -> bool {
        match self.state {
            State::Socket(_) => self.to_server.len().max(self.to_client.len() / 2) < HIGH_WATER,
            State::Monitor(_) => self.to_server.len() < HIGH_WATER,
            _ if self.upload.is_some() => self.to_server.len() < HIGH_WATER,
            _ => self.pipelined.len() < HIGH_WATER,
        }
    }

    /// Whether there is room for more from the server.
    pub fn reads_server(&self) -> bool {
        self.to_client.len() < HIGH_WATER && !self.gate().is_some_and(Gate::is_backed_up)
    }

    /// When to call [`handle_wake`](Self::handle_wake). By default there is no limit on the
    /// server: a cold model says nothing for minutes.
    pub fn deadline(&self) -> Option<Instant> {
        let own = match &self.state {
            State::Exchange(reply) => reply.deadline(),
            State::Socket(socket) => socket.gate.deadline(),
            State::Monitor(monitor) => monitor.deadline(),
            State::Body(request) => request.deadline(),
            _ => None,
        };
        own.into_iter().chain(self.client_due).chain(self.server_due()).min()
    }

    fn of(context: Context, now: Instant) -> Self {
        Self {
            allowance: Allowance::first(&context.policy),
            memory: MemoryReservation::new(context.host.clone()),
            client_due: Some(now + context.policy.timeouts.client_idle)
                .filter(|_| context.is_dry_run || !context.policy.monitors()),
            context,
            state: State::Head(HeadBuffer::default()),
            server: Server::None,
            upload: None,
            pipelined: Vec::new(),
            to_client: Vec::new(),
            to_server: Vec::new(),
            commands: VecDeque::new(),
            records: VecDeque::new(),
            server_heard_at: now,
            received: 0,
            sent: 0,
        }
    }

    fn is_exchanging(&self) -> bool {
        self.gate().is_some() || matches!(&self.state, State::Body(request) if request.is_waiting())
    }

    #[inline]
    fn gate(&self) -> Option<&Gate> {
        match &self.state {
            State::Exchange(reply) => Some(&reply.gate),
            State::Socket(socket) => Some(&socket.gate),
            _ => None,
        }
    }

    /// The server's clock stands still while it is paused, or still being sent its request.
    #[inline]
    fn server_due(&self) -> Option<Instant> {
        let limit = self.context.policy.timeouts.server_idle?;
        let is_awaited = matches!(&self.state, State::Exchange(reply) if !reply.is_received());
        (is_awaited && self.upload.is_none() && self.reads_server())
            .then(|| self.server_heard_at + limit)
    }

    #[inline]
    fn held(&self) -> usize {
        let own = match &self.state {
            State::Head(head) => head.bytes().len(),
            State::Body(request) => request.memory(),
            State::Socket(socket) => socket.gate.memory_with_request() + socket.unfinished(),
            _ => self.gate().map_or(0, Gate::memory_with_request),
        };
        own + self.to_client.len() + self.to_server.len()
    }

    /// Brings the budget, the client's clock and the kernel's ceiling up to date.
    #[inline]
    fn update_accounting(&mut self, now: Instant) {
        if let State::Monitor(monitor) = &mut self.state {
            monitor.drain(&mut self.records, now);
        }
        if !self.memory.resize(self.held(), self.context.policy.limits.memory) {
            match self.state {
                State::Head(ref head) if head.bytes().is_empty() => {}
                State::Head(_) | State::Body(_) => self.refuse(ClientFault::OutOfMemory, now),
                State::Socket(ref socket) if socket.unfinished() >= HIGH_WATER => {
                    self.interrupt(&ServerFault::OutOfMemory.into(), now);
                }
                _ if self.gate().is_some_and(|gate| gate.memory_with_request() >= HIGH_WATER) => {
                    self.interrupt(&ServerFault::OutOfMemory.into(), now);
                }
                // Output alone is bounded, by pausing whoever sends it.
                _ => {}
            }
            self.memory.resize(self.held(), usize::MAX);
        }
        if self.to_client.len() >= HIGH_WATER && self.is_exchanging() {
            self.client_due.get_or_insert(now + self.context.policy.timeouts.client_idle);
        }
        self.update_allowance();
    }

    /// Asks for a new ceiling when the right one has drifted by half the slack.
    #[inline]
    fn update_allowance(&mut self) {
        let limits = self.context.policy.limits;
        let (request, reply) = match &self.state {
            State::Monitor(_) => (u64::MAX, u64::MAX),
            State::Head(_) if self.context.policy.monitors() => (u64::MAX, u64::MAX),
            State::Head(_) => (limits.request, limits.reply),
            State::Body(request) => (request.room(), limits.reply),
            State::Exchange(reply) => {
                (self.upload.as_ref().map_or(limits.request, |upload| upload.room()), reply.room())
            }
            State::Socket(socket) => {
                let limits = socket.request.limits;
                (limits.request, limits.reply.saturating_add(socket.gate.memory() as u64))
            }
            State::Closing(closing) => (closing.drain, 0),
            State::Closed => return,
        };
        let queued = self.sent + self.to_client.len() as u64;
        let right = Allowance {
            request: (self.received + SLACK).saturating_add(request),
            reply: (queued + SLACK).saturating_add(reply),
        };
        let Allowance { request, reply } = self.allowance;
        if right.request.abs_diff(request).max(right.reply.abs_diff(reply)) > SLACK / 2 {
            self.allowance = right;
            self.commands.push_back(Command::Allow(right));
        }
    }
}

/// Carries the id of an exchange's record.
const ID_HEADER: &str = "X-Streamguard-Id";
/// A socket is not read while this much waits for the other side.
const HIGH_WATER: usize = 64 * 1024;
/// How long a client has to close its side after ours.
const LINGER: Duration = Duration::from_secs(10);
