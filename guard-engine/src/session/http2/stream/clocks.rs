//! How long a stream waits for each of its peers.

use std::time::{Duration, Instant};

use crate::policy::Policy;
use crate::session::STALL;

/// Each is absent while nothing of its kind is awaited.
#[derive(Default)]
pub(super) struct Clocks {
    request_due: Option<Instant>,
    /// This comes with the limit that has set it.
    reply_due: Option<(Instant, Duration)>,
    window_due: Option<Instant>,
}

pub(super) struct Waits {
    pub(super) for_request: bool,
    pub(super) for_reply: bool,
    /// The client takes no more of the reply.
    pub(super) for_window: bool,
}

pub(super) enum Overdue {
    Request,
    Reply(Duration),
    Window,
}

impl Clocks {
    pub(super) fn hear_client(&mut self) {
        self.request_due = None;
    }

    #[inline]
    pub(super) fn hear_server(&mut self) {
        self.reply_due = None;
    }

    /// The client has taken more of the reply.
    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.window_due = None;
    }

    /// Starts and stops each clock, and gives the first deadline.
    #[inline]
    pub(super) fn run(&mut self, waits: Waits, policy: &Policy, now: Instant) -> Option<Instant> {
        let timeouts = &policy.timeouts;
        self.request_due = waits.for_request.then(|| self.request_due.unwrap_or(now + STALL));
        self.window_due =
            waits.for_window.then(|| self.window_due.unwrap_or(now + timeouts.client_idle));
        let limit = timeouts.server_idle.filter(|_| waits.for_reply);
        self.reply_due = limit.map(|limit| self.reply_due.unwrap_or((now + limit, limit)));
        let all = [self.request_due, self.window_due, self.reply_due.map(|(due, _)| due)];
        all.into_iter().flatten().min()
    }

    pub(super) fn overdue(&mut self, now: Instant) -> Option<Overdue> {
        let has_passed = |due: &mut Instant| *due <= now;
        let reply = self.reply_due.take_if(|(due, _)| has_passed(due));
        let request = self.request_due.take_if(has_passed).map(|_| Overdue::Request);
        let window = self.window_due.take_if(has_passed).map(|_| Overdue::Window);
        window.or(request).or(reply.map(|(_, limit)| Overdue::Reply(limit)))
    }
}
