//! Reads the log's lines, from the oldest file to the one that is being written.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::audit::chain::{self, CURRENT};

pub(super) struct Reader {
    state: PathBuf,
    /// All are open, so that a rotation meanwhile takes none away.
    files: VecDeque<(PathBuf, BufReader<File>)>,
    /// The last record of the newest full file that it knows of.
    known: u64,
    line: Vec<u8>,
    number: usize,
}

impl Reader {
    pub(super) fn open(state: &Path) -> Result<Self> {
        // `audit.keep` may be in the thousands.
        crate::relay::descriptors::raise_limit();
        let mut reader = Self {
            state: state.to_owned(),
            files: VecDeque::new(),
            known: 0,
            line: Vec::new(),
            number: 0,
        };
        let opened = reader
            .look()
            .and_then(|_| reader.files.front().map(drop).ok_or(io::ErrorKind::NotFound.into()));
        let hint = "pass the daemon's --state-dir, as a user who may read it";
        opened
            .with_context(|| format!("cannot read {}; {hint}", state.join(CURRENT).display()))
            .map(|()| reader)
    }

    /// `None` at the end, where the daemon may be in the middle of a line.
    pub(super) fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let is_last = self.files.len() == 1;
            let Some((_, file)) = self.files.front_mut() else { return Ok(None) };
            file.read_until(b'\n', &mut self.line)?;
            if self.line.ends_with(b"\n") || !(is_last || self.line.is_empty()) {
                self.number += 1;
                return Ok(Some(std::mem::take(&mut self.line)));
            }
            if !is_last {
                self.files.pop_front();
                self.number = 0;
            } else if !self.look()? {
                return Ok(None);
            }
        }
    }

    /// Of the line that it has last given.
    pub(super) fn place(&self) -> String {
        let file = self.files.front().and_then(|(path, _)| path.file_name()).unwrap_or_default();
        format!("{}:{}", file.display(), self.number)
    }

    pub(super) fn has_partial_line(&self) -> bool {
        !self.line.is_empty()
    }

    /// Opens the files that are new, and returns whether there were any.
    fn look(&mut self) -> io::Result<bool> {
        // First, so that it is either the newest or, by now, among the full ones.
        let (current, before) = (self.state.join(CURRENT), self.files.len());
        let current = (File::open(&current), current);
        let mut new = Vec::new();
        for (last, path) in chain::rotated(&self.state)?
            .into_iter()
            .filter(|(last, _)| *last > self.known)
            .collect::<Vec<_>>()
        {
            new.push((File::open(&path), path));
            self.known = last;
        }
        for (file, path) in new.into_iter().chain([current]) {
            let file = match file {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            let inode = file.metadata()?.ino();
            if !self
                .files
                .iter()
                .any(|(_, own)| own.get_ref().metadata().is_ok_and(|own| own.ino() == inode))
            {
                self.files.push_back((path, BufReader::new(file)));
            }
        }
        Ok(self.files.len() > before)
    }
}
