//! The reply's texts as the client will read them, and how much of each may leave.

mod leaks;
mod news;
mod rollback;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use self::leaks::SystemPrompt;
pub(crate) use self::rollback::Withdrawal;
use super::checks::Checks;
use super::judge::{self, Judgement};
use super::prompt_leak::LeakMatcher;
use super::sentence::Sentences;
use crate::dialect::{Kind, hash, mix};
use crate::error::{Breach, Interrupt, ServerFault};
use crate::gate::ReplyContext;
use crate::gate::piece::Key;
use crate::policy::Contract;
use crate::prefetch::{self, Prefetch};
use crate::wire::strict::JsonPrefix;

pub(super) struct Texts {
    context: ReplyContext,
    all: Vec<Text>,
    numbers: FxHashMap<Key, usize>,
    /// The one that was last added to, which is nearly always the next too.
    latest: usize,
    /// The choice and kind of each delta of the event in hand.
    fed: Vec<(u64, Kind)>,
    has_open_wholes: bool,
    pub(super) has_masks: bool,
    /// The hashes of complete strings that are not the model's, since events repeat them.
    seen: FxHashSet<u64>,
    /// Those that hold an event, or have something to ask of the checks.
    active: Vec<usize>,
    size: usize,
    /// The choices whose answers flows have yet to hear.
    ended_choices: BTreeSet<u64>,
    /// Present if the answer must be JSON.
    schema: Option<Arc<str>>,
    /// The answers that are being validated, each with the event that has ended it.
    validations: Vec<(u64, Judgement<()>)>,
    system_prompt: SystemPrompt,
    /// The text in which the system prompt has leaked, and where.
    leak: Option<(usize, usize)>,
}

struct Text {
    key: Key,
    content: String,
    /// The number and end of each event that has not left.
    tokens: VecDeque<(u64, usize)>,
    shown: usize,
    submitted: usize,
    /// How much of it flows have seen grow, and have seen whole.
    followed: usize,
    reported: usize,
    /// Its choice has gone on to another text, or has ended with this event.
    is_paused: bool,
    ended_by: Option<u64>,
    fed_by: u64,
    sentences: Sentences,
    leak_matcher: LeakMatcher,
    json: Option<JsonPrefix>,
}

impl Texts {
    pub(super) fn new(context: &ReplyContext) -> Self {
        let enforces_json = context.answers_json() && context.profile.enforces_json;
        Self {
            context: context.clone(),
            all: Vec::new(),
            numbers: FxHashMap::default(),
            latest: 0,
            fed: Vec::new(),
            has_open_wholes: false,
            has_masks: false,
            seen: FxHashSet::default(),
            active: Vec::new(),
            size: 0,
            ended_choices: BTreeSet::new(),
            schema: context.conversation.json.clone().filter(|_| enforces_json),
            validations: Vec::new(),
            system_prompt: SystemPrompt::Unwatched,
            leak: None,
        }
    }

    pub(super) fn append(&mut self, key: Key, more: &str, event: u64) -> Result<(), Interrupt> {
        let number = self.number(key)?;
        if !key.is_whole {
            self.fed.push((key.choice, key.kind));
        }
        if !self.active.contains(&number) {
            self.active.push(number);
        }
        let text = &mut self.all[number];
        let limit = self.context.policy.limits.held_text;
        let offset = text.content.len();
        text.content += more;
        self.size += more.len();
        text.tokens.push_back((event, text.content.len()));
        text.is_paused = false;
        text.ended_by = None;
        text.fed_by = event;
        if matches!(self.context.profile.contract, Contract::Sentence | Contract::Buffer) {
            text.sentences.push(more, offset);
        }
        if let Some(json) = &mut text.json {
            json.push(more.as_bytes()).map_err(|error| Breach::JsonSyntax.unless_deep(error))?;
        }
        // The latest piece is left out, or no long text could come whole.
        let is_buffered = self.context.profile.contract == Contract::Buffer;
        if (!is_buffered && !key.is_whole && offset - text.shown > limit)
            || (text.json.is_some() && text.content.len() > limit)
        {
            return Err(ServerFault::HeldTooMuch(limit).into());
        }
        self.watch_for_leak(number, offset)
    }

