//! The daemon's side of one connection to a scorer.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use guard_engine::check::{self, Entity, EntityKind, Subject, Turn, Verdict};
use guard_engine::{Policy, VerdictSettings};
use guard_verdict::proto::request::Kind;
use guard_verdict::proto::{self, Answer, Question, Request};
use guard_verdict::{ENTITIES_MARK, ENTITIES_TEXT};
use log::warn;
use parking_lot::Mutex;

use super::transport::Transport;
use crate::metrics::Metrics;

pub(super) struct Client {
    state: Mutex<State>,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct State {
    transport: Option<Transport>,
    capacity: usize,
    /// The revision of the policy whose settings the scorer has.
    revision: String,
    inquiries: HashMap<u64, Entry>,
    last_id: u64,
    warned_at: Option<Instant>,
}

struct Entry {
    waker: Waker,
    policy: Arc<Policy>,
    answers: VecDeque<(Subject, Verdict)>,
    entities: Poll<Option<Vec<Entity>>>,
    /// It cannot go on, on this transport or a later one.
    is_lost: bool,
    wants_intents: bool,
    /// The text, length and time of each question that is open.
    asked: VecDeque<(u32, usize, Instant)>,
}

struct Inquiry {
    client: Arc<Client>,
    id: u64,
    /// How much of each text the scorer has.
    sent: Vec<usize>,
    /// A letter for each turn, as `verdict.proto` describes them.
    roles: String,
}

impl Client {
    pub(super) fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), metrics })
    }

    pub(super) fn attach(&self, transport: Transport, capacity: usize) {
        let mut state = self.state.lock();
        state.transport = Some(transport);
        state.capacity = capacity;
        state.revision.clear();
    }

    /// Every open inquiry ends in an error.
    pub(super) fn detach(&self) {
        self.state.lock().detach();
    }

    /// Counts the inquiries with a question open.
    pub(super) fn waiting(&self) -> usize {
        self.state.lock().inquiries.values().filter(|entry| !entry.asked.is_empty()).count()
    }

    pub(super) fn is_attached(&self) -> bool {
        self.state.lock().transport.is_some()
    }

    /// Takes what has come through the ring.
    pub(super) fn pump(&self) {
        let mut state = self.state.lock();
        let Some(Transport::Ring(endpoint)) = &mut state.transport else { return };
        match endpoint.receive() {
            Ok(answers) => {
                for answer in answers {
                    state.receive(answer, &self.metrics);
                }
            }
            Err(error) => {
                warn!("gpu-verdict: {error}");
                state.detach();
            }
        }
    }

    pub(super) fn receive(&self, answer: Answer) {
        self.state.lock().receive(answer, &self.metrics);
    }

    pub(super) fn open(
        self: &Arc<Self>,
        policy: &Arc<Policy>,
        turns: &[Turn],
        waker: &Waker,
    ) -> Option<Box<dyn check::Inquiry>> {
        let settings = policy.verdict()?;
        let mut state = self.state.lock();
        if state.transport.as_ref()?.is_backed_up() {
            return None;
        }
        // The gauge counts for all clients of this daemon.
        if self.metrics.verdict_open.inc() >= state.capacity as i64 {
            self.metrics.verdict_open.dec();
            return None;
        }
        state.last_id += 1;
        let id = state.last_id;
        state.inquiries.insert(
            id,
            Entry {
                waker: waker.clone(),
                policy: policy.clone(),
                answers: VecDeque::new(),
                entities: Poll::Pending,
                is_lost: false,
                wants_intents: false,
                asked: VecDeque::new(),
            },
        );
        if state.revision != policy.revision() {
            state.revision = policy.revision().to_owned();
            state.send(id, Kind::Configure(encode(settings)));
        }
        let turn = |turn: &Turn| proto::Turn {
            is_assistant: turn.role == "assistant",
            text: turn.text.clone(),
        };
        state.send(id, Kind::Open(proto::Conversation { turns: turns.iter().map(turn).collect() }));
        let role = |turn: &Turn| match turn.role.as_str() {
            "system" | "developer" => 's',
            _ => '-',
        };
        let roles = turns.iter().map(role).collect();
        Some(Box::new(Inquiry { client: self.clone(), id, sent: Vec::new(), roles }))
    }
}

impl State {
    fn send(&mut self, inquiry: u64, kind: Kind) {
        let request = Request { inquiry, kind: Some(kind) };
        let is_sent = match &mut self.transport {
            _ if self.inquiries.get(&inquiry).is_some_and(|entry| entry.is_lost) => true,
            Some(transport) => transport.send(request),
            None => false,
        };
        if !is_sent {
            self.detach();
        }
    }

