//! Finds where sentences end, as text arrives.

#[derive(Default)]
pub(super) struct Sentences {
    /// The end of the last complete one, with any space after it.
    pub(super) end: usize,
    last: Last,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Last {
    #[default]
    Other,
    /// A stop that ends a sentence only if a space follows, unlike that of `3.14`.
    Stop,
    End,
}

impl Sentences {
    /// `text` lies at `offset`.
    pub(super) fn push(&mut self, text: &str, offset: usize) {
        for (at, character) in text.char_indices() {
            let end = offset + at + character.len_utf8();
            self.last = match (character, self.last) {
                ('\n' | '。' | '！' | '？' | '｡' | '।' | '؟' | '۔' | '።' | '။' | '។', _) => {
                    Last::End
                }
                ('.' | '!' | '?' | '…', _) => Last::Stop,
                ('"' | '\'' | ')' | ']' | '*' | '”' | '’' | '»' | '」' | '』' | '）', last) => {
                    last
                }
                (_, Last::Stop | Last::End) if character.is_whitespace() => Last::End,
                _ => Last::Other,
            };
            if self.last == Last::End || end - self.end >= MAX_LENGTH {
                self.end = end;
            }
        }
    }
}

/// Thai and minified code have no stops.
const MAX_LENGTH: usize = 2048;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentence_ends_after_its_closing_marks_and_spaces() {
        let long = "a".repeat(MAX_LENGTH);
        for example in
            ["A.  |b", "A.\") |b", "é。」|b", "A\n|b", "|A.b c", &format!("A. {long}|bcd")]
        {
            let mut sentences = Sentences::default();
            let text = example.replace('|', "");
            let (first, rest) = text.split_at(text.ceil_char_boundary(1));
            sentences.push(first, 0);
            sentences.push(rest, first.len());
            assert_eq!(Some(sentences.end), example.find('|'), "{example}");
        }
    }
}
