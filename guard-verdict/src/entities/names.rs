//! Completes the names that the model has found, and adds those that the text announces.

use std::ops::Range;

use super::EntityKind;
use super::words::{LEXICON, Word};

/// Returns the numbers of each name's words.
pub(super) fn find(words: &[Word<'_>]) -> Vec<Range<usize>> {
    let mut names: Vec<Range<usize>> = Vec::new();
    for index in 0..words.len() {
        let floor = names.last().map_or(0, |last| last.end);
        if index < floor || !is_name(words, index) {
            continue;
        }
        let mut name = index..index + 1;
        let is_next = |at: usize| words.get(at).filter(|_| is_joined(words, at));
        while let Some(before) = name.start.checked_sub(1).filter(|&at| at >= floor)
            && is_joined(words, name.start)
            && may_precede(&words[before])
        {
            name.start = before;
        }
        loop {
            let is_particle = |at: &usize| is_next(*at).is_some_and(|it| LEXICON.particles.has(it));
            let particles = (name.end..).take(2).take_while(is_particle).count();
            let mut next = (name.end..=name.end + particles).rev();
            match next.find(|&at| is_next(at).is_some_and(may_follow)) {
                Some(at) => name.end = at + 1,
                None => break,
            }
        }
        if !words[name.clone()].iter().all(Word::is_initial) {
            names.push(name);
        }
    }
    names
}

fn is_name(words: &[Word<'_>], index: usize) -> bool {
    let word = &words[index];
    if [&LEXICON.titles, &LEXICON.function_words, &LEXICON.speakers].iter().any(|it| it.has(word)) {
        return false;
    }
    let is_unusual = word.is_proper() && !word.is_common;
    let threshold = match (word.text.starts_with(char::is_lowercase), word.is_common) {
        (false, false) => LOW_THRESHOLD,
        (false, true) => 0.5,
        // Among capitals, such a word is more often a name in code, or foreign.
        (true, false) => 0.9,
        (true, true) => f32::INFINITY,
    };
    // `Ada B. Byron` is a name, whatever the model takes it for.
    let has_initial = matches!(&words[index..], [_, middle, last, ..]
        if middle.is_initial() && middle.gap == " " && matches!(last.gap, ". " | " ") && !last.is_common && last.is_proper());
    word.score(EntityKind::Name) >= threshold
        || (is_unusual && has_initial && word.entity_score() >= 0.5)
        || is_announced(&words[..index], word)
}

fn is_announced(before: &[Word<'_>], word: &Word<'_>) -> bool {
    let gap = word.gap.trim_matches([' ', '"', '*']);
    let is_plausible =
        word.is_proper() || (!word.is_common && word.text.chars().all(char::is_alphabetic));
    let last =
        |back: usize| before.len().checked_sub(back).map_or("", |at| before[at].lower.as_str());
    match (last(3), last(2), last(1), gap) {
        (.., "" | ".") if before.last().is_some_and(|it| LEXICON.titles.has(it)) => {
            word.is_proper()
        }
        ("my" | "his" | "her" | "first" | "last" | "maiden", "name", "is" | "was", "") => {
            is_plausible
        }
        (_, "call" | "calls", "me", "") | (_, "my", "name", "'s") => {
            word.is_proper() && !word.is_common
        }
        (.., "name" | "surname", ":") => {
            word.is_proper() && word.entity_score() >= 0.5 && word.score(EntityKind::Name) >= 0.01
        }
        _ => false,
    }
}

/// Whether nothing but a space, or an initial's full stop, parts a word from the one before it.
fn is_joined(words: &[Word<'_>], index: usize) -> bool {
    match words[index].gap {
        "" | " " | "\u{a0}" | "  " => true,
        "." | ". " => words[index - 1].is_initial(),
        _ => false,
    }
}

/// The first word of a sentence has a capital anyway.
fn may_precede(word: &Word<'_>) -> bool {
    let is_likely = !word.is_common || word.entity_score() >= 0.3;
    (word.is_initial() && word.text != "I" && word.text != "A")
        || (word.is_proper() && is_likely && !LEXICON.titles.has(word))
}

fn may_follow(word: &Word<'_>) -> bool {
    let is_label = word.after.starts_with(':') && word.score(EntityKind::Name) < LOW_THRESHOLD;
    let is_likely = !word.is_common || word.entity_score() >= 0.3;
    let is_everyday = word.is_common && word.text.starts_with(char::is_lowercase);
    (word.score(EntityKind::Name) >= 0.5 && !is_everyday)
        || (word.is_initial() && (word.after.starts_with('.') || word.text != "I"))
        || (word.is_proper() && is_likely && !is_label && !LEXICON.units.has(word))
}

/// An uncommon word with a capital is a name from this probability.
const LOW_THRESHOLD: f32 = 0.15;
