//! What an exchange and its front tell each other.

use std::io;
use std::net::IpAddr;

use super::{Header, Record};
use crate::error::ServerFault;
use crate::wire::http::{self, Headers};

/// Where a connection comes from, and what it dialled.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// The client's address.
    pub client: IpAddr,
    /// The port that it connected to.
    pub port: u16,
}

/// A request's head, as the client has sent it.
#[derive(Clone, Copy, Debug)]
pub struct RequestHead<'a> {
    pub(super) method: &'a str,
    pub(super) target: &'a str,
    pub(super) headers: &'a [Header<'a>],
}

/// A reply's head, as the server has sent it. Interim replies, with a status below 200, are left out.
#[derive(Clone, Copy, Debug)]
pub struct ResponseHead<'a> {
    pub(super) status: u16,
    pub(super) reason: &'a str,
    pub(super) headers: &'a [Header<'a>],
}

/// How the server's connection ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ServerEnd {
    /// It could not be opened. `QuotaExceeded` says that the driver has no descriptor to spare.
    Unreachable(io::ErrorKind),
    /// The server closed it.
    Closed,
    /// It was reset, or failed.
    Broken,
}

/// What a front must do. The outputs for each side come in the order in which they are listed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Output<'a> {
    /// Begin the request to the server.
    RequestHead(Box<ForwardedRequest>),
    /// Send the server more of the body. Only an upload comes in several pieces.
    RequestBody(Vec<u8>),
    /// End the request to the server.
    RequestEnd,
    /// Drop the request at the server, which stops generation. Nothing more is read from it.
    CancelRequest,
    /// Keep this for the audit log.
    Record(Box<Record>),
    /// Begin the reply to the client.
    ResponseHead(Box<ForwardedResponse>),
    /// Send the client more of the body.
    ResponseBody(&'a [u8]),
    /// End the reply to the client. This is the last output.
    End(Ending),
}

/// How a reply ends for its client.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Ending {
    /// The body is whole. It may be an error, or end in an event that says why it was stopped.
    Complete,
    /// The body must be left unfinished, so that no client takes it for a whole reply.
    Truncated,
    /// The client's connection or stream must be reset.
    Reset,
}

/// The head that the server gets.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForwardedRequest {
    /// The method, as it came.
    pub method: String,
    /// The path and the query, as they came.
    pub target: String,
    /// The headers, less those that frame the body.
    pub headers: HeaderList,
    /// The body's length. Only that of an upload may be unknown.
    pub length: Option<u64>,
}

/// The head that the client gets.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForwardedResponse {
    /// The status code.
    pub status: u16,
    /// The reason phrase, which may be empty.
    pub reason: String,
    /// The headers, less those that frame the body.
    pub headers: HeaderList,
    /// The body's length, if it is known already.
    pub length: Option<u64>,
    pub(crate) source: Source,
}

/// Who has written a reply.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Source {
    Server,
    /// A flow answers in the model's place.
    Flow,
    /// The guard answers with an error, perhaps before the request is whole.
    Refusal,
}

/// Headers in their order and spelling.
#[derive(Debug, Default)]
pub struct HeaderList {
    /// Each header is a line, as in HTTP/1.
    pub(crate) lines: Vec<u8>,
}

impl<'a> RequestHead<'a> {
    /// `target` is the path with its query. A `Content-Length` among `headers` lets a body that is
    /// too large be refused before it comes.
    pub fn new(method: &'a str, target: &'a str, headers: &'a [Header<'a>]) -> Self {
        Self { method, target, headers }
    }
}

impl<'a> ResponseHead<'a> {
    /// Makes a head with no reason phrase.
    pub fn new(status: u16, headers: &'a [Header<'a>]) -> Self {
        Self { status, reason: "", headers }
    }

    /// Keeps the server's reason phrase.
    #[must_use]
    pub fn with_reason(self, reason: &'a str) -> Self {
        Self { reason, ..self }
    }
}

impl From<ServerEnd> for ServerFault {
    fn from(end: ServerEnd) -> Self {
        match end {
            ServerEnd::Unreachable(io::ErrorKind::QuotaExceeded) => Self::OutOfDescriptors,
            ServerEnd::Unreachable(cause) => Self::Unreachable(cause),
            ServerEnd::Closed | ServerEnd::Broken => Self::Died,
        }
    }
}

impl HeaderList {
    /// Gives each header.
    pub fn iter(&self) -> impl Iterator<Item = Header<'_>> {
        self.lines.split_inclusive(|&byte| byte == b'\n').filter_map(|line| {
            let (name, rest) = line.split_at(memchr::memchr(b':', line)?);
            let value = rest.strip_prefix(b": ")?.strip_suffix(b"\r\n")?;
            Some(Header { name: str::from_utf8(name).ok()?, value })
        })
    }

    pub(super) fn push(&mut self, name: &str, value: impl AsRef<[u8]>) {
        http::write_header(name, value, &mut self.lines);
    }

    /// Adds the headers that are not of one hop, nor named in `dropped`.
    pub(super) fn forward(&mut self, headers: Headers<'_>, dropped: &[&str]) {
        headers.forward(dropped, &mut self.lines);
    }
}

/// Whether no header could pass for two. A parser of HTTP gives no other.
pub(super) fn are_single_lines(headers: &[Header<'_>]) -> bool {
    headers.iter().all(|header| {
        memchr::memchr3(b'\r', b'\n', b':', header.name.as_bytes()).is_none()
            && memchr::memchr2(b'\r', b'\n', header.value).is_none()
    })
}

/// The length that `Content-Length` gives.
pub(super) fn content_length(headers: Headers<'_>) -> Option<u64> {
    str::from_utf8(headers.first("content-length")?).ok()?.parse().ok()
}
