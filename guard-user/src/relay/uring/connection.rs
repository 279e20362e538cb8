//! Gives a session what has completed on its sockets, and does what it then asks for.

use std::io;
use std::time::Instant;

use guard_engine::{Command, ServerEnd};

use super::buffers::Filled;
use super::endpoint::{Endpoint, Receive};
use super::ring::{Operation, SMALL_SEND};
use super::{Driver, Timer};
use crate::relay::mail::Visit;
use crate::relay::sockets::{Client, ServerSocket, server_end};
use crate::relay::transport::Transport;

pub(super) struct Connection {
    pub(super) session: Transport,
    client: Client,
    downstream: usize,
    upstream: Option<(usize, ServerSocket)>,
    pub(super) deadline: Option<Instant>,
    awaits_send: bool,
}

impl Driver {
    pub(super) fn open(&mut self, mut client: Client) -> io::Result<()> {
        let waker = self.wakeups.waker(self.connections.vacant_key());
        let session = Transport::new(&self.worker.shared, &mut client, waker, self.now);
        let downstream =
            self.endpoints.insert(Endpoint::new(&client.socket, self.connections.vacant_key()));
        let id = self.connections.insert(Connection {
            session,
            client,
            downstream,
            upstream: None,
            deadline: None,
            awaits_send: false,
        });
        self.flush(id)
    }

