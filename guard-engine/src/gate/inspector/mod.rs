//! Scans the fields of each event, and knows when an event is settled.

mod deltas;
mod lists;
mod prompt_scan;
mod reader;
mod render;
mod restore;
mod revise;
mod token_echoes;
mod unlisted;
mod whole;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::prompt_scan::PromptScan;
use self::reader::Reader;
pub(super) use self::render::Pass;
pub(super) use self::revise::Revision;
use self::token_echoes::TokenEchoes;
use self::unlisted::History;
pub(crate) use self::whole::may_be_json;
use super::channels::Channels;
use super::cumulative::CumulativeDetector;
use super::exemptions::ToolExemptions;
use super::findings::Counts;
use super::outlet::Contexts;
use super::part::{EventPart, Stretch};
use super::release::BegunCalls;
use super::{Finding, Watch};
use crate::detect::{Detector, Scanner, Syntax, ValueAccess};
use crate::dialect::{Dialect, Effect, Field, FieldKind, Kind, Member};
use crate::error::{Breach, Interrupt};
use crate::prefetch::Prefetch;
use crate::wire::buffer::recycle;
use crate::wire::edits::Edits;

pub(super) struct Inspector {
    channels: Channels,
    cumulative_texts: FxHashMap<u64, CumulativeDetector>,
    /// What each unlisted path has brought so far.
    histories: FxHashMap<u64, History>,
    token_echoes: TokenEchoes,
    prompt_scan: PromptScan,
    exemptions: ToolExemptions,
    /// Absent until a tool call has begun.
    begun_calls: Option<Box<BegunCalls>>,
    /// It is present if the release stage needs the masked texts.
    reader: Option<Box<Reader>>,
    /// The answer is to be JSON, and must still be after masking.
    answers_json: bool,
    /// The texts may have stand-ins.
    restores: bool,
    event: u64,
    /// How the complete texts of the event in hand count.
    whole_counts: Counts,
    watch: Option<Arc<Watch>>,
    has_broken_off: bool,
    /// No more events will come, though the last one may be missing.
    pub(super) has_no_more: bool,
    /// It scans the texts that are complete within one field.
    whole: Scanner,
    decoded: Vec<u8>,
    masked: Vec<u8>,
    /// The edits of the event that is about to leave.
    pub(super) edits: Edits,
    rendered: Vec<u8>,
}

/// Applies `detector` to a request's fields. Gives what has matched and, the masks or, if a
/// rule aborts, why.
pub(crate) fn scan_request(
    detector: &Arc<Detector>,
    access: Option<ValueAccess>,
    body: &[u8],
    fields: &[Field],
) -> (Vec<Finding>, Result<Edits, Interrupt>) {
    let mut inspector = Inspector::with_rules(detector.clone(), access);
    let mut parts = Vec::new();
    let verdict = inspector.inspect_document(body, fields, &mut parts);
    let verdict = verdict.and_then(|()| inspector.edit(body, &parts, Pass::Render));
    let findings = inspector.findings("request").collect();
    (findings, verdict.map(|()| inspector.edits))
}

impl Inspector {
    /// Scanning takes about this long for text that is full of near misses.
    pub(in crate::gate) const NANOSECONDS_PER_BYTE: u64 = 150;

    pub(super) fn new(contexts: &Contexts) -> Self {
        let context = &contexts.first;
        let mut inspector = Self {
            exemptions: ToolExemptions::new(&context.profile),
            answers_json: context.answers_json(),
            token_echoes: TokenEchoes::new(context),
            prompt_scan: PromptScan::new(&context.sent_prompt),
            reader: contexts.reads_pieces.then(|| Box::new(Reader::new(context))),
            watch: context.watch.clone(),
            restores: context.values_to_restore().is_some(),
            ..Self::with_rules(context.profile.replies.clone(), context.value_access())
        };
        inspector.learn_entities();
        inspector.revise(contexts);
        inspector
    }

