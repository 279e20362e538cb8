//! The check digits of national identifiers, as their issuers define them.
//!
//! Each check gets the letters and digits of a match in upper case. A disguised match may have any
//! length, so none indexes past what it has seen.

use super::checksums::{digit_sum, luhn, mod_11_10, verhoeff, weighted};
use super::{Candidate, number};

pub(super) fn named(name: &str) -> Option<fn(&[u8]) -> bool> {
    Some(match name {
        "aba_routing_number" => {
            |id| weighted(values(id), &[3, 7, 1, 3, 7, 1, 3, 7, 1]).is_multiple_of(10)
        }
        "au_abn" => |id| weighted(values(id), &[10, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19]) % 89 == 10,
        "au_acn" => |id| weighted(values(id), &[8, 7, 6, 5, 4, 3, 2, 1, 1]).is_multiple_of(10),
        "au_medicare" => |id| weighted(values(id), &[1, 3, 7, 9, 1, 3, 7, 9]) % 10 == at(id, 8),
        "au_tfn" => |id| weighted(values(id), &[1, 4, 3, 7, 5, 8, 6, 9, 10]).is_multiple_of(11),
        "br_cnpj" => br_cnpj,
        "br_cpf" => br_cpf,
        "cn_resident_id" => cn_resident_id,
        "de_health_insurance" => |id| german_insurance(id, &[1, 2, 1, 2, 1, 2, 1, 2, 1, 2]),
        "de_lanr" => |id| weighted(values(id), &[4, 9, 4, 9, 4, 9, 1]).is_multiple_of(10),
        "de_social_security" => |id| german_insurance(id, &[2, 1, 2, 5, 7, 1, 2, 1, 2, 1, 2, 1]),
        "de_tax_id" => de_tax_id,
        "de_vat_id" => |id| mod_11_10(values(id).skip(2)),
        "es_nif" => es_nif,
        "fi_personal_identity_code" => fi_personal_identity_code,
        "fr_nir" => fr_nir,
        "icao" => icao,
        "in_gstin" => in_gstin,
        "it_fiscal_code" => it_fiscal_code,
        "jp_my_number" => jp_my_number,
        "kr_brn" => kr_brn,
        "kr_frn" => |id| korean_resident(id, 13) || korean_resident(id, 11),
        "kr_rrn" => |id| korean_resident(id, 11),
        "luhn" => |id| luhn(values(id)),
        "medical_license" => |id| weighted(values(id), &[0, 0, 1, 2, 1, 2, 1, 2]) % 10 == at(id, 8),
        "nl_bsn" => |id| weighted(values(id), &[9, 8, 7, 6, 5, 4, 3, 2]) % 11 == at(id, 8),
        "ph_tin" => |id| weighted(values(id), &[9, 8, 7, 6, 5, 4, 3, 2]) % 11 == at(id, 8),
        "pl_pesel" => {
            |id| weighted(values(id), &[1, 3, 7, 9, 1, 3, 7, 9, 1, 3, 1]).is_multiple_of(10)
        }
        "se" => |id| luhn(values(&id[id.len().saturating_sub(10)..])),
        "sg_nric_fin" => sg_nric_fin,
        "sg_uen" => sg_uen,
        "th_tnin" => th_tnin,
        "tr_national_id" => tr_national_id,
        "uk_nhs" => |id| weighted(values(id), &[10, 9, 8, 7, 6, 5, 4, 3, 2, 1]).is_multiple_of(11),
        "us_npi" => |id| luhn(values(b"80840").chain(values(id))),
        "verhoeff" => |id| verhoeff(values(id)),
        _ => return None,
    })
}

