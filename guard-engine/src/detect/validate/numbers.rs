//! Cards, social security numbers and IBANs.

use super::{Candidate, last_word, number, value_of};

pub(super) fn card(candidate: &Candidate<'_>) -> bool {
    let length = candidate.digits().count();
    // Timestamps, ISBNs and lists of years pass Luhn one time in ten; no issuer starts like them.
    let is_issued = match number(candidate.digits().take(4)) {
        604 | 3000..=6999 => true,
        1000..=1999 | 2131 => length == 15 && candidate.groups().count() != 4 || is_jcb(candidate),
        2200..=2720 | 8100..=8699 | 9792 | 9860 => length >= 16,
        _ => false,
    };
    let luhn = candidate.digits().rev().enumerate().map(|(place, digit)| match place % 2 {
        0 => digit,
        _ => digit * 2 % 10 + digit / 5,
    });
    let is_phone = length < 15 && candidate.before.ends_with(b"+");
    is_issued
        && luhn.sum::<u32>().is_multiple_of(10)
        && !(is_phone || candidate.text.contains(&b'.') || candidate.continues_a_number())
        && !(is_in_a_list(candidate, length) || candidate.follows("ean gtin upc isbn imei"))
}

pub(super) fn ssn(candidate: &Candidate<'_>) -> bool {
    let part = |skip, take| number(candidate.digits().skip(skip).take(take));
    !matches!(part(0, 3), 0 | 666 | 900..)
        && part(3, 2) != 0
        && part(5, 4) != 0
        && candidate.digits().count() == 9
        && !(candidate.text.contains(&b' ') && matches!(candidate.before, [.., b'0'..=b'9', b' ']))
        && !candidate.continues_a_number()
}

/// The country is the start of the match, or else the two letters before it.
pub(super) fn iban(candidate: &Candidate<'_>) -> bool {
    let starts_with_digit = candidate.text.first().is_some_and(u8::is_ascii_digit);
    let context = if starts_with_digit { last_word(candidate.before) } else { &[] };
    let characters = context.iter().chain(candidate.text).map(u8::to_ascii_uppercase);
    let characters = characters.filter(u8::is_ascii_alphanumeric);
    let length = characters.clone().count();
    let is_country = |country: &str| characters.clone().take(2).eq(country.bytes());
    let has_its_length = IBAN_LENGTHS
        .iter()
        .any(|(expected, countries)| *expected == length && countries.split(' ').any(is_country));
    let rotated = characters.clone().skip(4).chain(characters.clone().take(4));
    let remainder = rotated.fold(0, |remainder, character| match character {
        b'0'..=b'9' => (remainder * 10 + u32::from(character - b'0')) % 97,
        _ => (remainder * 100 + u32::from(character - b'A') + 10) % 97,
    });
    has_its_length && remainder == 1
}

/// Returns a regex for the country codes of IBANs.
pub(in crate::detect) fn iban_countries() -> String {
    IBAN_LENGTHS.map(|(_, countries)| countries.replace(' ', "|")).join("|")
}

fn is_jcb(candidate: &Candidate<'_>) -> bool {
    candidate.digits().count() == 15 && matches!(number(candidate.digits().take(4)), 1800 | 2131)
}

/// Tells whether the groups are round numbers, count up, or are a short stretch of a longer row.
fn is_in_a_list(candidate: &Candidate<'_>, length: usize) -> bool {
    let values = candidate.groups().map(value_of);
    let mut steps = values.clone().zip(values.clone().skip(1)).map(|(a, b)| b.wrapping_sub(a));
    let first_step = steps.next();
    let follows_group = candidate
        .before
        .strip_suffix(b" ")
        .map(last_word)
        .is_some_and(|word| word.len() == 4 && word.iter().all(u8::is_ascii_digit));
    values.clone().count() > 2
        && (values.clone().all(|value| value > 0 && value.is_multiple_of(100))
            || (matches!(first_step, Some(1..=1024)) && steps.all(|step| Some(step) == first_step))
            || (length < 14 && follows_group))
}

/// This lists, by IBAN length, the registry's countries, the territories that share their formats,
/// and those that issue IBANs outside it.
const IBAN_LENGTHS: [(usize, &str); 18] = [
    (15, "NO"),
    (16, "BE"),
    (18, "AX DK FI FK FO GL NL SD"),
    (19, "MK SI"),
    (20, "AT BA EE KZ LT LU MN XK"),
    (21, "CH HR LI LV"),
    (22, "BG BH CR DE GB GE GG IE IM JE ME RS VA"),
    (23, "AE GI IL IQ OM SO TL"),
    (24, "AD CZ ES MD PK RO SA SE SK TN VG"),
    (25, "AO CV GW LY MZ PT ST"),
    (26, "DZ IR IS TR"),
    (27, "BI BL CF CG CM DJ FR GA GF GP GQ GR IT KM MC MF MG MQ MR NC PF PM RE SM TD TF WF YT"),
    (28, "AL AZ BF BJ BY CI CY DO GT HN HU LB MA ML NE NI PL SN SV TG"),
    (29, "BR EG PS QA UA"),
    (30, "JO KW MU YE"),
    (31, "MT SC"),
    (32, "LC"),
    (33, "RU"),
];
