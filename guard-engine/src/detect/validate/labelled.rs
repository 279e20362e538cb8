//! Secrets that are known by the label before them. Each function gives the value's length.

use super::examples::is_published;
use super::label::Label;
use super::randomness::{evidence, is_shaped_like_a_name, looks_generated};
use super::secrets::{is_described, is_variable};
use super::{Run, contains, is_one_of, trim_end};
use crate::detect::character;

/// Takes a generated value, unless its label names something that is no secret.
pub(super) fn assigned_secret(run: &Run<'_>) -> Option<usize> {
    let value = value(run)?;
    let label = Label::of(run.before)?;
    let is_hex = value.iter().all(u8::is_ascii_hexdigit) && !value.iter().all(u8::is_ascii_digit);
    let fits = match label {
        Label::Password => return generated(run),
        // A blockchain's token is named by its address.
        Label::Token if value.len() == 42 && value.starts_with(b"0x") => false,
        // A shorter one in hex is a checksum.
        Label::Token => value.len() >= if is_hex { 20 } else { 12 },
        Label::Key if value.contains(&b'/') && value.contains(&b'.') => false,
        // Rows, caches and maps have keys too.
        Label::Key => value.len() >= 20 && !is_uuid(value) && !value.iter().all(u8::is_ascii_digit),
    };
    (fits && is_generated(value)).then_some(value.len())
}

/// Takes a generated value where nothing but a secret can stand.
pub(super) fn generated(run: &Run<'_>) -> Option<usize> {
    let is_secret = |value: &&[u8]| value.len() >= 8 && (is_generated(value) || is_mixed(value));
    value(run).filter(is_secret).map(<[u8]>::len)
}

/// Takes a token that stands where a URL has its user's name. The run ends with `@` or `:`.
pub(super) fn user_name(run: &Run<'_>) -> Option<usize> {
    let name = &run.text[..run.text.iter().position(|byte| b"@:".contains(byte))?];
    (run.text.ends_with(b"@") && !run.before.ends_with(b"ssh://") && is_generated(name))
        .then_some(name.len())
}

/// Takes whatever is assigned to a password, unless it is code or a placeholder.
pub(super) fn assigned_password(run: &Run<'_>) -> Option<usize> {
    let value = value(run).filter(|value| could_be_chosen(value))?;
    Label::of(run.before)?;
    // In code and in a sentence, a bare word is a name.
    let ends_line = run.text.len() == value.len() && matches!(run.next, None | Some(b'\n' | b'\r'));
    let is_setting = !run.before.ends_with(b"= ") && (ends_line || !run.before.ends_with(b" "));
    let is_name = value.iter().all(|&byte| byte.is_ascii_alphabetic() || b"_.".contains(&byte));
    let is_word = value.iter().all(u8::is_ascii_alphabetic);
    let is_argument = matches!(run.text.last(), Some(b',' | b')'));
    let is_literal = is_quoted(run) || !is_name || (is_word && is_setting && !is_argument);
    (is_literal || is_generated(value)).then_some(value.len())
}

/// Takes what a sentence gives as a password, unless it is an ordinary word.
pub(super) fn told_password(run: &Run<'_>) -> Option<usize> {
    let value = value(run).filter(|value| could_be_chosen(value))?;
    let is_word = |part: &[u8]| {
        part.iter().skip(1).all(u8::is_ascii_lowercase) && part.iter().all(u8::is_ascii_alphabetic)
            || part.iter().all(u8::is_ascii_uppercase)
    };
    let words = trim_end(value, b"!?");
    let is_prose = words.split(|byte| b"-/".contains(byte)).all(is_word);
    let is_set_off = is_quoted(run) || run.next == Some(b'`') || run.text.ends_with(b"**");
    (is_set_off || !is_prose || is_generated(value)).then_some(value.len())
}

/// Takes the password of `user:password@tcp(host)` or `user/password@host`.
pub(super) fn password_before_host(run: &Run<'_>) -> Option<usize> {
    let length = run.text.iter().rposition(|&byte| byte == b'@')?;
    could_be_chosen(&run.text[..length]).then_some(length)
}

/// Returns the run without the syntax that follows the value, or `None` if it is code.
fn value<'a>(run: &Run<'a>) -> Option<&'a [u8]> {
    let mut value = run.text;
    if !is_quoted(run) {
        // The run has ended at the `=` of `&next=`, or at the space of `;User Id=`.
        let begins_field = |&at: &usize| match (run.next, &value[at..]) {
            (Some(b' '), [b';', _, rest @ ..]) => {
                rest.len() >= 3 && rest.iter().all(u8::is_ascii_lowercase)
            }
            (next, _) => next == Some(b'='),
        };
        let next_field = value.iter().rposition(|byte| b"&;,".contains(byte));
        value = &value[..next_field.filter(begins_field).unwrap_or(value.len())];
        for tag in ["</", "<br"] {
            value = &value[..memchr::memmem::find(value, tag.as_bytes()).unwrap_or(value.len())];
        }
        // A short password may have any sign in it, but a long token has not.
        let in_token = |byte: &&u8| byte.is_ascii_alphanumeric() || !b"&,;()[]{}<>|".contains(byte);
        let token = value.iter().take_while(in_token).count();
        let has_signs = value[..token].iter().any(|byte| b"!#$@^?".contains(byte));
        if token >= 20 && !has_signs && evidence(&value[token..]) < 15.0 {
            value = &value[..token];
        }
        value = trim_end(value, b".,;:&*`)]}>|");
    }
    (!value.is_empty() && !is_code(run.text, is_quoted(run))).then_some(value)
}

