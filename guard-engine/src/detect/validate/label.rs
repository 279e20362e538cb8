//! What the name before a value says about it.

use super::context::{Preceding, words_backwards};
use super::{is_one_of, trim_end};

pub(super) enum Label {
    Password,
    Token,
    /// It is called a key, and nothing says what for.
    Key,
}

impl Label {
    /// Gives `None` for a name such as `public_key` or `password_file`.
    pub(super) fn of(before: &[u8]) -> Option<Self> {
        const ABOUT_A_SECRET: &str = "id name path file filename dir url uri endpoint address hash \
            digest sha md5 sha1 sha256 checksum fingerprint thumbprint arn ref alias type version \
            prefix pattern regex format char charset alphabet label field header length size count \
            index mint contract policy py js ts rs go rb java";
        const NO_SECRET: &str = "public pub publishable cache idempotency partition sort row range \
            object s3 foreign host gpg site page next continuation pagination cancellation sync \
            resume websocket socket routing dedup dedupe";
        const PURPOSES: &str = "api access secret private license licence encryption signing master \
            app application client consumer subscription admin auth service account write deploy \
            session shared";
        let words = words_backwards(before).take(MAX_WORDS);
        let Some(place) = words.clone().position(|word| stem(&word).is_some()) else {
            // A long stretch of white space may have pushed the label out of sight.
            return before.ends_with(b"        ").then_some(Self::Token);
        };
        let mut earlier = words.clone().skip(place);
        let word = earlier.next()?;
        let is_joined = |word: &Preceding<'_>| matches!(word.gap, [] | [b'_' | b'-' | b'.' | b' ']);
        let previous = earlier.next();
        let qualifier = previous.filter(is_joined);
        let is_public_key = qualifier.is_some()
            && earlier
                .next()
                .is_some_and(|first| first.gap.is_empty() && first.is_one_of("public"));
        let has_suffix = is_joined(&word) && word.gap != b" ";
        let mut suffixes = words.take(if has_suffix { place } else { 0 });
        let (stem, prefix) = stem(&word)?;
        let is_qualified_by = |words| {
            is_one_of(prefix, words)
                || qualifier.is_some_and(|qualifier| qualifier.is_one_of(words))
        };
        let is_part_of_a_path =
            word.gap == b":" && previous.is_some_and(|part| matches!(part.gap, [.., b':' | b'/']));
        // A cache has a key that is no secret, and a password that is one.
        if (matches!(stem, "key" | "token") && is_qualified_by(NO_SECRET))
            || is_qualified_by("hashed")
            || suffixes.any(|word| word.is_one_of(ABOUT_A_SECRET))
            || (is_public_key || is_part_of_a_path || is_in_a_list(before))
        {
            return None;
        }
        let is_variable = qualifier.is_some() && word.word == b"KEY";
        Some(match stem {
            "key" if is_qualified_by(PURPOSES) || is_variable => Self::Token,
            "key" => Self::Key,
            // Other words end so too, such as `bypass`.
            "pass" | "pw" | "psk" if !prefix.is_empty() || has_suffix && place > 0 => Self::Token,
            _ if stem.starts_with('p') => Self::Password,
            _ => Self::Token,
        })
    }
}

/// Tells `["key", "next"]` from `set("key", "value")`.
fn is_in_a_list(before: &[u8]) -> bool {
    let Some(rest) = trim_end(before, b"\"' ").strip_suffix(b",") else { return false };
    let rest = trim_end(rest, b"\"'");
    let name_start = rest.iter().rposition(|byte| b"\"'".contains(byte));
    name_start.is_none_or(|quote| !rest[..quote].trim_ascii_end().ends_with(b"("))
}

/// Returns the word for a secret with which a word ends, and what precedes it, as in `PGPASSWORD`.
fn stem<'a>(preceding: &Preceding<'a>) -> Option<(&'static str, &'a [u8])> {
    const STEMS: &str = "password passwd passphrase passwort passcode pwd pw psk secret credential cred \
        token authorization auth key pass";
    let word = trim_end(preceding.word, b"0123456789");
    [word, trim_end(word, b"sS")].into_iter().find_map(|word| {
        STEMS.split(' ').find_map(|stem| {
            let (prefix, end) = word.split_at(word.len().checked_sub(stem.len())?);
            end.eq_ignore_ascii_case(stem.as_bytes()).then_some((stem, prefix))
        })
    })
}

/// A label has its word for a secret within this many words of the value.
const MAX_WORDS: usize = 9;
