//! The other ways in which a model may write a canary, as regexes.

use base64::alphabet::STANDARD;

pub(super) fn encodings(canary: &str) -> Vec<String> {
    let bytes = canary.as_bytes();
    let each = |spell: fn(u8) -> String, between| {
        bytes.iter().map(|&byte| spell(byte)).collect::<Vec<_>>().join(between)
    };
    let letters = canary.chars().filter(|character| character.is_alphanumeric());
    let letters: Vec<_> = letters.map(String::from).collect();
    let mut regexes = vec![
        each(|byte| format!("(?i:{byte:02x})"), r"[\s:,-]{0,3}(0x|\\x)?"),
        each(|byte| format!(r"(\x{byte:02x}|%(?i:{byte:02x}))"), "").replace(r"\x20", r"[ +]"),
        format!("(?ui:{})", letters.join("[[:space:][:punct:]·•→、]{0,5}")),
    ];
    regexes.extend((0..3).map(|offset| base64(bytes, offset)));
    regexes
}

/// Builds a regex for `bytes` in either alphabet, at `offset` in a group of three, wrapped
/// anywhere.
///
/// A first digit that is shared with the byte before is left out: it shows at most four bits, and
/// would hold back any text that ends in one of up to 16 letters.
fn base64(bytes: &[u8], offset: usize) -> String {
    let bits: Vec<u8> =
        bytes.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1)).collect();
    let digits = bits[(6 - offset * 8 % 6) % 6..].chunks(6).map(|known| {
        let unknown = 6 - known.len();
        let first = known.iter().fold(0, |value, &bit| value << 1 | usize::from(bit)) << unknown;
        let choices = &STANDARD.as_str()[first..first + (1 << unknown)];
        format!("[{}]", choices.replace('/', "/_").replace('+', r"+\-"))
    });
    digits.collect::<Vec<_>>().join(r"\s{0,2}") + "={0,2}"
}
