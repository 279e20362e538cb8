//! The texts of one reply, grouped by the choice that they belong to.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::findings::{Counts, Findings, Reading};
use super::part::Stretch;
use crate::detect::{Detector, Masker, Restorer, Scanner, Syntax, Tags, ValueAccess};
use crate::dialect::Kind;
use crate::error::ServerFault;
use crate::prefetch::{self, Prefetch};

pub(super) struct Channels {
    pub(super) detector: Arc<Detector>,
    pub(super) access: Option<ValueAccess>,
    /// How many of the exchange's entities the detector knows.
    entities: usize,
    pub(super) findings: Findings,
    pub(super) channels: Vec<Channel>,
    pub(super) choices: Vec<Choice>,
    /// The bytes of cumulative texts, which are kept whole.
    pub(super) copied: usize,
    latest: Option<usize>,
    channel_numbers: Numbers,
    choice_numbers: Numbers,
}

/// One logical text: a choice's content, its reasoning, one call's arguments.
pub(super) struct Channel {
    pub(super) scanner: Scanner,
    /// One writes the text as it leaves, and the other runs ahead for the release stage.
    pub(super) masker: Masker,
    pub(super) preview_masker: Masker,
    pub(super) restorer: Option<Box<Restorer>>,
    pub(super) kind: Kind,
    /// This is false if it only reads another channel's text in another way.
    pub(super) is_counted: bool,
    /// The number of the last event that fed it.
    pub(super) fed_by: u64,
}

#[derive(Default)]
pub(super) struct Choice {
    pub(super) has_ended: bool,
    channels: Vec<usize>,
    /// Bytes of generated text so far, and the last event that brought any.
    text: usize,
    fed_by: u64,
    /// Tokens that have come since the last text, and the most there ever were.
    tokens_ahead: usize,
    most_ahead: usize,
    /// The last event that brought tokens, and how many were ahead before it.
    counted_by: u64,
    ahead_before: usize,
}

impl Channels {
    pub(super) fn new(detector: Arc<Detector>, access: Option<ValueAccess>) -> Self {
        Self {
            detector,
            access,
            entities: 0,
            findings: Findings::default(),
            channels: Vec::new(),
            choices: Vec::new(),
            copied: 0,
            latest: None,
            channel_numbers: Numbers::default(),
            choice_numbers: Numbers::default(),
        }
    }

    /// Adds the rules of `newer` to every text. Returns false if it has no new one.
    pub(super) fn extend(&mut self, newer: &Detector) -> bool {
        let in_use = self.channels.iter().flat_map(|channel| channel.scanner.machines_in_use());
        let Some(extended) = self.detector.extend(newer, in_use) else { return false };
        self.adopt(extended);
        true
    }

    /// Returns the windows and entities of the exchange, if these texts are tagged.
    #[inline]
    pub(super) fn tags(&self) -> Option<&Tags> {
        self.access.as_ref().filter(|access| access.is_tagged).map(|access| &access.values.tags)
    }

    /// Adds the entities that have been found to every text. Returns false if none is new.
    pub(super) fn learn_entities(&mut self) -> bool {
        let mut known = self.entities;
        let extended = self.tags().and_then(|tags| self.detector.with_entities(tags, &mut known));
        self.entities = known;
        extended.map(|extended| self.adopt(Arc::new(extended))).is_some()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.copied + self.channels.len() * CHANNEL_BYTES
    }

    pub(super) fn choice(&mut self, key: u64) -> Result<usize, ServerFault> {
        let number = self.choice_numbers.of(key)?;
        if number == self.choices.len() {
            push_sparingly(&mut self.choices, Choice::default());
        }
        Ok(number)
    }

