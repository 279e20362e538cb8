//! The io_uring driver: one ring and one loop a thread.

mod buffers;
mod connection;
mod endpoint;
mod ring;
mod wake;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use log::warn;
use slab::Slab;
use socket2::Socket;

use self::buffers::Filled;
use self::connection::Connection;
use self::endpoint::Endpoint;
use self::ring::{Completion, Operation, Ring};
use self::wake::Wakeups;
use super::mail::WorkerMessage;
use super::sockets::{Client, Route};
use super::{ACCEPT_PAUSE, Ready, Worker};

/// Fails where io_uring is disabled, or lacks what came with Linux 6.1.
pub(super) fn probe() -> io::Result<()> {
    Ring::new().map(drop)
}

pub(super) fn run(worker: Worker, ready: Ready<'_>) -> io::Result<()> {
    let (wakeups, notifier) = Wakeups::new()?;
    let mut driver = Driver {
        wakeups,
        notifier,
        ring: Ring::new()?,
        worker,
        listeners: Slab::new(),
        connections: Slab::new(),
        endpoints: Slab::new(),
        timers: BTreeSet::new(),
        wakes_at: None,
        is_urgent: false,
        receipts: 0,
        woke_at: Instant::now(),
        now: Instant::now(),
    };
    driver.ring.receive(NOTIFIER, &driver.notifier)?;
    driver.on_notify(true)?;
    ready(driver.wakeups.waker(MAIL))?;
    loop {
        driver.turn()?;
    }
}

struct Driver {
    ring: Ring,
    worker: Worker,
    wakeups: Arc<Wakeups>,
    notifier: Socket,
    listeners: Slab<Listener>,
    connections: Slab<Connection>,
    endpoints: Slab<Endpoint>,
    timers: BTreeSet<(Instant, Timer)>,
    /// The earliest timeout that the ring has been asked for.
    wakes_at: Option<Instant>,
    /// A session cannot go on until one of its sends has completed.
    is_urgent: bool,
    /// How much came in the last turn, and when the one before it began.
    receipts: u32,
    woke_at: Instant,
    now: Instant,
}

struct Listener {
    /// This is `None` once it is being cancelled.
    group: Option<u64>,
    socket: Arc<Socket>,
    route: Route,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Timer {
    Connection(usize),
    Listener(usize),
}

impl Driver {
    fn turn(&mut self) -> io::Result<()> {
        let first = self.timers.first().map(|(at, _)| *at);
        let tick = self.ring.has_prompt_sends().then(|| self.now + TICK);
        if let Some(next) = first.into_iter().chain(tick).min()
            && self.wakes_at.is_none_or(|at| next < at)
        {
            // It is never far ahead, since a timeout that an earlier one overtakes stays in the kernel.
            let next = next.min(self.now + 10 * TICK);
            self.wakes_at = Some(next);
            self.ring.wake_after(next.saturating_duration_since(self.now))?;
        }
        self.wait()?;
        while let Some(completion) = self.ring.next() {
            match completion {
                Completion::Accepted { key, result, is_last } => {
                    self.accepted(key, result, is_last)?
                }
                Completion::Received { key: NOTIFIER, result, is_last } => {
                    self.woken(result, is_last)?
                }
                Completion::Received { key, result, is_last } => {
                    self.receipts += 1;
                    self.received(key, result, is_last)?
                }
                Completion::Sent { key, buffer, result } => self.sent(key, buffer, result)?,
                Completion::SentPart { key, rest } if self.endpoints[key].connection.is_some() => {
                    self.ring.resume_send(key, &self.endpoints[key].socket, rest)?;
                }
                Completion::SentPart { key, .. } => self.sent(key, Vec::new(), Ok(()))?,
                Completion::Notified { is_last } => self.on_notify(is_last)?,
                Completion::Timer => self.expire()?,
            }
        }
        Ok(())
    }

