//! A safe face for io_uring. It owns all memory that the kernel may touch.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use socket2::Socket;

use super::buffers::{Buffers, Filled};

/// Each request names a key, which comes back with its completions. A key has at most one receive
/// and one send in flight, and its socket must stay open until both have ended.
pub(super) struct Ring {
    ring: IoUring,
    // It is never freed, since closing a ring does not wait for its requests.
    memory: ManuallyDrop<Memory>,
    /// Sends since the last wait that will complete as they are submitted.
    prompt_sends: usize,
}

struct Memory {
    buffers: Buffers,
    /// The buffers that the kernel may be reading, by key.
    sends: Vec<Option<Unsent>>,
    timeout: Box<Timespec>,
}

/// A buffer that has not been sent to its end. Outside the ring, the kernel has let go of it.
pub(super) struct Unsent {
    buffer: Vec<u8>,
    sent: usize,
}

pub(super) enum Completion {
    Accepted {
        key: usize,
        result: io::Result<Socket>,
        is_last: bool,
    },
    /// `None` is the end of the input.
    Received {
        key: usize,
        result: io::Result<Option<Filled>>,
        is_last: bool,
    },
    Sent {
        key: usize,
        buffer: Vec<u8>,
        result: io::Result<()>,
    },
    /// Part of a buffer is left, for [`Ring::resume_send`]. To drop it is to abandon the send.
    SentPart {
        key: usize,
        rest: Unsent,
    },
    Timer,
    /// The watched descriptor has been written to.
    Notified {
        is_last: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Accept,
    Receive,
    Send,
    Timer,
    Cancel,
    Watch,
}

impl Ring {
    /// Only the calling thread may use it.
    pub(super) fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_submit_all()
            .setup_cqsize(8 * ENTRIES)
            .build(ENTRIES)?;
        let buffers = Buffers::register(&ring)?;
        let memory = Memory { buffers, sends: Vec::new(), timeout: Box::default() };
        Ok(Self { ring, memory: ManuallyDrop::new(memory), prompt_sends: 0 })
    }

    pub(super) fn accept(&mut self, key: usize, listener: &Socket) -> io::Result<()> {
        let entry =
            opcode::AcceptMulti::new(Fd(listener.as_raw_fd())).flags(libc::SOCK_CLOEXEC).build();
        // SAFETY: the entry points to no memory.
        unsafe { self.push(entry, key, Operation::Accept) }
    }

    pub(super) fn receive(&mut self, key: usize, socket: &Socket) -> io::Result<()> {
        let entry = opcode::RecvMulti::new(Fd(socket.as_raw_fd()), Buffers::GROUP).build();
        // SAFETY: the kernel writes only to buffers of the group, which are never freed.
        unsafe { self.push(entry, key, Operation::Receive) }
    }

    /// Completes at each write to an eventfd, which must stay open.
    pub(super) fn watch(&mut self, notifier: BorrowedFd<'_>) -> io::Result<()> {
        let entry =
            opcode::PollAdd::new(Fd(notifier.as_raw_fd()), libc::POLLIN as u32).multi(true).build();
        // SAFETY: the entry points to no memory.
        unsafe { self.push(entry, 0, Operation::Watch) }
    }

    pub(super) fn send(&mut self, key: usize, socket: &Socket, buffer: Vec<u8>) -> io::Result<()> {
        let is_small = buffer.len() <= SMALL_SEND;
        let flags = if is_small { libc::MSG_DONTWAIT } else { 0 };
        self.send_rest(key, socket, Unsent { buffer, sent: 0 }, flags)?;
        self.prompt_sends += usize::from(is_small);
        Ok(())
    }

    pub(super) fn resume_send(
        &mut self,
        key: usize,
        socket: &Socket,
        rest: Unsent,
    ) -> io::Result<()> {
        self.send_rest(key, socket, rest, 0)
    }

    #[inline]
    fn send_rest(
        &mut self,
        key: usize,
        socket: &Socket,
        rest: Unsent,
        flags: i32,
    ) -> io::Result<()> {
        if self.memory.sends.len() <= key {
            self.memory.sends.resize_with(key + 1, || None);
        }
        let slot = &mut self.memory.sends[key];
        assert!(slot.is_none(), "a second send on one socket");
        let Unsent { buffer, sent } = slot.insert(rest);
        let bytes = &buffer[*sent..];
        let length = bytes.len().min(1 << 30) as u32;
        let entry = opcode::Send::new(Fd(socket.as_raw_fd()), bytes.as_ptr(), length)
            .flags(flags | libc::MSG_NOSIGNAL);
        // SAFETY: the slot was empty, and only this request's completion takes the buffer out.
        unsafe { self.push(entry.build(), key, Operation::Send) }
    }

    /// The request still gets its last completion.
    pub(super) fn cancel(&mut self, key: usize, operation: Operation) -> io::Result<()> {
        let entry = opcode::AsyncCancel::new(user_data(key, operation)).build();
        // SAFETY: the entry points to no memory.
        unsafe { self.push(entry.flags(squeue::Flags::SKIP_SUCCESS), key, Operation::Cancel) }
    }

