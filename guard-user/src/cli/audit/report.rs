//! `streamguard audit report`: one HTML page that needs nothing else.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::summary::effects;
use super::{Options, verify};
use crate::plain;

/// How many there were in each hour, by the hour's number since 1970.
type Trend = BTreeMap<i64, u64>;

#[derive(Default)]
struct Totals {
    by_outcome: [Trend; 4],
    by_scope: BTreeMap<String, ScopeTotals>,
    /// A key is a rule, what it did, and a scope.
    by_rule: BTreeMap<[String; 3], Trend>,
    monitored: u64,
    unknown_streams: u64,
    unchecked: u64,
    gaps: Vec<Value>,
}

#[derive(Default)]
struct ScopeTotals {
    trend: Trend,
    outcomes: [u64; 4],
    with_findings: u64,
    monitored: u64,
}

/// The columns of every chart.
struct Axis {
    first_hour: i64,
    hours_a_column: i64,
    columns: usize,
}

pub(super) fn run(state: &Path, options: &Options, output: Option<&Path>) -> Result<()> {
    let mut search = options.filter.search(state)?;
    let mut totals = Totals::default();
    while let Some((_, record)) = search.next()? {
        totals.add(&record);
    }
    // A gap concerns every scope and caller, whichever the report is about.
    let filter = options.filter.events_alone();
    let mut events = filter.search(state)?;
    while let Some((_, event)) = events.next()? {
        totals.add_event(&event);
    }

    let now = Timestamp::now();
    let hours = || totals.by_outcome.iter().flat_map(Trend::keys).copied();
    let period = &search.period;
    let start = Some(hour_of(period.start)).filter(|_| period.start > Timestamp::UNIX_EPOCH);
    let end = hour_of(period.end.min(now));
    let axis = Axis::new(hours().chain(start).min().unwrap_or(end), hours().fold(end, i64::max));
    let mut page = totals.describe(&axis);
    page["chain"] = serde_json::to_value(verify::check(state, None)?)?;
    page["made"] = format!("{now:.0}").into();
    page["filtered"] = options.filter.narrows().into();
    page["since"] = start.map(|_| format!("{:.0}", period.start)).into();
    page["until"] = format!("{:.0}", period.end.min(now)).into();

    let text = match options.format.json {
        true => plain::json(&page.to_string()),
        // The name's ending has every value escaped.
        false => minijinja::Environment::new().render_named_str(
            "report.html",
            TEMPLATE,
            minijinja::value::Serde(&page),
        )?,
    };
    match output {
        Some(path) => std::fs::write(path, text).with_context(|| path.display().to_string()),
        None => Ok(writeln!(io::stdout(), "{text}")?),
    }
}

impl Totals {
    fn add(&mut self, record: &Value) {
        let outcome = OUTCOMES.iter().position(|outcome| record["outcome"] == *outcome);
        let time = record["time"].as_str().and_then(|time| time.parse().ok());
        let (Some(outcome), Some(hour)) = (outcome, time.map(hour_of)) else { return };
        let is_monitored = record["mode"] == "monitor";
        let name = plain::text(record["scope"].as_str().unwrap_or("(top level)"));
        *self.by_outcome[outcome].entry(hour).or_default() += 1;
        self.monitored += u64::from(is_monitored);
        self.unknown_streams += u64::from(record["unknown_stream"] == true);
        let mut checks = record["checks"].as_array().into_iter().flatten();
        self.unchecked += u64::from(checks.any(|check| check["result"] == "unchecked"));
        for (rule, action, only_watched) in effects(record) {
            let would = if only_watched || is_monitored { "would be " } else { "" };
            let key = [plain::text(rule), format!("{would}{action}"), name.clone()];
            *self.by_rule.entry(key).or_default().entry(hour).or_default() += 1;
        }
        let scope = self.by_scope.entry(name).or_default();
        *scope.trend.entry(hour).or_default() += 1;
        scope.outcomes[outcome] += 1;
        scope.with_findings += u64::from(effects(record).next().is_some());
        scope.monitored += u64::from(is_monitored);
    }

