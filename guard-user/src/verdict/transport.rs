//! The transport to a scorer, and how much waits on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use guard_verdict::link::Endpoint;
use guard_verdict::proto::Request;
use prost::Message;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub(super) enum Transport {
    Ring(Box<Endpoint>),
    Channel { requests: UnboundedSender<Queued>, backlog: Arc<AtomicUsize> },
}

/// A request that counts towards its channel's backlog.
pub(super) struct Queued {
    request: Request,
    backlog: Arc<AtomicUsize>,
}

impl Transport {
    pub(super) fn channel() -> (Self, UnboundedReceiver<Queued>) {
        let (requests, queue) = unbounded_channel();
        (Self::Channel { requests, backlog: Arc::default() }, queue)
    }

    /// Returns whether the transport is still open.
    pub(super) fn send(&mut self, request: Request) -> bool {
        match self {
            Self::Ring(endpoint) => endpoint.send(&request).is_ok(),
            Self::Channel { requests, backlog } => {
                backlog.fetch_add(request.encoded_len(), Ordering::Relaxed);
                requests.send(Queued { request, backlog: backlog.clone() }).is_ok()
            }
        }
    }

    /// Whether the scorer has so much unread that it should take on nothing new.
    pub(super) fn is_backed_up(&self) -> bool {
        let backlog = match self {
            Self::Ring(endpoint) => endpoint.backlog(),
            Self::Channel { backlog, .. } => backlog.load(Ordering::Relaxed),
        };
        backlog > MAX_BACKLOG
    }
}

impl Queued {
    pub(super) fn take(self) -> Request {
        self.backlog.fetch_sub(self.request.encoded_len(), Ordering::Relaxed);
        self.request
    }
}

const MAX_BACKLOG: usize = 64 << 20;
