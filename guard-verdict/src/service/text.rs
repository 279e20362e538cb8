//! Takes one text through the fast tier and the guard model, and answers for it.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use super::queue::Queue;
use super::{Inquiry, Setup};
use crate::fast::{self, Embedder, Examples};
use crate::proto::Answer;
use crate::windows::Window;
use crate::{Job, Score};

/// The conversation, or one text of the reply.
pub(super) struct Text {
    inquiry: Arc<Inquiry>,
    number: u32,
    wants_intent: bool,
    key: u64,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    content: String,
    /// These count the bytes that the fast tier has seen and has handed on, and that the guard
    /// model has taken.
    compared: usize,
    cleared: usize,
    judged: usize,
    in_fast: bool,
    in_guard: bool,
    topics: Vec<u32>,
    /// This holds the cosine and the number of the nearest intent so far.
    intent: Option<(f32, u32)>,
    /// These windows are left in the current round, which reaches to `judged`.
    windows: VecDeque<Window>,
    worst: Score,
}

impl Text {
    pub(super) fn new(
        inquiry: Arc<Inquiry>,
        number: u32,
        wants_intent: bool,
        key: u64,
    ) -> Arc<Self> {
        Arc::new(Self { inquiry, number, wants_intent, key, progress: Mutex::default() })
    }

    /// Takes what a question brings, and queues up for the first tier that is to see it.
    pub(super) fn extend(self: &Arc<Self>, more: &str) {
        let inquiry = &self.inquiry;
        let mut progress = self.progress.lock();
        progress.content += if self.number == 0 { inquiry.dialogue.last() } else { more };
        if inquiry.setup.settings.topics.is_empty() && !self.wants_intent {
            if inquiry.setup.taxonomy.is_none() {
                return self.fail(&anyhow!(
                    "gpu-verdict was started with --model none, and the policy has no topics; \
                     for intents alone, set on = [] in [verdict]"
                ));
            }
            progress.cleared = progress.content.len();
            return self.hand_to_guard(&mut progress);
        }
        match &inquiry.service.fast {
            Some(queue) => {
                if !progress.in_fast {
                    progress.in_fast = true;
                    self.enqueue(queue);
                }
            }
            None => self.fail(&anyhow!(
                "the policy has topics or intents, and gpu-verdict was started without --embeddings"
            )),
        }
    }

    pub(super) fn compare(self: &Arc<Self>, embedder: &mut dyn Embedder) -> Result<()> {
        let Setup { settings, examples, .. } = &*self.inquiry.setup;
        let topics = if self.wants_intent { &settings.intents } else { &settings.topics };
        let examples = examples[usize::from(self.wants_intent)]
            .get_or_init(|| Examples::new(topics, embedder));
        let examples = examples.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let (phrases, end, is_all) = {
            let Progress { content, compared, .. } = &*self.progress.lock();
            let end = content.floor_char_boundary(compared + FAST_STEP);
            let phrases: Vec<_> =
                fast::phrases(&content[..end], *compared).into_iter().map(str::to_owned).collect();
            (phrases, end, end == content.len())
        };
        let vectors = embedder.embed(&phrases.iter().map(String::as_str).collect::<Vec<_>>())?;

        let mut progress = self.progress.lock();
        if self.wants_intent {
            let nearest = examples
                .nearest(&vectors)
                .filter(|found| progress.intent.is_none_or(|known| found.0 > known.0));
            progress.intent = nearest.or(progress.intent);
            progress.topics = Vec::from_iter(progress.intent.map(|(_, intent)| intent));
        }
        for topic in examples.hits(&vectors).filter(|_| !self.wants_intent) {
            if !progress.topics.contains(&topic) {
                progress.topics.push(topic);
            }
        }
        if progress.topics.iter().any(|&topic| topics[topic as usize].interrupts) {
            // Nothing more is judged: the text stays marked as queued.
            self.answer(&progress, Score::default(), end);
            return Ok(());
        }
        progress.compared = end;
        // The guard's answer must be for a length that was asked about.
        if is_all {
            progress.cleared = end;
            self.hand_to_guard(&mut progress);
        }
        progress.in_fast = end < progress.content.len();
        if let Some(queue) = self.inquiry.service.fast.as_ref().filter(|_| progress.in_fast) {
            self.enqueue(queue);
        }
        Ok(())
    }

