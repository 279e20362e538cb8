//! The server and its clients, in one thread, so that one clock times each token.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde_json::{Value, json};

use super::http2;
use super::stage::Stage;

/// The delay of a token, or `None` if it was held until its stream's next one had been sent.
pub(super) type Arrival = Option<Duration>;

#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Http1,
    Http2 { streams_a_connection: usize },
}

/// What the clients ask, and how the server sends its tokens.
#[derive(Clone, Copy)]
pub(super) struct Traffic {
    pub(super) protocol: Protocol,
    /// All streams get their tokens at once, as from one step of a batch.
    pub(super) is_bursty: bool,
    /// Only HTTP/1 has a choice of it.
    pub(super) question: fn() -> Value,
}

pub(super) struct Load {
    streams: Vec<Stream>,
    clients: Vec<Client>,
    events: Vec<String>,
    /// This is the time between two tokens of any streams.
    gap: Duration,
    is_bursty: bool,
    /// The server has spent this long in `write` during the last turn.
    pub(super) writing: Duration,
    epoll: OwnedFd,
    ready: Vec<epoll::Event>,
    buffer: Vec<u8>,
    /// When the last turn ended, and which stream is next.
    paused_at: Instant,
    next_stream: usize,
}

enum Client {
    Http1(TcpStream),
    /// It has its streams in a row, from the index `first`.
    Http2 {
        connection: http2::Connection,
        first: usize,
    },
}

struct Stream {
    server: TcpStream,
    /// This is its number on the server's connection, in HTTP/2.
    id: Option<u32>,
    next_event: usize,
    /// When each event that has not arrived was sent.
    in_flight: VecDeque<Instant>,
    last_byte: u8,
}

impl Traffic {
    pub(super) const EVEN: Self = Self { protocol: Protocol::Http1, is_bursty: false, question };
}

impl Load {
    pub(super) fn open(
        stage: &Stage,
        Traffic { protocol, is_bursty, question }: Traffic,
        count: usize,
        tokens_a_second: usize,
    ) -> Result<Self> {
        let events = Vec::from_iter(tokens(ANSWER).map(|token| sse(&delta(token))));
        let front = stage.contender.address;
        let (mut streams, mut clients) = (Vec::new(), Vec::new());
        let mut add = |server, id| {
            let next_event = streams.len() * events.len() / count;
            streams.push(Stream {
                server,
                id,
                next_event,
                in_flight: VecDeque::new(),
                last_byte: 0,
            });
        };
        match protocol {
            Protocol::Http1 => {
                for _ in 0..count {
                    let (client, server) = ask(&stage.server, front, &question())?;
                    add(server, None);
                    clients.push(Client::Http1(client));
                }
            }
            Protocol::Http2 { streams_a_connection } => {
                let mut server = http2::Server::default();
                for first in (0..count).step_by(streams_a_connection) {
                    let mut connection = http2::Connection::dial(front)?;
                    for stream in (1..).step_by(2).take(streams_a_connection.min(count - first)) {
                        connection.ask(stream)?;
                        let (socket, id) = server.answer(&stage.server)?;
                        add(socket, Some(id));
                    }
                    clients.push(Client::Http2 { connection, first });
                }
            }
        }
        // Only sockets that do not block join the shortcut. vLLM, SGLang and Ollama have such.
        streams.iter().try_for_each(|stream| stream.server.set_nonblocking(true))?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (index, client) in (0..).zip(&clients) {
            epoll::add(
                &epoll,
                client.socket(),
                epoll::EventData::new_u64(index),
                epoll::EventFlags::IN,
            )?;
        }
        Ok(Self {
            streams,
            clients,
            events,
            gap: Duration::from_secs(1) / tokens_a_second as u32,
            is_bursty,
            writing: Duration::ZERO,
            epoll,
            ready: Vec::with_capacity(64),
            buffer: vec![0; 64 * 1024],
            paused_at: Instant::now(),
            next_stream: 0,
        })
    }

