//! Feeds the texts that go on from event to event.

use super::Inspector;
use crate::detect::Syntax;
use crate::dialect::{Encoding, Field, Kind, mix};
use crate::error::ServerFault;
use crate::gate::cumulative::CumulativeDetector;
use crate::gate::part::{EventPart, FieldSpan};

impl Inspector {
    #[inline]
    pub(super) fn delta(
        &mut self,
        event: &[u8],
        field: &Field,
        (syntax, kind): (Syntax, Kind),
        has_items: bool,
    ) -> Result<EventPart, ServerFault> {
        let syntax = if self.answers_json && kind == Kind::Answer { Syntax::Json } else { syntax };
        let choice = self.channels.choice(field.choice)?;
        let number = self.channels.channel(choice, field.channel, syntax, kind)?;
        // Outside JSON, a value with a line break would end its event.
        if self.restores && field.encoding != Encoding::Raw {
            self.add_restorer(number, field);
        }
        let text = field.encoding.decode(&event[field.span.clone()], &mut self.decoded);
        let scanner = &mut self.channels.channels[number].scanner;
        match kind {
            Kind::ToolInput if scanner.len() == 0 => {
                scanner.exempt(self.exemptions.exempt(field, has_items))
            }
            // Segments are cut between words, and some servers trim them.
            Kind::Segment if scanner.len() > 0 && text.first() != Some(&b' ') => {
                self.channels.feed(number, b" ", self.event);
            }
            _ => {}
        }
        self.channels.grow(choice, text.len(), self.event);
        let stretch = self.channels.feed(number, text, self.event);
        Ok(EventPart::Delta { place: FieldSpan::of(field), stretch })
    }

    pub(super) fn growing(
        &mut self,
        event: &[u8],
        field: &Field,
    ) -> Result<EventPart, ServerFault> {
        let choice = self.channels.choice(field.choice)?;
        let syntax = if self.answers_json { Syntax::Json } else { Syntax::Plain };
        let whole = self.channels.channel(choice, field.channel, syntax, Kind::Answer)?;
        let deltas = self.channels.channel(choice, mix(field.channel, 1), syntax, Kind::Answer)?;
        if self.restores {
            self.add_restorer(deltas, field);
        }
        let text = field.encoding.decode(&event[field.span.clone()], &mut self.decoded);
        let cumulative = self.cumulative_texts.entry(field.channel).or_default();
        let known = cumulative.len();
        let reading = cumulative.read(text)?;

        let new =
            if cumulative.has_grown() { text.len().saturating_sub(known) } else { text.len() };
        let had_ended = self.channels.choices[choice].has_ended;
        self.channels.grow(choice, new, self.event);
        self.channels.copied += if cumulative.is_repeating() { 2 * new } else { 0 };
        self.channels.channels[whole].is_counted =
            cumulative.has_grown() && cumulative.is_repeating();
        self.channels.channels[deltas].is_counted = !self.channels.channels[whole].is_counted;
        if !cumulative.is_repeating() {
            // Events that wait for the release stage need the masks that a reset would drop.
            if had_ended
                && self.reader.is_some()
                && self.channels.channels[whole].scanner.touches(0..known)
            {
                return Err(ServerFault::Rewritten);
            }
            self.channels.channels[whole].scanner.reset(syntax);
        } else if cumulative.is_certain() {
            self.channels.channels[deltas].scanner.abandon();
        }
        if let Some(repeats) = reading.repeats {
            self.channels.feed(whole, &text[repeats..], self.event);
        }
        Ok(EventPart::Growing {
            place: FieldSpan::of(field),
            choice: choice as u32,
            key: field.channel,
            epoch: cumulative.epoch,
            whole: (whole, text.len()),
            delta: reading.as_delta.then(|| self.channels.feed(deltas, text, self.event)),
        })
    }

    pub(super) fn is_cumulative_settled(&self, part: &EventPart) -> bool {
        let EventPart::Growing { choice, key, epoch, whole: (whole, length), delta, .. } = part
        else {
            return true;
        };
        let is_delta_past = delta.as_ref().is_none_or(|delta| self.is_past(delta));
        let is_whole_past = self.channels.channels[*whole].scanner.settled() >= *length;
        let cumulative = self.cumulative(*key, *epoch);
        if cumulative.is_some_and(CumulativeDetector::is_certain) {
            return is_whole_past;
        }
        // Masking can serve both readings, but a check has to be given one.
        let is_ambiguous = self.reader.is_some()
            && !self.has_no_more
            && !self.channels.choices[*choice as usize].has_ended
            && self
                .cumulative_texts
                .get(key)
                .is_some_and(|cumulative| cumulative.cumulative_epoch(*epoch).is_some());
        is_delta_past && (is_whole_past || cumulative.is_none()) && !is_ambiguous
    }

    /// The state of a text, if an event of this epoch is to be read as cumulative.
    pub(super) fn cumulative(&self, key: u64, epoch: u32) -> Option<&CumulativeDetector> {
        self.cumulative_texts
            .get(&key)
            .filter(|cumulative| cumulative.epoch == epoch && cumulative.is_repeating())
    }
}
