//! Takes scanned events out of a stream: through the release stage's preview, and to the client.

use super::Stream;
use crate::dialect::Effect;
use crate::error::{Interrupt, ServerFault};
use crate::gate::inspector::{Inspector, Pass};
use crate::gate::outlet::Outlet;
use crate::gate::part::EventPart;
use crate::gate::queue::Queued;
use crate::gate::release::Earlier;
use crate::wire::frames::Framing;

/// The bytes that are in doubt when an event joins the queue.
pub(super) struct Waiting {
    text: usize,
    earlier_events: usize,
}

impl Stream {
    /// Sends the event that has just been scanned, or queues it, and all that it has settled.
    #[inline]
    pub(super) fn admit(
        &mut self,
        event: &[u8],
        effect: Option<Effect>,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        let number = self.number(event, effect)?;
        let is_ready = !self.inspector.awaits_prompt_scan() && !self.inspector.seeks_entities();
        let is_direct = is_ready && !outlet.has_release();
        if is_direct && !self.queue.is_empty() {
            self.poll(outlet)?;
        }
        // Most events have nothing to wait for, and are spared the copy into the queue.
        let is_next = is_ready
            && self.queue.is_empty()
            && self.inspector.are_settled(&self.parts)
            && !outlet.is_judging();
        let in_hand = Queued { number, bytes: event, parts: &self.parts, effect };
        if is_next && !is_direct {
            let has_items = self.dialect().has_items();
            preview(&mut self.inspector, &in_hand, has_items, 0, outlet)?;
        }
        if is_next && number < outlet.barrier()? {
            send(&mut self.inspector, &in_hand, self.framing, outlet)?;
            self.parts.clear();
            outlet.note_released(self.next_number);
            return Ok(());
        }
        let waiting = self.enqueue(number, event, effect);
        if is_next {
            self.queue.advance();
        }
        if !is_direct {
            self.poll(outlet)?;
        }
        self.check_waiting(waiting)
    }

    /// Counts the event that has just been scanned, and gives its number.
    #[inline]
    pub(super) fn number(
        &mut self,
        event: &[u8],
        effect: Option<Effect>,
    ) -> Result<u64, Interrupt> {
        self.repeated += self.repeated_by(event);
        self.last_length = event.len();
        self.count_replies(effect)?;
        self.next_number += 1;
        Ok(self.next_number - 1)
    }

    /// How much of this event only repeats the last one.
    #[inline]
    pub(super) fn repeated_by(&self, event: &[u8]) -> u64 {
        if self.inspector.is_cumulative() { self.last_length.min(event.len()) as u64 } else { 0 }
    }

    #[inline]
    pub(super) fn enqueue(&mut self, number: u64, event: &[u8], effect: Option<Effect>) -> Waiting {
        let text = self.parts.iter().map(|part| self.inspector.pending(part)).max().unwrap_or(0);
        let earlier_events = self.queue.unpreviewed_size();
        self.queue.push(number, event, &mut self.parts, effect);
        Waiting { text, earlier_events }
    }

    #[inline]
    pub(super) fn check_waiting(&self, waiting: Waiting) -> Result<(), Interrupt> {
        if self.queue.unpreviewed() > 0 && waiting.text > self.max_held_text {
            return Err(ServerFault::HeldTooMuch(self.max_held_text).into());
        }
        if self.queue.unpreviewed() > 1 {
            self.check_size(waiting.earlier_events)?;
        }
        Ok(())
    }

    /// Previews each event that is settled, and sends each that the release stage lets go.
    pub(in crate::gate) fn poll(&mut self, outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        if self.lent.is_some() {
            return self.poll_worker(outlet);
        }
        if self.inspector.awaits_prompt_scan() {
            self.inspector.poll_prompt_scan(&outlet.contexts.first.spawner())?;
        }
        if self.inspector.seeks_entities() && !self.learn_entities(outlet)? {
            return self.send_released(outlet);
        }
        if outlet.is_judging() {
            self.send_released(outlet)?;
        }
        let mut has_sent = false;
        // What precedes an event that fails must have had its chance to leave.
        while !outlet.is_judging() && self.preview_next(outlet)? {
            self.send_released(outlet)?;
            has_sent = true;
        }
        if self.is_finished && !outlet.is_judging() {
            // Without its last event, a stream may have been cut in the middle of a secret.
            if self.queue.unpreviewed() > 0 {
                return Err(ServerFault::Died.into());
            }
            outlet.end()?;
        }
        if (self.is_finished || !has_sent) && !outlet.is_judging() {
            self.send_released(outlet)?;
        }
        Ok(())
    }

    fn count_replies(&mut self, effect: Option<Effect>) -> Result<(), Interrupt> {
        match effect {
            Some(Effect::BeginsReply) => self.open_replies = self.open_replies.saturating_add(1),
            Some(Effect::EndsReply) => {
                self.open_replies = self.open_replies.saturating_sub(1);
                if self.open_replies == 0 {
                    self.inspector.settle()?;
                    self.has_ended = true;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns false if no event is ready for its preview.
    #[inline]
    fn preview_next(&mut self, outlet: &mut Outlet<'_>) -> Result<bool, Interrupt> {
        let next = self.queue.next_to_preview();
        let Some(event) = next.filter(|event| self.inspector.are_settled(event.parts)) else {
            return Ok(false);
        };
        if outlet.has_release() {
            let lookahead = self.queue.lookahead();
            let has_items = self.dialect().has_items();
            if preview(&mut self.inspector, &event, has_items, lookahead, outlet)?
                == Earlier::NeverLeave
            {
                self.queue.discard_previewed();
            }
        }
        self.queue.advance();
        if self.queue.previewed() > 1
            && self.backlog() > self.max_event
            && !outlet.holds_on_purpose()
        {
            // The end of a long call may have let all of it go.
            self.send_released(outlet)?;
            if self.queue.previewed() > 1 {
                self.check_size(self.backlog())?;
            }
        }
        Ok(true)
    }

    #[inline]
    fn send_released(&mut self, outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        let barrier = outlet.barrier()?;
        if self.inspector.awaits_prompt_scan() {
            return Ok(());
        }
        while let Some(event) = self.queue.front().filter(|event| event.number < barrier) {
            send(&mut self.inspector, &event, self.framing, outlet)?;
            self.queue.pop();
        }
        outlet.note_released(self.queue.first_number().unwrap_or(self.next_number));
        Ok(())
    }
}

#[inline]
fn preview(
    inspector: &mut Inspector,
    event: &Queued<'_, EventPart>,
    has_items: bool,
    lookahead: u64,
    outlet: &mut Outlet<'_>,
) -> Result<Earlier, Interrupt> {
    inspector.edit(event.bytes, event.parts, Pass::Preview)?;
    inspector.read(event.bytes, event.parts, has_items, lookahead);
    outlet.preview(event.number, event.effect, inspector.pieces())
}

#[inline]
fn send(
    inspector: &mut Inspector,
    event: &Queued<'_, EventPart>,
    framing: Framing,
    outlet: &mut Outlet<'_>,
) -> Result<(), Interrupt> {
    inspector.edit(event.bytes, event.parts, Pass::Render)?;
    outlet.send_event(event, inspector.render(event.bytes), framing)
}
