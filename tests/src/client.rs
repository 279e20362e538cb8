//! A raw TCP peer. Leaks are judged by what it has received.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::PATIENCE;
use crate::http::Message;

pub struct Peer {
    pub stream: TcpStream,
    /// All that has arrived and is not part of a message that was taken.
    pub received: Vec<u8>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum End {
    Closed,
    Reset,
}

impl Peer {
    pub fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream, received: Vec::new(), end: None }
    }

    pub fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect_timeout(&address, PATIENCE).unwrap())
    }

    /// Sends one request on a new connection.
    pub fn ask(address: SocketAddr, request: &[u8]) -> Message {
        Self::connect(address).exchange(request)
    }

    pub fn exchange(&mut self, request: &[u8]) -> Message {
        self.send(request);
        self.message().expect("the connection ended with no reply")
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_send(bytes).unwrap();
    }

    pub fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.stream.write_all(bytes.as_ref())
    }

    /// Returns the next message, once it is complete or the connection has ended.
    pub fn message(&mut self) -> Option<Message> {
        let message = self.until(|message| message.is_complete)?;
        self.received.drain(..message.length);
        Some(message)
    }

    /// Returns the next message as it stands when `is_enough` first holds, or the connection ends.
    pub fn until(&mut self, is_enough: impl Fn(&Message) -> bool) -> Option<Message> {
        loop {
            let message = Message::parse(&self.received);
            if self.end.is_some() || message.as_ref().is_some_and(&is_enough) {
                return message;
            }
            assert!(
                self.read(PATIENCE),
                "nothing came after {}",
                self.received[..self.received.len().min(2000)].escape_ascii()
            );
            // Parsing anew after each read would be quadratic for a long body.
            while self.received.len() > 1 << 20
                && self.end.is_none()
                && self.read(Duration::from_millis(50))
            {}
        }
    }

    pub fn wait_for_end(&mut self) -> End {
        while self.end.is_none() {
            assert!(self.read(PATIENCE), "the connection stayed open");
        }
        self.end.unwrap()
    }

    /// Returns whether anything happened in time.
    pub fn read(&mut self, timeout: Duration) -> bool {
        self.stream.set_read_timeout(Some(timeout)).unwrap();
        let mut buffer = [0; 64 * 1024];
        match self.stream.read(&mut buffer) {
            Ok(0) => self.end = self.end.or(Some(End::Closed)),
            Ok(length) => self.received.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Err(_) => self.end = Some(End::Reset),
        }
        true
    }
}