    /// A text that only repeats a known one is left out.
    pub(super) fn whole(&mut self, key: Key, text: &str, event: u64) -> Result<(), Interrupt> {
        let key = Key { item: mix(key.item, event), ..key };
        let is_any_kind = !matches!(key.kind, Kind::Answer | Kind::Reasoning | Kind::ToolInput);
        let repeats = |known: &Text| {
            (is_any_kind || known.key.kind == key.kind)
                && known.key != key
                && known.content.trim() == text.trim()
        };
        let is_seen = !key.kind.is_generated()
            && !self.seen.insert(mix(hash(text.as_bytes()), key.kind as u64));
        if is_seen || self.all.iter().any(repeats) {
            return Ok(());
        }
        self.has_open_wholes = true;
        let is_first = !self.numbers.contains_key(&key) && !key.kind.is_generated();
        self.append(key, if is_first { text.trim_start_matches('\n') } else { text }, event)
    }

    /// Closes the event's whole texts, and pauses those that its choices have gone on from. What is
    /// not known to be the model's pauses nothing that is, or a window would never fill.
    #[inline]
    pub(super) fn end_event(&mut self, event: u64) -> Result<(), Interrupt> {
        for &number in self.active.iter().filter(|_| self.active.len() > 1) {
            let text = &mut self.all[number];
            let supersedes = |&(choice, kind): &(u64, Kind)| {
                !text.key.kind.is_generated() || (kind.is_generated() && choice == text.key.choice)
            };
            text.is_paused |= text.fed_by != event && self.fed.iter().any(supersedes);
        }
        self.fed.clear();
        if std::mem::take(&mut self.has_open_wholes) {
            self.close(|key| key.is_whole, event)?;
        }
        Ok(())
    }

    /// Ends all texts of some choices.
    pub(super) fn end_answers(
        &mut self,
        has_ended: impl Fn(Key) -> bool,
        event: u64,
    ) -> Result<(), Interrupt> {
        let is_new = |text: &&Text| text.is_answer() && text.reported < text.content.len();
        let ended = self.all.iter().filter(is_new).filter(|text| has_ended(text.key));
        self.ended_choices.extend(ended.map(|text| text.key.choice));
        self.close(has_ended, event)
    }

    fn close(&mut self, has_ended: impl Fn(Key) -> bool, event: u64) -> Result<(), Interrupt> {
        let open = self.all.iter_mut().enumerate().filter(|(_, text)| text.ended_by.is_none());
        for (number, text) in open.filter(|(_, text)| has_ended(text.key)) {
            // Some servers send a blank answer beside a tool call.
            if let (Some(json), Some(schema)) = (&text.json, &self.schema)
                && !text.content.trim().is_empty()
            {
                if !json.is_complete() {
                    return Err(Breach::JsonSyntax.into());
                }
                self.validations.push((
                    event,
                    judge::json_reply(&self.context, schema, &text.content, self.has_masks),
                ));
            }
            text.is_paused = true;
            text.ended_by = Some(event);
            if !self.active.contains(&number) {
                self.active.push(number);
            }
        }
        self.poll()
    }

