//! The bytes that wait for one socket.

use std::collections::VecDeque;

use crate::task::Disposer;
use crate::wire::buffer::recycle;

#[derive(Default)]
pub(super) struct SendBuffer {
    /// New bytes are appended here.
    pub(super) bytes: Vec<u8>,
    /// These come before `bytes`. They are handed out in slices, so that no one copy, encryption or
    /// system call takes long.
    blocks: VecDeque<Vec<u8>>,
    blocks_length: usize,
    /// How much of the first block has been handed out.
    offset: usize,
    /// The length of what the driver was last given. It has that until it asks for more.
    in_flight: usize,
    /// All that the driver has been given.
    handed_out: u64,
}

impl SendBuffer {
    /// Appends without a copy.
    pub(super) fn push_large(&mut self, bytes: Vec<u8>) {
        for block in [std::mem::take(&mut self.bytes), bytes] {
            if !block.is_empty() {
                self.blocks_length += block.len();
                self.blocks.push_back(block);
            }
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.blocks_length - self.offset + self.bytes.len()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.blocks_length + self.bytes.len() + self.in_flight
    }

    /// All that has been handed out or waits to be.
    #[inline]
    pub(super) fn total(&self) -> u64 {
        self.handed_out + self.len() as u64
    }

    #[inline]
    pub(super) fn hand_out(&mut self, buffer: &mut Vec<u8>, disposer: &Disposer) {
        recycle(buffer);
        if self.blocks_length == 0 {
            std::mem::swap(buffer, &mut self.bytes);
        } else {
            self.copy_slice(buffer, disposer);
        }
        self.in_flight = buffer.len();
        self.handed_out += buffer.len() as u64;
    }

    #[cold]
    fn copy_slice(&mut self, buffer: &mut Vec<u8>, disposer: &Disposer) {
        buffer.reserve_exact(SLICE);
        while let Some(block) = self.blocks.front().filter(|_| buffer.len() < SLICE) {
            let end = block.len().min(self.offset + SLICE - buffer.len());
            buffer.extend_from_slice(&block[self.offset..end]);
            self.offset = end;
            if end == block.len() {
                self.blocks_length -= std::mem::take(&mut self.offset);
                disposer.dispose(end, self.blocks.pop_front());
            }
        }
    }
}

/// A buffer of this size is still kept for the next slice.
const SLICE: usize = 128 * 1024;
