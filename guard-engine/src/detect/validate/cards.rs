//! Payment cards. One number in ten passes Luhn, so the issuer, the length and the context count too.

use std::ops::RangeInclusive;

use super::context::Preceding;
use super::{Candidate, checksums, contains, last_word, number, value_of};

pub(super) fn card(candidate: &Candidate<'_>) -> bool {
    let length = candidate.digits().count();
    let prefix = number(candidate.digits().take(4));
    let is_issued = ISSUERS
        .iter()
        .any(|(prefixes, lengths)| prefixes.contains(&prefix) && lengths.contains(&length));
    if !checksums::luhn(candidate.digits()) || is_part_of_something_else(candidate, length) {
        return false;
    }
    if candidate.is_labelled(LABELS) {
        // Issuers gain ranges, and tests make up their own.
        return is_issued || matches!(prefix, 2200..=6999 | 8100..=8699);
    }
    let is_compact = candidate.groups().count() == 1;
    let is_something_else = if is_compact {
        candidate.is_called("id")
            || candidate.names_something_else()
            || candidate.follows_decimal_comma()
            || is_barcode_in_a_row(candidate, length)
            || is_among_other_numbers(candidate)
    } else {
        // An airline's card is written 4-5-6.
        let is_airline = prefix < 2000 && prefix != 1800 && candidate.groups().count() == 4;
        is_airline || candidate.is_in_an_array() || candidate.is_called("tracking isbn imei")
    };
    is_issued
        && (!is_something_else || candidate.is_near(LABELS) || candidate.is_near("payment cvv cvc"))
}

fn is_part_of_something_else(candidate: &Candidate<'_>, length: usize) -> bool {
    let is_phone = length < 15 && candidate.before.ends_with(b"+");
    is_phone
        || candidate.text.contains(&b'.')
        || candidate.is_fraction()
        || candidate.is_in_a_uuid()
        || is_in_a_list(candidate, length)
        || candidate.is_scattered()
}

fn is_barcode_in_a_row(candidate: &Candidate<'_>, length: usize) -> bool {
    let weighted =
        candidate.digits().rev().zip([1, 3].iter().cycle()).map(|(digit, by)| digit * by);
    length <= 14
        && matches!(candidate.before, [.., b',' | b';' | b'\t'] | [.., b'|', b' '])
        && weighted.sum::<u32>().is_multiple_of(10)
}

/// A long list has left its label out of sight, but a list of cards would pass Luhn throughout.
fn is_among_other_numbers(candidate: &Candidate<'_>) -> bool {
    let is_no_card = |member: &Preceding<'_>| {
        // The cells of a row of CSV need not be alike.
        member.gap.iter().any(u8::is_ascii_whitespace)
            && !checksums::luhn(member.word.iter().map(|byte| u32::from(byte & 0xf)))
    };
    candidate.earlier_members().take(2).filter(is_no_card).count() == 2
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
            || (follows_group && (length < 14 || contains(candidate.text, "  "))))
}

const LABELS: &str = "card creditcard cardnumber cardnum cardno cc ccn ccnum pan visa mastercard \
    amex maestro karte kreditkarte kartennummer carte tarjeta carta";

/// Each issuer's first four digits, and the lengths of its numbers.
const ISSUERS: &[(RangeInclusive<u32>, &[usize])] = &[
    // These are Visa, Mastercard and American Express.
    (4000..=4999, &[13, 16, 19]),
    (2221..=2720, &[16]),
    (5100..=5599, &[16]),
    (3400..=3499, &[15]),
    (3700..=3799, &[15]),
    // These are Diners Club.
    (3000..=3059, &[14, 16]),
    (3095..=3095, &[14, 16]),
    (3600..=3699, &[14, 16]),
    (3800..=3999, &[14, 16]),
    // These are JCB, with its two former ranges.
    (3500..=3599, &[16]),
    (3528..=3589, LONG),
    (1800..=1800, &[15]),
    (2131..=2131, &[15]),
    // These are Discover, UnionPay and Mir.
    (6011..=6011, LONG),
    (6440..=6599, LONG),
    (6200..=6299, LONG),
    (8100..=8171, LONG),
    (2200..=2205, LONG),
    // These are Maestro, whose own ranges have every length.
    (604..=604, ANY),
    (5018..=5018, ANY),
    (5020..=5020, ANY),
    (5038..=5038, ANY),
    (5893..=5893, ANY),
    (6304..=6304, ANY),
    (6759..=6759, ANY),
    (6761..=6763, ANY),
    // Maestro shares these with national schemes, such as RuPay, Elo, Verve and Dankort.
    (5000..=5099, &[16, 18, 19]),
    (5600..=5899, &[16, 18, 19]),
    (6000..=6999, &[16, 18, 19]),
    // These are RuPay, UzCard, Troy and Humo.
    (8200..=8299, &[16]),
    (8600..=8600, &[16]),
    (9792..=9792, &[16]),
    (9860..=9860, &[16]),
    // This is UATP, the airlines' card.
    (1000..=1999, &[15]),
];
const LONG: &[usize] = &[16, 17, 18, 19];
const ANY: &[usize] = &[12, 13, 14, 15, 16, 17, 18, 19];
