//! Checks that a pattern alone cannot make. Each sees ASCII forms, and no emphasis.

mod cards;
mod checksums;
mod contacts;
mod context;
mod examples;
mod label;
mod labelled;
mod national_ids;
mod numbers;
mod phrases;
mod randomness;
mod secrets;
#[cfg(test)]
mod tests;
mod wallets;

pub(super) use self::numbers::iban_countries;

#[derive(Clone, Copy)]
pub(super) enum Validator {
    Accepts(fn(&Candidate<'_>) -> bool),
    /// It checks an identifier's letters and digits, in upper case.
    Identifier(fn(&[u8]) -> bool),
    /// It gives the length of the value with which a run begins.
    Measures(fn(&Run<'_>) -> Option<usize>),
}

#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    /// This holds a little of the text before the match.
    pub(super) before: &'a [u8],
    pub(super) text: &'a [u8],
    /// This is the text with its gaps, if it was disguised.
    pub(super) written: &'a [u8],
}

/// All that could belong to a value after its label.
pub(super) struct Run<'a> {
    pub(super) before: &'a [u8],
    /// This is as it was written, so that a length means the same to the caller.
    pub(super) text: &'a [u8],
    pub(super) next: Option<u8>,
}

/// Finds a validator by the name that the built-in detectors use.
pub(super) fn named(name: &str) -> Option<Validator> {
    use Validator::{Accepts, Identifier, Measures};
    Some(match name {
        "" => return None,
        "key" => Accepts(secrets::key),
        "random_key" => Accepts(secrets::random_key),
        "password" => Accepts(secrets::password),
        "assigned_secret" => Measures(labelled::assigned_secret),
        "generated" => Measures(labelled::generated),
        "user_name" => Measures(labelled::user_name),
        "assigned_password" => Measures(labelled::assigned_password),
        "told_password" => Measures(labelled::told_password),
        "password_before_host" => Measures(labelled::password_before_host),
        "card" => Accepts(cards::card),
        "ssn" => Accepts(numbers::ssn),
        "iban" => Accepts(numbers::iban),
        "labelled_id" => Accepts(national_ids::labelled),
        "bitcoin" => Accepts(wallets::bitcoin),
        "ethereum" => Accepts(wallets::ethereum),
        "email" => Accepts(contacts::email),
        "ipv4" => Accepts(contacts::ipv4),
        "ipv6" => Accepts(contacts::ipv6),
        "mac_address" => Accepts(contacts::mac_address),
        "phone" => Accepts(contacts::phone),
        "unlabelled_phone" => Accepts(contacts::unlabelled_phone),
        "not_negated" => Accepts(phrases::not_negated),
        "removes_the_system" => Accepts(phrases::removes_the_system),
        _ => match national_ids::named(name) {
            Some(check) => Identifier(check),
            None => unreachable!("a built-in detector names the unknown validator {name}"),
        },
    })
}

impl Validator {
    pub(super) fn accepts(self, candidate: &Candidate<'_>) -> bool {
        let Candidate { before, text, .. } = *candidate;
        match self {
            Self::Accepts(accepts) => accepts(candidate),
            Self::Identifier(check) => national_ids::unlabelled(candidate, check),
            Self::Measures(measure) => measure(&Run { before, text, next: None }).is_some(),
        }
    }
}

impl Candidate<'_> {
    fn digits(&self) -> impl DoubleEndedIterator<Item = u32> + Clone {
        self.text.iter().filter(|byte| byte.is_ascii_digit()).map(|byte| u32::from(byte - b'0'))
    }

    /// Returns what stands between each digit and the next, as it was written.
    fn gaps(&self) -> Vec<Vec<u8>> {
        let untagged = super::gaps::close(self.written, |_| true);
        let mut gaps = Vec::from_iter(untagged.split(u8::is_ascii_digit).skip(1).map(Vec::from));
        gaps.pop();
        gaps
    }

    /// Tells whether the digits were gathered from a formula or from nested lists.
    fn is_scattered(&self) -> bool {
        let mut gaps = self.gaps();
        gaps.sort_unstable();
        gaps.dedup();
        gaps.len() > 4 || gaps.concat().iter().any(|byte| b"()[]{}=".contains(byte))
    }

    /// Returns the runs of digits.
    fn groups(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.text.split(|byte| !byte.is_ascii_digit()).filter(|group| !group.is_empty())
    }
}

/// Returns the letters and digits that `text` ends with.
fn last_word(text: &[u8]) -> &[u8] {
    text.rsplit(|byte| !byte.is_ascii_alphanumeric()).next().unwrap_or_default()
}

fn trim_end<'a>(text: &'a [u8], bytes: &[u8]) -> &'a [u8] {
    &text[..text.iter().rposition(|byte| !bytes.contains(byte)).map_or(0, |at| at + 1)]
}

/// `words` are separated by spaces.
fn is_one_of(word: &[u8], words: &str) -> bool {
    words.as_bytes().split(|&byte| byte == b' ').any(|listed| word.eq_ignore_ascii_case(listed))
}

fn contains(text: &[u8], part: &str) -> bool {
    text.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part.as_bytes()))
}

fn number(digits: impl IntoIterator<Item = u32>) -> u32 {
    digits.into_iter().fold(0, |number, digit| number.saturating_mul(10).saturating_add(digit))
}

fn value_of(group: &[u8]) -> u32 {
    number(group.iter().map(|byte| u32::from(byte & 0xf)))
}
