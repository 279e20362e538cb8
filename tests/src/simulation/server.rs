//! A server that answers each request that reaches it with the story's reply, in order.

use std::collections::VecDeque;

use super::client::next_frame;
use super::story::{Story, exchange_named};
use crate::http::Message;

pub(super) struct Server {
    pub(super) is_connected: bool,
    /// For each exchange, its request as it has arrived, and how much of its reply has been sent.
    pub(super) requests: Vec<Option<Vec<u8>>>,
    pub(super) sent: Vec<usize>,
    unread: Vec<u8>,
    unanswered: VecDeque<usize>,
}

impl Server {
    pub(super) fn new(story: &Story) -> Self {
        Self {
            is_connected: false,
            requests: vec![None; story.exchanges.len()],
            sent: vec![0; story.exchanges.len()],
            unread: Vec::new(),
            unanswered: VecDeque::new(),
        }
    }

    pub(super) fn disconnect(&mut self) {
        self.is_connected = false;
        self.unread.clear();
        self.unanswered.clear();
    }

    pub(super) fn receive(&mut self, story: &Story, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
        while let Some((index, length)) = self.next_request(story) {
            let request = self.unread.drain(..length).collect();
            self.accept(index, request);
        }
    }

    pub(super) fn accept(&mut self, index: usize, request: Vec<u8>) {
        self.requests[index] = Some(request);
        self.unanswered.push_back(index);
    }

    pub(super) fn cancel(&mut self, index: usize) {
        self.unanswered.retain(|&open| open != index);
    }

    pub(super) fn unanswered(&self) -> impl Iterator<Item = usize> {
        self.unanswered.iter().copied()
    }

    /// Counts at most `size` bytes of one reply as sent, and gives the next turn to another.
    pub(super) fn take_turn(&mut self, story: &Story, size: usize) -> Option<usize> {
        let index = self.unanswered.pop_front()?;
        let length = story.exchanges[index].wire.len();
        self.sent[index] = length.min(self.sent[index] + size);
        self.unanswered.extend((self.sent[index] < length).then_some(index));
        Some(index)
    }

    /// The exchange whose reply it sends next.
    pub(super) fn answering(&self) -> Option<usize> {
        self.unanswered.front().copied()
    }

    /// Gives at most `size` bytes, which may belong to several replies.
    pub(super) fn send(&mut self, story: &Story, size: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Some(index) = self.answering()
            && bytes.len() < size
        {
            let rest = &story.exchanges[index].wire[self.sent[index]..];
            let length = rest.len().min(size - bytes.len());
            bytes.extend_from_slice(&rest[..length]);
            self.sent[index] += length;
            if length == rest.len() {
                self.unanswered.pop_front();
            }
        }
        bytes
    }

    /// The exchange of the first whole request that is unread, and that request's length.
    fn next_request(&self, story: &Story) -> Option<(usize, usize)> {
        if story.is_socket() && self.requests[0].is_some() {
            let frame = next_frame(&self.unread)?;
            return Some((exchange_named(&String::from_utf8_lossy(&frame.payload))?, frame.length));
        }
        let request = Message::parse(&self.unread).filter(|request| request.is_complete)?;
        let index = if story.is_socket() { 0 } else { exchange_named(&request.text())? };
        Some((index, request.length))
    }
}
