//! Answers the questions for entities. `verdict.proto` describes them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::Inquiry;
use super::score_cache::ScoreCache;
use crate::entities::{self, EntityKind, Tagger};
use crate::proto::Answer;

/// A question's `text` has this number if it asks for entities.
pub const ENTITIES_TEXT: u32 = u32::MAX;
/// Such an answer's categories begin with this, which no older sidecar writes.
pub const ENTITIES_MARK: &str = "entities";

pub(super) struct Tagging {
    pub(super) inquiry: Arc<Inquiry>,
    pub(super) windows: String,
}

/// It holds only offsets, and no text.
pub(super) type EntityCache = ScoreCache<Vec<(EntityKind, Range<usize>)>>;

impl Tagging {
    pub(super) fn answer(&self, found: Result<Vec<String>>) {
        let answer = Answer { inquiry: self.inquiry.id, text: ENTITIES_TEXT, ..Answer::default() };
        (self.inquiry.answer)(match found {
            Ok(categories) => Answer { categories, ..answer },
            Err(error) => Answer { error: format!("{error:#}"), ..answer },
        });
    }

    pub(super) fn find(
        &self,
        tagger: &mut dyn Tagger,
        cache: &mut EntityCache,
    ) -> Result<Vec<String>> {
        anyhow::ensure!(
            self.windows.len() <= MAX_QUESTION,
            "a question for entities has over {MAX_QUESTION} bytes"
        );
        let mut all = vec![ENTITIES_MARK.to_owned()];
        let mut offset = 0;
        for window in self.windows.split('\0') {
            let found = cache.get(&window).map_or_else(|| entities::find(tagger, window), Ok)?;
            for (kind, Range { start, end }) in &found {
                all.push(format!("{} {} {}", kind.name(), offset + start, offset + end));
            }
            cache.insert(&window, found);
            offset += window.len() + 1;
        }
        Ok(all)
    }
}

const MAX_QUESTION: usize = 16 * 1024;
