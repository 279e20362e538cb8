//! Finds a secret that is spread over several complete strings, such as the segments of a
//! transcript or the elements of a list.

use rustc_hash::FxHashMap;

use super::Inspector;
use crate::detect::{Span, Syntax};
use crate::dialect::{Field, FieldKind, Kind};

/// A match in a larger text, as far as it lies in one field.
#[derive(Clone, Copy)]
pub(super) struct Hidden {
    field: usize,
    pub(super) span: Span,
    /// Its mask has been written in an earlier field.
    pub(super) continues: bool,
}

/// Its entries are in the order of the fields.
pub(super) struct AllHidden(Vec<Hidden>);

impl Hidden {
    /// For a field that lies at `range` of the text in which `span` was found.
    pub(super) fn new(field: usize, span: &Span, range: &std::ops::Range<usize>) -> Self {
        let start = span.start.max(range.start);
        let end = span.end.min(range.end);
        let moved = span.moved_to(start - range.start..end - range.start);
        Self { field, span: moved, continues: span.start < range.start }
    }
}

impl AllHidden {
    pub(super) fn of(&self, field: usize) -> &[Hidden] {
        let first = self.0.partition_point(|hidden| hidden.field < field);
        let rest = &self.0[first..];
        &rest[..rest.partition_point(|hidden| hidden.field == field)]
    }
}

impl Inspector {
    pub(super) fn hidden_across_fields(&mut self, event: &[u8], fields: &[Field]) -> AllHidden {
        let is_listed = |index: &usize| {
            let field = &fields[*index];
            field.list != 0
                && matches!(field.meaning, FieldKind::Whole(_, kind) if kind != Kind::Echo)
        };
        let list = |index: &usize| (fields[*index].list, fields[*index].choice);
        let mut members: Vec<usize> = (0..fields.len()).filter(is_listed).collect();
        members.sort_by_key(list);
        let mut hidden = Vec::new();
        let mut transcripts = None;
        for members in members.chunk_by(|one, next| list(one) == list(next)) {
            if fields[members[0]].meaning == FieldKind::Whole(Syntax::Plain, Kind::Segment) {
                let all = transcripts.get_or_insert_with(|| answers(fields));
                if let Some(whole) = all.get(&fields[members[0]].choice) {
                    self.follow_transcript(event, whole, fields, members, &mut hidden);
                }
            }
            // Tokens bring their own spaces, and words do not.
            for joint in [&b""[..], b" "].into_iter().filter(|_| members.len() > 1) {
                self.join(event, fields, members, joint, &mut hidden);
            }
        }
        hidden.sort_by_key(|hidden| hidden.field);
        AllHidden(hidden)
    }

    fn join(
        &mut self,
        event: &[u8],
        fields: &[Field],
        members: &[usize],
        joint: &[u8],
        hidden: &mut Vec<Hidden>,
    ) {
        let mut joined = Vec::new();
        let mut ranges = Vec::new();
        for field in members.iter().map(|&index| &fields[index]) {
            let start = joined.len();
            joined.extend_from_slice(
                field.encoding.decode(&event[field.span.clone()], &mut self.decoded),
            );
            ranges.push(start..joined.len());
            joined.extend_from_slice(joint);
        }
        self.channels.scan(&mut self.whole, Syntax::Plain, &joined);
        for (&index, range) in members.iter().zip(&ranges) {
            // What lies within one string is found when that is read alone.
            let crosses = |span: &&Span| span.start < range.start || span.end > range.end;
            let spans = self.whole.spans(range.clone()).filter(crosses);
            hidden.extend(spans.map(|span| Hidden::new(index, span, range)));
        }
    }

    /// Segments and words lose their punctuation, so a rule may match only in the whole text.
    /// They are laid against that, letter by letter, and take its masks. From where they differ,
    /// nothing can be known of them, and all of them is hidden.
    fn follow_transcript(
        &mut self,
        event: &[u8],
        whole: &Field,
        fields: &[Field],
        members: &[usize],
        hidden: &mut Vec<Hidden>,
    ) {
        let text = whole.encoding.decode(&event[whole.span.clone()], &mut self.decoded).to_vec();
        self.channels.scan(&mut self.whole, Syntax::Plain, &text);
        let Some(&any) = self.whole.spans(0..text.len()).next() else { return };

        let mut expected = letters(&text);
        let mut is_aligned = true;
        for &index in members {
            let field = &fields[index];
            let segment = field.encoding.decode(&event[field.span.clone()], &mut self.decoded);
            let mut last: Option<usize> = None;
            for (at, letter) in letters(segment) {
                let place = expected.next().filter(|(_, known)| is_aligned && *known == letter);
                let Some((place, _)) = place else {
                    is_aligned = false;
                    break;
                };
                let Some(span) = self.whole.spans(place..place + 1).next() else { continue };
                match hidden.last_mut().filter(|_| last == Some(span.start)) {
                    Some(open) => open.span.end = at + 1,
                    None => hidden.push(Hidden {
                        field: index,
                        span: span.moved_to(at..at + 1),
                        continues: letters(&text[span.start..place]).next().is_some(),
                    }),
                }
                last = Some(span.start);
            }
            if !is_aligned {
                let span = any.moved_to(0..segment.len());
                hidden.push(Hidden { field: index, span, continues: false });
            }
        }
    }
}

/// The complete answer of each choice.
fn answers(fields: &[Field]) -> FxHashMap<u64, &Field> {
    let is_answer = |field: &&Field| field.meaning == FieldKind::Whole(Syntax::Plain, Kind::Answer);
    fields.iter().rev().filter(is_answer).map(|field| (field.choice, field)).collect()
}

/// The bytes of letters and digits, in lower case, each with its offset.
pub(super) fn letters(text: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let all = text.iter().map(u8::to_ascii_lowercase).enumerate();
    all.filter(|(_, byte)| byte.is_ascii_alphanumeric() || !byte.is_ascii())
}
