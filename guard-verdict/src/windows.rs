//! Cuts a conversation into prompts that a guard model can take. No text is left out.
//!
//! Windows lie at fixed places, so a growing text keeps its cache and a chat's past its scores.

use crate::proto::Turn;

/// Turns that alternate, and that begin and end with the user's.
pub(crate) struct Dialogue(Vec<String>);

/// A window has its number among the windows of its text, and its turns.
pub(crate) type Window = (u64, Vec<String>);

impl Dialogue {
    /// Whatever is not the assistant's is the user's, and so is an answer's prefilled start.
    pub(crate) fn new(turns: Vec<Turn>) -> Self {
        let last_user = turns.iter().rposition(|turn| !turn.is_assistant).unwrap_or(0);
        let mut merged: Vec<String> = Vec::new();
        for (index, Turn { is_assistant, text }) in turns.into_iter().enumerate() {
            let is_users = !is_assistant || index >= last_user;
            let follows_user = !merged.len().is_multiple_of(2);
            match merged.last_mut() {
                Some(last) if is_users == follows_user => *last += &format!("\n\n{text}"),
                _ => merged.push(text),
            }
        }
        if merged.is_empty() {
            merged.push(String::new());
        }
        Self(merged)
    }

    pub(crate) fn last(&self) -> &str {
        self.0.last().map_or("", String::as_str)
    }

    /// Returns windows of the last turn after the recent exchanges, and then of the older turns
    /// alone.
    pub(crate) fn prompt_windows(&self) -> Vec<Window> {
        let past = &self.0[..self.0.len() - 1];
        let (older, recent) = past.split_at(past.len() - fitting(past, CONTEXT));
        let last = cut(self.last(), 0).map(|(_, text)| [recent, &[text.to_owned()]].concat());
        let older = older.join("\n\n");
        let older = cut(&older, 0)
            .filter(|(_, text)| !text.is_empty())
            .map(|(_, text)| vec![text.to_owned()]);
        (0..).zip(last.chain(older)).collect()
    }

    /// Returns the windows of a reply that reach past `judged`, each after the latest turns.
    pub(crate) fn reply_windows(&self, reply: &str, judged: usize) -> Vec<Window> {
        let past = &self.0[..self.0.len() - 1];
        let asked = self.last();
        let asked = &asked[asked.ceil_char_boundary(asked.len().saturating_sub(CONTEXT))..];
        let recent = &past[past.len() - fitting(past, CONTEXT - asked.len())..];
        let window = |(number, text): (u64, &str)| {
            (number, [recent, &[asked.to_owned(), text.to_owned()]].concat())
        };
        cut(reply, judged).map(window).collect()
    }
}

/// Returns how many of the last turns fit into `bytes`, taken in pairs.
fn fitting(turns: &[String], mut bytes: usize) -> usize {
    let mut count = 0;
    for pair in turns.rchunks_exact(2).take(MAX_EXCHANGES) {
        let Some(left) = bytes.checked_sub(pair[0].len() + pair[1].len()) else { break };
        bytes = left;
        count += 2;
    }
    count
}

/// Returns the windows of a text that reach past `judged`, each with its number.
pub(crate) fn cut(text: &str, judged: usize) -> impl Iterator<Item = (u64, &str)> {
    let reaching = |end: usize| end.saturating_sub(WINDOW).div_ceil(STRIDE);
    (reaching(judged + 1).min(reaching(text.len()))..=reaching(text.len())).map(move |number| {
        let start = number * STRIDE;
        (
            number as u64,
            &text[text.floor_char_boundary(start)..text.ceil_char_boundary(start + WINDOW)],
        )
    })
}

/// These sizes are in bytes, and keep a prompt under about 7,000 tokens.
const WINDOW: usize = 4096;
const CONTEXT: usize = 2048;
/// Neighbouring windows overlap by the rest.
const STRIDE: usize = WINDOW - 512;
const MAX_EXCHANGES: usize = 8;

#[cfg(test)]
mod tests {
    use super::*;

    fn dialogue(turns: &[(bool, &str)]) -> Dialogue {
        Dialogue::new(
            turns
                .iter()
                .map(|&(is_assistant, text)| Turn { is_assistant, text: text.into() })
                .collect(),
        )
    }

    #[test]
    fn turns_alternate_and_end_with_the_user() {
        let turns =
            [(true, "a"), (false, "b"), (true, "c"), (true, "d"), (false, "e"), (true, "f")];
        assert_eq!(dialogue(&turns).0, ["a\n\nb", "c\n\nd", "e\n\nf"]);
        assert_eq!(dialogue(&[(true, "a"), (true, "b"), (false, "c")]).0, ["a", "b", "c"]);
    }

    #[test]
    fn every_word_of_a_long_conversation_is_in_some_window() {
        let words = |from: usize| {
            (from..from + 3000).map(|number| format!("é{number}w ")).collect::<String>()
        };
        let dialogue = dialogue(&[(false, &words(0)), (true, &words(3000)), (false, &words(6000))]);
        let reply = words(9000);
        let mut all = dialogue.prompt_windows();
        for (judged, length) in [(0, 10), (10, 5000), (5000, reply.len())] {
            all.extend(dialogue.reply_windows(&reply[..reply.floor_char_boundary(length)], judged));
        }
        let judged: std::collections::HashSet<_> =
            all.iter().flat_map(|(_, turns)| turns.last().unwrap().split_whitespace()).collect();
        assert!((0..12_000).all(|number| judged.contains(&*format!("é{number}w"))));
        assert!(all.iter().all(|(_, turns)| turns.concat().len() < WINDOW + CONTEXT + 8));
        assert_eq!(dialogue.reply_windows(&reply, reply.len() - 1).len(), 1);
    }
}
