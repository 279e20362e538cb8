//! A resumable JSON tokenizer that gives spans and copies nothing.
//!
//! It takes what clients take, which is more than RFC 8259: Python's `NaN` and `Infinity`, lone
//! surrogates, and any bytes in a string.

use std::ops::Range;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum Token {
    /// A `{` or `[` stands at this offset.
    Open(usize),
    /// A `}` or `]` stands just before this offset.
    Close(usize),
    Key(Text),
    String(Text),
    /// This is a number, `true`, `false` or `null`.
    Scalar(Range<usize>),
}

/// What stands between two quotes.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Text {
    pub(crate) span: Range<usize>,
    pub(crate) has_escapes: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("it is not valid JSON")]
    Malformed,
    #[error("its JSON is nested deeper than {MAX_DEPTH} levels")]
    TooDeep,
    #[error("its JSON has more than {0} keys and values")]
    TooMany(usize),
    #[error("more follows its JSON value")]
    Trailing,
    #[error("its binary tensors do not have the sizes that its JSON gives")]
    TensorSizes,
}

#[derive(Default)]
pub(crate) struct Tokenizer {
    /// This stack holds the closing bracket of each open container.
    closers: Vec<u8>,
    expect: Expect,
    /// The next token starts here or later.
    position: usize,
    /// An unfinished token has been searched this far for its end.
    searched: usize,
    has_escapes: bool,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Expect {
    #[default]
    Value,
    ValueOrClose,
    Key,
    KeyOrClose,
    Colon,
    CommaOrClose,
    Nothing,
}

impl Tokenizer {
    /// Starts on a new document at `position`.
    pub(crate) fn reset(&mut self, position: usize) {
        self.closers.clear();
        self.expect = Expect::Value;
        self.position = position;
        self.searched = 0;
        self.has_escapes = false;
    }

    /// Forgets the tokens given so far, and returns how many bytes the caller must now drop.
    pub(crate) fn rebase(&mut self) -> usize {
        self.searched = self.searched.saturating_sub(self.position);
        std::mem::take(&mut self.position)
    }

    /// All before this offset has been given as tokens.
    pub(crate) fn position(&self) -> usize {
        self.position
    }

    /// Returns the next token, or `None` at the end of `json`. Unless `is_whole`, a later call may
    /// pass the same bytes with more after them.
    #[inline]
    pub(crate) fn next(&mut self, json: &[u8], is_whole: bool) -> Result<Option<Token>, JsonError> {
        use Expect::*;
        let token = loop {
            let Some(&byte) = json.get(self.position) else { break None };
            match (byte, self.expect) {
                (b' ' | b'\t' | b'\r' | b'\n', _) => {}
                (_, Nothing) => return Err(JsonError::Trailing),
                (b':', Colon) => self.expect = Value,
                (b',', CommaOrClose) => {
                    self.expect = if self.closers.last() == Some(&b'}') { Key } else { Value };
                }
                (b'"', Key | KeyOrClose) => {
                    let Some(text) = self.string(json) else { break None };
                    self.expect = Colon;
                    break Some(Token::Key(text));
                }
                (b'"', Value | ValueOrClose) => {
                    break self.string(json).map(|text| self.after_value(Token::String(text)));
                }
                (b'{' | b'[', Value | ValueOrClose) => {
                    if self.closers.len() == MAX_DEPTH {
                        return Err(JsonError::TooDeep);
                    }
                    self.closers.push(if byte == b'{' { b'}' } else { b']' });
                    self.expect = if byte == b'{' { KeyOrClose } else { ValueOrClose };
                    self.position += 1;
                    break Some(Token::Open(self.position - 1));
                }
                (_, KeyOrClose | ValueOrClose | CommaOrClose)
                    if self.closers.last() == Some(&byte) =>
                {
                    self.closers.pop();
                    self.position += 1;
                    break Some(self.after_value(Token::Close(self.position)));
                }
                (_, Value | ValueOrClose) => break self.scalar(json, is_whole)?,
                _ => return Err(JsonError::Malformed),
            }
            self.position += 1;
        };
        if token.is_none() && is_whole && self.expect != Nothing {
            return Err(JsonError::Malformed);
        }
        Ok(token)
    }

    /// Returns the next token of values that follow each other, the last of which may be cut short.
    pub(crate) fn next_of_many(&mut self, json: &[u8]) -> Result<Option<Token>, JsonError> {
        let next = || json[self.position..].trim_ascii_start().first();
        if self.expect == Expect::Nothing && matches!(next(), Some(b'{' | b'[')) {
            self.expect = Expect::Value;
        }
        self.next(json, false)
    }

    fn after_value(&mut self, token: Token) -> Token {
        self.expect = if self.closers.is_empty() { Expect::Nothing } else { Expect::CommaOrClose };
        token
    }