    fn add_event(&mut self, event: &Value) {
        if let Some((_, meaning)) = GAPS.iter().find(|(name, _)| event["event"] == *name) {
            let detail = plain::text(event["detail"].as_str().unwrap_or_default());
            self.gaps.push(json!({"time": event["time"], "meaning": meaning, "detail": detail}));
        }
    }

    fn describe(&self, axis: &Axis) -> Value {
        let total = |trend: &Trend| trend.values().sum::<u64>();
        let outcomes = OUTCOMES.iter().zip(&self.by_outcome).map(|(name, trend)| {
            json!({"name": name, "count": total(trend), "trend": axis.spread(trend)})
        });
        let scopes = self.by_scope.iter().map(|(name, scope)| {
            json!({
                "name": name, "count": total(&scope.trend), "outcomes": scope.outcomes, "monitored": scope.monitored,
                "with_findings": scope.with_findings, "trend": axis.spread(&scope.trend),
            })
        });
        let mut rules = Vec::from_iter(&self.by_rule);
        rules.sort_by_key(|(_, trend)| Reverse(total(trend)));
        let shown = rules.iter().take(MAX_ROWS).map(|([name, action, scope], trend)| {
            json!({"name": name, "action": action, "scope": scope, "count": total(trend), "trend": axis.spread(trend)})
        });
        json!({
            "exchanges": self.by_outcome.iter().map(total).sum::<u64>(),
            "columns": axis.labels(), "hours_a_column": axis.hours_a_column,
            "outcomes": Vec::from_iter(outcomes), "scopes": Vec::from_iter(scopes),
            "rules": Vec::from_iter(shown), "more_rules": rules.len().saturating_sub(MAX_ROWS),
            "monitored": self.monitored, "unknown_streams": self.unknown_streams, "unchecked": self.unchecked,
            "gaps": Vec::from_iter(self.gaps.iter().rev().take(MAX_ROWS)), "gap_count": self.gaps.len(),
        })
    }
}

impl Axis {
    fn new(first: i64, last: i64) -> Self {
        let hours = (last - first).max(0) + 1;
        let days = 24 * (hours / (24 * MAX_COLUMNS) + 1);
        let hours_a_column =
            [1, 6].into_iter().find(|step| hours <= step * MAX_COLUMNS).unwrap_or(days);
        let first_hour = first - first.rem_euclid(hours_a_column);
        let columns = ((last - first_hour).max(0) / hours_a_column + 1) as usize;
        Self { first_hour, hours_a_column, columns }
    }

    fn spread(&self, trend: &Trend) -> Vec<u64> {
        let mut counts = vec![0; self.columns];
        for (hour, count) in trend {
            counts[((hour - self.first_hour) / self.hours_a_column) as usize] += count;
        }
        counts
    }

    fn labels(&self) -> Vec<String> {
        let label = |column| {
            let hour = self.first_hour + column as i64 * self.hours_a_column;
            Timestamp::from_second(hour * 3600).unwrap_or_default().strftime("%F %R").to_string()
        };
        (0..self.columns).map(label).collect()
    }
}

fn hour_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(3600)
}

const TEMPLATE: &str = include_str!("report.html");
const OUTCOMES: [&str; 4] = ["completed", "partially_delivered", "withheld", "unresolved"];
/// The events that tell of traffic which was not guarded, or not recorded.
const GAPS: [(&str, &str); 6] = [
    ("gap", "No daemon ran"),
    ("detach", "An operator opened the ports"),
    ("predating", "Connections were older than the guard"),
    ("lost", "Records were not written"),
    ("unsent", "Records did not reach syslog"),
    ("panic", "A bug ended a connection"),
];
const MAX_COLUMNS: i64 = 60;
const MAX_ROWS: usize = 100;
