//! JSON's string escapes.
//!
//! Decoded text is WTF-8: a lone surrogate is kept, as three bytes, because its other half may
//! come in the next event.

use std::io::Write;

/// What stands at the start of some text.
pub(crate) enum Unit {
    /// This many bytes stand for themselves, or for nothing.
    Verbatim(usize),
    /// This holds a code point, and the number of bytes that encoded it.
    Decoded(u32, usize),
    /// More bytes are needed to tell.
    Incomplete,
}

/// Appends the decoded content of a JSON string. A broken escape stays as it is.
pub(crate) fn unescape(mut raw: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = memchr::memchr(b'\\', raw) {
        out.extend_from_slice(&raw[..at]);
        raw = &raw[at..];
        let unit = match read_escape(raw) {
            Unit::Incomplete => read_one_escape(raw),
            unit => unit,
        };
        let length = match unit {
            Unit::Decoded(code_point, length) => {
                out.extend_from_slice(encode(code_point, &mut [0; 4]));
                length
            }
            Unit::Verbatim(_) | Unit::Incomplete => {
                out.push(b'\\');
                1
            }
        };
        raw = &raw[length..];
    }
    out.extend_from_slice(raw);
}

/// Appends `text` as the content of a JSON string.
pub(crate) fn escape(text: &[u8], out: &mut Vec<u8>) {
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        let surrogate = surrogate(&text[at..]);
        match (byte, surrogate) {
            (b'"' | b'\\', _) => out.extend_from_slice(&[b'\\', byte]),
            (b'\n', _) => out.extend_from_slice(b"\\n"),
            (..0x20, _) | (_, Some(_)) => {
                // Writing to a `Vec` cannot fail.
                let _ = write!(out, "\\u{:04x}", surrogate.unwrap_or(byte.into()));
            }
            _ => out.push(byte),
        }
        at += if surrogate.is_some() { 3 } else { 1 };
    }
}

/// Reads the escape at the start of `text`; a surrogate pair is one.
pub(crate) fn read_escape(text: &[u8]) -> Unit {
    match read_one_escape(text) {
        Unit::Decoded(high @ 0xd800..0xdc00, 6) => match read_one_escape(&text[6..]) {
            Unit::Decoded(low @ 0xdc00..0xe000, 6) => Unit::Decoded(join(high, low), 12),
            Unit::Incomplete => Unit::Incomplete,
            _ => Unit::Decoded(high, 6),
        },
        unit => unit,
    }
}

/// Reads the character at the start of `text`, which is not ASCII; a surrogate pair is one.
pub(crate) fn read_character(text: &[u8]) -> Unit {
    let length = match text.first() {
        Some(0xc2..0xe0) => 2,
        Some(0xe0..0xf0) => 3,
        Some(0xf0..0xf5) => 4,
        _ => return Unit::Verbatim(1),
    };
    if text.iter().take(length).skip(1).any(|byte| byte & 0xc0 != 0x80) {
        return Unit::Verbatim(1);
    }
    if text.len() < length {
        return Unit::Incomplete;
    }
    let Some(high @ ..0xdc00) = surrogate(text) else { return Unit::Verbatim(length) };
    match (&text[3..], surrogate(&text[3..])) {
        (_, Some(low @ 0xdc00..)) => Unit::Decoded(join(high, low), 6),
        ([] | [0xed] | [0xed, 0xb0..0xc0], _) => Unit::Incomplete,
        _ => Unit::Verbatim(3),
    }
}

pub(crate) fn encode(code_point: u32, buffer: &mut [u8; 4]) -> &[u8] {
    if let Some(character) = char::from_u32(code_point) {
        return character.encode_utf8(buffer).as_bytes();
    }
    *buffer = [0xed, 0x80 | (code_point >> 6 & 0x3f) as u8, 0x80 | (code_point & 0x3f) as u8, 0];
    &buffer[..3]
}

fn read_one_escape(text: &[u8]) -> Unit {
    let byte = match text {
        [] | [b'\\'] => return Unit::Incomplete,
        [b'\\', b'u', rest @ ..] => {
            let mut digits = rest.iter().take(4).map(|&byte| char::from(byte).to_digit(16));
            return match digits.try_fold(0, |value, digit| Some(value << 4 | digit?)) {
                Some(_) if rest.len() < 4 => Unit::Incomplete,
                Some(code_point) => Unit::Decoded(code_point, 6),
                None => Unit::Verbatim(1),
            };
        }
        [b'\\', byte @ (b'"' | b'\\' | b'/'), ..] => *byte,
        [b'\\', b'b', ..] => 8,
        [b'\\', b'f', ..] => 12,
        [b'\\', b'n', ..] => b'\n',
        [b'\\', b'r', ..] => b'\r',
        [b'\\', b't', ..] => b'\t',
        _ => return Unit::Verbatim(1),
    };
    Unit::Decoded(byte.into(), 2)
}

fn surrogate(text: &[u8]) -> Option<u32> {
    let &[0xed, second @ 0xa0..0xc0, third @ 0x80..0xc0, ..] = text else { return None };
    Some(0xd000 | u32::from(second & 0x3f) << 6 | u32::from(third & 0x3f))
}

fn join(high: u32, low: u32) -> u32 {
    0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_serde_json() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let characters = ['a', '"', '\\', '/', '\n', '\t', '\u{8}', '\0', 'é', '€', '😀', 'u'];
            let text: String = (0..rng.usize(..8)).filter_map(|_| rng.choice(characters)).collect();
            let all_escaped: String =
                text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
            let theirs = serde_json::to_string(&text).unwrap();
            for raw in [&theirs[1..theirs.len() - 1], &all_escaped] {
                let mut decoded = Vec::new();
                unescape(raw.as_bytes(), &mut decoded);
                assert_eq!(decoded, text.as_bytes(), "{raw}");
            }

            let mut ours = b"\"".to_vec();
            escape(text.as_bytes(), &mut ours);
            ours.push(b'"');
            assert_eq!(serde_json::from_slice::<String>(&ours).unwrap(), text);
        }
    }

    #[test]
    fn lone_surrogates_survive_a_round_trip() {
        for raw in [r"a\ud83d", r"\ude00b", r"\ud83dx\ud83d"] {
            let mut decoded = Vec::new();
            let mut encoded = Vec::new();
            unescape(raw.as_bytes(), &mut decoded);
            escape(&decoded, &mut encoded);
            assert_eq!(encoded, raw.as_bytes());
        }
    }
}
