//! Shuts out callers whose requests or replies are refused again and again.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::policy::{Caller, QuarantineConfig};

/// Whom a ban is for.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Offender {
    /// The SHA-256 of an API key, in hex.
    Key(String),
    /// A client's address.
    Address(IpAddr),
}

#[derive(Default)]
pub(crate) struct Quarantine(Mutex<HashMap<Offender, OffenceHistory>>);

#[derive(Default)]
struct OffenceHistory {
    /// Each with the last attempt at it, if its client was told by a reset.
    offences: VecDeque<(Instant, Option<Attempt>)>,
    banned_until: Option<Instant>,
}

/// One request of an SDK's call. SDKs send a call again when its connection is reset.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    /// The fingerprint of its body.
    pub(crate) body: u64,
    /// How many have gone before it, by its own word.
    pub(crate) retries: u8,
}

impl Attempt {
    /// A client can claim any count, so the count must rise and has a bound.
    fn repeats(self, earlier: Self) -> bool {
        self.body == earlier.body && earlier.retries < self.retries && self.retries <= MAX_RETRIES
    }
}

impl Quarantine {
    pub(crate) fn note_offence(
        &self,
        config: &QuarantineConfig,
        caller: &Caller,
        attempt: Option<Attempt>,
        now: Instant,
    ) {
        let Some(limit) = config.offences else { return };
        let mut all = self.lock();
        let is_recent = |(at, _): &(Instant, _)| now.saturating_duration_since(*at) < config.within;
        if all.len() >= MAX_OFFENDERS {
            all.retain(|_, own| {
                own.banned_until > Some(now) || own.offences.back().is_some_and(is_recent)
            });
        }
        for offender in config.offenders(caller) {
            if all.len() < MAX_OFFENDERS || all.contains_key(&offender) {
                let standing = all.entry(offender).or_default();
                standing.offences.retain(is_recent);
                let mut earlier =
                    standing.offences.iter_mut().filter_map(|(_, last)| last.as_mut());
                if let Some(attempt) = attempt
                    && let Some(last) = earlier.find(|last| attempt.repeats(**last))
                {
                    *last = attempt;
                    continue;
                }
                standing.offences.push_back((now, attempt));
                if standing.offences.len() >= limit {
                    *standing = OffenceHistory {
                        offences: VecDeque::new(),
                        banned_until: Some(now + config.lasts),
                    };
                }
            }
        }
    }

    pub(crate) fn bans(&self, config: &QuarantineConfig, caller: &Caller, now: Instant) -> bool {
        let all = self.lock();
        if all.is_empty() {
            return false;
        }
        let identities = caller
            .keys
            .iter()
            .cloned()
            .map(Offender::Key)
            .chain([Offender::Address(caller.address)]);
        identities
            .filter(|own| config.may_ban(own))
            .any(|own| all.get(&own).is_some_and(|own| own.banned_until > Some(now)))
    }

    pub(crate) fn list(&self, config: &QuarantineConfig, now: Instant) -> Vec<(Offender, Instant)> {
        let ban = |(offender, standing): (&Offender, &OffenceHistory)| {
            Some((
                offender.clone(),
                standing.banned_until.filter(|end| *end > now && config.may_ban(offender))?,
            ))
        };
        self.lock().iter().filter_map(ban).collect()
    }

    pub(crate) fn ban(&self, offender: Offender, end: Instant) {
        self.lock().entry(offender).or_default().banned_until = Some(end);
    }

    pub(crate) fn pardon(&self, offender: &Offender, now: Instant) -> bool {
        self.lock().remove(offender).is_some_and(|own| own.banned_until > Some(now))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Offender, OffenceHistory>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl FromStr for Offender {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address =
            text.parse().ok().map(|address: IpAddr| Self::Address(address.to_canonical()));
        address
            .or(key_hash(text).map(Self::Key))
            .ok_or("expected an address, or an API key's SHA-256 in hex")
    }
}

impl fmt::Display for Offender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(hash) => hash.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

pub(crate) fn key_hash(text: &str) -> Option<String> {
    (text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| text.to_lowercase())
}

/// The SDKs retry twice by default, and some frameworks six times.
const MAX_RETRIES: u8 = 6;
/// Also the size of the kernel's map. Beyond it, new offenders are not tracked.
const MAX_OFFENDERS: usize = 65_536;
