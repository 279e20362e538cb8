//! `streamguard audit`: prints the audit log, or hands it to one of its tasks.

mod filter;
mod reader;
mod report;
mod summary;
mod times;
mod verify;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};

use serde_json::Value;

use self::filter::Filter;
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
    /// Write one HTML page with totals, trends, gaps in coverage and the chain's state
    Report {
        /// Where to write it [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Check the hash chain
    Verify {
        /// A record's hash from elsewhere, such as the SIEM, which must be in the chain
        #[arg(long, value_name = "HASH")]
        anchor: Option<String>,
    },
}

pub(super) fn run(state: &Path, options: &Options) -> Result<ExitCode> {
    match &options.task {
        Some(Task::Verify { anchor }) => {
            return verify::run(state, anchor.as_deref(), options.format);
        }
        Some(Task::Summary) => summary::run(state, options)?,
        Some(Task::Report { output }) => report::run(state, options, output.as_deref())?,
        None => print(state, options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(state: &Path, options: &Options) -> Result<()> {
    let mut search = options.filter.search(state)?;
    let mut out = io::stdout().lock();
    let mut is_found = false;
    let widths = COLUMNS.map(|(.., width)| width);
    if !options.format.json {
        writeln!(out, "{}", table::line(&COLUMNS.map(|(title, ..)| title.to_owned()), widths))?;
    }
    loop {
        while let Some((line, record)) = search.next()? {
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
            ensure!(is_found || !options.filter.names_one(), "no record has that id");
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// A title, where the value lies in a record or else in an event, and a width.
const COLUMNS: [(&str, &str, usize); 10] = [
    ("TIME", "/time", 24),
    ("ID", "/id", 32),
    ("MODE", "/mode", 7),
    ("OUTCOME", "/outcome /event", 19),
    ("SCOPE", "/scope", 10),
    ("CALLER", "/caller/address /operator/uid", 15),
    ("ROUTE", "/route", 20),
    ("MODEL", "/model", 12),
    ("RULE", "/rule", 12),
    ("CAUSE", "/cause /detail", 0),
];
