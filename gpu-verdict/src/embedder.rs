//! Turns sentences into vectors, with a model such as all-MiniLM-L6-v2.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result};
use guard_verdict::Embedder;
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::params::{LlamaContextParams, LlamaPoolingType};
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;

use crate::device::{Device, backend};

pub(crate) struct Sentences {
    model: &'static LlamaModel,
    context: LlamaContext<'static>,
}

impl Sentences {
    /// Loads the model on the CPU, where it never waits behind the guard model.
    pub(crate) fn load(path: &Path, threads: i32) -> Result<Self> {
        let model = &*Device::Cpu.load(path)?;
        let parameters = LlamaContextParams::default()
            .with_embeddings(true)
            .with_pooling_type(LlamaPoolingType::Mean)
            .with_n_ctx(NonZeroU32::new(MAX_TOKENS as u32))
            .with_n_batch(MAX_TOKENS as u32)
            .with_n_ubatch(MAX_TOKENS as u32)
            .with_op_offload(false)
            .with_n_threads(threads)
            .with_n_threads_batch(threads);
        Ok(Self {
            model,
            context: model
                .new_context(backend()?, parameters)
                .context("it is no embedding model")?,
        })
    }
}

impl Embedder for Sentences {
    fn embed(&mut self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let mut batch = LlamaBatch::new(MAX_TOKENS, 1);
        let embed = |text: &&str| {
            let mut tokens = self.model.vocab().tokenize(text.as_bytes(), true, false);
            // No window is that long; only an example could be.
            tokens.truncate(MAX_TOKENS.min(self.model.n_ctx_train() as usize));
            batch.clear();
            batch.add_sequence(&tokens, 0, true)?;
            self.context.clear_kv_cache();
            self.context.decode(&mut batch)?;
            Ok(self.context.embeddings_seq_ith(0)?.to_vec())
        };
        texts.iter().map(embed).collect()
    }
}

const MAX_TOKENS: usize = 512;
