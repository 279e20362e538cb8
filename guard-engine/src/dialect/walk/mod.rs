//! Walks JSON beside a table, and lists the fields that the gate has to look at.
//!
//! This is the only reader of a reply. Masking and checks both work from its fields.

mod close;
mod place;
mod values;

use std::ops::Range;

use self::place::Position;
use super::field::{Encoding, Field, FieldKind, Source, hash};
use super::packed::decimal_ids;
use super::role::{Form, Item, Kind, Object, PathRole};
use super::table::Table;
use crate::detect::Syntax;
use crate::wire::json::{JsonError, Text, Token, Tokenizer};

#[derive(Default)]
pub(crate) struct Walker {
    pub(crate) fields: Vec<Field>,
    /// The value has a token echo or a tensor, which text further on may yet change.
    pub(crate) must_stay_whole: bool,
    pub(super) has_tensors: bool,
    /// A tensor says that its data follows the value.
    pub(crate) has_binary_data: bool,
    /// The value has a [`PathRole::Finish`] member, whatever that says.
    pub(crate) has_finish_member: bool,
    /// A 0 or a 1 that stands alone is a flag, and needs a field only to be reported.
    pub(super) lists_flags: bool,
    /// The value has ended at this offset.
    pub(super) end: usize,
    tokenizer: Tokenizer,
    frames: Vec<Frame>,
    /// This is where the value after the last key lies.
    member: Option<Position>,
    token_echo: Option<OpenTokenEcho>,
    scratch: Vec<u8>,
    /// Only a request has this limit. Each token takes many times its size in memory.
    max_tokens: Option<usize>,
    tokens: usize,
}

/// An open object or array.
struct Frame {
    place: Position,
    /// The container starts at this offset, unless those bytes have left.
    start: Option<usize>,
    is_array: bool,
    children: usize,
    first_field: usize,
    /// The root and each element have an identity, which tells them from their siblings.
    identity: Option<Identity>,
    object: Option<Object>,
    item: Option<Item>,
    /// This many of the object's keys are numbers that no table lists.
    id_keys: usize,
    /// This is the position, from 1, of the array's last element that is an unlisted number.
    last_number: usize,
    /// This many of the container's unlisted numbers could be ids.
    integers: usize,
    has_listed_elements: bool,
}

#[derive(Clone, Copy, Default)]
struct Identity {
    position: u64,
    index: Option<u64>,
    choice: Option<u64>,
}

struct OpenTokenEcho {
    field: usize,
    depth: usize,
    counts: bool,
    /// The text inside the echo is of this kind.
    kind: Kind,
    /// This is the depth of the outermost open array, whose elements are successive tokens.
    sequence: Option<usize>,
}

impl Walker {
    /// A request's texts have no channels.
    pub(crate) fn for_request(max_tokens: usize) -> Self {
        Self { max_tokens: Some(max_tokens), ..Self::default() }
    }

    /// Starts on a new value at `position`. The fields found so far stay.
    pub(crate) fn begin(&mut self, position: usize) {
        self.tokenizer.reset(position);
        self.frames.clear();
        self.member = None;
        self.token_echo = None;
        self.has_finish_member = false;
        self.must_stay_whole = false;
    }

    /// Goes on to the end of `json`. Unless `is_whole`, it may be called again with more.
    pub(crate) fn walk(
        &mut self,
        table: &Table,
        json: &[u8],
        is_whole: bool,
    ) -> Result<(), JsonError> {
        let limit = self.max_tokens.unwrap_or(usize::MAX);
        while let Some(token) = self.tokenizer.next(json, is_whole)? {
            self.tokens += usize::from(!matches!(token, Token::Close(_)));
            if self.tokens > limit {
                return Err(JsonError::TooMany(limit));
            }
            match token {
                Token::Key(key) => self.key(table, json, key),
                Token::Open(at) => self.open(table, at, json[at] == b'['),
                Token::Close(end) => self.close(end),
                Token::String(text) => self.string(table, json, text),
                Token::Scalar(span) => self.scalar(table, json, span),
            }
        }
        Ok(())
    }

    /// All before this offset has been walked. An unfinished string begins here, with its quote.
    pub(crate) fn position(&self) -> usize {
        self.tokenizer.position()
    }

    /// How many keys and values a request has had so far.
    pub(crate) fn tokens(&self) -> usize {
        self.tokens
    }

    /// Forgets the fields so far, and returns how many bytes the caller must drop from the front
    /// of its JSON. Do not call it while the value [must stay whole](Self::must_stay_whole).
    pub(crate) fn rebase(&mut self) -> usize {
        self.fields.clear();
        for frame in &mut self.frames {
            frame.first_field = 0;
            frame.start = None;
        }
        self.tokenizer.rebase()
    }

