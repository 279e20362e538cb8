//! One socket of a connection, and the requests that it has on the ring.

use std::io;
use std::sync::Arc;

use socket2::Socket;

use super::ring::{Operation, Ring};

/// A socket with requests on the ring. Closing it would not end them, so it outlives its
/// connection until the last has completed; only then are its descriptor and key reused.
pub(super) struct Endpoint {
    pub(super) socket: Arc<Socket>,
    pub(super) connection: Option<usize>,
    pub(super) receive: Receive,
    /// This is `None` while the ring has it.
    pub(super) buffer: Option<Vec<u8>>,
    pub(super) cannot_send: bool,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Receive {
    Idle,
    Armed,
    Cancelled,
}

impl Endpoint {
    pub(super) fn new(socket: &Arc<Socket>, connection: usize) -> Self {
        let socket = socket.clone();
        let connection = Some(connection);
        Self {
            socket,
            connection,
            receive: Receive::Idle,
            buffer: Some(Vec::new()),
            cannot_send: false,
        }
    }

    /// Only one send is under way at a time, since two could overtake each other.
    pub(super) fn send(
        &mut self,
        ring: &mut Ring,
        key: usize,
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> io::Result<()> {
        let Some(buffer) = self.buffer.as_mut().filter(|_| !self.cannot_send) else {
            return Ok(());
        };
        fill(buffer);
        match self.buffer.take_if(|buffer| !buffer.is_empty()) {
            Some(buffer) => ring.send(key, &self.socket, buffer),
            None => Ok(()),
        }
    }

    /// A multishot receive has no backpressure of its own, so it is cancelled to pause it.
    pub(super) fn read(&mut self, ring: &mut Ring, key: usize, is_wanted: bool) -> io::Result<()> {
        match (self.receive, is_wanted) {
            (Receive::Idle, true) => {
                self.receive = Receive::Armed;
                ring.receive(key, &self.socket)
            }
            (Receive::Armed, false) => {
                self.receive = Receive::Cancelled;
                ring.cancel(key, Operation::Receive)
            }
            _ => Ok(()),
        }
    }
}
