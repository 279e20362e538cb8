//! Carries messages through two rings of shared memory.
//!
//! The daemon makes the memory and sends it, with an eventfd, over the sidecar's Unix socket. That
//! socket's hang-up tells each side of the other's death. The sidecar wakes the daemon by the
//! eventfd. The daemon wakes the sidecar by a byte on the socket, because a peer could make a
//! write to a shared eventfd block.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use guard_common::ring::{Corrupt, HEADER_WORDS, Moved, Reader, Writer, split_message};
use log::{info, warn};
use parking_lot::Mutex;
use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::Service;
use crate::region::Region;

/// One side of a link. No call on it blocks.
pub struct Endpoint {
    region: Region,
    outbound: (Range<usize>, Writer),
    inbound: (Range<usize>, Reader),
    /// The bytes from `sent` on have not yet fitted into the ring.
    outbox: Vec<u8>,
    sent: usize,
    inbox: Vec<u8>,
    max_message_bytes: usize,
    notifier: Notifier,
}

enum Notifier {
    Socket(Arc<Socket>),
    Event(OwnedFd),
}

/// The daemon's side of a new link.
pub struct Link {
    pub endpoint: Endpoint,
    /// This socket hangs up when the sidecar is gone.
    pub socket: Arc<Socket>,
    pub capacity: usize,
}

/// Connects to a sidecar, which will write to the eventfd `notifier` whenever it has answered.
pub fn connect(path: &Path, notifier: BorrowedFd<'_>) -> io::Result<Link> {
    let socket = Arc::new(Socket::new(Domain::UNIX, Type::SEQPACKET, None)?);
    socket.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
    socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    socket.connect(&SockAddr::unix(path)?)?;
    let memory = Region::create(ANSWERS.end)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let files = [memory.as_fd(), notifier];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&*socket, &[IoSlice::new(GREETING)], &mut control, SendFlags::NOSIGNAL)?;
    let mut capacity = [0; 4];
    (&*socket).read_exact(&mut capacity).map_err(|error| {
        io::Error::other(format!("it is stalled, or of another version: {error}"))
    })?;
    let endpoint = Endpoint::new(
        &memory,
        (REQUESTS, ANSWERS),
        MAX_ANSWER_BYTES,
        Notifier::Socket(socket.clone()),
    )?;
    Ok(Link { endpoint, socket, capacity: u32::from_le_bytes(capacity) as usize })
}

/// Listens at `path`, in place of any dead sidecar's socket. Its owner and group may connect.
pub fn listen(path: &Path) -> io::Result<Socket> {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};
    let address = SockAddr::unix(path)?;
    let socket = || Socket::new(Domain::UNIX, Type::SEQPACKET, None);
    let is_socket = path.metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && socket()?
            .connect(&address)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    let listener = socket()?;
    listener.bind(&address)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o660))?;
    listener.listen(64)?;
    Ok(listener)
}

/// Serves each daemon thread that connects, on a thread of its own.
pub fn serve(listener: &Socket, service: &Arc<Service>) -> io::Result<()> {
    loop {
        let (socket, _) = listener.accept()?;
        let service = service.clone();
        std::thread::Builder::new().name("link".into()).spawn(move || {
            match serve_connection(&socket, &service) {
                Ok(()) => info!("a daemon has left"),
                Err(error) => warn!("a daemon's link has ended: {error}"),
            }
        })?;
    }
}

/// Performs the sidecar's side of the handshake.
pub fn accept(socket: &Socket, capacity: usize) -> io::Result<Endpoint> {
    let mut greeting = [0; 64];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length = recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut greeting)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes;
    let files: Vec<_> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
        _ => Vec::new(),
    };
    let (true, Ok([memory, notifier])) =
        (greeting.get(..length) == Some(GREETING), <[_; 2]>::try_from(files))
    else {
        return Err(io::Error::other("it is no streamguard daemon, or of another version"));
    };
    let endpoint =
        Endpoint::new(&memory, (ANSWERS, REQUESTS), MAX_REQUEST_BYTES, Notifier::Event(notifier))?;
    rustix::net::send(socket, &(capacity as u32).to_le_bytes(), SendFlags::NOSIGNAL)?;
    Ok(endpoint)
}

