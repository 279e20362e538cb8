//! The secret that stand-ins and the hashes of users are made from. It lies in the state folder, so
//! that they outlast the daemon.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::rand::{GetRandomFlags, getrandom};

/// Makes the key if there is none. Its file also serves as another host's `key_file`.
pub(super) fn read(folder: &Path) -> Result<String> {
    let path = folder.join(FILE);
    let created = path.try_exists().and_then(|exists| if exists { Ok(()) } else { create(&path) });
    created.with_context(|| format!("cannot make {}", path.display()))?;
    read_existing(folder)
}

pub(crate) fn read_existing(folder: &Path) -> Result<String> {
    let path = folder.join(FILE);
    let read = || {
        let key = String::from_iter(fs::read_to_string(&path)?.split_whitespace());
        ensure!(key.len() >= KEY_BYTES, "it is damaged; delete it to get a new one");
        Ok(key)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

/// The file appears whole, and of two daemons that make it at once the first wins.
fn create(path: &Path) -> io::Result<()> {
    let mut random = [0; KEY_BYTES];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let partial = path.with_added_extension(std::process::id().to_string());
    let write = || {
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        writeln!(file, "{}", hex::encode(random))?;
        file.sync_all()?;
        fs::hard_link(&partial, path)
    };
    let written = write();
    fs::remove_file(&partial).ok();
    written
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

const FILE: &str = "pseudonym.key";
const KEY_BYTES: usize = 32;
