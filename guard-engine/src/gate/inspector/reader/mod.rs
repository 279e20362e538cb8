//! Turns the fields of a masked event into the pieces that the release stage reads.
//!
//! Every field that masking has read becomes a piece, so no text leaves that a check has not had.

mod calls;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Inspector;
use super::lists::letters;
use crate::dialect::{Conversation, Encoding, Field, FieldKind, Kind, Member, hash, is_label};
use crate::gate::ReplyContext;
use crate::gate::part::EventPart;
use crate::gate::piece::{Key, Piece, Pieces};
use crate::prefetch::{self, Prefetch};
use crate::wire::edits::Edits;
use crate::wire::strict::JsonPrefix;

pub(super) struct Reader {
    pub(super) pieces: Pieces,
    conversation: Arc<Conversation>,
    /// False for such as a list of models, in which only listed text is the model's.
    reads_unlisted: bool,
    answers_json: bool,
    /// All choices are parts of one answer.
    has_items: bool,
    /// Parts of calls that have not been put together.
    members: Vec<(Member, Field, Range<usize>)>,
    /// Strings that are read together with the others of their list or channel.
    scattered: Vec<(Key, Vec<u8>)>,
    /// Texts inside token echoes that have not always repeated another.
    diverged: FxHashSet<Key>,
    ends: Vec<Piece>,
    /// Each text that may be cumulative has its epoch here, and how much of it has been given.
    given: FxHashMap<u64, (u32, usize)>,
    edited: Vec<u8>,
    decoded: Vec<u8>,
}

/// An event and what masking does to it.
#[derive(Clone, Copy)]
struct Masked<'a> {
    event: &'a [u8],
    edits: &'a Edits,
}

impl Inspector {
    /// Reads the event that was last edited. So many events after it were needed to settle it.
    #[inline]
    pub(in crate::gate) fn read(
        &mut self,
        event: &[u8],
        parts: &[EventPart],
        has_items: bool,
        lookahead: u64,
    ) {
        if let Some(mut reader) = self.reader.take() {
            reader.has_items = has_items;
            reader.read(self, event, parts, lookahead);
            self.reader = Some(reader);
        }
    }

    /// The pieces of the event that was last read.
    #[inline]
    pub(in crate::gate) fn pieces(&self) -> Option<&Pieces> {
        self.reader.as_ref().map(|reader| &reader.pieces)
    }

    /// A text that has ended before it could be told from deltas is cumulative, unless only the
    /// deltas can be the JSON that was asked for.
    fn cumulative_epoch(&self, key: u64, epoch: u32) -> Option<u32> {
        let cumulative = self.cumulative_texts.get(&key)?;
        let mut json = JsonPrefix::default();
        let is_plausible = cumulative.is_certain()
            || !self.answers_json
            || (json.push(cumulative.text()).is_ok() && json.is_complete());
        cumulative.cumulative_epoch(epoch).filter(|_| is_plausible)
    }
}

impl Reader {
    pub(super) fn new(context: &ReplyContext) -> Self {
        Self {
            pieces: Pieces::default(),
            conversation: context.conversation.clone(),
            reads_unlisted: context.generates() || context.is_socket,
            answers_json: context.answers_json(),
            has_items: false,
            members: Vec::new(),
            scattered: Vec::new(),
            diverged: FxHashSet::default(),
            ends: Vec::new(),
            given: FxHashMap::default(),
            edited: Vec::new(),
            decoded: Vec::new(),
        }
    }

    pub(super) fn revise(&mut self, context: &ReplyContext) {
        self.conversation = context.conversation.clone();
        self.answers_json |= context.answers_json();
    }

    /// A cumulative text among these parts is given whole again, for a stage that has not seen it.
    pub(super) fn rewind(&mut self, parts: &[EventPart]) {
        for part in parts {
            if let EventPart::Growing { key, .. } = part {
                self.given.remove(key);
            }
        }
    }