    pub(super) fn with_rules(detector: Arc<Detector>, access: Option<ValueAccess>) -> Self {
        let mut whole = Scanner::default();
        whole.attach(access.clone());
        Self {
            channels: Channels::new(detector, access),
            restores: false,
            cumulative_texts: FxHashMap::default(),
            histories: FxHashMap::default(),
            token_echoes: TokenEchoes::default(),
            exemptions: ToolExemptions::default(),
            prompt_scan: PromptScan::default(),
            begun_calls: None,
            reader: None,
            answers_json: false,
            event: 0,
            whole_counts: Counts::Always,
            watch: None,
            has_broken_off: false,
            has_no_more: false,
            whole,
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
        parts: &mut Vec<EventPart>,
    ) -> Result<(), Interrupt> {
        self.event += 1;
        self.exemptions.read_names(event, fields);
        let has_items = dialect.has_items();
        let mut is_simple = true;
        for field in fields.iter_mut() {
            match field.meaning {
                FieldKind::Delta(syntax, kind) => {
                    parts.push(self.delta(event, field, (syntax, kind), has_items)?)
                }
                FieldKind::Choice => {
                    parts.push(EventPart::Choice { key: field.choice, ends: false })
                }
                FieldKind::Growing => parts.push(self.growing(event, field)?),
                FieldKind::Unlisted => {
                    parts.extend(self.unlisted(event, field, dialect.lists_text())?);
                    is_simple = false;
                }
                _ => is_simple = false,
            }
        }
        // Only now is it known which texts this event feeds.
        let has_other_texts = self.channels.channels.len() > 1;
        for field in fields.iter().filter(|_| has_other_texts) {
            if let FieldKind::Delta(_, kind) = field.meaning
                && let Some(phase) = kind.phase()
            {
                let choice = self.channels.choice(field.choice)?;
                let choices =
                    if has_items { 0..self.channels.choices.len() } else { choice..choice + 1 };
                for choice in choices {
                    self.channels.move_on(choice, phase, self.event);
                }
            }
        }
        self.keep_for_reader(fields, has_items, parts);
        if !is_simple {
            // A typed dialect repeats every text when it ends, and some others repeat the answer.
            let is_answer =
                |it: &Field| it.meaning == FieldKind::Whole(Syntax::Plain, Kind::Answer);
            let repeats = dialect.is_typed || fields.iter().any(is_answer);
            self.whole_counts = if repeats { Counts::InPass(self.event) } else { Counts::Always };
            self.wholes(event, fields, has_items, parts);
            // Only a delta of a typed dialect can be the first to bring generated tokens.
            let may_begin = !dialect.is_typed || matches!(effect, Some(Effect::Feeds(..)));
            let owner = self.owner_of_token_echoes(fields, has_items, may_begin)?;
            self.stream_token_echoes(event, fields, owner, parts)?;
            self.ends(fields, parts)?;
            self.note_calls(event, fields, has_items);
        }
        self.verdict()
    }

    /// Scans fields whose texts are all complete, and appends their parts.
    pub(super) fn inspect_document(
        &mut self,
        json: &[u8],
        fields: &[Field],
        parts: &mut Vec<EventPart>,
    ) -> Result<(), Interrupt> {
        self.event += 1;
        self.whole_counts = Counts::InPass(self.event);
        self.exemptions.forget_names();
        self.exemptions.read_names(json, fields);
        self.keep_for_reader(fields, false, parts);
        self.wholes(json, fields, false, parts);
        self.document_token_echoes(json, fields, parts)?;
        self.end_all();
        self.verdict()
    }

    /// The reply has ended, and every text with it.
    pub(super) fn settle(&mut self) -> Result<(), Interrupt> {
        self.end_all();
        self.verdict()?;
        Ok(self.token_echoes.require_text(self.channels.has_text())?)
    }

    /// Ends a document. A reload may have it inspected again, and its ids must not count twice.
    pub(super) fn end_document(&mut self) -> Result<(), Interrupt> {
        self.settle()?;
        self.token_echoes.stop_counting();
        Ok(())
    }

    /// Generation has failed with text pending. Later events may not repeat that text either.
    pub(super) fn break_off(&mut self) {
        self.has_broken_off = true;
        self.channels.findings.has_masks = true;
    }

    #[inline]
    pub(super) fn seeks_entities(&self) -> bool {
        self.channels.tags().is_some()
    }

    /// Whether no more may leave, since the model for entities has a window to read.
    #[inline]
    pub(super) fn awaits_entities(&self) -> bool {
        self.channels.tags().is_some_and(|tags| !tags.is_settled())
    }

    /// Returns whether there are new entities. Complete texts must then be inspected again.
    pub(super) fn learn_entities(&mut self) -> bool {
        self.channels.learn_entities()
    }

    /// Whether something is hidden, so that no more token echoes leave.
    pub(super) fn strips_token_echoes(&self) -> bool {
        self.channels.findings.has_masks
    }

    #[inline]
    pub(super) fn are_settled(&self, parts: &[EventPart]) -> bool {
        parts.iter().all(|part| self.is_settled(part))
    }

    #[inline]
    fn is_settled(&self, part: &EventPart) -> bool {
        match part {
            EventPart::Delta { stretch, .. } => self.is_past(stretch),
            EventPart::Replace { .. }
            | EventPart::Call
            | EventPart::Choice { .. }
            | EventPart::Read(_) => true,
            EventPart::Growing { .. } => self.is_cumulative_settled(part),
            EventPart::Unlisted { delta, in_list, .. } => {
                self.is_past(delta) && in_list.as_ref().is_none_or(|list| self.is_past(list))
            }
            // Once they are to be stripped, there is nothing left to learn about them.
            EventPart::TokenEcho { .. } | EventPart::Token { .. }
                if self.channels.findings.has_masks =>
            {
                true
            }
            EventPart::TokenEcho { reach, .. } => {
                reach.is_none_or(|(choice, reach)| self.channels.has_reached(choice, reach))
            }
            EventPart::Token { channel, end } => {
                self.channels.channels[*channel].scanner.settled() >= *end
            }
        }
    }

    pub(super) fn findings(&self, side: &'static str) -> impl Iterator<Item = Finding> {
        self.channels.findings.list(&self.channels.detector, side)
    }

    /// `next_event` is the number of the first event that has not been scanned.
    pub(super) fn begun_calls(&self, next_event: u64) -> BegunCalls {
        self.begun_calls.as_deref().cloned().unwrap_or_default().before(next_event)
    }

    /// The memory that its texts take.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.channels.memory()
    }

