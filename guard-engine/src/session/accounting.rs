//! A session's clocks, its share of the memory budget, and the kernel's ceilings for it.

use std::time::Instant;

use super::driver::SLACK;
use super::{Allowance, Closing, Command, HIGH_WATER, Session, State};
use crate::error::{ClientFault, ServerFault};

impl Session {
    /// Acts on the client's and the server's clock.
    pub(super) fn keep_timeouts(&mut self, now: Instant) {
        // A monitor keeps its own time.
        let is_monitor = matches!(self.state, State::Monitor(_));
        if self.client_due.take_if(|due| *due <= now && !is_monitor).is_some() {
            match &self.state {
                State::Head(head) if !head.bytes().is_empty() => {
                    self.refuse(ClientFault::Stalled, now)
                }
                State::Head(_) if self.outbox.to_client.len() == 0 => {
                    self.finish(Command::FinishClient, now)
                }
                State::Transaction(transaction) if transaction.awaits_body() => {
                    self.refuse(ClientFault::Stalled, now);
                }
                State::Closing(Closing { then: None, .. }) => self.close(Command::CloseClient, now),
                _ => self.close(Command::ResetClient, now),
            }
        }
        if self.server_due().is_some_and(|due| due <= now)
            && let Some(limit) = self.context.policy.timeouts.server_idle
            && let State::Transaction(transaction) = &mut self.state
        {
            transaction.exchange.fail(ServerFault::Silent(limit), now);
        }
        if !self.reads_server() {
            self.server_heard_at = now;
        }
    }

    /// The server's clock stands still while it is paused, or still being sent its request.
    #[inline]
    pub(super) fn server_due(&self) -> Option<Instant> {
        let limit = self.context.policy.timeouts.server_idle?;
        (self.transaction()?.awaits_reply() && self.reads_server())
            .then(|| self.server_heard_at + limit)
    }

    /// The memory of its buffers. Each exchange counts its own.
    #[inline]
    pub(super) fn held(&self) -> usize {
        let in_state = match &self.state {
            State::Head(head) => head.bytes().len(),
            State::Transaction(transaction) => transaction.memory(),
            State::Monitor(monitor) => monitor.memory(),
            State::Http2(http2) => http2.memory(),
            State::Closing(_) => 0,
            State::Closed => return 0,
        };
        in_state + self.pipelined.len() + self.outbox.memory()
    }

    /// Brings the budget, the client's clock and the kernel's ceiling up to date.
    #[inline]
    pub(super) fn update_accounting(&mut self, now: Instant) {
        if !self.memory.try_resize(self.held(), self.context.policy.limits.memory) {
            self.shed(now);
        }
        if self.outbox.to_client.len() >= HIGH_WATER
            && matches!(self.state, State::Transaction(_) | State::Http2(_))
        {
            self.client_due.get_or_insert(now + self.context.policy.timeouts.client_idle);
        }
        self.update_allowance();
    }

    /// The budget is used up, so input that piles up here is refused. Output cannot be, and is
    /// bounded by pausing whoever sends it.
    #[cold]
    fn shed(&mut self, now: Instant) {
        match &mut self.state {
            State::Head(head) if !head.bytes().is_empty() => {
                self.refuse(ClientFault::OutOfMemory, now)
            }
            State::Transaction(transaction) if transaction.memory() >= HIGH_WATER => {
                transaction.exchange.fail(ServerFault::OutOfMemory, now);
            }
            State::Monitor(monitor) if monitor.memory() >= HIGH_WATER => monitor.give_up(now),
            State::Http2(http2) => http2.shed(now),
            _ => {}
        }
        self.follow_up(now);
        self.memory.resize(self.held());
    }

    /// Asks for a new ceiling when the right one has drifted by half the slack.
    #[inline]
    fn update_allowance(&mut self) {
        let policy = &self.context.policy;
        let (request, reply) = match &self.state {
            State::Transaction(transaction) => transaction.exchange.room(),
            State::Monitor(_) => (u64::MAX, u64::MAX),
            State::Head(_) | State::Http2(_) if policy.monitors() => (u64::MAX, u64::MAX),
            State::Http2(http2) => http2.room(policy),
            State::Head(_) => (policy.limits.request, policy.limits.reply),
            State::Closing(closing) => (closing.drain, 0),
            State::Closed => return,
        };
        let right = Allowance {
            request: (self.received + SLACK).saturating_add(request),
            reply: (self.outbox.to_client.total() + SLACK).saturating_add(reply),
        };
        let Allowance { request, reply } = self.allowance;
        if right.request.abs_diff(request).max(right.reply.abs_diff(reply)) > SLACK / 2 {
            self.allowance = right;
            self.outbox.commands.push_back(Command::Allow(right));
        }
    }
}