    pub(super) fn channel(
        &mut self,
        choice: usize,
        key: u64,
        syntax: Syntax,
        kind: Kind,
    ) -> Result<usize, ServerFault> {
        let number = self.channel_numbers.of(key)?;
        if number == self.channels.len() {
            let masker = Masker::default();
            let mut scanner = Scanner::new(syntax);
            scanner.attach(self.access.clone());
            // Logprobs repeat a text that is tagged, and a tool's name is the request's own.
            if matches!(kind, Kind::Tokens | Kind::ToolName) {
                scanner.skip_tagging();
            }
            let channel = Channel {
                scanner,
                restorer: None,
                masker,
                preview_masker: masker,
                kind,
                is_counted: !matches!(kind, Kind::Tokens | Kind::Unlisted | Kind::Echo),
                fed_by: 0,
            };
            push_sparingly(&mut self.channels, channel);
            self.choices[choice].channels.push(number);
        }
        Ok(number)
    }

    /// Appends to a channel, and returns where the text lies in it.
    #[inline]
    pub(super) fn feed(&mut self, number: usize, text: &[u8], event: u64) -> Stretch {
        let channel = &mut self.channels[number];
        let start = channel.scanner.len();
        let mut record = self.findings.recorder(&self.detector, channel.reading(number));
        channel.scanner.push(&self.detector, text, &mut record);
        channel.fed_by = event;
        Stretch { channel: number, range: start..channel.scanner.len() }
    }

    /// Reads a complete text that belongs to no channel.
    pub(super) fn scan(&mut self, scanner: &mut Scanner, syntax: Syntax, text: &[u8]) {
        let reading = self.findings.repeat();
        let mut record = self.findings.recorder(&self.detector, reading);
        scanner.reset(syntax);
        scanner.push(&self.detector, text, &mut record);
        scanner.settle(&self.detector, &mut record);
    }

    /// Whether any choice has generated text.
    pub(super) fn has_text(&self) -> bool {
        self.latest.is_some()
    }

    /// The last one to have generated text.
    pub(super) fn latest_choice(&self) -> Option<usize> {
        self.latest
    }

    /// Notes that a choice has generated more text.
    pub(super) fn grow(&mut self, number: usize, length: usize, event: u64) {
        let choice = &mut self.choices[number];
        if length > 0 {
            self.latest = Some(number);
            choice.text += length;
            choice.fed_by = event;
            choice.has_ended = false;
        }
    }

    /// Settles the texts that a choice has left behind by going on to `phase`.
    #[inline]
    pub(super) fn move_on(&mut self, choice: usize, phase: u8, event: u64) {
        self.settle(choice, |channel| {
            let is_behind = || match channel.kind {
                // Such as a note in the first event, which must not hold the whole stream.
                Kind::Unlisted => event - channel.fed_by > MAX_UNLISTED_PAUSE,
                kind => kind.phase().is_some_and(|earlier| earlier < phase),
            };
            channel.fed_by != event && is_behind() && channel.pending() > 0
        });
    }

    pub(super) fn settle_channel(&mut self, number: usize) {
        let channel = &mut self.channels[number];
        let mut record = self.findings.recorder(&self.detector, channel.reading(number));
        channel.scanner.settle(&self.detector, &mut record);
    }

    pub(super) fn end(&mut self, choice: usize) {
        self.choices[choice].has_ended = true;
        self.settle(choice, |_| true);
    }

    /// How much of a choice's text must be settled before `tokens` that came with this event are
    /// known to spell none that is masked.
    ///
    /// Ids cannot be read, and they run ahead of the text while the server waits for a stop
    /// string, the rest of a character or the end of a tool call. Whether it has caught up cannot
    /// be seen either, so the widest gap so far is assumed from then on.
    pub(super) fn reach(
        &mut self,
        choice: usize,
        tokens: usize,
        stop_length: usize,
        event: u64,
    ) -> usize {
        let choice = &mut self.choices[choice];
        let has_text = choice.fed_by == event;
        if choice.counted_by != event {
            choice.counted_by = event;
            choice.ahead_before = std::mem::take(&mut choice.tokens_ahead);
        }
        // Of several token echoes in one event, the longest counts.
        let ahead = if has_text { tokens.saturating_sub(1) } else { choice.ahead_before + tokens };
        choice.tokens_ahead = choice.tokens_ahead.max(ahead);
        choice.most_ahead = choice.most_ahead.max(ahead);
        choice.text + stop_length + choice.most_ahead * TOKEN_BYTES
    }

