//! The stand-ins of one exchange, and the values that they replace.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::RwLock;
use sha3::{Digest, Sha3_256};

use crate::detect::{Landing, Rule};

/// A WebSocket's messages add to it while a reply reads it.
pub(crate) struct Vault {
    /// It has taken in the key and the caller. SHA-3 needs no HMAC to be a keyed hash.
    hash: Sha3_256,
    entries: RwLock<Entries>,
    memory: AtomicUsize,
    restored: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Entries {
    by_stand_in: BTreeMap<Vec<u8>, Arc<Entry>>,
    by_value: HashMap<Arc<[u8]>, Arc<Entry>>,
    /// A bit for each capital letter with which a stand-in begins.
    initials: u32,
}

pub(crate) struct Entry {
    stand_in: String,
    value: Arc<[u8]>,
    rule: Arc<Rule>,
    is_restorable: AtomicBool,
}

/// What a text begins with.
pub(super) enum Start<'a> {
    StandIn(usize, &'a Arc<Entry>),
    /// All of the text is the start of a stand-in.
    Partial,
    Other,
}

impl Vault {
    /// A longer reply keeps its further stand-ins, since a short event could otherwise grow vastly.
    pub(crate) const MAX_RESTORED: usize = 64 << 20;

    pub(crate) fn new(key: &[u8; 32], caller: &str) -> Self {
        Self {
            hash: Sha3_256::new_with_prefix(key).chain_update(Sha3_256::digest(caller)),
            entries: RwLock::default(),
            memory: AtomicUsize::new(0),
            restored: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.memory() == 0
    }

    /// Returns the values of each rule, so that they can be found wherever else they stand.
    pub(crate) fn values(&self) -> Vec<(Arc<Rule>, Vec<Vec<u8>>)> {
        let mut all: Vec<(Arc<Rule>, Vec<_>)> = Vec::new();
        for Entry { value, rule, .. } in self.entries.read().by_stand_in.values().map(Arc::as_ref) {
            match all.iter_mut().rfind(|(known, _)| Arc::ptr_eq(known, rule)) {
                _ if value.len() < MIN_RECURRING => {}
                Some((_, values)) => values.push(value.to_vec()),
                None => all.push((rule.clone(), vec![value.to_vec()])),
            }
        }
        all
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.restored.load(Ordering::Relaxed) > Self::MAX_RESTORED
    }

    pub(in crate::detect) fn stand_in(
        &self,
        rule: &Arc<Rule>,
        value: &[u8],
        is_restorable: bool,
    ) -> String {
        let mut entries = self.entries.write();
        if let Some(known) = entries.by_value.get(value) {
            known.is_restorable.fetch_or(is_restorable, Ordering::Relaxed);
            return known.stand_in.clone();
        }
        let mut digest = self.hash.clone().chain_update(value).finalize();
        let stand_in = loop {
            let stand_in = spell(&rule.kind, &digest);
            // Two values of one request must differ, so the later one hashes on.
            if !entries.by_stand_in.contains_key(stand_in.as_bytes()) {
                break stand_in;
            }
            digest = Sha3_256::digest(digest);
        };
        let entry = Arc::new(Entry {
            stand_in: stand_in.clone(),
            value: value.into(),
            rule: rule.clone(),
            is_restorable: is_restorable.into(),
        });
        self.memory.fetch_add(value.len() + ENTRY_OVERHEAD, Ordering::Relaxed);
        entries.initials |= initial(stand_in.as_bytes()[0]);
        entries.by_value.insert(entry.value.clone(), entry.clone());
        entries.by_stand_in.insert(stand_in.clone().into(), entry);
        stand_in
    }

    /// Returns an entry's value, if that may be put back in such a text.
    pub(in crate::detect) fn restore<'a>(
        &self,
        entry: &'a Entry,
        landing: Landing,
    ) -> Option<&'a [u8]> {
        if !entry.is_restorable.load(Ordering::Relaxed) || !entry.rule.restores.contains(&landing) {
            return None;
        }
        self.restored.fetch_add(entry.value.len(), Ordering::Relaxed);
        (!self.is_exhausted()).then_some(&entry.value)
    }

    pub(super) fn entries(&self) -> impl std::ops::Deref<Target = Entries> {
        self.entries.read()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.memory.load(Ordering::Relaxed)
    }
}

impl Entries {
    /// No stand-in begins with another, since its only digits are the fixed number at its end.
    pub(super) fn start_of(&self, text: &[u8]) -> Start<'_> {
        if text.first().is_none_or(|&byte| self.initials & initial(byte) == 0) {
            return Start::Other;
        }
        // Models write `Name_40271936` too. The first capital stays, or every `n` would wait.
        let mut capitals = [0; MAX_STAND_IN];
        let capitals = &mut capitals[..text.len().min(MAX_STAND_IN)];
        capitals.copy_from_slice(&text[..capitals.len()]);
        capitals.make_ascii_uppercase();
        let text = &*capitals;
        let between = |from, to| self.by_stand_in.range::<[u8], _>((from, to));
        let lower = between(Bound::Unbounded, Bound::Included(text)).next_back();
        if let Some((stand_in, entry)) = lower.filter(|(stand_in, _)| text.starts_with(stand_in)) {
            return Start::StandIn(stand_in.len(), entry);
        }
        match between(Bound::Included(text), Bound::Unbounded).next() {
            Some((stand_in, _)) if stand_in.starts_with(text) => Start::Partial,
            _ => Start::Other,
        }
    }
}

/// A stand-in is its kind and a number, as in `EMAIL_40271936`.
fn spell(kind: &str, digest: &[u8]) -> String {
    let number = digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte));
    format!("{kind}_{}", LOWEST + number % (9 * LOWEST))
}

fn initial(byte: u8) -> u32 {
    if byte.is_ascii_uppercase() { 1 << (byte - b'A') } else { 0 }
}

/// This is longer than any kind with its number.
const MAX_STAND_IN: usize = 48;
const LOWEST: u64 = 10_000_000;
/// A shorter value would be found all over a text.
const MIN_RECURRING: usize = 3;
const ENTRY_OVERHEAD: usize = 256;
