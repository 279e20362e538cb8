//! Turns the daemons' questions into batches for the scorers.
//!
//! A queue holds texts, not questions. A text is in it at most once and is read when its turn
//! comes, so a newer window supersedes one that was still waiting.

mod classification;
mod queue;
mod score_cache;
mod tagging;
mod text;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

pub use self::classification::Classifier;
use self::queue::Queue;
use self::score_cache::ScoreCache;
pub use self::tagging::{ENTITIES_MARK, ENTITIES_TEXT};
use self::tagging::{EntityCache, Tagging};
use self::text::Text;
use crate::entities::Tagger;
use crate::fast::{Embedder, Examples};
use crate::proto::request::Kind;
use crate::proto::{Answer, Question, Request, Settings, Turn};
use crate::scorer::INJECTION;
use crate::windows::Dialogue;
use crate::{Score, Scorer, Taxonomy, Template};

pub struct Service {
    template: Option<Arc<Template>>,
    /// An inquiry keeps to the device that has its cache.
    devices: Vec<Device>,
    fast: Option<Queue<Text>>,
    classifier: OnceLock<Queue<Text>>,
    tagger: OnceLock<Queue<Tagging>>,
    capacity: usize,
    /// The latest setups are kept, so that daemons with the same settings share prompts and scores.
    setups: Mutex<VecDeque<Arc<Setup>>>,
    keys: AtomicU64,
}

struct Device {
    queue: Queue<Text>,
    inquiries: AtomicUsize,
    /// The scorer is told before its next batch that these keys are done with.
    finished_keys: Mutex<Vec<u64>>,
}

/// The connection of one daemon, or of one of its threads.
pub struct Connection {
    service: Arc<Service>,
    answer: Arc<dyn Fn(Answer) + Send + Sync>,
    setup: Arc<Setup>,
    inquiries: HashMap<u64, (Arc<Inquiry>, Texts)>,
}

/// The queues keep none of these alive.
#[derive(Default)]
struct Texts {
    by_number: HashMap<u32, Arc<Text>>,
    tagging: Option<Arc<Tagging>>,
}

struct Setup {
    settings: Settings,
    taxonomy: Option<Taxonomy>,
    /// The first holds the topics' examples, and the second the intents'.
    examples: [OnceLock<Result<Examples>>; 2],
    /// Caches the scores of prompts' windows.
    score_cache: Mutex<ScoreCache<Score>>,
    wants_classifier: bool,
}

struct Inquiry {
    id: u64,
    service: Arc<Service>,
    answer: Arc<dyn Fn(Answer) + Send + Sync>,
    setup: Arc<Setup>,
    dialogue: Dialogue,
    /// The classifier takes these, if there is one.
    turns: Mutex<Vec<Turn>>,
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
        let device = |_| Device {
            queue: Queue::new(),
            inquiries: AtomicUsize::new(0),
            finished_keys: Mutex::default(),
        };
        Arc::new(Self {
            template,
            devices: (0..devices.max(1)).map(device).collect(),
            fast: has_fast_tier.then(Queue::new),
            classifier: OnceLock::new(),
            tagger: OnceLock::new(),
            capacity,
            setups: Mutex::default(),
            keys: AtomicU64::new(1),
        })
    }

    /// Has prompts classified from now on. A thread must be given to
    /// [`run_classifier`](Self::run_classifier).
    pub fn add_classifier(&self) {
        self.classifier.get_or_init(Queue::new);
    }

    /// Has entities found from now on. A thread must be given to [`run_tagger`](Self::run_tagger).
    pub fn add_tagger(&self) {
        self.tagger.get_or_init(Queue::new);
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

    /// Is [`run_guard_until_stopped`](Self::run_guard_until_stopped), for a service that is never
    /// stopped.
    pub fn run_guard(&self, device: usize, scorer: &mut dyn Scorer) -> ! {
        self.run_guard_until_stopped(device, scorer);
        loop {
            std::thread::park();
        }
    }

    pub fn run_guard_until_stopped(&self, device: usize, scorer: &mut dyn Scorer) {
        let Device { queue, finished_keys, .. } = &self.devices[device];
        while let Some(texts) = queue.take(scorer.batch()) {
            let finished = std::mem::take(&mut *finished_keys.lock());
            for key in finished {
                scorer.release(key);
            }
            score_batch(&texts, scorer);
        }
    }

    pub fn run_fast(&self, embedder: &mut dyn Embedder) {
        while let Some(texts) = self.fast.as_ref().and_then(|queue| queue.take(1)) {
            for text in texts {
                if let Err(error) = text.compare(embedder) {
                    text.fail(&error);
                }
            }
        }
    }

    pub fn run_classifier(&self, classifier: &mut dyn Classifier) {
        let mut cache = ScoreCache::default();
        while let Some(texts) = self.classifier.get().and_then(|queue| queue.take(1)) {
            for text in texts {
                if let Err(error) = text.classify(classifier, &mut cache) {
                    text.fail(&error);
                }
            }
        }
    }

    pub fn run_tagger(&self, tagger: &mut dyn Tagger) {
        let mut cache = EntityCache::default();
        while let Some(questions) = self.tagger.get().and_then(|queue| queue.take(1)) {
            for question in questions {
                question.answer(question.find(tagger, &mut cache));
            }
        }
    }

    /// Lets the threads go once they have finished the work in hand. Nothing more is answered.
    pub fn stop(&self) {
        let guards = self.devices.iter().map(|device| &device.queue);
        for queue in guards.chain(&self.fast).chain(self.classifier.get()) {
            queue.close();
        }
        if let Some(queue) = self.tagger.get() {
            queue.close();
        }
    }

    fn setup(&self, settings: Settings) -> Arc<Setup> {
        let mut setups = self.setups.lock();
        if let Some(known) = setups.iter().find(|setup| setup.settings == settings) {
            return known.clone();
        }
        let changes = settings.categories.clone();
        let wants_classifier = changes.iter().all(|category| category.code != INJECTION);
        let taxonomy = self.template.clone().map(|template| Taxonomy::new(template, changes));
        setups.truncate(7);
        setups.push_front(Arc::new(Setup {
            settings,
            taxonomy,
            examples: Default::default(),
            score_cache: Mutex::default(),
            wants_classifier,
        }));
        setups[0].clone()
    }
}

