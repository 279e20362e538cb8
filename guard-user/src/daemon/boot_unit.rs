//! Has a host shut the ports at boot, when the daemon itself runs in a container.
//!
//! Pins do not outlast a boot, and neither Docker nor the kubelet starts containers in any order.
//! So the host gets a copy of this program, and a unit that runs it before they start.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// `units` shows the host's `/etc/systemd/system`. `state` must have the same path on the host.
pub(super) fn install(units: &Path, state: &Path) -> Result<()> {
    ensure!(units.is_dir(), "{} is not mounted", units.display());
    let state = state.canonicalize()?.display().to_string();
    ensure!(
        state.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte)),
        "the state folder's path may have only letters, digits and /._-"
    );
    let folder = format!("{state}/{FOLDER}");
    let loader = copy_program(Path::new(&folder)).context("cannot copy the program")?;
    let unit = format!(
        "# streamguard's container writes this file.\n\
         [Unit]\n\
         Description=Shut streamguard's ports until its container runs\n\
         DefaultDependencies=no\n\
         After=sysinit.target\n\
         Before=basic.target\n\
         RequiresMountsFor={state}\n\
         ConditionPathExists={folder}/streamguard\n\n\
         [Service]\n\
         Type=oneshot\n\
         ExecStart={folder}/{loader} --library-path {folder} {folder}/streamguard shut --state-dir {state}\n"
    );
    replace(&units.join(UNIT), |partial| fs::write(partial, unit))?;
    let wants = units.join("basic.target.wants");
    fs::create_dir_all(&wants)?;
    if !wants.join(UNIT).is_symlink() {
        symlink(format!("../{UNIT}"), wants.join(UNIT))?;
    }
    Ok(())
}

/// The unit does nothing without the copy.
pub(super) fn remove(state: &Path) -> io::Result<()> {
    let folder = state.join(FOLDER);
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// Copies the libraries too, since the host's may be older. Returns the name of their loader.
fn copy_program(folder: &Path) -> Result<String> {
    fs::create_dir_all(folder)?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let paths = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
    let libraries: BTreeSet<_> = paths.filter(|path| path.contains(".so")).collect();
    let name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    for (from, to) in libraries.iter().map(|path| (*path, name(path))) {
        replace(&folder.join(to), |partial| fs::copy(from, partial).map(drop))?;
    }
    replace(&folder.join("streamguard"), |partial| fs::copy("/proc/self/exe", partial).map(drop))?;
    let mut names = libraries.into_iter().map(name);
    names.find(|name| name.starts_with("ld-")).context("the program has no loader")
}

/// A crash leaves the old file or the new one, whole.
fn replace(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let partial = path.with_added_extension("new");
    let steps = || {
        write(&partial)?;
        File::open(&partial)?.sync_all()?;
        fs::rename(&partial, path)
    };
    steps().with_context(|| format!("cannot write {}", path.display()))
}

const FOLDER: &str = "boot";
const UNIT: &str = "streamguard-shut.service";