    /// Sends tokens at their pace. It spins, so that its own wake-ups add nothing.
    pub(super) fn run(&mut self, duration: Duration) -> Result<Vec<Arrival>> {
        let start = Instant::now();
        let count = self.streams.len();
        // A held token does not wait while the model stands still.
        for sent in self.streams.iter_mut().flat_map(|stream| &mut stream.in_flight) {
            *sent += start - self.paused_at;
        }

        let gap = self.gap;
        let mut delays = Vec::new();
        self.writing = Duration::ZERO;
        let at_once = if self.is_bursty { count as u32 } else { 1 };
        let times = (0..).map(|token| start + gap * (token - token % at_once));
        for due in times.take_while(|due| *due < start + duration) {
            self.receive(&mut delays)?;
            while Instant::now() < due {
                self.receive(&mut delays)?;
            }
            let stream = &mut self.streams[self.next_stream % count];
            self.writing +=
                stream.send(&self.events[stream.next_event % self.events.len()], false)?;
            stream.next_event += 1;
            self.next_stream += 1;
        }
        // Until the path has caught up, so that none of its work falls into another's turn.
        self.paused_at = Instant::now();
        let mut last_arrival = self.paused_at;
        while last_arrival.elapsed() < Duration::from_millis(10) {
            let known = delays.len();
            self.receive(&mut delays)?;
            if delays.len() > known {
                last_arrival = Instant::now();
            }
        }
        ensure!(!delays.is_empty(), "no token arrived");
        Ok(delays)
    }

    /// Ends each stream, and fails if an event is missing.
    pub(super) fn finish(mut self) -> Result<()> {
        for stream in &mut self.streams {
            stream.send("data: [DONE]\n\n", true)?;
        }
        let start = Instant::now();
        while self.streams.iter().any(|stream| !stream.in_flight.is_empty()) {
            ensure!(start.elapsed() < Duration::from_secs(10), "events were lost");
            self.receive(&mut Vec::new())?;
        }
        Ok(())
    }

    fn receive(&mut self, delays: &mut Vec<Arrival>) -> Result<()> {
        self.ready.clear();
        epoll::wait(&self.epoll, spare_capacity(&mut self.ready), Some(&Timespec::default()))?;
        for ready in &self.ready {
            let index = ready.data.u64() as usize;
            let length = self.clients[index].socket().read(&mut self.buffer)?;
            let bytes = &self.buffer[..length];
            let now = Instant::now();
            ensure!(length > 0, "a stream ended early");
            match &mut self.clients[index] {
                Client::Http1(_) => self.streams[index].receive(bytes, now, delays)?,
                Client::Http2 { connection, first } => connection.receive(bytes, |id, bytes| {
                    self.streams[*first + id as usize / 2].receive(bytes, now, delays)
                })?,
            }
        }
        Ok(())
    }
}

impl Client {
    fn socket(&self) -> &TcpStream {
        match self {
            Self::Http1(socket) => socket,
            Self::Http2 { connection, .. } => &connection.socket,
        }
    }
}

impl Stream {
    /// Gives the time that the write has taken.
    fn send(&mut self, event: &str, is_last: bool) -> Result<Duration> {
        let bytes = match self.id {
            Some(id) => http2::data(id, event.as_bytes(), is_last),
            None if is_last => END.to_vec(),
            None => chunked(event),
        };
        let start = Instant::now();
        self.in_flight.push_back(start);
        self.server.write_all(&bytes)?;
        Ok(start.elapsed())
    }

    fn receive(&mut self, bytes: &[u8], now: Instant, delays: &mut Vec<Arrival>) -> Result<()> {
        let straddles = self.last_byte == b'\n' && bytes[0] == b'\n';
        let count = |text: &str| memchr::memmem::find_iter(bytes, text).count();
        // A token that is held between two turns earns its client keep-alives.
        for _ in count(": keep-alive\n\n")..count("\n\n") + usize::from(straddles) {
            let sent = self.in_flight.pop_front().context("an event came that was not sent")?;
            delays.push(self.in_flight.is_empty().then(|| now - sent));
        }
        self.last_byte = bytes[bytes.len() - 1];
        Ok(())
    }
}

