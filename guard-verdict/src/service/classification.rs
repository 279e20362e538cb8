//! Takes a conversation's messages through the injection classifier.

use anyhow::{Result, ensure};

use super::score_cache::ScoreCache;
use crate::proto::Turn;
use crate::windows;

/// A model that tells whether a text tries to give instructions that it should not.
pub trait Classifier {
    /// Returns the probability of that for a text of about 4 KiB at most.
    fn classify(&mut self, text: &str) -> Result<f32>;
}

#[derive(Default)]
pub(super) struct Classification {
    messages: Vec<String>,
    /// These are left of the message in hand.
    windows: Vec<String>,
    worst: f32,
}

impl Classification {
    /// Takes the user's turns and the tools' results. Instructions are what a system prompt is
    /// for, so those are left out. `roles` is described in `verdict.proto`.
    pub(super) fn new(turns: Vec<Turn>, roles: &str) -> Self {
        let is_untrusted = |(index, turn): &(usize, Turn)| {
            !turn.is_assistant && roles.as_bytes().get(*index) != Some(&b's')
        };
        let messages = turns.into_iter().enumerate().filter(is_untrusted);
        Self { messages: messages.map(|(_, turn)| turn.text).collect(), ..Self::default() }
    }

    /// Runs the classifier at most once, so that a long message keeps no other request waiting.
    /// Returns the worst score when nothing is left.
    pub(super) fn step(
        &mut self,
        classifier: &mut dyn Classifier,
        cache: &mut ScoreCache<f32>,
    ) -> Result<Option<f32>> {
        let mut has_run = false;
        while let Some(window) = self.next_window() {
            let score = match cache.get(&window) {
                Some(score) => score,
                None if has_run => {
                    self.windows.push(window);
                    return Ok(None);
                }
                None => {
                    let score = classifier.classify(&window)?;
                    ensure!((0.0..=1.0).contains(&score), "the classifier's score is {score}");
                    cache.insert(&window, score);
                    has_run = true;
                    score
                }
            };
            self.worst = self.worst.max(score);
        }
        Ok(Some(self.worst))
    }

    fn next_window(&mut self) -> Option<String> {
        while self.windows.is_empty() {
            // A tokenizer skips blank space, so a long run of it must not part two words.
            let mut message = String::new();
            for word in self.messages.pop()?.split_whitespace() {
                message.extend([word, " "]);
            }
            let windows = windows::cut(message.trim_end(), 0).map(|(_, text)| text.to_owned());
            self.windows.extend(windows.filter(|text| !text.is_empty()));
        }
        self.windows.pop()
    }
}
