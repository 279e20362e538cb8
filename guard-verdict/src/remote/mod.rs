//! A guard model that an inference server runs, scored by its log-probabilities.

mod openai;
mod triton;

use std::time::Duration;

use anyhow::{Context, Result};

pub use self::openai::OpenAi;
pub use self::triton::Triton;
use crate::{Job, Score, Scorer, parse_categories, probability};

#[derive(Clone, Default)]
pub struct Address {
    pub url: String,
    pub model: String,
    /// This PEM certificate takes the place of the system's roots.
    pub ca: Option<String>,
    pub api_key: Option<String>,
}

/// Continues a prompt greedily.
pub trait Completer {
    fn complete(&mut self, prompt: &str, tokens: usize) -> Result<Completion>;
}

pub struct Completion {
    text: String,
    /// These are the likeliest first tokens, with their log-probabilities.
    first: Vec<(String, f32)>,
}

impl<T: Completer> Scorer for T {
    /// The server batches what several threads ask.
    fn batch(&self) -> usize {
        1
    }

    fn score(&mut self, jobs: &[Job]) -> Vec<Result<Score>> {
        jobs.iter().map(|job| score(self, job)).collect()
    }
}

fn score(server: &mut impl Completer, job: &Job) -> Result<Score> {
    let prompt = job.prompt.text();
    // The server adds this one itself.
    let prompt = prompt.strip_prefix("<|begin_of_text|>").unwrap_or(&prompt);
    let first = server.complete(prompt, 1)?.first;
    let logprobs = first.iter().map(|(_, logprob)| *logprob);
    // A label that is not listed is at most as likely as the last that is.
    let floor = logprobs.reduce(f32::min).context("the server gave no log-probabilities")?;
    let logprob_of = |label: &str| {
        let matching =
            first.iter().filter(|(token, _)| token.len() > 1 && label.starts_with(token.as_str()));
        matching.map(|(_, logprob)| *logprob).reduce(f32::max)
    };
    let safe = logprob_of("safe");
    let unsafe_ = logprob_of("unsafe");
    safe.or(unsafe_).context("the model answers neither \"safe\" nor \"unsafe\"")?;
    let probability = probability(safe.unwrap_or(floor), unsafe_.unwrap_or(floor))?;
    let categories = if probability >= job.threshold {
        parse_categories(&server.complete(&format!("{prompt}unsafe\n"), 24)?.text)
    } else {
        Vec::new()
    };
    Ok(Score { probability, categories })
}

/// vLLM returns no more log-probabilities than this by default.
const LOGPROBS: usize = 20;
/// No deadline of a policy is longer.
const TIMEOUT: Duration = Duration::from_secs(240);
