//! Chooses the records that `streamguard audit` shows.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use clap::Args;
use jiff::{Timestamp, ZonedDateTime};
use memchr::memmem::Finder;
use serde_json::Value;

use super::reader::Reader;
use super::summary::effects;
use super::times::{self, Moment};
use crate::daemon::pseudonym_key;
use crate::plain;

#[derive(Args, Default)]
pub(super) struct Filter {
    /// Only the record that a client's X-Streamguard-Id header names, or the start of that
    #[arg(long, global = true)]
    id: Option<String>,
    /// Only those in which this rule matched
    #[arg(long, global = true, value_name = "NAME")]
    pub(super) rule: Option<String>,
    /// Only this address, or the start of this key's SHA-256
    #[arg(long, global = true)]
    caller: Option<String>,
    /// Only this outcome; `event` is what the daemon and operators have done
    #[arg(long, global = true, value_parser = ["completed", "withheld", "partially_delivered", "unresolved", "event"])]
    outcome: Option<String>,
    /// Only those whose request had this X-Request-Id, or this trace id in its traceparent
    #[arg(long, global = true, alias = "trace-id", value_name = "ID")]
    request_id: Option<String>,
    /// Only those whose request had this `user`; a record's user_hash will do too
    #[arg(long, global = true)]
    user: Option<String>,
    /// Only those of this scope
    #[arg(long, global = true, value_name = "NAME")]
    scope: Option<String>,
    /// Only since a local time such as 14:02, a time such as 2026-01-31T08:00Z, or the last 15m, 2h or 7d
    #[arg(long, global = true, value_name = "TIME", value_parser = Moment::parse)]
    since: Option<Moment>,
    /// Only up to and including such a time
    #[arg(long, global = true, value_name = "TIME", value_parser = Moment::parse)]
    until: Option<Moment>,
}

/// The records that a filter lets through, in order.
pub(super) struct Search<'a> {
    filter: &'a Filter,
    reader: Reader,
    pub(super) period: Range<Timestamp>,
    user_hash: Option<String>,
    /// Parsing takes far longer than reading, so only a line that has one of each group is parsed.
    needles: Vec<Vec<Finder<'static>>>,
}

impl Filter {
    pub(super) fn search(&self, state: &Path) -> Result<Search<'_>> {
        let reader = Reader::open(state)?;
        let period = times::period(self.since, self.until, &ZonedDateTime::now());
        ensure!(period.start <= period.end, "--until lies before --since");
        let user_hash = self.user.as_ref().map(|user| user_hash(user, state)).transpose()?;
        let caller = self.caller.as_ref().map(|caller| caller.to_lowercase());
        // A record does not spell this out for a call that was dropped.
        let rule = self.rule.clone().filter(|rule| rule != "tools");
        let wanted = [&self.id, &rule, &caller, &self.outcome, &self.request_id, &self.scope];
        let needle = |text: &String| {
            let json = plain::json(&Value::from(text.as_str()).to_string());
            Finder::new(&json[1..json.len() - 1]).into_owned()
        };
        let mut needles: Vec<_> = wanted.into_iter().flatten().map(|it| vec![needle(it)]).collect();
        if let Some(hashed) = &user_hash {
            // What looks like a hash may be one, or a user's name.
            let typed = self.user.iter().filter(|user| is_hash(user));
            needles.push(typed.chain([hashed]).map(needle).collect());
        }
        Ok(Search { filter: self, reader, period, user_hash, needles })
    }

    /// Gives the filter for what the daemon and operators have done in the same period.
    pub(super) fn events_alone(&self) -> Self {
        Self {
            outcome: Some("event".into()),
            since: self.since,
            until: self.until,
            ..Self::default()
        }
    }

    /// Whether it leaves out any record of its period.
    pub(super) fn narrows(&self) -> bool {
        let Self { id, rule, caller, outcome, request_id, user, scope, .. } = self;
        [id, rule, caller, outcome, request_id, user, scope].iter().any(|it| it.is_some())
    }

    /// Whether it names one exchange, so that finding none is an error.
    pub(super) fn names_one(&self) -> bool {
        self.id.is_some() || self.request_id.is_some()
    }
}

impl Search<'_> {
    pub(super) fn next(&mut self) -> Result<Option<(Vec<u8>, Value)>> {
        let has_period = self.period != (Timestamp::MIN..Timestamp::MAX);
        while let Some(line) = self.reader.next()? {
            let is_in_line = |needle: &Finder<'_>| needle.find(line).is_some();
            if !self.needles.iter().all(|group| group.iter().any(is_in_line))
                || (has_period && overlaps(line, &self.period) == Some(false))
            {
                continue;
            }
            let line = line.to_vec();
            match serde_json::from_slice(&line) {
                Ok(record) if self.wants(&record) => return Ok(Some((line, record))),
                Ok(_) => {}
                Err(_) => eprintln!("streamguard: {} is not a whole record", self.reader.place()),
            }
        }
        Ok(None)
    }

    fn wants(&self, record: &Value) -> bool {
        let Filter { id, rule, caller, outcome, request_id, user, scope, .. } = self.filter;
        let starts =
            |field: &Value, start: &str| field.as_str().is_some_and(|text| text.starts_with(start));
        let is = |key: &str, wanted: &Option<String>| {
            wanted.as_ref().is_none_or(|it| record[key] == **it)
        };
        id.as_ref().is_none_or(|id| starts(&record["id"], id))
            && rule.as_ref().is_none_or(|rule| effects(record).any(|(name, ..)| name == rule))
            && caller.as_ref().is_none_or(|wanted| {
                record["caller"]["address"] == **wanted
                    || starts(&record["caller"]["key_sha256"], &wanted.to_lowercase())
            })
            && outcome
                .as_ref()
                .is_none_or(|wanted| record["outcome"].as_str().unwrap_or("event") == wanted)
            && (is("request_id", request_id) || is("trace_id", request_id))
            && (is("user_hash", &self.user_hash) || is("user_hash", user))
            && is("scope", scope)
    }
}

fn user_hash(user: &str, state: &Path) -> Result<String> {
    match pseudonym_key::read_existing(state) {
        Ok(key) => Ok(guard_engine::user_hash(key.as_bytes(), user)),
        Err(_) if is_hash(user) => Ok(user.to_owned()),
        Err(error) => Err(error.context("--user needs the daemon's key, which root can read")),
    }
}

fn is_hash(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Whether an exchange was open at any time in the period. A quote within a string is escaped, so
/// no client's text can pass for these keys.
fn overlaps(line: &[u8], period: &Range<Timestamp>) -> Option<bool> {
    static KEYS: LazyLock<[Finder<'_>; 2]> =
        LazyLock::new(|| [r#""time":""#, r#""end":"#].map(Finder::new));
    let value = |key: &Finder<'_>| {
        let rest = &line[key.find(line)? + key.needle().len()..];
        str::from_utf8(&rest[..memchr::memchr3(b'"', b',', b'}', rest)?]).ok()
    };
    let began: Timestamp = value(&KEYS[0])?.parse().ok()?;
    let lasted =
        || value(&KEYS[1]).and_then(|milliseconds| milliseconds.parse().ok()).unwrap_or(0.0);
    Some(
        began < period.end
            && (began >= period.start
                || began.as_millisecond() as f64 + lasted()
                    >= period.start.as_millisecond() as f64 + 1.0),
    )
}
