//! Scores prompts with a guard model.

use std::collections::HashMap;
use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow, ensure};
use guard_verdict::{Job, Prompt, Score, Scorer, parse_categories, probability};
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;
use log::info;

use crate::cache::{Cache, SEQUENCES, common_prefix_len};
use crate::device::{Device, backend};
use crate::model::{Files, ModelOptions};

pub struct Guard {
    model: &'static LlamaModel,
    cache: Cache,
    controls: Vec<(String, LlamaToken)>,
    /// Caches the tokens of each prompt's first piece.
    prefixes: HashMap<String, Vec<LlamaToken>>,
    safe: LlamaToken,
    /// These tokens spell `unsafe` and the line break after it.
    unsafe_: Vec<LlamaToken>,
    batch: usize,
}

impl Guard {
    pub(crate) fn load(options: &ModelOptions, files: &Files, device: &Device) -> Result<Self> {
        let weights = files.model.metadata()?.len();
        let tokens = device.cache_tokens(
            weights,
            files.bytes_per_token,
            options.memory.map(|size| size.0),
        )?;
        let model = device.load(&files.model)?;
        let adapter = files.lora.as_ref().map(|path| {
            model
                .lora_adapter_init(path)
                .with_context(|| format!("{} is no adapter for this model", path.display()))
        });
        let adapter = adapter.transpose()?;
        let model = &*model;
        let parameters = LlamaContextParams::default()
            .with_n_ctx(NonZeroU32::new(tokens))
            .with_n_seq_max(SEQUENCES as u32)
            .with_kv_unified(true)
            .with_op_offload(matches!(device, Device::Gpu(_)))
            .with_n_threads(options.threads())
            .with_n_threads_batch(options.threads());
        let mut context = model
            .new_context(backend()?, parameters)
            .context("cannot allocate the cache; lower --memory")?;
        if let Some(adapter) = adapter {
            context.lora_adapter_set(Box::leak(Box::new(adapter)), 1.0)?;
        }
        info!(
            "loaded {} on {}, with a cache of {tokens} tokens",
            files.model.display(),
            device.name()
        );

        let vocabulary = model.vocab();
        let control = |token| {
            Some((
                vocabulary.text(token)?.to_str().ok().filter(|text| !text.is_empty())?.to_owned(),
                token,
            ))
        };
        let [safe, unsafe_] =
            ["safe", "unsafe\n"].map(|label| vocabulary.tokenize(label.as_bytes(), false, false));
        ensure!(
            safe.first() != unsafe_.first(),
            "the model's first token cannot tell \"safe\" from \"unsafe\""
        );
        Ok(Self {
            model,
            cache: Cache::new(context),
            controls: vocabulary
                .tokens()
                .filter(|&token| vocabulary.is_control(token))
                .filter_map(control)
                .collect(),
            prefixes: HashMap::new(),
            safe: *safe.first().context("the model has no token for \"safe\"")?,
            unsafe_,
            // On a CPU a larger batch is no faster, and its first job would wait for its last.
            batch: if matches!(device, Device::Cpu) { 8 } else { SEQUENCES / 2 },
        })
    }

    /// Returns how many tokens have been run through the model.
    pub fn decoded(&self) -> usize {
        self.cache.decoded
    }

    /// Empties the cache.
    pub fn forget(&mut self) {
        self.cache.clear();
    }

    /// Only the template's own pieces are searched for control tokens. The text between two of
    /// those is tokenized as one, as it was when the model was trained.
    pub fn tokenize(&self, Prompt { pieces, turns }: &Prompt) -> Vec<LlamaToken> {
        let vocabulary = self.model.vocab();
        let mut tokens = Vec::new();
        let mut text = String::new();
        for (piece, turn) in pieces.iter().zip(turns.iter().map(String::as_str).chain([""])) {
            let mut rest = piece.as_str();
            while let Some((at, (spelling, token))) = self
                .controls
                .iter()
                .filter_map(|control| Some((rest.find(&control.0)?, control)))
                .min_by_key(|(at, _)| *at)
            {
                text += &rest[..at];
                tokens.extend(vocabulary.tokenize(
                    std::mem::take(&mut text).as_bytes(),
                    false,
                    false,
                ));
                tokens.push(*token);
                rest = &rest[at + spelling.len()..];
            }
            text.extend([rest, turn]);
        }
        tokens.extend(vocabulary.tokenize(text.as_bytes(), false, false));
        if vocabulary.should_add_bos() && tokens.first() != Some(&vocabulary.bos()) {
            tokens.insert(0, vocabulary.bos());
        }
        tokens
    }

