//! The tokio driver, for hosts without io_uring: a task for each connection.

use std::cell::RefCell;
use std::future::pending;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Instant;

use guard_engine::{Command, ServerEnd};
use log::warn;
use parking_lot::Mutex;
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::time::sleep_until;

use super::mail::{Visit, WorkerMessage};
use super::sockets::{Client, Route, ServerSocket, server_end};
use super::transport::Transport;
use super::{ACCEPT_PAUSE, Ready, Shared, Worker};
use crate::audit::Audit;
use crate::verdict::WorkerLink;

/// The notifiers of a thread's connections.
type Notifiers = Arc<Mutex<Vec<Weak<Notifier>>>>;

pub(super) fn run(
    Worker { shared, worker_link, mailbox, .. }: Worker,
    ready: Ready<'_>,
) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        if let Some(worker_link) = worker_link {
            tokio::spawn(pump(
                watch(Arc::new(worker_link.as_fd().try_clone_to_owned()?.into()))?,
                worker_link,
            ));
        }
        let mail = Arc::<Notifier>::default();
        let notifiers = Notifiers::default();
        let mut listeners = Vec::new();
        ready(mail.clone().into())?;
        loop {
            mail.notify.notified().await;
            for message in mailbox.take() {
                match message {
                    WorkerMessage::Listen(group, socket, route) => {
                        listeners.push((
                            group,
                            tokio::spawn(accept(
                                watch(socket)?,
                                shared.clone(),
                                route,
                                notifiers.clone(),
                            )),
                        ));
                    }
                    WorkerMessage::Unlisten(group) => {
                        for (_, task) in listeners.extract_if(.., |(id, _)| *id == group) {
                            task.abort();
                            let _is_cancelled = task.await;
                        }
                    }
                    WorkerMessage::Visit(visit) => {
                        for notifier in notifiers.lock().iter().filter_map(Weak::upgrade) {
                            notifier.visits.lock().push(visit.clone());
                            notifier.wake();
                        }
                    }
                    WorkerMessage::Confirm(_) => {}
                }
            }
        }
    })
}

