//! Mirrors spell a text in another form, such as token ids. They wait for the text, and are
//! emptied once any of it is masked.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Inspector;
use crate::detect::Syntax;
use crate::dialect::{Field, Kind, Meaning, Source, Spelling};
use crate::error::{Interrupt, ServerFault};
use crate::gate::part::{Part, Place};
use crate::gate::{SentPrompt, Terms};

#[derive(Default)]
pub(super) struct Mirrors {
    stop_length: usize,
    must_wait: bool,
    /// Of cumulative mirrors, how many tokens have been seen.
    seen: FxHashMap<u64, usize>,
    /// Until it has been scanned.
    prompt: Option<Arc<SentPrompt>>,
    prompt_has_finding: bool,
    /// Until the reply has shown a text, if ids alone are refused.
    tally: Option<Box<Tally>>,
}

/// The ids of a reply that has no text so far.
#[derive(Default)]
struct Tally {
    by_channel: FxHashMap<u64, usize>,
    /// The most at any one path.
    listed: usize,
    unlisted: usize,
    /// Bytes of text at unlisted paths.
    prose: usize,
}

impl Mirrors {
    pub(super) fn new(terms: &Terms) -> Self {
        let must_wait = terms.profile.withholds_replies();
        Self {
            stop_length: terms.stop_length,
            must_wait,
            prompt: Some(terms.sent_prompt.clone()),
            tally: (must_wait && terms.refuses_ids_alone()).then(Box::default),
            ..Self::default()
        }
    }

    pub(super) fn note_text(&mut self, kind: Kind, length: usize) {
        match (&mut self.tally, kind) {
            (Some(tally), Kind::Unlisted) => tally.prose += length,
            (_, Kind::ToolName) => {}
            (tally, _) if kind.is_generated() => *tally = None,
            _ => {}
        }
    }

    /// Fails if the reply has ids and no text. An empty reply has the ids of its end, or of a short
    /// stop string.
    pub(super) fn require_text(&self, has_streamed_text: bool) -> Result<(), ServerFault> {
        let Some(tally) = self.tally.as_ref().filter(|_| !has_streamed_text) else { return Ok(()) };
        // Unlisted ids may go with an unlisted text, which is then no shorter than they are.
        if tally.listed > self.stop_length.clamp(1, 4) || tally.unlisted > tally.prose.max(2) {
            return Err(ServerFault::IdsWithoutText);
        }
        Ok(())
    }

    fn count(&mut self, event: &[u8], field: &Field, tokens: usize, source: Source) {
        let Some(tally) = &mut self.tally else { return };
        let is_string =
            field.spelling == Spelling::Raw && event.get(field.span.start) == Some(&b'"');
        let (most, tokens) = match source {
            Source::Prompt | Source::Fractions => return,
            // One string may hold any number of them.
            Source::Reply if is_string => (&mut tally.listed, 2 * tokens),
            Source::Reply if has_only_fractions(&event[field.span.clone()]) => return,
            Source::Reply => (&mut tally.listed, tokens),
            Source::Integers => (&mut tally.unlisted, tokens),
            Source::Packed => {
                tally.prose = tally.prose.saturating_sub(field.span.len());
                (&mut tally.unlisted, tokens)
            }
        };
        // A peer must not be able to fill the map.
        let key = if tally.by_channel.len() < 1024 { field.channel } else { 0 };
        let total = tally.by_channel.entry(key).or_default();
        *total = if key == 0 { tokens.max(*total) } else { *total + tokens };
        *most = (*most).max(*total);
    }
}

impl Inspector {
    /// The choice whose text a mirror waits for, if it lies in none or in choice 0. There is none
    /// before anything can have been generated.
    pub(super) fn owner_of_mirrors(
        &mut self,
        fields: &[Field],
        has_items: bool,
        may_begin: bool,
    ) -> Result<Option<usize>, ServerFault> {
        if !fields.iter().any(|field| matches!(field.meaning, Meaning::Mirror { .. })) {
            return Ok(None);
        }
        let named = fields.iter().filter(|field| field.meaning == Meaning::Choice);
        match named.map(|field| field.choice).min() {
            Some(choice) => self.channels.choice(choice).map(Some),
            None if has_items && self.channels.has_text() => Ok(self.channels.latest_choice()),
            None if may_begin => self.channels.choice(0).map(Some),
            None => Ok(None),
        }
    }

