//! Scans the fields of each event, and knows when an event is settled.

mod deltas;
mod lists;
mod mirrors;
mod reader;
mod render;
mod unlisted;
mod whole;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::mirrors::Mirrors;
use self::reader::Reader;
use self::unlisted::History;
use super::Terms;
use super::channels::Channels;
use super::growth::Growth;
use super::part::{Part, Stretch};
use super::tooling::Tooling;
use crate::detect::{Detector, Scanner};
use crate::dialect::{Dialect, Effect, Field, Kind, Meaning, Member};
use crate::error::{Breach, Interrupt};
use crate::wire::edits::Edits;

pub(super) struct Inspector {
    channels: Channels,
    growths: FxHashMap<u64, Growth>,
    /// What each unlisted path has brought so far.
    histories: FxHashMap<u64, History>,
    mirrors: Mirrors,
    tooling: Tooling,
    /// Present if a contract, unit or check needs the masked texts.
    reader: Option<Box<Reader>>,
    /// The answer is to be JSON, and must still be after masking.
    answers_json: bool,
    event: u64,
    has_broken_off: bool,
    /// No more events will come, though the last one may be missing.
    pub(super) has_no_more: bool,
    /// For texts that are complete within one field.
    whole: Scanner,
    decoded: Vec<u8>,
    masked: Vec<u8>,
    /// Of the event that is about to leave.
    pub(super) edits: Edits,
    rendered: Vec<u8>,
}

impl Inspector {
    pub(super) fn new(terms: &Terms) -> Self {
        Self {
            tooling: Tooling::new(&terms.profile),
            answers_json: terms.answers_json(),
            mirrors: Mirrors::new(terms),
            reader: terms.has_release().then(|| Box::new(Reader::new(terms))),
            ..Self::for_requests(terms.profile.replies.clone())
        }
    }

    pub(super) fn for_requests(detector: Arc<Detector>) -> Self {
        Self {
            channels: Channels::new(detector),
            growths: FxHashMap::default(),
            histories: FxHashMap::default(),
            mirrors: Mirrors::default(),
            tooling: Tooling::default(),
            reader: None,
            answers_json: false,
            event: 0,
            has_broken_off: false,
            has_no_more: false,
            whole: Scanner::default(),
            decoded: Vec::new(),
            masked: Vec::new(),
            edits: Edits::default(),
            rendered: Vec::new(),
        }
    }

    /// Scans one event of a stream, and appends its parts. An unlisted field that turns out to be
    /// complete is changed to say so.
    pub(super) fn inspect(
        &mut self,
        event: &[u8],
        fields: &mut [Field],
        dialect: &Dialect,
        effect: Option<Effect>,
        parts: &mut Vec<Part>,
    ) -> Result<(), Interrupt> {
        self.event += 1;
        self.tooling.read_names(event, fields);
        let (has_items, mut is_simple) = (dialect.has_items(), true);
        for field in fields.iter_mut() {
            match field.meaning {
                Meaning::Delta(syntax, kind) => {
                    parts.push(self.delta(event, field, (syntax, kind), has_items)?)
                }
                Meaning::Choice => parts.push(Part::Choice { key: field.choice, ends: false }),
                Meaning::Growing => parts.push(self.growing(event, field)?),
                Meaning::Unlisted => {
                    parts.extend(self.unlisted(event, field, dialect.lists_text())?);
                    is_simple = false;
                }
                _ => is_simple = false,
            }
        }
        // Only now is it known which texts this event feeds.
        let has_other_texts = self.channels.channels.len() > 1;
        for field in fields.iter().filter(|_| has_other_texts) {
            if let Meaning::Delta(_, kind) = field.meaning
                && let Some(phase) = kind.phase()
            {
                let choice = self.channels.choice(field.choice)?;
                let choices =
                    if has_items { 0..self.channels.choices.len() } else { choice..choice + 1 };
                choices.for_each(|choice| self.channels.move_on(choice, phase, self.event));
            }
        }
        self.keep_for_reader(fields, has_items, parts);
        if !is_simple {
            self.wholes(event, fields, has_items, parts);
            // Only a delta of a typed dialect can be the first to bring generated tokens.
            let may_begin = !dialect.is_typed || matches!(effect, Some(Effect::Feeds(..)));
            let owner = self.owner_of_mirrors(fields, has_items, may_begin)?;
            self.stream_mirrors(event, fields, owner, parts)?;
            self.ends(fields, parts)?;
        }
        self.verdict()
    }

    /// Scans fields whose texts are all complete, and appends their parts.
    pub(super) fn inspect_document(
        &mut self,
        json: &[u8],
        fields: &[Field],
        parts: &mut Vec<Part>,
    ) -> Result<(), Interrupt> {
        self.tooling.forget_names();
        self.tooling.read_names(json, fields);
        self.keep_for_reader(fields, false, parts);
        self.wholes(json, fields, false, parts);
        self.document_mirrors(json, fields, parts)?;
        self.end_all();
        self.verdict()
    }