fn is_quoted(run: &Run<'_>) -> bool {
    matches!(run.before.last(), Some(b'"' | b'\''))
        && run.next.is_none_or(|next| next == b'\\' || run.before.ends_with(&[next]))
}

/// Recognises variables, templates, patterns, digests, expressions and addresses.
fn is_code(text: &[u8], is_quoted: bool) -> bool {
    let has_any = |parts: &str| {
        parts.split(' ').any(|part| memchr::memmem::find(text, part.as_bytes()).is_some())
    };
    let is_template =
        ["${", "{{", "#{", "$(", "%("].iter().any(|start| text.starts_with(start.as_bytes()))
            || matches!(
                text,
                [b'<', .., b'>'] | [b'{', .., b'}'] | [b'[', .., b']'] | [.., b'.', b'.', b'.']
            );
    let is_digest = ["sha256-", "sha512-", "SHA256:", "sha256:"]
        .iter()
        .any(|start| text.starts_with(start.as_bytes()));
    let is_pattern = has_any("[a-z [A-Z [0-9 [^ (?: (?P %d,% %d-% %s:% %Y- %H:")
        || memchr::memchr_iter(b'|', text).count() > 4
        || !text.iter().any(u8::is_ascii_alphanumeric);
    // What follows a scheme is judged by itself.
    is_template
        || is_pattern
        || is_digest
        || has_any(":// earer%20")
        || (!is_quoted && is_expression(text))
}

/// Recognises a call, an index, a path or a generic type by the name that it begins with.
fn is_expression(text: &[u8]) -> bool {
    let is_bracketed = text.starts_with(b"(");
    let text = &text[usize::from(is_bracketed)..];
    let in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_.$".contains(byte);
    let (name, rest) = text.split_at(text.iter().take_while(in_name).count());
    let has_one_case =
        !(name.iter().any(u8::is_ascii_lowercase) && name.iter().any(u8::is_ascii_uppercase));
    let is_name = name.len() >= 4 && (evidence(name) < 5.0 || is_shaped_like_a_name(name))
        || (has_one_case && name.contains(&b'_'));
    match rest {
        [b'-', b'>', ..] | [b':', b':', ..] => is_name || has_one_case,
        [b'(' | b'[' | b'<', ..] | [b'!', b'(' | b'[', ..] => {
            (is_name && !rest.starts_with(b"</")) || matches!(rest.last(), Some(b'(' | b'['))
        }
        _ => is_bracketed && is_name && rest.len() <= 1,
    }
}

/// A short password has little evidence to give, but its label counts for some too.
fn is_mixed(value: &[u8]) -> bool {
    let has = |kind: fn(&u8) -> bool| value.iter().any(kind);
    has(u8::is_ascii_lowercase)
        && has(u8::is_ascii_uppercase)
        && has(|byte| !byte.is_ascii_alphabetic())
        && !is_shaped_like_a_name(value)
        && evidence(value) > 0.0
        && !is_published(value)
        && !contains(value, "xxxxx")
}

fn is_generated(value: &[u8]) -> bool {
    let mut plain = Vec::new();
    character::plain(value, &mut plain);
    // A count or a time has fewer digits.
    let is_number = plain.iter().all(|byte| byte.is_ascii_digit() || b".-_:/,+TZ".contains(byte));
    let is_random = match is_number {
        true => {
            plain.len() >= 16 && plain.iter().all(u8::is_ascii_digit) && evidence(&plain) > -8.0
        }
        false => looks_generated(&plain),
    };
    is_random && !is_published(&plain) && !contains(&plain, "xxxxx")
}

fn could_be_chosen(value: &[u8]) -> bool {
    const KEYWORDS: &str = "null none nil true false undefined string text optional required \
        varchar bytes empty unset hidden masked todo";
    let is_placeholder = value.len() > 4 && contains(&value[..4], "your");
    let is_sentence = value.contains(&b' ') && (contains(value, "pass") || value.ends_with(b":"));
    value.len() >= 4
        && value.iter().any(u8::is_ascii_alphanumeric)
        && !(is_variable(value) || is_described(value) || is_one_of(value, KEYWORDS))
        && !(is_placeholder || is_sentence)
        && !matches!(value, [b'/' | b'~' | b'.', ..] if value.contains(&b'/') && !is_generated(value))
}

fn is_uuid(value: &[u8]) -> bool {
    value.split(|&byte| byte == b'-').map(<[u8]>::len).eq([8, 4, 4, 4, 12])
}
