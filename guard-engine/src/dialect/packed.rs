//! Tells by its characters what a string may be: a label, a file, or token ids in disguise.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use crate::wire::json::{JsonError, Token, Tokenizer};

pub(crate) fn is_label(content: &[u8]) -> bool {
    content.len() <= 128 && !content.contains(&b' ')
}

pub(super) fn is_payload(content: &[u8]) -> bool {
    let after_url_head = content
        .starts_with(b"data:")
        .then(|| content.iter().take(128).position(|&byte| byte == b','));
    let data = &content[after_url_head.flatten().map_or(0, |comma| comma + 1)..];
    data.len() >= 256 && is_base64(data)
}

/// Accepts base64 in either alphabet, and `\/` as some writers escape it.
pub(crate) fn is_base64(content: &[u8]) -> bool {
    let is_symbol = |byte: &u8| {
        byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'-' | b'_' | b'=')
    };
    content
        .iter()
        .enumerate()
        .all(|(at, byte)| is_symbol(byte) || content[at..].starts_with(b"\\/"))
}

/// Decodes base64 in either alphabet, with or without padding.
pub(crate) fn decode_base64(content: &[u8]) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true);
    static ENGINE: GeneralPurpose = GeneralPurpose::new(&STANDARD, LENIENT);
    let standard = content.iter().filter(|&&byte| byte != b'\\').map(|&byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        byte => byte,
    });
    ENGINE.decode(standard.collect::<Vec<_>>()).ok()
}

/// Numbers that a string may hold.
pub(super) struct Packed {
    /// This many numbers are plainly ids. It is 1 if that cannot be told.
    pub(super) tokens: usize,
    /// The string is base64 of a text, which rules can read.
    pub(super) is_text: bool,
}

impl Packed {
    /// Looks for numbers in decimal, in JSON, and in base64 or hex.
    pub(super) fn find(text: &[u8]) -> Option<Self> {
        let ids = |tokens| Self { tokens, is_text: false };
        if let Some(tokens) = decimal_ids(text).or_else(|| json_ids(text)) {
            return Some(ids(tokens));
        }
        let text =
            text.rsplit(|&byte| byte == b',').next().filter(|_| is_payload(text)).unwrap_or(text);
        if text.len() < 4 || !is_base64(text) || text.iter().all(u8::is_ascii_lowercase) {
            return None;
        }
        let bytes = decode_base64(text).unwrap_or_default();
        let is_hex = text.iter().all(u8::is_ascii_hexdigit) && text.iter().any(u8::is_ascii_digit);
        // No vocabulary has 16 million entries, so the high byte of each 32-bit id is zero.
        let (words, rest) = bytes.as_chunks::<4>();
        let is_zero_at = |at: usize| words.iter().all(|word| word[at] == 0);
        if !words.is_empty() && rest.is_empty() && (is_zero_at(3) || is_zero_at(0)) {
            return Some(ids(words.iter().filter(|word| **word != [0; 4]).count().max(1)));
        }
        let is_printable = |character: char| !character.is_control() || character.is_whitespace();
        let is_text = str::from_utf8(&bytes)
            .is_ok_and(|decoded| !decoded.is_empty() && decoded.chars().all(is_printable));
        // A short word is valid base64 too, and is left to be read as a word.
        let is_packed = is_hex || is_text || text.len() >= 16 || text.ends_with(b"=");
        is_packed.then_some(Self { tokens: 1, is_text })
    }
}

/// Counts the ids of `7`, `7,8`, `7 8` or `token_id:7`.
pub(super) fn decimal_ids(text: &[u8]) -> Option<usize> {
    let is_separator = |byte: &u8| b"[](), ;|\t\r\n".contains(byte);
    let mut count = 0;
    for word in text.split(is_separator).filter(|word| !word.is_empty()) {
        if !word.strip_prefix(b"token_id:").unwrap_or(word).iter().all(u8::is_ascii_digit) {
            return None;
        }
        count += 1;
    }
    (count > 0).then_some(count)
}

/// Counts the whole numbers that a JSON document has in lists or as keys.
fn json_ids(text: &[u8]) -> Option<usize> {
    if !matches!(text.trim_ascii_start().first(), Some(b'[' | b'{')) {
        return None;
    }
    let count = || {
        let mut tokenizer = Tokenizer::default();
        let mut arrays = 0_usize;
        let mut count = 0;
        while let Some(token) = tokenizer.next(text, true)? {
            match token {
                Token::Open(at) => arrays += usize::from(text[at] == b'['),
                Token::Close(end) => arrays -= usize::from(text[end - 1] == b']'),
                Token::Key(key) => count += decimal_ids(&text[key.span]).unwrap_or(0),
                Token::Scalar(span) if arrays > 0 => count += decimal_ids(&text[span]).unwrap_or(0),
                Token::Scalar(_) | Token::String(_) => {}
            }
        }
        Ok::<_, JsonError>(count)
    };
    count().ok().filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_found_in_each_packing_and_words_are_not() {
        for (text, tokens) in [
            ("7", Some(1)),
            ("[7, 8,9]", Some(3)),
            ("token_id:7 token_id:8", Some(2)),
            (r#"[{"7": {"logprob": -0.5, "rank": 1}}]"#, Some(2)),
            ("KCMAACkjAAA=", Some(2)),
            ("KCMAAAAAAAApIwAAAAAAAA", Some(2)),
            ("KCM=", Some(1)),
            ("28230000292300ff", Some(1)),
            ("hello", None),
            ("Hello", None),
            ("internationalization", None),
            ("call 555", None),
            (r#"{"count": 3}"#, None),
            ("2026-12-27T10:00:00Z", None),
        ] {
            assert_eq!(Packed::find(text.as_bytes()).map(|found| found.tokens), tokens, "{text}");
        }
        assert!(Packed::find(b"c2F5IGl0").is_some_and(|found| found.is_text));
    }
}
