//! Gives capitals back to a text that was typed in one case, since most models go by them.

use super::words::split;

/// Returns a text of the same length, in which each uncommon word begins with a capital. A text
/// that has both cases stays as it is, and so does code.
pub(super) fn restored(text: &str, is_common: impl Fn(&str) -> bool) -> String {
    let has_both = text.contains(char::is_uppercase) && text.contains(char::is_lowercase);
    let is_code = text.contains(['=', '{', '_', '`', '[']) || text.contains("()");
    if has_both || is_code {
        return text.to_owned();
    }
    let mut restored = text.to_owned();
    for (index, range) in split(text).enumerate() {
        let mut word = text[range.clone()].to_lowercase();
        let stem = word.split(['\'', '’']).next().unwrap_or_default();
        let is_initial = word.chars().count() == 1 && word != "a";
        if index == 0 || is_initial || !stem.split('-').all(&is_common) {
            let mut characters = word.chars();
            word = characters
                .next()
                .into_iter()
                .flat_map(char::to_uppercase)
                .chain(characters)
                .collect();
        }
        if word.len() == range.len() {
            restored.replace_range(range, &word);
        }
    }
    restored
}
