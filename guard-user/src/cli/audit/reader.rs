//! Reads the log's lines, from the oldest file to the one that is being written.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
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
    /// The last whole line of the first file, and where it begins. A line has its own hash, so
    /// only that file and its copies have it there.
    last_line: Vec<u8>,
    last_offset: u64,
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
            last_line: Vec::new(),
            last_offset: 0,
        };
        let opened = match reader.open_new_files() {
            Ok(false) => Err(io::ErrorKind::NotFound.into()),
            result => result,
        };
        let hint = "pass the daemon's --state-dir, as a user who may read it";
        opened.with_context(|| format!("cannot read {}; {hint}", state.join(CURRENT).display()))?;
        Ok(reader)
    }

    /// Returns `None` at the end, where the daemon may be in the middle of a line.
    pub(super) fn next(&mut self) -> io::Result<Option<&[u8]>> {
        loop {
            let is_last = self.files.len() == 1;
            let Some((_, file)) = self.files.front_mut() else { return Ok(None) };
            let end = memchr::memchr(b'\n', file.buffer());
            let reads_file = end.is_none();
            if let Some(end) = end {
                self.line.extend_from_slice(&file.buffer()[..=end]);
                file.consume(end + 1);
            } else {
                file.read_until(b'\n', &mut self.line)?;
            }
            if reads_file && self.follow_truncation()? {
                continue;
            }
            if self.line.ends_with(b"\n") || !(is_last || self.line.is_empty()) {
                self.number += 1;
                self.last_offset += self.last_line.len() as u64;
                std::mem::swap(&mut self.last_line, &mut self.line);
                self.line.clear();
                return Ok(Some(&self.last_line));
            }
            if !is_last {
                self.files.pop_front();
                self.start_file();
            } else if !self.open_new_files()? {
                return Ok(None);
            }
        }
    }

    /// Names the file and the number of the line that it has last given.
    pub(super) fn place(&self) -> String {
        let file = self.files.front().and_then(|(path, _)| path.file_name()).unwrap_or_default();
        format!("{}:{}", file.display(), self.number)
    }

    pub(super) fn has_partial_line(&self) -> bool {
        !self.line.is_empty()
    }

    fn start_file(&mut self) {
        self.line.clear();
        self.last_line.clear();
        self.last_offset = 0;
        self.number = 0;
    }

    fn has_last_line(&self, file: &File) -> bool {
        let mut line = vec![0; self.last_line.len()];
        file.read_exact_at(&mut line, self.last_offset).is_ok() && line == self.last_line
    }

    /// Returns whether the file has been emptied in place, as by logrotate's `copytruncate`. It may
    /// have grown again since. Reading goes on in the copy, if that lies beside it.
    fn follow_truncation(&mut self) -> io::Result<bool> {
        if self.has_last_line(self.files[0].1.get_ref()) {
            return Ok(false);
        }
        self.files[0].1.rewind()?;
        for entry in fs::read_dir(&self.state)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(CURRENT)
                && let Ok(mut copy) = File::open(entry.path())
                && self.has_last_line(&copy)
            {
                copy.seek(SeekFrom::Start(self.last_offset + self.last_line.len() as u64))?;
                self.files.push_front((entry.path(), BufReader::new(copy)));
                self.line.clear();
                return Ok(true);
            }
        }
        self.start_file();
        Ok(true)
    }

    /// Opens the files that are new, and returns whether there were any.
    fn open_new_files(&mut self) -> io::Result<bool> {
        // The current file is opened first, so it is either the newest or by now among the full ones.
        let current = self.state.join(CURRENT);
        let before = self.files.len();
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
            let is_same = |known: &File| known.metadata().is_ok_and(|known| known.ino() == inode);
            if !self.files.iter().any(|(_, known)| is_same(known.get_ref())) {
                self.files.push_back((path, BufReader::with_capacity(64 * 1024, file)));
            }
        }
        Ok(self.files.len() > before)
    }
}
