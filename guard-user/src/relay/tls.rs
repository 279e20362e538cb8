//! Ends a client's TLS with the server's own certificate, and speaks TLS on to the server.

use std::io::{self, BufRead, Write};
use std::sync::Arc;
use std::time::Instant;

use guard_engine::{Command, ServerEnd, Session};
use log::{debug, warn};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

/// One client's TLS, and that of its server's connection.
pub(super) struct Tls {
    downstream: Connection,
    upstream: Option<Connection>,
    config: Arc<ClientConfig>,
    plain: Vec<u8>,
    /// This command waits until an alert has been sent.
    last: Option<Command>,
    is_flushed: bool,
}

impl Tls {
    pub(super) fn new(
        downstream: Arc<ServerConfig>,
        config: Arc<ClientConfig>,
    ) -> Result<Box<Self>, rustls::Error> {
        let mut downstream = Connection::from(ServerConnection::new(downstream)?);
        downstream.set_buffer_limit(None);
        Ok(Box::new(Self {
            downstream,
            upstream: None,
            config,
            plain: Vec::new(),
            last: None,
            is_flushed: false,
        }))
    }

    pub(super) fn handle_client(&mut self, session: &mut Session, bytes: &[u8], now: Instant) {
        if self.last == Some(Command::CloseClient) {
            return;
        }
        match decrypt(&mut self.downstream, bytes, |plain| session.handle_client(plain, now)) {
            Ok(true) => {}
            Ok(false) => session.handle_client_end(now),
            Err(error) => {
                debug!("a client's TLS has failed: {error}");
                session.handle_client_end(now);
            }
        }
    }

    pub(super) fn handle_server(&mut self, session: &mut Session, bytes: &[u8], now: Instant) {
        let Some(upstream) = &mut self.upstream else { return };
        match decrypt(upstream, bytes, |plain| session.handle_server(plain, now)) {
            Ok(true) => {}
            Ok(false) => session.handle_server_end(ServerEnd::Closed, now),
            Err(error) => {
                warn!("TLS with the server has failed: {error}");
                session.handle_server_end(ServerEnd::Unreachable(io::ErrorKind::InvalidData), now);
            }
        }
    }

    pub(super) fn poll_client(
        &mut self,
        session: &mut Session,
        buffer: &mut Vec<u8>,
        now: Instant,
    ) {
        session.poll_client(&mut self.plain, now);
        encrypt(&mut self.downstream, &self.plain, buffer);
        self.is_flushed = buffer.is_empty();
    }

    pub(super) fn poll_server(&mut self, session: &mut Session, buffer: &mut Vec<u8>) {
        let Some(upstream) = &mut self.upstream else { return buffer.clear() };
        self.plain.clear();
        if !upstream.is_handshaking() {
            session.poll_server(&mut self.plain);
        }
        encrypt(upstream, &self.plain, buffer);
    }

    pub(super) fn poll_command(&mut self, session: &mut Session) -> Option<Command> {
        loop {
            let Some(command) = session.poll_command() else {
                return self.last.take_if(|_| self.is_flushed);
            };
            match command {
                Command::Connect => {
                    let Connection::Server(downstream) = &self.downstream else { return None };
                    let name = ServerName::try_from(
                        downstream.server_name().unwrap_or("localhost").to_owned(),
                    )
                    .ok();
                    self.upstream = name
                        .and_then(|name| ClientConnection::new(self.config.clone(), name).ok())
                        .map(Connection::from);
                    if let Some(upstream) = &mut self.upstream {
                        upstream.set_buffer_limit(None);
                    }
                }
                Command::Allow(allowance) => {
                    return Some(Command::Allow(allowance.with_overhead()));
                }
                Command::ResetServer => self.upstream = None,
                // Without the alert, a client could not tell the end of a reply from a cut.
                Command::FinishClient => self.downstream.send_close_notify(),
                _ => {}
            }
            let is_alerting = command == Command::FinishClient
                || (command == Command::CloseClient && self.downstream.is_handshaking());
            if !is_alerting {
                return Some(command);
            }
            self.last = Some(command);
            self.is_flushed = false;
        }
    }

    pub(super) fn has_alert(&self) -> bool {
        self.last.is_some()
    }

    pub(super) fn awaits_send(&self) -> bool {
        self.last.is_some()
            || self.downstream.wants_write()
            || self.upstream.as_ref().is_some_and(|upstream| upstream.wants_write())
    }
}

/// Returns whether the peer goes on.
fn decrypt(
    connection: &mut Connection,
    mut bytes: &[u8],
    mut take: impl FnMut(&[u8]),
) -> io::Result<bool> {
    while !bytes.is_empty() && connection.read_tls(&mut bytes)? > 0 {
        let state = connection.process_new_packets().map_err(io::Error::other)?;
        while let Ok(plain @ [_, ..]) = connection.reader().fill_buf() {
            let length = plain.len();
            take(plain);
            connection.reader().consume(length);
        }
        if state.peer_has_closed() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn encrypt(connection: &mut Connection, plain: &[u8], buffer: &mut Vec<u8>) {
    buffer.clear();
    buffer.shrink_to(128 * 1024);
    // With no limit on its buffer it takes all, and a `Vec` does too.
    let _cannot_fail = connection.writer().write_all(plain);
    while connection.wants_write() && connection.write_tls(buffer).is_ok() {}
}
