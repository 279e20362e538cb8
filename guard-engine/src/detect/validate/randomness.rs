//! Tells a generated value from one that somebody wrote.
//!
//! Entropy alone cannot: `getUserToken` has as many different characters as twelve random ones. So
//! the text is priced twice, in bits. One price is that of drawing it at random from the smallest
//! usual alphabet that holds it. The other is that of writing it, by how often each letter follows
//! another in source code, and how often small letters, capitals, digits and signs alternate there.

use std::sync::LazyLock;

#[derive(Clone, Copy, Eq, PartialEq)]
enum Kind {
    Small,
    Capital,
    Digit,
    /// It joins the parts of a name, a path or a UUID.
    Joiner,
    Sign,
}

/// Returns by how many bits the text is likelier to have been drawn than written.
pub(super) fn evidence(text: &[u8]) -> f32 {
    let drawn = bits_per_character(text);
    // The name of a constant is as cheap to write as that of a variable.
    let is_constant = !text.iter().any(u8::is_ascii_lowercase);
    let text = text.iter().map(|&byte| if is_constant { byte.to_ascii_lowercase() } else { byte });
    let mut evidence = 0.0;
    let mut previous = None;
    let mut before_that = None;
    let mut run = 0;
    let mut alternating_run = 0;
    for byte in text {
        let mut written = price(previous, byte);
        // People write `abc123`, `1a2b3c` and `xxxx`, and a generator seldom does.
        let follows = |earlier: u8| byte == earlier || byte == earlier.wrapping_add(1);
        run = if previous.is_some_and(follows) { run + 1 } else { 0 };
        alternating_run = if before_that.is_some_and(follows) { alternating_run + 1 } else { 0 };
        if run >= 2 || alternating_run >= 3 {
            written = 0.5;
        } else if run == 1 {
            written = written.min(3.0);
        }
        if kind(byte) != Kind::Joiner {
            evidence += written - drawn;
        }
        before_that = previous.replace(byte);
    }
    evidence
}

/// A key may have words around its random part, as in `live-eu-…`.
pub(super) fn looks_generated(text: &[u8]) -> bool {
    let mut parts = text.split(|byte| !byte.is_ascii_alphanumeric());
    let has_enough = |text: &[u8], bits: f32| {
        // A text that repeats itself has few different characters.
        let different = (0..=127).filter(|byte| text.contains(byte)).count();
        different >= (text.len() / 3).min(7)
            && evidence(text) >= if is_shaped_like_a_name(text) { bits + NAME_BITS } else { bits }
    };
    has_enough(text, ENOUGH_BITS)
        || parts.any(|part| part.len() >= 20 && has_enough(part, 2.0 * ENOUGH_BITS))
}

/// Tells whether the text is words in one case, or in camel case, with few digits between them.
/// Abbreviations can make such a name dear to write, but chance seldom draws one.
pub(super) fn is_shaped_like_a_name(text: &[u8]) -> bool {
    let count = |wanted| text.iter().filter(|&&byte| kind(byte) == wanted).count();
    let begins_word = |three: &&[u8]| {
        three[0].is_ascii_uppercase() && three[1..].iter().all(u8::is_ascii_lowercase)
    };
    let stray_capitals = count(Kind::Capital) - text.windows(3).filter(begins_word).count();
    let strays = count(Kind::Digit) + if count(Kind::Small) == 0 { 0 } else { stray_capitals };
    count(Kind::Sign) == 0 && 6 * strays <= text.len()
}

fn bits_per_character(text: &[u8]) -> f32 {
    let has = |wanted| text.iter().any(|&byte| kind(byte) == wanted);
    let cases = usize::from(has(Kind::Small)) + usize::from(has(Kind::Capital));
    let is_hex = text.iter().all(|byte| !byte.is_ascii_alphabetic() || byte.is_ascii_hexdigit());
    let letters = if is_hex && cases == 1 && has(Kind::Digit) { 6 } else { 26 * cases };
    let size = letters + 10 * usize::from(has(Kind::Digit)) + 14 * usize::from(has(Kind::Sign));
    (size.max(2) as f32).log2()
}

fn price(previous: Option<u8>, byte: u8) -> f32 {
    let Prices { kinds, letters } = &*PRICES;
    let letter = |byte: u8| usize::from(byte.to_ascii_lowercase() - b'a');
    let within_kind = match (previous, kind(byte)) {
        (_, Kind::Digit) => 3.3,
        (_, Kind::Joiner | Kind::Sign) => 4.0,
        (Some(last @ b'A'..=b'Z'), _) | (Some(last @ b'a'..=b'z'), Kind::Small) => {
            letters[1 + letter(last)][letter(byte)]
        }
        _ => letters[0][letter(byte)],
    };
    kinds[previous.map_or(0, |last| 1 + kind(last) as usize)][kind(byte) as usize] + within_kind
}

fn kind(byte: u8) -> Kind {
    match byte {
        b'a'..=b'z' => Kind::Small,
        b'A'..=b'Z' => Kind::Capital,
        b'0'..=b'9' => Kind::Digit,
        b'_' | b'-' | b'.' | b'/' | b':' => Kind::Joiner,
        _ => Kind::Sign,
    }
}

/// In each table, a row is what came before and a column what comes next. The first row is for the
/// start.
#[derive(serde::Deserialize)]
struct Prices {
    kinds: [[f32; 5]; 6],
    letters: [[f32; 26]; 27],
}

static PRICES: LazyLock<Prices> =
    LazyLock::new(|| toml::from_str(include_str!("prices.toml")).expect("the prices parse"));

const ENOUGH_BITS: f32 = 10.0;
const NAME_BITS: f32 = 12.0;
