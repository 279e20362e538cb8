//! The signals that the daemon acts on.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Each socket is readable once its signal has come.
pub(super) struct Signals {
    pub(super) stop: UnixStream,
    pub(super) reload: UnixStream,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        Ok(Self { stop: pipe(&[SIGINT, SIGTERM])?, reload: pipe(&[SIGHUP])? })
    }

    pub(super) fn clear_stop(&self) -> io::Result<()> {
        (&self.stop).read(&mut [0; 64]).map(drop)
    }

    pub(super) fn clear_reload(&self) -> io::Result<()> {
        (&self.reload).read(&mut [0; 64]).map(drop)
    }
}

fn pipe(signals: &[i32]) -> io::Result<UnixStream> {
    let (receiver, sender) = UnixStream::pair()?;
    for &signal in signals {
        signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
    }
    Ok(receiver)
}