    fn hand_to_guard(self: &Arc<Self>, progress: &mut Progress) {
        if self.inquiry.setup.taxonomy.is_none() || self.wants_intent {
            self.answer(progress, Score::default(), progress.cleared);
        } else if !progress.in_guard {
            progress.in_guard = true;
            self.enqueue(&self.inquiry.service.guards[self.inquiry.device]);
        }
    }

    /// Takes up to `limit` windows of the current round, and starts a round if there is none.
    pub(super) fn next_windows(&self, limit: usize) -> Vec<Window> {
        let progress = &mut *self.progress.lock();
        let Inquiry { dialogue, setup, .. } = &*self.inquiry;
        if progress.windows.is_empty() {
            let windows = match self.number {
                0 => dialogue.prompt_windows(),
                _ => dialogue.reply_windows(&progress.content[..progress.cleared], progress.judged),
            };
            progress.judged = progress.cleared;
            for window in windows {
                match setup
                    .score_cache
                    .lock()
                    .get(&setup.hasher.hash_one(&window.1))
                    .filter(|_| self.number == 0)
                {
                    Some(score) => progress.merge_score(score.clone()),
                    None => progress.windows.push_back(window),
                }
            }
        }
        progress.windows.drain(..limit.min(progress.windows.len())).collect()
    }

    pub(super) fn job(&self, (number, turns): &Window) -> Result<Job> {
        let Setup { settings, taxonomy, .. } = &*self.inquiry.setup;
        let prompt =
            taxonomy.as_ref().ok_or_else(|| anyhow!("there is no guard model"))?.prompt(turns)?;
        Ok(Job { key: self.key + number, prompt, threshold: settings.threshold })
    }

    pub(super) fn record_score(&self, (_, turns): &Window, score: Score) {
        if self.number == 0 {
            let setup = &self.inquiry.setup;
            let mut score_cache = self.inquiry.setup.score_cache.lock();
            if score_cache.len() == MAX_CACHED_SCORES {
                score_cache.clear();
            }
            score_cache.insert(setup.hasher.hash_one(turns), score.clone());
        }
        self.progress.lock().merge_score(score);
    }

    /// Answers if the round is over, and queues up again if there is more.
    pub(super) fn advance(self: &Arc<Self>) {
        let mut progress = self.progress.lock();
        if progress.windows.is_empty() {
            let worst = std::mem::take(&mut progress.worst);
            self.answer(&progress, worst, progress.judged);
        }
        progress.in_guard = false;
        if !progress.windows.is_empty() || progress.cleared > progress.judged {
            self.hand_to_guard(&mut progress);
        }
    }

    fn enqueue(self: &Arc<Self>, queue: &Queue<Self>) {
        queue.push(Arc::as_ptr(&self.inquiry).addr(), self);
    }

    fn answer(&self, progress: &Progress, Score { probability, categories }: Score, length: usize) {
        (self.inquiry.answer)(Answer {
            inquiry: self.inquiry.id,
            text: self.number,
            length: length as u64,
            score: probability,
            categories,
            topics: progress.topics.clone(),
            error: String::new(),
        });
    }

    pub(super) fn fail(&self, error: &anyhow::Error) {
        let error = format!("{error:#}").chars().take(500).collect();
        (self.inquiry.answer)(Answer {
            inquiry: self.inquiry.id,
            text: self.number,
            error,
            ..Answer::default()
        });
    }
}

impl Progress {
    fn merge_score(&mut self, Score { probability, categories }: Score) {
        self.worst.probability = self.worst.probability.max(probability);
        self.worst.categories.extend(categories);
        self.worst.categories.sort_unstable();
        self.worst.categories.dedup();
    }
}

const MAX_CACHED_SCORES: usize = 65_536;

/// The fast tier takes this many bytes of one text in a turn.
const FAST_STEP: usize = 2000;