    fn key(&mut self, table: &Table, json: &[u8], key: Text) {
        let Some(frame) = self.frames.last_mut() else { return };
        let parent = frame.place;
        let position = frame.children as u64;
        frame.children += 1;
        let encoding = Encoding::of(&key);
        let name = encoding.decode(&json[key.span.clone()], &mut self.scratch);
        let node = parent.node.and_then(|node| table.member(node, name));
        let in_token_echo = self.token_echo.is_some();
        let is_token = parent.role == PathRole::TokenKeys;
        // Tokens and their ids differ in each event; what continues is their rank.
        let by_rank = is_token || (in_token_echo && name.iter().all(u8::is_ascii_digit));
        let step = if by_rank { position } else { hash(name) };
        let is_generated = matches!(parent.role, PathRole::Json | PathRole::JsonDelta);
        let is_text = node.is_none() && (is_generated || !is_field_name(name));
        let is_bytes = in_token_echo && name == b"bytes";
        let argument = parent.argument.or(is_generated.then_some(step));
        let mut place = Position { is_bytes, argument, ..parent.member(table, node, step) };
        // Any text may come as a list of parts, such as `{"type": "text", "text": "Hi"}`.
        if matches!(parent.role, PathRole::Delta(..) | PathRole::Text(_)) && !place.is_listed {
            match name {
                b"text" => place.role = parent.role,
                b"type" => place.role = PathRole::Label,
                _ => {}
            }
        }
        self.member = Some(place);
        if is_token {
            self.push(key.span, encoding, self.token(), place.path);
        } else if is_text && is_generated {
            self.push(key.span, encoding, FieldKind::Argument(Syntax::Plain, Some(0)), 0);
        } else if is_text {
            let is_distrusted = table.distrusts_unlisted && !in_token_echo;
            let is_id = !matches!(place.role, PathRole::Echo | PathRole::Payload)
                && decimal_ids(name).is_some();
            frame.id_keys += usize::from(is_distrusted && is_id);
            // `ids_b64` is an example. A rule may match it, but it is no part of a reply's text.
            let is_name = name.contains(&b'_')
                && name.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            if is_id || is_name || !is_distrusted || place.is_safe() {
                return self.push(
                    key.span,
                    encoding,
                    FieldKind::Whole(Syntax::Plain, Kind::Echo),
                    0,
                );
            }
            // Its text is the key itself, so what continues is its rank.
            let ranked = Position { is_in_list: true, ..parent.member(table, None, 0) };
            self.unlisted_text(ranked, Some(position), key.span, encoding);
        }
    }

    /// Returns where the next value lies and, for an element, what tells it from its siblings.
    #[inline]
    fn place(&mut self, table: &Table) -> (Position, Option<u64>) {
        if let Some(place) = self.member.take() {
            return (place, None);
        }
        let depth = self.frames.len();
        let Some(array) = self.frames.last_mut() else { return (Position::root(table), Some(0)) };
        array.children += 1;
        let place = array.place.element(table);
        array.has_listed_elements = place.node.is_some();
        // The parts of a text that comes as a list are all one text.
        if matches!(array.place.role, PathRole::Delta(..)) {
            return (place, None);
        }
        let is_sequence = array.place.is_bytes
            || self
                .token_echo
                .as_ref()
                .is_some_and(|token_echo| token_echo.sequence == Some(depth));
        (place, Some(if is_sequence { 0 } else { array.children as u64 - 1 }))
    }

    fn open(&mut self, table: &Table, at: usize, is_array: bool) {
        let (mut place, position) = self.place(table);
        // Lenient clients take one call for a list of one.
        if let Some(element) =
            place.node.filter(|_| !is_array).and_then(|node| table.lone_element(node))
        {
            place.node = Some(element);
        }
        self.signal(place, at..at + 1);
        let depth = self.frames.len() + 1;
        if let Some(source) = place.token_echo_source().filter(|_| self.token_echo.is_none()) {
            let field = self.fields.len();
            let counts = place.role == PathRole::Tokens;
            let kind = place.kind_in_token_echo();
            self.token_echo = Some(OpenTokenEcho { field, depth, counts, kind, sequence: None });
            self.push_token_echo(at..at, 0, source, place.path);
        }
        if let Some(token_echo) = &mut self.token_echo
            && is_array
            && !place.is_bytes
            && place.role != PathRole::Alternatives
        {
            token_echo.sequence.get_or_insert(depth);
        }
        let object = place.node.filter(|_| !is_array).and_then(|node| table.object(node));
        match object {
            Some(Object::CustomCall) => self.classify(Item::Call(Form::Custom)),
            Some(Object::Tensor) => (self.has_tensors, self.must_stay_whole) = (true, true),
            _ => {}
        }
        // All of an argument belongs to its call.
        let position = position.filter(|_| place.argument.is_none() && self.max_tokens.is_none());
        // The replies to a batch are each a choice.
        let is_choice =
            object == Some(Object::Choice) || matches!(&self.frames[..], [root] if root.is_array);
        let identity = position.map(|position| Identity {
            position,
            index: None,
            choice: is_choice.then_some(position),
        });
        self.frames.push(Frame {
            place,
            start: Some(at),
            is_array,
            children: 0,
            first_field: self.fields.len(),
            identity,
            object,
            item: None,
            id_keys: 0,
            last_number: 0,
            integers: 0,
            has_listed_elements: false,
        });
    }

    /// Says what the innermost open object is.
    fn classify(&mut self, item: Item) {
        if let Some(frame) = self.frames.last_mut() {
            frame.item = Some(item);
        }
    }

    fn token(&self) -> FieldKind {
        let sequence = self.token_echo.as_ref().and_then(|token_echo| token_echo.sequence);
        let place = sequence.map_or(0, |depth| self.frames[depth - 1].children.saturating_sub(1));
        let kind = self.token_echo.as_ref().map_or(Kind::Tokens, |token_echo| token_echo.kind);
        FieldKind::Token { place, kind }
    }

    fn push_token_echo(&mut self, span: Range<usize>, tokens: usize, source: Source, channel: u64) {
        self.must_stay_whole = true;
        self.push(span, Encoding::Raw, FieldKind::TokenEcho { tokens, source }, channel);
    }

    #[inline]
    fn push(&mut self, span: Range<usize>, encoding: Encoding, meaning: FieldKind, channel: u64) {
        self.fields.push(Field { span, encoding, meaning, choice: 0, channel, list: 0 });
    }
}

/// Tells whether a key reads like part of a protocol, and not like text.
fn is_field_name(key: &[u8]) -> bool {
    key.len() <= 40 && key.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'_'))
}
