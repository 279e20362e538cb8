//! A guard model that an inference server runs, scored by its log-probabilities.

mod openai;
mod triton;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

pub use self::openai::OpenAi;
pub use self::triton::Triton;
use crate::{Job, Score, Scorer};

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

    /// Fails if the server is gone, says that it is unwell, or is silent for over a second. It
    /// costs the server no work on its model.
    fn probe(&mut self) -> Result<()> {
        Ok(())
    }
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
        let score = |job: &Job| {
            let hide = |error| anyhow!(without_quotes(&format!("{error:#}"), &job.prompt.turns));
            score(self, job).map_err(hide)
        };
        jobs.iter().map(score).collect()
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
    let family = job.prompt.family();
    let listed: Vec<_> = family.labels().map(logprob_of).collect();
    ensure!(
        listed.iter().any(Option::is_some),
        "the model answers neither \"safe\" nor \"unsafe\""
    );
    let logprobs: Vec<_> = listed.iter().map(|logprob| logprob.unwrap_or(floor)).collect();
    let mut score = family.score(&logprobs, job.threshold)?;
    if score.probability >= job.threshold {
        let line = server.complete(&format!("{prompt}{}", family.unsafe_answer()), 24)?.text;
        score.categories.extend(family.categories(&line));
    }
    Ok(score)
}

/// Blanks out what a server's error message quotes of the judged text, which must reach no log.
fn without_quotes(message: &str, turns: &[String]) -> String {
    let message = &message.as_bytes()[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    let mut is_quoted = vec![false; message.len()];
    for turn in turns.iter().filter(|turn| turn.len() >= 4) {
        let length = turn.len().min(QUOTE_BYTES);
        let runs: HashSet<_> = turn.as_bytes().windows(length).collect();
        for (start, _) in message.windows(length).enumerate().filter(|(_, run)| runs.contains(run))
        {
            is_quoted[start..start + length].fill(true);
        }
    }
    let blanked =
        message.iter().zip(is_quoted).map(|(&byte, is_quoted)| if is_quoted { b'*' } else { byte });
    String::from_utf8_lossy(&blanked.collect::<Vec<_>>()).into_owned()
}

const MAX_MESSAGE_BYTES: usize = 400;
/// A run of this many bytes that a message shares with a turn counts as a quote.
const QUOTE_BYTES: usize = 8;
/// With half a second between probes, a dead server is noticed within two.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1200);
/// vLLM returns no more log-probabilities than this by default.
const LOGPROBS: usize = 20;
/// No deadline of a policy is longer.
const TIMEOUT: Duration = Duration::from_secs(240);