    pub(super) fn stream_mirrors(
        &mut self,
        event: &[u8],
        fields: &[Field],
        owner: Option<usize>,
        parts: &mut Vec<Part>,
    ) -> Result<(), ServerFault> {
        let mut known_tokens = 0;
        for field in fields {
            match field.meaning {
                Meaning::Mirror { source: Source::Packed, .. } if self.is_in_prose(field) => {
                    known_tokens = 0
                }
                Meaning::Mirror { tokens, source } => {
                    known_tokens = self.known_tokens(field, tokens);
                    let tokens = tokens - known_tokens;
                    let choice = match field.choice {
                        0 => owner,
                        choice => Some(self.channels.choice(choice)?),
                    };
                    let stop_length = self.mirrors.stop_length;
                    let reach =
                        choice.filter(|_| tokens > 0 && self.mirrors.must_wait).map(|choice| {
                            (choice, self.channels.reach(choice, tokens, stop_length, self.event))
                        });
                    self.mirrors.count(event, field, tokens, source);
                    let shows_prompt = self.shows_prompt(field);
                    parts.push(Part::Mirror { place: Place::of(field), reach, shows_prompt });
                }
                Meaning::Token { place, .. } if place >= known_tokens => {
                    let part = self.token(event, field, parts)?;
                    parts.push(part);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn document_mirrors(
        &mut self,
        json: &[u8],
        fields: &[Field],
        parts: &mut Vec<Part>,
    ) -> Result<(), Interrupt> {
        for field in fields {
            match field.meaning {
                Meaning::Mirror { tokens, source } => {
                    if !self.channels.channels.is_empty() {
                        self.end_all();
                        self.channels.clear();
                    }
                    self.mirrors.count(json, field, tokens, source);
                    let (place, shows_prompt) = (Place::of(field), self.shows_prompt(field));
                    parts.push(Part::Mirror { place, reach: None, shows_prompt });
                }
                Meaning::Token { .. } => drop(self.token(json, field, parts)?),
                _ => {}
            }
        }
        Ok(())
    }

    fn is_in_prose(&self, field: &Field) -> bool {
        self.histories.get(&field.channel).is_some_and(|history| history.has_prose)
    }

    /// The prompt is scanned only if a reply has something that could spell it.
    fn shows_prompt(&mut self, field: &Field) -> bool {
        let could_spell_it = match field.meaning {
            Meaning::Mirror { source: Source::Reply, .. } => false,
            Meaning::Mirror { source: Source::Prompt, .. } => field.span.len() > "[]".len(),
            Meaning::Mirror { tokens, .. } => tokens > 1 || field.span.len() > LONGEST_ID,
            _ => false,
        };
        if could_spell_it && let Some(prompt) = self.mirrors.prompt.take() {
            self.mirrors.prompt_has_finding = prompt.has_finding(&self.channels.detector);
        }
        could_spell_it && self.mirrors.prompt_has_finding
    }

    /// How many of a mirror's tokens earlier events have had.
    fn known_tokens(&mut self, field: &Field, tokens: usize) -> usize {
        if self.growths.is_empty() || self.mirrors.seen.len() > MOST_MIRRORS {
            return 0;
        }
        let before = self.mirrors.seen.insert(field.channel, tokens).unwrap_or(0);
        if self.is_cumulative() && tokens > before { before } else { 0 }
    }

    fn token(
        &mut self,
        event: &[u8],
        field: &Field,
        parts: &mut Vec<Part>,
    ) -> Result<Part, ServerFault> {
        parts.extend(self.reader.is_some().then(|| Part::Read(field.clone())));
        let text = field.spelling.decode(&event[field.span.clone()], &mut self.decoded);
        let choice = self.channels.choice(field.choice)?;
        let channel = self.channels.channel(choice, field.channel, Syntax::Plain, Kind::Tokens)?;
        let end = self.channels.feed(channel, text, self.event).range.end;
        self.channels.channels[channel].scanner.forget_before(end);
        Ok(Part::Token { channel, end })
    }
}

/// Such as a classifier's probabilities, under a name that a dialect has for tokens.
fn has_only_fractions(json: &[u8]) -> bool {
    let mut numbers =
        json.split(|byte| b"[], \t\r\n".contains(byte)).filter(|word| !word.is_empty());
    json.starts_with(b"[")
        && numbers.all(|word| word.strip_prefix(b"-").unwrap_or(word).starts_with(b"0."))
}

/// A packed string of up to this length is more likely an id than a prompt.
const LONGEST_ID: usize = 66;
const MOST_MIRRORS: usize = 16_384;
