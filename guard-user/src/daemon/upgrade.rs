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
        self.apply_bans(SAVE_TIMEOUT);
        if let Some(control) = &mut self.control {
            control.listen_for_successors().context(STAYS)?;
        }
        let (successor, pid) = match self.start_successor() {
            Ok(started) => started,
            Err(error) => {
                if let Some(control) = &mut self.control {
                    control.close_for_successors();
                }
                return Err(error);
            }
        };
        notify(NotifyState::MainPid(pid));
        self.step_down();
        successor.exchange()?;
        Ok(format!("process {pid} has taken over, and {} finishes its streams", std::process::id()))
    }

    /// Does steps 1 to 3. After an error this daemon accepts connections as before.
    fn start_successor(&self) -> Result<(Peer, u32)> {
        let successor = Peer::start(&self.program, &self.handover_fds())?;
        let pid = successor.exchange()?;
        self.listeners.unlisten(&self.relay);
        if let Err(error) = self.relay.confirm().and_then(|()| successor.exchange()) {
            self.listeners.listen(&self.relay);
            return Err(error);
        }
        Ok((successor, pid))
    }

    /// Does step 4.
    fn step_down(&mut self) {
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
        self.drain = Some(Drain::default());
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
