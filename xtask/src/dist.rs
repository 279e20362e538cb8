//! Builds the daemon as the packages have it, with profile-guided optimisation.
//!
//! A first build counts its branches while it carries some traffic, and the second is optimised by
//! those counts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::shell::{self, Run, cargo};
use crate::tools;

pub(crate) fn daemon() -> Result<PathBuf> {
    let merger = tools::llvm_profdata()?;
    let profile = shell::target().join("streamguard.profdata");
    let counting = build("-Cprofile-generate")?;
    // A new profile has every crate built again.
    let modified = |file: &Path| fs::metadata(file).and_then(|metadata| metadata.modified()).ok();
    if modified(&profile) < modified(&counting) {
        record(&counting, &merger, &profile).context("cannot record the daemon's profile")?;
    }
    build(&format!("-Cprofile-use={}", profile.display()))
}

/// This is the folder that holds `dist`.
pub(crate) fn target() -> Result<PathBuf> {
    Ok(shell::target().join(Command::new("rustc").args(["--print", "host-tuple"]).read()?))
}

fn build(flag: &str) -> Result<PathBuf> {
    let given = std::env::var("RUSTFLAGS").unwrap_or_default();
    let flags = Vec::from_iter(given.split_whitespace().chain([flag]));
    // With a target named, build scripts and macros do not get the flags.
    cargo("build --profile dist --locked -p guard-user --features kubernetes --target host-tuple")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .run()?;
    Ok(target()?.join("dist/streamguard"))
}

fn record(counting: &Path, merger: &Path, profile: &Path) -> Result<()> {
    eprintln!("xtask: recording the daemon's profile, with traffic on loopback");
    let counts = tempfile::tempdir()?;
    let mut merge = Command::new(merger);
    // Code that has not run is left out. Otherwise it would be made small, and not fast.
    merge.args(["merge", "--sparse", "--output"]).arg(profile);
    // The loops over megabytes would make a token's path look rare.
    for (workload, weight) in [("usual", 10), ("heavy", 1)] {
        let folder = counts.path().join(workload);
        Command::new(std::env::current_exe()?)
            .args(["bench", "train", workload])
            .arg(counting)
            .env("LLVM_PROFILE_FILE", folder.join("%p.profraw"))
            .stdout(Stdio::null())
            .run()?;
        merge.arg(format!("--weighted-input={weight},{}", folder.display()));
    }
    merge.run()
}