    /// One large document must not cost its size several times while it waits.
    pub(super) fn free_scratch(&mut self) {
        self.edits.clear();
        recycle(&mut self.decoded);
        recycle(&mut self.masked);
    }

    /// The most text that this part keeps pending.
    pub(super) fn pending(&self, part: &EventPart) -> usize {
        match *part {
            EventPart::Delta { stretch: Stretch { channel, .. }, .. }
            | EventPart::Unlisted { delta: Stretch { channel, .. }, .. }
            | EventPart::Token { channel, .. }
            | EventPart::Growing { whole: (channel, _), .. } => {
                self.channels.channels[channel].pending()
            }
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
        !self.cumulative_texts.is_empty()
            && self.cumulative_texts.values().any(CumulativeDetector::has_grown)
    }

    #[inline]
    pub(super) fn verdict(&self) -> Result<(), Interrupt> {
        let interrupt = match self.channels.findings.verdict(&self.channels.detector) {
            Err(interrupt) => interrupt,
            Ok(()) if self.exemptions.must_refuse() => Breach::CallMasked.into(),
            Ok(()) => return Ok(()),
        };
        Watch::excuse(self.watch.as_deref(), interrupt)
    }

    #[inline]
    fn is_past(&self, stretch: &Stretch) -> bool {
        self.channels.channels[stretch.channel].scanner.settled() >= stretch.range.end
    }

    /// Text in a token echo is kept where it is known to be new.
    #[inline]
    fn keep_for_reader(&self, fields: &[Field], has_items: bool, parts: &mut Vec<EventPart>) {
        if self.reader.is_none() {
            return;
        }
        for field in fields {
            let is_read = match field.meaning {
                FieldKind::Delta(..) | FieldKind::Growing | FieldKind::Unlisted => true,
                FieldKind::Whole(..) | FieldKind::Member(_) | FieldKind::Call { .. } => true,
                FieldKind::Finish | FieldKind::EndOfPart { .. } => true,
                // An item's id is also that of its call.
                FieldKind::Choice => has_items && !field.span.is_empty(),
                _ => false,
            };
            if is_read {
                parts.push(EventPart::Read(field.clone()));
            }
        }
    }

    fn wholes(
        &mut self,
        event: &[u8],
        fields: &[Field],
        has_items: bool,
        parts: &mut Vec<EventPart>,
    ) {
        let hidden = self.hidden_across_fields(event, fields);
        for (index, field) in fields.iter().enumerate() {
            match field.meaning {
                FieldKind::Whole(_, kind) => {
                    self.token_echoes.note_text(kind, field.span.len());
                    parts.extend(self.whole(event, field, hidden.of(index), has_items));
                }
                FieldKind::Argument(..) => parts.extend(self.whole(event, field, &[], has_items)),
                FieldKind::Member(Member::ToolName) => parts.push(EventPart::Call),
                FieldKind::Call { .. } => self.token_echoes.note_text(Kind::ToolInput, 1),
                _ => {}
            }
        }
    }

    fn ends(&mut self, fields: &[Field], parts: &mut Vec<EventPart>) -> Result<(), Interrupt> {
        for field in fields {
            if matches!(field.meaning, FieldKind::Finish | FieldKind::EndOfPart { .. }) {
                let choice = self.channels.choice(field.choice)?;
                self.channels.end(choice);
                parts.push(EventPart::Choice { key: field.choice, ends: true });
                // The ids of this choice no longer wait.
                self.token_echoes.require_text(self.channels.has_text())?;
            }
        }
        Ok(())
    }

    fn end_all(&mut self) {
        for choice in 0..self.channels.choices.len() {
            self.channels.end(choice);
        }
    }
}

impl Prefetch for Inspector {
    #[inline]
    fn prefetch(&self) {
        self.channels.prefetch();
        self.reader.prefetch();
    }
}
