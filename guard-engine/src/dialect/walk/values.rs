//! Turns strings and numbers into fields, by their roles.

use std::ops::Range;

use super::Walker;
use super::place::Position;
use crate::detect::Syntax;
use crate::dialect::field::{Encoding, Field, FieldKind, Source, hash, mix, number};
use crate::dialect::packed::{Packed, is_label, is_payload};
use crate::dialect::role::{Form, Item, Kind, Member, PathRole, Switch};
use crate::dialect::table::Table;
use crate::wildcard::matches_wildcards;
use crate::wire::json::Text;

impl Walker {
    pub(super) fn string(&mut self, table: &Table, json: &[u8], text: Text) {
        let (place, position) = self.place(table);
        let span = text.span.clone();
        let encoding = Encoding::of(&text);
        let content = &json[span.clone()];
        if content.is_empty() && place.role != PathRole::Growing {
            return;
        }
        self.signal(place, span.clone());
        self.mark(place, content, span.clone(), encoding);
        let ranked = position.map_or(place.path, |position| mix(place.path, position));
        let whole = |kind| FieldKind::Whole(Syntax::Plain, kind);
        let (meaning, channel) = match place.role {
            PathRole::Payload | PathRole::Audio | PathRole::Shadow if is_payload(content) => return,
            _ if is_label_role(place.role) && is_label(content) => return,
            _ if self.token_echo.is_some() => (self.token(), ranked),
            _ if place.token_echo_source().is_some() => {
                (FieldKind::Token { place: 0, kind: place.kind_in_token_echo() }, ranked)
            }
            PathRole::Delta(name, kind) => {
                (FieldKind::Delta(Syntax::Plain, kind), hash(name.as_bytes()))
            }
            PathRole::Growing => (FieldKind::Growing, ranked),
            PathRole::Json if place.is_listed => (FieldKind::Argument(Syntax::Json, None), 0),
            PathRole::JsonDelta if place.is_listed => {
                (FieldKind::Delta(Syntax::Json, Kind::ToolInput), 0)
            }
            PathRole::Json | PathRole::JsonDelta => {
                (FieldKind::Argument(Syntax::Plain, place.argument.or(Some(0))), 0)
            }
            PathRole::Member(Member::ToolName) => (whole(Kind::ToolName), 0),
            PathRole::Text(Kind::ToolInput) => (whole(Kind::ToolInput), 0),
            PathRole::Metadata if Position::root(table).role == PathRole::Complete => {
                self.unpack(json, &text, ranked);
                (whole(Kind::Echo), 0)
            }
            // Only numbers and files are safe at such a place, and no text is.
            PathRole::Count | PathRole::Metadata | PathRole::Payload
                if table.distrusts_unlisted
                    && (place.role != PathRole::Payload || !is_label(content)) =>
            {
                self.unpack(json, &text, ranked);
                let place = Position { role: Position::root(table).role, ..place };
                return self.unlisted_text(place, position, span, encoding);
            }
            _ if !table.distrusts_unlisted || place.is_safe() => (whole(Kind::Echo), 0),
            PathRole::Text(kind) => return self.listed_text(place, span, encoding, kind),
            PathRole::FinalText | PathRole::Member(Member::Data) => {
                return self.listed_text(place, span, encoding, Kind::Answer);
            }
            _ => {
                self.unpack(json, &text, ranked);
                return self.unlisted_text(place, position, span, encoding);
            }
        };
        self.push(span, encoding, meaning, channel);
    }

