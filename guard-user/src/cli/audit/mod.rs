//! `streamguard audit`: prints the audit log, or sums it up.

mod reader;
mod verify;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use serde_json::{Value, json};

use self::reader::Reader;
use super::{Format, table};

#[derive(Args)]
pub(super) struct Options {
    #[command(subcommand)]
    task: Option<Task>,
    /// Go on printing new records
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Task {
    /// Count what was, or in monitor mode would have been, masked or refused, by rule and caller
    Summary,
    /// Check the hash chain
    Verify {
        /// A record's hash from elsewhere, such as the SIEM, which must be in the chain
        #[arg(long, value_name = "HASH")]
        anchor: Option<String>,
    },
}

#[derive(Args)]
struct Filter {
    /// Only the record that a client's X-Streamguard-Id header names, or the start of that
    #[arg(long, global = true)]
    id: Option<String>,
    /// Only those in which this rule matched
    #[arg(long, global = true, value_name = "NAME")]
    rule: Option<String>,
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

pub(super) fn run(state: &Path, options: &Options) -> Result<ExitCode> {
    match &options.task {
        Some(Task::Verify { anchor }) => {
            return verify::run(state, anchor.as_deref(), options.format);
        }
        Some(Task::Summary) => summarize(state, options)?,
        None => print(state, options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(state: &Path, options: &Options) -> Result<()> {
    let mut reader = Reader::open(state)?;
    let mut out = io::stdout().lock();
    let mut is_found = false;
    let widths = COLUMNS.map(|(.., width)| width);
    if !options.format.json {
        writeln!(out, "{}", table::line(&COLUMNS.map(|(title, ..)| title.to_owned()), widths))?;
    }
    loop {
        while let Some((line, record)) = options.filter.next(&mut reader)? {
            is_found = true;
            let cell = |paths: &str| match paths.split(' ').find_map(|path| record.pointer(path)) {
                Some(Value::Number(uid)) => format!("user {uid}"),
                value => crate::plain::text(value.and_then(Value::as_str).unwrap_or_default()),
            };
            if options.format.json {
                out.write_all(&line)?;
            } else {
                let cells = COLUMNS.map(|(_, paths, _)| cell(paths));
                writeln!(out, "{}", table::line(&cells, widths))?;
            }
        }
        if !options.follow {
            ensure!(is_found || options.filter.id.is_none(), "no record has that id");
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

fn summarize(state: &Path, options: &Options) -> Result<()> {
    let mut reader = Reader::open(state)?;
    let mut counts = BTreeMap::<_, u64>::new();
    let mut exchanges = 0;
    while let Some((_, record)) = options.filter.next(&mut reader)? {
        exchanges += u64::from(record["outcome"].is_string());
        let caller = record["caller"]["key_sha256"]
            .as_str()
            .map(|key| key.chars().take(12).collect::<String>());
        let caller =
            caller.unwrap_or(record["caller"]["address"].as_str().unwrap_or_default().to_owned());
        for (rule, action, is_monitored) in effects(&record).filter(|(rule, ..)| {
            options.filter.rule.as_deref().is_none_or(|wanted| wanted == *rule)
        }) {
            *counts
                .entry((
                    rule.to_owned(),
                    action,
                    is_monitored || record["mode"] == "monitor",
                    caller.clone(),
                ))
                .or_default() += 1;
        }
    }
    let mut rows: Vec<_> = counts.into_iter().collect();
    rows.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let row = |((rule, action, monitor, caller), count)| json!({"rule": rule, "action": action, "monitor": monitor, "caller": caller, "count": count});
    let rows: Vec<_> = rows.into_iter().map(row).collect();
    options.format.list(&rows, ["COUNT", "RULE", "ACTION", "CALLER"], |row| {
        let [rule, action, caller] = ["rule", "action", "caller"]
            .map(|key| row[key].as_str().unwrap_or_default().to_owned());
        [
            row["count"].to_string(),
            rule,
            if row["monitor"] == true { format!("would be {action}") } else { action },
            caller,
        ]
    })?;
    if !options.format.json {
        writeln!(io::stdout(), "in {exchanges} exchanges")?;
    }
    Ok(())
}

/// Each rule that had a say, with what it did and whether it only watched.
fn effects(record: &Value) -> impl Iterator<Item = (&str, &'static str, bool)> {
    let findings = record["findings"].as_array().into_iter().flatten().map(|finding| {
        let action = match finding["action"].as_str() {
            Some("mask") => "masked",
            Some("abort") => "refused",
            _ => "logged",
        };
        (finding["rule"].as_str().unwrap_or_default(), action, finding["monitor"] == true)
    });
    let is_finding = findings.clone().any(|(rule, ..)| record["rule"] == rule);
    // A request that is refused for its form has only a cause.
    let is_refused = record["outcome"] == "withheld" && record["status"].is_number();
    let other = record["rule"]
        .as_str()
        .filter(|_| !is_finding)
        .or(record["cause"].as_str().filter(|_| is_refused && record["rule"].is_null()));
    findings.chain(other.map(|rule| {
        (rule, if record["outcome"] == "completed" { "answered" } else { "refused" }, false)
    }))
}

impl Filter {
    fn next(&self, reader: &mut Reader) -> Result<Option<(Vec<u8>, Value)>> {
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

/// A title, where the value lies in a record or else in an event, and a width.
const COLUMNS: [(&str, &str, usize); 9] = [
    ("TIME", "/time", 24),
    ("ID", "/id", 32),
    ("MODE", "/mode", 7),
    ("OUTCOME", "/outcome /event", 19),
    ("CALLER", "/caller/address /operator/uid", 15),
    ("ROUTE", "/route", 20),
    ("MODEL", "/model", 12),
    ("RULE", "/rule", 12),
    ("CAUSE", "/cause /detail", 0),
];
