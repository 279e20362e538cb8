//! Lets any thread ask a ring's thread to look at one of its sessions.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use socket2::Socket;

pub(super) struct Wakeups {
    connections: Mutex<Vec<usize>>,
    notifier: UnixStream,
}

struct Connection(Arc<Wakeups>, usize);

impl Wakeups {
    /// The socket gets a byte whenever there is something to [`take`](Self::take).
    pub(super) fn new() -> io::Result<(Arc<Self>, Socket)> {
        let (notifier, receiver) = UnixStream::pair()?;
        notifier.set_nonblocking(true)?;
        Ok((
            Arc::new(Self { connections: Mutex::default(), notifier }),
            std::os::fd::OwnedFd::from(receiver).into(),
        ))
    }

    pub(super) fn waker(self: &Arc<Self>, connection: usize) -> Waker {
        Arc::new(Connection(self.clone(), connection)).into()
    }

    /// A connection may have ended, or its number have been reused, since it was woken.
    pub(super) fn take(&self) -> Vec<usize> {
        std::mem::take(&mut self.connections.lock())
    }
}

impl Wake for Connection {
    fn wake(self: Arc<Self>) {
        let mut connections = self.0.connections.lock();
        connections.push(self.1);
        if connections.len() == 1 {
            let _is_notified_already = (&self.0.notifier).write(b"!");
        }
    }
}
