//! HTTP/2 with no sockets: a client and a server on the `h2` crate, and a session between them.

mod endpoint;
pub mod frames;

use std::sync::Arc;
use std::time::Duration;

use guard_engine::{Command, Host, ServerEnd};
use serde_json::Value;

pub use self::endpoint::{Endpoint, Stream};
use crate::http::Message;
use crate::memory::Link;

pub struct Connection {
    pub link: Link,
    pub client: Endpoint,
    /// It is replaced whenever the guard connects anew.
    pub server: Endpoint,
    /// Bytes reach the session in pieces of this size.
    pub step: usize,
    /// How many streams the server takes at once.
    pub max_streams: u32,
    is_connected: bool,
    commands_run: usize,
}

impl Connection {
    pub fn to(host: &Arc<Host>) -> Self {
        let mut connection = Self::unopened(host, Endpoint::client(u16::MAX.into()));
        connection.settle();
        connection
    }

    pub fn unopened(host: &Arc<Host>, client: Endpoint) -> Self {
        Self {
            link: Link::to(host),
            client,
            server: Endpoint::server(1),
            step: usize::MAX,
            max_streams: 10_000,
            is_connected: false,
            commands_run: 0,
        }
    }

    /// Sends a whole request that is written in HTTP/1, and returns the number of its stream.
    pub fn ask(&mut self, request: &[u8]) -> usize {
        let stream = self.client.request(&Message::parse(request).unwrap());
        self.settle();
        stream
    }

    /// Has the server send a reply that is written in HTTP/1, as far as that goes.
    pub fn reply(&mut self, stream: usize, wire: impl AsRef<[u8]>) -> &mut Self {
        self.server.streams[stream].send_reply(&Message::parse(wire.as_ref()).unwrap());
        self.settle()
    }

    pub fn server_sends(&mut self, stream: usize, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.server.streams[stream].send(bytes.as_ref());
        self.settle()
    }

    pub fn server_ends(&mut self, end: ServerEnd) -> &mut Self {
        self.is_connected = false;
        self.link.server_ends(end);
        self.settle()
    }

    pub fn wait(&mut self, duration: Duration) -> &mut Self {
        self.link.wait(duration);
        self.settle()
    }

    /// What the client has of a stream's reply.
    pub fn received(&self, stream: usize) -> &Message {
        &self.client.streams[stream].message
    }

    pub fn records(&self, key: &str) -> Vec<Value> {
        self.link.records.iter().map(|record| record[key].clone()).collect()
    }

    /// Moves bytes until nobody has more to say.
    pub fn settle(&mut self) -> &mut Self {
        loop {
            self.run_commands();
            self.client.receive(&std::mem::take(&mut self.link.at_client));
            self.server.receive(&std::mem::take(&mut self.link.at_server));
            let from_client = self.client.transmit();
            let from_server = if self.is_connected { self.server.transmit() } else { Vec::new() };
            for piece in from_server.chunks(self.step) {
                self.link.server_sends(piece);
            }
            for piece in from_client.chunks(self.step) {
                self.link.client_sends(piece);
            }
            if from_client.is_empty() && from_server.is_empty() {
                return self;
            }
        }
    }

    fn run_commands(&mut self) {
        for command in &self.link.commands[self.commands_run..] {
            match command {
                Command::Connect => {
                    self.server = Endpoint::server(self.max_streams);
                    self.is_connected = true;
                }
                Command::ResetServer => self.is_connected = false,
                _ => {}
            }
        }
        self.commands_run = self.link.commands.len();
    }
}
