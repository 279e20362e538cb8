//! The guard's own events in a stream: its endings, its errors and its signs of life.

use serde_json::json;

use super::Gate;
use super::layer::Layer;
use super::release::Release;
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
        let stream = self.first.body.stream()?;
        let mut progress = self.progress(stream);
        let held = self.layers().filter_map(Layer::release).flat_map(Release::marks);
        for mark in held
            .chain(self.layers().filter_map(|layer| layer.body.stream()).flat_map(Stream::marks))
        {
            if let ProgressMark::Choice { key, .. } = mark
                && progress.unseen.len() < Progress::MAX_CHOICES
                && !progress.open.contains(&key)
                && !progress.unseen.contains(&key)
            {
                progress.unseen.push(key);
            }
        }
        let policy = &self.context().policy;
        let mut events = match interrupt.is_refusal() {
            true => (stream.dialect().filtered)(
                &progress,
                interrupt.speech().or(policy.abort.message.as_deref()),
            ),
            false => vec![(stream.dialect().error)(&progress, &interrupt.message(policy))],
        };
        if offers_rollback {
            let releases = self.layers().filter_map(Layer::release);
            let withdraw =
                releases.map(|release| release.withdrawals(interrupt)).find(|all| !all.is_empty());
            let rollback =
                json!({"type": "streamguard.rollback", "withdraw": withdraw.unwrap_or_default()});
            events.insert(0, Event::typed(rollback));
        }
        Some(events)
    }

    /// The event that makes this dialect's client raise an error.
    pub(crate) fn error(&self, message: &str) -> Option<Event> {
        Some((self.first.body.stream()?.dialect().error)(&self.last().outlet.progress, message))
    }

    /// An event that shows a client that its stream is alive while a tool call is held. Some agents
    /// count only events, and not comments.
    pub(crate) fn heartbeat(&self) -> Option<Event> {
        let stream = self.first.body.stream().filter(|_| self.holds_call())?;
        (stream.dialect().heartbeat)(&self.progress(stream))
    }

    /// How far the client has seen the reply, and what an event of the guard's own may repeat.
    fn progress(&self, stream: &Stream) -> Progress {
        let mut progress = self.last().outlet.progress.clone();
        progress.wants_usage = self.context().wants_usage;
        // Only the last layer's rules have judged all that is repeated from it.
        if self.later.is_empty() || progress.events > 0 {
            progress.first = stream.first().to_vec();
        }
        progress
    }
}