    /// Takes the workers' results.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<(), Interrupt> {
        while let Some((_, validation)) = self.validations.last_mut()
            && let Some(result) = validation.poll()?
        {
            result?;
            self.validations.pop();
        }
        self.poll_index()
    }

    #[inline]
    pub(super) fn awaits_worker(&self) -> bool {
        !self.validations.is_empty() || matches!(self.system_prompt, SystemPrompt::Indexing(_))
    }

    /// Whether JSON is due, and there is neither an answer nor a refusal.
    pub(super) fn lacks_json(&self) -> bool {
        let says_nothing = |text: &Text| {
            let kind = text.key.kind;
            kind == Kind::Reasoning || !kind.is_generated() || text.content.trim().is_empty()
        };
        self.schema.is_some() && self.all.iter().all(says_nothing)
    }

    /// The events that have not left never will.
    pub(super) fn abandon(&mut self) {
        self.schema = None;
        self.validations.clear();
        for text in &mut self.all {
            text.tokens.clear();
            text.json = None;
            text.ended_by = None;
        }
    }

    /// Asks the checks about what is new. Contracts that wait for sentences ask only about those.
    pub(super) fn submit(&mut self, checks: &mut Checks, now: Instant) -> Result<(), Interrupt> {
        let by_sentence =
            matches!(self.context.profile.contract, Contract::Sentence | Contract::Buffer);
        for &number in &self.active {
            let text = &mut self.all[number];
            let end = if by_sentence && !text.is_paused && text.key.kind != Kind::Tokens {
                text.sentences.end
            } else {
                text.content.len()
            };
            if end > text.submitted {
                text.submitted = end;
                checks.submit(&self.context, number, &text.content[..end], now)?;
            }
        }
        Ok(())
    }

    /// The first event that must wait for its text, or the largest number if none must.
    #[inline]
    pub(super) fn barrier(&self, checks: &Checks) -> u64 {
        let mut barrier = self.validations.first().map_or(u64::MAX, |(event, _)| *event);
        for &number in &self.active {
            let text = &self.all[number];
            let covered = checks.covered(number);
            let free = self.free(text, covered).min(self.free_of_leaks(text));
            if let Some(&(event, _)) =
                text.tokens.get(text.tokens.partition_point(|&(_, end)| end <= free))
            {
                barrier = barrier.min(event);
            }
            // Under every contract the ending waits, so that a client learns of a late failure.
            if let Some(event) = text.ended_by.filter(|_| covered < text.content.len()) {
                barrier = barrier.min(event);
            }
        }
        barrier
    }

    /// The events before `first` have left.
    pub(super) fn note_released(&mut self, first: u64) {
        self.active.retain(|&number| {
            let text = &mut self.all[number];
            while let Some((_, end)) = text.tokens.pop_front_if(|(event, _)| *event < first) {
                text.shown = end;
            }
            !text.tokens.is_empty() || text.ended_by.is_some_and(|event| event >= first)
        });
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.size + self.all.len() * size_of::<Text>() + self.system_prompt.memory()
    }

    /// How much of a text the contract lets go.
    fn free(&self, text: &Text, covered: usize) -> usize {
        match self.context.profile.contract {
            _ if text.is_paused && covered >= text.content.len() => usize::MAX,
            Contract::Stream | Contract::Buffer => usize::MAX,
            // Alternatives make no sentences.
            Contract::Sentence if text.key.kind == Kind::Tokens => covered,
            Contract::Sentence => text.sentences.end.min(covered),
            Contract::Window => {
                let passed = if covered >= text.content.len() {
                    text.tokens.len()
                } else {
                    text.tokens.partition_point(|&(_, end)| end <= covered)
                };
                let last = passed.checked_sub(self.context.profile.window + 1);
                last.map_or(text.shown, |last| text.tokens[last].1)
            }
        }
    }

    #[inline]
    fn number(&mut self, key: Key) -> Result<usize, ServerFault> {
        if self.all.get(self.latest).is_some_and(|text| text.key == key) {
            return Ok(self.latest);
        }
        let number = *self.numbers.entry(key).or_insert(self.all.len());
        if number == MAX_TEXTS {
            return Err(ServerFault::TooManyChannels(MAX_TEXTS));
        }
        if number == self.all.len() {
            self.all.push(Text {
                key,
                content: String::new(),
                tokens: VecDeque::new(),
                shown: 0,
                submitted: 0,
                followed: 0,
                reported: 0,
                is_paused: false,
                ended_by: None,
                fed_by: 0,
                sentences: Sentences::default(),
                leak_matcher: LeakMatcher::default(),
                json: (key.kind == Kind::Answer && self.schema.is_some()).then(JsonPrefix::default),
            });
        }
        self.latest = number;
        Ok(number)
    }
}

impl Prefetch for Texts {
    #[inline]
    fn prefetch(&self) {
        prefetch::start(&self.fed);
        prefetch::start(&self.active);
        if let Some(text) = self.all.get(self.latest) {
            prefetch::whole(text);
            prefetch::end(text.content.as_bytes());
            prefetch::front(&text.tokens);
        }
    }
}

impl Text {
    fn is_answer(&self) -> bool {
        matches!(self.key.kind, Kind::Answer | Kind::Aside | Kind::Segment | Kind::Unlisted)
    }
}

const MAX_TEXTS: usize = 4096;
