//! What a session has for its driver: bytes for either side, commands and records.

use std::collections::VecDeque;

use super::Command;
use crate::exchange::Record;
use crate::host::Host;
use crate::wire::buffer::recycle;

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) to_client: SendBuffer,
    pub(super) to_server: SendBuffer,
    /// A large body that follows `to_server`. Putting the head before it would move all of it.
    request_body: Vec<u8>,
    max_moved_body: usize,
    pub(super) server: Server,
    pub(super) commands: VecDeque<Command>,
    pub(super) records: VecDeque<Box<Record>>,
}

#[derive(Default)]
pub(super) struct SendBuffer {
    pub(super) bytes: Vec<u8>,
    /// The length of what the driver was last given. It has that until it asks for more.
    in_flight: usize,
    /// All that the driver has been given.
    handed_out: u64,
}

/// The state of the connection to the server.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(super) enum Server {
    #[default]
    None,
    Fresh,
    Reused,
}

impl Outbox {
    pub(super) fn new(host: &Host) -> Self {
        // Only a host with workers minds how long a call takes.
        let max_moved_body = if host.has_executor() { 1 << 20 } else { usize::MAX };
        Self { max_moved_body, ..Self::default() }
    }

    pub(super) fn connect(&mut self) {
        if self.server == Server::None {
            self.server = Server::Fresh;
            self.commands.push_back(Command::Connect);
        }
    }

    pub(super) fn reset_server(&mut self) {
        self.to_server = SendBuffer::default();
        self.request_body = Vec::new();
        if std::mem::take(&mut self.server) != Server::None {
            self.commands.push_back(Command::ResetServer);
        }
    }

    /// Appends a request's whole body. Its memory is warm, and a new buffer's would not be.
    pub(super) fn send_request_body(&mut self, mut body: Vec<u8>) {
        if body.len() > self.max_moved_body {
            self.request_body = body;
        } else {
            body.splice(..0, self.to_server.bytes.drain(..));
            self.to_server.bytes = body;
        }
    }

    /// Returns whether the memory that is in use has changed.
    #[inline]
    pub(super) fn hand_out_to_server(&mut self, buffer: &mut Vec<u8>) -> bool {
        if self.server_backlog() + self.to_server.in_flight == 0 {
            recycle(buffer);
            return false;
        }
        if self.to_server.bytes.is_empty() {
            self.to_server.bytes = std::mem::take(&mut self.request_body);
        }
        self.to_server.hand_out(buffer);
        // As a rule nothing more is sent for as long as the reply takes.
        self.to_server.bytes = Vec::new();
        true
    }

    #[inline]
    pub(super) fn server_backlog(&self) -> usize {
        self.to_server.len() + self.request_body.len()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.to_client.len()
            + self.to_client.in_flight
            + self.server_backlog()
            + self.to_server.in_flight
    }
}

impl SendBuffer {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// All that has been handed out or waits to be.
    #[inline]
    pub(super) fn total(&self) -> u64 {
        self.handed_out + self.bytes.len() as u64
    }

    #[inline]
    pub(super) fn hand_out(&mut self, buffer: &mut Vec<u8>) {
        recycle(buffer);
        std::mem::swap(buffer, &mut self.bytes);
        self.in_flight = buffer.len();
        self.handed_out += buffer.len() as u64;
    }
}