    fn receive(&mut self, answer: Answer, metrics: &Metrics) {
        if !answer.error.is_empty()
            && self.warned_at.is_none_or(|at| at.elapsed() > Duration::from_secs(10))
        {
            self.warned_at = Some(Instant::now());
            warn!("the guard model gave no verdict: {}", answer.error.escape_debug());
        }
        let Some(entry) = self.inquiries.get_mut(&answer.inquiry) else { return };
        let is_answered = |&(text, length, _): &(u32, usize, Instant)| {
            text == answer.text && length as u64 <= answer.length
        };
        let oldest = entry.asked.iter().position(is_answered);
        if let Some((.., at)) = oldest.and_then(|place| entry.asked.remove(place)) {
            metrics.observe_verdict(at.elapsed().as_secs_f64());
        }
        // An intent is asked for once, and a long chat has many.
        if !entry.wants_intents {
            entry.asked.retain(|question| !is_answered(question));
        }
        if answer.text == ENTITIES_TEXT {
            entry.entities = Poll::Ready(entities(&answer.categories));
            return entry.waker.wake_by_ref();
        }
        let subject = match answer.text {
            0 => Subject::Prompt,
            text if entry.wants_intents => Subject::Intent(text as usize - 1),
            text => Subject::Reply { text: text as usize - 1, length: answer.length as usize },
        };
        let verdict = match entry.policy.verdict() {
            Some(settings) if answer.error.is_empty() && entry.wants_intents => {
                let intent =
                    answer.topics.first().and_then(|&index| settings.intents.get(index as usize));
                Verdict::Pass(Vec::from_iter(intent.map(|intent| intent.name.clone())))
            }
            Some(settings) if answer.error.is_empty() => {
                settings.decide(answer.score, &answer.categories, &answer.topics)
            }
            _ => Verdict::Error,
        };
        if entry.answers.is_empty() {
            entry.waker.wake_by_ref();
        }
        entry.answers.push_back((subject, verdict));
    }

    fn detach(&mut self) {
        self.transport = None;
        for entry in self.inquiries.values_mut().filter(|entry| !entry.is_lost) {
            entry.is_lost = true;
            entry.answers.push_back((Subject::Prompt, Verdict::Error));
            entry.waker.wake_by_ref();
        }
    }
}

impl Inquiry {
    /// `length` is that of the whole text.
    fn ask(&self, question: Question, length: usize) {
        let mut state = self.client.state.lock();
        if let Some(entry) = state.inquiries.get_mut(&self.id) {
            entry.wants_intents = question.wants_intent;
            entry.asked.push_back((question.text, length, Instant::now()));
        }
        state.send(self.id, Kind::Ask(question));
    }
}

impl check::Inquiry for Inquiry {
    fn judge_prompt(&mut self) {
        self.ask(Question { more: self.roles.clone(), ..Question::default() }, 0);
    }

    fn judge_reply(&mut self, text: usize, content: &str) {
        self.sent.resize(self.sent.len().max(text + 1), 0);
        let more = content[std::mem::replace(&mut self.sent[text], content.len())..].to_owned();
        self.ask(Question { text: text as u32 + 1, more, wants_intent: false }, content.len());
    }

    fn find_intent(&mut self, number: usize, text: &str) {
        self.ask(
            Question { text: number as u32 + 1, more: text.to_owned(), wants_intent: true },
            0,
        );
    }

    fn find_entities(&mut self, windows: &str) {
        self.ask(
            Question { text: ENTITIES_TEXT, more: windows.to_owned(), wants_intent: false },
            0,
        );
    }

    fn poll_entities(&mut self) -> Poll<Option<Vec<Entity>>> {
        match self.client.state.lock().inquiries.get_mut(&self.id) {
            Some(entry) if !entry.is_lost => std::mem::replace(&mut entry.entities, Poll::Pending),
            _ => Poll::Ready(None),
        }
    }

    fn poll(&mut self) -> Option<(Subject, Verdict)> {
        self.client.state.lock().inquiries.get_mut(&self.id)?.answers.pop_front()
    }
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        let mut state = self.client.state.lock();
        state.send(self.id, Kind::Close(true));
        state.inquiries.remove(&self.id);
        self.client.metrics.verdict_open.dec();
    }
}

/// Reads an answer as `verdict.proto` describes it. A kind that only a newer sidecar knows is skipped.
fn entities(categories: &[String]) -> Option<Vec<Entity>> {
    let (_, found) = categories.split_first().filter(|(mark, _)| *mark == ENTITIES_MARK)?;
    let mut entities = Vec::new();
    for entity in found {
        let [kind, start, end] = Vec::from_iter(entity.split(' ')).try_into().ok()?;
        let range = start.parse().ok()?..end.parse().ok()?;
        entities.extend(EntityKind::named(kind).map(|kind| Entity { kind, range }));
    }
    Some(entities)
}

pub(super) fn encode(settings: &VerdictSettings) -> proto::Settings {
    let category = |(code, text): &(String, String)| proto::Category {
        code: code.clone(),
        text: text.clone(),
    };
    let topic = |topic: &guard_engine::Topic| proto::Topic {
        examples: topic.examples.clone(),
        similarity: topic.similarity,
        interrupts: topic.aborts,
    };
    proto::Settings {
        categories: settings.category_texts.iter().map(category).collect(),
        threshold: settings.lowest_threshold(),
        topics: settings.topics.iter().map(topic).collect(),
        intents: settings.intents.iter().map(topic).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_scorer_that_does_not_read_is_given_no_more_until_it_does() {
        let policy = Arc::new(Policy::parse("verdict.socket = 'v'", |_| unreachable!()).unwrap());
        let client = Client::new(Arc::new(Metrics::new()));
        let (transport, mut queue) = Transport::channel();
        client.attach(transport, 8);
        let turns = [Turn { role: "user".into(), text: "a".repeat(30 << 20) }];
        let opens = || client.open(&policy, &turns, Waker::noop()).is_some();
        assert_eq!([opens(), opens(), opens(), opens()], [true, true, true, false]);
        while let Ok(queued) = queue.try_recv() {
            queued.take();
        }
        assert!(opens());
    }
}
