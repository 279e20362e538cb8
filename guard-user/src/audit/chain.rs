//! The hash chain. A line ends in the hash of all that comes before that field, which includes the
//! line's number and the hash of the line before.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The last record of a chain. It is also kept beside the log, so that a cut-off end shows.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Head {
    pub(crate) seq: u64,
    pub(crate) hash: String,
    /// The last record that rotation has deleted.
    pub(crate) pruned: u64,
}

/// What an intact line says of its place.
#[derive(Deserialize)]
pub(crate) struct Link {
    pub(crate) seq: u64,
    pub(crate) previous: String,
    pub(crate) hash: String,
}

pub(crate) enum Damage {
    Torn,
    Edited,
}

impl Head {
    pub(crate) fn read(state: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(state.join(HEAD)).ok()?).ok()
    }

    /// Appends a JSON object as the chain's next line.
    pub(super) fn seal(&mut self, object: &str, out: &mut String) {
        self.seq += 1;
        let line = format!(
            r#"{},"seq":{},"previous":"{}""#,
            &object[..object.len() - 1],
            self.seq,
            self.hash
        );
        self.hash = hash(line.as_bytes());
        out.extend([&line, SEAL, &self.hash, "\"}\n"]);
    }
}

impl Link {
    pub(crate) fn of(line: &[u8]) -> Result<Self, Damage> {
        let link: Self = serde_json::from_slice(line)
            .map_err(|error| if error.is_data() { Damage::Edited } else { Damage::Torn })?;
        let sealed =
            line.trim_ascii_end().strip_suffix(format!("{SEAL}{}\"}}", link.hash).as_bytes());
        if sealed.is_some_and(|sealed| hash(sealed) == link.hash) {
            Ok(link)
        } else {
            Err(Damage::Edited)
        }
    }
}

/// Lists the full files from the oldest on, each with the number of its last record.
pub(crate) fn rotated(state: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let file = |entry: fs::DirEntry| {
        let last = entry
            .file_name()
            .to_str()?
            .strip_prefix("audit-")?
            .strip_suffix(".jsonl")?
            .parse()
            .ok()?;
        Some((last, entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(state)?.flatten().filter_map(file).collect();
    files.sort();
    Ok(files)
}

fn hash(bytes: &[u8]) -> String {
    let digest = Sha256::digest(bytes);
    digest.as_chunks().0.iter().map(|half| format!("{:032x}", u128::from_be_bytes(*half))).collect()
}

pub(crate) const CURRENT: &str = "audit.jsonl";
pub(crate) const HEAD: &str = "audit.head";
const SEAL: &str = r#","hash":""#;
