//! What is known only at the end of an object or an array, since its members come in any order.

use std::ops::Range;

use super::{Frame, Walker};
use crate::dialect::field::{Encoding, FieldKind, Source, mix};
use crate::dialect::role::{Form, Item, Kind, Member, Object, PathRole};

impl Walker {
    pub(super) fn close(&mut self, end: usize) {
        let depth = self.frames.len();
        let Some(frame) = self.frames.pop() else { return };
        self.end = end;
        if self.token_echo.is_some() {
            self.close_in_token_echo(&frame, depth, end);
        } else if let Some(start) = frame.start {
            if self.must_stay_whole || frame.id_keys > 0 {
                self.gather_ids(&frame, start..end);
            }
            self.describe(&frame, start..end);
        }
        if let Some(identity) = frame.identity {
            for field in &mut self.fields[frame.first_field..] {
                field.channel = mix(field.channel, identity.index.unwrap_or(identity.position));
                // A choice that is nested deeper has the last word.
                if let (Some(choice), 0) = (identity.choice, field.choice) {
                    field.choice = choice;
                }
            }
        }
    }

    fn close_in_token_echo(&mut self, frame: &Frame, depth: usize, end: usize) {
        let Some(token_echo) = &mut self.token_echo else { return };
        let field = &mut self.fields[token_echo.field];
        if frame.is_array
            && token_echo.sequence.take_if(|sequence| *sequence == depth).is_some()
            && let (true, FieldKind::TokenEcho { tokens, .. }) =
                (token_echo.counts, &mut field.meaning)
        {
            *tokens = frame.children.max(*tokens);
        }
        if token_echo.depth == depth {
            field.span.end = end;
            self.token_echo = None;
        }
    }

    /// An unlisted list of nothing but numbers is one token echo, and so is an object keyed by them.
    fn gather_ids(&mut self, frame: &Frame, span: Range<usize>) {
        if frame.id_keys > 0 {
            return self.push_token_echo(span, frame.id_keys, Source::Integers, frame.place.path);
        }
        // The elements of a listed array are choices or items, and not tokens.
        if !frame.is_array || frame.has_listed_elements {
            return;
        }
        let mut all_tokens = frame.children;
        let mut gathered = Source::Fractions;
        let mut has_only_numbers = self.fields.len() > frame.first_field;
        for field in &mut self.fields[frame.first_field..] {
            let is_unlisted = field.meaning.is_unlisted_token_echo();
            match &mut field.meaning {
                FieldKind::TokenEcho { tokens, source } if is_unlisted => {
                    // A long packed string is a list of its own, or a file.
                    if *source != Source::Packed || field.span.len() <= MAX_PACKED_ID {
                        *tokens = frame.children.max(*tokens);
                    }
                    all_tokens = all_tokens.max(*tokens);
                    has_only_numbers &= *source != Source::Packed;
                    if *source == Source::Integers {
                        gathered = Source::Integers;
                    }
                }
                _ => has_only_numbers = false,
            }
        }
        if has_only_numbers {
            self.fields.truncate(frame.first_field);
            self.push_token_echo(span, all_tokens, gathered, frame.place.path);
        }
    }

    /// Lists the value itself, if it is a call, a tensor or a part of one.
    #[inline]
    fn describe(&mut self, frame: &Frame, span: Range<usize>) {
        let meaning = match (frame.object, frame.item, frame.place.role) {
            (Some(Object::Tensor), ..) => FieldKind::Tensor,
            (Some(object), Some(Item::Call(form)), _) => {
                FieldKind::Call { form, is_whole: object != Object::CallDelta }
            }
            (Some(object @ (Object::Call | Object::CallDelta)), ..) => {
                FieldKind::Call { form: Form::Function, is_whole: object == Object::Call }
            }
            (Some(_), Some(Item::Text(kind)), _) => return self.retype_answer(frame, kind),
            _ if !frame.place.is_listed => return,
            (.., PathRole::Json | PathRole::JsonDelta | PathRole::Text(Kind::ToolInput)) => {
                FieldKind::Member(Member::Arguments)
            }
            (.., PathRole::Member(member)) => FieldKind::Member(member),
            _ => return,
        };
        self.push(span, Encoding::Raw, meaning, 0);
    }

    fn retype_answer(&mut self, frame: &Frame, actual: Kind) {
        for field in &mut self.fields[frame.first_field..] {
            if let FieldKind::Whole(_, kind @ Kind::Answer)
            | FieldKind::Delta(_, kind @ Kind::Answer) = &mut field.meaning
            {
                *kind = actual;
            }
        }
    }
}

/// The longest packed id is `token_id:1234567`, with its quotes.
const MAX_PACKED_ID: usize = 18;
