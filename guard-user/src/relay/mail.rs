//! How the daemon tells a relay thread what to do.

use std::sync::{Arc, mpsc};
use std::task::Waker;

use guard_engine::Session;
use parking_lot::Mutex;
use socket2::Socket;

use super::Route;
use super::outgoing::Outgoing;

pub(super) enum WorkerMessage {
    /// The number names the listener's group.
    Listen(u64, Arc<Socket>, Route),
    Unlisten(u64),
    Visit(Visit),
    /// It is dropped when the messages before it have been carried out.
    Confirm(#[expect(dead_code, reason = "its drop is the answer")] mpsc::Sender<()>),
}

/// Runs on every session.
pub(super) type Visit = Arc<dyn Fn(&mut Session, Outgoing<'_>) + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct Mailbox(Arc<Mutex<Vec<WorkerMessage>>>);

impl Mailbox {
    pub(super) fn post(&self, message: WorkerMessage, waker: &Waker) {
        self.0.lock().push(message);
        waker.wake_by_ref();
    }

    pub(super) fn take(&self) -> Vec<WorkerMessage> {
        std::mem::take(&mut self.0.lock())
    }
}
