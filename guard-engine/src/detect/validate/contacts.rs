//! E-mail addresses, network addresses and phone numbers.

use std::net::Ipv6Addr;

use super::{Candidate, is_one_of, last_word, value_of};

/// Refuses `git@host`, `icon@2x.png`, and the password of a URL.
pub(super) fn email(candidate: &Candidate<'_>) -> bool {
    let lead_in =
        candidate.before.rsplit(|byte| b" \n?\"".contains(byte)).next().unwrap_or_default();
    // An attempt that begins later in the same name must be judged alike.
    let in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"._%+'-".contains(byte);
    let lead_in = &lead_in[..lead_in.len() - lead_in.iter().rev().take_while(in_name).count()];
    let is_in_url = lead_in.ends_with(b":") && memchr::memmem::find(lead_in, b"://").is_some();
    !(is_in_url
        || candidate.text.starts_with(b"git@")
        || is_one_of(last_word(candidate.text), "png jpg jpeg gif svg webp js css json service"))
}

pub(super) fn ipv4(candidate: &Candidate<'_>) -> bool {
    const NUMBERED: &str = "version ver v release build firmware section clause chapter chrome edg";
    let continues = matches!(candidate.before, [.., b'0'..=b'9', b'.'] | [.., b'=' | b'>', b'=']);
    candidate.groups().count() == 4
        && candidate.groups().all(|group| value_of(group) <= 255)
        && !(continues || candidate.follows(NUMBERED))
}

/// Refuses a stretch of a fingerprint, a slice such as `a[::2]`, and a path such as `f64::E`.
pub(super) fn ipv6(candidate: &Candidate<'_>) -> bool {
    let Candidate { before, text, .. } = *candidate;
    let ends_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_])>".contains(byte);
    let continues = match before {
        [rest @ .., b':'] => {
            let group = last_word(rest);
            group.len() <= 4 && group.iter().all(u8::is_ascii_hexdigit) && !rest.is_empty()
        }
        [.., name, b'['] => ends_name(name) && text.len() < 10,
        [.., last] => text.starts_with(b":") && ends_name(last),
        [] => false,
    };
    let groups = text.split(|&byte| byte == b':').filter(|group| !group.is_empty());
    let has_first_group = text.iter().position(|&byte| byte == b':') == Some(4);
    let is_fingerprint =
        groups.clone().count() == 8 && groups.clone().all(|group| group.len() == 2);
    str::from_utf8(text).is_ok_and(|text| text.parse::<Ipv6Addr>().is_ok())
        && text.iter().any(u8::is_ascii_digit)
        && (has_first_group || groups.count() > 2 || text == b"::1" || text.starts_with(b"::ffff:"))
        && !(continues || is_fingerprint)
}

/// Refuses the broadcast and null addresses, and a stretch of a fingerprint.
pub(super) fn mac_address(candidate: &Candidate<'_>) -> bool {
    let digits = || candidate.text.iter().filter(|byte| byte.is_ascii_hexdigit());
    let continues = match candidate.before {
        [rest @ .., b':' | b'-' | b'.'] => {
            let group = last_word(rest);
            matches!(group.len(), 2 | 4) && group.iter().all(u8::is_ascii_hexdigit)
        }
        _ => false,
    };
    let is_all = |digit: u8| digits().all(|other| other.eq_ignore_ascii_case(&digit));
    let is_number = candidate.text.contains(&b'.') && digits().all(u8::is_ascii_digit);
    digits().count() == 12
        && !(continues || is_all(b'0') || is_all(b'f'))
        && (!is_number || candidate.is_near("mac address hardware ethernet"))
}

/// Refuses dates, decimals, ranges of years and sums.
pub(super) fn phone(candidate: &Candidate<'_>) -> bool {
    let number = candidate.text.split(u8::is_ascii_alphabetic).next().unwrap_or_default();
    let number = Candidate { text: number, ..*candidate };
    let mut groups = number.groups().map(|group| (group.len(), value_of(group)));
    let is_date = matches!(
        [groups.next(), groups.next(), groups.next()],
        [Some((4, 1900..=2099)), Some((..=2, 1..=12)), Some((..=2, 1..=31))]
            | [Some((..=2, 1..=31)), Some((..=2, 1..=31)), Some((4, 1900..=2099))]
            | [Some((4, 1900..=2099)), Some((4, 1900..=2099)), None]
    );
    let is_decimal = number.groups().count() == 2 && number.text.contains(&b'.');
    let is_international = number.text.starts_with(b"+");
    let is_sum =
        is_international && matches!(number.before, [.., b'0'..=b'9' | b')' | b'e' | b'E']);
    let shortest = if is_international { 8 } else { 7 };
    (shortest..=16).contains(&number.digits().count())
        && !(is_date || is_decimal || is_sum || number.continues_a_number())
        && !number.follows("isbn")
}

/// With no word to announce it, a number needs a national number's length, and must stand alone.
pub(super) fn unlabelled_phone(candidate: &Candidate<'_>) -> bool {
    let shortest = if candidate.text.starts_with(b"(") { 8 } else { 9 };
    let is_binary = candidate.digits().all(|digit| digit < 2);
    let continues = matches!(candidate.before, [.., b'0'..=b'9', b' ' | b':' | b',' | b'/']);
    // Two short groups are as often a postcode and a house number.
    let is_address = candidate.groups().count() == 2 && candidate.groups().all(|g| g.len() < 6);
    (shortest..=12).contains(&candidate.digits().count())
        && !(is_binary || continues || (is_address && !candidate.text.starts_with(b"(")))
        && phone(candidate)
}
