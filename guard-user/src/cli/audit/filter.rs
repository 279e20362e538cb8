//! Chooses the records that `streamguard audit` shows.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use serde_json::Value;

use super::reader::Reader;
use super::summary::effects;
use crate::cli::table;

#[derive(Args)]
pub(super) struct Filter {
    /// Only the record that a client's X-Streamguard-Id header names, or the start of that
    #[arg(long, global = true)]
    pub(super) id: Option<String>,
    /// Only those in which this rule matched
    #[arg(long, global = true, value_name = "NAME")]
    pub(super) rule: Option<String>,
    /// Only this address, or the start of this key's SHA-256
    #[arg(long, global = true)]
    caller: Option<String>,
    /// Only this outcome; `event` is what the daemon and operators have done
    #[arg(long, global = true, value_parser = ["completed", "withheld", "partially_delivered", "unresolved", "event"])]
    outcome: Option<String>,
    /// Only since a time such as 2026-01-31T08:00Z, or the last 15m, 2h or 7d
    #[arg(long, global = true, value_name = "TIME", value_parser = since)]
    since: Option<Timestamp>,
}

impl Filter {
    pub(super) fn next(&self, reader: &mut Reader) -> Result<Option<(Vec<u8>, Value)>> {
        while let Some(line) = reader.next()? {
            match serde_json::from_slice(&line) {
                Ok(record) if self.wants(&record) => return Ok(Some((line, record))),
                Ok(_) => {}
                Err(_) => eprintln!("streamguard: {} is not a whole record", reader.place()),
            }
        }
        Ok(None)
    }

    fn wants(&self, record: &Value) -> bool {
        let starts =
            |field: &Value, start: &str| field.as_str().is_some_and(|text| text.starts_with(start));
        let caller = &record["caller"];
        let time = || record["time"].as_str()?.parse::<Timestamp>().ok();
        self.id.as_ref().is_none_or(|id| starts(&record["id"], id))
            && self.rule.as_ref().is_none_or(|rule| effects(record).any(|(name, ..)| name == rule))
            && self.caller.as_ref().is_none_or(|wanted| {
                caller["address"] == **wanted
                    || starts(&caller["key_sha256"], &wanted.to_lowercase())
            })
            && self
                .outcome
                .as_ref()
                .is_none_or(|wanted| record["outcome"].as_str().unwrap_or("event") == wanted)
            && self.since.is_none_or(|since| time() >= Some(since))
    }
}

fn since(text: &str) -> Result<Timestamp, &'static str> {
    let ago = table::seconds(text)
        .ok()
        .and_then(|seconds| Timestamp::now().checked_sub(Duration::from_secs(seconds)).ok());
    ago.or(text.parse().ok())
        .or(format!("{text}T00:00Z").parse().ok())
        .ok_or("expected a time such as 2026-01-31T08:00Z, 15m, 2h or 7d")
}
