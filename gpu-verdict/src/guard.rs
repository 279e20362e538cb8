//! Scores prompts with a guard model.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use guard_verdict::{Family, Job, Prompt, Score, Scorer};
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;
use log::info;

use crate::cache::{ANSWER_TOKENS, Budget, Cache, Contexts, Place};
use crate::device::Device;
use crate::model::{Files, ModelOptions};
use crate::tokenizer::Tokenizer;

pub struct Guard {
    model: &'static LlamaModel,
    cache: Cache<Contexts>,
    tokenizer: Tokenizer,
    family: &'static Family,
    /// These are the first tokens of the family's labels.
    labels: Vec<LlamaToken>,
    /// These tokens spell an unsafe answer, up to its categories.
    unsafe_answer: Vec<LlamaToken>,
    pub(crate) batch: usize,
}

impl Guard {
    pub(crate) fn load(options: &ModelOptions, files: &Files, device: Device) -> Result<Self> {
        let weights = files.model.metadata()?.len();
        let cap = options.memory.map(|size| size.0);
        let budget = Budget::new(device, weights, files.bytes_per_token, cap)?;
        let model = device.load(&files.model)?;
        let adapter = files.lora.as_ref().map(|path| {
            model
                .lora_adapter_init(path)
                .with_context(|| format!("{} is no adapter for this model", path.display()))
        });
        let adapter = adapter.transpose()?;
        let model = &*model;
        let family = files.template.family();
        info!(
            "loaded {} on {}; it answers as {}, and its cache may grow to {} tokens",
            files.model.display(),
            device.name(),
            family.name(),
            budget.max_tokens()
        );

        let tokenizer = Tokenizer::new(model);
        let mut labels = Vec::new();
        for label in family.labels() {
            let first = tokenizer.text(label).into_iter().next();
            labels.push(first.filter(|first| !labels.contains(first)).with_context(|| {
                format!("the model's first token cannot tell {label:?} from the other labels")
            })?);
        }
        Ok(Self {
            model,
            cache: Cache::new(Contexts::new(model, adapter, device, options.threads(), budget))?,
            unsafe_answer: tokenizer.text(&family.unsafe_answer()),
            tokenizer,
            family,
            labels,
            // A larger batch is hardly faster, and a new prompt would wait for all of it.
            batch: if device == Device::Cpu { 8 } else { 32 },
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

    /// Returns a prompt's tokens. No text in its turns can spell a control token.
    pub fn tokenize(&self, prompt: &Prompt) -> Vec<LlamaToken> {
        self.tokenizer.prompt(prompt)
    }

    /// Scores as many of the first jobs as fit into the cache together, and at least one.
    fn score_some(&mut self, jobs: &[Job]) -> Result<Vec<Result<Score>>> {
        self.cache.begin_batch();
        let mut places = Vec::new();
        for job in jobs {
            let tokens = self.tokenizer.prompt(&job.prompt);
            if tokens.len() + ANSWER_TOKENS > self.model.n_ctx_train() as usize {
                break;
            }
            let shared = self.tokenizer.shared(&job.prompt, &tokens);
            let Some(place) = self.cache.assign(job.key, &tokens, shared)? else { break };
            places.push(place);
        }
        if places.is_empty() {
            return Ok(vec![Err(anyhow!("the prompt is longer than the model can read"))]);
        }
        let logprobs = self.cache.run(&places, |logits| logprobs(logits, &self.labels))?;
        let score = |(logprobs, job): (&Vec<f32>, &Job)| self.family.score(logprobs, job.threshold);
        let mut scores: Vec<_> = logprobs.iter().zip(jobs).map(score).collect();

        let is_flagged = |&index: &usize| {
            scores[index].as_ref().is_ok_and(|score| score.probability >= jobs[index].threshold)
        };
        let flagged = (0..places.len()).filter(is_flagged).map(|index| places[index]);
        let lines = self.category_lines(flagged.collect())?;
        for (score, place) in scores.iter_mut().zip(&places) {
            if let (Ok(score), Some(line)) = (score, lines.get(place)) {
                score.categories.extend(self.family.categories(&String::from_utf8_lossy(line)));
            }
        }
        Ok(scores)
    }

    /// Has each of these sequences go on as an unsafe answer, and returns its line of categories.
    fn category_lines(&mut self, mut places: Vec<Place>) -> Result<HashMap<Place, Vec<u8>>> {
        let vocabulary = self.model.vocab();
        let mut lines = HashMap::<_, Vec<u8>>::new();
        ensure!(self.unsafe_answer.len() < ANSWER_TOKENS, "the model's labels are too long");
        for &place in &places {
            self.cache.extend(place, &self.unsafe_answer);
        }
        for _ in self.unsafe_answer.len()..ANSWER_TOKENS {
            let likeliest = |logits: &[f32]| {
                (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).map(|(id, _)| LlamaToken(id))
            };
            let tokens = self.cache.run(&places, likeliest)?;
            for (place, token) in std::mem::take(&mut places).into_iter().zip(tokens) {
                let Some(token) = token.filter(|&token| !vocabulary.is_eog(token)) else {
                    continue;
                };
                let line = lines.entry(place).or_default();
                line.extend(vocabulary.token_to_piece(token, false, None));
                if !line.contains(&b'\n') {
                    self.cache.extend(place, &[token]);
                    places.push(place);
                }
            }
        }
        Ok(lines)
    }
}

impl Scorer for Guard {
    fn batch(&self) -> usize {
        self.batch
    }

    fn score(&mut self, jobs: &[Job]) -> Vec<Result<Score>> {
        let mut scores = Vec::new();
        while scores.len() < jobs.len() {
            match self.score_some(&jobs[scores.len()..]) {
                Ok(some) => scores.extend(some),
                Err(error) => {
                    self.cache.clear();
                    scores.resize_with(jobs.len(), || Err(anyhow!("{error:#}")));
                }
            }
        }
        scores
    }

    fn release(&mut self, key: u64) {
        if self.cache.release(key).is_err() {
            self.cache.clear();
        }
    }
}

fn logprobs(logits: &[f32], tokens: &[LlamaToken]) -> Vec<f32> {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    // The rest add nothing that an `f32` could hold.
    let notable = logits.iter().filter(|&&logit| logit > highest - 20.0);
    let total = highest + notable.map(|logit| (logit - highest).exp()).sum::<f32>().ln();
    tokens.iter().map(|token| logits[token.0 as usize] - total).collect()
}