/// The two ends of a stream whose head has been sent.
pub(super) fn connect(listener: &TcpListener, front: SocketAddr) -> Result<(TcpStream, TcpStream)> {
    ask(listener, front, &question())
}

fn ask(listener: &TcpListener, front: SocketAddr, body: &Value) -> Result<(TcpStream, TcpStream)> {
    let mut client = TcpStream::connect(front)?;
    client.set_read_timeout(Some(PATIENCE))?;
    client.write_all(&request(body))?;
    let mut server = accept(listener)?;
    server.set_nodelay(true)?;
    server.write_all(STREAM_HEAD)?;
    Ok((client, server))
}

/// A connection whose request has been read to its last byte.
pub(super) fn accept(listener: &TcpListener) -> Result<TcpStream> {
    set_socket_timeout(listener, Timeout::Recv, Some(PATIENCE))?;
    let (server, _) = listener.accept().context("no request reached the server")?;
    let mut reader = BufReader::new(&server);
    let mut length = 0;
    // LiteLLM also asks for the list of models.
    if !reader.fill_buf()?.starts_with(b"POST") {
        return accept(listener);
    }
    for line in reader.by_ref().lines() {
        match line?.to_ascii_lowercase().split_once(": ") {
            Some(("content-length", value)) => length = value.parse()?,
            None if length > 0 => break,
            _ => {}
        }
    }
    reader.read_exact(&mut vec![0; length])?;
    Ok(server)
}

pub(super) fn question() -> Value {
    json!({"model": "bench", "stream": true, "messages": [{"role": "user", "content": "Go on."}]})
}

pub(super) fn request(body: &Value) -> Vec<u8> {
    let body = body.to_string();
    let head =
        "POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json";
    let key = &*KEY;
    let length = body.len();
    format!("{head}\r\nAuthorization: Bearer {key}\r\nContent-Length: {length}\r\n\r\n{body}")
        .into_bytes()
}

pub(super) fn events() -> Vec<Vec<u8>> {
    tokens(ANSWER).map(event).collect()
}

/// Cuts roughly as a tokenizer does: a word with the space before it, a digit, or a mark.
fn tokens(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let word = text.strip_prefix(' ').unwrap_or(text);
        let letters = word.bytes().take(8).take_while(u8::is_ascii_alphabetic).count();
        let length = text.len() - word.len() + letters.max(word.chars().next()?.len_utf8());
        let (token, rest) = text.split_at(length);
        text = rest;
        Some(token)
    })
}

pub(super) fn event(token: &str) -> Vec<u8> {
    chunk(&delta(token))
}

fn delta(token: &str) -> Value {
    json!({
        "id": "chatcmpl-7f3a9c1e5b2d4f60a8c7e9d1b3f5a702", "object": "chat.completion.chunk",
        "created": 1_798_173_713, "model": "meta-llama/Llama-3.1-8B-Instruct",
        "choices": [{"index": 0, "delta": {"content": token}, "logprobs": null, "finish_reason": null}],
    })
}

pub(super) fn chunk(data: &Value) -> Vec<u8> {
    chunked(&sse(data))
}

fn sse(data: &Value) -> String {
    format!("data: {data}\n\n")
}

fn chunked(event: &str) -> Vec<u8> {
    format!("{:x}\r\n{event}\r\n", event.len()).into_bytes()
}

/// LiteLLM does not start without one.
pub(super) static KEY: LazyLock<String> =
    LazyLock::new(|| format!("sk-{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..)));
pub(super) const ANSWER: &str = include_str!("answer.md");
pub(super) const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
pub(super) const END: &[u8] = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n";
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
