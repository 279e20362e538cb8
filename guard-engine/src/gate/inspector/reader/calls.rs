//! Puts a tool call together from its members, which come in any order.

use std::ops::Range;

use super::{Masked, Reader};
use crate::dialect::{Field, Form, Kind, Meaning, Member, Spelling};
use crate::gate::piece::{Call, Key, Piece};

impl Reader {
    pub(super) fn member(&mut self, masked: Masked<'_>, member: Member, field: &Field) {
        if !matches!(member, Member::Shape | Member::Data) {
            let text = self.pieces.store(masked.text(field, &mut self.edited, &mut self.decoded));
            self.members.push((member, field.clone(), text));
        }
    }

    pub(super) fn call(&mut self, field: &Field, form: Form, is_whole: bool) {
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
        let mut call = Call {
            id: find(&[Member::CallId, Member::SpareCallId]),
            namespace: find(&[Member::Namespace]),
            name: find(&[Member::ToolName, Member::CallType]),
            arguments: find(&[Member::Arguments]),
            form,
        };
        // A call that is only announced has an empty object, and its arguments follow as text.
        let is_placeholder = |(member, field, text): &(Member, Field, Range<usize>)| {
            *member == Member::Arguments
                && field.spelling == Spelling::Raw
                && self.pieces.get(text) == "{}"
        };
        if !is_whole && self.members[first..].iter().any(is_placeholder) {
            call.arguments = 0..0;
        }
        // Further arguments, which a client might take instead, are left to be checked as text.
        let mut rest = self.members.split_off(first);
        rest.retain(|(member, _, text)| {
            *member == Member::Arguments && !call.arguments.is_empty() && *text != call.arguments
        });
        self.members.splice(0..0, rest);
        self.push_call(field, call, is_whole);
    }

    /// Arguments outside any call: more of an item's call, or a repeat of it.
    pub(super) fn loose_arguments(&mut self) {
        let mut members = std::mem::take(&mut self.members);
        for (_, field, arguments) in
            members.drain(..).filter(|(member, ..)| *member == Member::Arguments)
        {
            if let Meaning::Delta(..) = field.meaning {
                let call =
                    Call { id: 0..0, namespace: 0..0, name: 0..0, arguments, form: Form::Function };
                self.push_call(&field, call, false);
            } else {
                let key = self.call_key(&field, true);
                self.pieces.all.push(Piece::Text(key, arguments));
            }
        }
        self.members = members;
    }

    fn push_call(&mut self, field: &Field, call: Call<Range<usize>>, is_whole: bool) {
        let (key, arguments) = (self.call_key(field, is_whole), call.arguments.clone());
        self.pieces.all.push(if is_whole {
            Piece::WholeCall(call)
        } else {
            Piece::CallDelta(key, call)
        });
        self.pieces.all.extend((!arguments.is_empty()).then_some(Piece::Text(key, arguments)));
    }

    fn call_key(&self, field: &Field, is_whole: bool) -> Key {
        let (choice, item) =
            if self.has_items { (0, field.choice) } else { (field.choice, field.channel) };
        let item = if is_whole { field.span.start as u64 } else { item };
        Key { choice, item, kind: Kind::ToolInput, is_whole }
    }
}