impl Connection {
    pub fn handle(&mut self, Request { inquiry: id, kind }: Request) {
        match kind {
            Some(Kind::Configure(settings)) => self.setup = self.service.setup(settings),
            Some(Kind::Open(conversation)) => self.open(id, conversation.turns),
            Some(Kind::Ask(question)) => self.ask(id, question),
            Some(Kind::Close(_)) => {
                self.inquiries.remove(&id);
            }
            None => {}
        }
    }

    fn open(&mut self, id: u64, turns: Vec<Turn>) {
        let loads =
            self.service.devices.iter().map(|device| device.inquiries.load(Ordering::Relaxed));
        // A daemon keeps to the capacity itself, but several share it, and closes may be under way.
        if loads.clone().sum::<usize>() >= 2 * self.service.capacity {
            return;
        }
        let device =
            loads.enumerate().min_by_key(|(_, load)| *load).map_or(0, |(device, _)| device);
        self.service.devices[device].inquiries.fetch_add(1, Ordering::Relaxed);
        let service = self.service.clone();
        let answer = self.answer.clone();
        let setup = self.setup.clone();
        let has_classifier = service.classifier.get().is_some();
        let kept = Mutex::new(if has_classifier { turns.clone() } else { Vec::new() });
        let dialogue = Dialogue::new(turns);
        let inquiry = Inquiry { id, service, answer, setup, dialogue, turns: kept, device };
        self.inquiries.insert(id, (Arc::new(inquiry), Texts::default()));
    }

    fn ask(&mut self, id: u64, Question { text: number, more, wants_intent }: Question) {
        let Some((inquiry, texts)) = self.inquiries.get_mut(&id) else {
            let error = "the scorer has no capacity left".to_owned();
            return (self.answer)(Answer { inquiry: id, text: number, error, ..Answer::default() });
        };
        if number == ENTITIES_TEXT {
            let tagging = Arc::new(Tagging { inquiry: inquiry.clone(), windows: more });
            match self.service.tagger.get() {
                Some(queue) => queue.push(Arc::as_ptr(inquiry) as usize, &tagging),
                None => tagging.answer(Err(anyhow!(
                    "the policy detects names or addresses, which needs gpu-verdict with --entities"
                ))),
            }
            texts.tagging = Some(tagging);
            return;
        }
        let text = texts.by_number.entry(number).or_insert_with(|| {
            let key = self.service.keys.fetch_add(1, Ordering::Relaxed) << 20;
            Text::new(inquiry.clone(), number, wants_intent, key)
        });
        text.extend(&more);
    }
}

impl Inquiry {
    fn device(&self) -> &Device {
        &self.service.devices[self.device]
    }

    fn classifier(&self) -> Option<&Queue<Text>> {
        self.service.classifier.get().filter(|_| self.setup.wants_classifier)
    }
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        self.device().inquiries.fetch_sub(1, Ordering::Relaxed);
    }
}

fn score_batch(texts: &[Arc<Text>], scorer: &mut dyn Scorer) {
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

const MAX_EXTRA_WINDOWS: usize = 3;
