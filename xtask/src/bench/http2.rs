//! The load's two ends in HTTP/2. Both open their windows wide, so that only frames are timed.

#[expect(dead_code, unreachable_pub, reason = "the load needs only a part of it")]
#[path = "../../../tests/src/http2/frames.rs"]
mod frames;

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Result, ensure};

use self::frames::{DATA, END_HEADERS, END_STREAM, HEADERS, SETTINGS, frame};
use super::load::{PATIENCE, question};

pub(super) struct Connection {
    pub(super) socket: TcpStream,
    /// This is the start of a frame.
    unread: Vec<u8>,
    /// These are the bytes of a client's preface that are still to come.
    preface: usize,
}

/// A relay may make one connection to it for each stream, or for each client.
#[derive(Default)]
pub(super) struct Server(Vec<Connection>);

impl Connection {
    pub(super) fn dial(front: SocketAddr) -> Result<Self> {
        let mut socket = TcpStream::connect(front)?;
        socket.write_all(PREFACE)?;
        Self::greet(socket, 0)
    }

    fn greet(mut socket: TcpStream, preface: usize) -> Result<Self> {
        let window = (1u32 << 30).to_be_bytes();
        let settings = frame(SETTINGS, 0, 0, &[&INITIAL_WINDOW_SIZE[..], &window].concat());
        socket.set_nodelay(true)?;
        socket.write_all(&[settings, frame(WINDOW_UPDATE, 0, 0, &window)].concat())?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, unread: Vec::new(), preface })
    }

    pub(super) fn ask(&mut self, stream: u32) -> Result<()> {
        let head = frames::headers(&[
            (":method", "POST"),
            (":scheme", "http"),
            (":path", "/v1/chat/completions"),
            (":authority", "bench"),
            ("content-type", "application/json"),
        ]);
        let head = frame(HEADERS, END_HEADERS, stream, &head);
        let body = data(stream, question().to_string().as_bytes(), true);
        Ok(self.socket.write_all(&[head, body].concat())?)
    }

    /// Gives each piece of a body that these bytes complete, with its stream.
    pub(super) fn receive(
        &mut self,
        bytes: &[u8],
        mut take: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let skipped = self.preface.min(bytes.len());
        self.preface -= skipped;
        self.unread.extend_from_slice(&bytes[skipped..]);
        let mut read = 0;
        for (kind, stream, payload) in frames::split(&self.unread) {
            read += 9 + payload.len();
            match kind {
                _ if payload.is_empty() => {}
                SETTINGS => self.socket.write_all(&frame(SETTINGS, ACK, 0, &[]))?,
                DATA => take(stream, payload)?,
                _ => {}
            }
        }
        self.unread.drain(..read);
        Ok(())
    }
}

impl Server {
    /// Waits for one request and sends its reply's head. Returns where the body is to go.
    pub(super) fn answer(&mut self, listener: &TcpListener) -> Result<(TcpStream, u32)> {
        listener.set_nonblocking(true)?;
        let start = Instant::now();
        let mut buffer = [0; 4096];
        loop {
            ensure!(start.elapsed() < PATIENCE, "no request reached the server");
            if let Ok((socket, _)) = listener.accept() {
                self.0.push(Connection::greet(socket, PREFACE.len())?);
            }
            // The request comes on the newest connection.
            let Some(connection) = self.0.last_mut() else { continue };
            let length = match connection.socket.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                length => length?,
            };
            let mut asked = None;
            connection.receive(&buffer[..length], |stream, _| {
                asked = Some(stream);
                Ok(())
            })?;
            if let Some(stream) = asked {
                let head = [(":status", "200"), ("content-type", "text/event-stream")];
                let head = frame(HEADERS, END_HEADERS, stream, &frames::headers(&head));
                connection.socket.write_all(&head)?;
                return Ok((connection.socket.try_clone()?, stream));
            }
        }
    }
}

pub(super) fn data(stream: u32, bytes: &[u8], is_last: bool) -> Vec<u8> {
    frame(DATA, if is_last { END_STREAM } else { 0 }, stream, bytes)
}

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const WINDOW_UPDATE: u8 = 8;
const ACK: u8 = 1;
