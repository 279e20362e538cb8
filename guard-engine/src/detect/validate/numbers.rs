//! Social security numbers and IBANs.

use super::{Candidate, last_word, number};

pub(super) fn ssn(candidate: &Candidate<'_>) -> bool {
    let part = |skip, take| number(candidate.digits().skip(skip).take(take));
    !matches!(part(0, 3), 0 | 666 | 900..)
        && part(3, 2) != 0
        && part(5, 4) != 0
        && candidate.digits().count() == 9
        && !(candidate.text.contains(&b' ') && matches!(candidate.before, [.., b'0'..=b'9', b' ']))
        && !candidate.continues_a_number()
        && (candidate.is_near("ssn social")
            || (!candidate.is_in_an_array() && has_three_parts(candidate)))
}

/// With no checksum, only the two breaks in a number tell it from any nine digits in a row.
fn has_three_parts(candidate: &Candidate<'_>) -> bool {
    // Only a label leads to a number with no breaks.
    if candidate.written.len() == 9 {
        return true;
    }
    let gaps = candidate.gaps();
    let [a, b, first, c, second, rest @ ..] = &gaps[..] else { return false };
    let are_alike = first == second || (first.contains(&b'-') && second.contains(&b'-'));
    let mut others = [a, b, c].into_iter().chain(rest);
    are_alike && others.all(|gap| gap != first && gap != second) && !candidate.is_scattered()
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
    has_its_length && remainder == 1 && !candidate.is_in_base64()
}

/// Returns the parts of a regex for the country codes of IBANs: `DE`, and `de` or `De`.
pub(in crate::detect) fn iban_countries() -> [(String, String); 2] {
    let codes = Vec::from_iter(IBAN_LENGTHS.iter().flat_map(|(_, countries)| countries.split(' ')));
    let small = |code: &&str| format!("(?i:{}){}", &code[..1], code[1..].to_lowercase());
    [
        ("iban_country".to_owned(), codes.join("|")),
        ("small_iban_country".to_owned(), Vec::from_iter(codes.iter().map(small)).join("|")),
    ]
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
