//! One text's way through the fast tier and the guard model, up to its answer.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};

use super::queue::Queue;
use super::{Inquiry, Setup};
use crate::fast::{self, Embedder, Examples};
use crate::proto::Answer;
use crate::windows::Window;
use crate::{Job, Score, lock};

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
    /// How much of it the fast tier has seen, has handed on, and the guard has taken.
    compared: usize,
    cleared: usize,
    judged: usize,
    in_fast: bool,
    in_guard: bool,
    topics: Vec<u32>,
    /// The nearest intent so far, after its cosine.
    intent: Option<(f32, u32)>,
    /// Of the round in hand, which reaches to `judged`.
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
        let (inquiry, mut progress) = (&self.inquiry, lock(&self.progress));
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
            Some(queue) if !std::mem::replace(&mut progress.in_fast, true) => self.join(queue),
            Some(_) => {}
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
            let Progress { content, compared, .. } = &*lock(&self.progress);
            let end = content.floor_char_boundary(compared + FAST_STEP);
            let phrases: Vec<_> =
                fast::phrases(&content[..end], *compared).into_iter().map(str::to_owned).collect();
            (phrases, end, end == content.len())
        };
        let vectors = embedder.embed(&phrases.iter().map(String::as_str).collect::<Vec<_>>())?;

        let mut progress = lock(&self.progress);
        if self.wants_intent {
            let nearest = examples
                .nearest(&vectors)
                .filter(|own| progress.intent.is_none_or(|known| own.0 > known.0));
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
            self.join(queue);
        }
        Ok(())
    }

    fn hand_to_guard(self: &Arc<Self>, progress: &mut Progress) {
        if self.inquiry.setup.taxonomy.is_none() || self.wants_intent {
            self.answer(progress, Score::default(), progress.cleared);
        } else if !std::mem::replace(&mut progress.in_guard, true) {
            self.join(&self.inquiry.service.guards[self.inquiry.device]);
        }
    }

    /// Starts a round if none is in hand.
    pub(super) fn next_windows(&self, most: usize) -> Vec<Window> {
        let (progress, Inquiry { dialogue, setup, .. }) =
            (&mut *lock(&self.progress), &*self.inquiry);
        if progress.windows.is_empty() {
            let windows = match self.number {
                0 => dialogue.prompt_windows(),
                _ => dialogue.reply_windows(&progress.content[..progress.cleared], progress.judged),
            };
            progress.judged = progress.cleared;
            for window in windows {
                match lock(&setup.known)
                    .get(&setup.hasher.hash_one(&window.1))
                    .filter(|_| self.number == 0)
                {
                    Some(score) => progress.worsen(score.clone()),
                    None => progress.windows.push_back(window),
                }
            }
        }
        progress.windows.drain(..most.min(progress.windows.len())).collect()
    }

    pub(super) fn job(&self, (number, turns): &Window) -> Result<Job> {
        let Setup { settings, taxonomy, .. } = &*self.inquiry.setup;
        let prompt =
            taxonomy.as_ref().ok_or_else(|| anyhow!("there is no guard model"))?.prompt(turns)?;
        Ok(Job { key: self.key + number, prompt, threshold: settings.threshold })
    }

    pub(super) fn note(&self, (_, turns): &Window, score: Score) {
        if self.number == 0 {
            let (setup, mut known) = (&self.inquiry.setup, lock(&self.inquiry.setup.known));
            if known.len() == MOST_KNOWN {
                known.clear();
            }
            known.insert(setup.hasher.hash_one(turns), score.clone());
        }
        lock(&self.progress).worsen(score);
    }

    /// Answers if the round is over, and queues up again if there is more.
    pub(super) fn go_on(self: &Arc<Self>) {
        let mut progress = lock(&self.progress);
        if progress.windows.is_empty() {
            let worst = std::mem::take(&mut progress.worst);
            self.answer(&progress, worst, progress.judged);
        }
        progress.in_guard = false;
        if !progress.windows.is_empty() || progress.cleared > progress.judged {
            self.hand_to_guard(&mut progress);
        }
    }

    fn join(self: &Arc<Self>, queue: &Queue<Self>) {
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
    fn worsen(&mut self, Score { probability, categories }: Score) {
        self.worst.probability = self.worst.probability.max(probability);
        self.worst.categories.extend(categories);
        self.worst.categories.sort_unstable();
        self.worst.categories.dedup();
    }
}

const MOST_KNOWN: usize = 65_536;

/// Bytes of one text that the fast tier takes in a turn.
const FAST_STEP: usize = 2000;
