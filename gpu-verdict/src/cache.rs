//! The model's key and value cache, as a sequence for each stream.
//!
//! A sequence that is given new tokens keeps those that it already starts with, so a check costs
//! only its new text and the closing lines. A new one copies the shared prefix, which moves no data.

use anyhow::{Context, Result, ensure};
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::token::LlamaToken;

pub(crate) struct Cache {
    context: LlamaContext<'static>,
    batch: LlamaBatch<'static>,
    /// Slots are indexed by sequence number.
    slots: Vec<Slot>,
    /// The clock counts batches. The slots of the current batch are never evicted.
    clock: u64,
    /// This many tokens have been run through the model.
    pub(crate) decoded: usize,
}

#[derive(Clone, Default)]
struct Slot {
    /// A shared prefix has no key.
    key: Option<u64>,
    tokens: Vec<LlamaToken>,
    /// The cache holds `cached` of the tokens, and `shared` of those belong to a prefix.
    cached: usize,
    shared: usize,
    used_at: u64,
}

impl Cache {
    pub(crate) fn new(context: LlamaContext<'static>) -> Self {
        let batch = LlamaBatch::new(context.n_batch() as usize, 1);
        Self { context, batch, slots: vec![Slot::default(); SEQUENCES], clock: 0, decoded: 0 }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.context.n_ctx() as usize
    }

    pub(crate) fn begin_batch(&mut self) {
        self.clock += 1;
    }

    /// Gives a stream's sequence these tokens, of which the first `shared` are the same for all.
    pub(crate) fn assign(
        &mut self,
        key: u64,
        tokens: Vec<LlamaToken>,
        shared: usize,
    ) -> Result<usize> {
        let slot = self.claim(|slot| slot.key == Some(key))?;
        let previous = &self.slots[slot];
        // The last token is run again in any case, for its logits.
        let mut kept =
            common_prefix_len(&previous.tokens[..previous.cached], &tokens[..tokens.len() - 1]);
        if kept < shared {
            self.truncate(slot, 0)?;
            let prefix = self.prefix(&tokens[..shared])?;
            self.context.kv_cache_seq_cp(prefix as i32, slot as i32, None, None)?;
            kept = shared;
        } else {
            self.truncate(slot, kept)?;
        }
        self.slots[slot] =
            Slot { key: Some(key), tokens, cached: kept, shared, used_at: self.clock };
        Ok(slot)
    }

    pub(crate) fn extend(&mut self, slot: usize, tokens: &[LlamaToken]) {
        self.slots[slot].tokens.extend(tokens);
    }

    /// Runs the new tokens of these sequences together, and gives the logits after each one's last.
    pub(crate) fn run<T>(&mut self, slots: &[usize], read: impl Fn(&[f32]) -> T) -> Result<Vec<T>> {
        self.make_room()?;
        let mut new = Vec::new();
        for &slot in slots {
            let Slot { tokens, cached, .. } = &mut self.slots[slot];
            new.extend(
                (*cached..tokens.len()).map(|at| (slot, at, tokens[at], at + 1 == tokens.len())),
            );
            *cached = tokens.len();
        }
        let mut results = Vec::new();
        for part in new.chunks(self.context.n_batch() as usize) {
            self.batch.clear();
            for &(slot, at, token, is_last) in part {
                self.batch.add(token, at as i32, &[slot as i32], is_last)?;
            }
            self.context.decode(&mut self.batch)?;
            let lasts = (0..).zip(part).filter(|(_, (.., is_last))| *is_last);
            results.extend(lasts.map(|(index, _)| read(self.context.get_logits_ith(index))));
        }
        self.decoded += new.len();
        Ok(results)
    }

    /// Empties the cache, as is needed after any error.
    pub(crate) fn clear(&mut self) {
        self.context.clear_kv_cache();
        self.slots.fill(Slot::default());
    }

    fn prefix(&mut self, tokens: &[LlamaToken]) -> Result<usize> {
        let slot = self.claim(|slot| slot.key.is_none() && slot.tokens == tokens)?;
        if self.slots[slot].tokens.is_empty() {
            self.slots[slot].tokens = tokens.to_vec();
            self.run(&[slot], |_| ())?;
        }
        Ok(slot)
    }

    /// Returns the slot that `is_wanted`, or else empties and returns the least recently used.
    fn claim(&mut self, is_wanted: impl Fn(&Slot) -> bool) -> Result<usize> {
        let slot = match self.slots.iter().position(is_wanted) {
            Some(slot) => slot,
            None => self.evict(|_| true).context("a batch has more streams than the cache")??,
        };
        self.slots[slot].used_at = self.clock;
        Ok(slot)
    }

    fn make_room(&mut self) -> Result<()> {
        while self.slots.iter().map(|slot| slot.tokens.len() - slot.shared).sum::<usize>()
            > self.capacity()
        {
            // A prefix's cells would stay in use by its streams, and no longer be counted.
            self.evict(|slot| slot.key.is_some())
                .context("the prompt does not fit into the cache")??;
        }
        Ok(())
    }

    fn evict(&mut self, is_evictable: impl Fn(&Slot) -> bool) -> Option<Result<usize>> {
        let idle = self
            .slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| slot.used_at < self.clock && is_evictable(slot));
        let (slot, _) = idle.min_by_key(|(_, slot)| slot.used_at)?;
        self.slots[slot] = Slot::default();
        Some(self.truncate(slot, 0).map(|()| slot))
    }

    fn truncate(&mut self, slot: usize, length: usize) -> Result<()> {
        let is_removed =
            self.context.clear_kv_cache_seq(Some(slot as u32), Some(length as u32), None)?;
        ensure!(is_removed, "this model's cache cannot be rolled back");
        Ok(())
    }
}

pub(crate) fn common_prefix_len(a: &[LlamaToken], b: &[LlamaToken]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// llama.cpp supports no more sequences than this.
pub(crate) const SEQUENCES: usize = 256;