    /// The reply has ended, and every text with it.
    pub(super) fn settle(&mut self) -> Result<(), Interrupt> {
        self.end_all();
        self.verdict()?;
        Ok(self.mirrors.require_text(self.channels.has_text())?)
    }

    /// Generation has failed with text in doubt. Later events may not repeat that text either.
    pub(super) fn break_off(&mut self) {
        self.has_broken_off = true;
        self.strip_mirrors();
    }

    /// Something is hidden, as by an earlier layer, so no more mirrors leave.
    pub(super) fn strip_mirrors(&mut self) {
        self.channels.findings.has_masks = true;
    }

    pub(super) fn strips_mirrors(&self) -> bool {
        self.channels.findings.has_masks
    }

    #[inline]
    pub(super) fn is_settled(&self, part: &Part) -> bool {
        match part {
            Part::Delta { stretch, .. } => self.is_past(stretch),
            Part::Replace { .. } | Part::Call | Part::Choice { .. } | Part::Read(_) => true,
            Part::Growing { .. } => self.is_growth_settled(part),
            Part::Unlisted { delta, in_list, .. } => {
                self.is_past(delta) && in_list.as_ref().is_none_or(|list| self.is_past(list))
            }
            // Once they are to be stripped, there is nothing left to learn about them.
            Part::Mirror { .. } | Part::Token { .. } if self.channels.findings.has_masks => true,
            Part::Mirror { reach, .. } => {
                reach.is_none_or(|(choice, reach)| self.channels.has_reached(choice, reach))
            }
            Part::Token { channel, end } => {
                self.channels.channels[*channel].scanner.settled() >= *end
            }
        }
    }

    pub(super) fn matched(&self) -> &[usize] {
        &self.channels.findings.rules
    }

    /// The most text that this part keeps in doubt.
    pub(super) fn doubt(&self, part: &Part) -> usize {
        match *part {
            Part::Delta { stretch: Stretch { channel, .. }, .. }
            | Part::Unlisted { delta: Stretch { channel, .. }, .. }
            | Part::Token { channel, .. }
            | Part::Growing { whole: (channel, _), .. } => self.channels.channels[channel].doubt(),
            _ => 0,
        }
    }

    /// Whether there are choices, and all have ended.
    pub(super) fn has_ended(&self) -> bool {
        !self.channels.choices.is_empty()
            && self.channels.choices.iter().all(|choice| choice.has_ended)
    }

    #[inline]
    pub(super) fn is_cumulative(&self) -> bool {
        !self.growths.is_empty() && self.growths.values().any(Growth::has_grown)
    }

    #[inline]
    fn verdict(&self) -> Result<(), Interrupt> {
        match self.channels.findings.aborts {
            true => Err(Interrupt::Rule),
            false if self.tooling.must_refuse() => Err(Breach::CallMasked.into()),
            false => Ok(()),
        }
    }

    #[inline]
    fn is_past(&self, stretch: &Stretch) -> bool {
        self.channels.channels[stretch.channel].scanner.settled() >= stretch.range.end
    }

    /// Text in a mirror is kept where it is known to be new.
    #[inline]
    fn keep_for_reader(&self, fields: &[Field], has_items: bool, parts: &mut Vec<Part>) {
        if self.reader.is_none() {
            return;
        }
        for field in fields {
            let is_read = match field.meaning {
                Meaning::Delta(..) | Meaning::Growing | Meaning::Unlisted => true,
                Meaning::Whole(..) | Meaning::Member(_) | Meaning::Call { .. } => true,
                Meaning::Finish | Meaning::EndOfPart { .. } => true,
                // An item's id is also that of its call.
                Meaning::Choice => has_items && !field.span.is_empty(),
                _ => false,
            };
            if is_read {
                parts.push(Part::Read(field.clone()));
            }
        }
    }

    fn wholes(&mut self, event: &[u8], fields: &[Field], has_items: bool, parts: &mut Vec<Part>) {
        let hidden = self.hidden_across_fields(event, fields);
        for (index, field) in fields.iter().enumerate() {
            match field.meaning {
                Meaning::Whole(_, kind) => {
                    self.mirrors.note_text(kind, field.span.len());
                    parts.extend(self.whole(event, field, hidden.of(index), has_items));
                }
                Meaning::Argument(..) => parts.extend(self.whole(event, field, &[], has_items)),
                Meaning::Member(Member::ToolName) => parts.push(Part::Call),
                Meaning::Call { .. } => self.mirrors.note_text(Kind::ToolInput, 1),
                _ => {}
            }
        }
    }

    fn ends(&mut self, fields: &[Field], parts: &mut Vec<Part>) -> Result<(), Interrupt> {
        for field in fields {
            if matches!(field.meaning, Meaning::Finish | Meaning::EndOfPart { .. }) {
                let choice = self.channels.choice(field.choice)?;
                self.channels.end(choice);
                parts.push(Part::Choice { key: field.choice, ends: true });
                // The ids of this choice no longer wait.
                self.mirrors.require_text(self.channels.has_text())?;
            }
        }
        Ok(())
    }

    fn end_all(&mut self) {
        (0..self.channels.choices.len()).for_each(|choice| self.channels.end(choice));
    }
}
