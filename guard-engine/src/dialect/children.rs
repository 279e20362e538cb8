//! Steps through valid JSON one level at a time, by spans.

use std::ops::Range;

use super::field::Encoding;
use crate::wire::json::{Token, Tokenizer};

/// A member of an object, or an element of an array.
pub(super) struct Child {
    pub(super) key: String,
    pub(super) value: Range<usize>,
}

/// A value that is no array stands for a list of one.
pub(super) fn elements(body: &[u8], value: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let is_array = body[value.start] == b'[';
    let elements = is_array.then(|| children(body, value.start)).into_iter().flatten();
    elements.map(|child| child.value).chain((!is_array).then_some(value))
}

/// Returns nothing for a value that is neither an object nor an array.
pub(super) fn children(body: &[u8], start: usize) -> impl Iterator<Item = Child> {
    let mut tokenizer = Tokenizer::default();
    tokenizer.reset(start);
    let first = body[start..].trim_ascii_start().first();
    let mut depth = usize::from(
        matches!(first, Some(b'{' | b'[')) && matches!(tokenizer.next(body, true), Ok(Some(_))),
    );
    std::iter::from_fn(move || {
        let mut child = Child { key: String::new(), value: 0..0 };
        while depth > 0 {
            match (tokenizer.next(body, true).ok()??, depth) {
                (Token::Key(key), 1) => {
                    let mut scratch = Vec::new();
                    let key = Encoding::Escaped.decode(&body[key.span], &mut scratch);
                    child.key = String::from_utf8_lossy(key).into_owned();
                }
                (Token::String(text), 1) => {
                    return Some(Child { value: text.span.start - 1..text.span.end + 1, ..child });
                }
                (Token::Scalar(value), 1) => return Some(Child { value, ..child }),
                (Token::Open(at), _) => {
                    child.value.start = if depth == 1 { at } else { child.value.start };
                    depth += 1;
                }
                (Token::Close(end), _) => {
                    depth -= 1;
                    if depth == 1 {
                        return Some(Child { value: child.value.start..end, ..child });
                    }
                }
                _ => {}
            }
        }
        None
    })
}
