//! Tells credentials from what documentation writes in their place.

use super::examples::is_published;
use super::randomness::looks_generated;
use super::{Candidate, is_one_of, last_word};

/// Refuses words, a row of `x`, and `yourKeyGoesHere`.
pub(super) fn key(candidate: &Candidate<'_>) -> bool {
    let text = candidate.text;
    let crossed_out = text.iter().filter(|byte| byte.eq_ignore_ascii_case(&b'x')).count();
    let mut parts = text.split(|byte| !byte.is_ascii_alphanumeric());
    crossed_out * 2 < text.len()
        && parts.any(|part| !is_placeholder(part))
        && !(is_published(text) || candidate.is_in_base64())
}

/// After a prefix that an ordinary name could have too, the rest must look generated.
pub(super) fn random_key(candidate: &Candidate<'_>) -> bool {
    let Candidate { before, text, .. } = *candidate;
    let prefix = last_word(before);
    let (before, _) = before.split_at(before.len() - prefix.len());
    // It is asked again for each character, so it looks at a bounded part.
    looks_generated(&text[text.len().saturating_sub(64)..])
        && !is_published(text)
        && (prefix.is_empty() || !Candidate { before, ..*candidate }.is_in_base64())
}

/// Refuses a variable, words that describe a password, and the user's name over again.
pub(super) fn password(candidate: &Candidate<'_>) -> bool {
    let text = candidate.text;
    let user = last_word(candidate.before.strip_suffix(b":").unwrap_or_default());
    // `host:port/path?to=a@b` has no password.
    let is_port = text.starts_with(b"port/");
    // With these fixed passwords, the secret is the user's name.
    let is_fixed = is_one_of(text, "x-oauth-basic x-oauth-token api_token");
    !(is_variable(text) || is_described(text) || text == user || is_port || is_fixed)
}

pub(super) fn is_variable(text: &[u8]) -> bool {
    match text {
        [b'{', .., b'}'] | [b'[', .., b']'] | [b'%', b's'] | [b'%', .., b'%'] => true,
        [b'$' | b'#' | b'%', b'{' | b'(', ..] => true,
        [b'$', name @ ..] => {
            name.iter().all(|&byte| byte.is_ascii_uppercase() || byte == b'_') || is_described(name)
        }
        _ => false,
    }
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
pub(super) fn is_described(mut text: &[u8]) -> bool {
    const WORDS: &str = "password passwd passwort pass pwd pw secret token your my the some user \
                         db database example sample access api key changeme here redacted \
                         a x - _ . %20 • …";
    let starts = |text: &[u8], word: &str| {
        text.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
    };
    while let Some(word) = WORDS.split(' ').find(|word| starts(text, word)) {
        text = &text[word.len()..];
    }
    text.is_empty()
}
