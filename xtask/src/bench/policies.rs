//! Policies that do more than mask, and a request that gives them work.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::contender::{Kind, Process, await_that};
use super::stage::{Cores, pin};
use super::{Paths, load};
use crate::shell::{self, Run, cargo};

/// The sidecar's transport and scheduler, with a model that passes everything at once.
pub(super) struct Sidecar {
    socket: PathBuf,
    _process: Process,
    _folder: TempDir,
}

impl Sidecar {
    pub(super) fn start(cores: Cores) -> Result<Self> {
        cargo("build --release --locked -p guard-tests --bin verdict-scripted").run()?;
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("verdict.sock");
        // Its time is not counted as the guard's, but the other core is full with the load.
        pin(cores.contender)?;
        let mut command = Command::new(shell::target().join("release/verdict-scripted"));
        let process = Process::start(command.arg(&socket).arg("0").stderr(Stdio::null()))?;
        await_that(|| Ok(socket.exists()))?;
        Ok(Self { socket, _process: process, _folder: folder })
    }
}

pub(super) fn paths(
    guard: &Path,
    other: Option<&PathBuf>,
    is_in_place: bool,
    sidecar: &Sidecar,
) -> Paths {
    let path = |binary: &Path, policy: &str| Kind::Guard {
        binary: binary.into(),
        is_in_place,
        flags: "--driver io-uring",
        policy: policy.into(),
    };
    let checked = format!("verdict.socket = '{}'\n{PSEUDONYMS}", sidecar.socket.display());
    let mut paths = vec![
        ("the default policy", path(guard, "")),
        ("`[tools]` and `system_prompt`", path(guard, TOOLS)),
        ("pseudonyms", path(guard, PSEUDONYMS)),
        ("pseudonyms and the guard model", path(guard, &checked)),
    ];
    paths.extend(other.map(|other| ("other binary, `[tools]`", path(other, TOOLS))));
    paths
}

pub(super) fn question() -> Value {
    let parameters = json!({"type": "object", "properties": {"to": {"type": "string"}}});
    let mut question = load::question();
    question["tools"] =
        json!([{"type": "function", "function": {"name": "send", "parameters": parameters}}]);
    question["messages"] = json!([
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": "Explain it, and send a copy to maria@mail.test."},
    ]);
    question
}

pub(super) const TOOLS: &str = "[tools]\n[[rule]]\ndetect = 'system_prompt'";
pub(super) const PSEUDONYMS: &str = "[[rule]]\ndetect = 'email'\naction = 'pseudonymize'";
const SYSTEM_PROMPT: &str = "You are the assistant of a company that hosts databases. Answer in the \
    language of the question, and keep each answer short. When a customer asks about a bill, look \
    the account up before you say anything about it. Never promise a refund, and never name another \
    customer. If a question is about an outage, give the address of the status page first. Use the \
    tools only when the customer has asked for what they do, and say what you are about to do. When \
    you do not know, say so, and offer to pass the question on to the people of the support desk.";
