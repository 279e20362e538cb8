//! A request or a reply on its way through a stream, free of `h2`'s framing.

use bytes::{Bytes, BytesMut};
use h2::Reason;
use http::StatusCode;
use http::header::{CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue};

use crate::exchange::{Header, HeaderList, Record, ServerEnd};
use crate::wire::http::{MAX_HEAD, MAX_HEADERS};

/// The next part of a message that is being received.
#[derive(Clone)]
pub(super) enum Part {
    Head(Head),
    Body(Bytes),
    /// The message is whole, with these trailers if it has any.
    End(Option<HeaderMap>),
    Failed(ServerEnd),
}

/// A request's head has its method and target elsewhere, and its status means nothing.
#[derive(Clone, Default)]
pub(super) struct Head {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
}

/// What a guard has for its stream.
#[derive(Default)]
pub(super) struct Outputs {
    pub(super) request: Outgoing,
    pub(super) reply: Outgoing,
    #[expect(
        clippy::vec_box,
        reason = "the exchange gives them boxed, and the session keeps them so"
    )]
    pub(super) records: Vec<Box<Record>>,
}

/// What waits to be sent of a message, in this order.
#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) head: Option<Head>,
    pub(super) body: BytesMut,
    pub(super) end: Option<End>,
}

pub(super) enum End {
    /// The message is whole, with these trailers if it has any.
    Complete(Option<HeaderMap>),
    /// The stream is reset once all of the body has been sent.
    Truncated(Reason),
    /// The stream is reset once as much has been sent as its window takes now.
    Reset(Reason),
}

impl Head {
    pub(super) fn new(status: u16, list: &HeaderList, length: Option<u64>) -> Self {
        let mut headers = HeaderMap::new();
        for Header { name, value } in list.iter() {
            // Each has come in HTTP/2, or is the guard's own.
            if let (Ok(name), Ok(value)) =
                (HeaderName::try_from(name), HeaderValue::try_from(value))
            {
                headers.append(name, value);
            }
        }
        headers.extend(length.map(|length| (CONTENT_LENGTH, length.into())));
        Self { status: StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), headers }
    }
}

impl Outgoing {
    /// Drops all that has not been sent.
    pub(super) fn reset(reason: Reason) -> Self {
        Self { end: Some(End::Reset(reason)), ..Self::default() }
    }

    /// Appends without a copy if nothing waits.
    pub(super) fn push_large(&mut self, bytes: Vec<u8>) {
        if self.body.is_empty() {
            self.body = Bytes::from(bytes).into();
        } else {
            self.body.extend_from_slice(&bytes);
        }
    }

    /// Passes a part on as it has come.
    pub(super) fn pass(&mut self, part: &Part) {
        match part {
            Part::Head(head) => self.head = Some(head.clone()),
            Part::Body(bytes) => self.body.extend_from_slice(bytes),
            Part::End(trailers) => self.end = Some(End::Complete(trailers.clone())),
            Part::Failed(_) => self.end = Some(End::Truncated(Reason::INTERNAL_ERROR)),
        }
    }
}

/// Gives the headers as an exchange takes them.
pub(super) fn listed(headers: &HeaderMap) -> Vec<Header<'_>> {
    headers
        .iter()
        .map(|(name, value)| Header { name: name.as_str(), value: value.as_bytes() })
        .collect()
}

/// The bytes that the headers would take in HTTP/1.
pub(super) fn size_of_headers(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum()
}

pub(super) fn is_too_large(headers: &HeaderMap) -> bool {
    headers.len() > MAX_HEADERS || size_of_headers(headers) > MAX_HEAD
}
