//! Turns strings and numbers into fields, by their roles.

use std::ops::Range;

use super::Walker;
use super::place::Place;
use crate::detect::Syntax;
use crate::dialect::field::{Field, Meaning, Source, Spelling, hash, mix, number};
use crate::dialect::packed::{Packed, is_label, is_payload};
use crate::dialect::role::{Form, Item, Kind, Member, Role, Switch};
use crate::dialect::table::Table;
use crate::text::matches_wildcards;
use crate::wire::json::Text;

impl Walker {
    pub(super) fn string(&mut self, table: &Table, json: &[u8], text: Text) {
        let (place, position) = self.place(table);
        let (span, spelling) = (text.span.clone(), Spelling::of(&text));
        let content = &json[span.clone()];
        if content.is_empty() && place.role != Role::Growing {
            return;
        }
        self.signal(place, span.clone());
        self.mark(place, content, span.clone(), spelling);
        let ranked = position.map_or(place.path, |position| mix(place.path, position));
        let whole = |kind| Meaning::Whole(Syntax::Plain, kind);
        let (meaning, channel) = match place.role {
            Role::Payload | Role::Audio | Role::Shadow if is_payload(content) => return,
            _ if is_label_role(place.role) && is_label(content) => return,
            _ if self.mirror.is_some() => (self.token(), ranked),
            _ if place.mirror_source().is_some() => {
                (Meaning::Token { place: 0, kind: place.kind_in_mirror() }, ranked)
            }
            Role::Delta(name, kind) => (Meaning::Delta(Syntax::Plain, kind), hash(name.as_bytes())),
            Role::Growing => (Meaning::Growing, ranked),
            Role::Json if place.is_listed => (Meaning::Argument(Syntax::Json, None), 0),
            Role::JsonDelta if place.is_listed => {
                (Meaning::Delta(Syntax::Json, Kind::ToolInput), 0)
            }
            Role::Json | Role::JsonDelta => {
                (Meaning::Argument(Syntax::Plain, place.argument.or(Some(0))), 0)
            }
            Role::Member(Member::ToolName) => (whole(Kind::ToolName), 0),
            Role::Text(Kind::ToolInput) => (whole(Kind::ToolInput), 0),
            Role::Metadata if Place::root(table).role == Role::Complete => {
                self.unpack(json, &text, ranked);
                (whole(Kind::Echo), 0)
            }
            // Only numbers and files are safe at such a place, and no text is.
            Role::Count | Role::Metadata | Role::Payload
                if table.distrusts_unlisted
                    && (place.role != Role::Payload || !is_label(content)) =>
            {
                self.unpack(json, &text, ranked);
                let place = Place { role: Place::root(table).role, ..place };
                return self.unlisted_text(place, position, span, spelling);
            }
            _ if !table.distrusts_unlisted || place.is_safe() => (whole(Kind::Echo), 0),
            Role::Text(kind) => return self.listed_text(place, span, spelling, kind),
            Role::FinalText | Role::Member(Member::Data) => {
                return self.listed_text(place, span, spelling, Kind::Answer);
            }
            _ => {
                self.unpack(json, &text, ranked);
                return self.unlisted_text(place, position, span, spelling);
            }
        };
        self.push(span, spelling, meaning, channel);
    }

