//! Shares what is compiled from equal sources, so that a reload rebuilds only what has changed.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// Stands for a source. Equal fingerprints mean equal sources.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Fingerprint([u8; 32]);

/// Finds the values that are still in use. It keeps none alive.
pub(super) struct Shared<T>(Mutex<BTreeMap<Fingerprint, Weak<T>>>);

struct Sha256Hasher(Sha256);

impl Fingerprint {
    pub(super) fn of(source: &impl Hash) -> Self {
        let mut hasher = Sha256Hasher(Sha256::new());
        source.hash(&mut hasher);
        Self(hasher.0.finalize().into())
    }
}

impl<T> Shared<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(super) fn get_or_build<E>(
        &self,
        source: Fingerprint,
        build: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        if let Some(known) = self.0.lock().get(&source).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let built = Arc::new(build()?);
        let mut all = self.0.lock();
        // Another thread may have built the same meanwhile.
        if let Some(known) = all.get(&source).and_then(Weak::upgrade) {
            return Ok(known);
        }
        all.retain(|_, value| value.strong_count() > 0);
        all.insert(source, Arc::downgrade(&built));
        Ok(built)
    }
}

impl Hasher for Sha256Hasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.clone().finalize().iter().take(8).fold(0, |hash, &byte| hash << 8 | u64::from(byte))
    }
}