    #[inline]
    pub(super) fn scalar(&mut self, table: &Table, json: &[u8], span: Range<usize>) {
        let (place, _) = self.place(table);
        let content = &json[span.clone()];
        match (place.role, content) {
            (PathRole::Finish, b"null" | b"false") => return self.has_finish_member = true,
            (_, b"null") => return,
            (PathRole::Switch(switch), _) => return self.switch(switch, content, span),
            (_, b"false") => return,
            _ => {}
        }
        self.signal(place, span.clone());
        match place.role {
            _ if place.is_bytes => self.push(span, Encoding::Bytes, self.token(), place.path),
            _ if self.token_echo.is_some() => {}
            PathRole::Count | PathRole::Echo | PathRole::Payload | PathRole::Label => {}
            PathRole::Choice | PathRole::Index => {
                self.identify(place, number(content).unwrap_or(0), span)
            }
            PathRole::Ids if self.last_is(FieldKind::TokenPrompt) => {}
            PathRole::Ids => self.push(span, Encoding::Raw, FieldKind::TokenPrompt, 0),
            PathRole::Tokens => self.push_token_echo(span, 1, Source::Reply, place.path),
            PathRole::Shadow => self.push_token_echo(span, 0, Source::Prompt, place.path),
            PathRole::Json | PathRole::JsonDelta => {
                if place.is_listed {
                    self.push(span.clone(), Encoding::Raw, FieldKind::Member(Member::Arguments), 0);
                }
                let meaning = FieldKind::Argument(Syntax::Json, place.argument);
                self.push(span, Encoding::Number, meaning, 0);
            }
            PathRole::Special => self.classify(Item::Text(Kind::Echo)),
            PathRole::Member(member @ Member::BinarySize) => {
                self.has_binary_data = true;
                self.push(span, Encoding::Raw, FieldKind::Member(member), 0)
            }
            _ if content == b"true" || !table.distrusts_unlisted => {}
            _ => self.unlisted_number(place, content, span),
        }
    }

    /// Notes a field that says something by being there.
    #[inline]
    pub(super) fn signal(&mut self, place: Position, span: Range<usize>) {
        let meaning = match place.role {
            _ if !place.is_listed => return,
            PathRole::Finish | PathRole::FinalText => {
                self.has_finish_member = true;
                FieldKind::Finish
            }
            PathRole::Error => FieldKind::Error,
            PathRole::EventType => FieldKind::EventType,
            PathRole::Format => FieldKind::Format,
            PathRole::Embeds => FieldKind::TokenPrompt,
            _ => return,
        };
        self.push(span, Encoding::Raw, meaning, 0);
    }

    /// Notes what a string does besides being text.
    #[inline]
    fn mark(&mut self, place: Position, content: &[u8], span: Range<usize>, encoding: Encoding) {
        let with_quotes = span.start - 1..span.end + 1;
        if let Some(source) = place.token_echo_source().filter(|_| self.token_echo.is_none()) {
            let tokens = usize::from(place.role == PathRole::Tokens);
            return self.push_token_echo(with_quotes, tokens, source, place.path);
        }
        let meaning = match place.role {
            PathRole::Stop => FieldKind::Stop,
            _ if !place.is_listed => return,
            PathRole::Model => FieldKind::Model,
            PathRole::User => FieldKind::User,
            PathRole::Switch(switch) => return self.switch(switch, content, with_quotes),
            PathRole::Choice | PathRole::Index => return self.identify(place, hash(content), span),
            PathRole::Delta(_, Kind::ToolName) => FieldKind::Member(Member::ToolName),
            PathRole::Json | PathRole::Text(Kind::ToolInput) => {
                FieldKind::Member(Member::Arguments)
            }
            PathRole::Member(member) => {
                // An event's own item may be known by nothing else.
                if let (Member::SpareCallId, [root, _]) = (member, &mut self.frames[..])
                    && let Some(identity) = &mut root.identity
                {
                    identity.choice.get_or_insert(hash(content));
                }
                FieldKind::Member(member)
            }
            PathRole::ItemType(items) => {
                let word = encoding.decode(content, &mut self.scratch);
                let fits = |pattern: &str| matches_wildcards(pattern.as_bytes(), word);
                let Some(&(_, item)) = items.iter().find(|(pattern, _)| fits(pattern)) else {
                    return;
                };
                self.classify(item);
                if item != Item::Call(Form::Builtin) {
                    return;
                }
                FieldKind::Member(Member::CallType)
            }
            _ => return,
        };
        self.push(span, encoding, meaning, 0);
    }

    fn listed_text(&mut self, place: Position, span: Range<usize>, encoding: Encoding, kind: Kind) {
        let list = if place.is_in_list { place.path } else { 0 };
        let meaning = FieldKind::Whole(Syntax::Plain, kind);
        self.fields.push(Field { encoding, list, ..Field::raw(span, meaning) });
    }

