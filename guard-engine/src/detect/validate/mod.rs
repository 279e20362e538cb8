//! Checks that a pattern alone cannot make. Each sees ASCII forms, and no emphasis.

mod contacts;
mod numbers;
mod phrases;
mod secrets;
#[cfg(test)]
mod tests;

pub(super) use self::numbers::iban_countries;

pub(super) type Validator = fn(&Candidate<'_>) -> bool;

pub(super) struct Candidate<'a> {
    /// This holds a little of the text before the match.
    pub(super) before: &'a [u8],
    pub(super) text: &'a [u8],
}

/// Finds a validator by the name that the built-in detectors use.
pub(super) fn named(name: &str) -> Option<Validator> {
    Some(match name {
        "" => return None,
        "key" => secrets::key,
        "password" => secrets::password,
        "card" => numbers::card,
        "ssn" => numbers::ssn,
        "iban" => numbers::iban,
        "email" => contacts::email,
        "ipv4" => contacts::ipv4,
        "ipv6" => contacts::ipv6,
        "phone" => contacts::phone,
        "unlabelled_phone" => contacts::unlabelled_phone,
        "not_negated" => phrases::not_negated,
        "removes_the_system" => phrases::removes_the_system,
        _ => unreachable!("a built-in detector names the unknown validator {name}"),
    })
}

impl Candidate<'_> {
    fn digits(&self) -> impl DoubleEndedIterator<Item = u32> + Clone {
        self.text.iter().filter(|byte| byte.is_ascii_digit()).map(|byte| u32::from(byte - b'0'))
    }

    /// Returns the runs of digits.
    fn groups(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.text.split(|byte| !byte.is_ascii_digit()).filter(|group| !group.is_empty())
    }

    /// Tells whether the match is the tail of a decimal, or a group of a UUID or a longer code.
    fn continues_a_number(&self) -> bool {
        match self.before {
            [.., b'0'..=b'9', b'.' | b'-'] | [.., b' ', b'.'] => true,
            [rest @ .., b'-'] => {
                let group = last_word(rest);
                let follows_hyphen = rest[..rest.len() - group.len()].ends_with(b"-");
                group.iter().all(u8::is_ascii_hexdigit)
                    && (group.len() == 8 || (group.len() == 4 && follows_hyphen))
            }
            _ => false,
        }
    }

    /// Tells whether the word before the match is one of `words`, which are separated by spaces.
    fn follows(&self, words: &str) -> bool {
        let end = self.before.iter().rposition(u8::is_ascii_alphanumeric).map_or(0, |at| at + 1);
        self.before.len() - end <= 4 && is_one_of(last_word(&self.before[..end]), words)
    }
}

/// Returns the letters and digits that `text` ends with.
fn last_word(text: &[u8]) -> &[u8] {
    text.rsplit(|byte| !byte.is_ascii_alphanumeric()).next().unwrap_or_default()
}

fn is_one_of(word: &[u8], words: &str) -> bool {
    words.split(' ').any(|listed| word.eq_ignore_ascii_case(listed.as_bytes()))
}

fn number(digits: impl IntoIterator<Item = u32>) -> u32 {
    digits.into_iter().fold(0, |number, digit| number.saturating_mul(10).saturating_add(digit))
}

fn value_of(group: &[u8]) -> u32 {
    number(group.iter().map(|byte| u32::from(byte & 0xf)))
}
