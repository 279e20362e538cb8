//! The guard's own events in a stream: its endings, its errors and its signs of life.

use serde_json::json;

use super::Gate;
use super::stream::Stream;
use crate::dialect::{Event, Progress, ProgressMark};
use crate::error::Interrupt;

impl Gate {
    /// The events that tell the client of an interrupt, if the body has a form that can.
    pub(crate) fn ending(
        &self,
        interrupt: &Interrupt,
        offers_rollback: bool,
    ) -> Option<Vec<Event>> {
        let stream = self.body.stream()?;
        let mut progress = self.progress(stream);
        for mark in stream.marks() {
            if let ProgressMark::Choice { key, .. } = mark
                && progress.unseen.len() < Progress::MAX_CHOICES
                && !progress.open.contains(&key)
                && !progress.unseen.contains(&key)
            {
                progress.unseen.push(key);
            }
        }
        let profile = &self.context().profile;
        let mut events = if interrupt.is_refusal() {
            (stream.dialect().filtered)(&progress, interrupt.wording(profile))
        } else {
            vec![(stream.dialect().error)(&progress, &interrupt.message(profile))]
        };
        if offers_rollback {
            let withdraw = self.release.as_ref().map(|release| release.withdrawals(interrupt));
            let rollback =
                json!({"type": "streamguard.rollback", "withdraw": withdraw.unwrap_or_default()});
            events.insert(0, Event::typed(rollback));
        }
        Some(events)
    }

    /// The event that makes this dialect's client raise an error.
    pub(crate) fn error(&self, message: &str) -> Option<Event> {
        Some((self.body.stream()?.dialect().error)(&self.progress, message))
    }

    /// An event that shows a client that its stream is alive while a tool call is held. Some agents
    /// count only events, and not comments.
    pub(crate) fn heartbeat(&self) -> Option<Event> {
        let stream = self.body.stream().filter(|_| self.holds_call())?;
        (stream.dialect().heartbeat)(&self.progress(stream))
    }

    /// How far the client has seen the reply, and what an event of the guard's own may repeat.
    fn progress(&self, stream: &Stream) -> Progress {
        let mut progress = self.progress.clone();
        progress.wants_usage = self.context().wants_usage;
        progress.first = stream.first().to_vec();
        progress
    }
}
