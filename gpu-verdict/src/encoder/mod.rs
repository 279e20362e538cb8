//! Text encoders of the BERT family, read from the hub's own files and run on ggml.
//!
//! ggml is the tensor library inside llama.cpp, so an encoder runs wherever the guard model does.

mod checkpoint;
mod config;
mod network;
mod tokenizer;

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use log::info;

use self::checkpoint::Checkpoint;
use self::config::Config;
use self::network::{Head, Network};
use self::tokenizer::Tokenizer;
use crate::device::Device;
use crate::ggml::Runtime;

pub(crate) struct Encoder {
    pub(crate) config: Config,
    tokenizer: Tokenizer,
    runtime: Runtime,
    network: Network,
    head: Option<Head>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Output {
    /// Each token gives `hidden_size` numbers.
    States,
    /// Each window gives a logit for each label.
    Logits,
    /// Each token gives a logit for each label.
    TokenLogits,
}

impl Encoder {
    pub(crate) fn load(
        folder: &Path,
        output: Output,
        device: Device,
        threads: i32,
    ) -> Result<Self> {
        ensure!(folder.is_dir(), "a folder with config.json and model.safetensors is needed");
        let config = Config::parse(&read(folder, "config.json")?).context("config.json")?;
        let (class, purpose) = match output {
            Output::States => ("", ""),
            Output::Logits => ("ForSequenceClassification", "sequence classifier"),
            Output::TokenLogits => ("ForTokenClassification", "token classifier"),
        };
        ensure!(
            config.architectures.iter().all(|name| name.ends_with(class)),
            "it is a {}, and no {purpose}",
            config.architectures.join(" and ")
        );
        let runtime = Runtime::new(device.handle()?, threads)?;
        let load_weights = || {
            let bytes = fs::read(folder.join("model.safetensors"))?;
            let checkpoint = Checkpoint::new(&bytes, &runtime, config.epsilon())?;
            let is_pooled = output == Output::Logits;
            let head =
                (output != Output::States).then(|| Head::load(&checkpoint, &config, is_pooled));
            anyhow::Ok((Network::load(&checkpoint, &config)?, head.transpose()?))
        };
        let (network, head) = load_weights().context("model.safetensors")?;
        let longest = if output == Output::TokenLogits { MAX_TAGGED_TOKENS } else { MAX_TOKENS };
        let max_tokens = config.max_position_embeddings.min(longest);
        let tokenizer = Tokenizer::load(folder, max_tokens, network.vocabulary_size)?;
        let mut encoder = Self { config, tokenizer, runtime, network, head };

        // This also sets the memory aside that the longest window needs.
        let trial = encoder.run(&vec![0; max_tokens])?;
        ensure!(trial.iter().all(|number| number.is_finite()), "its weights are damaged");
        info!("loaded {} on {}", folder.display(), device.name());
        Ok(encoder)
    }

    /// Returns at least one window, for [`run`](Self::run).
    pub(crate) fn windows(&self, text: &str) -> Result<Vec<Vec<u32>>> {
        Ok(self
            .tokenizer
            .frame(&self.tokenizer.encode(text)?.0)
            .into_iter()
            .map(|(_, window)| window)
            .collect())
    }

    /// Returns the name of each logit.
    pub(crate) fn labels(&self) -> Vec<String> {
        let label = |id| self.config.id2label.get(&id).cloned().unwrap_or(format!("LABEL_{id}"));
        (0..self.head.as_ref().map_or(0, |head| head.labels)).map(label).collect()
    }

    pub(crate) fn is_one_token(&self, word: &str) -> bool {
        self.tokenizer.encode(word).is_ok_and(|(ids, _)| ids.len() == 1)
    }

    /// Returns each token's bytes in the text, and its row of the [`Output`].
    pub(crate) fn run_by_token(&mut self, text: &str) -> Result<Vec<(Range<usize>, Vec<f32>)>> {
        let (ids, ranges) = self.tokenizer.encode(text)?;
        let mut rows: Vec<Vec<f32>> = Vec::new();
        for (start, window) in self.tokenizer.frame(&ids) {
            let output = self.run(&window)?;
            // Where two windows overlap, each has the half in which it sees more context.
            rows.truncate(start.midpoint(rows.len()));
            let own = output.chunks(output.len() / window.len()).take(window.len() - 1);
            rows.extend(own.skip(1 + rows.len() - start).map(<[f32]>::to_vec));
        }
        Ok(ranges.into_iter().zip(rows).collect())
    }

    /// Returns the [`Output`] that the encoder was loaded for.
    pub(crate) fn run(&mut self, window: &[u32]) -> Result<Vec<f32>> {
        self.runtime.run(|graph| {
            let states = self.network.encode(graph, &self.config, window);
            self.head.as_ref().map_or(states, |head| head.apply(graph, states))
        })
    }
}

pub(crate) fn read(folder: &Path, file: &str) -> Result<String> {
    let bytes = fs::read(folder.join(file)).with_context(|| file.to_owned())?;
    guard_engine::text::decode(&bytes).with_context(|| file.to_owned())
}

const MAX_TOKENS: usize = 512;
/// Token classifiers learn from single sentences, and overlook names far into a longer window.
const MAX_TAGGED_TOKENS: usize = 128;
