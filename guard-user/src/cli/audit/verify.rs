//! `streamguard audit verify`: finds edited, removed and torn records.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::reader::Reader;
use crate::audit::chain::{Damage, HEAD, Head, Link};
use crate::cli::{Format, verdict};

/// The state of the hash chain, and its last record.
#[derive(Serialize)]
pub(super) struct Chain {
    ok: bool,
    records: u64,
    seq: u64,
    hash: Option<String>,
    problems: Vec<String>,
}

pub(super) fn run(state: &Path, anchor: Option<&str>, format: Format) -> Result<ExitCode> {
    let chain = check(state, anchor)?;
    let Chain { ok, records, seq, hash, problems } = &chain;
    let text = match (format.json, ok) {
        (true, _) => serde_json::to_string(&chain)?,
        (false, true) => format!(
            "ok: {records} records, up to number {seq} with the hash {}",
            hash.as_deref().unwrap_or_default()
        ),
        (false, false) => problems.join("\n"),
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(verdict(*ok))
}

pub(super) fn check(state: &Path, anchor: Option<&str>) -> Result<Chain> {
    // The lock keeps a batch from being half written, or a file rotated, while both are opened.
    let lock =
        std::fs::File::open(state.join(HEAD)).and_then(|file| file.lock_shared().map(|()| file));
    let head = Head::read(state);
    let mut reader = Reader::open(state)?;
    drop(lock);
    let mut problems =
        Vec::from_iter(head.is_none().then(|| format!("{HEAD} is missing or damaged")));
    let head = head.unwrap_or_default();
    // The hash is unknown after a damaged line.
    let mut seq = head.pruned;
    let mut hash = (head.pruned == 0).then(String::new);
    let mut damaged = 0;
    let mut records = 0;
    let mut is_anchored = anchor.is_none();
    while let Some(line) = reader.next()? {
        let link = Link::of(line);
        let mut report = |problem: &str| problems.push(format!("{}: {problem}", reader.place()));
        let link = match link {
            Ok(link) => link,
            Err(damage) => {
                report(if matches!(damage, Damage::Torn) {
                    "this record is torn"
                } else {
                    "this record has been edited"
                });
                hash = None;
                damaged += 1;
                continue;
            }
        };
        if link.seq > seq + 1 + damaged {
            report(&format!("records {} to {} have been removed", seq + 1 + damaged, link.seq - 1));
        } else if link.seq <= seq && records > 0 {
            report(&format!("record {} is out of order", link.seq));
        } else if hash.is_some_and(|hash| hash != link.previous) {
            report("the record before this one has been replaced");
        }
        if link.seq == head.seq && link.hash != head.hash {
            report(&format!("this record is not the one in {HEAD}"));
        }
        is_anchored |= anchor == Some(&link.hash);
        seq = link.seq;
        hash = Some(link.hash);
        damaged = 0;
        records += 1;
    }
    // A writer at work gets a moment to finish its line.
    if reader.has_partial_line() {
        std::thread::sleep(std::time::Duration::from_millis(200));
        if reader.next()?.is_none() {
            problems.push("the last record is torn".to_owned());
            damaged += 1;
        }
    }
    if seq + damaged < head.seq {
        problems.push(format!(
            "the last records, {} to {}, have been removed",
            seq + damaged + 1,
            head.seq
        ));
    }
    if !is_anchored {
        problems.push("no record has the anchor's hash".to_owned());
    }
    Ok(Chain { ok: problems.is_empty(), records, seq, hash, problems })
}
