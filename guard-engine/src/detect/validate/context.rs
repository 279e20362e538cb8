//! What the text before a match says that it is.
//!
//! A value is left alone only for a reason that is listed here. A label that is not known is no
//! reason.

use super::{Candidate, contains, is_one_of, last_word};

/// A word before a match. `orderId` and `order_id` are two words each.
#[derive(Clone, Copy)]
pub(super) struct Preceding<'a> {
    pub(super) word: &'a [u8],
    /// This stands between the word and whatever follows it.
    pub(super) gap: &'a [u8],
}

/// Returns the words of `text`, the last one first.
pub(super) fn words_backwards(mut text: &[u8]) -> impl Iterator<Item = Preceding<'_>> + Clone {
    std::iter::from_fn(move || {
        let end = text.iter().rposition(u8::is_ascii_alphanumeric)? + 1;
        let run = last_word(&text[..end]);
        let is_hump = |pair: &[u8]| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase();
        let word = &run[run.windows(2).rposition(is_hump).map_or(0, |at| at + 1)..];
        let gap = &text[end..];
        text = &text[..end - word.len()];
        Some(Preceding { word, gap })
    })
}

impl Preceding<'_> {
    /// The plural counts too.
    pub(super) fn is_one_of(&self, words: &str) -> bool {
        is_one_of(self.word, words)
            || matches!(self.word, [singular @ .., b's' | b'S'] if is_one_of(singular, words))
    }

    /// Tells whether what follows belongs to another sentence, line or cell than the word.
    fn ends_clause(&self) -> bool {
        let has = |bytes: &[u8]| self.gap.iter().any(|byte| bytes.contains(byte));
        self.gap.len() > 16
            || has(b",;?")
            || (!self.gap.is_ascii() || self.gap.starts_with(b"><"))
            || (has(b"\n") && !has(b":"))
            || (has(b".!") && !self.is_one_of("no nr") && !self.gap.ends_with(b"."))
    }
}