    #[inline]
    pub(super) fn scalar(&mut self, table: &Table, json: &[u8], span: Range<usize>) {
        let (place, _) = self.place(table);
        let content = &json[span.clone()];
        match (place.role, content) {
            (Role::Finish, b"null" | b"false") => return self.has_finish_member = true,
            (_, b"null") => return,
            (Role::Switch(switch), _) => return self.switch(switch, content, span),
            (_, b"false") => return,
            _ => {}
        }
        self.signal(place, span.clone());
        match place.role {
            _ if place.is_bytes => self.push(span, Spelling::Bytes, self.token(), place.path),
            _ if self.mirror.is_some() => {}
            Role::Count | Role::Echo | Role::Payload | Role::Label => {}
            Role::Choice | Role::Index => self.identify(place, number(content).unwrap_or(0), span),
            Role::Ids if self.last_is(Meaning::TokenPrompt) => {}
            Role::Ids => self.push(span, Spelling::Raw, Meaning::TokenPrompt, 0),
            Role::Tokens => self.push_mirror(span, 1, Source::Reply, place.path),
            Role::Shadow => self.push_mirror(span, 0, Source::Prompt, place.path),
            Role::Json | Role::JsonDelta => {
                if place.is_listed {
                    self.push(span.clone(), Spelling::Raw, Meaning::Member(Member::Arguments), 0);
                }
                let meaning = Meaning::Argument(Syntax::Json, place.argument);
                self.push(span, Spelling::Number, meaning, 0);
            }
            Role::Special => self.classify(Item::Text(Kind::Echo)),
            Role::Member(member @ Member::BinarySize) => {
                self.has_binary_data = true;
                self.push(span, Spelling::Raw, Meaning::Member(member), 0)
            }
            _ if content == b"true" || !table.distrusts_unlisted => {}
            _ => self.unlisted_number(place, content, span),
        }
    }

    /// Notes a field that says something by being there.
    #[inline]
    pub(super) fn signal(&mut self, place: Place, span: Range<usize>) {
        let meaning = match place.role {
            _ if !place.is_listed => return,
            Role::Finish | Role::FinalText => {
                self.has_finish_member = true;
                Meaning::Finish
            }
            Role::Error => Meaning::Error,
            Role::EventType => Meaning::EventType,
            Role::Format => Meaning::Format,
            Role::Embeds => Meaning::TokenPrompt,
            _ => return,
        };
        self.push(span, Spelling::Raw, meaning, 0);
    }

    /// Notes what a string does besides being text.
    #[inline]
    fn mark(&mut self, place: Place, content: &[u8], span: Range<usize>, spelling: Spelling) {
        let with_quotes = span.start - 1..span.end + 1;
        if let Some(source) = place.mirror_source().filter(|_| self.mirror.is_none()) {
            let tokens = usize::from(place.role == Role::Tokens);
            return self.push_mirror(with_quotes, tokens, source, place.path);
        }
        let meaning = match place.role {
            Role::Stop => Meaning::Stop,
            _ if !place.is_listed => return,
            Role::Model => Meaning::Model,
            Role::Switch(switch) => return self.switch(switch, content, with_quotes),
            Role::Choice | Role::Index => return self.identify(place, hash(content), span),
            Role::Delta(_, Kind::ToolName) => Meaning::Member(Member::ToolName),
            Role::Json | Role::Text(Kind::ToolInput) => Meaning::Member(Member::Arguments),
            Role::Member(member) => {
                // An event's own item may be known by nothing else.
                if let (Member::SpareCallId, [root, _]) = (member, &mut self.frames[..])
                    && let Some(identity) = &mut root.identity
                {
                    identity.choice.get_or_insert(hash(content));
                }
                Meaning::Member(member)
            }
            Role::ItemType(items) => {
                let word = spelling.decode(content, &mut self.scratch);
                let fits = |pattern: &str| matches_wildcards(pattern.as_bytes(), word);
                let Some(&(_, item)) = items.iter().find(|(pattern, _)| fits(pattern)) else {
                    return;
                };
                self.classify(item);
                if item != Item::Call(Form::Builtin) {
                    return;
                }
                Meaning::Member(Member::CallType)
            }
            _ => return,
        };
        self.push(span, spelling, meaning, 0);
    }

    fn listed_text(&mut self, place: Place, span: Range<usize>, spelling: Spelling, kind: Kind) {
        let list = if place.is_in_list { place.path } else { 0 };
        let meaning = Meaning::Whole(Syntax::Plain, kind);
        self.fields.push(Field { spelling, list, ..Field::raw(span, meaning) });
    }

