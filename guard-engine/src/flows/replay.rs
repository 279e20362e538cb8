//! Finds the state of a conversation's flows from its request alone, so that any host finds the
//! same. What the assistant has said plays no part, since a client can forge it.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use parking_lot::RwLock;
use sha2::{Digest, Sha256};

use super::Flows;
use super::decision::Decision;
use super::dialogue::{Dialogue, Input, MESSAGE};
use super::machine::RunError;
use crate::dialect::Message;

pub(crate) struct Replay {
    flows: Arc<Flows>,
    /// Flows hear of these messages. Each comes with its index among all messages.
    messages: Vec<(usize, Message)>,
    /// Key `n` is the hash of the session and the first `n` messages.
    keys: Vec<Key>,
    /// This indexes the first of the user's latest messages. What flows do from there on decides.
    current: usize,
    known: usize,
    /// The server would answer the request, though no user has spoken.
    is_silent: bool,
    checkpoint: Checkpoint,
}

/// The state of a conversation after some of its messages.
#[derive(Clone)]
struct Checkpoint {
    dialogue: Dialogue,
    /// Flows have refused these messages of the user's.
    refused: Vec<usize>,
    /// This decision is against something that cannot be left out, such as the system prompt.
    standing: Option<Decision>,
}

/// A cache in two generations, of which the older is dropped whole.
pub(super) struct Cache(RwLock<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<Key, Arc<Checkpoint>>,
    old: HashMap<Key, Arc<Checkpoint>>,
    size: usize,
    budget: usize,
}

type Key = [u8; 32];

impl Replay {
    /// `session` is a token's claims, or an empty object.
    pub(crate) fn new(
        flows: &Arc<Flows>,
        all: &[Message],
        session: &serde_json::Value,
    ) -> Result<Self, RunError> {
        let last_user = all.iter().rposition(Message::is_users).unwrap_or(0);
        let first =
            all[..last_user].iter().rposition(Message::is_assistants).map_or(0, |at| at + 1);
        let is_heard = |message: &Message| {
            message.is_users() || (!message.is_assistants() && flows.program.matches(MESSAGE))
        };
        let messages: Vec<_> =
            all.iter().cloned().enumerate().filter(|(_, message)| is_heard(message)).collect();
        let current = messages.partition_point(|(place, _)| *place < first);

        let mut keys = vec![Key::from(Sha256::digest(session.to_string()))];
        for (_, Message { role, text, .. }) in &messages {
            let hash = Sha256::new_with_prefix(keys[keys.len() - 1])
                .chain_update(role)
                .chain_update([0xff]);
            keys.push(hash.chain_update(text.as_bytes()).finalize().into());
        }
        let (known, checkpoint) = match flows.cache.find(&keys[..=current]) {
            Some((known, checkpoint)) => (known, Checkpoint::clone(&checkpoint)),
            None => (0, Checkpoint::first(flows, session)?),
        };
        let is_silent = !all.is_empty() && !all.iter().any(Message::is_users);
        Ok(Self { flows: flows.clone(), messages, keys, current, known, is_silent, checkpoint })
    }

    /// Returns the messages whose intent [`run`](Self::run) needs.
    pub(crate) fn unknown(&self) -> impl Iterator<Item = &str> {
        self.unheard()
            .filter(|message| message.is_users() && self.flows.program.has_intents)
            .map(|message| &*message.text)
    }

    /// Returns the messages that [`run`](Self::run) will put through the flows.
    pub(crate) fn unheard(&self) -> impl Iterator<Item = &Message> {
        self.messages[self.known..].iter().map(|(_, message)| message)
    }

    /// Runs the flows. Returns the dialogue, and the indexes of earlier messages to hide from the
    /// server.
    pub(crate) fn run(
        self,
        intents: Vec<Option<String>>,
    ) -> Result<(Dialogue, Vec<usize>), RunError> {
        let Self { flows, messages, keys, current, known, is_silent, mut checkpoint } = self;
        let mut intents = intents.into_iter();
        let mut decision = Decision::default();
        // The check of the latest turn reads the earlier ones too, so theirs are not asked again.
        if known < current {
            checkpoint.dialogue.give_verdict(false, &[])?;
            for (number, (_, message)) in messages.iter().enumerate().take(current).skip(known) {
                checkpoint.hear(number, message, &mut intents)?;
            }
            checkpoint.dialogue.forget_verdict();
            flows.cache.add(keys[current], &checkpoint);
        }
        let refused = checkpoint.refused.iter().map(|&number| messages[number].0).collect();
        let is_asking = is_silent || !messages.is_empty();
        decision.add(checkpoint.standing.clone().filter(|_| is_asking).unwrap_or_default())?;
        for (number, (_, message)) in messages.iter().enumerate().skip(current) {
            decision.add(checkpoint.hear(number, message, &mut intents)?)?;
        }
        if !checkpoint.dialogue.awaits_check() && current < messages.len() {
            flows.cache.add(keys[messages.len()], &checkpoint);
        }
        if is_silent {
            checkpoint.dialogue.feed(Input::Silence)?;
            decision.add(mem::take(checkpoint.dialogue.decision_mut()))?;
        }
        *checkpoint.dialogue.decision_mut() = decision;
        Ok((checkpoint.dialogue, refused))
    }
}

impl Checkpoint {
    fn first(flows: &Flows, session: &serde_json::Value) -> Result<Self, RunError> {
        let mut dialogue = flows.begin(session.into())?;
        let standing = Some(mem::take(dialogue.decision_mut())).filter(|decision| decision.refuses);
        Ok(Self { dialogue, refused: Vec::new(), standing })
    }

    fn hear(
        &mut self,
        number: usize,
        message: &Message,
        intents: &mut impl Iterator<Item = Option<String>>,
    ) -> Result<Decision, RunError> {
        let text = message.text.clone();
        let input = if message.is_users() {
            Input::User { text, intent: intents.next().flatten() }
        } else {
            Input::Message { role: message.role.clone(), text }
        };
        self.dialogue.feed(input)?;
        let decision = mem::take(self.dialogue.decision_mut());
        if message.is_users() {
            if decision.refuses {
                self.refused.push(number);
            }
        } else if decision.intervenes() {
            self.standing.get_or_insert_with(|| decision.clone());
        }
        Ok(decision)
    }
}

impl Cache {
    pub(super) fn new(budget: usize) -> Self {
        Self(RwLock::new(Generations { budget, ..Generations::default() }))
    }

    /// Finds the last of the keys that the cache has.
    fn find(&self, keys: &[Key]) -> Option<(usize, Arc<Checkpoint>)> {
        let cache = self.0.read();
        let find =
            |(number, key)| Some((number, cache.young.get(key).or(cache.old.get(key))?.clone()));
        keys.iter().enumerate().rev().find_map(find)
    }

    fn add(&self, key: Key, checkpoint: &Checkpoint) {
        let size = checkpoint.dialogue.size();
        let checkpoint = Arc::new(checkpoint.clone());
        // The old generation is freed after the lock is released.
        let mut _dropped = HashMap::new();
        let cache = &mut *self.0.write();
        if size <= cache.budget / 2 && !cache.young.contains_key(&key) {
            if cache.size + size > cache.budget / 2 {
                _dropped = mem::replace(&mut cache.old, mem::take(&mut cache.young));
                cache.size = 0;
            }
            cache.size += size;
            cache.young.insert(key, checkpoint);
        }
    }
}
