//! The bytes that a session has given out, and that its peers have not yet received.

use std::os::fd::AsRawFd;

use socket2::Socket;

#[derive(Clone, Copy)]
pub(super) struct Outgoing<'a> {
    /// Whether a driver's send or a TLS buffer still has some.
    pub(super) is_buffered: bool,
    pub(super) client: &'a Socket,
}

impl Outgoing<'_> {
    /// The kernel's queue counts too. After a close, the kernel gives up on a slow reader, and
    /// answers anything that the client sends with a reset.
    pub(super) fn is_empty(self) -> bool {
        !self.is_buffered && unacknowledged_bytes(self.client) == 0
    }
}

#[allow(unsafe_code)]
fn unacknowledged_bytes(socket: &Socket) -> libc::c_int {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket this request writes one `int`, and `bytes` outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    if result == 0 { bytes } else { 0 }
}
