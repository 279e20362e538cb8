//! Turns sentences into vectors, with a model such as all-MiniLM-L6-v2.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use guard_verdict::Embedder;
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::params::{LlamaContextParams, LlamaPoolingType};
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use serde_json::Value;

use crate::device::{Device, backend};
use crate::encoder::{self, Encoder, Output};
use crate::hub;

pub(crate) fn load(name: &str, device: Device, threads: i32) -> Result<Box<dyn Embedder>> {
    let path = hub::encoder(name)?;
    let load = || -> Result<Box<dyn Embedder>> {
        Ok(match path.is_dir() {
            true => Box::new(Pooled::load(&path, device, threads)?),
            false => Box::new(Gguf::load(&path, device, threads)?),
        })
    };
    load().with_context(|| format!("cannot use {} for embeddings", path.display()))
}

/// A model in the format of sentence-transformers.
struct Pooled {
    encoder: Encoder,
    /// The first token's state stands for the text, and not the mean of all.
    takes_first: bool,
}

impl Pooled {
    fn load(folder: &Path, device: Device, threads: i32) -> Result<Self> {
        const POOLING: &str = "1_Pooling/config.json";
        let mut takes_first = false;
        if folder.join(POOLING).exists() {
            let pooling: Value =
                serde_json::from_str(&encoder::read(folder, POOLING)?).context(POOLING)?;
            let is_on = |key: &str, mode| pooling[key] == true || pooling["pooling_mode"] == mode;
            takes_first = is_on("pooling_mode_cls_token", "cls");
            ensure!(
                takes_first || is_on("pooling_mode_mean_tokens", "mean"),
                "only pooling by the mean or by the first token is supported"
            );
        }
        Ok(Self { encoder: Encoder::load(folder, Output::States, device, threads)?, takes_first })
    }
}

impl Embedder for Pooled {
    fn embed(&mut self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let width = self.encoder.config.hidden_size;
        let embed = |text: &&str| {
            // No phrase is longer than a window; only an example could be.
            let states = self.encoder.run(&self.encoder.windows(text)?[0])?;
            let states = if self.takes_first { &states[..width] } else { &states };
            // Only a vector's direction counts, so the sum does for the mean.
            Ok((0..width).map(|column| states[column..].iter().step_by(width).sum()).collect())
        };
        texts.iter().map(embed).collect()
    }
}

struct Gguf {
    model: &'static LlamaModel,
    context: LlamaContext<'static>,
}

impl Gguf {
    fn load(path: &Path, device: Device, threads: i32) -> Result<Self> {
        let model = &*device.load(path)?;
        let parameters = LlamaContextParams::default()
            .with_embeddings(true)
            .with_pooling_type(LlamaPoolingType::Mean)
            .with_n_ctx(NonZeroU32::new(MAX_TOKENS as u32))
            .with_n_batch(MAX_TOKENS as u32)
            .with_n_ubatch(MAX_TOKENS as u32)
            .with_op_offload(device != Device::Cpu)
            .with_n_threads(threads)
            .with_n_threads_batch(threads);
        let context =
            model.new_context(backend()?, parameters).context("it is no embedding model")?;
        Ok(Self { model, context })
    }
}

impl Embedder for Gguf {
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
