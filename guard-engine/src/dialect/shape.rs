//! The top level of an event, which is enough to tell its dialect.

use crate::wire::json::{JsonError, Token, Tokenizer};

/// Holds an event's keys, with the content of those values that are strings.
pub(super) struct Shape<'a>(Vec<(&'a [u8], Option<&'a [u8]>)>);

impl<'a> Shape<'a> {
    pub(super) fn of(json: &'a [u8]) -> Result<Self, JsonError> {
        let mut tokenizer = Tokenizer::default();
        let mut members = Vec::new();
        let mut depth = 0;
        while let Some(token) = tokenizer.next(json, true)? {
            match (token, members.last_mut()) {
                (Token::Open(_), _) => depth += 1,
                (Token::Close(_), _) => depth -= 1,
                (Token::Key(key), _) if depth == 1 => members.push((&json[key.span], None)),
                (Token::String(text), Some((_, value))) if depth == 1 => {
                    *value = Some(&json[text.span])
                }
                _ => {}
            }
        }
        Ok(Self(members))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().map(|(key, _)| *key)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.keys().any(|found| found == key.as_bytes())
    }

    pub(super) fn string(&self, key: &str) -> Option<&'a [u8]> {
        self.0.iter().find(|(found, _)| *found == key.as_bytes())?.1
    }

    pub(super) fn kind_starts_with(&self, starts: &[&str]) -> bool {
        starts.iter().any(|start| self.kind().starts_with(start.as_bytes()))
    }

    /// Returns the `type` field, or nothing.
    pub(super) fn kind(&self) -> &'a [u8] {
        self.string("type").unwrap_or_default()
    }
}