    /// Returns how many of a prompt's first tokens all streams share.
    fn shared(&mut self, prompt: &Prompt, tokens: &[LlamaToken]) -> usize {
        let piece = prompt.pieces[0].trim_end();
        if !self.prefixes.contains_key(piece) {
            let prefix =
                self.tokenize(&Prompt { pieces: [piece.to_owned()].into(), turns: Vec::new() });
            if self.prefixes.len() == SEQUENCES {
                self.prefixes.clear();
            }
            self.prefixes.insert(piece.to_owned(), prefix);
        }
        common_prefix_len(&self.prefixes[piece], &tokens[..tokens.len() - 1])
    }

    fn score_together(&mut self, jobs: &[(&Job, Vec<LlamaToken>)]) -> Result<Vec<Result<Score>>> {
        self.cache.begin_batch();
        let mut slots = Vec::new();
        for (job, tokens) in jobs {
            ensure!(
                tokens.len() <= self.model.n_ctx_train() as usize,
                "the prompt is longer than the model can read"
            );
            let shared = self.shared(&job.prompt, tokens);
            slots.push(self.cache.assign(job.key, tokens.clone(), shared)?);
        }
        let labels = [self.safe, self.unsafe_[0]].map(|token| token.0 as usize);
        let probabilities = self.cache.run(&slots, |logits| {
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            // The rest add nothing that an `f32` could hold.
            let notable = logits.iter().filter(|&&logit| logit > highest - 20.0);
            let total = highest + notable.map(|logit| (logit - highest).exp()).sum::<f32>().ln();
            probability(logits[labels[0]] - total, logits[labels[1]] - total)
        })?;
        let is_flagged = |index: &usize| {
            probabilities[*index]
                .as_ref()
                .is_ok_and(|probability| *probability >= jobs[*index].0.threshold)
        };
        let mut lines = self
            .categories((0..jobs.len()).filter(is_flagged).map(|index| slots[index]).collect())?;
        let score = |(probability, slot): (Result<f32>, _)| {
            let line = lines.remove(slot).unwrap_or_default();
            Ok(Score {
                probability: probability?,
                categories: parse_categories(&String::from_utf8_lossy(&line)),
            })
        };
        Ok(probabilities.into_iter().zip(&slots).map(score).collect())
    }

    /// Generates the line that follows `unsafe` in each of these sequences.
    fn categories(&mut self, mut slots: Vec<usize>) -> Result<HashMap<usize, Vec<u8>>> {
        let vocabulary = self.model.vocab();
        let mut lines = HashMap::<_, Vec<u8>>::new();
        for &slot in &slots {
            self.cache.extend(slot, &self.unsafe_);
        }
        for _ in 0..MAX_LINE_TOKENS {
            let likeliest = |logits: &[f32]| {
                (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).map(|(id, _)| LlamaToken(id))
            };
            let mut next = self.cache.run(&slots, likeliest)?.into_iter();
            slots.retain(|&slot| {
                let Some(token) = next.next().flatten().filter(|&token| !vocabulary.is_eog(token))
                else {
                    return false;
                };
                let line = lines.entry(slot).or_default();
                line.extend(vocabulary.token_to_piece(token, false, None));
                self.cache.extend(slot, &[token]);
                !line.contains(&b'\n')
            });
        }
        Ok(lines)
    }
}

impl Scorer for Guard {
    fn batch(&self) -> usize {
        self.batch
    }

    fn score(&mut self, jobs: &[Job]) -> Vec<Result<Score>> {
        let jobs: Vec<_> = jobs.iter().map(|job| (job, self.tokenize(&job.prompt))).collect();
        let mut scores = Vec::new();
        let mut rest = &jobs[..];
        while !rest.is_empty() {
            let mut cells = 0;
            let fits = |(_, tokens): &&(_, Vec<_>)| {
                cells += tokens.len() + MAX_LINE_TOKENS + self.unsafe_.len();
                cells <= self.cache.capacity()
            };
            let (together, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            rest = later;
            // Prefixes of earlier settings may have filled the cache, so it is tried empty too.
            let mut result = self.score_together(together);
            if result.is_err() {
                self.cache.clear();
                result = self.score_together(together);
            }
            if result.is_err() {
                self.cache.clear();
            }
            scores.extend(result.unwrap_or_else(|error| {
                together.iter().map(|_| Err(anyhow!("{error:#}"))).collect()
            }));
        }
        scores
    }
}

/// A line of categories is cut off after this many tokens.
const MAX_LINE_TOKENS: usize = 24;
