//! Runs the tasks of `peers.py`.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

pub(crate) fn ask<T: DeserializeOwned>(task: &str, texts: &[impl AsRef<str>]) -> Result<T> {
    let python = std::env::var_os("STREAMGUARD_EVAL_PYTHON").context("use `cargo xtask eval`")?;
    let input = tempfile::NamedTempFile::new()?;
    fs::write(&input, serde_json::to_vec(&Vec::from_iter(texts.iter().map(AsRef::as_ref)))?)?;
    let mut command = Command::new(python);
    command.args(["tests/eval/peers.py", task]).arg(input.path()).stderr(Stdio::inherit());
    let output = command.output()?;
    ensure!(output.status.success(), "peers.py {task} failed: {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Returns how many of the texts detect-secrets flags. It tells the line, and masks nothing.
pub(crate) fn flagged(texts: &[impl AsRef<str>]) -> Result<usize> {
    Ok(ask::<Vec<usize>>("detect-secrets", texts)?.iter().filter(|&&count| count > 0).count())
}
