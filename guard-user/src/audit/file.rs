//! The log's files. During an upgrade two daemons write them, so each batch takes a lock.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use guard_engine::AuditSettings;

use super::chain::{self, CURRENT, HEAD, Head, Link};

pub(super) struct Log {
    state: PathBuf,
    /// This file also serves as the lock.
    head_file: File,
    head: Head,
    /// The file's inode and length after this process's last batch.
    left_at: (u64, u64),
    unsynced: Option<File>,
}

/// Appends through io_uring, and must stay on the thread that has made it.
pub(super) struct Appender(Option<tokio_uring::Runtime>);

impl Log {
    pub(super) fn open(state: &Path) -> io::Result<Self> {
        let head_file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o640)
            .open(state.join(HEAD))?;
        let log = Self {
            state: state.to_owned(),
            head_file,
            head: Head::default(),
            left_at: (0, 0),
            unsynced: None,
        };
        log.current()?;
        Ok(log)
    }

    /// Writes all or none, and gives the lines.
    pub(super) fn append(
        &mut self,
        objects: &[String],
        settings: &AuditSettings,
        appender: &Appender,
    ) -> io::Result<String> {
        self.head_file.lock()?;
        let lines = self.append_locked(objects, settings, appender);
        self.head_file.unlock().and(lines)
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        let Some(file) = self.unsynced.take() else { return Ok(()) };
        file.sync_data()?;
        self.head_file.sync_data()
    }

    fn append_locked(
        &mut self,
        objects: &[String],
        settings: &AuditSettings,
        appender: &Appender,
    ) -> io::Result<String> {
        let mut file = self.current()?;
        if place(&file)? != self.left_at {
            self.catch_up(&mut file)?;
        }
        if place(&file)?.1 >= settings.rotate_bytes {
            file.sync_data()?;
            self.rotate(settings.keep)?;
            file = self.current()?;
        }
        let mut head = self.head.clone();
        let mut lines = String::new();
        let (_, length) = place(&file)?;
        for object in objects {
            head.seal(object, &mut lines);
        }
        if let Err(error) = appender.append(&file, &lines, length) {
            // A file that logrotate has emptied meanwhile must not be filled up with zeros.
            if place(&file)?.1 > length {
                file.set_len(length)?;
            }
            return Err(error);
        }
        self.left_at = place(&file)?;
        self.head = head;
        self.unsynced = Some(file);
        // The log's own end makes up for a head that is behind.
        let _behind = self.save_head();
        Ok(lines)
    }

    /// A head that is ahead of the log stays, so that what has been cut off is still missed.
    fn catch_up(&mut self, file: &mut File) -> io::Result<()> {
        let (_, length) = place(file)?;
        let mut end = vec![0; length.min(1 << 20) as usize];
        let start = length - end.len() as u64;
        // It may be emptied at any moment, by logrotate's `copytruncate`.
        let read = file.read_at(&mut end, start)?;
        end.truncate(read);
        if let Some(head) = Head::read(&self.state).filter(|head| head.seq >= self.head.seq) {
            self.head = head;
        }
        let last = end.rsplit(|&byte| byte == b'\n').find_map(|line| Link::of(line).ok());
        if let Some(Link { seq, hash, .. }) = last.filter(|last| last.seq > self.head.seq) {
            self.head.seq = seq;
            self.head.hash = hash;
        }
        // A crash may have torn the last line, and the next record must not be lost with it.
        if end.last().is_some_and(|&byte| byte != b'\n') { file.write_all(b"\n") } else { Ok(()) }
    }

    fn rotate(&mut self, keep: usize) -> io::Result<()> {
        fs::rename(
            self.state.join(CURRENT),
            self.state.join(format!("audit-{:012}.jsonl", self.head.seq)),
        )?;
        let full = chain::rotated(&self.state)?;
        for (last, path) in &full[..full.len().saturating_sub(keep)] {
            self.head.pruned = *last;
            self.save_head()?;
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// The head has a fixed length, so that it needs no new block on a full disk.
    fn save_head(&self) -> io::Result<()> {
        self.head_file
            .write_all_at(format!("{:159}\n", serde_json::to_string(&self.head)?).as_bytes(), 0)
    }

    fn current(&self) -> io::Result<File> {
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o640)
            .open(self.state.join(CURRENT))
    }
}

impl Appender {
    /// Where io_uring is not allowed, it writes as any program does.
    pub(super) fn new() -> Self {
        Self(tokio_uring::Runtime::new(&tokio_uring::builder()).ok())
    }

    fn append(&self, mut file: &File, lines: &str, at: u64) -> io::Result<()> {
        let Some(runtime) = &self.0 else { return file.write_all(lines.as_bytes()) };
        runtime.block_on(async {
            let file = tokio_uring::fs::File::from_std(file.try_clone()?);
            let (written, _) = file.write_all_at(lines.as_bytes().to_vec(), at).await;
            written.and(file.close().await)
        })
    }
}

fn place(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|metadata| (metadata.ino(), metadata.len()))
}