    pub(super) fn unlisted_text(
        &mut self,
        place: Place,
        position: Option<u64>,
        span: Range<usize>,
        spelling: Spelling,
    ) {
        let meaning = match place.role {
            Role::Unlisted => Meaning::Unlisted,
            _ => Meaning::Whole(Syntax::Plain, Kind::Unlisted),
        };
        let channel = position.map_or(place.path, |position| mix(place.path, position));
        let list = if place.is_in_list { place.path } else { 0 };
        self.fields.push(Field { span, spelling, meaning, choice: 0, channel, list });
    }

    /// An unlisted string that may hold numbers is a mirror as well as a text.
    fn unpack(&mut self, json: &[u8], text: &Text, channel: u64) {
        let span = text.span.clone();
        let decoded = Spelling::of(text).decode(&json[span.clone()], &mut self.scratch);
        let Some(Packed { tokens, is_text }) = Packed::find(decoded) else { return };
        self.push_mirror(span.start - 1..span.end + 1, tokens, Source::Packed, channel);
        if is_text {
            let meaning = Meaning::Token { place: 0, kind: Kind::Tokens };
            self.push(span, Spelling::Base64, meaning, mix(channel, 2));
        }
    }

    /// Neighbours in an array share one field, so that a long one takes no memory.
    fn unlisted_number(&mut self, place: Place, content: &[u8], span: Range<usize>) {
        let digits = content.strip_suffix(b".0").unwrap_or(content);
        // Scores and vectors have zeros and ones too.
        let is_integer = number(digits).is_some_and(|value| value > 1);
        let source = |is_integer| if is_integer { Source::Integers } else { Source::Fractions };
        let Some(array) = self.frames.last_mut().filter(|frame| frame.is_array) else {
            if self.lists_flags || !matches!(digits, b"0" | b"1") {
                self.push_mirror(span, 1, source(is_integer), place.path);
            }
            return;
        };
        array.integers += usize::from(is_integer);
        let previous = std::mem::replace(&mut array.last_number, array.children);
        let run = self.fields.last_mut().filter(|_| previous > 0 && previous + 1 == array.children);
        match run {
            Some(Field { span: run, meaning: Meaning::Mirror { tokens, source: all }, .. }) => {
                run.end = span.end;
                *tokens += 1;
                *all = source(2 * array.integers >= *tokens);
            }
            _ => self.push_mirror(span, 1, source(is_integer), place.path),
        }
    }

    /// Reads a flag as pydantic does, which takes strings and numbers too.
    fn switch(&mut self, switch: Switch, content: &[u8], span: Range<usize>) {
        let word = Spelling::Escaped.decode(content, &mut self.scratch).to_ascii_lowercase();
        let is_on = match switch {
            Switch::OutputMode => word != b"tokens",
            _ if str::from_utf8(&word).is_ok_and(|word| word.parse() == Ok(1.0)) => true,
            _ => matches!(&word[..], b"true" | b"t" | b"yes" | b"y" | b"on"),
        };
        self.push(span, Spelling::Raw, Meaning::Switch(switch, is_on), 0);
    }

    fn identify(&mut self, place: Place, value: u64, span: Range<usize>) {
        let scope = self
            .frames
            .iter_mut()
            .enumerate()
            .rev()
            .find_map(|(depth, frame)| Some((depth, frame.identity.as_mut()?)));
        let Some((depth, identity)) = scope else { return };
        // The root may have several indexes, in any order.
        let weight = if depth == 0 { place.path | 1 } else { 1 };
        identity.index = Some(identity.index.unwrap_or(0).wrapping_add(value.wrapping_mul(weight)));
        if place.role == Role::Choice {
            identity.choice = Some(value);
            self.push(span, Spelling::Raw, Meaning::Choice, 0);
        }
    }

    fn last_is(&self, meaning: Meaning) -> bool {
        self.fields.last().is_some_and(|field| field.meaning == meaning)
    }
}

/// Whether a short word in this role is the protocol's, and no text.
#[inline]
fn is_label_role(role: Role) -> bool {
    match role {
        Role::Member(member) => !matches!(member, Member::ToolName | Member::Data),
        Role::Label | Role::Model | Role::Finish | Role::EventType | Role::ItemType(_) => true,
        Role::Choice | Role::Index => true,
        _ => false,
    }
}
