//! A connection's life: from one request to the next, into and out of monitor mode, and to its end.

use std::mem;
use std::time::{Duration, Instant};

use super::http1::{self, Next, Transaction};
use super::http2::{self, Http2};
use super::outbox::Server;
use super::send_buffer::SendBuffer;
use super::{Closing, Command, STALL, Session, State};
use crate::error::ClientFault;
use crate::exchange::ServerEnd;
use crate::wire::http::HeadBuffer;

impl Session {
    pub(super) fn read_client(&mut self, mut input: &[u8], now: Instant) {
        while !input.is_empty() {
            let monitors = self.context.policy.monitors();
            match &mut self.state {
                // These bytes must not overtake those that wait.
                State::Transaction(_) | State::Monitor(_) if !self.pipelined.is_empty() => {
                    return self.pipelined.extend_from_slice(input);
                }
                State::Head(head) if http2::is_preface(head.bytes(), input) => {
                    let mut http2 = Http2::new(&self.context, &mut self.outbox, now);
                    http2.read_client(head.bytes());
                    self.state = State::Http2(http2);
                    self.client_due = None;
                }
                State::Http2(http2) => {
                    http2.read_client(input);
                    return self.follow_up(now);
                }
                State::Head(head) if monitors && head.bytes().is_empty() => {
                    self.state = State::Monitor(Box::default());
                    self.client_due = None;
                }
                State::Head(head) => {
                    let was_empty = head.bytes().is_empty();
                    match http1::read_head(head, &mut input, &self.context, now) {
                        Some(transaction) => self.begin(transaction, &mut input, now),
                        None if was_empty && !head.bytes().is_empty() => {
                            self.client_due = Some(now + STALL)
                        }
                        None => {}
                    }
                }
                State::Transaction(transaction) if transaction.takes_client_bytes() => {
                    self.read_request(&mut input, now);
                }
                State::Transaction(_) => return self.pipelined.extend_from_slice(input),
                // It has no next request at which enforcement could begin.
                State::Monitor(monitor) if !monitors && monitor.has_no_next_request() => {
                    return self.close(Command::ResetClient, now);
                }
                // This request is to be guarded, and so waits until the monitored replies have ended.
                State::Monitor(monitor) if !monitors && monitor.is_between_requests() => {
                    self.pipelined.extend_from_slice(input);
                    return self.follow_up(now);
                }
                State::Monitor(monitor) => {
                    let out = &mut self.outbox.to_server.bytes;
                    monitor.read_client(&self.context, &mut input, out, now);
                    self.outbox.connect();
                    self.follow_up(now);
                }
                State::Closing(closing) => {
                    closing.drain = closing.drain.saturating_sub(input.len() as u64);
                    if closing.drain == 0 {
                        self.close(Command::ResetClient, now);
                    }
                    return;
                }
                State::Closed => return,
            }
        }
    }

    #[inline]
    pub(super) fn read_server(&mut self, mut input: &[u8], now: Instant) {
        match &mut self.state {
            State::Transaction(transaction) if transaction.exchange.awaits_server() => {
                transaction.read_server(&mut input, &mut self.outbox, now);
            }
            State::Monitor(monitor) => {
                self.outbox.to_client.bytes.extend_from_slice(input);
                monitor.read_server(mem::take(&mut input), now);
            }
            State::Http2(http2) => http2.read_server(mem::take(&mut input)),
            _ => {}
        }
        // Nothing was asked, so this connection cannot be trusted with another request.
        if !input.is_empty() {
            self.outbox.reset_server();
        }
        self.follow_up(now);
    }

    pub(super) fn server_ended(&mut self, end: ServerEnd, now: Instant) {
        let was_reused = self.outbox.server == Server::Reused;
        self.outbox.reset_server();
        match &mut self.state {
            State::Transaction(transaction) => transaction.server_ended(end, was_reused, now),
            State::Http2(http2) => http2.server_ended(end),
            State::Monitor(monitor) => {
                let is_orderly = end == ServerEnd::Closed;
                monitor.server_ended(end);
                monitor.close(if is_orderly {
                    Command::FinishClient
                } else {
                    Command::ResetClient
                });
            }
            _ => {}
        }
        self.follow_up(now);
    }

    /// Frames what the exchanges have given, and goes on to the next state if it is time.
    #[inline]
    pub(super) fn follow_up(&mut self, now: Instant) {
        match &mut self.state {
            State::Transaction(transaction) => {
                if let Some(next) = transaction.write(&mut self.outbox, now) {
                    self.go_on(next, now);
                }
            }
            State::Monitor(_) => self.follow_monitor(now),
            State::Http2(http2) => match http2.run(&self.context, &mut self.outbox, now) {
                None => {}
                Some(http2::Next::Close) => self.finish(Command::FinishClient, now),
                Some(http2::Next::NotOffered) => {
                    self.state = State::Head(HeadBuffer::default());
                    self.refuse(ClientFault::Http2, now);
                }
            },
            _ => {}
        }
    }

