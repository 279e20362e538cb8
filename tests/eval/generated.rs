//! Seeded cases for what the public data lacks: SSNs, grouped cards and other countries' IBANs.

use fastrand::Rng;
use guard_tests::{chat, fake};

use crate::data::{Row, Span};

pub(super) fn rows() -> Vec<Row> {
    let rng = &mut Rng::with_seed(1);
    let mut rows = Vec::new();
    for _ in 0..200 {
        let separator = [" ", "-"][rng.usize(..2)];
        let (prefix, length) =
            [("4", 16), ("4", 19), ("53", 16), ("2221", 16), ("37", 15), ("6011", 16)]
                [rng.usize(..6)];
        let card = chat::pieces(&fake::card(rng, prefix, length), 4).join(separator);
        let area = (rng.u32(1..899) + 666) % 899 + 1;
        let ssn = format!(
            "{area:03}{separator}{:02}{separator}{:04}",
            rng.u8(1..100),
            rng.u16(1..10_000)
        );
        let (country, length) = fake::IBAN_COUNTRIES[rng.usize(..fake::IBAN_COUNTRIES.len())];
        let iban =
            chat::pieces(&fake::iban(rng, country, length), 4).join(["", " "][rng.usize(..2)]);
        for (kind, value) in [("CREDIT_CARD", card), ("US_SSN", ssn), ("IBAN_CODE", iban)] {
            let (before, after) = FRAMES[rng.usize(..FRAMES.len())];
            let start = before.chars().count();
            let spans = vec![Span { kind: kind.to_owned(), start, end: start + value.len() }];
            rows.push(Row { text: format!("{before}{value}{after}"), spans });
        }
    }
    rows
}

const FRAMES: [(&str, &str); 5] = [
    ("The number on file is ", "."),
    ("| 7 | ", " | open |"),
    ("{\"number\": \"", "\"}"),
    ("It is **", "**, as you asked."),
    ("号码是", "。"),
];
