//! What all sessions of one daemon share.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Instant, SystemTime};

use arc_swap::ArcSwap;
use sha2::{Digest, Sha256};
use sha3::Sha3_256;

use crate::caller::Offender;
use crate::check::Check;
use crate::cors::CorsCache;
use crate::memory::MemoryBudget;
use crate::policy::Policy;
use crate::quarantine::Quarantine;
use crate::schema::SchemaCache;
use crate::task::{Disposer, Executor, Spawner};

/// The policy in force, the slow checks, and the memory that streams may hold.
pub struct Host {
    policy: ArcSwap<Policy>,
    /// Counts reloads, so that a session sees one without taking the lock.
    generation: AtomicU64,
    checks: Vec<(String, Arc<dyn Check>)>,
    calendar: Option<Box<dyn Fn(Instant) -> SystemTime + Send + Sync>>,
    pub(crate) quarantine: Quarantine,
    pub(crate) cors: CorsCache,
    pub(crate) memory: Arc<MemoryBudget>,
    pub(crate) schemas: SchemaCache,
    executor: Option<Arc<dyn Executor>>,
    pub(crate) is_draining: AtomicBool,
    pub(crate) is_unrecorded: AtomicBool,
    /// A policy's own key takes its place.
    pub(crate) pseudonym_key: [u8; 32],
    pub(crate) remote_server: Option<String>,
    /// A trial has these in the place of a signed token.
    pub(crate) assumed_claims: Option<serde_json::Value>,
    id_key: RandomState,
    ids: AtomicU64,
}

impl Host {
    /// Makes a host that has no slow checks, and does all work on its callers' threads.
    pub fn new(policy: Arc<Policy>) -> Self {
        let memory = Arc::default();
        Self {
            policy: ArcSwap::new(policy),
            generation: AtomicU64::new(0),
            checks: Vec::new(),
            calendar: None,
            quarantine: Quarantine::default(),
            cors: CorsCache::default(),
            schemas: SchemaCache::new(&memory),
            memory,
            executor: None,
            is_draining: AtomicBool::new(false),
            is_unrecorded: AtomicBool::new(false),
            pseudonym_key: std::array::from_fn(|index| RandomState::new().hash_one(index) as u8),
            remote_server: None,
            assumed_claims: None,
            id_key: RandomState::new(),
            ids: AtomicU64::new(0),
        }
    }

    /// Provides the check that a policy's `[[check]]` of this name asks for.
    #[must_use]
    pub fn with_check(mut self, name: &str, check: Arc<dyn Check>) -> Self {
        self.checks.push((name.to_owned(), check));
        self
    }

    /// Moves work that may take over a millisecond, such as the scan of a long prompt, to
    /// `executor`. An exchange is woken when its work is done.
    #[must_use]
    pub fn with_executor(mut self, executor: Arc<dyn Executor>) -> Self {
        self.executor = Some(executor);
        self
    }

    /// Makes stand-ins from this secret, so that they outlast the process. Without one, and without
    /// `key_file` in the policy, each host has a random one.
    #[must_use]
    pub fn with_pseudonym_key(mut self, secret: &[u8]) -> Self {
        self.pseudonym_key = Sha256::digest(secret).into();
        self
    }

    /// Addresses each request to `https://{authority}`, such as a hosted API, whatever name its
    /// client has dialled. That server is not told the client's address.
    #[must_use]
    pub fn with_remote_server(mut self, authority: &str) -> Self {
        self.remote_server = Some(authority.to_owned());
        self
    }

    /// Tells the date of an instant. Without that, no session's token is valid.
    #[must_use]
    pub fn with_calendar(
        mut self,
        calendar: impl Fn(Instant) -> SystemTime + Send + Sync + 'static,
    ) -> Self {
        self.calendar = Some(Box::new(calendar));
        self
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    /// From now on nothing is released that `policy` has not judged too.
    pub fn reload(&self, policy: Arc<Policy>) {
        self.policy.store(policy);
        self.generation.fetch_add(1, Ordering::Release);
    }

    /// From now on each reply closes its connection, so that its client goes to a successor.
    pub fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    /// While this is set, requests are refused, since they could not be recorded.
    pub fn set_unrecorded(&self, is_unrecorded: bool) {
        self.is_unrecorded.store(is_unrecorded, Ordering::Relaxed);
    }

    /// Who is shut out, and until when.
    pub fn bans(&self, now: Instant) -> Vec<(Offender, Instant)> {
        self.quarantine.list(&self.policy().quarantine, now)
    }

    /// Returns false for one that the policy never bans, such as loopback.
    pub fn ban(&self, offender: Offender, end: Instant) -> bool {
        let may_ban = self.policy().quarantine.may_ban(&offender);
        if may_ban {
            self.quarantine.ban(offender, end);
        }
        may_ban
    }

    /// Returns whether there was a ban.
    pub fn pardon(&self, offender: &Offender, now: Instant) -> bool {
        self.quarantine.pardon(offender, now)
    }

    /// The bytes that all sessions hold, each rounded down to 16 KiB.
    pub fn held(&self) -> usize {
        self.memory.reserved()
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn disposer(&self) -> Disposer {
        Disposer(self.executor.clone())
    }

    pub(crate) fn has_executor(&self) -> bool {
        self.executor.is_some()
    }

    pub(crate) fn spawner(&self, waker: &Waker) -> Spawner {
        Spawner { executor: self.executor.clone(), waker: waker.clone() }
    }

    pub(crate) fn date(&self, now: Instant) -> Option<SystemTime> {
        self.calendar.as_ref().map(|calendar| calendar(now))
    }

    pub(crate) fn check(&self, name: &str) -> Option<&dyn Check> {
        self.checks.iter().find(|(known, _)| known == name).map(|(_, check)| &**check)
    }

    pub(crate) fn user_hash(&self, user: &str) -> String {
        keyed_user_hash(&self.pseudonym_key, user)
    }

    /// The hash is keyed, so that no client can make two values look alike.
    pub(crate) fn fingerprint(&self, value: impl Hash) -> u64 {
        self.id_key.hash_one(value)
    }

    /// Ids are keyed, so that one does not tell a client how busy the host is.
    pub(crate) fn next_id(&self) -> u128 {
        let count = self.ids.fetch_add(1, Ordering::Relaxed);
        let [high, low] = [0_u8, 1].map(|half| u128::from(self.id_key.hash_one((count, half))));
        high << 64 | low
    }
}

/// What records have for a request's `user`, on a host whose [key](Host::with_pseudonym_key) is
/// made from `secret`.
pub fn user_hash(secret: &[u8], user: &str) -> String {
    keyed_user_hash(&Sha256::digest(secret).into(), user)
}

fn keyed_user_hash(key: &[u8; 32], user: &str) -> String {
    let digest = Sha3_256::new_with_prefix(key).chain_update("user:").chain_update(user).finalize();
    hex::encode(&digest[..16])
}
