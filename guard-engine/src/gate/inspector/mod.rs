//! Scans the fields of each event, and knows when an event is settled.

mod render;
mod whole;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Terms;
use super::channels::Channels;
use super::growth::Growth;
use super::part::{Part, Place};
use super::tooling::Tooling;
use crate::detect::{Detector, Scanner, Syntax};
use crate::dialect::{Field, Meaning, Phase, mix};
use crate::error::{Breach, Interrupt, ServerFault};

pub(super) struct Inspector {
    channels: Channels,
    growths: FxHashMap<u64, Growth>,
    /// Of cumulative mirrors, how many tokens have been seen.
    mirrored: FxHashMap<u64, usize>,
    tooling: Tooling,
    /// The answer is to be JSON, and must still be after masking.
    answers_json: bool,
    stop_length: usize,
    event: u64,
    has_broken_off: bool,
    /// For texts that are complete within one field.
    whole: Scanner,
    decoded: Vec<u8>,
    masked: Vec<u8>,
    rendered: Vec<u8>,
}

impl Inspector {
    pub(super) fn new(terms: &Terms) -> Self {
        Self {
            tooling: Tooling::new(&terms.profile),
            answers_json: terms.answers_json(),
            stop_length: terms.stop_length,
            ..Self::for_requests(terms.profile.replies.clone())
        }
    }

    pub(super) fn for_requests(detector: Arc<Detector>) -> Self {
        Self {
            tooling: Tooling::default(),
            answers_json: false,
            channels: Channels::new(detector),
            growths: FxHashMap::default(),
            mirrored: FxHashMap::default(),
            stop_length: 0,
            event: 0,
            has_broken_off: false,
            whole: Scanner::default(),
            decoded: Vec::new(),
            masked: Vec::new(),
            rendered: Vec::new(),
        }
    }

