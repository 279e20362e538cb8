//! What waits to be given to the client: a head, body bytes and an ending, in that order.
//!
//! The server's head is withheld until there is content, so that a refusal before then can still
//! be a real status.

use std::borrow::Cow;
use std::time::Instant;

use super::{Ending, ForwardedResponse, Output};
use crate::prefetch::{self, Prefetch};
use crate::wire::buffer::recycle;

pub(super) struct Delivery {
    head: Option<Box<ForwardedResponse>>,
    body: Vec<u8>,
    /// The front has been lent `body`, which is emptied before its next use.
    is_lent: bool,
    /// On a WebSocket, `body` holds messages, and these are their ends.
    message_ends: Vec<usize>,
    ending: Option<Ending>,
    /// The scope is in monitor mode. The client gets the server's bytes, and the gate's only count.
    pub(super) is_relayed: bool,
    /// When the server's head came or, after that, when the client was last given anything.
    pub(super) last_at: Instant,
    pub(super) traffic: Traffic,
}

/// What has come from the server and gone to the client.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) asked_at: Option<Instant>,
    pub(super) first_byte_at: Option<Instant>,
    pub(super) first_release_at: Option<Instant>,
    /// The status that the client gets. It is set once that can no longer change.
    pub(super) status: Option<u16>,
    pub(super) released: u64,
}

impl Delivery {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            head: None,
            body: Vec::new(),
            is_lent: false,
            message_ends: Vec::new(),
            ending: None,
            is_relayed: false,
            last_at: now,
            traffic: Traffic::default(),
        }
    }

    pub(super) fn withhold_head(&mut self, head: Box<ForwardedResponse>, now: Instant) {
        self.head = Some(head);
        self.last_at = now;
    }

    pub(super) fn drop_withheld_head(&mut self) {
        if !self.has_begun() {
            self.head = None;
        }
    }

    /// Gives the head while it can still be changed.
    pub(super) fn head_mut(&mut self) -> Option<&mut ForwardedResponse> {
        self.head.as_deref_mut()
    }

    /// Whether the client has been promised a status.
    #[inline]
    pub(super) fn has_begun(&self) -> bool {
        self.traffic.status.is_some()
    }

    /// Takes bytes that the gate has released.
    #[inline]
    pub(super) fn release(&mut self, bytes: Cow<'_, [u8]>, now: Instant) {
        self.traffic.released += bytes.len() as u64;
        self.traffic.first_release_at.get_or_insert(now);
        match bytes {
            _ if self.is_relayed => {}
            Cow::Owned(bytes) if self.memory() == 0 => {
                self.send(&[], now);
                self.body = bytes;
            }
            bytes => self.send(&bytes, now),
        }
    }

    /// Lets the head go, and adds bytes that do not count as released.
    #[inline]
    pub(super) fn send(&mut self, bytes: &[u8], now: Instant) {
        if let Some(head) = &self.head {
            self.traffic.status = Some(head.status);
        }
        self.take_back();
        self.body.extend_from_slice(bytes);
        self.last_at = now;
    }

    /// Takes a message that the gate has released: its opcode, and then its payload.
    pub(super) fn release_message(&mut self, message: &[u8], now: Instant) {
        self.traffic.released += message.len().saturating_sub(1) as u64;
        self.traffic.first_release_at.get_or_insert(now);
        if !self.is_relayed {
            self.send_message(message);
        }
    }

    pub(super) fn send_message(&mut self, message: &[u8]) {
        self.body.extend_from_slice(message);
        self.message_ends.push(self.body.len());
    }

    pub(super) fn drain_messages(&mut self, mut each: impl FnMut(&[u8])) {
        let mut start = 0;
        for end in self.message_ends.drain(..) {
            each(&self.body[start..end]);
            start = end;
        }
        recycle(&mut self.body);
    }

    pub(super) fn take_lent_body(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.body)
    }

    pub(super) fn end(&mut self, ending: Ending) {
        self.ending = Some(ending);
    }

    /// The bytes of the body that the front has not been given.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        if self.is_lent { 0 } else { self.body.len() }
    }

    #[inline]
    pub(super) fn poll(&mut self) -> Option<Output<'_>> {
        if self.has_begun() && self.head.is_some() {
            return self.head.take().map(Output::ResponseHead);
        }
        self.take_back();
        if !self.body.is_empty() && self.message_ends.is_empty() {
            self.is_lent = true;
            return Some(Output::ResponseBody(&self.body));
        }
        self.ending.take().map(Output::End)
    }

    #[inline]
    fn take_back(&mut self) {
        if std::mem::take(&mut self.is_lent) {
            recycle(&mut self.body);
        }
    }
}

impl Prefetch for Delivery {
    #[inline]
    fn prefetch(&self) {
        prefetch::start(&self.body);
    }
}
