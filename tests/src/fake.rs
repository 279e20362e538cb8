//! Credentials are made up when a test runs, so that none stands in the source.

pub const ALNUM: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
pub const BASE64: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
pub const HEX: &str = "0123456789abcdef";

pub fn random(rng: &mut fastrand::Rng, alphabet: &str, length: usize) -> String {
    let alphabet: Vec<char> = alphabet.chars().collect();
    (0..length).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
}

/// Makes a number of `length` digits that starts with `prefix` and passes the Luhn check.
pub fn card(rng: &mut fastrand::Rng, prefix: &str, length: usize) -> String {
    let body = format!("{prefix}{}", random(rng, "0123456789", length - prefix.len() - 1));
    let weigh = |(place, digit): (usize, u8)| match (place % 2, u32::from(digit - b'0')) {
        (0, digit @ 5..) => digit * 2 - 9,
        (0, digit) => digit * 2,
        (_, digit) => digit,
    };
    let sum: u32 = body.bytes().rev().enumerate().map(weigh).sum();
    format!("{body}{}", (10 - sum % 10) % 10)
}

/// Each pair is a country and the length of its IBANs.
pub const IBAN_COUNTRIES: [(&str, usize); 14] = [
    ("NO", 15),
    ("BE", 16),
    ("NL", 18),
    ("AT", 20),
    ("CH", 21),
    ("DE", 22),
    ("AE", 23),
    ("ES", 24),
    ("TR", 26),
    ("FR", 27),
    ("PL", 28),
    ("BR", 29),
    ("UA", 29),
    ("RU", 33),
];

/// Makes an IBAN of `length` characters that passes mod 97.
pub fn iban(rng: &mut fastrand::Rng, country: &str, length: usize) -> String {
    let bank = if country == "NL" { random(rng, &ALNUM[..26], 4) } else { String::new() };
    let account = bank.clone() + &random(rng, "0123456789", length - 4 - bank.len());
    let digits: String = format!("{account}{country}00")
        .chars()
        .map(|c| c.to_digit(36).unwrap().to_string())
        .collect();
    let remainder =
        digits.bytes().fold(0, |rest, digit| (rest * 10 + u32::from(digit - b'0')) % 97);
    format!("{country}{:02}{account}", 98 - remainder)
}