    pub(super) fn received(
        &mut self,
        key: usize,
        result: io::Result<Option<Filled>>,
        is_last: bool,
    ) -> io::Result<()> {
        let endpoint = &mut self.endpoints[key];
        if is_last {
            endpoint.receive = Receive::Idle;
        }
        if let Some(connection) = endpoint.connection.map(|id| &mut self.connections[id]) {
            let session = &mut connection.session;
            let upstream = connection.upstream.as_mut().filter(|(upstream, _)| *upstream == key);
            let server = upstream.map(|(_, server)| server);
            match (&result, server) {
                (Ok(Some(filled)), None) => {
                    session.handle_client(self.ring.bytes(filled), self.now)
                }
                (Ok(Some(filled)), Some(server)) => {
                    let bytes = self.ring.bytes(filled);
                    server.note_read(bytes.len());
                    session.handle_server(bytes, self.now)
                }
                // It is out of buffers or paused, and is armed again when there is room.
                (Err(error), _)
                    if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::ECANCELED)) => {}
                (_, None) => session.handle_client_end(self.now),
                (Ok(None), Some(server)) => {
                    session.handle_server_end(server.end(endpoint.cannot_send), self.now)
                }
                (Err(error), Some(_)) => session.handle_server_end(server_end(error), self.now),
            }
        }
        if let Ok(Some(filled)) = result {
            self.ring.give_back(filled);
        }
        self.after(key)
    }

    pub(super) fn sent(
        &mut self,
        key: usize,
        buffer: Vec<u8>,
        result: io::Result<()>,
    ) -> io::Result<()> {
        // A large buffer goes back to the session at once, which frees it.
        let endpoint = &mut self.endpoints[key];
        let is_small = buffer.capacity() <= SMALL_SEND;
        endpoint.buffer = Some(buffer);
        if let Some(connection) = endpoint.connection.map(|id| &mut self.connections[id]) {
            match result.as_ref().map_err(server_end) {
                Ok(()) if is_small && !connection.awaits_send => return Ok(()),
                Ok(()) => {}
                Err(_) if connection.downstream == key => {
                    connection.session.handle_client_end(self.now)
                }
                // The server may have answered before it stopped reading.
                Err(ServerEnd::Broken) => endpoint.cannot_send = true,
                Err(end) => connection.session.handle_server_end(end, self.now),
            }
        }
        self.after(key)
    }

    pub(super) fn visit(&mut self, id: usize, visit: &Visit) -> io::Result<()> {
        let Connection { session, client, downstream, upstream, .. } = &mut self.connections[id];
        let has_send = |key: usize| self.endpoints[key].buffer.is_none();
        let is_sending =
            has_send(*downstream) || upstream.as_ref().is_some_and(|(key, _)| has_send(*key));
        session.visit(visit, client, is_sending);
        self.flush(id)
    }

    fn after(&mut self, key: usize) -> io::Result<()> {
        match self.endpoints[key].connection {
            Some(id) => self.flush(id),
            None => {
                self.reap(key);
                Ok(())
            }
        }
    }

    /// Does what the session asks for.
    pub(super) fn flush(&mut self, id: usize) -> io::Result<()> {
        if !self.run_commands(id)? {
            return Ok(());
        }
        let Connection { session, downstream, upstream, .. } = &mut self.connections[id];
        let now = self.now;
        self.endpoints[*downstream]
            .send(&mut self.ring, *downstream, |buffer| session.poll_client(buffer, now))?;
        if let Some((upstream, _)) = upstream {
            self.endpoints[*upstream]
                .send(&mut self.ring, *upstream, |buffer| session.poll_server(buffer))?;
            self.endpoints[*upstream].read(&mut self.ring, *upstream, session.reads_server())?;
        }
        self.endpoints[*downstream].read(&mut self.ring, *downstream, session.reads_client())?;
        if self.run_commands(id)? {
            let Connection { session, deadline, downstream, awaits_send, .. } =
                &mut self.connections[id];
            if session.has_alert() && self.endpoints[*downstream].buffer.is_some() {
                return self.flush(id);
            }
            *awaits_send = session.awaits_send() || session.has_alert();
            self.is_urgent |= *awaits_send;
            // Each held token has a deadline. Waking too early now and then is cheaper.
            let earliest = session.deadline().into_iter().chain(*deadline).min();
            self.set_timer(id, earliest);
        }
        Ok(())
    }

    /// Returns whether the session goes on.
    fn run_commands(&mut self, id: usize) -> io::Result<bool> {
        loop {
            let Connection { session, client, upstream, .. } = &mut self.connections[id];
            match client.next_command(session, &self.worker.shared.audit) {
                None => return Ok(true),
                Some(Command::Connect) => match client.dial() {
                    Ok(server_socket) => {
                        *upstream = Some((
                            self.endpoints.insert(Endpoint::new(&server_socket.socket, id)),
                            server_socket,
                        ))
                    }
                    Err(error) => {
                        session.handle_server_end(ServerEnd::Unreachable(error.kind()), self.now)
                    }
                },
                Some(Command::ResetServer) => {
                    if let Some(upstream) = upstream.take() {
                        self.reset_server(upstream)?;
                    }
                }
                Some(Command::Allow(allowance)) => client.allow(allowance),
                Some(Command::FinishClient) => client.finish(),
                Some(last) => {
                    if last != Command::CloseClient {
                        client.reset_on_close();
                    }
                    self.set_timer(id, None);
                    let Connection { downstream, upstream, .. } = self.connections.remove(id);
                    // After a panic, the session has not asked for this.
                    if let Some(upstream) = upstream {
                        self.reset_server(upstream)?;
                    }
                    self.retire(downstream)?;
                    return Ok(false);
                }
            }
        }
    }

    fn reset_server(&mut self, (key, server_socket): (usize, ServerSocket)) -> io::Result<()> {
        server_socket.reset();
        self.retire(key)
    }

    fn set_timer(&mut self, id: usize, deadline: Option<Instant>) {
        let before = std::mem::replace(&mut self.connections[id].deadline, deadline);
        if before != deadline {
            if let Some(at) = before {
                self.timers.remove(&(at, Timer::Connection(id)));
            }
            self.timers.extend(deadline.map(|at| (at, Timer::Connection(id))));
        }
    }

    fn retire(&mut self, key: usize) -> io::Result<()> {
        let endpoint = &mut self.endpoints[key];
        endpoint.connection = None;
        endpoint.read(&mut self.ring, key, false)?;
        if endpoint.buffer.is_none() {
            self.ring.cancel(key, Operation::Send)?;
        }
        self.reap(key);
        Ok(())
    }

    fn reap(&mut self, key: usize) {
        let endpoint = &self.endpoints[key];
        if endpoint.receive == Receive::Idle && endpoint.buffer.is_some() {
            self.endpoints.remove(key);
        }
    }
}