    pub(super) fn has_reached(&self, choice: usize, reach: usize) -> bool {
        let choice = &self.choices[choice];
        let texts = choice
            .channels
            .iter()
            .map(|&channel| &self.channels[channel])
            .filter(|channel| channel.kind != Kind::Tokens);
        choice.has_ended || choice.text >= reach + texts.map(Channel::pending).max().unwrap_or(0)
    }

    /// Forgets all texts. The findings stay.
    pub(super) fn clear(&mut self) {
        self.channels.clear();
        self.choices.clear();
        self.channel_numbers.clear();
        self.choice_numbers.clear();
    }

    fn adopt(&mut self, extended: Arc<Detector>) {
        self.detector = extended;
        for (number, channel) in self.channels.iter_mut().enumerate() {
            let mut record = self.findings.recorder(&self.detector, channel.reading(number));
            channel.scanner.catch_up(&self.detector, &mut record);
        }
    }

    fn settle(&mut self, choice: usize, applies: impl Fn(&Channel) -> bool) {
        for &number in &self.choices[choice].channels {
            let channel = &mut self.channels[number];
            if applies(channel) {
                let mut record = self.findings.recorder(&self.detector, channel.reading(number));
                channel.scanner.settle(&self.detector, &mut record);
            }
        }
    }
}

impl Prefetch for Channels {
    #[inline]
    fn prefetch(&self) {
        prefetch::start(&self.choices);
        if let Some(channel) = self.channels.last() {
            prefetch::whole(channel);
            channel.scanner.prefetch();
        }
    }
}

impl Channel {
    #[inline]
    fn reading(&self, number: usize) -> Reading {
        let counts = if self.is_counted { Counts::Always } else { Counts::Never };
        Reading { kind: self.kind, text: !number, counts }
    }

    /// Bytes at its end that could still become a match.
    pub(super) fn pending(&self) -> usize {
        self.scanner.len() - self.scanner.settled()
    }
}

/// Numbers keys in the order in which they first come.
#[derive(Default)]
struct Numbers {
    all: FxHashMap<u64, usize>,
    /// The last one is nearly always the next one asked for, which saves a cache miss.
    last: Option<(u64, usize)>,
}

impl Numbers {
    #[inline]
    fn of(&mut self, key: u64) -> Result<usize, ServerFault> {
        if let Some((_, number)) = self.last.filter(|(last, _)| *last == key) {
            return Ok(number);
        }
        let next = self.all.len();
        match *self.all.entry(key).or_insert(next) {
            MAX_CHANNELS.. => Err(ServerFault::TooManyChannels(MAX_CHANNELS)),
            number => Ok(self.last.insert((key, number)).1),
        }
    }

    fn clear(&mut self) {
        self.all.clear();
        self.last = None;
    }
}

/// Most replies have one choice with one text, and a `Vec` would make room for four.
fn push_sparingly<T>(list: &mut Vec<T>, item: T) {
    list.reserve_exact(usize::from(list.is_empty()));
    list.push(item);
}

/// This leaves room for 128 choices with 20 alternatives each, as text and as bytes.
const MAX_CHANNELS: usize = 16_384;
/// A channel takes about this much with its buffers.
const CHANNEL_BYTES: usize = 1024;
/// How many events may pass before an unlisted text counts as ended.
const MAX_UNLISTED_PAUSE: u64 = 32;
/// This is four times the usual length of a token.
const TOKEN_BYTES: usize = 16;
