//! Says what is known of the time in which no daemon ran.

use std::time::Duration;

use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};

use super::state::Saved;
use super::target::Target;
use crate::kernel::{Gate, Namespace, Pins};

/// What a daemon finds at its start.
pub(super) struct Gap {
    /// The last daemon was seen alive then.
    since: Timestamp,
    booted: Timestamp,
    /// Each of these is when that link was pinned.
    host_pin: Option<Timestamp>,
    gate_pin: Option<Timestamp>,
    /// This many other namespaces have their steering pinned.
    other_pins: usize,
}

impl Gap {
    /// Call it before anything is attached.
    pub(super) fn find(pins: &Pins, since: Timestamp) -> Self {
        let host = Namespace::current().map_or(u64::MAX, |namespace| namespace.id);
        let all = pins.all();
        let pinned = |wanted| {
            let (_, path) = all.iter().find(|(namespace, _)| *namespace == wanted)?;
            path.metadata().ok()?.modified().ok()?.try_into().ok()
        };
        let mut others = Vec::from_iter(all.iter().map(|(namespace, _)| *namespace));
        others.retain(|namespace| ![host, Gate::PIN].contains(namespace));
        others.sort();
        others.dedup();
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Self {
            since,
            booted: Timestamp::now() - uptime,
            host_pin: pinned(host),
            gate_pin: pinned(Gate::PIN),
            other_pins: others.len(),
        }
    }

    /// `saved` tells which ports the pins were for.
    pub(super) fn describe(&self, targets: &[Target], saved: &Saved) -> String {
        let (followed, host): (Vec<_>, Vec<_>) = targets.iter().partition(|it| it.is_followed());
        let state = |targets: &[&Target], pin: Option<Timestamp>, shut: &[u16]| {
            let covers_all = targets.iter().all(|target| shut.contains(&target.port));
            let which =
                if covers_all { String::new() } else { format!(" only as far as {shut:?}") };
            pin.map(|pinned| match pinned <= self.since {
                true => format!("shut{which}"),
                false => format!("shut{which} from {pinned:.0}"),
            })
        };
        let of_host = state(&host, self.host_pin, &saved.shut_ports).unwrap_or(UNGUARDED.into());
        let of_followed =
            state(&followed, self.gate_pin, &saved.gated_ports).unwrap_or_else(|| {
                match self.other_pins {
                    0 => UNGUARDED.into(),
                    count => format!(
                        "shut in the {count} namespaces known before, and open in any other"
                    ),
                }
            });
        let ports = if followed.is_empty() || of_host == of_followed {
            format!("the ports were {of_host}")
        } else if host.is_empty() {
            format!("the ports were {of_followed}")
        } else {
            format!("the host's ports were {of_host}, and the followed ports were {of_followed}")
        };
        let Self { since, booted, .. } = self;
        match booted > since {
            true => format!(
                "no daemon ran from {since:.0} until now; the host booted at {booted:.0}, and after that {ports}"
            ),
            false => format!("no daemon ran from {since:.0} until now, and {ports}"),
        }
    }
}

const UNGUARDED: &str = "unguarded";

#[cfg(test)]
mod tests {
    use super::super::target::Selector;
    use super::*;

    #[test]
    fn only_what_a_pin_shows_is_claimed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let target = |port, selector| Target { port, selector, has_tls: false };
        let both = [target(80, Selector::Host), target(8000, Selector::Process("vllm".into()))];
        let saved = Saved { shut_ports: vec![80], gated_ports: vec![8000], ..Saved::default() };
        let ending = |booted, gate_pin: Option<i64>, other_pins, targets: &[Target]| {
            let gate_pin = gate_pin.map(at);
            let gap = Gap {
                since: at(20),
                booted: at(booted),
                host_pin: Some(at(10)),
                gate_pin,
                other_pins,
            };
            gap.describe(targets, &saved).split_once("until now").unwrap().1.to_owned()
        };
        assert_eq!(ending(0, Some(10), 1, &both), ", and the ports were shut");
        assert_eq!(
            ending(0, None, 2, &both[1..]),
            ", and the ports were shut in the 2 namespaces known before, and open in any other"
        );
        assert_eq!(
            ending(0, None, 0, &both),
            ", and the host's ports were shut, and the followed ports were unguarded"
        );
        assert_eq!(
            ending(30, Some(40), 0, &both[1..]),
            "; the host booted at 1970-01-01T00:00:30Z, and after that the ports were shut from 1970-01-01T00:00:40Z"
        );
        let added = [both[0].clone(), target(81, Selector::Host)];
        assert_eq!(ending(0, None, 0, &added), ", and the ports were shut only as far as [80]");
    }
}
