//! Ends a client's TLS with the server's own certificate, and speaks TLS on to the server.
//!
//! A client gets HTTP/2 only if the server offers it. So when a client asks for that, the server's
//! connection is opened first, and the session is later given that one.

mod greeting;

use std::collections::VecDeque;
use std::io::{self, BufRead, Write};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use guard_engine::{Command, ServerEnd, Session};
use log::{debug, warn};
use rustls::{AlertDescription, Connection};

pub(super) use self::greeting::Offer;
use self::greeting::{Greeting, HTTP2};
use super::certificates::Configs;

/// One client's TLS, and that of its server's connection.
pub(super) struct Tls {
    downstream: Downstream,
    upstream: Option<Connection>,
    /// This is present while the session has not asked for the server's connection. It holds what
    /// the server has said so far.
    unclaimed: Option<Vec<u8>>,
    configs: Arc<Configs>,
    /// The client has asked for this name.
    name: Option<String>,
    plain: Vec<u8>,
    /// These are its own, and come before the session's.
    commands: VecDeque<Command>,
    /// This command waits until an alert has been sent.
    last: Option<Command>,
    is_flushed: bool,
}

enum Downstream {
    /// Only the server speaks TLS.
    Plain,
    Greeting(Box<Greeting>),
    Open(Box<Connection>),
}

impl Tls {
    pub(super) fn new(configs: Arc<Configs>) -> Box<Self> {
        Box::new(Self {
            downstream: match configs.ends_tls() {
                true => Downstream::Greeting(Greeting::new()),
                false => Downstream::Plain,
            },
            upstream: None,
            unclaimed: None,
            configs,
            name: None,
            plain: Vec::new(),
            commands: VecDeque::new(),
            last: None,
            is_flushed: false,
        })
    }

    pub(super) fn handle_client(&mut self, session: &mut Session, bytes: &[u8], now: Instant) {
        match &mut self.downstream {
            _ if self.last == Some(Command::CloseClient) => {}
            Downstream::Plain => session.handle_client(bytes, now),
            Downstream::Greeting(greeting) if greeting.bytes.len() > MAX_WAITING => {
                session.handle_client_end(now)
            }
            Downstream::Greeting(greeting) => {
                let Some(name) = greeting.read(bytes) else { return };
                self.name = name;
                match greeting.offer {
                    Offer::Http1 => self.answer(session, Some(false), now),
                    offer => {
                        self.upstream = self.configs.connect(offer, self.name.as_deref());
                        self.unclaimed = Some(Vec::new());
                        self.commands.push_back(Command::Connect);
                    }
                }
            }
            Downstream::Open(downstream) => {
                match decrypt(downstream, bytes, |plain| session.handle_client(plain, now)) {
                    Ok(true) => {}
                    Ok(false) => session.handle_client_end(now),
                    Err(error) => {
                        debug!("a client's TLS has failed: {error}");
                        session.handle_client_end(now);
                    }
                }
            }
        }
    }

    pub(super) fn handle_server(&mut self, session: &mut Session, bytes: &[u8], now: Instant) {
        let Some(upstream) = &mut self.upstream else { return };
        let decrypted = decrypt(upstream, bytes, |plain| match &mut self.unclaimed {
            Some(said) => said.extend_from_slice(plain),
            None => session.handle_server(plain, now),
        });
        let is_talkative = self.unclaimed.as_ref().is_some_and(|said| said.len() > MAX_WAITING);
        match decrypted {
            Ok(true) if upstream.is_handshaking() => {}
            Ok(true) if !is_talkative => {
                let has_http2 = upstream.alpn_protocol() == Some(HTTP2);
                self.answer(session, Some(has_http2), now);
            }
            Ok(_) => self.handle_server_end(session, ServerEnd::Closed, now),
            // The server has answered, and refuses the protocol.
            Err(error)
                if lacks_protocol(&error)
                    && (session.speaks_http2() || self.unclaimed.is_some()) =>
            {
                self.answer(session, Some(false), now);
                self.handle_server_end(session, ServerEnd::Closed, now);
            }
            Err(error) => {
                warn!("TLS with the server has failed: {error}");
                let end = ServerEnd::Unreachable(io::ErrorKind::InvalidData);
                self.handle_server_end(session, end, now);
            }
        }
    }