    #[inline]
    fn string(&mut self, json: &[u8]) -> Option<Text> {
        let start = self.position + 1;
        let mut at = start.max(self.searched);
        while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
            at += found;
            if json[at] == b'"' {
                self.position = at + 1;
                return Some(Text {
                    span: start..at,
                    has_escapes: std::mem::take(&mut self.has_escapes),
                });
            }
            self.has_escapes = true;
            at += 2;
        }
        self.searched = at.max(json.len());
        None
    }

    fn scalar(&mut self, json: &[u8], is_whole: bool) -> Result<Option<Token>, JsonError> {
        let start = self.position;
        let from = start.max(self.searched).min(json.len());
        let is_numeric = |byte: &u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
        let digits = from + json[from..].iter().take_while(|byte| is_numeric(byte)).count();
        let letters = json[digits..].iter().take(9).take_while(|byte| byte.is_ascii_alphabetic());
        let end = digits + letters.count();
        if end == json.len() && !is_whole {
            self.searched = digits;
            return Ok(None);
        }
        match &json[start..end] {
            b"true" | b"false" | b"null" | b"NaN" | b"Infinity" | b"-Infinity" => {}
            [b'-' | b'0'..=b'9', ..] if digits == end => {}
            _ => return Err(JsonError::Malformed),
        }
        self.position = end;
        Ok(Some(self.after_value(Token::Scalar(start..end))))
    }
}

/// Tells whether a text is an object, an array or a string, or several. One with strings may be cut
/// short, as a tool's long output often is.
pub(crate) fn is_document(text: &[u8]) -> bool {
    match text.trim_ascii() {
        [b'{' | b'[', ..] => {}
        // A quotation in prose is a valid string too, and only an escape sets the two apart.
        [b'"', inner @ .., b'"'] if inner.contains(&b'\\') => {}
        _ => return false,
    }
    let mut tokenizer = Tokenizer::default();
    let mut has_string = false;
    loop {
        match tokenizer.next_of_many(text) {
            Ok(Some(token)) => has_string |= matches!(token, Token::Key(_) | Token::String(_)),
            Ok(None) => return has_string || tokenizer.expect == Expect::Nothing,
            Err(_) => return false,
        }
    }
}

/// Finds the complete objects amid other text, as in `Result: {"a": 1}`.
pub(crate) fn embedded_objects(text: &[u8]) -> Vec<Range<usize>> {
    let mut objects = Vec::new();
    let mut tokenizer = Tokenizer::default();
    let mut at = 0;
    while let Some(start) = memchr::memchr(b'{', &text[at..]).map(|distance| at + distance) {
        tokenizer.reset(start);
        while let Ok(Some(_)) = tokenizer.next(text, true) {
            if tokenizer.expect == Expect::Nothing {
                objects.push(start..tokenizer.position);
                break;
            }
        }
        // What has failed is not read again, so the time stays linear.
        at = tokenizer.position.max(tokenizer.searched).clamp(start + 1, text.len());
    }
    objects
}

const MAX_DEPTH: usize = 512;

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the tokens of a text that grows by `step` bytes at a time.
    fn tokens(json: &[u8], step: usize) -> Result<Vec<Token>, JsonError> {
        let mut tokenizer = Tokenizer::default();
        let mut tokens = Vec::new();
        for end in (0..json.len()).step_by(step).chain([json.len()]) {
            while let Some(token) = tokenizer.next(&json[..end], end == json.len())? {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }

    #[test]
    fn accepts_what_serde_json_accepts_at_any_cut() {
        let pieces =
            ["{", "}", "[", "]", ",", ":", " ", r#""a""#, r#""\"\\""#, "-1.5e3 ", "null ", "true "];
        let mut rng = fastrand::Rng::with_seed(2);
        let mut valid = 0;
        for _ in 0..200_000 {
            let json: String = (0..rng.usize(1..8)).filter_map(|_| rng.choice(pieces)).collect();
            let ours = tokens(json.as_bytes(), usize::MAX);
            let theirs = serde_json::from_str::<serde_json::Value>(&json);
            assert_eq!(ours.is_ok(), theirs.is_ok(), "{json}");
            assert_eq!(tokens(json.as_bytes(), 1), ours, "{json}");
            valid += usize::from(ours.is_ok());
        }
        assert!(valid > 5000, "{valid}");
    }

    #[test]
    fn takes_pythons_numbers_but_no_other_bare_word() {
        assert!(tokens(b"[NaN,-Infinity,Infinity]", 1).is_ok());
        assert_eq!(tokens(b"[DEMO]", 1), Err(JsonError::Malformed));
        assert_eq!(tokens(b"[1secret]", 1), Err(JsonError::Malformed));
    }

    #[test]
    fn bounds_its_depth() {
        assert_eq!(tokens(&[b'['; 600], 7), Err(JsonError::TooDeep));
    }
}
