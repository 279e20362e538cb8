//! The daemon's own thread: it looks after the relay and the kernel's hooks, and does what
//! operators and systemd ask.

mod bans;
mod boot_unit;
mod discovery;
mod drain;
mod gap;
mod gatekeeper;
mod handover;
mod listeners;
mod namespaces;
mod netns;
mod operate;
mod pods;
mod port_states;
mod predecessors;
pub(crate) mod pseudonym_key;
mod reload;
mod shut_ports;
mod signals;
mod source;
mod start;
mod state;
mod status;
mod target;
mod upgrade;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use guard_engine::Policy;
use log::{error, info, warn};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use sd_notify::NotifyState;
use socket2::Socket;

use self::drain::{Drain, Exit};
use self::handover::{Peer, notify};
use self::listeners::Listeners;
pub(crate) use self::predecessors::LEGACY_DETAIL;
use self::predecessors::Predecessors;
pub(crate) use self::reload::validate;
pub(crate) use self::shut_ports::{detach, shut};
use self::signals::Signals;
pub(crate) use self::source::Source;
use self::source::Watch;
pub(crate) use self::start::{ContainerOptions, Mode, Plan};
use self::state::State;
use crate::control::Control;
use crate::relay::{Relay, Shared};

pub(crate) struct Daemon {
    shared: Shared,
    relay: Relay,
    listeners: Listeners,
    source: Source,
    state: Option<State>,
    scrape: Option<TcpListener>,
    /// It is there once the daemon serves.
    control: Option<Control>,
    /// The path as it was at the start, since a package replaces the file.
    program: PathBuf,
    predecessors: Predecessors,
    /// The predecessor, while it waits to hear that this one is up.
    handover: Option<Peer>,
    /// It is there once a successor has taken over.
    drain: Option<Drain>,
    watch: Option<Watch>,
    /// Whether a new container's daemon may take over. It then calls on `successors`.
    takes_successors: bool,
    successors: Option<Socket>,
    ticked_at: Instant,
    followed_at: Instant,
}

