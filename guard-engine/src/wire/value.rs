//! Builds a `Value` from all that the tokenizer takes, which is more than `serde_json` does.

use serde_json::{Map, Value};

use super::escape;
use super::json::{JsonError, Text, Token, Tokenizer};

/// This is appended to a key that comes again later. Its value stays, so that nothing goes unread.
pub(crate) const OVERRIDDEN: char = '\0';

pub(crate) struct Parsed {
    pub(crate) value: Value,
    pub(crate) repeats_a_key: bool,
}

/// The most memory that [`parse`] takes for a text with so many bytes, and keys and values.
pub(crate) fn max_size(bytes: usize, tokens: usize) -> usize {
    bytes + 176 * tokens
}

/// Parses a document. A lone surrogate becomes U+FFFD, and `NaN` becomes null.
pub(crate) fn parse(json: &[u8]) -> Result<Parsed, JsonError> {
    let mut tokenizer = Tokenizer::default();
    let mut parsed = Parsed { value: Value::Null, repeats_a_key: false };
    // The stack holds each open container, with the key that its next member will have.
    let mut open: Vec<(Value, String)> = Vec::new();
    while let Some(token) = tokenizer.next(json, true)? {
        let value = match token {
            Token::Open(at) => {
                let empty =
                    if json[at] == b'[' { Value::Array(Vec::new()) } else { Map::new().into() };
                open.push((empty, String::new()));
                continue;
            }
            Token::Key(key) => {
                open.last_mut().ok_or(JsonError::Malformed)?.1 = string(json, key);
                continue;
            }
            Token::Close(_) => {
                let mut container = open.pop().ok_or(JsonError::Malformed)?.0;
                // A list of one would otherwise keep room for four.
                if let Value::Array(elements) = &mut container {
                    elements.shrink_to_fit();
                }
                container
            }
            Token::String(text) => string(json, text).into(),
            Token::Scalar(span) => serde_json::from_slice(&json[span]).unwrap_or_default(),
        };
        match open.last_mut() {
            Some((Value::Object(members), key)) => {
                if let Some(earlier) = members.insert(key.clone(), value) {
                    members.insert(format!("{key}{OVERRIDDEN}{}", members.len()), earlier);
                    parsed.repeats_a_key = true;
                }
            }
            Some((Value::Array(elements), _)) => elements.push(value),
            _ => parsed.value = value,
        }
    }
    Ok(parsed)
}

fn string(json: &[u8], text: Text) -> String {
    let mut bytes = Vec::new();
    escape::unescape(&json[text.span], &mut bytes);
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
}
