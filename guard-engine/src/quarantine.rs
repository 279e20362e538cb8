//! Shuts out callers whose requests or replies are refused again and again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use parking_lot::RwLock;

use crate::caller::{Caller, Offender};
use crate::policy::QuarantineConfig;

#[derive(Default)]
pub(crate) struct Quarantine {
    offenders: RwLock<Offenders>,
    /// When the last ban ends. From then on, a request takes no lock.
    last_end: ArcSwapOption<Instant>,
}

#[derive(Default)]
struct Offenders {
    all: HashMap<Offender, OffenceHistory>,
    swept_at: Option<Instant>,
}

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
        let Offenders { all, swept_at } = &mut *self.offenders.write();
        let is_recent = |(at, _): &(Instant, _)| now.saturating_duration_since(*at) < config.within;
        if all.len() >= MAX_OFFENDERS && swept_at.is_none_or(|at| now >= at + SWEEP_EVERY) {
            *swept_at = Some(now);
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
                    self.note_ban(now + config.lasts);
                }
            }
        }
    }

    pub(crate) fn bans(&self, config: &QuarantineConfig, caller: &Caller, now: Instant) -> bool {
        if self.last_end.load().as_deref().is_none_or(|end| *end <= now) {
            return false;
        }
        let all = &self.offenders.read().all;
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
        self.offenders.read().all.iter().filter_map(ban).collect()
    }

    pub(crate) fn ban(&self, offender: Offender, end: Instant) {
        self.offenders.write().all.entry(offender).or_default().banned_until = Some(end);
        self.note_ban(end);
    }

    pub(crate) fn pardon(&self, offender: &Offender, now: Instant) -> bool {
        let history = self.offenders.write().all.remove(offender);
        history.is_some_and(|history| history.banned_until > Some(now))
    }

    fn note_ban(&self, end: Instant) {
        self.last_end.rcu(|last| last.clone().max(Some(Arc::new(end))));
    }
}

/// The SDKs retry twice by default, and some frameworks six times.
const MAX_RETRIES: u8 = 6;
/// Also the size of the kernel's map. Beyond it, new offenders are not tracked.
const MAX_OFFENDERS: usize = 65_536;
/// A sweep of a full table takes a millisecond, for which the requests of all threads wait.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