/// With no label, an identifier must pass its check, and the context must not name something else.
pub(super) fn unlabelled(candidate: &Candidate<'_>, check: fn(&[u8]) -> bool) -> bool {
    const PERSONAL: &str = "tax national social citizen resident personal identity identification \
        insurance health passport registration business company routing provider vat";
    let id = candidate.text.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let id = Vec::from_iter(id.map(u8::to_ascii_uppercase));
    if !check(&id) || !labelled(candidate) {
        return false;
    }
    // Most identifiers are called "ID" too, so that word counts only as a key of its own.
    let label = candidate.before.trim_ascii_end();
    let is_key =
        [&b"\"id\":"[..], b"\"id\": \"", b"'id':", b" id="].iter().any(|key| label.ends_with(key));
    let without_id = match super::context::words_backwards(candidate.before).next() {
        Some(last) if last.is_one_of("id") => {
            candidate.before.len() - last.gap.len() - last.word.len()
        }
        _ => candidate.before.len(),
    };
    let qualifier = &candidate.before[..without_id];
    let is_qualified = without_id < candidate.before.len();
    let qualifier = qualifier.strip_suffix(b"_").filter(|_| is_qualified).unwrap_or(qualifier);
    let is_something_else = is_key
        || Candidate { before: qualifier, ..*candidate }.names_something_else()
        || candidate.follows_decimal_comma()
        || candidate.is_in_an_array()
        || candidate.is_in_base64();
    !is_something_else || candidate.is_near(PERSONAL)
}

/// Refuses one digit over and over, and a part of a longer number.
pub(super) fn labelled(candidate: &Candidate<'_>) -> bool {
    let mut characters = candidate.text.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let first = characters.next();
    characters.any(|other| Some(other) != first) && !candidate.continues_a_number()
}

fn br_cnpj(id: &[u8]) -> bool {
    const WEIGHTS: [u32; 13] = [6, 5, 4, 3, 2, 9, 8, 7, 6, 5, 4, 3, 2];
    // Since 2026 it may have letters, which count as their codes less that of zero.
    let codes = || id.iter().map(|byte| u32::from(byte - b'0'));
    weighted(codes(), &WEIGHTS[1..]) * 10 % 11 % 10 == at(id, 12)
        && weighted(codes(), &WEIGHTS) * 10 % 11 % 10 == at(id, 13)
}

fn br_cpf(id: &[u8]) -> bool {
    const WEIGHTS: [u32; 10] = [11, 10, 9, 8, 7, 6, 5, 4, 3, 2];
    weighted(values(id), &WEIGHTS[1..]) * 10 % 11 % 10 == at(id, 9)
        && weighted(values(id), &WEIGHTS) * 10 % 11 % 10 == at(id, 10)
}

/// This is ISO 7064's MOD 11-2, in which `X` is ten.
fn cn_resident_id(id: &[u8]) -> bool {
    values(id).fold(0, |sum, value| (sum * 2 + value.min(10)) % 11) == 1
}

/// The letter counts as the two digits of its place in the alphabet.
fn german_insurance(id: &[u8], weights: &[u32]) -> bool {
    let digits = values(id).flat_map(|value| match value.checked_sub(9) {
        Some(place @ 1..) => [Some(place / 10), Some(place % 10)],
        _ => [Some(value), None],
    });
    let products = digits.flatten().zip(weights).map(|(digit, weight)| digit_sum(digit * weight));
    Some(products.sum::<u32>() % 10) == values(id).next_back()
}

fn de_tax_id(id: &[u8]) -> bool {
    let count = |digit| id.iter().take(10).filter(|&&other| other == digit).count();
    mod_11_10(values(id)) && (b'0'..=b'9').all(|digit| count(digit) <= 3)
}

/// A foreigner's number starts with `X`, `Y` or `Z`, for 0, 1 or 2.
fn es_nif(id: &[u8]) -> bool {
    let Some((letter, body)) = id.split_last() else { return false };
    let digits = values(body).map(|value| if value < 10 { value } else { value % 33 });
    b"TRWAGMYFPDXBNJZSQVHLCKE"[number(digits) as usize % 23] == *letter
}

fn fi_personal_identity_code(id: &[u8]) -> bool {
    // The century's sign stands between the date and these, and may be a letter.
    let Some((date, [a, b, c, check])) = id.split_last_chunk() else { return false };
    let digits = values(date).take(6).chain(values(&[*a, *b, *c]).collect::<Vec<_>>());
    b"0123456789ABCDEFHJKLMNPRSTUVWXY"[number(digits) as usize % 31] == *check
}

/// Corsica's departments, `2A` and `2B`, count as 19 and 18.
fn fr_nir(id: &[u8]) -> bool {
    let mut digits = Vec::from_iter(values(id));
    if let Some([tens, letter @ (10 | 11)]) = digits.get_mut(5..7) {
        (*tens, *letter) = (1, 19 - *letter);
    }
    let Some((body, &key)) = digits.split_last_chunk::<2>() else { return false };
    97 - body.iter().fold(0, |rest, digit| (rest * 10 + digit) % 97) == number(key)
}