    fn read(&mut self, inspector: &Inspector, event: &[u8], parts: &[EventPart], lookahead: u64) {
        self.pieces.clear();
        self.pieces.has_masks = !inspector.edits.is_empty();
        let masked = Masked { event, edits: &inspector.edits };
        let mut epochs = parts.iter().filter_map(|part| match part {
            EventPart::Growing { epoch, .. } => Some(*epoch),
            _ => None,
        });
        for part in parts {
            match part {
                EventPart::Read(field) if field.meaning == FieldKind::Growing => {
                    self.growing(inspector, masked, field, epochs.next().unwrap_or_default())
                }
                EventPart::Read(field) => self.field(masked, field),
                EventPart::TokenEcho { reach: Some(_), .. }
                    if lookahead > 0 && !inspector.strips_token_echoes() =>
                {
                    self.pieces.all.push(Piece::Ids { lookahead })
                }
                _ => {}
            }
        }
        if !self.members.is_empty() {
            self.loose_arguments(masked);
        }
        if !self.scattered.is_empty() {
            self.gather();
        }
        // Members come in any order, and a choice may say that it has ended before its text.
        self.pieces.all.append(&mut self.ends);
    }

    #[inline]
    fn field(&mut self, masked: Masked<'_>, field: &Field) {
        let choice = if self.has_items { 0 } else { field.choice };
        let item = field.channel;
        let delta = |kind| Key { choice, item, kind, is_whole: false };
        match field.meaning {
            FieldKind::Delta(_, Kind::ToolInput) => self.member(masked, Member::Arguments, field),
            FieldKind::Delta(_, kind) => self.text(masked, field, delta(kind)),
            FieldKind::Unlisted => {
                self.text(masked, field, delta(Kind::Unlisted));
                if field.list != 0 {
                    self.text(masked, field, Key { item: !field.list, ..delta(Kind::Unlisted) });
                }
            }
            // Its call has it.
            FieldKind::Whole(_, Kind::ToolInput) => {}
            FieldKind::Whole(_, kind) => {
                self.whole(masked, field, Key { is_whole: true, ..delta(kind) })
            }
            FieldKind::Token { kind, .. } => self.scatter(masked, field, delta(kind)),
            FieldKind::Member(member) => self.member(masked, member, field),
            FieldKind::Choice => self.member(masked, Member::CallId, field),
            FieldKind::Call { form, is_whole } => self.call(masked, field, form, is_whole),
            FieldKind::Finish => self.ends.push(Piece::EndOfChoice(choice)),
            FieldKind::EndOfPart { is_item: true } => {
                self.ends.push(Piece::EndOfItem(field.choice))
            }
            _ => {}
        }
    }

    #[inline]
    fn text(&mut self, masked: Masked<'_>, field: &Field, key: Key) {
        let text = masked.text(field, &mut self.edited, &mut self.decoded);
        let is_known = match key.kind {
            Kind::Answer => false,
            Kind::ToolName => {
                str::from_utf8(text).is_ok_and(|name| self.conversation.tool("", name).is_some())
            }
            Kind::Echo => is_label(text),
            // Some servers send the reasoning under both of its names.
            Kind::Reasoning => matches!(self.pieces.all.last(), Some(Piece::Text(last, range))
                if last.kind == key.kind && last.item != key.item && self.pieces.get(range).as_bytes() == text),
            _ => false,
        };
        if !is_known && !text.is_empty() {
            let range = self.pieces.store(text);
            self.pieces.all.push(Piece::Text(key, range));
        }
    }

    fn whole(&mut self, masked: Masked<'_>, field: &Field, key: Key) {
        let alone = field.span.start as u64;
        let key = Key { item: if field.list == 0 { alone } else { field.list }, ..key };
        match key.kind {
            Kind::Echo | Kind::Unlisted | Kind::ToolName if !self.reads_unlisted => {}
            Kind::Echo => {
                let sent =
                    field.encoding.decode(&masked.event[field.span.clone()], &mut self.decoded);
                if !is_label(sent) && !self.conversation.has_sent(sent) {
                    self.scatter(masked, field, key);
                }
            }
            Kind::Unlisted | Kind::Segment => self.scatter(masked, field, key),
            // Each is a document of its own.
            Kind::Answer if self.answers_json => {
                self.text(masked, field, Key { item: alone, ..key })
            }
            _ => self.text(masked, field, key),
        }
    }

