//! Tells which line of a list has matched, so that a record need not quote it.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::character;

/// The hashes of a list's entries, each with its line, in sorted order.
#[derive(Hash, PartialEq)]
pub(crate) struct EntryLines(Vec<(u64, u32)>);

impl EntryLines {
    pub(crate) fn new(entries: &[(u32, String)]) -> Self {
        let hashed = |(line, entry): &(u32, String)| hashes(entry).map(|hash| (hash, *line));
        let mut lines = Vec::from_iter(entries.iter().flat_map(hashed));
        lines.sort_unstable();
        Self(lines)
    }

    /// Gives `None` for a match that is no entry's letters, such as an entry in base64.
    pub(super) fn find(&self, matched: &[u8]) -> Option<u32> {
        hashes(&String::from_utf8_lossy(matched)).into_iter().find_map(|wanted| {
            let (hash, line) = self.0.get(self.0.partition_point(|(hash, _)| *hash < wanted))?;
            (*hash == wanted && !matched.is_empty()).then_some(*line)
        })
    }
}

/// Hashes a text as it is written, and as its letters and digits alone.
fn hashes(text: &str) -> [u64; 2] {
    let letters = character::folded(text).filter(|it| it.is_alphanumeric()).map(character::lower);
    [(true, text), (false, &String::from_iter(letters))].map(|reading| {
        let mut hasher = DefaultHasher::new();
        reading.hash(&mut hasher);
        hasher.finish()
    })
}
