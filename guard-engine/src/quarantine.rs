//! Shuts out callers whose requests or replies are refused again and again.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use parking_lot::Mutex;

use crate::caller::{Caller, Offender};
use crate::policy::QuarantineConfig;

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
        let mut all = self.0.lock();
        let is_recent = |(at, _): &(Instant, _)| now.saturating_duration_since(*at) < config.within;
        if all.len() >= MAX_OFFENDERS {
            all.retain(|_, history| {
                history.banned_until > Some(now) || history.offences.back().is_some_and(is_recent)
            });
        }
        for offender in config.offenders(caller) {
            if all.len() < MAX_OFFENDERS || all.contains_key(&offender) {
                let history = all.entry(offender).or_default();
                history.offences.retain(is_recent);
                let mut earlier = history.offences.iter_mut().filter_map(|(_, last)| last.as_mut());
                if let Some(attempt) = attempt
                    && let Some(last) = earlier.find(|last| attempt.repeats(**last))
                {
                    *last = attempt;
                    continue;
                }
                history.offences.push_back((now, attempt));
                if history.offences.len() >= limit {
                    *history = OffenceHistory {
                        offences: VecDeque::new(),
                        banned_until: Some(now + config.lasts),
                    };
                }
            }
        }
    }

    pub(crate) fn bans(&self, config: &QuarantineConfig, caller: &Caller, now: Instant) -> bool {
        let all = self.0.lock();
        if all.is_empty() {
            return false;
        }
        let identities = caller
            .keys
            .iter()
            .cloned()
            .map(Offender::Key)
            .chain([Offender::Address(caller.address)]);
        identities.filter(|offender| config.may_ban(offender)).any(|offender| {
            all.get(&offender).is_some_and(|history| history.banned_until > Some(now))
        })
    }

    pub(crate) fn list(&self, config: &QuarantineConfig, now: Instant) -> Vec<(Offender, Instant)> {
        let ban = |(offender, history): (&Offender, &OffenceHistory)| {
            Some((
                offender.clone(),
                history.banned_until.filter(|end| *end > now && config.may_ban(offender))?,
            ))
        };
        self.0.lock().iter().filter_map(ban).collect()
    }

    pub(crate) fn ban(&self, offender: Offender, end: Instant) {
        self.0.lock().entry(offender).or_default().banned_until = Some(end);
    }

    pub(crate) fn pardon(&self, offender: &Offender, now: Instant) -> bool {
        self.0.lock().remove(offender).is_some_and(|history| history.banned_until > Some(now))
    }
}

/// The SDKs retry twice by default, and some frameworks six times.
const MAX_RETRIES: u8 = 6;
/// Also the size of the kernel's map. Beyond it, new offenders are not tracked.
const MAX_OFFENDERS: usize = 65_536;
