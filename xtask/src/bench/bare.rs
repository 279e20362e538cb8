//! The floor: the daemon's own ring, passing bytes that it never looks at.

#[path = "../../../guard-user/src/relay/uring/buffers.rs"]
mod buffers;
#[expect(dead_code, reason = "the relay needs only a part of it")]
#[path = "../../../guard-user/src/relay/uring/ring.rs"]
mod ring;

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use anyhow::Result;
use slab::Slab;
use socket2::Socket;

use self::ring::{Completion, Ring};

/// One of a connection's two sockets. Its key is twice the connection's, or one more.
struct End {
    socket: Socket,
    waiting: Vec<u8>,
    /// `None` while the ring has it.
    spare: Option<Vec<u8>>,
    has_ended: bool,
}

pub(super) fn relay(listen: SocketAddr, server: SocketAddr) -> Result<()> {
    let mut ring = Ring::new()?;
    let listener = Socket::from(TcpListener::bind(listen)?);
    let mut connections = Slab::<[End; 2]>::new();
    let mut is_urgent = false;
    ring.accept(0, &listener)?;
    loop {
        ring.wait(std::mem::take(&mut is_urgent))?;
        while let Some(completion) = ring.next() {
            let receiver = match completion {
                Completion::Accepted { result, .. } => {
                    let ends = [End::new(result?)?, End::new(TcpStream::connect(server)?.into())?];
                    let id = connections.insert(ends);
                    (0..2)
                        .try_for_each(|n| ring.receive(2 * id + n, &connections[id][n].socket))?;
                    continue;
                }
                Completion::Received { key, result, is_last } => {
                    let ends = &mut connections[key / 2];
                    match result {
                        Ok(Some(filled)) => {
                            ends[1 - key % 2].waiting.extend_from_slice(ring.bytes(&filled));
                            ring.give_back(filled);
                        }
                        Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                        _ => ends[key % 2].has_ended = true,
                    }
                    if is_last && !ends[key % 2].has_ended {
                        ring.receive(key, &ends[key % 2].socket)?;
                    }
                    key ^ 1
                }
                Completion::Sent { key, mut buffer, .. } => {
                    buffer.clear();
                    connections[key / 2][key % 2].spare = Some(buffer);
                    key
                }
                Completion::SentPart { key, rest } => {
                    ring.resume_send(key, &connections[key / 2][key % 2].socket, rest)?;
                    continue;
                }
                _ => continue,
            };
            let ends = &mut connections[receiver / 2];
            let is_last = ends[1 - receiver % 2].has_ended;
            is_urgent |= ends[receiver % 2].flush(&mut ring, receiver, is_last)?;
            if ends.iter().all(|end| end.has_ended && end.spare.is_some()) {
                connections.remove(receiver / 2);
            }
        }
    }
}

impl End {
    fn new(socket: Socket) -> Result<Self> {
        socket.set_tcp_nodelay(true)?;
        Ok(Self { socket, waiting: Vec::new(), spare: Some(Vec::new()), has_ended: false })
    }

    /// Returns whether something waits for a send to complete.
    fn flush(&mut self, ring: &mut Ring, key: usize, is_last: bool) -> Result<bool> {
        if let Some(spare) = self.spare.take_if(|_| !self.waiting.is_empty()) {
            ring.send(key, &self.socket, std::mem::replace(&mut self.waiting, spare))?;
        } else if is_last && self.spare.is_some() {
            let _is_closed_already = self.socket.shutdown(Shutdown::Write);
        }
        Ok(self.spare.is_none() && (is_last || !self.waiting.is_empty()))
    }
}
