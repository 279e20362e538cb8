//! How well a value fits what a flow waits for.

use std::sync::Arc;

use regex::{Regex, RegexBuilder};

use super::value::Value;

/// Runs of whole words, in any case and with any punctuation between them.
#[derive(PartialEq)]
pub(super) struct Phrases(Vec<String>);

/// Keeps the words of the last text, which many flows may look for their phrases in.
#[derive(Default)]
pub(super) struct Matcher(Option<(Arc<str>, String)>);

impl Matcher {
    /// Scores a value against a pattern, from 0 to 1. Whatever the pattern leaves open costs a
    /// tenth.
    pub(super) fn score(&mut self, value: &Value, pattern: &Value) -> f64 {
        let fits = match (value, pattern) {
            (Value::Text(text), Value::Regex(regex)) => regex.is_match(text),
            (Value::Integer(_) | Value::Float(_), Value::Regex(regex)) => {
                regex.is_match(&value.to_string())
            }
            (Value::Text(text), Value::Phrases(phrases)) => {
                self.0.take_if(|(known, _)| !Arc::ptr_eq(known, text));
                let (_, words) = self.0.get_or_insert_with(|| (text.clone(), words(text)));
                phrases.0.iter().any(|phrase| words.contains(phrase))
            }
            (Value::Dictionary(all), Value::Dictionary(wanted)) => {
                let scores = wanted.iter().map(|(key, pattern)| {
                    value.get(key).map_or(0.0, |item| self.score(item, pattern))
                });
                return scores.product::<f64>() * specificity(all.len(), wanted.len());
            }
            (Value::List(all), Value::List(wanted)) | (Value::Set(all), Value::Set(wanted)) => {
                let mut rest = all.iter();
                let scores = wanted.iter().map(|pattern| {
                    if matches!(value, Value::Set(_)) {
                        rest = all.iter();
                    }
                    let mut scores = rest.by_ref().map(|item| self.score(item, pattern));
                    scores.find(|score| *score > 0.0).unwrap_or(0.0)
                });
                return scores.product::<f64>() * specificity(all.len(), wanted.len());
            }
            _ => value == pattern,
        };
        f64::from(u8::from(fits))
    }
}

/// Scores a pattern that names `named` of `all` fields. The score is never 0.
pub(super) fn specificity(all: usize, named: usize) -> f64 {
    0.9_f64.powi(all.saturating_sub(named).min(1000) as i32)
}

impl Phrases {
    pub(super) fn new(phrases: &Value) -> Result<Self, String> {
        let single = phrases.text().map(|_| phrases);
        let all = single.into_iter().chain(phrases.inner()).map(|phrase| phrase.text().map(words));
        all.collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty() && all.iter().all(|words| words != " "))
            .map(Self)
            .ok_or_else(|| "a phrase is a string with at least one word".into())
    }
}

/// Returns the words in lower case, each between two spaces. Scripts without spaces have a word for
/// each character.
fn words(text: &str) -> String {
    let mut words = String::from(" ");
    for character in crate::detect::folded(text) {
        let stands_alone = matches!(character, '\u{e00}'..='\u{e7f}' | '\u{3040}'..='\u{9fff}');
        if (stands_alone || !character.is_alphanumeric()) && !words.ends_with(' ') {
            words.push(' ');
        }
        if stands_alone {
            words.extend([character, ' ']);
        } else if character.is_alphanumeric() {
            words.extend(character.to_lowercase());
        }
    }
    if words.ends_with(' ') { words } else { words + " " }
}

/// Takes Python's syntax, where Rust's would read the same characters otherwise. An error does not
/// quote the pattern, which may have come from a client.
pub(super) fn regex(python: &str) -> Result<Regex, String> {
    if python.contains('\u{8}') {
        return Err(r#"in a string "\b" is a backspace; write "\\b" for a word boundary"#.into());
    }
    let flags = python.strip_prefix("(?").unwrap_or_default().split([')', ':']).next();
    let is_multiline =
        flags.is_some_and(|flags| flags.contains('m') && flags.chars().all(char::is_lowercase));
    let mut rust = String::new();
    let mut class = None;
    let mut characters = python.chars();
    while let Some(character) = characters.next() {
        match (character, class) {
            ('\\', _) => match characters.next() {
                Some('Z') => rust += r"\z",
                Some(plain) if matches!(plain, '<' | '>') || !plain.is_ascii() => rust.push(plain),
                next => rust.extend([Some('\\'), next].into_iter().flatten()),
            },
            ('$', None) if !is_multiline => rust += r"(?:\n?\z)",
            ('[' | '&' | '~', Some(_)) => rust.extend(['\\', character]),
            _ => {
                class = match (character, class) {
                    ('[', None) => Some(rust.len() + 1),
                    (']', Some(start)) if !matches!(&rust[start..], "" | "^") => None,
                    _ => class,
                };
                rust.push(character);
            }
        }
    }
    RegexBuilder::new(&rust).build().map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("the regex cannot be used: {cause}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_regex_means_what_it_does_in_python() {
        for (pattern, text, matches) in [
            ("^yes$", "yes\n", true),
            ("^yes$", "yes\nno", false),
            ("(?m)^yes$", "yes\nno", true),
            (r"yes\Z", "yes\n", false),
            (r"\<b\>", "<b>", true),
            (r"\<b\>", "a b c", false),
            ("[a&&b]", "&", true),
            ("[[$]x", "$x", true),
            ("[]$]x", "]x", true),
        ] {
            assert_eq!(regex(pattern).unwrap().is_match(text), matches, "{pattern} in {text:?}");
        }
    }

    #[test]
    fn a_phrase_is_whole_words_however_they_are_written() {
        let phrases = Value::List(["net income".into(), "收入".into(), "ビール".into()].into());
        let pattern = Value::Phrases(Arc::new(Phrases::new(&phrases).unwrap()));
        let mut matcher = Matcher::default();
        for (text, score) in [
            ("Our NET-income?", 1.0),
            ("ｎｅｔ in\u{200b}come", 1.0),
            ("我们的收入是多少", 1.0),
            ("ビールをください", 1.0),
            ("netーincome", 1.0),
            ("このビルです", 0.0),
            ("cabinet income", 0.0),
            ("net incomes", 0.0),
        ] {
            assert_eq!(matcher.score(&text.into(), &pattern), score, "{text}");
        }
    }
}
