//! WebSocket frames and messages (RFC 6455). `tungstenite` reads and writes the frame headers.

use std::io::Cursor;

use super::buffer::recycle;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

pub(crate) const TEXT: u8 = 1;
pub(crate) const CLOSE: u8 = 8;

/// Joins fragments into messages.
pub(crate) struct MessageReader {
    limit: u64,
    input: Vec<u8>,
    /// This many bytes of `input` have been read.
    position: usize,
    data: Vec<u8>,
    is_fragmented: bool,
    control: Vec<u8>,
}

pub(crate) struct Message<'a> {
    /// The bytes are the opcode, and then the payload without its mask.
    pub(crate) bytes: &'a [u8],
    pub(crate) is_control: bool,
    /// This is the mask of the message's last frame.
    pub(crate) mask: Option<[u8; 4]>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum FrameError {
    Malformed,
    TooLarge,
}

impl MessageReader {
    pub(crate) fn new(limit: u64) -> Self {
        Self {
            limit,
            input: Vec::new(),
            position: 0,
            data: Vec::new(),
            is_fragmented: false,
            control: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        if self.position == self.input.len() {
            recycle(&mut self.input);
        } else {
            self.input.drain(..self.position);
        }
        self.position = 0;
        self.input.extend_from_slice(bytes);
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.input.len() - self.position + if self.is_fragmented { self.data.len() } else { 0 }
    }

    pub(crate) fn next(&mut self) -> Result<Option<Message<'_>>, FrameError> {
        loop {
            let mut cursor = Cursor::new(&self.input[self.position..]);
            let parsed = FrameHeader::parse(&mut cursor).map_err(|_| FrameError::Malformed)?;
            let Some((header, length)) = parsed else { return Ok(None) };
            let is_control = matches!(header.opcode, OpCode::Control(_));
            let continues = header.opcode == OpCode::Data(Data::Continue);
            let is_in_order = if is_control {
                header.is_final && length <= 125
            } else {
                continues == self.is_fragmented
            };
            // The reserved bits mean an extension, such as compression, and none was agreed.
            if !is_in_order || header.rsv1 || header.rsv2 || header.rsv3 {
                return Err(FrameError::Malformed);
            }
            let earlier = if continues { self.data.len() as u64 - 1 } else { 0 };
            if !is_control && length.saturating_add(earlier) > self.limit {
                return Err(FrameError::TooLarge);
            }
            let start = self.position + cursor.position() as usize;
            let Some(payload) = self.input[start..].get(..length as usize) else { return Ok(None) };
            self.position = start + payload.len();

            let message = if is_control { &mut self.control } else { &mut self.data };
            if !continues {
                recycle(message);
                message.push(header.opcode.into());
            }
            extend_masked(message, payload, header.mask);
            if !is_control {
                self.is_fragmented = !header.is_final;
            }
            if header.is_final {
                let bytes = if is_control { &self.control } else { &self.data };
                return Ok(Some(Message { bytes, is_control, mask: header.mask }));
            }
        }
    }
}

/// Appends a message, given as its opcode and then its payload, in one frame.
pub(crate) fn write(message: &[u8], mask: Option<[u8; 4]>, out: &mut Vec<u8>) {
    let Some((&opcode, payload)) = message.split_first() else { return };
    let header = FrameHeader { opcode: opcode.into(), mask, ..FrameHeader::default() };
    // Writing to a `Vec` cannot fail.
    let _ = header.format(payload.len() as u64, out);
    extend_masked(out, payload, mask);
}

fn extend_masked(out: &mut Vec<u8>, payload: &[u8], mask: Option<[u8; 4]>) {
    match mask {
        None => out.extend_from_slice(payload),
        Some(mask) => out.extend(payload.iter().enumerate().map(|(at, byte)| byte ^ mask[at % 4])),
    }
}