    /// Scans one event of a stream, and appends its parts. With `has_items`, all choices are parts
    /// of one answer, and move on together.
    pub(super) fn inspect(
        &mut self,
        event: &[u8],
        fields: &[Field],
        has_items: bool,
        parts: &mut Vec<Part>,
    ) -> Result<(), Interrupt> {
        self.event += 1;
        self.tooling.read_names(event, fields);
        for field in fields {
            match field.meaning {
                Meaning::Whole(syntax) | Meaning::Argument(syntax, _) => {
                    parts.extend(self.whole(event, field, syntax, has_items));
                }
                Meaning::Delta(syntax, phase) => {
                    parts.push(self.delta(event, field, (syntax, phase), has_items)?);
                }
                Meaning::ToolName => parts.push(Part::Call),
                Meaning::Growing => parts.push(self.growing(event, field)?),
                Meaning::Choice => parts.push(Part::Choice { key: field.choice, ends: false }),
                _ => {}
            }
        }
        // Only now is it known which texts this event feeds.
        let mut known_tokens = 0;
        for field in fields {
            match field.meaning {
                Meaning::Delta(_, Some(phase)) => {
                    let choice = self.channels.choice(field.choice)?;
                    let choices =
                        if has_items { 0..self.channels.choices.len() } else { choice..choice + 1 };
                    choices.for_each(|choice| self.channels.move_on(choice, phase, self.event));
                }
                Meaning::Mirror { tokens } => {
                    known_tokens = self.known_tokens(field, tokens);
                    parts.push(self.mirror(field, tokens - known_tokens)?);
                }
                Meaning::Token { place } if place >= known_tokens => {
                    parts.push(self.token(event, field)?)
                }
                _ => {}
            }
        }
        for field in fields.iter().filter(|field| field.meaning == Meaning::Finish) {
            let choice = self.channels.choice(field.choice)?;
            self.channels.end(choice);
            parts.push(Part::Choice { key: field.choice, ends: true });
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
        for field in fields {
            match field.meaning {
                Meaning::Whole(syntax) | Meaning::Argument(syntax, _) => {
                    parts.extend(self.whole(json, field, syntax, false));
                }
                Meaning::Mirror { .. } => {
                    self.settle()?;
                    self.channels.clear();
                    parts.push(Part::Mirror { span: field.span.clone(), choice: 0, reach: None });
                }
                Meaning::Token { .. } => drop(self.token(json, field)?),
                _ => {}
            }
        }
        self.settle()
    }

    /// The reply has ended, and every text with it.
    pub(super) fn settle(&mut self) -> Result<(), Interrupt> {
        (0..self.channels.choices.len()).for_each(|choice| self.channels.end(choice));
        self.verdict()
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

    pub(super) fn is_settled(&self, part: &Part) -> bool {
        let is_past =
            |channel: usize, end| self.channels.channels[channel].scanner.settled() >= end;
        match part {
            Part::Delta { channel, range, .. } => is_past(*channel, range.end),
            Part::Growing { key, epoch, whole, delta, .. } => {
                let growth = self.cumulative(*key, *epoch);
                growth.is_none_or(|_| is_past(whole.0, whole.1))
                    && (growth.is_some_and(Growth::is_certain)
                        || delta
                            .as_ref()
                            .is_none_or(|(channel, range)| is_past(*channel, range.end)))
            }
            // Once they are to be stripped, there is nothing left to learn about them.
            Part::Mirror { .. } | Part::Token { .. } if self.channels.findings.has_masks => true,
            Part::Mirror { choice, reach, .. } => {
                reach.is_none_or(|reach| self.channels.has_reached(*choice, reach))
            }
            Part::Token { channel, end } => is_past(*channel, *end),
            Part::Replace { .. } | Part::Call | Part::Choice { .. } => true,
        }
    }

    pub(super) fn matched(&self) -> &[usize] {
        &self.channels.findings.rules
    }

    /// The most text that this part keeps in doubt.
    pub(super) fn doubt(&self, part: &Part) -> usize {
        match *part {
            Part::Delta { channel, .. }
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

    pub(super) fn is_cumulative(&self) -> bool {
        self.growths.values().any(Growth::has_grown)
    }

    #[inline]
    fn verdict(&self) -> Result<(), Interrupt> {
        match self.channels.findings.aborts {
            true => Err(Interrupt::Rule),
            false if self.tooling.must_refuse() => Err(Breach::CallMasked.into()),
            false => Ok(()),
        }
    }

    fn delta(
        &mut self,
        event: &[u8],
        field: &Field,
        (syntax, phase): (Syntax, Option<Phase>),
        has_items: bool,
    ) -> Result<Part, ServerFault> {
        let text = field.spelling.decode(&event[field.span.clone()], &mut self.decoded);
        let syntax =
            if self.answers_json && phase == Some(Phase::Answer) { Syntax::Json } else { syntax };
        let choice = self.channels.choice(field.choice)?;
        let channel = self.channels.channel(choice, field.channel, syntax)?;
        let own = &mut self.channels.channels[channel];
        own.phase = phase;
        if phase == Some(Phase::ToolInput) && own.scanner.len() == 0 {
            own.scanner.exempt(self.tooling.exempt(field, has_items));
        }
        self.channels.grow(choice, text.len(), self.event);
        Ok(Part::Delta {
            place: Place::of(field),
            channel,
            range: self.channels.feed(channel, text, self.event),
        })
    }

    fn growing(&mut self, event: &[u8], field: &Field) -> Result<Part, ServerFault> {
        let text = field.spelling.decode(&event[field.span.clone()], &mut self.decoded);
        let choice = self.channels.choice(field.choice)?;
        let syntax = if self.answers_json { Syntax::Json } else { Syntax::Plain };
        let whole = self.channels.channel(choice, field.channel, syntax)?;
        let deltas = self.channels.channel(choice, mix(field.channel, 1), syntax)?;
        let growth = self.growths.entry(field.channel).or_default();
        let known = growth.len();
        let reading = growth.read(text)?;

        let new = if growth.has_grown() { text.len().saturating_sub(known) } else { text.len() };
        self.channels.grow(choice, new, self.event);
        if !growth.is_repeating() {
            self.channels.channels[whole].scanner.reset(syntax);
        } else if growth.is_certain() {
            self.channels.channels[deltas].scanner.reset(syntax);
        }
        if let Some(repeats) = reading.repeats {
            self.channels.feed(whole, &text[repeats..], self.event);
        }
        let delta =
            reading.as_delta.then(|| (deltas, self.channels.feed(deltas, text, self.event)));
        let (place, key, epoch) = (Place::of(field), field.channel, growth.epoch);
        Ok(Part::Growing { place, key, epoch, whole: (whole, text.len()), delta })
    }

    /// The state of a text, if an event of this epoch is to be read as cumulative.
    fn cumulative(&self, key: u64, epoch: u32) -> Option<&Growth> {
        self.growths.get(&key).filter(|growth| growth.epoch == epoch && growth.is_repeating())
    }

    /// How many of a mirror's tokens earlier events have had.
    fn known_tokens(&mut self, field: &Field, tokens: usize) -> usize {
        if self.growths.is_empty() {
            return 0;
        }
        let before = self.mirrored.insert(field.channel, tokens).unwrap_or(0);
        if self.is_cumulative() && tokens > before { before } else { 0 }
    }

    fn mirror(&mut self, field: &Field, tokens: usize) -> Result<Part, ServerFault> {
        let choice = self.channels.choice(field.choice)?;
        let waits = tokens > 0 && self.channels.detector.withholds();
        let reach =
            waits.then(|| self.channels.reach(choice, tokens, self.stop_length, self.event));
        Ok(Part::Mirror { span: field.span.clone(), choice, reach })
    }

    fn token(&mut self, event: &[u8], field: &Field) -> Result<Part, ServerFault> {
        let text = field.spelling.decode(&event[field.span.clone()], &mut self.decoded);
        let choice = self.channels.choice(field.choice)?;
        let channel = self.channels.channel(choice, field.channel, Syntax::Plain)?;
        self.channels.channels[channel].is_mirror = true;
        let end = self.channels.feed(channel, text, self.event).end;
        self.channels.channels[channel].scanner.forget_before(end);
        Ok(Part::Token { channel, end })
    }
}