    /// Call this at most once between two calls of [`wait`](Self::wait).
    pub(super) fn wake_after(&mut self, delay: Duration) -> io::Result<()> {
        *self.memory.timeout = delay.into();
        let entry = opcode::Timeout::new(&raw const *self.memory.timeout).build();
        // SAFETY: the box is never freed, and the kernel copies it when the entry is submitted.
        unsafe { self.push(entry, 0, Operation::Timer) }
    }

    pub(super) fn has_prompt_sends(&self) -> bool {
        self.prompt_sends > 0
    }

    /// Submits what has been asked for, and sleeps until something completes. Unless `is_urgent`,
    /// small sends do not count, which saves a system call for each token; one that found its
    /// socket full is then noticed with the next completion or timer.
    pub(super) fn wait(&mut self, is_urgent: bool) -> io::Result<()> {
        let prompt_sends = std::mem::take(&mut self.prompt_sends);
        tolerate(self.ring.submit_and_wait(if is_urgent { 1 } else { prompt_sends + 1 }))
    }

    /// Submits too, but sleeps for `window` unless very much completes.
    pub(super) fn gather(&mut self, window: Duration) -> io::Result<()> {
        let wanted = std::mem::take(&mut self.prompt_sends) + BATCH;
        let window = window.into();
        tolerate(
            self.ring.submitter().submit_with_args(wanted, &SubmitArgs::new().timespec(&window)),
        )
    }

    pub(super) fn next(&mut self) -> Option<Completion> {
        loop {
            let entry = self.ring.completion().next()?;
            let key = (entry.user_data() >> 3) as usize;
            let is_last = !cqueue::more(entry.flags());
            let result = usize::try_from(entry.result())
                .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
            return Some(match OPERATIONS[entry.user_data() as usize & 7] {
                Operation::Accept => {
                    // SAFETY: an accept's result is a new descriptor that nothing else owns.
                    let result = result.map(|fd| unsafe { Socket::from_raw_fd(fd as i32) });
                    Completion::Accepted { key, result, is_last }
                }
                Operation::Receive => {
                    let length = *result.as_ref().unwrap_or(&0);
                    // SAFETY: this completion hands the buffer over, with `length` bytes in it.
                    let mut filled = cqueue::buffer_select(entry.flags())
                        .map(|id| unsafe { Filled::new(id, length) });
                    if let Some(empty) = filled.take_if(|_| length == 0) {
                        self.give_back(empty);
                    }
                    Completion::Received { key, result: result.map(|_| filled), is_last }
                }
                Operation::Send => {
                    let mut rest = self.memory.sends[key].take()?;
                    rest.sent += *result.as_ref().unwrap_or(&0);
                    let is_full = entry.result() == -libc::EAGAIN;
                    if (result.is_ok() || is_full) && rest.sent < rest.buffer.len() {
                        return Some(Completion::SentPart { key, rest });
                    }
                    Completion::Sent { key, buffer: rest.buffer, result: result.map(drop) }
                }
                Operation::Watch => Completion::Notified { is_last },
                Operation::Timer => Completion::Timer,
                Operation::Cancel => continue,
            });
        }
    }

    pub(super) fn bytes<'a>(&'a self, filled: &'a Filled) -> &'a [u8] {
        self.memory.buffers.bytes(filled)
    }

    pub(super) fn give_back(&mut self, filled: Filled) {
        self.memory.buffers.give_back(filled);
    }

    /// # Safety
    ///
    /// Whatever the entry points to must stay valid for as long as the kernel may use it.
    unsafe fn push(
        &mut self,
        entry: squeue::Entry,
        key: usize,
        operation: Operation,
    ) -> io::Result<()> {
        let entry = entry.user_data(user_data(key, operation));
        // SAFETY: the caller's promise.
        while unsafe { self.ring.submission().push(&entry) }.is_err() {
            tolerate(self.ring.submit())?;
            // Those complete now, and may have been reaped by the next wait.
            self.prompt_sends = 0;
        }
        Ok(())
    }
}

fn user_data(key: usize, operation: Operation) -> u64 {
    (key as u64) << 3 | operation as u64
}

/// After these errors, the next call does what this one did not.
fn tolerate(result: io::Result<usize>) -> io::Result<()> {
    match result {
        Err(error)
            if !matches!(
                error.raw_os_error(),
                Some(libc::EINTR | libc::EBUSY | libc::EAGAIN | libc::ETIME)
            ) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

const OPERATIONS: [Operation; 6] = [
    Operation::Accept,
    Operation::Receive,
    Operation::Send,
    Operation::Timer,
    Operation::Cancel,
    Operation::Watch,
];
const ENTRIES: u32 = 1024;
/// This must stay well below the number of receive buffers.
const BATCH: usize = 64;
pub(super) const SMALL_SEND: usize = 4096;