impl Candidate<'_> {
    /// Tells whether the word before the match is one of `words`.
    pub(super) fn follows(&self, words: &str) -> bool {
        let end = self.before.iter().rposition(u8::is_ascii_alphanumeric).map_or(0, |at| at + 1);
        self.before.len() - end <= 4 && is_one_of(last_word(&self.before[..end]), words)
    }

    /// Tells whether one of `words` is anywhere in sight.
    pub(super) fn is_near(&self, words: &str) -> bool {
        words_backwards(self.before).any(|preceding| preceding.is_one_of(words))
    }

    /// Tells whether the nearest word that says anything is one of `words`.
    pub(super) fn is_labelled(&self, words: &str) -> bool {
        let mut preceding = self.before_its_list().take(4);
        preceding.find(|word| !word.is_one_of(FILLERS)).is_some_and(|word| word.is_one_of(words))
    }

    /// Tells the same, but only of a word in the match's own clause.
    pub(super) fn is_called(&self, words: &str) -> bool {
        let mut clause = self.before_its_list().take(4).take_while(|word| !word.ends_clause());
        clause.find(|word| !word.is_one_of(FILLERS)).is_some_and(|word| word.is_one_of(words))
    }

    /// Tells whether the match is called an order, a size or the like, or is part of a name.
    pub(super) fn names_something_else(&self) -> bool {
        let token = self.before.rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
        let is_joined = matches!(
            self.before,
            [.., last, b'_'] | [.., last, b'_', b'-'] if last.is_ascii_alphanumeric()
        );
        let is_mention =
            matches!(self.before, [.., b'<', b'@' | b'#'] | [.., b'<', b'@', b'!' | b'&']);
        let is_operand = matches!(
            self.before,
            [.., b'!'..=b'~', b' ', b'+' | b'*', b' '] | [.., b'0'..=b'9', b'e', b'-']
        ) && !self.before.ends_with(b"\" + ");
        if is_joined || is_operand || is_mention || contains(token, "arn:aws") {
            return true;
        }

        let mut is_numbered = false;
        for preceding in self.before_its_list().take(5) {
            if preceding.ends_clause() {
                return false;
            }
            is_numbered |= preceding.gap.contains(&b'#') || matches!(preceding.gap, b"/" | b"-");
            if !preceding.is_one_of(FILLERS) {
                let is_key = preceding.gap.iter().any(|byte| b"\"'=".contains(byte));
                return (is_key && preceding.is_one_of(KEYS))
                    || preceding.is_one_of(OTHER_THINGS)
                    || (is_numbered && preceding.is_one_of(NUMBERED_THINGS));
            }
            is_numbered |= !preceding.is_one_of("is was");
        }
        false
    }

    /// Returns the earlier members of the list that the match is in, the last one first.
    pub(super) fn earlier_members(&self) -> impl Iterator<Item = Preceding<'_>> {
        let is_member = |member: &Preceding<'_>| {
            member.word.len().abs_diff(self.text.len()) <= 1
                && member.word.iter().all(u8::is_ascii_digit)
                && member.gap.contains(&b',')
        };
        words_backwards(self.before).take_while(is_member)
    }

    /// The label of a list is that of all its members.
    fn before_its_list(&self) -> impl Iterator<Item = Preceding<'_>> {
        words_backwards(self.before).skip(self.earlier_members().count())
    }

    /// Tells whether the match is the tail of a decimal, or a group of a UUID or a longer code.
    pub(super) fn continues_a_number(&self) -> bool {
        self.is_fraction() || self.is_in_a_uuid() || matches!(self.before, [.., b'0'..=b'9', b'-'])
    }

    pub(super) fn is_fraction(&self) -> bool {
        matches!(self.before, [.., b'0'..=b'9' | b' ', b'.'])
    }

    /// A comma also parts the cells of a row, as in `7,4111…`.
    pub(super) fn follows_decimal_comma(&self) -> bool {
        let Some(rest) = self.before.strip_suffix(b",") else { return false };
        let whole = last_word(rest);
        let rest = &rest[..rest.len() - whole.len()];
        let is_short_number =
            (1..=3).contains(&whole.len()) && whole.iter().all(u8::is_ascii_digit);
        // A float has no more digits than this, unless it starts with zeros.
        let fits_a_float = whole == b"0" || whole.len() + self.text.len() <= 16;
        is_short_number
            && fits_a_float
            && self.text.iter().all(u8::is_ascii_digit)
            && match rest.strip_suffix(b"-").unwrap_or(rest) {
                [.., b' ' | b'\t' | b'=' | b';' | b'(' | b'"'] => true,
                [] | [.., b'\n'] => whole == b"0" && !has_cells(rest),
                _ => false,
            }
    }

    pub(super) fn is_in_a_uuid(&self) -> bool {
        let Some(rest) = self.before.strip_suffix(b"-") else { return false };
        let group = last_word(rest);
        let follows_hyphen = rest[..rest.len() - group.len()].ends_with(b"-");
        group.iter().all(u8::is_ascii_hexdigit)
            && (group.len() == 8 || (group.len() == 4 && follows_hyphen))
    }

    /// Tells whether the groups are the numbers of an array, as NumPy prints one. No such number
    /// starts with a zero, and chance seldom makes two the same.
    pub(super) fn is_in_an_array(&self) -> bool {
        let is_cell = |byte: &u8| byte.is_ascii_digit() || *byte == b' ';
        let groups = self.groups();
        self.before.iter().rfind(|byte| !is_cell(byte)) == Some(&b'[')
            && self.text.iter().all(is_cell)
            && groups.clone().count() > 2
            && !groups.clone().any(|group| group.starts_with(b"0"))
            && !groups.clone().zip(groups.skip(1)).any(|(one, next)| one == next)
    }

    /// Tells whether the match has come about by chance inside a file in base64.
    pub(super) fn is_in_base64(&self) -> bool {
        let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
        let is_break = |byte: &u8| b"\r\n".contains(byte);
        let mut parts = self.before.rsplit(|byte| !is_digit(byte) && !is_break(byte));
        let run = parts.next().unwrap_or_default();
        let lead_in = &self.before[..self.before.len() - run.len()];
        let has_header = lead_in.ends_with(b";base64,");
        let is_path = lead_in.ends_with(b".") || run.split(|&byte| byte == b'/').all(is_name);
        let is_long = run.len() >= 48 && !is_path;
        matches!(run.last(), Some(b'+' | b'/'))
            && (has_header || is_long)
            && self.text.iter().all(is_digit)
    }
}

/// The parts of a URL's path are mostly in one case.
fn is_name(part: &[u8]) -> bool {
    part.iter().filter(|byte| byte.is_ascii_uppercase()).count() < 2
        || !part.iter().any(u8::is_ascii_lowercase)
}

/// Tells whether the last line of `text` has a comma with neither a space nor two digits around it.
fn has_cells(text: &[u8]) -> bool {
    let line = text.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let parts_cells = |three: &[u8]| match three {
        [before, b',', after] => {
            *after != b' ' && !(before.is_ascii_digit() && after.is_ascii_digit())
        }
        _ => false,
    };
    line.starts_with(b",") || line.windows(3).any(parts_cells)
}

const FILLERS: &str = "number num nummer no nr code is was";
const OTHER_THINGS: &str = "order invoice receipt tracking shipment parcel waybill awb consignment \
    ticket txn tx trace span job task build batch commit revision tweet snowflake guild channel \
    block blk inode offset size length byte count total capacity quota seed nonce hash checksum crc \
    timestamp ts epoch mtime ctime ns nano micro milli ms duration elapsed uptime serial sku barcode \
    ean gtin upc isbn imei imsi iccid sequence seq index lsn cursor uid uuid guid pid tid \
    oid xid rowid objectid userid orderid traceid jobid sessionid bestellnummer rechnungsnummer";
/// These are ordinary words too, and name something else only as a key: `"updated":`, `time=`.
const KEYS: &str = "at time created updated modified version";
/// These name something else only before a word such as "number", a hyphen or a slash.
const NUMBERED_THINGS: &str = "reference ref transaction confirmation booking reservation case \
    claim policy issue request message status post video photo user event item product part model \
    package run session";