/// Passports and identity cards have this check in their machine-readable zone.
fn icao(id: &[u8]) -> bool {
    let Some((&check, body)) = id.split_last() else { return false };
    weighted(values(body), &[7, 3, 1, 7, 3, 1, 7, 3, 1]) % 10 == value(check)
}

/// This is Luhn's scheme in base 36.
fn in_gstin(id: &[u8]) -> bool {
    let products = values(id).zip([1, 2].iter().cycle()).map(|(value, by)| value * by);
    products.map(|product| product / 36 + product % 36).sum::<u32>().is_multiple_of(36)
}

fn it_fiscal_code(id: &[u8]) -> bool {
    // A character in an odd place counts as the place of its letter here.
    const ODD: &[u8] = b"BAKPLCQDREVOSFTGUHMINJWZYX";
    let Some((&check, body)) = id.split_last() else { return false };
    let places = values(body).map(|value| if value < 10 { value } else { value - 10 });
    let sum = places.enumerate().map(|(index, place)| match index % 2 {
        0 => ODD.iter().position(|&letter| u32::from(letter - b'A') == place).unwrap_or(0) as u32,
        _ => place,
    });
    sum.sum::<u32>() % 26 + 10 == value(check)
}

fn jp_my_number(id: &[u8]) -> bool {
    weighted(values(id), &[6, 5, 4, 3, 2, 7, 6, 5, 4, 3, 2]) * 10 % 11 % 10 == at(id, 11)
}

fn kr_brn(id: &[u8]) -> bool {
    (weighted(values(id), &[1, 3, 7, 1, 3, 7, 1, 3, 5, 1]) + at(id, 8) / 2).is_multiple_of(10)
}

fn korean_resident(id: &[u8], base: u32) -> bool {
    (base - weighted(values(id), &[2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 5]) % 11) % 10 == at(id, 12)
}

fn sg_nric_fin(id: &[u8]) -> bool {
    let (offset, letters) = match id.first() {
        Some(b'S') => (0, b"JZIHGFEDCBA"),
        Some(b'T') => (4, b"JZIHGFEDCBA"),
        Some(b'F') => (0, b"XWUTRQPNMLK"),
        Some(b'G') => (4, b"XWUTRQPNMLK"),
        _ => (3, b"XWUTRQPNJLK"),
    };
    let sum = offset + weighted(values(id), &[0, 2, 7, 6, 5, 4, 3, 2]);
    id.last() == Some(&letters[sum as usize % 11])
}

/// Businesses, local companies and other entities each have a scheme of their own.
fn sg_uen(id: &[u8]) -> bool {
    const ALPHABET: &[u8] = b"ABCDEFGHJKLMNPQRSTUVWX0123456789";
    let place = |byte: &u8| ALPHABET.iter().position(|known| known == byte).unwrap_or(0) as u32;
    let (sum, letters) = match (id.len(), id.first()) {
        (9, _) => (weighted(values(id), &[10, 4, 9, 3, 8, 2, 7, 1]), &b"XMKECAWLJDB"[..]),
        (_, Some(b'0'..=b'9')) => {
            (weighted(values(id), &[10, 8, 6, 4, 9, 7, 5, 3, 1]), &b"ZKCMDNERGWH"[..])
        }
        _ => (weighted(id.iter().map(place), &[4, 3, 5, 3, 10, 2, 2, 5, 7]) + 6, ALPHABET),
    };
    id.last() == Some(&letters[sum as usize % 11])
}

fn th_tnin(id: &[u8]) -> bool {
    (11 - weighted(values(id), &[13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2]) % 11) % 10 == at(id, 12)
}

fn tr_national_id(id: &[u8]) -> bool {
    weighted(values(id), &[7, 9, 7, 9, 7, 9, 7, 9, 7]) % 10 == at(id, 9)
        && weighted(values(id), &[1; 10]) % 10 == at(id, 10)
}

fn values(id: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    id.iter().copied().map(value)
}

fn at(id: &[u8], place: usize) -> u32 {
    id.get(place).map_or(99, |&byte| value(byte))
}

/// Letters count from ten on.
fn value(byte: u8) -> u32 {
    char::from(byte).to_digit(36).unwrap_or(0)
}
