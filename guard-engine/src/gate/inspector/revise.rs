//! Brings an inspector up to a reloaded policy.

use super::Inspector;
use super::reader::Reader;
use crate::detect::Syntax;
use crate::dialect::{Field, FieldKind, Kind, Member};
use crate::gate::findings::Counts;
use crate::gate::outlet::Contexts;
use crate::gate::part::EventPart;
use crate::gate::piece::Key;

/// What the events that wait have missed.
#[derive(Clone, Copy, Default)]
pub(in crate::gate) struct Revision {
    pub(in crate::gate) adds_rules: bool,
    pub(in crate::gate) adds_reader: bool,
}

impl Inspector {
    pub(in crate::gate) fn revise(&mut self, contexts: &Contexts) -> Revision {
        let Some(context) = contexts.later.as_deref() else { return Revision::default() };
        let adds_rules = self.channels.extend(&context.profile.replies);
        let adds_reader = contexts.reads_pieces && self.reader.is_none();
        if adds_rules {
            self.prompt_scan.repeat();
        }
        self.exemptions.revise(&context.profile, &self.channels.detector);
        self.token_echoes.revise(context);
        self.answers_json |= context.answers_json();
        if let Some(reader) = &mut self.reader {
            reader.revise(context);
        } else if adds_reader {
            self.reader = Some(Box::new(Reader::new(context)));
        }
        Revision { adds_rules, adds_reader }
    }

    /// Brings the parts of an event that waits up to date. Its deltas are not fed a second time.
    pub(in crate::gate) fn inspect_again(
        &mut self,
        event: &[u8],
        fields: &mut [Field],
        has_items: bool,
        revision: Revision,
        parts: &mut Vec<EventPart>,
    ) {
        parts.retain(|part| !matches!(part, EventPart::Replace { .. } | EventPart::Call));
        let mut continued = Vec::new();
        for part in parts.iter_mut() {
            if let EventPart::Unlisted { place, matches_alone, .. } = part {
                let text = place.encoding.decode(&event[place.span.clone()], &mut self.decoded);
                self.channels.scan(&mut self.whole, Syntax::Plain, text);
                *matches_alone = self.whole.touches(0..text.len());
                continued.push(place.span.start);
            }
        }
        continued.sort_unstable();
        for field in fields.iter_mut().filter(|field| field.meaning == FieldKind::Unlisted) {
            if continued.binary_search(&field.span.start).is_err() {
                field.meaning = FieldKind::Whole(Syntax::Plain, Kind::Unlisted);
            }
        }
        if revision.adds_reader {
            self.keep_for_reader(fields, has_items, parts);
            let tokens =
                fields.iter().filter(|field| matches!(field.meaning, FieldKind::Token { .. }));
            parts.extend(tokens.cloned().map(EventPart::Read));
        }
        self.exemptions.read_names(event, fields);
        self.whole_counts = Counts::Never;
        self.wholes(event, fields, has_items, parts);
    }

    /// The events that have these parts, and no earlier ones, are about to be previewed again.
    pub(in crate::gate) fn rewind(&mut self, parts: &[EventPart]) {
        for channel in &mut self.channels.channels {
            channel.preview_masker = channel.masker;
        }
        if let Some(reader) = &mut self.reader {
            reader.rewind(parts);
        }
    }

    /// Whether a rule matches anywhere in a JSON text.
    pub(in crate::gate) fn would_mask(&mut self, json: &[u8]) -> bool {
        self.whole.reset(Syntax::Json);
        self.whole.skip_tagging();
        self.whole.push(&self.channels.detector, json, &mut |_| {});
        self.whole.settle(&self.channels.detector, &mut |_| {});
        self.whole.touches(0..json.len())
    }

    /// Notes the calls that an event begins or continues, in case a reload comes before they end.
    #[inline]
    pub(super) fn note_calls(&mut self, event: &[u8], fields: &[Field], has_items: bool) {
        let is_open =
            |field: &&Field| matches!(field.meaning, FieldKind::Call { is_whole: false, .. });
        let mut calls = fields.iter().filter(is_open).peekable();
        if calls.peek().is_none() {
            return;
        }
        let begun = self.begun_calls.get_or_insert_default();
        for call in calls {
            begun.add_key(Key::of_call(call, has_items));
        }
        // An item's id is also that of its call.
        let is_id = |field: &&Field| {
            matches!(
                field.meaning,
                FieldKind::Member(Member::CallId | Member::SpareCallId) | FieldKind::Choice
            )
        };
        for id in fields.iter().filter(is_id).filter(|id| !id.span.is_empty()) {
            begun.add_id(id.encoding.decode(&event[id.span.clone()], &mut self.decoded));
        }
    }
}