fn serve_connection(mut socket: &Socket, service: &Arc<Service>) -> io::Result<()> {
    let endpoint = Arc::new(Mutex::new(accept(socket, service.capacity())?));
    let answering = endpoint.clone();
    // A broken link shows below, at the next receive.
    let mut connection = service.connect(move |answer| drop(answering.lock().send(&answer)));
    loop {
        let requests = endpoint.lock().receive()?;
        for request in requests {
            connection.handle(request);
        }
        if socket.read(&mut [0])? == 0 {
            return Ok(());
        }
    }
}

impl Endpoint {
    /// Sends a message. What does not fit into the ring follows at a later
    /// [`receive`](Self::receive).
    pub fn send(&mut self, message: &impl Message) -> io::Result<()> {
        self.outbox.extend_from_slice(&(message.encoded_len() as u64).to_le_bytes());
        message.encode(&mut self.outbox)?;
        self.outbox.resize(self.outbox.len().next_multiple_of(8), 0);
        self.flush()
    }

    /// Returns the messages that have arrived. Call it once at first, and after each wake-up.
    pub fn receive<M: Message + Default>(&mut self) -> io::Result<Vec<M>> {
        let ring = &self.region.words()[self.inbound.0.clone()];
        let reader = &mut self.inbound.1;
        let moved = reader.read(ring, |word| self.inbox.extend_from_slice(&word));
        self.notify_peer(moved)?;
        let mut messages = Vec::new();
        let mut rest = &self.inbox[..];
        while let Some((message, after)) =
            split_message(rest, self.max_message_bytes).map_err(|Corrupt| corrupt())?
        {
            messages.push(M::decode(message)?);
            rest = after;
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        if self.inbox.is_empty() {
            self.inbox.shrink_to(RETAINED_CAPACITY);
        }
        self.flush()?;
        Ok(messages)
    }

    /// Returns how many bytes wait for the peer to make room.
    pub fn backlog(&self) -> usize {
        self.outbox.len() - self.sent
    }

    fn new(
        memory: &OwnedFd,
        (out, back): (Range<usize>, Range<usize>),
        max_message_bytes: usize,
        notifier: Notifier,
    ) -> io::Result<Self> {
        Ok(Self {
            region: Region::map(memory, ANSWERS.end)?,
            outbound: (out, Writer::default()),
            inbound: (back, Reader::default()),
            outbox: Vec::new(),
            sent: 0,
            inbox: Vec::new(),
            max_message_bytes,
            notifier,
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.outbox.is_empty() {
            return Ok(());
        }
        let ring = &self.region.words()[self.outbound.0.clone()];
        let writer = &mut self.outbound.1;
        let moved = writer.write(ring, self.outbox[self.sent..].as_chunks().0);
        self.sent += 8 * self.notify_peer(moved)?;
        if self.sent >= self.outbox.len() / 2 {
            self.outbox.drain(..std::mem::take(&mut self.sent));
            self.outbox.shrink_to(RETAINED_CAPACITY.max(2 * self.outbox.len()));
        }
        Ok(())
    }

    fn notify_peer(&self, moved: Result<Moved, Corrupt>) -> io::Result<usize> {
        let Moved { words, wakes_peer } = moved.map_err(|Corrupt| corrupt())?;
        // If either fails, the peer has wake-ups enough waiting, or is gone.
        let _ = match &self.notifier {
            _ if !wakes_peer => Ok(0),
            Notifier::Socket(socket) => {
                rustix::net::send(&**socket, b"!", SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
            }
            Notifier::Event(event) => rustix::io::write(event, &1_u64.to_ne_bytes()),
        };
        Ok(words)
    }
}

fn corrupt() -> io::Error {
    io::Error::other("the peer has corrupted the shared memory")
}

/// The greeting identifies the version of the layout below, and of the messages.
const GREETING: &[u8] = b"streamguard verdict 1";
/// The rings' ranges are in words. Requests get 1 MiB, and answers 128 KiB.
const REQUESTS: Range<usize> = 0..HEADER_WORDS + (1 << 17);
const ANSWERS: Range<usize> = REQUESTS.end..REQUESTS.end + HEADER_WORDS + (1 << 14);
pub(crate) const MAX_REQUEST_BYTES: usize = 1 << 30;
const MAX_ANSWER_BYTES: usize = 64 * 1024;
const RETAINED_CAPACITY: usize = 64 * 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
