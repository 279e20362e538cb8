//! `streamguard policy test`: example conversations, and what a policy should make of them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use guard_engine::check::EntityKind;
use guard_engine::trial::{Outcome, Trial, TurnReport};
use guard_engine::{Policy, text};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::daemon::Source;
use crate::plain;

#[derive(Args)]
pub(super) struct Options {
    /// Conversations in TOML, with the outcome of each turn
    #[arg(required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    policy: Source,
    /// Print one JSON object for each turn
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    conversation: Vec<Conversation>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Conversation {
    name: String,
    scope: Option<String>,
    system: Option<String>,
    #[serde(default)]
    session: Map<String, Value>,
    #[serde(default)]
    tools: Map<String, Value>,
    #[serde(default)]
    entities: BTreeMap<String, Vec<String>>,
    turns: Vec<Turn>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Turn {
    user: Option<String>,
    intent: Option<String>,
    #[serde(default, rename = "unsafe")]
    is_unsafe: bool,
    reply: Option<String>,
    tool: Option<String>,
    #[serde(default)]
    arguments: Map<String, Value>,
    expect: Outcome,
    masked: Option<Value>,
    says: Option<String>,
    flow: Option<String>,
    rule: Option<String>,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let policy = options.policy.load()?;
    let mut out = io::stdout().lock();
    let mut all = 0;
    let mut failed = 0;
    for path in &options.files {
        for conversation in read(path).with_context(|| path.display().to_string())? {
            let name = &conversation.name;
            let mut trial = conversation
                .begin(&policy)
                .with_context(|| format!("{}: {name}", path.display()))?;
            for (number, turn) in (1..).zip(&conversation.turns) {
                let place = format!("{name}, turn {number}");
                let report = turn
                    .play(&mut trial, number)
                    .with_context(|| format!("{}: {place}", path.display()))?;
                let complaint = turn.complaint(&report);
                all += 1;
                failed += usize::from(complaint.is_some());
                let line = match (options.json, complaint) {
                    (true, complaint) => {
                        row(name, number, complaint.is_none(), &report).to_string()
                    }
                    (false, None) => format!("ok    {place}: {}", turn.describe(&report)),
                    (false, Some(expected)) => {
                        format!("FAIL  {place}: {}; expected {expected}", turn.describe(&report))
                    }
                };
                writeln!(out, "{}", plain::json(&line))?;
            }
        }
    }
    ensure!(all > 0, "the files have no turns");
    if !options.json {
        writeln!(out, "{all} turns, {failed} failed")?;
    }
    Ok(super::verdict(failed == 0))
}

fn read(path: &Path) -> Result<Vec<Conversation>> {
    Ok(toml::from_str::<File>(&text::decode(&fs::read(path)?)?)?.conversation)
}

fn row(conversation: &str, turn: usize, is_ok: bool, report: &TurnReport) -> Value {
    json!({
        "conversation": conversation, "turn": turn, "ok": is_ok, "outcome": report.outcome,
        "flow": report.flow, "says": report.says, "escalations": report.escalations,
        "error": report.cause.as_ref().filter(|_| report.outcome == Outcome::Error),
        "cause": report.cause, "rules": report.rules, "masked": report.received,
    })
}

impl Conversation {
    fn begin(&self, policy: &Policy) -> Result<Trial> {
        let mut trial = Trial::new(policy, self.scope.as_deref(), self.session.clone())?;
        if let Some(text) = &self.system {
            trial.set_system_prompt(text);
        }
        for (name, schema) in &self.tools {
            trial.declare_tool(name, schema.clone());
        }
        for (name, texts) in &self.entities {
            let kind = EntityKind::named(name).with_context(|| {
                format!("`entities` has name, address, place and organization, but not {name:?}")
            })?;
            texts.iter().for_each(|text| trial.add_entity(kind, text));
        }
        Ok(trial)
    }
}

impl Turn {
    fn play(&self, trial: &mut Trial, number: usize) -> Result<TurnReport> {
        Ok(match (&self.user, &self.reply, &self.tool) {
            (Some(text), None, None) => trial.user(text, self.intent.as_deref(), self.is_unsafe),
            (None, ..) if number == 1 => bail!("a conversation begins with `user`"),
            (None, Some(text), None) => trial.reply(text, self.is_unsafe),
            (None, None, Some(name)) => trial.call(name, &self.sent(), self.is_unsafe),
            _ => bail!("a turn has one of `user`, `reply` and `tool`"),
        })
    }

    fn sent(&self) -> Value {
        let text = self.user.as_deref().or(self.reply.as_deref());
        text.map_or_else(|| self.arguments.clone().into(), Value::from)
    }

    /// Returns what was expected, if it did not happen.
    fn complaint(&self, report: &TurnReport) -> Option<String> {
        let masked = self.masked.as_ref().filter(|masked| **masked != report.received);
        let says = self.says.as_ref().filter(|says| **says != report.says);
        let flow = self.flow.as_ref().filter(|flow| report.flow.as_ref() != Some(flow));
        let rule = self.rule.as_ref().filter(|rule| !report.rules.contains(rule));
        (report.outcome != self.expect)
            .then(|| word(self.expect))
            .or(masked.map(Value::to_string))
            .or(says.map(|says| format!("{says:?}")))
            .or(flow.or(rule).map(|name| format!("`{name}`")))
    }

    fn describe(&self, report: &TurnReport) -> String {
        let TurnReport { outcome, received, says, flow, rules, escalations, cause, .. } = report;
        let is_masked = !received.is_null() && *received != self.sent();
        let notes = [
            Some(word(*outcome)),
            is_masked.then(|| format!(" as {received}")),
            flow.as_ref().map(|flow| format!(" by `{flow}`")),
            (!rules.is_empty()).then(|| format!(" ({})", rules.join(", "))),
            (!says.is_empty()).then(|| format!(": {says:?}")),
            cause.as_ref().filter(|_| says.is_empty()).map(|cause| format!(": {cause}")),
            (!escalations.is_empty()).then(|| format!("; escalated {escalations:?}")),
        ];
        notes.into_iter().flatten().collect()
    }
}

fn word(outcome: Outcome) -> String {
    format!("{outcome:?}").to_lowercase()
}