impl Daemon {
    /// Where a proxy listens.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        if let Listeners::Proxy { address, .. } = self.listeners { Some(address) } else { None }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drain.is_some()
    }

    /// Runs until SIGTERM or SIGINT, or until a successor has taken over and the last stream ended.
    pub(crate) fn serve(mut self) -> Result<()> {
        // A panic's message may quote the text that it was about.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            error!("a panic at {place}; this is a bug, please report it");
        }));
        let signals = Signals::catch()?;
        let scrape = self.scrape.as_ref().map(TcpListener::try_clone).transpose()?;
        let folder = self.state.as_ref().map(|state| &*state.folder);
        self.control = Some(Control::start(folder, scrape, self.shared.audit.clone())?);
        self.successors = folder.filter(|_| self.takes_successors).map(Peer::listen).transpose()?;
        self.announce()?;
        while !self.is_draining() && self.turn(&signals)? {}
        if self.is_draining() {
            self.drain(&signals)?;
            info!("stopping");
        } else {
            self.stop();
        }
        Ok(())
    }

    fn announce(&mut self) -> Result<()> {
        let policy = self.shared.host.policy();
        self.relay.confirm()?;
        self.apply_bans(Duration::ZERO);
        let detail = format!(
            "process {}, version {}, revision {}",
            std::process::id(),
            env!("CARGO_PKG_VERSION"),
            policy.revision()
        );
        self.shared.audit.event("start", None, &detail);
        notify(NotifyState::Ready);
        if let Some(predecessor) = self.handover.take() {
            let _may_have_left = predecessor.tell();
        }
        info!("ready: {}", self.listeners.describe(&policy));
        Ok(())
    }

    fn stop(&mut self) {
        self.control = None;
        notify(NotifyState::Stopping);
        self.apply_bans(state::SAVE_TIMEOUT);
        self.finish_audit(SYSLOG_TIMEOUT);
        if let Listeners::Namespaces(namespaces) = &self.listeners {
            let counters: Vec<_> =
                namespaces.counters().map(|(name, count)| format!("{name}={count}")).collect();
            info!("stopping; kernel counters: {}", counters.join(" "));
        } else {
            info!("stopping");
        }
    }

    fn finish_audit(&self, syslog_timeout: Duration) {
        self.shared.audit.event("stop", None, &format!("process {}", std::process::id()));
        self.shared.audit.finish(syslog_timeout);
    }

    /// Waits up to a tick for work, and does it. Returns false once it has been told to stop.
    fn turn(&mut self, signals: &Signals) -> Result<bool> {
        let [stops, has_failed, reloads] = self.wait(signals)?;
        if has_failed {
            bail!("a relay thread has stopped");
        }
        if reloads {
            signals.clear_reload()?;
            self.reload_and_record();
        }
        if stops {
            match &mut self.drain {
                Some(drain) if drain.exit != Exit::DrainedOrStopped => drain.exit = Exit::Drained,
                _ => return Ok(false),
            }
            signals.clear_stop()?;
        }
        let has_listener =
            self.listeners.in_place_mut().is_some_and(|it| it.gatekeeper.poll_events());
        if has_listener && self.followed_at.elapsed() >= REST {
            self.follow_in_force();
        }
        self.answer_successor();
        for call in self.control.as_ref().map(Control::take).unwrap_or_default() {
            call(self);
        }
        for netns in self.listeners.namespaces_mut() {
            netns.kernel.poll_events();
        }
        if self.ticked_at.elapsed() >= TICK {
            self.ticked_at = Instant::now();
            self.tick();
        }
        Ok(true)
    }

    /// Returns whether a stop signal, a relay thread's failure and a reload signal have come.
    fn wait(&self, signals: &Signals) -> Result<[bool; 3]> {
        let gatekeeper = self.listeners.in_place().map(|namespaces| &namespaces.gatekeeper);
        let timeout = if gatekeeper.is_some_and(|it| it.is_woken()) { REST } else { TICK };
        let mut polled: Vec<_> =
            [signals.stop.as_fd(), self.relay.failure(), signals.reload.as_fd()]
                .into_iter()
                .chain(self.listeners.namespaces().flat_map(|netns| netns.kernel.descriptors()))
                .chain(gatekeeper.and_then(|gatekeeper| gatekeeper.descriptor()))
                .chain(self.successors.as_ref().map(Socket::as_fd))
                .chain(self.control.as_ref().map(Control::as_fd))
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
        match poll(&mut polled, Some(&timeout.try_into()?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for events"),
        }
        Ok([0, 1, 2].map(|index| !polled[index].revents().is_empty()))
    }

    fn tick(&mut self) {
        self.report_health();
        if let Some(control) = &mut self.control {
            control.restore_socket();
        }
        if self.watch.as_mut().is_some_and(|watch| watch.has_changed(&self.source)) {
            self.reload_and_record();
        }
        self.follow_in_force();
        self.apply_bans(Duration::ZERO);
    }

    fn reload_and_record(&mut self) {
        let result = self.reload();
        self.shared.audit.action("reload", None, &result);
    }

    fn follow_in_force(&mut self) {
        if let Err(error) = self.follow(&self.shared.host.policy()) {
            warn!("{error:#}");
        }
        self.followed_at = Instant::now();
    }

    /// Feeds systemd's watchdog, but only while every relay thread turns its loop.
    fn report_health(&self) {
        self.shared.audit.check_writer();
        if self.is_draining() {
            return;
        }
        match self.relay.confirm() {
            Ok(()) => notify(NotifyState::Watchdog),
            Err(error) => error!("{error}"),
        }
    }

    fn follow(&mut self, policy: &Policy) -> Result<()> {
        match &mut self.listeners {
            Listeners::Namespaces(namespaces) if self.drain.is_none() => {
                namespaces.follow(policy, &self.relay, &self.shared.audit)
            }
            _ => Ok(()),
        }
    }
}

/// The name under which the metrics' listener is handed on.
const METRICS: &str = "metrics";
/// Also how often containers are looked for.
const TICK: Duration = Duration::from_millis(500);
/// However many events come, the processes are not looked through again sooner than this.
const REST: Duration = Duration::from_millis(50);
const SYSLOG_TIMEOUT: Duration = Duration::from_secs(2);