    pub(super) fn handle_server_end(
        &mut self,
        session: &mut Session,
        end: ServerEnd,
        now: Instant,
    ) {
        if self.unclaimed.take().is_none() {
            return session.handle_server_end(end, now);
        }
        self.upstream = None;
        self.commands.push_back(Command::ResetServer);
        self.answer(session, None, now);
    }

    pub(super) fn poll_client(
        &mut self,
        session: &mut Session,
        buffer: &mut Vec<u8>,
        now: Instant,
    ) {
        if let Downstream::Open(downstream) = &mut self.downstream {
            session.poll_client(&mut self.plain, now);
            encrypt(downstream, &self.plain, buffer);
        } else {
            session.poll_client(buffer, now);
        }
        self.is_flushed = buffer.is_empty();
    }

    pub(super) fn poll_server(&mut self, session: &mut Session, buffer: &mut Vec<u8>) {
        let Some(upstream) = &mut self.upstream else { return buffer.clear() };
        self.plain.clear();
        if !upstream.is_handshaking() && self.unclaimed.is_none() {
            session.poll_server(&mut self.plain);
        }
        encrypt(upstream, &self.plain, buffer);
    }

    pub(super) fn poll_command(&mut self, session: &mut Session) -> Option<Command> {
        loop {
            if let Some(own) = self.commands.pop_front() {
                return Some(own);
            }
            let Some(command) = session.poll_command() else {
                return self.last.take_if(|_| self.is_flushed);
            };
            // Without an alert, a client could not tell the end of a reply from a cut.
            match (command, &mut self.downstream) {
                (Command::Connect, _) => {
                    self.connect(session);
                    continue;
                }
                (Command::Allow(allowance), _) => {
                    return Some(Command::Allow(allowance.with_overhead()));
                }
                (Command::ResetServer, _) => {
                    self.upstream = None;
                    return Some(command);
                }
                (Command::FinishClient, Downstream::Open(it)) => it.send_close_notify(),
                (Command::CloseClient, Downstream::Open(it)) if it.is_handshaking() => {}
                _ => return Some(command),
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
            || matches!(&self.downstream, Downstream::Open(it) if it.wants_write())
            || self.upstream.as_ref().is_some_and(|upstream| upstream.wants_write())
    }

    /// Answers a greeting, if one waits. `has_http2` is `None` if the server cannot be asked. The
    /// client is then taken in any protocol, so that it can be told why its request fails.
    fn answer(&mut self, session: &mut Session, has_http2: Option<bool>, now: Instant) {
        let Downstream::Greeting(greeting) = &mut self.downstream else { return };
        let bytes = mem::take(&mut greeting.bytes);
        match self.configs.accept(has_http2.unwrap_or(greeting.offer == Offer::Http2)) {
            Some(downstream) => {
                self.downstream = Downstream::Open(Box::new(downstream));
                self.handle_client(session, &bytes, now);
            }
            None => session.handle_client_end(now),
        }
    }

    /// Gives the session the connection that is open already, if that suits it, or else a new one.
    fn connect(&mut self, session: &mut Session) {
        let is_http2 = session.speaks_http2();
        let suits = |upstream: &Connection| (upstream.alpn_protocol() == Some(HTTP2)) == is_http2;
        match self.unclaimed.take() {
            Some(said)
                if self.upstream.as_ref().is_some_and(suits) && (is_http2 || said.is_empty()) =>
            {
                if !said.is_empty() {
                    session.handle_server(&said, Instant::now());
                }
                return;
            }
            Some(_) => self.commands.push_back(Command::ResetServer),
            None => {}
        }
        let offer = if is_http2 { Offer::Http2 } else { Offer::Http1 };
        self.upstream = self.configs.connect(offer, self.name.as_deref());
        self.commands.push_back(Command::Connect);
    }
}

fn lacks_protocol(error: &io::Error) -> bool {
    let alert = rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol);
    error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&alert)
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

/// How much either side may send before it has been answered.
const MAX_WAITING: usize = 128 * 1024;
