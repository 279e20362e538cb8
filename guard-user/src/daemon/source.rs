//! Where the policy comes from.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use guard_engine::{Policy, text};

#[derive(Args, Clone, Default)]
pub(crate) struct Source {
    /// The policy; without one, credentials, cards and the like are masked in replies
    #[arg(long, value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
}

/// Notices that the policy's file has changed.
pub(super) struct Watch {
    loaded: Option<Stamp>,
    seen: Option<Stamp>,
}

/// A file's inode, size and time of change. Kubernetes writes all files of a ConfigMap anew.
type Stamp = (u64, u64, i64, i64);

impl Watch {
    /// Call it before the policy is loaded.
    pub(super) fn new(source: &Source) -> Self {
        let stamp = source.stamp();
        Self { loaded: stamp, seen: stamp }
    }

    /// A change counts once it has stayed from one call to the next, so that a file is read whole.
    pub(super) fn has_changed(&mut self, source: &Source) -> bool {
        let stamp = source.stamp();
        let has_stayed = std::mem::replace(&mut self.seen, stamp) == stamp;
        has_stayed && std::mem::replace(&mut self.loaded, stamp) != stamp
    }
}

impl Source {
    fn stamp(&self) -> Option<Stamp> {
        let file = fs::metadata(self.policy.as_ref()?).ok()?;
        Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
    }

    pub(crate) fn load(&self) -> Result<Arc<Policy>> {
        self.parse(&self.text()?)
    }

    pub(crate) fn text(&self) -> Result<String> {
        let Some(path) = &self.policy else { return Ok(String::new()) };
        let bytes =
            fs::read(path).with_context(|| format!("cannot read the policy {}", path.display()))?;
        text::decode(&bytes).with_context(|| path.display().to_string())
    }

    /// Parses `text` as if it stood in the file.
    pub(crate) fn parse(&self, text: &str) -> Result<Arc<Policy>> {
        let policy = Policy::parse(text, |name| fs::read(self.folder().join(name)));
        Ok(Arc::new(
            policy
                .with_context(|| self.policy.clone().unwrap_or_default().display().to_string())?,
        ))
    }

    /// Returns the folder that the policy's paths are relative to.
    pub(crate) fn folder(&self) -> &Path {
        self.policy.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }
}
