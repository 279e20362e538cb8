//! The times that `--since` and `--until` take.

use std::ops::Range;

use jiff::civil::{Date, DateTime, Time};
use jiff::{SignedDuration, Timestamp, ToSpan, ZonedDateTime};

use crate::cli::table;

/// A time as it was typed. It lasts for as long as its last unit, so `14:02` is a whole minute.
#[derive(Clone, Copy)]
pub(super) enum Moment {
    At(Timestamp, SignedDuration),
    /// This is the local time of a day that was left out.
    Clock(Time, SignedDuration),
}

impl Moment {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str =
            "expected a time such as 14:02, 2026-01-31, 2026-01-31T08:00Z, 15m, 2h or 7d";
        let text = text.trim();
        let now = ZonedDateTime::now();
        if let Ok(seconds) = table::seconds(text) {
            let then = now.timestamp().checked_sub(SignedDuration::from_secs(seconds as i64));
            return Ok(Self::At(then.unwrap_or(Timestamp::MIN), SignedDuration::ZERO));
        }
        let Some((_, rest)) = text.split_once(':') else {
            let day =
                text.parse::<Date>().ok().and_then(|day| day.in_tz("UTC").ok()).ok_or(EXPECTED)?;
            return Ok(Self::At(day.timestamp(), SignedDuration::from_hours(24)));
        };
        let lasts = match (rest.get(2..3), rest.get(5..6)) {
            (Some(":"), Some(".")) => SignedDuration::from_millis(1),
            (Some(":"), _) => SignedDuration::from_secs(1),
            _ => SignedDuration::from_mins(1),
        };
        let local = || {
            Some(
                text.parse::<DateTime>()
                    .ok()?
                    .to_zoned_datetime(now.time_zone().clone())
                    .ok()?
                    .timestamp(),
            )
        };
        if let Some(at) = text.parse().ok().or_else(local) {
            return Ok(Self::At(at, lasts));
        }
        // The library would ignore an offset.
        let is_bare = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b':' | b'.'));
        let time = text.parse().or_else(|_| format!("0{text}").parse()).ok().filter(|_| is_bare);
        Ok(Self::Clock(time.ok_or(EXPECTED)?, lasts))
    }
}

/// A time of day is the latest that has come. After another one, it is the first that follows.
pub(super) fn period(
    since: Option<Moment>,
    until: Option<Moment>,
    now: &ZonedDateTime,
) -> Range<Timestamp> {
    let on_day_of =
        |day: &ZonedDateTime, time| day.with().time(time).build().unwrap_or_else(|_| day.clone());
    let latest = |time| {
        let today = on_day_of(now, time);
        if today > *now { today.saturating_sub(1.day()) } else { today }
    };
    let start = match since {
        Some(Moment::At(at, _)) => at,
        Some(Moment::Clock(time, _)) => latest(time).timestamp(),
        None => Timestamp::MIN,
    };
    let (last, lasts) = match (since, until) {
        (_, None) => (Timestamp::MAX, SignedDuration::ZERO),
        (_, Some(Moment::At(at, lasts))) => (at, lasts),
        (Some(Moment::Clock(first, _)), Some(Moment::Clock(time, lasts))) => {
            let days = i64::from(time.duration_until(first) >= lasts).days();
            (on_day_of(&latest(first), time).saturating_add(days).timestamp(), lasts)
        }
        (_, Some(Moment::Clock(time, lasts))) => (latest(time).timestamp(), lasts),
    };
    start..last.checked_add(lasts).unwrap_or(last)
}

#[cfg(test)]
mod tests {
    use jiff::tz::{self, TimeZone};

    use super::*;

    #[test]
    fn a_time_of_day_is_local_and_lasts_for_its_last_unit() {
        let now = "2026-01-31T13:03:30Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(TimeZone::fixed(tz::offset(1)));
        for (since, until, expected) in [
            ("14:02", "14:02", "31 13:02:00 to 31 13:03:00"),
            ("14:02", "14:05:10", "31 13:02:00 to 31 13:05:11"),
            ("14:02:30", "14:02", "31 13:02:30 to 31 13:03:00"),
            ("23:50", "0:10", "30 22:50:00 to 30 23:11:00"),
            ("2026-01-29", "2026-01-29", "29 00:00:00 to 30 00:00:00"),
            ("2026-01-29T08:00+02:00", "9:00", "29 06:00:00 to 31 08:01:00"),
        ] {
            let [since, until] = [since, until].map(|text| Moment::parse(text).ok());
            let Range { start, end } = period(since, until, &now);
            assert_eq!(
                format!("{} to {}", start.strftime("%d %T"), end.strftime("%d %T")),
                expected
            );
        }
        assert!(["25:00", "14:02+01:00", "yesterday"].iter().all(|it| Moment::parse(it).is_err()));
    }
}
