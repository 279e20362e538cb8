//! The tool calls that were under way at a reload. They finish under the policy that they began
//! with, so the new policy does not judge them.

use rustc_hash::FxHashSet;

use super::calls::MAX_CALLS;
use crate::dialect::hash;
use crate::gate::piece::{Call, Key};

#[derive(Clone, Default)]
pub(in crate::gate) struct BegunCalls {
    keys: FxHashSet<Key>,
    /// The hashes of their ids. Some formats repeat a call whole once it has ended.
    ids: FxHashSet<u64>,
    /// Every call in an earlier event has begun too.
    first_new_event: u64,
}

impl BegunCalls {
    pub(in crate::gate) fn add_key(&mut self, key: Key) {
        if self.keys.len() < MAX_CALLS {
            self.keys.insert(key);
        }
    }

    pub(in crate::gate) fn add_id(&mut self, id: &[u8]) {
        if self.ids.len() < 2 * MAX_CALLS {
            self.ids.insert(hash(id));
        }
    }

    /// Adds the calls of all events before this one.
    pub(in crate::gate) fn before(self, event: u64) -> Self {
        Self { first_new_event: self.first_new_event.max(event), ..self }
    }

    /// Whether this is more of a call that had begun. Some servers give every call the same key,
    /// and there a new id with a name begins another.
    pub(super) fn is_continued_by(&mut self, key: Key, more: &Call<&str>, event: u64) -> bool {
        if event < self.first_new_event {
            return true;
        }
        if !more.id.is_empty() && !more.name.is_empty() && !self.has_id(more.id) {
            self.keys.remove(&key);
        }
        self.keys.contains(&key)
    }

    pub(super) fn is_repeated_by(&self, call: &Call<&str>, event: u64) -> bool {
        event < self.first_new_event || (!call.id.is_empty() && self.has_id(call.id))
    }

    fn has_id(&self, id: &str) -> bool {
        self.ids.contains(&hash(id.as_bytes()))
    }
}
