//! Says what is known of the time in which no daemon ran.

use std::time::Duration;

use guard_engine::{Place, Protected};
use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};

use crate::kernel::{Namespace, Pins};

/// What a daemon finds at its start.
pub(super) struct Gap {
    /// The last daemon was seen alive then.
    since: Timestamp,
    booted: Timestamp,
    /// The host's steering was pinned then.
    host_pin: Option<Timestamp>,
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
        others.retain(|namespace| *namespace != host);
        others.sort();
        others.dedup();
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Self {
            since,
            booted: Timestamp::now() - uptime,
            host_pin: pinned(host),
            other_pins: others.len(),
        }
    }

    /// `shut_ports` are those that the host's pin was for.
    pub(super) fn describe(&self, entries: &[Protected], shut_ports: &[u16]) -> String {
        let (host, followed): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| entry.place == Place::Host);
        let covers_all = host.iter().all(|entry| shut_ports.contains(&entry.port));
        let which = if covers_all { String::new() } else { format!(", but only {shut_ports:?}") };
        let of_host = match self.host_pin {
            None => UNGUARDED.into(),
            Some(pinned) if pinned <= self.since => format!("shut{which}"),
            Some(pinned) => format!("shut from {pinned:.0}{which}"),
        };
        let of_followed = match self.other_pins {
            0 => UNGUARDED.into(),
            count => format!("shut in the {count} namespaces known before, and open in any other"),
        };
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
    use super::*;

    #[test]
    fn only_what_a_pin_shows_is_claimed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let [old, new, mut followed] = [80, 81, 8000].map(Protected::on_host);
        followed.place = Place::Process("vllm".into());
        let entries = [new, old, followed];
        let ending = |booted, pinned, other_pins, entries: &[Protected]| {
            let gap =
                Gap { since: at(20), booted: at(booted), host_pin: Some(at(pinned)), other_pins };
            gap.describe(entries, &[80]).split_once("until now").unwrap().1.to_owned()
        };
        assert_eq!(ending(0, 10, 0, &entries[1..2]), ", and the ports were shut");
        assert_eq!(ending(0, 10, 0, &entries[..2]), ", and the ports were shut, but only [80]");
        assert_eq!(
            ending(0, 10, 2, &entries[2..]),
            ", and the ports were shut in the 2 namespaces known before, and open in any other"
        );
        assert_eq!(
            ending(0, 10, 0, &entries[1..]),
            ", and the host's ports were shut, and the followed ports were unguarded"
        );
        assert_eq!(
            ending(30, 40, 0, &entries[1..2]),
            "; the host booted at 1970-01-01T00:00:30Z, and after that the ports were shut from 1970-01-01T00:00:40Z"
        );
    }
}