    fn growing(&mut self, inspector: &Inspector, masked: Masked<'_>, field: &Field, epoch: u32) {
        let text = masked.text(field, &mut self.edited, &mut self.decoded);
        let given = self.given.entry(field.channel).or_default();
        let cumulative = inspector.cumulative_epoch(field.channel, epoch);
        let known = if cumulative == Some(given.0) { given.1 } else { 0 };
        *given = (cumulative.unwrap_or(epoch), known.max(text.len()));
        if let Some(new) = text.get(known..).filter(|new| !new.is_empty()) {
            let key = Key {
                choice: field.choice,
                item: field.channel,
                kind: Kind::Answer,
                is_whole: false,
            };
            let range = self.pieces.store(new);
            self.pieces.all.push(Piece::Text(key, range));
        }
    }

    fn scatter(&mut self, masked: Masked<'_>, field: &Field, key: Key) {
        let text = masked.text(field, &mut self.edited, &mut self.decoded);
        match self.scattered.last_mut() {
            Some((last, all)) if *last == key => all.extend_from_slice(text),
            _ => self.scattered.push((key, text.to_vec())),
        }
    }

    /// Joins the scattered strings, and leaves out those that only repeat another text of the
    /// event, as logprobs mostly do.
    fn gather(&mut self) {
        let mut scattered = std::mem::take(&mut self.scattered);
        scattered.sort_by_key(|(key, _)| (key.choice, key.kind as u8, key.item));
        scattered.dedup_by(|(key, text), (first, all)| {
            let is_same = key == first;
            if is_same {
                all.append(text);
            }
            is_same
        });
        // Segments and words may have lost their spaces and punctuation.
        let gist = |text: &[u8]| hash(&Vec::from_iter(letters(text).map(|(_, byte)| byte)));
        let mut known = FxHashSet::default();
        let mut is_repeat = false;
        for piece in &self.pieces.all {
            if let Piece::Text(key, range) = piece {
                let text = self.pieces.get(range).as_bytes();
                known.insert(hash(text));
                known.extend(key.is_whole.then(|| gist(text)));
                is_repeat |= key.is_whole;
            }
        }
        for (key, text) in scattered {
            let is_new =
                known.insert(if key.kind == Kind::Segment { gist(&text) } else { hash(&text) });
            // A text that has once differed is given without gaps.
            if text.is_empty() || !(is_new || self.diverged.contains(&key)) {
                continue;
            }
            self.diverged.extend((!key.is_whole && !is_repeat).then_some(key));
            let kind = if key.kind == Kind::Segment { Kind::Unlisted } else { key.kind };
            let mut key = Key { kind, ..key };
            let start = self.pieces.text.len();
            // All that is complete shares one text, so that it costs a check one question.
            if key.is_whole || is_repeat {
                key.item = 0;
                key.is_whole = true;
                self.pieces.text.push('\n');
            }
            let end = self.pieces.store(&text).end;
            self.pieces.all.push(Piece::Text(key, start..end));
        }
    }
}

impl Prefetch for Reader {
    #[inline]
    fn prefetch(&self) {
        prefetch::start(&self.pieces.all);
        prefetch::end(self.pieces.text.as_bytes());
    }
}

impl<'a> Masked<'a> {
    /// What the client will read in this field.
    #[inline]
    fn text(self, field: &Field, edited: &'a mut Vec<u8>, decoded: &'a mut Vec<u8>) -> &'a [u8] {
        if !self.edits.touch(field.span.clone()) {
            return field.encoding.decode(&self.event[field.span.clone()], decoded);
        }
        edited.clear();
        self.edits.apply(self.event, field.span.clone(), edited);
        // A mask may need escapes where the text had none.
        let encoding =
            if field.encoding == Encoding::Quoted { Encoding::Escaped } else { field.encoding };
        encoding.decode(edited, decoded)
    }
}
