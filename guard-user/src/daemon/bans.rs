//! Keeps the quarantine in step in the engine, the kernel and the state folder.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use guard_engine::{Host, Offender};
use jiff::Timestamp;

use super::Daemon;
use super::state::{SAVE_TIMEOUT, Saved};
use crate::control::proto::Ban;

impl Daemon {
    pub(crate) fn bans(&self) -> Vec<Ban> {
        let bans = self.shared.host.bans(Instant::now());
        let mut bans: Vec<_> =
            bans.iter().map(|(offender, end)| encode_ban(offender, *end)).collect();
        bans.sort_by(|a, b| a.caller.cmp(&b.caller));
        bans
    }

    pub(crate) fn ban(&mut self, ban: &Ban) -> Result<String> {
        let Ban { caller, seconds } = ban;
        ensure!((1..=366 * 86_400).contains(seconds), "a ban lasts from a second to a year");
        let (offender, end) = decode_ban(ban)?;
        ensure!(
            self.shared.host.ban(offender, end),
            "{caller} is never banned: it is loopback, or the policy's [quarantine] spares it"
        );
        self.predecessors.pass_on_ban();
        self.apply_bans(SAVE_TIMEOUT);
        self.end_banned_streams()?;
        Ok(format!("{caller} is shut out for {seconds} s"))
    }

    pub(crate) fn pardon(&mut self, caller: &str) -> Result<String> {
        ensure!(
            self.shared.host.pardon(&offender(caller)?, Instant::now()),
            "{caller} is not in quarantine"
        );
        self.apply_bans(SAVE_TIMEOUT);
        Ok(format!("{caller} is let in again"))
    }

    pub(super) fn end_banned_streams(&self) -> Result<()> {
        self.relay.visit(|session| {
            session.enforce_bans(Instant::now());
            None::<()>
        })?;
        Ok(())
    }

    /// Gives the bans to the kernel, and saves them with all else that the next daemon needs. It
    /// waits up to `timeout` for the disk.
    pub(super) fn apply_bans(&mut self, timeout: Duration) {
        let policy = self.shared.host.policy();
        let now = Instant::now();
        let mut bans = self.shared.host.bans(now);
        let mut addresses = Vec::new();
        for (offender, _) in &bans {
            if let Offender::Address(address) = offender
                && !policy.monitors()
            {
                addresses.push(*address);
            }
        }
        for netns in self.listeners.namespaces_mut() {
            netns.kernel.shut_out(&addresses);
        }

        let Some(state) = &mut self.state else { return };
        // An end is rounded up to a minute, or the two clocks' jitter would change it at each tick.
        let to_date = |end: Instant| {
            (Timestamp::now().as_second() + (end - now).as_secs() as i64) / 60 * 60 + 60
        };
        bans.sort_by_cached_key(|(offender, _)| offender.to_string());
        let namespaces = self.listeners.in_place();
        let targets = namespaces.map(|namespaces| namespaces.targets(&policy)).unwrap_or_default();
        let shut = targets
            .iter()
            .filter(|target| !target.is_followed() && policy.service().refuses_when_down);
        let saved = Saved {
            has_guarded: !targets.is_empty(),
            shut_ports: shut.map(|target| target.port).collect(),
            gated_ports: namespaces.map(|it| it.gatekeeper.gated_ports()).unwrap_or_default(),
            pods: namespaces.map(|it| (*it.pods.known()).clone()).unwrap_or_default(),
            bans: bans
                .iter()
                .map(|(offender, end)| (offender.to_string(), to_date(*end)))
                .collect(),
        };
        state.save(saved, timeout);
    }
}

pub(super) fn restore(saved: &Saved, host: &Host) {
    for (caller, end) in &saved.bans {
        if let Ok(offender) = caller.parse()
            && let Ok(left) = u32::try_from(end - Timestamp::now().as_second())
        {
            host.ban(offender, Instant::now() + Duration::from_secs(left.into()));
        }
    }
}

pub(super) fn encode_ban(offender: &Offender, end: Instant) -> Ban {
    let seconds = end.saturating_duration_since(Instant::now()).as_secs_f64().ceil() as u64;
    Ban { caller: offender.to_string(), seconds }
}

pub(super) fn decode_ban(ban: &Ban) -> Result<(Offender, Instant)> {
    let left = Duration::from_secs(ban.seconds.min(u32::MAX.into()));
    Ok((offender(&ban.caller)?, Instant::now() + left))
}

/// The error does not repeat the caller, which may be a key in place of its hash.
fn offender(caller: &str) -> Result<Offender> {
    caller.trim().parse().map_err(|expected| anyhow!("{expected}"))
}
