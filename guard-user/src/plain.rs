//! Clients choose routes, models and arguments. Those must not steer a terminal, or hide in it.

use guard_engine::text::is_deceptive;

/// Escapes a text for a table's cell.
pub(crate) fn text(text: &str) -> String {
    escaped(if text.is_empty() { "-" } else { text }, |character| {
        character.escape_default().to_string()
    })
}

/// Escapes one line of JSON without changing its value.
pub(crate) fn json(json: &str) -> String {
    escaped(json, |character| {
        character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
    })
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        if is_deceptive(character) { plain += &escape(character) } else { plain.push(character) }
    }
    plain
}
