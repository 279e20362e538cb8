//! The Unix sockets in the state folder.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio_stream::wrappers::UnixListenerStream;

/// A socket's address may have only 107 bytes, so this one goes through its open folder.
pub(super) struct ShortPath {
    pub(super) path: String,
    _folder: File,
}

impl ShortPath {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let folder = File::open(path.parent().unwrap_or(path))?;
        let name = path.file_name().unwrap_or_default().display();
        Ok(Self { path: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()), _folder: folder })
    }

    pub(super) fn url(&self) -> String {
        format!("unix://{}", self.path)
    }
}

pub(super) fn control(state: &Path) -> PathBuf {
    state.join("control.sock")
}

pub(crate) fn handover(state: &Path) -> PathBuf {
    state.join("handover.sock")
}

pub(super) fn draining(state: &Path, pid: u32) -> PathBuf {
    state.join(DRAINING).join(format!("{pid}.sock"))
}

/// The other processes that have a draining socket. They may have died since.
pub(super) fn draining_pids(state: &Path) -> Vec<u32> {
    let pid = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".sock")?.parse().ok();
    let entries = fs::read_dir(state.join(DRAINING)).into_iter().flatten().flatten();
    let mut pids: Vec<_> =
        entries.filter_map(pid).filter(|&pid| pid != std::process::id()).collect();
    pids.sort();
    pids
}

pub(super) fn listen(path: &Path, mode: u32) -> Result<UnixListenerStream> {
    let socket = bind(path, Type::STREAM, mode)?;
    Ok(UnixListenerStream::new(tokio::net::UnixListener::from_std(socket.into())?))
}

pub(crate) fn connect(path: &Path, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, kind, None)?;
    let short = ShortPath::of(path)?;
    socket.connect(&SockAddr::unix(&short.path)?)?;
    Ok(socket)
}

/// The socket appears in one step, with its mode and listening, and replaces any that was there.
pub(crate) fn bind(path: &Path, kind: Type, mode: u32) -> Result<Socket> {
    let bind = || -> io::Result<_> {
        if let Some(folder) = path.parent().filter(|folder| folder.ends_with(DRAINING)) {
            let _exists_already = DirBuilder::new().mode(0o700).create(folder);
        }
        let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None)?;
        let partial = ShortPath::of(&path.with_added_extension("new"))?;
        let _none_was_left = fs::remove_file(&partial.path);
        socket.bind(&SockAddr::unix(&partial.path)?)?;
        fs::set_permissions(&partial.path, fs::Permissions::from_mode(mode))?;
        socket.listen(64)?;
        fs::rename(&partial.path, path)?;
        Ok(socket)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

const DRAINING: &str = "draining";
