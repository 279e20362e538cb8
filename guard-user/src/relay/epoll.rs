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

use super::mail::{Order, Visit};
use super::sockets::{Client, Route, Upstream, server_end};
use super::wire::Wire;
use super::{ACCEPT_PAUSE, Ready, Shared, Worker};
use crate::audit::Audit;
use crate::verdict::Lane;

/// The bells of a thread's connections.
type Bells = Arc<Mutex<Vec<Weak<Bell>>>>;

pub(super) fn run(
    Worker { shared, lane, mailbox, .. }: Worker,
    ready: Ready<'_>,
) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        if let Some(lane) = lane {
            tokio::spawn(pump(watch(Arc::new(lane.as_fd().try_clone_to_owned()?.into()))?, lane));
        }
        let mail = Arc::<Bell>::default();
        let bells = Bells::default();
        let mut listeners = Vec::new();
        ready(mail.clone().into())?;
        loop {
            mail.rung.notified().await;
            for order in mailbox.take() {
                match order {
                    Order::Listen(group, socket, route) => {
                        listeners.push((
                            group,
                            tokio::spawn(accept(
                                watch(socket)?,
                                shared.clone(),
                                route,
                                bells.clone(),
                            )),
                        ));
                    }
                    Order::Unlisten(group) => {
                        for (_, task) in listeners.extract_if(.., |(id, _)| *id == group) {
                            task.abort();
                            let _is_cancelled = task.await;
                        }
                    }
                    Order::Visit(visit) => {
                        for bell in bells.lock().iter().filter_map(Weak::upgrade) {
                            bell.visits.lock().push(visit.clone());
                            bell.wake();
                        }
                    }
                    Order::Confirm(_) => {}
                }
            }
        }
    })
}

async fn accept(listener: AsyncFd<Arc<Socket>>, shared: Shared, route: Route, bells: Bells) {
    let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
    loop {
        match listener.async_io(Interest::READABLE, |listener| listener.accept4(flags)).await {
            Ok((socket, _)) => {
                if let Some(connection) = Connection::new(&shared, &route, socket) {
                    let mut bells = bells.lock();
                    if bells.len() == bells.capacity() {
                        bells.retain(|bell| bell.strong_count() > 0);
                        let live = bells.len();
                        bells.reserve(live);
                    }
                    bells.push(Arc::downgrade(&connection.bell));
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

async fn pump(bell: AsyncFd<Arc<Socket>>, lane: Arc<Lane>) {
    while let Ok(mut rung) = bell.readable().await {
        rung.clear_ready();
        lane.pump();
    }
}

struct Connection {
    session: Wire,
    near: Side,
    client: Client,
    far: Option<(Side, Upstream)>,
    bell: Arc<Bell>,
    audit: Audit,
}

#[derive(Default)]
struct Bell {
    rung: Notify,
    visits: Mutex<Vec<Visit>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rung.notify_one();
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

impl Connection {
    fn new(shared: &Shared, route: &Route, socket: Socket) -> Option<Self> {
        let mut client = Client::admit(route, socket)?;
        let bell = Arc::<Bell>::default();
        let session = Wire::new(shared, &mut client, bell.clone().into(), Instant::now())?;
        let near = Side::new(&client.socket).ok()?;
        Some(Self { session, near, client, far: None, bell, audit: shared.audit.clone() })
    }

    async fn run(mut self) {
        while self.flush() {
            let reads_client = self.session.reads_client();
            let reads_server = self.session.reads_server();
            let deadline = self.session.deadline();
            let far = async {
                match &self.far {
                    Some((far, _)) => far.next(reads_server).await,
                    None => pending().await,
                }
            };
            let timer = async {
                match deadline {
                    Some(deadline) => sleep_until(deadline.into()).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                event = self.near.next(reads_client) => self.on_client(event),
                event = far => self.on_server(event),
                () = timer => self.session.handle_wake(Instant::now()),
                () = self.bell.rung.notified() => self.on_bell(),
            }
        }
    }

    fn on_bell(&mut self) {
        self.session.handle_wake(Instant::now());
        let visits = std::mem::take(&mut *self.bell.visits.lock());
        let is_sending = !self.near.is_idle()
            || self.far.as_ref().is_some_and(|(far, _)| !far.is_idle() && !far.cannot_send);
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
            Event::Sent(Ok(length)) => self.near.sent += length,
            Event::Received(_) | Event::Sent(Err(_)) => {
                self.session.handle_client_end(Instant::now())
            }
        }
    }

    fn on_server(&mut self, event: Event) {
        let Some((far, _)) = &mut self.far else { return };
        let now = Instant::now();
        match event {
            Event::Received(Ok(0)) if far.cannot_send => {
                self.session.handle_server_end(ServerEnd::Broken, now)
            }
            Event::Received(Ok(0)) => self.session.handle_server_end(ServerEnd::Closed, now),
            Event::Received(Ok(length)) => {
                RECEIVED.with_borrow(|bytes| self.session.handle_server(&bytes[..length], now))
            }
            Event::Sent(Ok(length)) => far.sent += length,
            // The server may have answered before it stopped reading.
            Event::Sent(Err(error)) if server_end(&error) == ServerEnd::Broken => {
                far.cannot_send = true
            }
            Event::Received(Err(error)) | Event::Sent(Err(error)) => {
                self.session.handle_server_end(server_end(&error), now)
            }
        }
    }

    /// Returns whether the session goes on.
    fn flush(&mut self) -> bool {
        if !self.obey() {
            return false;
        }
        if self.near.is_idle() {
            self.near.sent = 0;
            self.session.poll_client(&mut self.near.buffer, Instant::now());
        }
        if let Some((far, _)) = self.far.as_mut().filter(|(far, _)| far.is_idle()) {
            far.sent = 0;
            self.session.poll_server(&mut far.buffer);
        }
        self.obey() && (!(self.session.has_alert() && self.near.is_idle()) || self.flush())
    }

    fn obey(&mut self) -> bool {
        loop {
            let command = self.client.next_command(&mut self.session, &self.audit);
            let Some(command) = command else { return true };
            match command {
                Command::Connect => match self
                    .client
                    .dial()
                    .and_then(|upstream| Ok((Side::new(&upstream.socket)?, upstream)))
                {
                    Ok(far) => self.far = Some(far),
                    Err(error) => self
                        .session
                        .handle_server_end(ServerEnd::Unreachable(error.kind()), Instant::now()),
                },
                Command::ResetServer => self.far = None,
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
