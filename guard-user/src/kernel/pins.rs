//! Links that outlive the daemon. With no daemon behind it, steering refuses every connection.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use sha2::{Digest, Sha256};

/// The pins of all daemons with one state folder. Each is named by its namespace and process.
#[derive(Clone)]
pub(crate) struct Pins(String);

impl Pins {
    pub(crate) fn new(state: &Path) -> Self {
        let state = state.canonicalize().unwrap_or_else(|_| state.to_owned());
        Self(hex::encode(&Sha256::digest(state.as_os_str().as_bytes())[..6]))
    }

    /// Returns where this process pins its link for a namespace. Mounts a bpffs if there is none.
    pub(super) fn place(&self, namespace: u64) -> Result<PathBuf> {
        let make = || -> io::Result<_> {
            let root = match ROOTS
                .into_iter()
                .find(|root| is_bpffs(root) || Path::new(root).parent().is_some_and(is_bpffs))
            {
                Some(root) => root,
                None => {
                    fs::create_dir_all(ROOTS[0])?;
                    // A second daemon's mount would hide the first one's.
                    let turn = fs::File::open(Path::new(ROOTS[0]).join(".."))?;
                    turn.lock()?;
                    if !is_bpffs(ROOTS[0]) {
                        mount("bpf", ROOTS[0], "bpf", MountFlags::empty(), c"mode=0700")?;
                    }
                    ROOTS[0]
                }
            };
            fs::create_dir_all(root)?;
            // A dead daemon's number may have come round again.
            let name = format!("{root}/{}-{namespace}-{}", self.0, std::process::id());
            let mut places = (0..).map(|number| PathBuf::from(format!("{name}-{number}")));
            places.find(|place| !place.exists()).ok_or(io::ErrorKind::AlreadyExists.into())
        };
        make().context("when_down = \"refuse\" needs a bpffs; mount one at /sys/fs/bpf")
    }

    /// Lists the pins, each with its namespace.
    pub(crate) fn all(&self) -> Vec<(u64, PathBuf)> {
        let pin = |entry: fs::DirEntry| {
            let namespace = entry
                .file_name()
                .to_str()?
                .strip_prefix(&self.0)?
                .split('-')
                .nth(1)?
                .parse()
                .ok()?;
            Some((namespace, entry.path()))
        };
        ROOTS
            .into_iter()
            .filter_map(|root| fs::read_dir(root).ok())
            .flatten()
            .flatten()
            .filter_map(pin)
            .collect()
    }

    /// Takes out a namespace's links, apart from the one that is pinned at `kept`.
    pub(crate) fn remove_all_but(&self, namespace: u64, kept: Option<&Path>) -> Result<()> {
        let kept = kept.and_then(Path::file_name);
        self.remove(|id, pin| id == namespace && pin.file_name() != kept).map(drop)
    }

    /// Takes out the links that `is_unwanted`, and returns how many there were.
    pub(crate) fn remove(&self, is_unwanted: impl Fn(u64, &Path) -> bool) -> Result<usize> {
        let mut count = 0;
        // Both roots may show the same folder.
        for (_, path) in self
            .all()
            .into_iter()
            .filter(|(namespace, path)| is_unwanted(*namespace, path) && path.exists())
        {
            detach(&path)
                .and_then(|()| fs::remove_file(&path))
                .with_context(|| format!("cannot remove {}", path.display()))?;
            count += 1;
        }
        Ok(count)
    }
}

/// Detaches a link at once. One that is only unpinned goes on steering for a while.
#[allow(unsafe_code)]
fn detach(pin: &Path) -> io::Result<()> {
    const OBJ_GET: libc::c_int = 7;
    const LINK_DETACH: libc::c_int = 34;
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let get = [path.as_ptr() as u64, 0];
    // SAFETY: the attribute is a path, a descriptor and flags in 16 bytes; the path outlives the call.
    let link = match unsafe { libc::syscall(libc::SYS_bpf, OBJ_GET, get.as_ptr(), 16) } {
        ..0 => return Err(io::Error::last_os_error()),
        // SAFETY: the call has made this descriptor, and nothing else owns it.
        descriptor => unsafe { OwnedFd::from_raw_fd(descriptor as i32) },
    };
    let descriptor = link.as_raw_fd();
    // SAFETY: the attribute is the link's descriptor in 4 bytes.
    match unsafe { libc::syscall(libc::SYS_bpf, LINK_DETACH, &raw const descriptor, 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn is_bpffs(path: impl AsRef<Path>) -> bool {
    rustix::fs::statfs(path.as_ref())
        .is_ok_and(|stat| stat.f_type as u32 == libc::BPF_FS_MAGIC as u32)
}

/// The unit shows the second folder at the first, since only root may enter `/sys/fs/bpf`.
const ROOTS: [&str; 2] = ["/run/streamguard/pins", "/sys/fs/bpf/streamguard"];
