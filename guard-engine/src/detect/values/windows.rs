//! Cuts a text into the windows that the model for entities reads.
//!
//! Where a window ends depends on the text alone, and never on how that has arrived. A window is
//! a sentence, or more where a full stop could belong to an initial or an abbreviation. One line
//! break ends none, since an address has several lines.

use super::Tags;

#[derive(Clone, Default)]
pub(crate) struct Cutter {
    /// This is the window that has not ended.
    window: Vec<u8>,
}

impl Cutter {
    pub(crate) fn push(&mut self, text: &[u8], tags: &Tags) {
        for &byte in text {
            if ends_before(&self.window, byte) {
                self.flush(tags);
            }
            // What cannot begin a name or a number need not wait.
            if byte.is_ascii_alphanumeric() || !byte.is_ascii() || !self.window.is_empty() {
                self.window.push(byte);
            }
        }
    }

    pub(crate) fn flush(&mut self, tags: &Tags) {
        let window = String::from_utf8_lossy(&self.window);
        let is_code = !window.contains(char::is_whitespace)
            && window.is_ascii()
            && window.contains(|character: char| character.is_ascii_digit());
        if !is_code && window.contains(char::is_alphabetic) {
            tags.add(window.trim_end());
        }
        self.window.clear();
    }

    /// Returns how many bytes at the text's end belong to no whole window.
    pub(crate) fn pending(&self) -> usize {
        self.window.len()
    }
}

fn ends_before(window: &[u8], next: u8) -> bool {
    let is_inside_character = next & 0xc0 == 0x80;
    if next == 0 || window.len() >= MAX_WINDOW + 3 * usize::from(is_inside_character) {
        return true;
    }
    if ["。", "！", "？"].iter().any(|stop| window.ends_with(stop.as_bytes())) {
        return true;
    }
    if !next.is_ascii_whitespace() {
        return false;
    }
    let closers = window.iter().rev().take(4).take_while(|byte| b"\"')*".contains(byte)).count();
    match &window[..window.len() - closers] {
        [.., b'\n'] => matches!(next, b'\n' | b'\r'),
        [.., b'!' | b'?'] => true,
        [before @ .., b'.'] if is_plain_word(before, 8) => true,
        _ if window.len() >= LONG_WINDOW => true,
        before => window.len() >= USUAL_WINDOW && (next == b'\n' || is_plain_word(before, 32)),
    }
}

/// Whether a text ends in a word that is most likely no abbreviation and no part of a name. With
/// `long` letters it may have capitals.
fn is_plain_word(text: &[u8], long: usize) -> bool {
    let is_letter = |byte: &&u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
    let word = &text[text.len() - text.iter().rev().take(long).take_while(is_letter).count()..];
    word.len() == long || (word.len() >= 4 && word.iter().all(u8::is_ascii_lowercase))
}

/// From this length a window ends at the next line's end or plain word.
const USUAL_WINDOW: usize = 400;
/// From this length it ends at the next space.
const LONG_WINDOW: usize = 1000;
const MAX_WINDOW: usize = 1500;

#[cfg(test)]
mod tests {
    use super::*;

    fn windows(text: &str, piece: usize) -> Vec<String> {
        let tags = Tags::default();
        let mut cutter = Cutter::default();
        text.as_bytes().chunks(piece).for_each(|piece| cutter.push(piece, &tags));
        cutter.flush(&tags);
        let questions = std::iter::from_fn(|| tags.next_question());
        questions.flat_map(|all| Vec::from_iter(all.split('\0').map(String::from))).collect()
    }

    #[test]
    fn no_name_or_address_is_cut_however_the_text_arrives() {
        let expected = [
            "Dr. Faina D. Ota lives there.",
            "Is it 12 Elm St. Apt. 4\nLeeds?",
            "Title",
            "你好。",
            "Šárka",
        ];
        let text =
            "Dr. Faina D. Ota lives there. Is it 12 Elm St. Apt. 4\nLeeds? ## Title\n\n你好。Šárka";
        for piece in 1..text.len() {
            assert_eq!(windows(text, piece), expected, "{piece}");
        }
    }

    #[test]
    fn a_text_with_no_sentence_is_cut_between_characters() {
        let text = String::from_iter(('\u{4e00}'..).take(2000));
        let all = windows(&text, 7);
        assert!(all.len() == 4 && all.concat() == text);
    }
}
