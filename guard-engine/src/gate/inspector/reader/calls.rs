//! Puts a tool call together from its members, which come in any order.

use std::ops::Range;

use super::{Masked, Reader};
use crate::dialect::{Encoding, Field, FieldKind, Form, Member};
use crate::gate::piece::{Call, Key, Piece};

impl Reader {
    pub(super) fn member(&mut self, masked: Masked<'_>, member: Member, field: &Field) {
        if !matches!(member, Member::Shape | Member::Data) {
            let text = self.pieces.store(masked.text(field, &mut self.edited, &mut self.decoded));
            self.members.push((member, field.clone(), text));
        }
    }

    pub(super) fn call(&mut self, masked: Masked<'_>, field: &Field, form: Form, is_whole: bool) {
        let is_inside =
            |(_, member, _): &&(Member, Field, _)| member.span.start >= field.span.start;
        let first = self.members.len() - self.members.iter().rev().take_while(is_inside).count();
        let find = |wanted: &[Member]| {
            let found =
                |wanted| self.members[first..].iter().find(|(member, ..)| *member == wanted);
            wanted
                .iter()
                .copied()
                .find_map(found)
                .map(|(.., text)| text.clone())
                .unwrap_or_default()
        };
        let count =
            |wanted| self.members[first..].iter().filter(|(member, ..)| *member == wanted).count();
        let mut call = Call {
            id: find(&[Member::CallId, Member::SpareCallId]),
            namespace: find(&[Member::Namespace]),
            name: find(&[Member::ToolName, Member::CallType]),
            arguments: find(&[Member::Arguments]),
            form,
            is_ambiguous: count(Member::ToolName) > 1 || count(Member::Arguments) > 1,
            is_masked: masked.edits.touch(field.span.clone()),
        };
        let members = self.members.split_off(first);
        for (_, member, text) in
            members.into_iter().filter(|(member, ..)| *member == Member::Arguments)
        {
            if text != call.arguments {
                self.pieces.all.push(Piece::Text(self.call_key(&member, true), text));
            } else if !is_whole
                && member.encoding == Encoding::Raw
                && self.pieces.get(&text) == "{}"
            {
                // The call is only announced, and its arguments follow as text.
                call.arguments = 0..0;
            }
        }
        self.push_call(field, call, is_whole);
    }

    /// Arguments outside any call: more of an item's call, or a repeat of it.
    pub(super) fn loose_arguments(&mut self, masked: Masked<'_>) {
        let mut members = std::mem::take(&mut self.members);
        for (_, field, arguments) in
            members.drain(..).filter(|(member, ..)| *member == Member::Arguments)
        {
            if let FieldKind::Delta(..) = field.meaning {
                let (id, namespace, name) = Default::default();
                let call = Call {
                    id,
                    namespace,
                    name,
                    arguments,
                    form: Form::Function,
                    is_ambiguous: false,
                    is_masked: masked.edits.touch(field.span.clone()),
                };
                self.push_call(&field, call, false);
            } else {
                let key = self.call_key(&field, true);
                self.pieces.all.push(Piece::Text(key, arguments));
            }
        }
        self.members = members;
    }

    fn push_call(&mut self, field: &Field, call: Call<Range<usize>>, is_whole: bool) {
        let key = self.call_key(field, is_whole);
        let arguments = call.arguments.clone();
        self.pieces.all.push(if is_whole {
            Piece::WholeCall(call)
        } else {
            Piece::CallDelta(key, call)
        });
        self.pieces.all.extend((!arguments.is_empty()).then_some(Piece::Text(key, arguments)));
    }

    fn call_key(&self, field: &Field, is_whole: bool) -> Key {
        let key = Key::of_call(field, self.has_items);
        if is_whole { Key { item: field.span.start as u64, is_whole, ..key } } else { key }
    }
}
