//! Tells credentials from what documentation writes in their place.

use super::{Candidate, is_one_of, last_word};

/// Refuses words, a row of `x`, and `yourKeyGoesHere`.
pub(super) fn key(candidate: &Candidate<'_>) -> bool {
    let text = candidate.text;
    let crossed_out = text.iter().filter(|byte| byte.eq_ignore_ascii_case(&b'x')).count();
    let mut parts = text.split(|byte| !byte.is_ascii_alphanumeric());
    crossed_out * 2 < text.len() && parts.any(|part| !is_placeholder(part))
}

/// Refuses a variable, words that describe a password, and the user's name over again.
pub(super) fn password(candidate: &Candidate<'_>) -> bool {
    let text = candidate.text;
    let user = last_word(candidate.before.strip_suffix(b":").unwrap_or_default());
    let is_variable = match text {
        [b'{', .., b'}'] | [b'[', .., b']'] | [b'%', b's'] | [b'%', .., b'%'] => true,
        [b'$' | b'#' | b'%', b'{' | b'(', ..] => true,
        [b'$', name @ ..] => {
            name.iter().all(|&byte| byte.is_ascii_uppercase() || byte == b'_') || is_described(name)
        }
        _ => false,
    };
    // `host:port/path?to=a@b` has no password.
    !(is_variable || is_described(text) || text == user || text.starts_with(b"port/"))
}

fn is_placeholder(part: &[u8]) -> bool {
    let rest = part.get(1..).unwrap_or_default();
    let is_word =
        rest.iter().all(u8::is_ascii_lowercase) || part.iter().all(u8::is_ascii_uppercase);
    part.len() <= 5
        || (part.len() < 16 && (is_word || part.iter().all(u8::is_ascii_digit)))
        || is_one_of(&part[..4], "your xxxx")
}

/// Tells whether the text is only words such as `my`, `db` and `password`, or is crossed out.
fn is_described(mut text: &[u8]) -> bool {
    const WORDS: &str = "password passwd passwort pass pwd pw secret token your my the some user \
                         db database example sample access api key changeme here redacted \
                         x - _ . • …";
    let starts = |text: &[u8], word: &str| {
        text.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
    };
    while let Some(word) = WORDS.split(' ').find(|word| starts(text, word)) {
        text = &text[word.len()..];
    }
    text.is_empty()
}
