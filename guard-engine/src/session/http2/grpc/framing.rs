//! gRPC's framing: each message follows a flag that says whether it is compressed, and its length.

use bytes::{BufMut, Bytes, BytesMut};
use http::HeaderMap;

use crate::dialect::{KserveMessage, MessageKind, ProtobufError};
use crate::exchange::Header;
use crate::wire::compress::Decompressor;
use crate::wire::http::Headers;

/// Cuts one side of a call into messages.
#[derive(Default)]
pub(super) struct Framer {
    buffer: BytesMut,
    /// The head has named this algorithm for messages that are compressed.
    encoding: Bytes,
}

/// A message as it has come, with its prefix.
pub(super) struct Frame {
    bytes: Bytes,
    encoding: Bytes,
}

pub(super) struct Decoded {
    pub(super) message: KserveMessage,
    frame: Bytes,
}

#[derive(Clone, Copy)]
pub(super) enum FrameError {
    TooLarge(u64),
    Encoding,
    Protobuf(ProtobufError),
}

impl Framer {
    pub(super) fn new(headers: &HeaderMap) -> Self {
        let encoding = headers.get("grpc-encoding").map(|name| name.as_bytes().to_vec());
        Self { buffer: BytesMut::new(), encoding: encoding.unwrap_or_default().into() }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Gives the next message that is whole. One that is too large fails by its prefix alone.
    pub(super) fn next(&mut self, limit: u64) -> Result<Option<Frame>, FrameError> {
        match self.next_length() {
            Some(length) if length as u64 > limit => Err(FrameError::TooLarge(limit)),
            Some(length) if self.has_message() => {
                let bytes = self.buffer.split_to(PREFIX + length).freeze();
                // It would otherwise keep all the memory of a large message.
                if self.buffer.len() < length / 2 {
                    self.buffer = self.buffer[..].into();
                }
                Ok(Some(Frame { bytes, encoding: self.encoding.clone() }))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn has_message(&self) -> bool {
        self.next_length().is_some_and(|length| self.buffer.len() - PREFIX >= length)
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.len()
    }

    fn next_length(&self) -> Option<usize> {
        let [_, length @ ..] = *self.buffer.first_chunk::<PREFIX>()?;
        Some(u32::from_be_bytes(length) as usize)
    }
}

impl Frame {
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.bytes[0] != 0
    }

    pub(super) fn decode(self, kind: MessageKind, limit: u64) -> Result<Decoded, FrameError> {
        let payload = match self.bytes[0] {
            0 => self.bytes.slice(PREFIX..),
            1 => self.decompress(limit)?.into(),
            _ => return Err(FrameError::Encoding),
        };
        let message = KserveMessage::decode(kind, payload).map_err(FrameError::Protobuf)?;
        Ok(Decoded { message, frame: self.bytes })
    }

    fn decompress(&self, limit: u64) -> Result<Vec<u8>, FrameError> {
        let headers = [Header { name: "content-encoding", value: &self.encoding }];
        let decompressor = Decompressor::new(Headers(&headers)).ok().flatten();
        let mut decompressor = decompressor.ok_or(FrameError::Encoding)?;
        let mut input = &self.bytes[PREFIX..];
        let mut payload = Vec::new();
        while let Some(block) = decompressor.next(&mut input).map_err(|_| FrameError::Encoding)? {
            if (payload.len() + block.len()) as u64 > limit {
                return Err(FrameError::TooLarge(limit));
            }
            payload.extend_from_slice(block);
        }
        decompressor.finish().map_err(|_| FrameError::Encoding)?;
        Ok(payload)
    }
}

impl Decoded {
    /// Takes a message that the guard has made itself.
    pub(super) fn own(message: KserveMessage) -> Self {
        Self { message, frame: Bytes::new() }
    }

    /// Appends the bytes that it came in, unless it has been changed. A changed message is not
    /// compressed, which every peer takes.
    pub(super) fn write(self, out: &mut BytesMut) {
        match self.message.into_changed_bytes() {
            None => out.extend_from_slice(&self.frame),
            Some(payload) => {
                out.put_u8(0);
                out.put_u32(payload.len() as u32);
                out.extend_from_slice(&payload);
            }
        }
    }
}

const PREFIX: usize = 5;
