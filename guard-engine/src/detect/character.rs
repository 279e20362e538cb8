//! What one character may stand for, as models write.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};

#[derive(Clone, Copy)]
pub(super) struct Character {
    bytes: [u8; 4],
    pub(super) length: u8,
    /// The character is another form of this ASCII character.
    pub(super) folded: Option<u8>,
    pub(super) word: Word,
    pub(super) role: Role,
}

/// Two characters are of one word if they are letters or digits of one kind. Chinese, Japanese,
/// Korean and Thai are of none: they do not set their words apart, so a value may touch them.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Word {
    #[default]
    None,
    Latin,
    OtherAlphabet,
}

/// Says whether a reader would pass over a character.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Role {
    Text,
    Invisible,
    Emphasis,
    /// An underscore marks emphasis, unless it stands inside a word.
    Underscore,
    /// A backslash is Markdown's escape, if punctuation follows.
    Backslash,
}

impl Character {
    /// Reads the first character of `text`, which is not empty. A byte that is not UTF-8 stands
    /// alone.
    #[inline]
    pub(super) fn first(text: &[u8]) -> Self {
        if let Some(&ascii) = ASCII.get(usize::from(text[0])) {
            return ascii;
        }
        let chunk = text[..text.len().min(4)].utf8_chunks().next();
        chunk.and_then(|chunk| chunk.valid().chars().next()).map_or(Self::byte(text[0]), Self::of)
    }

    /// Reads the last character of `text`.
    pub(super) fn last(text: &[u8]) -> Option<Self> {
        let tail = &text[text.len().saturating_sub(4)..];
        let start = tail.iter().rposition(|byte| byte & 0xc0 != 0x80).unwrap_or(0);
        let last = Self::first(tail.get(start..).filter(|rest| !rest.is_empty())?);
        let is_whole = start + usize::from(last.length) == tail.len();
        Some(if is_whole { last } else { Self::byte(tail[tail.len() - 1]) })
    }