    /// A wake-up costs more than all else, so at a high rate of tokens several may share one.
    fn wait(&mut self) -> io::Result<()> {
        let is_urgent = mem::take(&mut self.is_urgent);
        let receipts = mem::take(&mut self.receipts);
        match self.worker.batch {
            Some(window) if !is_urgent && window * receipts > self.now - self.woke_at => {
                self.ring.gather(window)?
            }
            _ => self.ring.wait(is_urgent)?,
        }
        self.woke_at = mem::replace(&mut self.now, Instant::now());
        Ok(())
    }

    fn accepted(
        &mut self,
        listener: usize,
        result: io::Result<Socket>,
        is_last: bool,
    ) -> io::Result<()> {
        let client = match result {
            Ok(socket) => Client::admit(&self.listeners[listener].route, socket),
            Err(error) if self.listeners[listener].group.is_some() => {
                warn!("cannot accept a connection: {error}");
                if is_last {
                    self.timers.insert((self.now + ACCEPT_PAUSE, Timer::Listener(listener)));
                }
                return Ok(());
            }
            Err(_) => None,
        };
        if is_last {
            self.accept(listener)?;
        }
        match client {
            Some(client) => self.open(client),
            None => Ok(()),
        }
    }

    /// Arms a listener that has no request on the ring, or removes it if it is cancelled.
    fn accept(&mut self, key: usize) -> io::Result<()> {
        if self.listeners[key].group.is_some() {
            return self.ring.accept(key, &self.listeners[key].socket);
        }
        self.listeners.remove(key);
        Ok(())
    }

    fn read_mail(&mut self) -> io::Result<()> {
        for message in self.worker.mailbox.take() {
            match message {
                WorkerMessage::Listen(group, socket, route) => {
                    let key = self.listeners.insert(Listener { group: Some(group), socket, route });
                    self.accept(key)?;
                }
                WorkerMessage::Unlisten(group) => {
                    for (key, listener) in self
                        .listeners
                        .iter_mut()
                        .filter(|(_, listener)| listener.group == Some(group))
                    {
                        listener.group = None;
                        self.ring.cancel(key, Operation::Accept)?;
                    }
                }
                WorkerMessage::Visit(visit) => {
                    for id in self.connections.iter().map(|(id, _)| id).collect::<Vec<_>>() {
                        self.visit(id, &visit)?;
                    }
                }
                WorkerMessage::Confirm(_) => {}
            }
        }
        Ok(())
    }

    fn woken(&mut self, result: io::Result<Option<Filled>>, is_last: bool) -> io::Result<()> {
        if let Ok(Some(filled)) = result {
            self.ring.give_back(filled);
        }
        self.wake_sessions()?;
        if is_last { self.ring.receive(NOTIFIER, &self.notifier) } else { Ok(()) }
    }

    /// The sidecar has answered.
    fn on_notify(&mut self, is_last: bool) -> io::Result<()> {
        let Some(worker_link) = &self.worker.worker_link else { return Ok(()) };
        if is_last {
            self.ring.watch(worker_link.as_fd())?;
        }
        worker_link.pump();
        self.wake_sessions()
    }

    fn wake_sessions(&mut self) -> io::Result<()> {
        for id in self.wakeups.take() {
            if id == MAIL {
                self.read_mail()?;
            } else if let Some(connection) = self.connections.get_mut(id) {
                connection.session.handle_wake(self.now);
                self.flush(id)?;
            }
        }
        Ok(())
    }

    fn expire(&mut self) -> io::Result<()> {
        self.now = Instant::now();
        self.wakes_at = self.wakes_at.filter(|at| *at > self.now);
        while let Some(&(_, timer)) = self.timers.first().filter(|(at, _)| *at <= self.now) {
            self.timers.pop_first();
            match timer {
                Timer::Listener(key) => self.accept(key)?,
                Timer::Connection(id) => {
                    self.connections[id].deadline = None;
                    self.connections[id].session.handle_wake(self.now);
                    self.flush(id)?;
                }
            }
        }
        Ok(())
    }
}

/// The key of the socket that [`Wakeups`] writes to.
const NOTIFIER: usize = usize::MAX >> 3;
/// Stands for no connection among the [`Wakeups`].
const MAIL: usize = usize::MAX;
/// The longest that a small send which found its socket full goes unnoticed.
const TICK: Duration = Duration::from_millis(100);
