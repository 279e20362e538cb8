//! Finds the state of a conversation's flows from its request alone, so that any host finds the
//! same. What the assistant has said plays no part, since a client can forge it.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::Flows;
use super::decision::Decision;
use super::dialogue::{Dialogue, Input, MESSAGE};
use super::machine::RunError;
use crate::dialect::Message;

pub(crate) struct Replay {
    flows: Arc<Flows>,
    /// Those that flows hear of, with their place among all.
    messages: Vec<(usize, Message)>,
    /// Of the session and so many messages.
    keys: Vec<Key>,
    /// The first of the user's latest messages. What flows do from here on decides.
    current: usize,
    known: usize,
    /// The server would answer it, though no user has spoken.
    is_silent: bool,
    stage: Stage,
}

/// Where things stand after some messages.
#[derive(Clone)]
struct Stage {
    dialogue: Dialogue,
    /// The user's messages that flows have refused.
    refused: Vec<usize>,
    /// Against something that cannot be left out, such as the system prompt.
    standing: Option<Decision>,
}

/// Two generations, of which the older is dropped whole.
pub(super) struct Cache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<Key, Arc<Stage>>,
    old: HashMap<Key, Arc<Stage>>,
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
        let is_heard = |own: &Message| {
            own.is_users() || (!own.is_assistants() && flows.program.matches(MESSAGE))
        };
        let messages: Vec<_> =
            all.iter().cloned().enumerate().filter(|(_, own)| is_heard(own)).collect();
        let current = messages.partition_point(|(place, _)| *place < first);

        let mut keys = vec![Key::from(Sha256::digest(session.to_string()))];
        for (_, Message { role, text, .. }) in &messages {
            let hash = Sha256::new_with_prefix(keys[keys.len() - 1])
                .chain_update(role)
                .chain_update([0xff]);
            keys.push(hash.chain_update(text.as_bytes()).finalize().into());
        }
        let (known, stage) = match flows.cache.find(&keys[..=current]) {
            Some((known, stage)) => (known, Stage::clone(&stage)),
            None => (0, Stage::first(flows, session)?),
        };
        let is_silent = !all.is_empty() && !all.iter().any(Message::is_users);
        Ok(Self { flows: flows.clone(), messages, keys, current, known, is_silent, stage })
    }

    /// The messages whose intent [`run`](Self::run) needs.
    pub(crate) fn unknown(&self) -> impl Iterator<Item = &str> {
        self.unheard()
            .filter(|own| own.is_users() && self.flows.program.has_intents)
            .map(|own| &*own.text)
    }

    /// The messages that [`run`](Self::run) will put through the flows.
    pub(crate) fn unheard(&self) -> impl Iterator<Item = &Message> {
        self.messages[self.known..].iter().map(|(_, message)| message)
    }

    /// Also gives the places of the earlier messages that the server must not see.
    pub(crate) fn run(
        self,
        intents: Vec<Option<String>>,
    ) -> Result<(Dialogue, Vec<usize>), RunError> {
        let Self { flows, messages, keys, current, known, is_silent, mut stage } = self;
        let (mut intents, mut decision) = (intents.into_iter(), Decision::default());
        // The check of the latest turn reads the earlier ones too, so theirs are not asked again.
        if known < current {
            stage.dialogue.give_verdict(false, &[])?;
            for (number, (_, message)) in messages.iter().enumerate().take(current).skip(known) {
                stage.hear(number, message, &mut intents)?;
            }
            stage.dialogue.forget_verdict();
            flows.cache.add(keys[current], &stage);
        }
        let refused = stage.refused.iter().map(|&number| messages[number].0).collect();
        let is_asking = is_silent || !messages.is_empty();
        decision.add(stage.standing.clone().filter(|_| is_asking).unwrap_or_default())?;
        for (number, (_, message)) in messages.iter().enumerate().skip(current) {
            decision.add(stage.hear(number, message, &mut intents)?)?;
        }
        if !stage.dialogue.awaits_check() && current < messages.len() {
            flows.cache.add(keys[messages.len()], &stage);
        }
        if is_silent {
            stage.dialogue.feed(Input::Silence)?;
            decision.add(mem::take(stage.dialogue.decision_mut()))?;
        }
        *stage.dialogue.decision_mut() = decision;
        Ok((stage.dialogue, refused))
    }
}

impl Stage {
    fn first(flows: &Flows, session: &serde_json::Value) -> Result<Self, RunError> {
        let mut dialogue = flows.begin(session.into())?;
        let standing = Some(mem::take(dialogue.decision_mut())).filter(|own| own.refuses);
        Ok(Self { dialogue, refused: Vec::new(), standing })
    }

    fn hear(
        &mut self,
        number: usize,
        message: &Message,
        intents: &mut impl Iterator<Item = Option<String>>,
    ) -> Result<Decision, RunError> {
        let text = message.text.clone();
        self.dialogue.feed(match message.is_users() {
            true => Input::User { text, intent: intents.next().flatten() },
            false => Input::Message { role: message.role.clone(), text },
        })?;
        let decision = mem::take(self.dialogue.decision_mut());
        if message.is_users() {
            self.refused.extend(decision.refuses.then_some(number));
        } else if decision.intervenes() {
            self.standing.get_or_insert_with(|| decision.clone());
        }
        Ok(decision)
    }
}

impl Cache {
    pub(super) fn new(budget: usize) -> Self {
        Self(Mutex::new(Generations { budget, ..Generations::default() }))
    }

    /// The last of the keys that it has.
    fn find(&self, keys: &[Key]) -> Option<(usize, Arc<Stage>)> {
        let cache = self.0.lock();
        let find =
            |(number, key)| Some((number, cache.young.get(key).or(cache.old.get(key))?.clone()));
        keys.iter().enumerate().rev().find_map(find)
    }

    fn add(&self, key: Key, stage: &Stage) {
        let (size, stage) = (stage.dialogue.size(), Arc::new(stage.clone()));
        // Freed after the lock is.
        let mut _dropped = HashMap::new();
        let cache = &mut *self.0.lock();
        if size <= cache.budget / 2 && !cache.young.contains_key(&key) {
            if cache.size + size > cache.budget / 2 {
                _dropped = mem::replace(&mut cache.old, mem::take(&mut cache.young));
                cache.size = 0;
            }
            cache.size += size;
            cache.young.insert(key, stage);
        }
    }
}
