//! Finds out what would happen on a connection whose bytes pass untouched.
//!
//! Each request and its reply are also read as usual, by an exchange whose output is dropped. So a
//! would-be refusal does not end the watch on the requests after it.

use std::collections::VecDeque;
use std::time::Instant;

use super::Command;
use super::http1::{self, Transaction};
use super::outbox::Outbox;
use crate::error::ClientFault;
use crate::exchange::{Context, Exchange, Record, ServerEnd};
use crate::wire::http::{self, HeadBuffer};

#[derive(Default)]
pub(super) struct Monitor {
    head: HeadBuffer,
    withheld_head: Vec<u8>,
    /// The oldest comes first. Each stays until both messages are read and its checks have ended.
    transactions: VecDeque<Box<Transaction>>,
    /// The server does not wait for a dry run. What it sends while its request is still being
    /// judged waits here, and so does the end of its connection.
    early_reply: Vec<u8>,
    server_end: Option<ServerEnd>,
    /// Requests can no longer be told apart.
    is_lost: bool,
    /// How the client's connection is to end.
    closing: Option<Command>,
    /// All of this but the records is thrown away.
    outbox: Outbox,
}

impl Monitor {
    /// Moves bytes from `input` to `out`, at most up to the end of one request.
    pub(super) fn read_client(
        &mut self,
        context: &Context,
        input: &mut &[u8],
        out: &mut Vec<u8>,
        now: Instant,
    ) {
        if !self.has_open_request() {
            if self.is_lost {
                return out.extend_from_slice(std::mem::take(input));
            }
            let Some(transaction) = self.read_head(context, input, out, now) else { return };
            self.transactions.push_back(transaction);
        }
        let before = *input;
        if let Some(transaction) = self.transactions.back_mut() {
            transaction.read_client(input, &mut self.outbox, now);
            self.is_lost |= transaction.is_lost();
        }
        out.extend_from_slice(&before[..before.len() - input.len()]);
        self.is_lost |= self.transactions.len() > MAX_PIPELINED;
    }

    pub(super) fn read_server(&mut self, mut input: &[u8], now: Instant) {
        if self.early_reply.is_empty() {
            self.read_replies(&mut input, now);
        }
        self.early_reply.extend_from_slice(input);
    }

    pub(super) fn server_ended(&mut self, end: ServerEnd) {
        self.server_end = Some(end);
    }

    /// A client that has left outranks a server that has.
    pub(super) fn close(&mut self, how: Command) {
        if self.closing != Some(Command::CloseClient) {
            self.closing = Some(how);
        }
    }

    pub(super) fn wake(&mut self, now: Instant) {
        for transaction in &mut self.transactions {
            transaction.wake(&mut self.outbox, now);
        }
    }

    /// Reads what has waited, keeps the records, and throws the rest of the output away.
    pub(super) fn advance(&mut self, records: &mut VecDeque<Box<Record>>, now: Instant) {
        let mut early_reply = std::mem::take(&mut self.early_reply);
        let mut rest = &early_reply[..];
        self.read_replies(&mut rest, now);
        early_reply.drain(..early_reply.len() - rest.len());
        if !early_reply.is_empty() {
            self.early_reply = early_reply;
        }
        for transaction in &mut self.transactions {
            if let Some(end) = self.server_end.filter(|_| self.early_reply.is_empty()) {
                transaction.server_ended(end, false, now);
            }
            // The server has answered before the request was whole, so no reply will be judged.
            if transaction.is_response_read() && transaction.exchange.awaits_server() {
                transaction.exchange.handle_client_end(now);
            }
            self.outbox.connect();
            transaction.write(&mut self.outbox, now);
        }
        self.transactions.retain(|transaction| {
            !(transaction.is_request_read()
                && transaction.is_response_read()
                && transaction.exchange.has_ended())
        });
        records.append(&mut std::mem::take(&mut self.outbox).records);
    }

    /// Ends every exchange. Gives the command that is to end the connection, if there is one.
    pub(super) fn end(
        &mut self,
        records: &mut VecDeque<Box<Record>>,
        now: Instant,
    ) -> Option<Command> {
        for transaction in &mut self.transactions {
            transaction.exchange.handle_client_end(now);
        }
        self.advance(records, now);
        self.closing
    }

    /// There is no memory for what waits, so the exchanges that it waits for are refused.
    pub(super) fn give_up(&mut self, now: Instant) {
        for transaction in &mut self.transactions {
            transaction.exchange.refuse(ClientFault::OutOfMemory, now);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.transactions.iter().filter_map(|transaction| transaction.exchange.deadline()).min()
    }

    pub(super) fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.transactions.iter().map(|transaction| &transaction.exchange)
    }

    /// Whether the client's next byte begins a request.
    pub(super) fn is_between_requests(&self) -> bool {
        self.head.bytes().is_empty() && !self.has_open_request() && !self.is_lost
    }

    /// Whether the server owes no reply either.
    pub(super) fn is_between_exchanges(&self) -> bool {
        self.is_between_requests()
            && self.transactions.iter().all(|transaction| transaction.is_response_read())
    }

    pub(super) fn has_no_next_request(&self) -> bool {
        self.is_lost
            || self.transactions.back().is_some_and(|transaction| transaction.is_websocket())
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub(super) fn awaits_worker(&self) -> bool {
        self.transactions.iter().any(|transaction| transaction.exchange.awaits_worker())
    }

    pub(super) fn memory(&self) -> usize {
        let unfinished = self.transactions.iter().map(|transaction| transaction.memory());
        self.head.bytes().len() + self.early_reply.len() + unfinished.sum::<usize>()
    }

    /// A remote server would not answer to the name that the client has dialled, so for one of
    /// those the head waits until it is whole, and gets that server's name.
    fn read_head(
        &mut self,
        context: &Context,
        input: &mut &[u8],
        out: &mut Vec<u8>,
        now: Instant,
    ) -> Option<Box<Transaction>> {
        let mut context = context.clone();
        context.is_dry_run = true;
        let before = *input;
        let transaction = http1::read_head(&mut self.head, input, &context, now);
        let taken = &before[..before.len() - input.len()];
        match &context.host.remote_server {
            None => out.extend_from_slice(taken),
            Some(authority) => {
                self.withheld_head.extend_from_slice(taken);
                if transaction.is_some() {
                    http::readdress(&std::mem::take(&mut self.withheld_head), authority, out);
                } else if self.head.bytes().is_empty() {
                    // These are blank lines between two requests.
                    self.withheld_head.clear();
                }
            }
        }
        transaction
    }

    fn has_open_request(&self) -> bool {
        self.transactions.back().is_some_and(|transaction| transaction.takes_client_bytes())
    }

    /// Leaves in `input` what must wait for a request to be judged.
    fn read_replies(&mut self, input: &mut &[u8], now: Instant) {
        while !input.is_empty() {
            let next =
                self.transactions.iter_mut().find(|transaction| !transaction.is_response_read());
            let Some(transaction) = next.filter(|transaction| !transaction.is_lost()) else {
                *input = &[];
                return;
            };
            if transaction.exchange.is_screening() && !transaction.is_websocket() {
                return;
            }
            transaction.read_server(input, &mut self.outbox, now);
            self.is_lost |= transaction.is_lost();
        }
    }
}

const MAX_PIPELINED: usize = 64;
