//! `streamguard audit summary`: what each rule has done, by caller.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::Options;

pub(super) fn run(state: &Path, options: &Options) -> Result<()> {
    let mut search = options.filter.search(state)?;
    let mut counts = BTreeMap::<_, u64>::new();
    let mut exchanges = 0;
    while let Some((_, record)) = search.next()? {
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

/// Lists each rule that had a say, with what it did and whether it only watched.
pub(super) fn effects(record: &Value) -> impl Iterator<Item = (&str, &'static str, bool)> {
    let findings = record["findings"].as_array().into_iter().flatten().map(|finding| {
        let action = match finding["action"].as_str() {
            Some("mask") => "masked",
            Some("pseudonymize") => "pseudonymized",
            Some("abort") => "refused",
            _ => "logged",
        };
        (finding["rule"].as_str().unwrap_or_default(), action, finding["monitor"] == true)
    });
    let is_finding = findings.clone().any(|(rule, ..)| record["rule"] == rule);
    // A request that is refused for its form has only a cause.
    let is_refused = record["outcome"] == "withheld" && record["status"].is_number();
    let has_dropped = record["refused_calls"][0]["dropped"] == true;
    let is_finding =
        is_finding || (has_dropped && record["rule"] == "tools" && record["cause"].is_null());
    let findings = findings.chain(has_dropped.then_some(("tools", "dropped", false)));
    let other = record["rule"]
        .as_str()
        .filter(|_| !is_finding)
        .or(record["cause"].as_str().filter(|_| is_refused && record["rule"].is_null()));
    findings.chain(other.map(|rule| {
        (rule, if record["outcome"] == "completed" { "answered" } else { "refused" }, false)
    }))
}