    pub(super) fn unlisted_text(
        &mut self,
        place: Position,
        position: Option<u64>,
        span: Range<usize>,
        encoding: Encoding,
    ) {
        let meaning = match place.role {
            PathRole::Unlisted => FieldKind::Unlisted,
            _ => FieldKind::Whole(Syntax::Plain, Kind::Unlisted),
        };
        let channel = position.map_or(place.path, |position| mix(place.path, position));
        let list = if place.is_in_list { place.path } else { 0 };
        self.fields.push(Field { span, encoding, meaning, choice: 0, channel, list });
    }

    /// An unlisted string that may hold numbers is a token echo as well as a text.
    fn unpack(&mut self, json: &[u8], text: &Text, channel: u64) {
        let span = text.span.clone();
        let decoded = Encoding::of(text).decode(&json[span.clone()], &mut self.scratch);
        let Some(Packed { tokens, is_text }) = Packed::find(decoded) else { return };
        self.push_token_echo(span.start - 1..span.end + 1, tokens, Source::Packed, channel);
        if is_text {
            let meaning = FieldKind::Token { place: 0, kind: Kind::Tokens };
            self.push(span, Encoding::Base64, meaning, mix(channel, 2));
        }
    }

    /// Neighbours in an array share one field, so that a long one takes no memory.
    fn unlisted_number(&mut self, place: Position, content: &[u8], span: Range<usize>) {
        let digits = content.strip_suffix(b".0").unwrap_or(content);
        // Scores and vectors have zeros and ones too.
        let is_integer = number(digits).is_some_and(|value| value > 1);
        let source = |is_integer| if is_integer { Source::Integers } else { Source::Fractions };
        let Some(array) = self.frames.last_mut().filter(|frame| frame.is_array) else {
            if self.lists_flags || !matches!(digits, b"0" | b"1") {
                self.push_token_echo(span, 1, source(is_integer), place.path);
            }
            return;
        };
        array.integers += usize::from(is_integer);
        let previous = std::mem::replace(&mut array.last_number, array.children);
        let run = self.fields.last_mut().filter(|_| previous > 0 && previous + 1 == array.children);
        match run {
            Some(Field {
                span: run,
                meaning: FieldKind::TokenEcho { tokens, source: all },
                ..
            }) => {
                run.end = span.end;
                *tokens += 1;
                *all = source(2 * array.integers >= *tokens);
            }
            _ => self.push_token_echo(span, 1, source(is_integer), place.path),
        }
    }

    /// Reads a flag as pydantic does, which takes strings and numbers too.
    fn switch(&mut self, switch: Switch, content: &[u8], span: Range<usize>) {
        let word = Encoding::Escaped.decode(content, &mut self.scratch).to_ascii_lowercase();
        let is_on = match switch {
            Switch::OutputMode => word != b"tokens",
            _ if str::from_utf8(&word).is_ok_and(|word| word.parse() == Ok(1.0)) => true,
            _ => matches!(&word[..], b"true" | b"t" | b"yes" | b"y" | b"on"),
        };
        self.push(span, Encoding::Raw, FieldKind::Switch(switch, is_on), 0);
    }

    fn identify(&mut self, place: Position, value: u64, span: Range<usize>) {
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
        if place.role == PathRole::Choice {
            identity.choice = Some(value);
            self.push(span, Encoding::Raw, FieldKind::Choice, 0);
        }
    }

    fn last_is(&self, meaning: FieldKind) -> bool {
        self.fields.last().is_some_and(|field| field.meaning == meaning)
    }
}

/// Tells whether a short word in this role is the protocol's, and no text.
#[inline]
fn is_label_role(role: PathRole) -> bool {
    match role {
        PathRole::Member(member) => !matches!(member, Member::ToolName | Member::Data),
        PathRole::Label
        | PathRole::Model
        | PathRole::Finish
        | PathRole::EventType
        | PathRole::ItemType(_) => true,
        PathRole::Choice | PathRole::Index => true,
        _ => false,
    }
}
