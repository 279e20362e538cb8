//! Carries a story in HTTP/2, with a stream for each exchange, so that they run side by side.
//!
//! A story is written in HTTP/1. Each step's part of it is sent in frames, and those are cut anywhere.

use std::time::Instant;

use fastrand::Rng;
use guard_engine::Session;
use h2::Reason;

use super::story::exchange_named;
use super::violation::{Checked, Promise, require};
use super::world::World;
use crate::http::Message;
use crate::http2::Endpoint;

pub(super) struct Multiplexer {
    /// Its streams have the numbers of their exchanges.
    pub(super) client: Endpoint,
    pub(super) server: Endpoint,
    /// This has the exchange of each of the server's streams whose request is whole.
    exchanges: Vec<Option<usize>>,
}

impl Multiplexer {
    pub(super) fn new() -> Self {
        Self {
            client: Endpoint::client(1 << 30),
            server: Endpoint::server(100),
            exchanges: Vec::new(),
        }
    }

    pub(super) fn reconnect(&mut self) {
        self.server = Endpoint::server(100);
        self.exchanges.clear();
    }

    fn stream_of(&self, exchange: usize) -> Option<usize> {
        self.exchanges.iter().position(|known| *known == Some(exchange))
    }
}

impl World<'_> {
    /// Sends the next request whole. Returns whether there was one.
    pub(super) fn open_stream(&mut self) -> bool {
        let Some(index) = self.client.asking(self.story, &self.server) else { return false };
        let Some(multiplexer) = &mut self.multiplexer else { return false };
        let request = &self.story.exchanges[index].request;
        self.client.sent[index] = request.len();
        multiplexer.client.request(&Message::parse(request).unwrap());
        true
    }

    /// Sends more of any reply that is under way.
    pub(super) fn continue_stream(&mut self, size: usize) {
        let Some(multiplexer) = &mut self.multiplexer else { return };
        let Some(index) = self.server.take_turn(self.story, size) else { return };
        let sent = Message::parse(&self.story.exchanges[index].wire[..self.server.sent[index]]);
        if let Some((reply, stream)) = sent.zip(multiplexer.stream_of(index)) {
            multiplexer.server.streams[stream].send_reply(&reply);
        }
    }

    /// Has the client or the server reset one stream.
    pub(super) fn reset_stream(&mut self, is_by_client: bool) {
        let Some(multiplexer) = &mut self.multiplexer else { return };
        let peer = if is_by_client { &mut multiplexer.client } else { &mut multiplexer.server };
        if let Some(stream) = self.rng.choice(&mut peer.streams) {
            stream.cancel(Reason::CANCEL);
        }
    }

    /// Gives the session what either side has to say. Returns whether there was anything.
    pub(super) fn exchange_frames(&mut self) -> bool {
        let Some(multiplexer) = &mut self.multiplexer else { return false };
        let from_client = multiplexer.client.transmit();
        let from_server = match self.server.is_connected {
            true => multiplexer.server.transmit(),
            false => Vec::new(),
        };
        let mut cut = |bytes, handle: fn(&mut Session, &[u8], Instant)| {
            for piece in pieces(bytes, &mut self.rng) {
                handle(&mut self.session, piece, self.now);
            }
        };
        cut(&from_server, Session::handle_server);
        cut(&from_client, Session::handle_client);

        self.client.read_streams(&multiplexer.client);
        multiplexer.exchanges.resize(multiplexer.server.streams.len(), None);
        for (stream, exchange) in multiplexer.server.streams.iter().zip(&mut multiplexer.exchanges)
        {
            if exchange.is_none() && stream.message.is_complete {
                *exchange = exchange_named(&stream.message.text());
                exchange.inspect(|&index| self.server.accept(index, stream.message.body.clone()));
            }
            if let Some(index) = exchange.filter(|_| stream.reset.is_some()) {
                self.server.cancel(index);
            }
        }
        !from_client.is_empty() || !from_server.is_empty()
    }

    /// An exchange that has ended early must not be generated further.
    pub(super) fn check_streams(&self) -> Checked {
        for index in self.server.unanswered().filter(|_| self.multiplexer.is_some()) {
            let has_ended = |record: &serde_json::Value| record["mode"] == "enforce";
            let is_stopped = self.records[index].iter().any(has_ended);
            require!(
                !is_stopped,
                Promise::ResourcesAreFreed,
                "stream {index} goes on at the server"
            );
        }
        Ok(())
    }
}

fn pieces<'a>(mut bytes: &'a [u8], rng: &mut Rng) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        // Monitor mode takes a connection for HTTP/1 unless its first four bytes come together.
        let least = if bytes.starts_with(b"PRI ") { 4 } else { 1 };
        let length = if rng.bool() { rng.usize(least..12) } else { rng.usize(least..2000) };
        pieces.extend(bytes.split_off(..length.min(bytes.len())));
    }
    pieces
}
