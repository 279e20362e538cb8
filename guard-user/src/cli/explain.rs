//! `streamguard policy explain`: what applies to one request.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use guard_engine::{Offender, Question};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Format, SERVICE_POLICY};
use crate::daemon::Source;
use crate::plain;

#[derive(Args)]
pub(super) struct Options {
    /// The policy
    #[arg(long, value_name = "FILE", default_value = SERVICE_POLICY)]
    policy: Box<Path>,
    /// The request's API key
    #[arg(long)]
    key: Option<String>,
    /// The key's SHA-256 instead, which keeps the key out of the shell's history
    #[arg(long, value_name = "HASH", conflicts_with = "key", value_parser = key_hash)]
    key_sha256: Option<String>,
    /// The request's model
    #[arg(long)]
    model: Option<String>,
    /// The request's path
    #[arg(long, alias = "route", default_value = "/v1/chat/completions")]
    path: String,
    /// The port that the client dials
    #[arg(long)]
    port: Option<u16>,
    /// The client's address
    #[arg(long)]
    address: Option<IpAddr>,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let hash = |key| hex::encode(Sha256::digest(key));
    let mut question = Question::default();
    question.key_sha256 = options.key.as_ref().map(hash).or(options.key_sha256.clone());
    question.model.clone_from(&options.model);
    question.path = options.path.split('?').next().unwrap_or_default().to_owned();
    question.port = options.port;
    question.address = options.address;
    let answer = Source { policy: Some(options.policy.to_path_buf()) }.load()?.explain(&question);

    let mut out = io::stdout().lock();
    if options.format.json {
        return Ok(writeln!(out, "{}", plain::json(&answer.to_string()))?);
    }
    for (title, text) in lines(&answer) {
        writeln!(out, "{title:12}  {}", plain::text(&text))?;
    }
    Ok(())
}

fn key_hash(text: &str) -> Result<String, &'static str> {
    match text.parse() {
        Ok(Offender::Key(hash)) => Ok(hash),
        _ => Err("expected 64 hex digits, as `printf %s KEY | sha256sum` prints them"),
    }
}

fn lines(answer: &Value) -> Vec<(&'static str, String)> {
    let mut lines = vec![(
        "scope",
        answer["scope"].as_str().unwrap_or("none, so the top level applies").to_owned(),
    )];
    lines.extend(items(&answer["passed_over"]).map(|scope| {
        ("passed over", format!("{}, for its {}", words(&scope["scope"]), words(&scope["misfits"])))
    }));
    lines.extend(
        (answer["revoked"] == true).then(|| ("revoked", "this caller gets 403".to_owned())),
    );
    lines.extend(["mode", "contract"].map(|key| (key, words(&answer[key]))));
    for (title, key) in [("requests", "request_rules"), ("replies", "response_rules")] {
        let mut by_action = BTreeMap::<_, Vec<_>>::new();
        for rule in items(&answer[key]) {
            let would = if rule["monitor"] == true { "would " } else { "" };
            let message = rule["message"].as_str().map(|text| format!(" with {text:?}"));
            let action =
                format!("{would}{}{}", words(&rule["action"]), message.unwrap_or_default());
            by_action.entry(action).or_default().push(words(&rule["rule"]));
        }
        lines.extend(by_action.is_empty().then(|| (title, "no rules".to_owned())));
        lines.extend(
            by_action
                .iter()
                .map(|(action, rules)| (title, format!("{action}: {}", rules.join(", ")))),
        );
    }
    let settings = answer["tools"].as_object().into_iter().flatten();
    let settings = settings
        .filter(|(key, value)| !words(value).is_empty() || (*key == "allow" && value.is_array()));
    lines.extend(settings.map(|(key, value)| ("tools", format!("{key} = {value}"))));
    lines.extend(items(&answer["checks"]).map(|check| {
        let need = if check["required"] == true { "required" } else { "optional" };
        ("check", format!("{}, {need}", words(&check["name"])))
    }));
    let optional = [("flows", "flows"), ("message", "abort_message")]
        .map(|(title, key)| (title, words(&answer[key])));
    lines.extend(optional.into_iter().filter(|(_, text)| !text.is_empty()));
    lines.extend(
        (answer["enforce_json"] == true)
            .then(|| ("JSON", "must fit the request's schema".to_owned())),
    );
    lines.push((
        "limits",
        format!(
            "{} bytes a request, {} a reply",
            answer["request_bytes"], answer["response_bytes"]
        ),
    ));
    lines
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn words(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(words)).join(", "),
        other => other.to_string(),
    }
}
