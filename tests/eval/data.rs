//! Reads the texts that are measured.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Options, peers};

/// Data that is not on this machine. The other parts still run.
#[derive(Debug)]
pub(crate) struct Missing(String);

#[derive(Deserialize)]
pub(crate) struct Row {
    pub(crate) text: String,
    #[serde(default)]
    pub(crate) spans: Vec<Span>,
}

/// A span's offsets are in code points.
#[derive(Clone, Deserialize)]
pub(crate) struct Span {
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Options {
    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        let path = self.data.join(name);
        ensure!(path.exists(), Missing(path.display().to_string()));
        let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let rows = serde_json::Deserializer::from_str(&text).into_iter();
        let rows =
            rows.collect::<Result<Vec<_>, _>>().with_context(|| path.display().to_string())?;
        ensure!(!rows.is_empty(), "{} has no rows", path.display());
        Ok(rows)
    }

    pub(crate) fn texts(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.read::<Row>(name)?.into_iter().map(|row| row.text).collect())
    }
}

/// Returns the folder into which `cargo xtask eval` has put a project's files.
pub(crate) fn installed(project: &str) -> Result<PathBuf> {
    let folder = std::env::var_os(format!("STREAMGUARD_EVAL_{}", project.to_uppercase()));
    Ok(folder.ok_or_else(|| Missing(project.to_owned()))?.into())
}

/// Returns 2,000 lines from each of Loghub's systems.
pub(crate) fn loghub(ending: &str) -> Result<Vec<String>> {
    files(&installed("loghub")?, &format!("*/*_2k.{ending}"))
}

/// Returns the source of the peers and of their dependencies. Their tests hold cards and keys on
/// purpose, and so do the peers' own rules.
pub(crate) fn source_code() -> Result<Vec<String>> {
    let packages: PathBuf = peers::ask("packages", &[] as &[&str])?;
    let is_left_out = |path: &Path| {
        let names = ["test", "tests", "presidio_analyzer", "detect_secrets"];
        names.iter().any(|name| path.iter().any(|part| part == *name))
    };
    paths(&packages, "**/*.py")?
        .iter()
        .filter(|path| !is_left_out(path))
        .map(|path| text(path))
        .collect()
}

fn files(folder: &Path, pattern: &str) -> Result<Vec<String>> {
    paths(folder, pattern)?.iter().map(|path| text(path)).collect()
}

fn paths(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    let paths = glob::glob(&pattern)?.collect::<Result<Vec<_>, _>>()?;
    ensure!(!paths.is_empty(), "no file matches {pattern}");
    Ok(paths)
}

fn text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

impl fmt::Display for Missing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is missing; docs/detection.md lists the data", self.0)
    }
}

impl std::error::Error for Missing {}
