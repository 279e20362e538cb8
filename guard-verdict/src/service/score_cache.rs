//! Scores of texts that have been judged, since each turn of a chat sends its history again.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

/// Texts are known only by a keyed hash. When the cache is full, those that were not asked for
/// since it was last full are dropped.
#[derive(Default)]
pub(super) struct ScoreCache<T> {
    recent: HashMap<u64, T>,
    older: HashMap<u64, T>,
    hasher: RandomState,
}

impl<T: Clone> ScoreCache<T> {
    pub(super) fn get(&mut self, text: &impl Hash) -> Option<T> {
        let hash = self.hasher.hash_one(text);
        if let Some(score) = self.older.remove(&hash) {
            self.keep(hash, score);
        }
        self.recent.get(&hash).cloned()
    }

    pub(super) fn insert(&mut self, text: &impl Hash, score: T) {
        self.keep(self.hasher.hash_one(text), score);
    }

    fn keep(&mut self, hash: u64, score: T) {
        if self.recent.len() == GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(hash, score);
    }
}

const GENERATION: usize = 65_536;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_in_use_outlives_those_that_are_not() {
        let mut cache = ScoreCache::default();
        for number in 0..2 * GENERATION + 1 {
            cache.insert(&number, number);
            assert_eq!(cache.get(&0_usize), Some(0));
        }
        assert_eq!(cache.get(&1_usize), None);
    }
}
