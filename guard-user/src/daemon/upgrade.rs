//! The old daemon's side of an upgrade. [`handover`](super::handover) lists the steps.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use sd_notify::NotifyState;

use super::drain::Drain;
use super::handover::{Peer, notify};
use super::predecessors::Predecessors;
use super::state::{SAVE_TIMEOUT, State};
use super::{Daemon, Listeners, METRICS};

impl Daemon {
    pub(crate) fn upgrade(&mut self) -> Result<String> {
        self.compile().context(STAYS)?;
        self.hand_over(Peer::start(&self.program)?, Drain::default())
    }

    /// Hands over to a new container's daemon, if one has called.
    pub(super) fn answer_successor(&mut self) {
        if let Some(successor) = self.successors.as_ref().and_then(Peer::accept) {
            let result = self.hand_over(successor, Drain::in_container());
            self.shared.audit.action("upgrade", None, &result);
        }
    }

    fn hand_over(&mut self, successor: Peer, drain: Drain) -> Result<String> {
        self.apply_bans(SAVE_TIMEOUT);
        if let Some(control) = &mut self.control {
            control.listen_for_successors().context(STAYS)?;
        }
        let pid = match self.prepare(&successor) {
            Ok(pid) => pid,
            Err(error) => {
                if let Some(control) = &mut self.control {
                    control.close_for_successors();
                }
                return Err(error);
            }
        };
        notify(NotifyState::MainPid(pid));
        self.step_down(drain);
        successor.exchange()?;
        Ok(format!("process {pid} has taken over, and {} finishes its streams", std::process::id()))
    }

    /// Does steps 1 to 3. After an error this daemon accepts connections as before.
    fn prepare(&self, successor: &Peer) -> Result<u32> {
        successor.send(&self.handover_fds())?;
        let pid = successor.exchange()?;
        self.listeners.unlisten(&self.relay);
        if let Err(error) = self.relay.confirm().and_then(|()| successor.exchange()) {
            self.listeners.listen(&self.relay);
            return Err(error);
        }
        Ok(pid)
    }

    /// Does step 4.
    fn step_down(&mut self, drain: Drain) {
        if let Listeners::Namespaces(namespaces) = &self.listeners {
            self.shared.audit.metrics.counts.lock().kernel = namespaces.counters().collect();
        }
        self.listeners.close();
        if let Some(control) = &mut self.control {
            control.hand_over();
        }
        self.state = None;
        self.scrape = None;
        self.predecessors = Predecessors::default();
        self.successors = None;
        self.watch = None;
        self.drain = Some(drain);
        self.shared.host.drain();
    }

    fn handover_fds(&self) -> Vec<(String, BorrowedFd<'_>)> {
        let mut files = self.listeners.handover_fds();
        files.extend(self.scrape.as_ref().map(|listener| (METRICS.to_owned(), listener.as_fd())));
        files.extend(self.state.as_ref().map(State::handover_fds));
        files.extend(self.predecessors.handover_fds());
        files
    }
}

const STAYS: &str = "the running daemon stays";
