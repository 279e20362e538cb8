//! What a session has for its driver: bytes for either side, commands and records.

use std::collections::VecDeque;

use super::Command;
use super::send_buffer::SendBuffer;
use crate::exchange::Record;
use crate::host::Host;
use crate::task::Disposer;
use crate::wire::buffer::recycle;

pub(super) struct Outbox {
    pub(super) to_client: SendBuffer,
    pub(super) to_server: SendBuffer,
    /// A longer body is not copied at once.
    pub(super) max_copied: usize,
    pub(super) disposer: Disposer,
    pub(super) server: Server,
    pub(super) commands: VecDeque<Command>,
    pub(super) records: VecDeque<Box<Record>>,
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
        let max_copied = if host.has_executor() { 1 << 20 } else { usize::MAX };
        Self { max_copied, disposer: host.disposer(), ..Self::default() }
    }

    pub(super) fn connect(&mut self) {
        if self.server == Server::None {
            self.server = Server::Fresh;
            self.commands.push_back(Command::Connect);
        }
    }

    pub(super) fn reset_server(&mut self) {
        self.to_server = SendBuffer::default();
        if std::mem::take(&mut self.server) != Server::None {
            self.commands.push_back(Command::ResetServer);
        }
    }

    /// Appends a request's whole body. Its memory is warm, and a new buffer's would not be.
    pub(super) fn send_request_body(&mut self, mut body: Vec<u8>) {
        if body.len() > self.max_copied {
            self.to_server.push_large(body);
        } else {
            body.splice(..0, self.to_server.bytes.drain(..));
            self.to_server.bytes = body;
        }
    }

    /// Returns whether the memory that is in use has changed.
    #[inline]
    pub(super) fn hand_out_to_server(&mut self, buffer: &mut Vec<u8>) -> bool {
        if self.to_server.memory() == 0 {
            recycle(buffer);
            return false;
        }
        self.to_server.hand_out(buffer, &self.disposer);
        // As a rule nothing more is sent for as long as the reply takes.
        self.to_server.bytes.shrink_to_fit();
        true
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.to_client.memory() + self.to_server.memory()
    }
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            to_client: SendBuffer::default(),
            to_server: SendBuffer::default(),
            max_copied: usize::MAX,
            disposer: Disposer::default(),
            server: Server::None,
            commands: VecDeque::new(),
            records: VecDeque::new(),
        }
    }
}