async fn accept(
    listener: AsyncFd<Arc<Socket>>,
    shared: Shared,
    route: Route,
    notifiers: Notifiers,
) {
    let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
    loop {
        match listener.async_io(Interest::READABLE, |listener| listener.accept4(flags)).await {
            Ok((socket, _)) => {
                if let Some(connection) = Connection::new(&shared, &route, socket) {
                    let mut notifiers = notifiers.lock();
                    if notifiers.len() == notifiers.capacity() {
                        notifiers.retain(|notifier| notifier.strong_count() > 0);
                        let live = notifiers.len();
                        notifiers.reserve(live);
                    }
                    notifiers.push(Arc::downgrade(&connection.notifier));
                    tokio::spawn(connection.run());
                }
            }
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn pump(notifier: AsyncFd<Arc<Socket>>, worker_link: Arc<WorkerLink>) {
    while let Ok(mut readiness) = notifier.readable().await {
        readiness.clear_ready();
        worker_link.pump();
    }
}

struct Connection {
    session: Transport,
    downstream: Side,
    client: Client,
    upstream: Option<(Side, ServerSocket)>,
    notifier: Arc<Notifier>,
    audit: Audit,
}

#[derive(Default)]
struct Notifier {
    notify: Notify,
    visits: Mutex<Vec<Visit>>,
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify.notify_one();
    }
}

struct Side {
    socket: AsyncFd<Arc<Socket>>,
    buffer: Vec<u8>,
    sent: usize,
    cannot_send: bool,
}

enum Event {
    /// This many bytes are in [`RECEIVED`].
    Received(io::Result<usize>),
    Sent(io::Result<usize>),
}

impl Event {
    fn is_large(&self) -> bool {
        matches!(self, Self::Received(Ok(8192..)) | Self::Sent(Ok(65_536..)))
    }
}

impl Connection {
    fn new(shared: &Shared, route: &Route, socket: Socket) -> Option<Self> {
        let mut client = Client::admit(route, socket)?;
        let notifier = Arc::<Notifier>::default();
        let session = Transport::new(shared, &mut client, notifier.clone().into(), Instant::now());
        let downstream = Side::new(&client.socket).ok()?;
        Some(Self {
            session,
            downstream,
            client,
            upstream: None,
            notifier,
            audit: shared.audit.clone(),
        })
    }

    async fn run(mut self) {
        while self.flush() {
            let reads_client = self.session.reads_client();
            let reads_server = self.session.reads_server();
            let deadline = self.session.deadline();
            let upstream = async {
                match &self.upstream {
                    Some((upstream, _)) => upstream.next(reads_server).await,
                    None => pending().await,
                }
            };
            let timer = async {
                match deadline {
                    Some(deadline) => sleep_until(deadline.into()).await,
                    None => pending().await,
                }
            };
            let mut is_busy = false;
            tokio::select! {
                event = self.downstream.next(reads_client) => {
                    is_busy = event.is_large();
                    self.on_client(event);
                }
                event = upstream => {
                    is_busy = event.is_large();
                    self.on_server(event);
                }
                () = timer => self.session.handle_wake(Instant::now()),
                () = self.notifier.notify.notified() => self.on_notify(),
            }
            // By itself, tokio would let a busy socket have 128 reads in a row.
            if is_busy {
                tokio::task::yield_now().await;
            }
        }
    }

    fn on_notify(&mut self) {
        self.session.handle_wake(Instant::now());
        let visits = std::mem::take(&mut *self.notifier.visits.lock());
        let is_sending = !self.downstream.is_idle()
            || self
                .upstream
                .as_ref()
                .is_some_and(|(upstream, _)| !upstream.is_idle() && !upstream.cannot_send);
        for visit in &visits {
            self.session.visit(visit, &self.client, is_sending);
        }
    }

    fn on_client(&mut self, event: Event) {
        match event {
            Event::Received(Ok(length @ 1..)) => {
                RECEIVED.with_borrow(|bytes| {
                    self.session.handle_client(&bytes[..length], Instant::now())
                });
            }
            Event::Sent(Ok(length)) => self.downstream.sent += length,
            Event::Received(_) | Event::Sent(Err(_)) => {
                self.session.handle_client_end(Instant::now())
            }
        }
    }

    fn on_server(&mut self, event: Event) {
        let Some((upstream, server)) = &mut self.upstream else { return };
        let now = Instant::now();
        match event {
            Event::Received(Ok(0)) => {
                self.session.handle_server_end(server.end(upstream.cannot_send), now)
            }
            Event::Received(Ok(length)) => {
                server.note_read(length);
                RECEIVED.with_borrow(|bytes| self.session.handle_server(&bytes[..length], now))
            }
            Event::Sent(Ok(length)) => upstream.sent += length,
            // The server may have answered before it stopped reading.
            Event::Sent(Err(error)) if server_end(&error) == ServerEnd::Broken => {
                upstream.cannot_send = true
            }
            Event::Received(Err(error)) | Event::Sent(Err(error)) => {
                self.session.handle_server_end(server_end(&error), now)
            }
        }
    }

    /// Returns whether the session goes on.
    fn flush(&mut self) -> bool {
        if !self.run_commands() {
            return false;
        }
        if self.downstream.is_idle() {
            self.downstream.sent = 0;
            self.session.poll_client(&mut self.downstream.buffer, Instant::now());
        }
        if let Some((upstream, _)) =
            self.upstream.as_mut().filter(|(upstream, _)| upstream.is_idle())
        {
            upstream.sent = 0;
            self.session.poll_server(&mut upstream.buffer);
        }
        self.run_commands()
            && (!(self.session.has_alert() && self.downstream.is_idle()) || self.flush())
    }

    fn run_commands(&mut self) -> bool {
        loop {
            let command = self.client.next_command(&mut self.session, &self.audit);
            let Some(command) = command else { return true };
            match command {
                Command::Connect => match self.client.dial().and_then(|server_socket| {
                    Ok((Side::new(&server_socket.socket)?, server_socket))
                }) {
                    Ok(upstream) => self.upstream = Some(upstream),
                    Err(error) => self
                        .session
                        .handle_server_end(ServerEnd::Unreachable(error.kind()), Instant::now()),
                },
                Command::ResetServer => {
                    if let Some((_, server)) = self.upstream.take() {
                        server.reset();
                    }
                }
                Command::Allow(allowance) => self.client.allow(allowance),
                Command::FinishClient => self.client.finish(),
                Command::CloseClient => return false,
                _ => {
                    self.client.reset_on_close();
                    return false;
                }
            }
        }
    }
}

impl Side {
    fn new(socket: &Arc<Socket>) -> io::Result<Self> {
        Ok(Self { socket: watch(socket.clone())?, buffer: Vec::new(), sent: 0, cannot_send: false })
    }

    fn is_idle(&self) -> bool {
        self.sent == self.buffer.len()
    }

    /// This is safe to cancel, since each call ends in the same poll as its system call.
    async fn next(&self, reads: bool) -> Event {
        let send = self.socket.async_io(Interest::WRITABLE, |socket| {
            socket.send_with_flags(&self.buffer[self.sent..], libc::MSG_NOSIGNAL)
        });
        let receive = self.socket.async_io(Interest::READABLE, |socket| {
            RECEIVED.with_borrow_mut(|bytes| (&**socket).read(bytes))
        });
        tokio::select! {
            result = send, if !self.is_idle() && !self.cannot_send => Event::Sent(result),
            result = receive, if reads => Event::Received(result),
            else => pending().await,
        }
    }
}

#[allow(unsafe_code)]
fn watch(socket: Arc<Socket>) -> io::Result<AsyncFd<Arc<Socket>>> {
    // SAFETY: a `Socket` owns one descriptor for life, and the `Arc` keeps it alive.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

thread_local! {
    /// The thread's connections share it, and none awaits between filling it and using it.
    static RECEIVED: RefCell<Vec<u8>> = RefCell::new(vec![0; 64 * 1024]);
}
