//! The cache's segments, as llama.cpp contexts that share one model.

use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::{LlamaLoraAdapter, LlamaModel};
use log::{debug, warn};

use super::{NewToken, Place, SEQUENCES, Storage};
use crate::device::{Device, backend};
use crate::ggml;

pub(crate) struct Contexts {
    model: &'static LlamaModel,
    adapter: Option<LlamaLoraAdapter>,
    device: Device,
    threads: i32,
    budget: Budget,
    all: Vec<LlamaContext<'static>>,
    batch: LlamaBatch<'static>,
}

/// How far the cache may grow.
#[derive(Debug, PartialEq)]
pub(crate) struct Budget {
    segments: u64,
    /// Each segment holds this many tokens.
    tokens: u64,
    bytes_per_token: u64,
}

impl Budget {
    /// Fails if the weights and one small segment do not fit.
    pub(crate) fn new(
        device: Device,
        weights: u64,
        bytes_per_token: u64,
        cap: Option<u64>,
    ) -> Result<Self> {
        let needed = weights + WORKING_MEMORY + MIN_TOKENS * bytes_per_token;
        let spare = device.spare_memory(needed, cap)?;
        // llama.cpp rounds the size up to a multiple of 256.
        let tokens = (MIN_TOKENS + spare / bytes_per_token.max(1)).min(SEGMENT_TOKENS) / 256 * 256;
        let mut budget = Self { segments: 1, tokens, bytes_per_token };
        let spare = spare - (tokens - MIN_TOKENS) * bytes_per_token;
        budget.segments += spare / budget.segment_bytes();
        Ok(budget)
    }

    pub(crate) fn max_tokens(&self) -> u64 {
        self.segments * self.tokens
    }

    fn segment_bytes(&self) -> u64 {
        self.tokens * self.bytes_per_token + SEGMENT_WORKING_MEMORY
    }
}

impl Contexts {
    pub(crate) fn new(
        model: &'static LlamaModel,
        adapter: Option<LlamaLoraAdapter>,
        device: Device,
        threads: i32,
        budget: Budget,
    ) -> Self {
        let batch = LlamaBatch::new(BATCH_TOKENS, 1);
        Self { model, adapter, device, threads, budget, all: Vec::new(), batch }
    }

    fn new_context(&mut self) -> Result<LlamaContext<'static>> {
        let has_room = self.all.is_empty() || self.device.has_free(self.budget.segment_bytes());
        ensure!(has_room, "other programs have taken the memory");
        let parameters = LlamaContextParams::default()
            .with_n_ctx(NonZeroU32::new(self.budget.tokens as u32))
            .with_n_batch(BATCH_TOKENS as u32)
            .with_n_seq_max(SEQUENCES as u32)
            .with_kv_unified(true)
            .with_op_offload(self.device != Device::Cpu)
            .with_n_threads(self.threads)
            .with_n_threads_batch(self.threads);
        let parameters = ggml::limit_outputs(parameters, SEQUENCES as u32);
        let mut context = self.model.new_context(backend()?, parameters)?;
        if let Some(adapter) = &mut self.adapter {
            context.lora_adapter_set(adapter, 1.0)?;
        }
        Ok(context)
    }
}

impl Storage for Contexts {
    fn grow(&mut self) -> Option<usize> {
        if self.all.len() as u64 == self.budget.segments {
            return None;
        }
        match self.new_context() {
            Ok(context) => {
                self.all.push(context);
                debug!("the cache has {} segments", self.all.len());
                Some(self.budget.tokens as usize)
            }
            Err(error) => {
                self.budget.segments = self.all.len() as u64;
                warn!("the cache stays at {} tokens: {error:#}", self.budget.max_tokens());
                None
            }
        }
    }

    fn truncate(&mut self, place: Place, length: usize) -> Result<()> {
        let is_removed = self.all[place.segment].clear_kv_cache_seq(
            Some(place.sequence as u32),
            Some(length as u32),
            None,
        )?;
        ensure!(is_removed, "this model's cache cannot be rolled back");
        Ok(())
    }

    fn share(&mut self, from: Place, to: Place) -> Result<()> {
        let context = &mut self.all[from.segment];
        Ok(context.kv_cache_seq_cp(from.sequence as i32, to.sequence as i32, None, None)?)
    }

    fn decode(&mut self, tokens: &[NewToken], read: &mut dyn FnMut(Place, &[f32])) -> Result<()> {
        for part in tokens.chunks(BATCH_TOKENS) {
            self.batch.clear();
            for &NewToken { place, position, token, is_last } in part {
                self.batch.add(token, position as i32, &[place.sequence as i32], is_last)?;
            }
            let context = &mut self.all[part[0].place.segment];
            context.decode(&mut self.batch)?;
            for (index, token) in (0..).zip(part).filter(|(_, token)| token.is_last) {
                read(token.place, context.get_logits_ith(index));
            }
        }
        Ok(())
    }
}

const BATCH_TOKENS: usize = 2048;
const SEGMENT_TOKENS: u64 = 16_384;
/// A segment must hold the longest prompt.
const MIN_TOKENS: u64 = 8192;
/// These are estimates: of the CUDA context with the first segment's compute buffers, and of the
/// buffers of each further segment.
const WORKING_MEMORY: u64 = 1 << 30;
const SEGMENT_WORKING_MEMORY: u64 = 256 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_may_take_what_is_left_and_too_little_is_named() {
        // These are the sizes of Llama Guard 3 1B.
        let budget =
            |mebibytes: u64| Budget::new(Device::Cpu, 1 << 30, 32 << 10, Some(mebibytes << 20));
        let tokens = [2304, 2500, 3327, 3328, 16_384].map(|cap| budget(cap).unwrap().max_tokens());
        assert_eq!(tokens, [8192, 14_336, 16_384, 32_768, 19 * 16_384]);
        assert!(format!("{:#}", budget(2048).unwrap_err()).contains("needs 2.2 GiB"));
    }
}
