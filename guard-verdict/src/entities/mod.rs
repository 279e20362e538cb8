//! Finds names, addresses, places and organizations in one window of text.
//!
//! A token-classification model says how likely each word is to be of each kind. It often stops in
//! the middle of a name, and most such models know no addresses. So rules join its words with the
//! initials, house numbers, street words and postcodes around them.

mod addresses;
mod case;
mod names;
mod words;

use std::ops::Range;

use anyhow::Result;

use self::words::Word;

/// A model that labels each token of a text.
pub trait Tagger {
    /// Returns the tokens of a text of about 2 KiB at most, in order.
    fn tag(&mut self, text: &str) -> Result<Vec<Tagged>>;

    /// Tells whether a word in lower case is an everyday one, which a name is not.
    fn is_common(&self, word: &str) -> bool;
}

/// One token, and what the model makes of it.
pub struct Tagged {
    /// The offsets count the text's bytes.
    pub range: Range<usize>,
    /// This has the probability of each kind, in the order of [`EntityKind::ALL`].
    pub scores: [f32; 4],
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum EntityKind {
    Name,
    Address,
    Place,
    Organization,
}

impl EntityKind {
    pub const ALL: [Self; 4] = [Self::Name, Self::Address, Self::Place, Self::Organization];

    /// Returns what a policy calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Address => "address",
            Self::Place => "place",
            Self::Organization => "organization",
        }
    }
}

/// Returns each entity with its bytes. A place may lie inside an address.
pub fn find(tagger: &mut dyn Tagger, window: &str) -> Result<Vec<(EntityKind, Range<usize>)>> {
    let text = case::restored(window, |word| tagger.is_common(word));
    let words = words::of(&text, &tagger.tag(&text)?, |word| tagger.is_common(word));
    let addresses = addresses::find(&words);
    let mut names = names::find(&words);
    // Streets are named after people.
    names.retain(|name| !addresses.iter().any(|it| it.start <= name.start && name.end <= it.end));
    let [places, organizations] = [EntityKind::Place, EntityKind::Organization].map(|kind| {
        // The words that open an address are its street, and would give it their own label.
        let is_street = |run: &Range<usize>| {
            addresses.iter().any(|it| it.start == run.start && run.end <= it.end)
        };
        Vec::from_iter(runs_of(&words, kind).into_iter().filter(|run| !is_street(run)))
    });

    let mut found = Vec::new();
    for (kind, all) in EntityKind::ALL.into_iter().zip([names, addresses, places, organizations]) {
        let bytes = all.into_iter().map(|run| words[run.start].start..words[run.end - 1].end());
        // An entity is masked wherever it recurs, which one letter does everywhere.
        found.extend(bytes.filter(|bytes| bytes.len() > 1).map(|bytes| (kind, bytes)));
    }
    Ok(found)
}

/// Returns the runs of words to which the model gives this kind.
fn runs_of(words: &[Word<'_>], kind: EntityKind) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, word) in words.iter().enumerate().filter(|(_, word)| word.score(kind) >= 0.5) {
        match runs.last_mut() {
            Some(run) if run.end == index && matches!(word.gap, " " | "." | ". " | " & ") => {
                run.end += 1
            }
            _ => runs.push(index..index + 1),
        }
    }
    runs
}
