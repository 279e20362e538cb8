//! A place in an event that the gate has to look at, and what it means.

use std::io::Write;
use std::ops::Range;

use super::packed;
use super::role::{Form, Kind, Member, Switch};
use crate::detect::Syntax;
use crate::wire::escape;
use crate::wire::json::Text;

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub(crate) span: Range<usize>,
    pub(crate) encoding: Encoding,
    pub(crate) meaning: FieldKind,
    /// The field belongs to this choice.
    pub(crate) choice: u64,
    /// The channel is the same in each event that continues this text.
    pub(crate) channel: u64,
    /// This value is the same for this string in each element of a list, since those may spell one
    /// text together. It is 0 outside any list.
    pub(crate) list: u64,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum FieldKind {
    Whole(Syntax, Kind),
    /// This is a tool call's complete arguments or, with the hash of its name, a text within one of
    /// them.
    Argument(Syntax, Option<u64>),
    Delta(Syntax, Kind),
    Growing,
    /// This is a string that may be complete, or may go on in the next event or element.
    Unlisted,
    /// This value is emptied if anything is masked. It stands for `tokens` tokens.
    TokenEcho {
        tokens: usize,
        source: Source,
    },
    /// This is text inside the token echo before it, for the token at this place.
    Token {
        place: usize,
        kind: Kind,
    },
    /// Marks a part of the next call or tensor whose span holds it.
    Member(Member),
    Call {
        form: Form,
        is_whole: bool,
    },
    Tensor,
    Choice,
    /// The texts of a choice have ended.
    Finish,
    /// The texts of one item of an answer have ended, or one of them has.
    EndOfPart {
        is_item: bool,
    },
    Error,
    EventType,
    Model,
    User,
    Format,
    Stop,
    /// This holds a flag of a request, and whether it is on.
    Switch(Switch, bool),
    TokenPrompt,
}

/// What a token echo is made from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Source {
    /// It is made from the reply's tokens.
    Reply,
    /// It is made from the prompt, and perhaps the reply too.
    Prompt,
    /// It is made from whole numbers at an unlisted path.
    Integers,
    /// It is made from other numbers at an unlisted path. They may give text away, but do not make
    /// a reply.
    Fractions,
    /// It is made from a string at an unlisted path that may hold numbers.
    Packed,
}

/// How a field's bytes spell its text.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Encoding {
    /// The bytes stand as they are, outside any JSON.
    Raw,
    /// The text stands between quotes, with no escape.
    Quoted,
    Escaped,
    Number,
    /// The text is a list of numbers with commas between them, each of which stands for one byte.
    Bytes,
    Base64,
    /// The bytes are packed numbers outside any JSON.
    Binary,
}

impl Field {
    /// Makes a field for text that lies outside any JSON.
    pub(crate) fn raw(span: Range<usize>, meaning: FieldKind) -> Self {
        Self { span, encoding: Encoding::Raw, meaning, choice: 0, channel: 0, list: 0 }
    }
}

impl FieldKind {
    /// Tells whether the field stands for something that no table lists.
    pub(super) fn is_unlisted(self) -> bool {
        matches!(self, Self::Unlisted | Self::Whole(_, Kind::Unlisted))
            || self.is_unlisted_token_echo()
    }

    pub(super) fn is_unlisted_token_echo(self) -> bool {
        matches!(
            self,
            Self::TokenEcho { source: Source::Integers | Source::Fractions | Source::Packed, .. }
        )
    }
}

impl Encoding {
    #[inline]
    pub(crate) fn decode<'a>(self, bytes: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        match self {
            Self::Raw | Self::Quoted | Self::Number | Self::Binary => return bytes,
            Self::Escaped => escape::unescape(bytes, scratch),
            Self::Bytes => scratch.extend(byte_values(bytes).flatten()),
            Self::Base64 => scratch.extend(packed::decode_base64(bytes).unwrap_or_default()),
        }
        scratch
    }

    /// Appends masked `text` so that it can take the field's place.
    pub(crate) fn encode(self, text: &[u8], out: &mut Vec<u8>) {
        match self {
            Self::Quoted | Self::Escaped | Self::Base64 => escape::escape(text, out),
            Self::Raw | Self::Number | Self::Binary => out.extend_from_slice(text),
            Self::Bytes => {
                for (index, byte) in text.iter().enumerate() {
                    // Writing to a `Vec` cannot fail.
                    let _ = write!(out, "{}{byte}", if index == 0 { "" } else { "," });
                }
            }
        }
    }

    pub(super) fn of(text: &Text) -> Self {
        if text.has_escapes { Self::Escaped } else { Self::Quoted }
    }
}

/// Returns each number of a list, if it fits into a byte.
pub(super) fn byte_values(list: &[u8]) -> impl Iterator<Item = Option<u8>> {
    list.split(|&byte| byte == b',').map(|digits| number(digits.trim_ascii())?.try_into().ok())
}

pub(super) fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

#[inline]
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = rustc_hash::FxHasher::default();
    std::hash::Hasher::write(&mut hasher, bytes);
    std::hash::Hasher::finish(&hasher)
}

/// Derives one channel's identity from another's.
#[inline]
pub(crate) fn mix(channel: u64, step: u64) -> u64 {
    (channel.rotate_left(23) ^ step).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
