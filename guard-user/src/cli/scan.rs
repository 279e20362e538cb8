//! `streamguard scan`: text in, masked text out.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use guard_engine::RedactorError;
use guard_engine::text::{self, Encoding};
use serde::{Deserialize, Serialize};

use super::redactors::{Redactors, Side};
use crate::daemon::Source;

#[derive(Args)]
pub(super) struct Options {
    /// Read {"text"} a line, and write {"text", "findings"} a line
    #[arg(long)]
    jsonl: bool,
    /// The input; standard input if absent or -
    file: Option<PathBuf>,
    #[command(flatten)]
    policy: Source,
    /// Use this scope's rules, and not the top level's
    #[arg(long, value_name = "NAME")]
    scope: Option<String>,
    /// Take the text for a model's reply, or for a user's message
    #[arg(long, value_enum, default_value = "response")]
    on: Side,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let redactors = &Redactors::new(&options.policy, options.scope.as_deref(), options.on)?;
    let file = options.file.as_deref().filter(|path| *path != Path::new("-"));
    let name = file.map_or("standard input".into(), Path::to_string_lossy);
    let mut out = io::stdout().lock();
    let scan = if options.jsonl { scan_lines } else { scan_text };
    open(file)
        .and_then(|mut input| scan(redactors, &mut input, &mut out))
        .context(name.into_owned())
}

/// UTF-16 is turned into UTF-8, since no pattern would match it otherwise.
fn open(file: Option<&Path>) -> Result<Box<dyn BufRead>> {
    let mut input: Box<dyn BufRead> = match file {
        Some(path) => Box::new(BufReader::new(File::open(path)?)),
        None => Box::new(io::stdin().lock()),
    };
    if Encoding::of(input.fill_buf()?) == Encoding::Utf8 {
        return Ok(input);
    }
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    Ok(Box::new(Cursor::new(text::decode(&bytes)?)))
}

fn scan_text(
    redactors: &Redactors,
    input: &mut dyn BufRead,
    out: &mut dyn Write,
) -> Result<ExitCode> {
    // A name is masked wherever it recurs, so all of the text is looked through first.
    let mut text = Vec::new();
    if redactors.seek_entities() {
        input.read_to_end(&mut text)?;
    }
    let mut redactor = redactors.of(&text)?;
    let mut input = BufReader::new(&text[..]).chain(input);
    let mut masked = Vec::new();
    loop {
        let piece = input.fill_buf()?;
        let length = piece.len();
        let result = if length == 0 {
            redactor.finish(&mut masked)
        } else {
            redactor.push(piece, &mut masked)
        };
        out.write_all(&masked)?;
        out.flush()?;
        match result {
            Err(RedactorError::Aborted(rule)) => {
                eprintln!("streamguard: rule {rule:?} aborted the text here");
                return Ok(ExitCode::from(ABORTED));
            }
            Err(error) => return Err(error.into()),
            Ok(()) if length == 0 => return Ok(ExitCode::SUCCESS),
            Ok(()) => {}
        }
        input.consume(length);
        masked.clear();
        redactor.clear_findings();
    }
}

#[derive(Deserialize)]
struct Row {
    text: String,
}

#[derive(Serialize)]
struct Scanned<'a> {
    text: &'a str,
    findings: Vec<Found<'a>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    aborted: bool,
}

/// Offsets count the input's code points.
#[derive(Serialize)]
struct Found<'a> {
    rule: &'a str,
    start: usize,
    end: usize,
}

fn scan_lines(
    redactors: &Redactors,
    input: &mut dyn BufRead,
    out: &mut dyn Write,
) -> Result<ExitCode> {
    for (index, line) in input.split(b'\n').enumerate() {
        let line = line?;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !line.is_empty() {
            let scanned =
                scan_row(redactors, line).with_context(|| format!("line {}", index + 1))?;
            writeln!(out, "{scanned}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn scan_row(redactors: &Redactors, line: &[u8]) -> Result<String> {
    // serde's own message can quote the line, which may hold a secret.
    let Row { text } = serde_json::from_slice(line).map_err(|error| {
        anyhow!(
            "column {}: expected a JSON object in UTF-8 with a string under \"text\"",
            error.column()
        )
    })?;
    let mut redactor = redactors.of(text.as_bytes())?;
    let mut masked = Vec::new();
    let aborted = match redactor
        .push(text.as_bytes(), &mut masked)
        .and_then(|()| redactor.finish(&mut masked))
    {
        Err(RedactorError::Aborted(_)) => true,
        result => result.map(|()| false)?,
    };
    let starts: Vec<usize> = text.char_indices().map(|(at, _)| at).collect();
    let position = |offset| starts.partition_point(|&start| start < offset);
    let findings = redactor.findings().into_iter().map(|finding| Found {
        rule: finding.rule,
        start: position(finding.range.start),
        end: position(finding.range.end),
    });
    let scanned =
        Scanned { text: &String::from_utf8_lossy(&masked), findings: findings.collect(), aborted };
    Ok(serde_json::to_string(&scanned)?)
}

/// The exit code after a rule with `action = "abort"` has matched.
const ABORTED: u8 = 3;