    /// Answers a request whose head is not whole, or ends the exchange in hand.
    pub(super) fn refuse(&mut self, fault: ClientFault, now: Instant) {
        match &mut self.state {
            State::Head(_) => {
                self.state = State::Transaction(Transaction::refused(&self.context, fault, now));
            }
            State::Transaction(transaction) => transaction.exchange.refuse(fault, now),
            _ => {}
        }
        self.follow_up(now);
    }

    /// Sends what is queued, and then ends the connection.
    pub(super) fn finish(&mut self, then: Command, now: Instant) {
        self.outbox.reset_server();
        self.pipelined = Vec::new();
        self.state = State::Closing(Closing { then: Some(then), drain: DRAIN });
        self.client_due = Some(now + self.context.policy.timeouts.client_idle);
    }

    /// Ends the connection, whatever is queued.
    pub(super) fn close(&mut self, how: Command, now: Instant) {
        self.outbox.reset_server();
        self.outbox.to_client = SendBuffer::default();
        match &mut self.state {
            State::Closed => return,
            State::Monitor(monitor) if how == Command::CloseClient => {
                monitor.close(how);
                return self.follow_monitor(now);
            }
            State::Monitor(monitor) => {
                monitor.end(&mut self.outbox.records, now);
            }
            State::Transaction(transaction) => {
                transaction.exchange.handle_client_end(now);
                transaction.write(&mut self.outbox, now);
                self.outbox.to_client = SendBuffer::default();
            }
            State::Http2(http2) => http2.abandon_streams(&mut self.outbox, now),
            State::Head(_) | State::Closing(_) => {}
        }
        self.state = State::Closed;
        self.client_due = None;
        self.pipelined = Vec::new();
        self.memory.resize(0);
        self.outbox.commands.push_back(how);
    }

    fn begin(&mut self, transaction: Box<Transaction>, input: &mut &[u8], now: Instant) {
        if transaction.expects_continue() && input.is_empty() {
            self.outbox.to_client.bytes.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
        }
        self.state = State::Transaction(transaction);
        self.read_request(input, now);
    }

    fn read_request(&mut self, input: &mut &[u8], now: Instant) {
        let State::Transaction(transaction) = &mut self.state else { return };
        transaction.read_client(input, &mut self.outbox, now);
        if !transaction.is_websocket() {
            self.client_due = transaction.awaits_body().then(|| now + STALL);
            self.server_heard_at = now;
        }
        self.follow_up(now);
    }

    #[cold]
    fn go_on(&mut self, next: Next, now: Instant) {
        match next {
            Next::Forwarded => self.server_heard_at = now,
            Next::Upgraded => self.read_pipelined(now),
            Next::KeepAlive => {
                self.state = State::Head(HeadBuffer::default());
                self.client_due = Some(now + self.context.policy.timeouts.client_idle);
                self.read_pipelined(now);
            }
            Next::Close => self.finish(Command::FinishClient, now),
            Next::Reset => self.finish(Command::ResetClient, now),
        }
    }

    fn follow_monitor(&mut self, now: Instant) {
        let State::Monitor(monitor) = &mut self.state else { return };
        monitor.advance(&mut self.outbox.records, now);
        let is_leaving =
            monitor.is_closing() || (!self.pipelined.is_empty() && monitor.is_between_exchanges());
        if !is_leaving {
            if !self.pipelined.is_empty() && monitor.has_no_next_request() {
                self.close(Command::ResetClient, now);
            }
            return;
        }
        // A worker's findings about a request are worth a short wait.
        if monitor.awaits_worker() && self.client_due.is_none_or(|due| now < due) {
            self.client_due.get_or_insert(now + MONITOR_GRACE);
            return;
        }
        let then = monitor.end(&mut self.outbox.records, now);
        self.state = State::Head(HeadBuffer::default());
        match then {
            Some(Command::CloseClient) => self.close(Command::CloseClient, now),
            Some(then) => self.finish(then, now),
            None => self.go_on(Next::KeepAlive, now),
        }
    }

    fn read_pipelined(&mut self, now: Instant) {
        let pipelined = mem::take(&mut self.pipelined);
        self.read_client(&pipelined, now);
    }
}

const MONITOR_GRACE: Duration = Duration::from_secs(2);
/// How much of a refused request is read, so that its sender gets to see the refusal.
const DRAIN: u64 = 256 << 20;
