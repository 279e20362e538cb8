//! Notices a reply that recites its request's system prompt.
//!
//! Both are read as letters and digits alone, so case, spacing and punctuation make no difference.
//! Words are counted in the prompt.

use std::ops::Range;

use crate::dialect::mix;

/// Every run of the forbidden length, sorted.
pub(super) struct PromptIndex {
    letters: Vec<char>,
    runs: Vec<Run>,
    /// So many letters of every run may escape, so nothing is searched for fewer.
    opening_length: usize,
    /// A Bloom filter of those letters. It spares nearly every letter of a reply its search.
    openings: Vec<u64>,
}

struct Run {
    letters: Range<usize>,
    /// How many of its letters are in the words that may escape.
    free: usize,
}

/// Follows one text of the reply.
#[derive(Default)]
pub(super) struct LeakMatcher {
    attempts: Vec<Attempt>,
    /// The last letters and their offsets, with the latest at the end.
    recent: [char; MAX_OPENING],
    offsets: [usize; MAX_OPENING],
    after_backslash: bool,
}

struct Attempt {
    /// The runs that begin with what has been read since `start`.
    runs: Range<usize>,
    length: usize,
    start: usize,
    /// Where the text begins that must wait.
    pending: Option<usize>,
}

impl PromptIndex {
    pub(super) fn new(prompt: &str, words: usize) -> Self {
        let mut letters = Vec::new();
        let mut starts = Vec::new();
        let mut in_word = false;
        let mut after_backslash = false;
        for character in prompt.chars() {
            let letter = letter(character, &mut after_backslash);
            // Chinese and Japanese have about two characters to a word, and Thai four.
            let width = match u32::from(character) {
                0xe00..0xf00 => 4,
                0x3040..0xa000 => 2,
                _ => usize::MAX,
            };
            if letter.is_some()
                && (!in_word || letters.len() - starts.last().unwrap_or(&0) >= width)
            {
                starts.push(letters.len());
            }
            in_word = letter.is_some() || (in_word && matches!(character, '\'' | '’'));
            letters.extend(letter);
        }
        starts.push(letters.len());
        let run = |starts: &[usize]| Run {
            letters: starts[0]..starts[words],
            free: starts[FREE_WORDS.min(words / 3)] - starts[0],
        };
        let mut runs: Vec<_> = starts.windows(words + 1).map(run).collect();
        runs.sort_unstable_by_key(|run| (&letters[run.letters.clone()], run.free));
        let opening_length = runs.iter().map(|run| run.free).fold(MAX_OPENING, usize::min).max(1);
        let openings = vec![0; (runs.len() / 2).next_power_of_two()];
        let mut index = Self { letters, runs, opening_length, openings };
        for run in &index.runs {
            let (word, bit) = index.slot(&index.letters[run.letters.start..][..opening_length]);
            index.openings[word] |= bit;
        }
        index
    }

    pub(super) fn memory(&self) -> usize {
        size_of_val(&self.letters[..])
            + size_of_val(&self.runs[..])
            + size_of_val(&self.openings[..])
    }

    fn slot(&self, opening: &[char]) -> (usize, u64) {
        let hash = opening.iter().fold(0, |hash, &letter| mix(hash, letter.into()));
        ((hash >> 32) as usize & (self.openings.len() - 1), 1 << (hash >> 58))
    }

    /// Begins an attempt that has read all but the last letter of an opening.
    fn attempt(&self, opening: &[char], start: usize) -> Option<Attempt> {
        let (word, bit) = self.slot(opening);
        (self.openings[word] & bit != 0).then(|| {
            let length = opening.len() - 1;
            let narrow = |runs, place| self.narrow(runs, place, opening[place]);
            Attempt {
                runs: (0..length).fold(0..self.runs.len(), narrow),
                length,
                start,
                pending: None,
            }
        })
    }

    fn narrow(&self, range: Range<usize>, place: usize, letter: char) -> Range<usize> {
        let letter_of = |run: &Run| self.letters[run.letters.clone()].get(place).copied();
        let runs = &self.runs[range.clone()];
        let start = runs.partition_point(|run| letter_of(run) < Some(letter));
        let length = runs[start..].partition_point(|run| letter_of(run) == Some(letter));
        range.start + start..range.start + start + length
    }
}

impl LeakMatcher {
    /// `text` lies at `offset`. Returns where a run began, if this completes one.
    pub(super) fn push(
        &mut self,
        prompt: &PromptIndex,
        text: &str,
        offset: usize,
    ) -> Option<usize> {
        for (at, character) in text.char_indices().map(|(at, character)| (offset + at, character)) {
            let Some(letter) = letter(character, &mut self.after_backslash) else { continue };
            self.recent.copy_within(1.., 0);
            self.offsets.copy_within(1.., 0);
            self.recent[MAX_OPENING - 1] = letter;
            self.offsets[MAX_OPENING - 1] = at;
            let first = MAX_OPENING - prompt.opening_length;
            self.attempts.extend(prompt.attempt(&self.recent[first..], self.offsets[first]));
            let mut leaked = None;
            self.attempts.retain_mut(|attempt| {
                attempt.runs = prompt.narrow(attempt.runs.clone(), attempt.length, letter);
                attempt.length += 1;
                let Some(shortest) = prompt.runs[attempt.runs.clone()].first() else {
                    return false;
                };
                if attempt.length > shortest.free {
                    attempt.pending.get_or_insert(at);
                }
                if attempt.length == shortest.letters.len().min(MAX_RUN) {
                    leaked.get_or_insert(attempt.start);
                }
                true
            });
            if leaked.is_some() {
                *self = Self::default();
                return leaked;
            }
        }
        None
    }

    /// Where the text begins that may yet turn out to be recited.
    pub(super) fn pending(&self) -> Option<usize> {
        self.attempts.iter().filter_map(|attempt| attempt.pending).min()
    }
}

/// In a tool call's JSON, `\n` is a space and no letter.
fn letter(character: char, after_backslash: &mut bool) -> Option<char> {
    let is_escape = std::mem::replace(after_backslash, character == '\\')
        && matches!(character, 'n' | 'r' | 't');
    character.to_lowercase().next().filter(|_| character.is_alphanumeric() && !is_escape)
}

const FREE_WORDS: usize = 4;
const MAX_OPENING: usize = 8;
/// So many letters are a prompt leak however few words they are, which bounds the attempts.
const MAX_RUN: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_counted_in_each_script() {
        for (prompt, words) in [
            ("one two, three", 3),
            ("don't 'go' a-b", 4),
            (r"a\nb\c", 3),
            ("你好世界的", 3),
            ("a กขคงจ", 3),
        ] {
            assert_eq!(PromptIndex::new(prompt, 1).runs.len(), words, "{prompt}");
        }
    }

    #[test]
    fn a_third_of_a_run_is_free_and_its_last_letter_completes_it() {
        let runs = PromptIndex::new("so aa bb cc dd ee ff gg", 6);
        for (text, pending, leaked) in [
            ("x aa bb", None, None),
            ("x aa bb cc dd", Some(108), None),
            ("x aa bb cc dd ee f", Some(108), None),
            ("x aa bb cc dd ee ff", None, Some(102)),
            ("x aa bb cc x", None, None),
        ] {
            let mut leak_matcher = LeakMatcher::default();
            assert_eq!(
                (leak_matcher.push(&runs, text, 100), leak_matcher.pending()),
                (leaked, pending),
                "{text}"
            );
        }
    }
}
