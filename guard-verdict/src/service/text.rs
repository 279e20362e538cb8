//! Takes one text through the fast tier, the guard model and the classifier, and answers for it.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use super::classification::{Classification, Classifier};
use super::queue::Queue;
use super::score_cache::ScoreCache;
use super::{Inquiry, Setup};
use crate::fast::{self, Embedder, Examples};
use crate::proto::Answer;
use crate::scorer::INJECTION;
use crate::windows::Window;
use crate::{Job, Score};

/// The conversation, or one text of the reply.
pub(super) struct Text {
    inquiry: Arc<Inquiry>,
    number: u32,
    wants_intent: bool,
    key: u64,
    progress: Mutex<Progress>,
    /// This has a lock of its own, which is held while the classifier runs.
    classification: Mutex<Classification>,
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
    /// The scorer has a cache for this key.
    cached_key: Option<u64>,
    injection: Injection,
    /// A daemon that sends no roles knows no ratings either.
    knows_ratings: bool,
}

/// The classifier works beside the guard model, and one answer has both results.
#[derive(Default)]
enum Injection {
    #[default]
    NotAsked,
    /// If the guard model has finished first, its score and the length that it judged wait here.
    Pending(Option<(Score, usize)>),
    Rated(f32),
}

impl Text {
    pub(super) fn new(
        inquiry: Arc<Inquiry>,
        number: u32,
        wants_intent: bool,
        key: u64,
    ) -> Arc<Self> {
        let progress = Mutex::default();
        let classification = Mutex::default();
        Arc::new(Self { inquiry, number, wants_intent, key, progress, classification })
    }

    /// Takes what a question brings, and queues up for the first tier that is to see it.
    pub(super) fn extend(self: &Arc<Self>, more: &str) {
        let inquiry = &self.inquiry;
        let mut progress = self.progress.lock();
        progress.content += if self.number == 0 { inquiry.dialogue.last() } else { more };
        if let (0, Injection::NotAsked, Some(queue)) =
            (self.number, &progress.injection, inquiry.classifier())
        {
            let turns = std::mem::take(&mut *inquiry.turns.lock());
            *self.classification.lock() = Classification::new(turns, more);
            progress.injection = Injection::Pending(None);
            progress.knows_ratings = !more.is_empty();
            queue.push_prompt(self);
        }
        if inquiry.setup.settings.topics.is_empty() && !self.wants_intent {
            let has_purpose =
                inquiry.classifier().is_some() || inquiry.service.tagger.get().is_some();
            if inquiry.setup.taxonomy.is_none() && !has_purpose {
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
                    self.enqueue(queue, self.number == 0);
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
            self.enqueue(queue, false);
        }
        Ok(())
    }

    pub(super) fn classify(
        self: &Arc<Self>,
        classifier: &mut dyn Classifier,
        cache: &mut ScoreCache<f32>,
    ) -> Result<()> {
        let Some(rating) = self.classification.lock().step(classifier, cache)? else {
            if let Some(queue) = self.inquiry.classifier() {
                self.enqueue(queue, false);
            }
            return Ok(());
        };
        let progress = &mut *self.progress.lock();
        if let Injection::Pending(Some((score, length))) =
            std::mem::replace(&mut progress.injection, Injection::Rated(rating))
        {
            self.conclude(progress, score, length);
        }
        Ok(())
    }

    fn hand_to_guard(self: &Arc<Self>, progress: &mut Progress) {
        if self.inquiry.setup.taxonomy.is_none() || self.wants_intent {
            self.conclude(progress, Score::default(), progress.cleared);
        } else if !progress.in_guard {
            progress.in_guard = true;
            let is_new_prompt = self.number == 0 && progress.windows.is_empty();
            self.enqueue(&self.inquiry.device().queue, is_new_prompt);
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
                let is_prompt = self.number == 0;
                match is_prompt.then(|| setup.score_cache.lock().get(&window.1)).flatten() {
                    Some(score) => progress.merge_score(score),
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
        let key = self.key + number;
        // Only the last window of a reply can grow, and so be judged again.
        let finished = match self.number {
            0 => Some(key),
            _ => self.progress.lock().cached_key.replace(key).filter(|earlier| *earlier != key),
        };
        self.inquiry.device().finished_keys.lock().extend(finished);
        Ok(Job { key, prompt, threshold: settings.threshold })
    }

    pub(super) fn record_score(&self, (_, turns): &Window, score: Score) {
        if self.number == 0 {
            self.inquiry.setup.score_cache.lock().insert(turns, score.clone());
        }
        self.progress.lock().merge_score(score);
    }

    /// Answers if the round is over, and queues up again if there is more.
    pub(super) fn advance(self: &Arc<Self>) {
        let progress = &mut *self.progress.lock();
        if progress.windows.is_empty() {
            let worst = std::mem::take(&mut progress.worst);
            self.conclude(progress, worst, progress.judged);
        }
        progress.in_guard = false;
        if !progress.windows.is_empty() || progress.cleared > progress.judged {
            self.hand_to_guard(progress);
        }
    }

    fn enqueue(self: &Arc<Self>, queue: &Queue<Self>, is_new_prompt: bool) {
        match is_new_prompt {
            true => queue.push_prompt(self),
            false => queue.push(Arc::as_ptr(&self.inquiry).addr(), self),
        }
    }

    /// Answers with the guard model's score, as soon as the classifier's rating is there too.
    fn conclude(&self, progress: &mut Progress, mut score: Score, length: usize) {
        match &mut progress.injection {
            Injection::Pending(waiting) => return *waiting = Some((score, length)),
            Injection::Rated(rating) if *rating >= self.inquiry.setup.settings.threshold => {
                if progress.knows_ratings {
                    score.add_rating(INJECTION, *rating);
                } else {
                    score.probability = score.probability.max(*rating);
                    score.categories.push(JAILBREAK.to_owned());
                }
            }
            _ => {}
        }
        self.answer(progress, score, length);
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

impl Drop for Text {
    fn drop(&mut self) {
        self.inquiry.device().finished_keys.lock().extend(self.progress.get_mut().cached_key);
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

/// A daemon that knows no ratings is told of an injection by this code.
const JAILBREAK: &str = "J1";

/// The fast tier takes this many bytes of one text in a turn.
const FAST_STEP: usize = 2000;
