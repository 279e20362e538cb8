//! Turns the daemons' questions into batches for the scorers.
//!
//! A queue holds texts, not questions. A text is in it at most once and is read when its turn
//! comes, so a newer window supersedes one that was still waiting.

mod queue;
mod text;

use std::collections::{HashMap, VecDeque};
use std::hash::RandomState;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use self::queue::Queue;
use self::text::Text;
use crate::fast::{Embedder, Examples};
use crate::proto::request::Kind;
use crate::proto::{Answer, Question, Request, Settings};
use crate::windows::Dialogue;
use crate::{Score, Scorer, Taxonomy, Template};

pub struct Service {
    template: Option<Arc<Template>>,
    /// Each device has a queue. An inquiry keeps to the device that has its cache.
    guards: Vec<Queue<Text>>,
    fast: Option<Queue<Text>>,
    capacity: usize,
    /// The latest setups are kept, so that daemons with the same settings share prompts and scores.
    setups: Mutex<VecDeque<Arc<Setup>>>,
    keys: AtomicU64,
}

/// The connection of one daemon, or of one of its threads.
pub struct Connection {
    service: Arc<Service>,
    answer: Arc<dyn Fn(Answer) + Send + Sync>,
    setup: Arc<Setup>,
    inquiries: HashMap<u64, (Arc<Inquiry>, Texts)>,
}

/// An inquiry's texts are keyed by their numbers.
type Texts = HashMap<u32, Arc<Text>>;

struct Setup {
    settings: Settings,
    taxonomy: Option<Taxonomy>,
    /// The first holds the topics' examples, and the second the intents'.
    examples: [OnceLock<Result<Examples>>; 2],
    /// Caches the scores of prompts' windows, by a keyed hash.
    score_cache: Mutex<HashMap<u64, Score>>,
    hasher: RandomState,
}

struct Inquiry {
    id: u64,
    service: Arc<Service>,
    answer: Arc<dyn Fn(Answer) + Send + Sync>,
    setup: Arc<Setup>,
    dialogue: Dialogue,
    device: usize,
}

impl Service {
    /// Without a template there is only the fast tier. Threads must then be given to
    /// [`run_guard`](Self::run_guard) for each device, and to [`run_fast`](Self::run_fast).
    pub fn new(
        template: Option<Arc<Template>>,
        devices: usize,
        has_fast_tier: bool,
        capacity: usize,
    ) -> Arc<Self> {
        Arc::new(Self {
            template,
            guards: (0..devices.max(1)).map(|_| Queue::new()).collect(),
            fast: has_fast_tier.then(Queue::new),
            capacity,
            setups: Mutex::default(),
            keys: AtomicU64::new(1),
        })
    }

    /// Returns how many inquiries may be open at once.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Opens a connection. `answer` may be called from any thread.
    pub fn connect(
        self: &Arc<Self>,
        answer: impl Fn(Answer) + Send + Sync + 'static,
    ) -> Connection {
        let setup = self.setup(Settings { threshold: 0.5, ..Settings::default() });
        Connection {
            service: self.clone(),
            answer: Arc::new(answer),
            setup,
            inquiries: HashMap::new(),
        }
    }

    pub fn run_guard(&self, device: usize, scorer: &mut dyn Scorer) -> ! {
        loop {
            let texts = self.guards[device].take(scorer.batch());
            // A long text gets what the others leave of a batch, and then waits its turn again.
            let mut spare = scorer.batch().saturating_sub(texts.len()).min(MAX_EXTRA_WINDOWS);
            let mut jobs = Vec::new();
            let mut owners = Vec::new();
            let mut errors = HashMap::new();
            for (index, text) in texts.iter().enumerate() {
                let windows = text.next_windows(1 + spare);
                spare -= windows.len().saturating_sub(1);
                for window in windows {
                    match text.job(&window) {
                        Ok(job) => {
                            jobs.push(job);
                            owners.push((index, window));
                        }
                        Err(error) => {
                            errors.insert(index, error);
                        }
                    }
                }
            }
            let scores = if jobs.is_empty() { Vec::new() } else { scorer.score(&jobs) };
            let mut scores = scores.into_iter();
            for (index, window) in owners {
                match scores.next().unwrap_or_else(|| Err(anyhow!("the scorer skipped a job"))) {
                    Ok(score) => texts[index].record_score(&window, score),
                    Err(error) => {
                        errors.insert(index, error);
                    }
                }
            }
            for (index, text) in texts.iter().enumerate() {
                match errors.remove(&index) {
                    Some(error) => text.fail(&error),
                    None => text.advance(),
                }
            }
        }
    }

    pub fn run_fast(&self, embedder: &mut dyn Embedder) {
        while let Some(queue) = &self.fast {
            for text in queue.take(1) {
                if let Err(error) = text.compare(embedder) {
                    text.fail(&error);
                }
            }
        }
    }

    fn setup(&self, settings: Settings) -> Arc<Setup> {
        let mut setups = self.setups.lock();
        if let Some(known) = setups.iter().find(|setup| setup.settings == settings) {
            return known.clone();
        }
        let taxonomy = self
            .template
            .clone()
            .map(|template| Taxonomy::new(template, settings.categories.clone()));
        setups.truncate(7);
        setups.push_front(Arc::new(Setup {
            settings,
            taxonomy,
            examples: Default::default(),
            score_cache: Mutex::default(),
            hasher: RandomState::new(),
        }));
        setups[0].clone()
    }
}

impl Connection {
    pub fn handle(&mut self, Request { inquiry: id, kind }: Request) {
        match kind {
            Some(Kind::Configure(settings)) => self.setup = self.service.setup(settings),
            Some(Kind::Open(conversation)) => self.open(id, Dialogue::new(conversation.turns)),
            Some(Kind::Ask(question)) => self.ask(id, question),
            Some(Kind::Close(_)) => {
                self.inquiries.remove(&id);
            }
            None => {}
        }
    }

    fn open(&mut self, id: u64, dialogue: Dialogue) {
        let loads = self.service.guards.iter().map(|queue| queue.inquiries.load(Ordering::Relaxed));
        // A daemon keeps to the capacity itself, but several share it, and closes may be under way.
        if loads.clone().sum::<usize>() >= 2 * self.service.capacity {
            return;
        }
        let device =
            loads.enumerate().min_by_key(|(_, load)| *load).map_or(0, |(device, _)| device);
        self.service.guards[device].inquiries.fetch_add(1, Ordering::Relaxed);
        let service = self.service.clone();
        let answer = self.answer.clone();
        let setup = self.setup.clone();
        self.inquiries.insert(
            id,
            (Arc::new(Inquiry { id, service, answer, setup, dialogue, device }), HashMap::new()),
        );
    }

    fn ask(&mut self, id: u64, Question { text: number, more, wants_intent }: Question) {
        let Some((inquiry, texts)) = self.inquiries.get_mut(&id) else {
            let error = "the scorer has no capacity left".to_owned();
            return (self.answer)(Answer { inquiry: id, text: number, error, ..Answer::default() });
        };
        let text = texts.entry(number).or_insert_with(|| {
            let key = self.service.keys.fetch_add(1, Ordering::Relaxed) << 20;
            Text::new(inquiry.clone(), number, wants_intent, key)
        });
        text.extend(&more);
    }
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        self.service.guards[self.device].inquiries.fetch_sub(1, Ordering::Relaxed);
    }
}

const MAX_EXTRA_WINDOWS: usize = 3;
