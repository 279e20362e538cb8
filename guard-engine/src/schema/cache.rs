//! Keeps the schemas that requests declare, since an agent sends the same ones with every turn.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::RwLock;

use super::Schema;
use crate::memory::MemoryBudget;
use crate::wire::value;

pub(crate) struct SchemaCache {
    entries: RwLock<Entries>,
    budget: Arc<MemoryBudget>,
}

struct Entries {
    /// The key is the schema's JSON.
    compiled: LruCache<Arc<str>, Arc<Schema>>,
    size: usize,
}

impl SchemaCache {
    pub(crate) fn new(budget: &Arc<MemoryBudget>) -> Self {
        let entries = Entries { compiled: LruCache::unbounded(), size: 0 };
        Self { entries: RwLock::new(entries), budget: budget.clone() }
    }

    /// Looks a schema up at a small cost, so a large one is never found here. It does not mark the
    /// schema as used, since relay threads would then wait for each other.
    pub(crate) fn find(&self, source: &str) -> Option<Arc<Schema>> {
        if source.len() > MAX_QUICK_SOURCE {
            return None;
        }
        self.entries.read().compiled.peek(source).cloned()
    }

    /// Gives `None` for a schema that is invalid or too costly. The cache keeps to a sixteenth of
    /// `memory_limit`.
    pub(crate) fn compile(&self, source: &Arc<str>, memory_limit: usize) -> Option<Arc<Schema>> {
        if let Some(known) = self.entries.write().compiled.get(source) {
            return Some(known.clone());
        }
        let parsed = value::parse(source.as_bytes()).ok()?;
        let schema = Arc::new(Schema::new(&parsed.value).ok()?);
        let room = memory_limit / 16;
        if size(source, &schema) <= room {
            // They are freed here, and not under the lock.
            drop(self.insert(source, &schema, room));
        }
        Some(schema)
    }

    /// Gives the schemas that had to make room.
    fn insert(&self, source: &Arc<str>, schema: &Arc<Schema>, room: usize) -> Vec<Arc<Schema>> {
        let mut entries = self.entries.write();
        if entries.compiled.put(source.clone(), schema.clone()).is_none() {
            entries.size += size(source, schema);
        }
        let mut evicted = Vec::new();
        while entries.size > room
            && let Some((source, schema)) = entries.compiled.pop_lru()
        {
            entries.size -= size(&source, &schema);
            evicted.push(schema);
        }
        self.budget.set_cached(entries.size);
        evicted
    }
}

fn size(source: &str, schema: &Schema) -> usize {
    source.len() + schema.size()
}

const MAX_QUICK_SOURCE: usize = 256 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_is_compiled_once_and_the_oldest_makes_room() {
        let cache = SchemaCache::new(&Arc::default());
        let source = |number: usize| Arc::from(format!(r#"{{"maxLength":{number}}}"#));
        let compile = |number| cache.compile(&source(number), 16 * 10_000).unwrap();
        assert!(Arc::ptr_eq(&compile(0), &compile(0)));
        for number in 1..100 {
            compile(number);
        }
        assert!(cache.find(&source(0)).is_none() && cache.find(&source(99)).is_some());
        assert!(cache.entries.read().size <= 10_000);
        assert!(cache.compile(&r#"{"type":7}"#.into(), usize::MAX).is_none());
    }
}
