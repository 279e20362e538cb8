//! Applies a reloaded policy, or entities that have been found, to a stream that is under way.

use super::Stream;
use crate::error::Interrupt;
use crate::gate::ReplyContext;
use crate::gate::inspector::Revision;
use crate::gate::outlet::{Contexts, Outlet};
use crate::wire::sse::BOM;

impl Stream {
    /// The events that wait are settled and previewed anew, at the next poll.
    pub(in crate::gate) fn revise(&mut self, contexts: &Contexts) -> Result<(), Interrupt> {
        self.tighten(contexts.latest());
        if let Some(lent) = &mut self.lent {
            lent.is_revised = true;
            // An ending may repeat it, and the new rules have not seen it.
            self.first = None;
            return Ok(());
        }
        let revision = self.inspector.revise(contexts);
        self.queue.rewind();
        if revision.adds_rules || revision.adds_reader {
            self.inspect_queue_again(revision)?;
        }
        self.inspector.rewind(self.queue.parts());
        self.inspector.verdict()
    }

    /// Returns false while a window waits for the model.
    pub(super) fn learn_entities(&mut self, outlet: &mut Outlet<'_>) -> Result<bool, Interrupt> {
        while !self.inspector.awaits_entities() {
            if !self.inspector.learn_entities() {
                return Ok(true);
            }
            outlet.note_new_rules();
            self.inspect_queue_again(Revision { adds_rules: true, adds_reader: false })?;
            self.inspector.verdict()?;
        }
        Ok(false)
    }

    pub(super) fn tighten(&mut self, ReplyContext { policy, profile, .. }: &ReplyContext) {
        self.max_event = self.max_event.min(policy.limits.event);
        self.max_held_text = self.max_held_text.min(policy.limits.held_text);
        self.refuses_unknown |= policy.refuses_unknown_streams() && profile.withholds_replies();
    }

    /// The scanners have caught up with the texts that go on from event to event. Complete strings
    /// belong to no scanner, so the events after the cursor are walked once more for them.
    fn inspect_queue_again(&mut self, revision: Revision) -> Result<(), Interrupt> {
        let mut queue = std::mem::take(&mut self.queue);
        let first = self.first.take();
        let result = queue.revise(|number, event, parts| {
            self.walker.fields.clear();
            self.read(event, number == 0 && event.starts_with(BOM))?;
            let has_items = self.dialect().has_items();
            self.inspector.inspect_again(
                event,
                &mut self.walker.fields,
                has_items,
                revision,
                parts,
            );
            Ok(())
        });
        self.queue = queue;
        // An ending may repeat it, which the new rules must allow too.
        self.first =
            first.map(|json| if self.inspector.would_mask(&json) { Vec::new() } else { json });
        self.next_first = None;
        self.envelope.forget();
        result
    }
}
