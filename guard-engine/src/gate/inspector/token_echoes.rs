//! Token echoes spell a text in another form, such as token ids. They wait for the text, and are
//! emptied once any of it is masked.

use rustc_hash::FxHashMap;

use super::Inspector;
use crate::detect::Syntax;
use crate::dialect::{Encoding, Field, FieldKind, Kind, Source};
use crate::error::{Interrupt, ServerFault};
use crate::gate::ReplyContext;
use crate::gate::part::{EventPart, FieldSpan};

#[derive(Default)]
pub(super) struct TokenEchoes {
    stop_length: usize,
    must_wait: bool,
    /// How many tokens each cumulative token echo has had.
    seen: FxHashMap<u64, usize>,
    refuses_ids_alone: bool,
    /// It is kept until the reply has shown a text, if ids alone are refused.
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

impl TokenEchoes {
    pub(super) fn new(context: &ReplyContext) -> Self {
        let mut echoes = Self::default();
        echoes.revise(context);
        echoes
    }

    /// What either policy asks for applies.
    pub(super) fn revise(&mut self, context: &ReplyContext) {
        let withholds = context.profile.withholds_replies();
        self.stop_length = self.stop_length.max(context.stop_length);
        self.must_wait |= withholds;
        if withholds && context.refuses_ids_alone() && !self.refuses_ids_alone {
            self.refuses_ids_alone = true;
            self.tally = Some(Box::default());
        }
    }

    pub(super) fn stop_counting(&mut self) {
        self.tally = None;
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
            field.encoding == Encoding::Raw && event.get(field.span.start) == Some(&b'"');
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
    /// The choice whose text a token echo waits for, if it lies in none or in choice 0. There is none
    /// before anything can have been generated.
    pub(super) fn owner_of_token_echoes(
        &mut self,
        fields: &[Field],
        has_items: bool,
        may_begin: bool,
    ) -> Result<Option<usize>, ServerFault> {
        if !fields.iter().any(|field| matches!(field.meaning, FieldKind::TokenEcho { .. })) {
            return Ok(None);
        }
        let named = fields.iter().filter(|field| field.meaning == FieldKind::Choice);
        match named.map(|field| field.choice).min() {
            Some(choice) => self.channels.choice(choice).map(Some),
            None if has_items && self.channels.has_text() => Ok(self.channels.latest_choice()),
            None if may_begin => self.channels.choice(0).map(Some),
            None => Ok(None),
        }
    }

    pub(super) fn stream_token_echoes(
        &mut self,
        event: &[u8],
        fields: &[Field],
        owner: Option<usize>,
        parts: &mut Vec<EventPart>,
    ) -> Result<(), ServerFault> {
        let mut known_tokens = 0;
        for field in fields {
            match field.meaning {
                FieldKind::TokenEcho { source: Source::Packed, .. } if self.is_in_prose(field) => {
                    known_tokens = 0
                }
                FieldKind::TokenEcho { tokens, source } => {
                    known_tokens = self.known_tokens(field, tokens);
                    let tokens = tokens - known_tokens;
                    let choice = match field.choice {
                        0 => owner,
                        choice => Some(self.channels.choice(choice)?),
                    };
                    let stop_length = self.token_echoes.stop_length;
                    let reach = choice.filter(|_| tokens > 0 && self.token_echoes.must_wait).map(
                        |choice| {
                            (choice, self.channels.reach(choice, tokens, stop_length, self.event))
                        },
                    );
                    self.token_echoes.count(event, field, tokens, source);
                    let may_spell_prompt = self.may_spell_prompt(field);
                    parts.push(EventPart::TokenEcho {
                        place: FieldSpan::of(field),
                        reach,
                        may_spell_prompt,
                    });
                }
                FieldKind::Token { place, .. } if place >= known_tokens => {
                    let part = self.token(event, field, parts)?;
                    parts.push(part);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn document_token_echoes(
        &mut self,
        json: &[u8],
        fields: &[Field],
        parts: &mut Vec<EventPart>,
    ) -> Result<(), Interrupt> {
        for field in fields {
            match field.meaning {
                FieldKind::TokenEcho { tokens, source } => {
                    if !self.channels.channels.is_empty() {
                        self.end_all();
                        self.channels.clear();
                    }
                    self.token_echoes.count(json, field, tokens, source);
                    let place = FieldSpan::of(field);
                    let may_spell_prompt = self.may_spell_prompt(field);
                    parts.push(EventPart::TokenEcho { place, reach: None, may_spell_prompt });
                }
                FieldKind::Token { .. } => {
                    if let EventPart::Token { channel, end } = self.token(json, field, parts)? {
                        self.channels.channels[channel].scanner.forget_before(end);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn is_in_prose(&self, field: &Field) -> bool {
        self.histories.get(&field.channel).is_some_and(|history| history.has_prose)
    }

    /// The prompt is scanned only if a reply has something that could spell it.
    fn may_spell_prompt(&mut self, field: &Field) -> bool {
        let could_spell_it = match field.meaning {
            FieldKind::TokenEcho { source: Source::Reply, .. } => false,
            FieldKind::TokenEcho { source: Source::Prompt, .. } => field.span.len() > "[]".len(),
            FieldKind::TokenEcho { tokens, .. } => tokens > 1 || field.span.len() > MAX_ID,
            _ => false,
        };
        if could_spell_it {
            self.prompt_scan.require();
        }
        could_spell_it
    }

    /// How many of a token echo's tokens earlier events have had.
    fn known_tokens(&mut self, field: &Field, tokens: usize) -> usize {
        if self.cumulative_texts.is_empty() || self.token_echoes.seen.len() > MAX_TOKEN_ECHOES {
            return 0;
        }
        let before = self.token_echoes.seen.insert(field.channel, tokens).unwrap_or(0);
        if self.is_cumulative() && tokens > before { before } else { 0 }
    }

    fn token(
        &mut self,
        event: &[u8],
        field: &Field,
        parts: &mut Vec<EventPart>,
    ) -> Result<EventPart, ServerFault> {
        parts.extend(self.reader.is_some().then(|| EventPart::Read(field.clone())));
        let text = field.encoding.decode(&event[field.span.clone()], &mut self.decoded);
        let choice = self.channels.choice(field.choice)?;
        let channel = self.channels.channel(choice, field.channel, Syntax::Plain, Kind::Tokens)?;
        let end = self.channels.feed(channel, text, self.event).range.end;
        Ok(EventPart::Token { channel, end })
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
const MAX_ID: usize = 66;
const MAX_TOKEN_ECHOES: usize = 16_384;
