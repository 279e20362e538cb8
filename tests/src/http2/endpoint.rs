//! One end of an HTTP/2 connection, which is polled by hand.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::client::{self, ResponseFuture, SendRequest};
use h2::server::{self, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderName, Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use crate::http::Message;

pub struct Endpoint {
    role: Role,
    wire: DuplexStream,
    /// They are in the order in which they were opened.
    pub streams: Vec<Stream>,
    /// It is set once the connection has ended.
    pub end: Option<Reason>,
}

enum Role {
    Client(Box<client::Connection<DuplexStream>>, SendRequest<Bytes>),
    Listening(Box<server::Handshake<DuplexStream>>),
    Server(Box<server::Connection<DuplexStream, Bytes>>),
}

#[derive(Default)]
pub struct Stream {
    /// This is what has been received, with its head written as in HTTP/1.
    pub message: Message,
    pub trailers: HeaderMap,
    /// The peer has reset the stream.
    pub reset: Option<Reason>,
    /// While this is set, it does not widen the peer's window.
    pub is_paused: bool,
    unacknowledged: usize,
    /// It has sent this much of its own body.
    sent: usize,
    response: Option<ResponseFuture>,
    responder: Option<SendResponse<Bytes>>,
    sender: Option<SendStream<Bytes>>,
    receiver: Option<RecvStream>,
}

impl Endpoint {
    /// `window` is that of each stream.
    pub fn client(window: u32) -> Self {
        let (wire, inner) = duplex(usize::MAX);
        let mut builder = client::Builder::new();
        builder.initial_window_size(window).initial_connection_window_size(1 << 30);
        let (requests, connection) = now(builder.handshake(inner)).unwrap().unwrap();
        Self::new(Role::Client(Box::new(connection), requests), wire)
    }

    pub fn server(max_streams: u32) -> Self {
        let (wire, inner) = duplex(usize::MAX);
        let mut builder = server::Builder::new();
        builder.max_concurrent_streams(max_streams).initial_connection_window_size(1 << 30);
        builder.max_pending_accept_reset_streams(usize::MAX);
        Self::new(Role::Listening(Box::new(builder.handshake(inner))), wire)
    }

    /// Sends a request's head, and returns the number of its stream.
    pub fn open(&mut self, method: &str, path: &str, headers: &[(&str, &str)]) -> usize {
        let Role::Client(_, requests) = &self.role else { panic!("only a client opens streams") };
        let mut request = Request::builder().method(method).uri(format!("http://test{path}"));
        *request.headers_mut().unwrap() = header_map(headers);
        let opened = requests.clone().send_request(request.body(()).unwrap(), false);
        let (response, sender) = opened.unwrap();
        self.streams.push(Stream {
            response: Some(response),
            sender: Some(sender),
            ..Stream::default()
        });
        self.streams.len() - 1
    }

    /// Sends a whole request.
    pub fn request(&mut self, request: &Message) -> usize {
        let method = request.head.split(' ').next().unwrap();
        let number = self.open(method, request.path(), &end_to_end_headers(request));
        self.streams[number].send(&request.body);
        self.streams[number].finish(&[]);
        number
    }

    /// Whether a client has been told to use another connection.
    pub fn is_told_to_leave(&self) -> bool {
        let Role::Client(_, requests) = &self.role else { return false };
        now(requests.clone().ready()).is_some_and(|ready| ready.is_err())
    }

    /// How many streams a client may have open.
    pub fn max_streams(&self) -> usize {
        let Role::Client(connection, _) = &self.role else { return 0 };
        connection.max_concurrent_send_streams()
    }

    /// Has a server send GOAWAY.
    pub fn go_away(&mut self) {
        if let Role::Server(connection) = &mut self.role {
            connection.graceful_shutdown();
        }
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        let _has_ended = now(self.wire.write_all(bytes));
    }

    /// Reads all that it has received, and gives what it has to send.
    pub fn transmit(&mut self) -> Vec<u8> {
        self.poll_connection();
        self.streams.iter_mut().for_each(Stream::poll);
        self.poll_connection();
        let mut bytes = Vec::new();
        while let Some(Ok(1..)) = now(self.wire.read_buf(&mut bytes)) {}
        bytes
    }

    fn new(role: Role, wire: DuplexStream) -> Self {
        Self { role, wire, streams: Vec::new(), end: None }
    }

    fn poll_connection(&mut self) {
        let reason = |error: h2::Error| error.reason().unwrap_or(Reason::INTERNAL_ERROR);
        while self.end.is_none() {
            match &mut self.role {
                Role::Client(connection, _) => {
                    let Some(result) = now(&mut **connection) else { return };
                    self.end = Some(result.map_or_else(reason, |()| Reason::NO_ERROR));
                }
                Role::Listening(handshake) => {
                    let Some(connection) = now(&mut **handshake) else { return };
                    self.role = Role::Server(Box::new(connection.unwrap()));
                }
                Role::Server(connection) => match now(connection.accept()) {
                    None => return,
                    Some(Some(Ok((request, responder)))) => {
                        self.streams.push(Stream::accepted(request, responder))
                    }
                    Some(Some(Err(error))) => self.end = Some(reason(error)),
                    Some(None) => self.end = Some(Reason::NO_ERROR),
                },
            }
        }
    }
}

impl Stream {
    pub fn respond(&mut self, status: u16, headers: &[(&str, &str)], is_whole: bool) {
        let mut response = Response::builder().status(status).body(()).unwrap();
        *response.headers_mut() = header_map(headers);
        self.sender = self.responder.take().unwrap().send_response(response, is_whole).ok();
    }

    /// Sends what it has not sent yet of a reply that has come this far.
    pub fn send_reply(&mut self, reply: &Message) {
        if self.responder.is_some() {
            self.respond(reply.status(), &end_to_end_headers(reply), false);
        }
        self.send(&reply.body[self.sent..]);
        if reply.is_complete {
            self.finish(&[]);
        }
    }

    /// What the peer's window does not take waits inside `h2`.
    pub fn send(&mut self, bytes: &[u8]) {
        self.sent += bytes.len();
        if let Some(sender) = self.sender.as_mut().filter(|_| !bytes.is_empty()) {
            let _is_reset = sender.send_data(Bytes::copy_from_slice(bytes), false);
        }
    }

    pub fn finish(&mut self, trailers: &[(&str, &str)]) {
        let Some(sender) = &mut self.sender else { return };
        let _is_reset = match trailers {
            [] => sender.send_data(Bytes::new(), true),
            _ => sender.send_trailers(header_map(trailers)),
        };
    }

    pub fn cancel(&mut self, reason: Reason) {
        match (&mut self.sender, &mut self.responder) {
            (Some(sender), _) => sender.send_reset(reason),
            (_, Some(responder)) => responder.send_reset(reason),
            _ => {}
        }
    }

    /// Finds a trailer, also in a reply whose only head has them.
    pub fn trailer(&self, name: &str) -> Option<&str> {
        let trailer = self.trailers.get(name).map(|value| value.to_str().unwrap());
        trailer.or(self.message.header(name))
    }

    fn accepted(request: Request<RecvStream>, responder: SendResponse<Bytes>) -> Self {
        let (head, body) = request.into_parts();
        let mut stream =
            Self { responder: Some(responder), receiver: Some(body), ..Self::default() };
        let target = head.uri.path_and_query().unwrap();
        stream.message.head =
            format!("{} {target} {}\r\n{}", head.method, head.uri, lines(&head.headers));
        stream
    }

    fn poll(&mut self) {
        if let Err(error) = self.try_poll() {
            self.reset = self.reset.or(error.reason());
            self.response = None;
            self.receiver = None;
        }
        let context = &mut Context::from_waker(Waker::noop());
        let reset = match (&mut self.responder, &mut self.sender) {
            (Some(responder), _) => responder.poll_reset(context),
            (_, Some(sender)) => sender.poll_reset(context),
            _ => Poll::Pending,
        };
        if let Poll::Ready(Ok(reason)) = reset {
            self.reset = self.reset.or(Some(reason));
        }
    }

    fn try_poll(&mut self) -> Result<(), h2::Error> {
        if let Some(response) = self.response.as_mut().and_then(now) {
            let (head, body) = response?.into_parts();
            self.message.head =
                format!("HTTP/2 {} \r\n{}", head.status.as_u16(), lines(&head.headers));
            self.response = None;
            self.receiver = Some(body);
        }
        let Some(receiver) = &mut self.receiver else { return Ok(()) };
        while let Some(data) = now(receiver.data()) {
            let Some(bytes) = data.transpose()? else {
                let Some(trailers) = now(receiver.trailers()) else { break };
                self.trailers = trailers?.unwrap_or_default();
                self.message.is_complete = true;
                self.receiver = None;
                return Ok(());
            };
            self.unacknowledged += bytes.len();
            self.message.body.extend_from_slice(&bytes);
        }
        if !self.is_paused {
            receiver.flow_control().release_capacity(std::mem::take(&mut self.unacknowledged))?;
        }
        Ok(())
    }
}

/// Gives a future's result, if it has one at once.
fn now<F: Future>(future: F) -> Option<F::Output> {
    let future: Pin<&mut F> = pin!(future);
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

fn header_map(headers: &[(&str, &str)]) -> HeaderMap {
    let header = |&(name, value): &(&str, &str)| {
        (HeaderName::try_from(name).unwrap(), value.try_into().unwrap())
    };
    headers.iter().map(header).collect()
}

fn end_to_end_headers(message: &Message) -> Vec<(&str, &str)> {
    let headers = message.head.lines().skip(1).filter_map(|line| line.split_once(": "));
    headers
        .filter(|(name, _)| !["Host", "Transfer-Encoding", "Connection"].contains(name))
        .collect()
}

fn lines(headers: &HeaderMap) -> String {
    headers.iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap())).collect()
}
