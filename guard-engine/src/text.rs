//! Text as editors save it, and as terminals show it.

/// The encoding that a file's first bytes announce.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Encoding {
    /// UTF-8, or anything else that agrees with ASCII.
    Utf8,
    /// UTF-16, little-endian.
    Utf16Le,
    /// UTF-16, big-endian.
    Utf16Be,
}

impl Encoding {
    /// Goes by a byte order mark or, lacking one, by the NUL beside each of two ASCII characters.
    pub fn of(start: &[u8]) -> Self {
        match start {
            [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Self::Utf16Le,
            [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Self::Utf16Be,
            // UTF-32, which `decode` then refuses.
            [1..=255, 0, 0, 0, 1..=255, 0, 0, 0, ..]
            | [0, 0, 0xfe, 0xff, ..]
            | [0, 0, 0, 1..=255, 0, 0, 0, 1..=255, ..] => Self::Utf16Le,
            _ => Self::Utf8,
        }
    }
}

/// A file that is neither UTF-8 nor UTF-16.
#[derive(Debug, thiserror::Error)]
#[error("line {line} is not UTF-8 or UTF-16; save the file as UTF-8")]
pub struct NotUnicode {
    line: usize,
}

/// Decodes UTF-8 or UTF-16, and drops a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<String, NotUnicode> {
    let encoding = match Encoding::of(bytes) {
        Encoding::Utf8 => encoding_rs::UTF_8,
        Encoding::Utf16Le => encoding_rs::UTF_16LE,
        Encoding::Utf16Be => encoding_rs::UTF_16BE,
    };
    let (text, has_errors) = encoding.decode_without_bom_handling(bytes);
    // UTF-32 reads as UTF-16 with a NUL after each character.
    let is_damage = |character| match character {
        char::REPLACEMENT_CHARACTER => has_errors,
        '\0' => encoding != encoding_rs::UTF_8,
        _ => false,
    };
    match text.find(is_damage) {
        Some(at) => Err(NotUnicode { line: text[..at].matches('\n').count() + 1 }),
        None => Ok(text.trim_start_matches('\u{feff}').to_owned()),
    }
}

/// Whether a character can steer a terminal, reorder what it shows, or stand there unseen.
pub fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}' | '\u{2029}')
        || crate::detect::is_invisible(character)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_unicode_encoding() {
        let text = "ab é\r\n😀";
        for marked in [text.to_owned(), format!("\u{feff}{text}")] {
            let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [marked.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes).unwrap(), text);
            }
        }
        for marked in [text.to_owned(), format!("\u{feff}{text}")] {
            for bytes in [u32::to_le_bytes, u32::to_be_bytes] {
                let wide: Vec<u8> =
                    marked.chars().flat_map(|character| bytes(character.into())).collect();
                assert!(decode(&wide).is_err(), "{wide:?}");
            }
        }
        assert_eq!(decode(b"a\ncaf\xe9").unwrap_err().line, 2);
    }
}