    /// Tells whether one character lies across the border between two texts.
    pub(super) fn covers(before: &[u8], after: &[u8]) -> bool {
        (1..=before.len().min(3)).any(|back| {
            let joined = [&before[before.len() - back..], &after[..after.len().min(3)]].concat();
            usize::from(Self::first(&joined).length) > back
        })
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    #[inline]
    pub(super) fn lead(&self) -> u8 {
        self.bytes[0]
    }

    /// Returns the character's ASCII form, if it is written in another.
    pub(super) fn fold(&self) -> Option<Self> {
        self.folded.map(|byte| self.read_as(byte))
    }

    /// Returns an ASCII character that takes this one's place in the text.
    pub(super) fn read_as(&self, byte: u8) -> Self {
        Self { length: self.length, ..Self::byte(byte) }
    }

    /// Returns the bytes that a pattern reads for the character. A folded one has more in the text.
    #[inline(always)]
    pub(super) fn spelling(&self, lower_case: bool) -> ([u8; 4], usize) {
        let mut bytes = self.bytes;
        if !bytes[0].is_ascii() {
            return self.spelling_beyond_ascii(lower_case);
        }
        bytes[0] = if lower_case { bytes[0].to_ascii_lowercase() } else { bytes[0] };
        (bytes, 1)
    }

    fn spelling_beyond_ascii(&self, lower_case: bool) -> ([u8; 4], usize) {
        let mut bytes = self.bytes;
        let length = match str::from_utf8(self.bytes()).ok().and_then(|text| text.chars().next()) {
            Some(character) if lower_case => lower(character).encode_utf8(&mut bytes).len(),
            _ => usize::from(self.length),
        };
        (bytes, length)
    }

    const fn byte(byte: u8) -> Self {
        let word = if byte.is_ascii_alphanumeric() { Word::Latin } else { Word::None };
        let role = match byte {
            b'*' | b'`' | b'~' => Role::Emphasis,
            b'_' => Role::Underscore,
            b'\\' => Role::Backslash,
            _ => Role::Text,
        };
        Self { bytes: [byte, 0, 0, 0], length: 1, folded: None, word, role }
    }

    fn of(character: char) -> Self {
        let mut bytes = [0; 4];
        let length = character.encode_utf8(&mut bytes).len() as u8;
        let folded = ascii_form(character);
        let word = match (folded, u32::from(character)) {
            (Some(byte), _) => Self::byte(byte).word,
            (_, 0xd7 | 0xf7) => Word::None,
            (_, 0xc0..=0x24f | 0x300..=0x33f | 0x1e00..=0x1eff) => Word::Latin,
            // Cyrillic and Greek letters are spared the slow look-up below.
            (_, 0x3a3..=0x3f5 | 0x400..=0x481) => Word::OtherAlphabet,
            (_, 0x370..=0xdff | 0x10a0..=0x10ff | 0x1f00..=0x1fff) if character.is_alphabetic() => {
                Word::OtherAlphabet
            }
            _ => Word::None,
        };
        let role = if is_invisible(character) { Role::Invisible } else { Role::Text };
        Self { bytes, length, folded, word, role }
    }
}

impl Word {
    #[inline]
    pub(super) fn joins(self, next: Self) -> bool {
        self == next && self != Self::None
    }
}

/// Tells whether a byte may be a mark of emphasis, or Markdown's escape.
#[inline(always)]
pub(super) fn is_mark(byte: u8) -> bool {
    (byte == b'*') | (byte == b'\\') | (byte == b'_') | (byte == b'`') | (byte == b'~')
}

/// Appends `text` as a reader sees it: in ASCII forms, and without emphasis or what is invisible.
pub(super) fn plain(mut text: &[u8], out: &mut Vec<u8>) {
    if text
        .iter()
        .fold(true, |all, &byte| all & byte.is_ascii() & (!is_mark(byte) | (byte == b'_')))
    {
        return out.extend_from_slice(text);
    }
    while !text.is_empty() {
        let character = Character::first(text);
        text = &text[usize::from(character.length)..];
        match (character.folded, character.role, character.lead()) {
            (Some(byte), ..) => out.push(byte),
            (_, Role::Invisible | Role::Backslash, _) | (.., b'*' | b'`') => {}
            _ => out.extend_from_slice(character.bytes()),
        }
    }
}

/// Returns the characters of `text` in their ASCII forms, without those that are invisible.
pub(crate) fn folded(text: &str) -> impl Iterator<Item = char> {
    let mut follows_kana = false;
    text.chars().filter(|&character| !is_invisible(character)).map(move |character| {
        // After kana, a length mark is a letter of the word and no hyphen.
        follows_kana = match character {
            'ー' | 'ｰ' => follows_kana,
            _ => matches!(character, 'ぁ'..='ヺ' | 'ｦ'..='ﾟ'),
        };
        ascii_form(character).filter(|_| !follows_kana).map_or(character, char::from)
    })
}

/// Lower-cases one character into one, whatever stands around it.
pub(super) fn lower(character: char) -> char {
    match character {
        'ς' => 'σ',
        _ => character.to_lowercase().next().unwrap_or(character),
    }
}

/// Returns the ASCII letter whose capital this is, for the two that have one beyond ASCII.
pub(super) fn lower_case_ascii(character: &[u8]) -> Option<u8> {
    [("\u{130}", b'i'), ("\u{212a}", b'k')]
        .into_iter()
        .find_map(|(capital, small)| (capital.as_bytes() == character).then_some(small))
}

fn ascii_form(character: char) -> Option<u8> {
    let code = u32::from(character);
    Some(match code {
        0xff01..=0xff5e => (code - 0xfee0) as u8,
        0xa0 | 0x1680 | 0x2000..=0x200a | 0x202f | 0x205f | 0x3000 => b' ',
        // The last two are Japanese length marks, which keyboards give for a hyphen.
        0x2010..=0x2015 | 0x2043 | 0x2212 | 0xfe58 | 0xfe63 | 0x30fc | 0xff70 => b'-',
        0x2018 | 0x2019 => b'\'',
        // These are digits in circles.
        0x24ea | 0x24ff => b'0',
        0x2460..=0x2468 => b'1' + (code - 0x2460) as u8,
        0x2776..=0x277e => b'1' + (code - 0x2776) as u8,
        // These are mathematical letters: bold, italic and so on, 52 of each.
        0x1d400..=0x1d6a3 => match ((code - 0x1d400) % 52) as u8 {
            capital @ ..26 => b'A' + capital,
            small => b'a' + small - 26,
        },
        0x660..0x2000 | 0xa620..0xac00 | 0x10000.. => {
            let (zero, _) = DIGITS
                .get(DIGITS.partition_point(|&(_, last)| last < code))
                .filter(|(zero, _)| *zero <= code)?;
            b'0' + ((code - zero) % 10) as u8
        }
        _ => return None,
    })
}

pub(crate) fn is_invisible(character: char) -> bool {
    matches!(
        u32::from(character),
        0xad | 0x34f | 0x61c | 0x180e | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x206f
            | 0x20e3 | 0xfe00..=0xfe0f | 0xfeff | 0xe0000..=0xe01ef
    )
}

static ASCII: [Character; 128] = {
    let mut table = [Character::byte(0); 128];
    let mut byte = 0;
    while byte < 128 {
        table[byte as usize] = Character::byte(byte);
        byte += 1;
    }
    table
};

/// These are Unicode's decimal digits. Each range is one or more runs from zero to nine.
static DIGITS: LazyLock<Vec<(u32, u32)>> =
    LazyLock::new(|| match regex_syntax::parse(r"\d").map(|hir| hir.into_kind()) {
        Ok(HirKind::Class(Class::Unicode(class))) => {
            class.iter().map(|range| (range.start().into(), range.end().into())).collect()
        }
        _ => unreachable!("\\d is a class of characters"),
    });
