//! `streamguard policy test`: example conversations, and what flows should make of them.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use guard_engine::{Reaction, Rehearsal, text};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::daemon::Source;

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
    #[serde(default)]
    session: Map<String, Value>,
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
    says: Option<String>,
    flow: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Answered,
    Refused,
    Error,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let policy = options.policy.load()?;
    let mut out = io::stdout().lock();
    let mut all = 0;
    let mut failed = 0;
    for path in &options.files {
        for Conversation { name, session, turns } in
            read(path).with_context(|| path.display().to_string())?
        {
            let mut rehearsal = Rehearsal::new(&policy, session)
                .context("there are no flows; pass a --policy with [flows]")?;
            for (number, turn) in (1..).zip(&turns) {
                let place = format!("{name}, turn {number}");
                let reaction = turn
                    .play(&mut rehearsal, number)
                    .with_context(|| format!("{}: {place}", path.display()))?;
                let outcome = Outcome::of(&reaction);
                let says = reaction.said.join("\n");
                let complaint = turn.complaint(outcome, &says, &reaction);
                all += 1;
                failed += usize::from(complaint.is_some());
                if options.json {
                    let Reaction { flow, escalations, error, .. } = reaction;
                    let row = json!({
                        "conversation": name, "turn": number, "ok": complaint.is_none(), "outcome": outcome,
                        "flow": flow, "says": says, "escalations": escalations, "error": error,
                    });
                    writeln!(out, "{row}")?;
                    continue;
                }
                let notes = [
                    reaction.flow.map(|flow| format!(" by `{flow}`")),
                    (!says.is_empty()).then(|| format!(": {says:?}")),
                    reaction.error.map(|error| format!(": {error}")),
                    (!reaction.escalations.is_empty())
                        .then(|| format!("; escalated {:?}", reaction.escalations)),
                    complaint.as_ref().map(|expected| format!("; expected {expected}")),
                ];
                let mark = if complaint.is_some() { "FAIL" } else { "ok" };
                let notes = notes.into_iter().flatten();
                writeln!(
                    out,
                    "{mark:4}  {place}: {}{}",
                    outcome.word(),
                    notes.collect::<String>()
                )?;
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

impl Turn {
    fn play(&self, rehearsal: &mut Rehearsal, number: usize) -> Result<Reaction> {
        Ok(match (&self.user, &self.reply, &self.tool) {
            (Some(text), None, None) => {
                rehearsal.user(text, self.intent.as_deref(), self.is_unsafe)
            }
            (None, ..) if number == 1 => bail!("a conversation begins with `user`"),
            (None, Some(text), None) => rehearsal.reply(text),
            (None, None, Some(name)) => rehearsal.call(name, self.arguments.clone().into()),
            _ => bail!("a turn has one of `user`, `reply` and `tool`"),
        })
    }

    /// Returns what was expected, if it did not happen.
    fn complaint(&self, outcome: Outcome, says: &str, reaction: &Reaction) -> Option<String> {
        let wrong_flow = self.flow.as_ref().filter(|flow| reaction.flow.as_ref() != Some(flow));
        (outcome != self.expect)
            .then(|| self.expect.word())
            .or(self
                .says
                .as_ref()
                .filter(|expected| *expected != says)
                .map(|expected| format!("{expected:?}")))
            .or(wrong_flow.map(|flow| format!("`{flow}`")))
    }
}

impl Outcome {
    fn of(reaction: &Reaction) -> Self {
        match reaction {
            Reaction { error: Some(_), .. } => Self::Error,
            Reaction { refuses: true, .. } => Self::Refused,
            Reaction { said, .. } if said.is_empty() => Self::Passed,
            _ => Self::Answered,
        }
    }

    fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
