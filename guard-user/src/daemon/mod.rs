//! The daemon's own thread: it looks after the relay and the kernel's hooks, and does what
//! operators and systemd ask.

mod handover;
mod operate;
mod site;
mod sites;
mod source;
mod start;
mod state;

use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use guard_engine::{Offender, Place, Policy};
use jiff::Timestamp;
use log::{error, info, warn};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Signal, pidfd_send_signal};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use socket2::Socket;

use self::handover::{Peer, notify};
use self::sites::Sites;
pub(crate) use self::source::Source;
pub(crate) use self::start::{Duty, Plan, detach, vet};
use self::state::{Saved, State};
use crate::audit::Operator;
use crate::control::Control;
use crate::relay::{Relay, Route, Shared};

pub(crate) struct Daemon {
    shared: Shared,
    relay: Relay,
    front: Front,
    source: Source,
    state: Option<State>,
    scrape: Option<TcpListener>,
    /// As it was at the start, since a package replaces the file.
    program: PathBuf,
    /// It may still be finishing streams, which a reload must reach too.
    predecessor: Option<OwnedFd>,
    /// It waits to hear that this one is up.
    handover: Option<Peer>,
    successor: Option<u32>,
}

/// How clients come to the daemon.
enum Front {
    Sites(Box<Sites>),
    Proxy { listeners: Vec<Arc<Socket>>, address: SocketAddr, upstream: SocketAddr },
}

/// Each is readable once its signal has come.
pub(crate) struct Signals {
    stop: UnixStream,
    reload: UnixStream,
}

impl Daemon {
    /// Where a proxy listens.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        if let Front::Proxy { address, .. } = self.front { Some(address) } else { None }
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
        let control = Control::start(self.state.as_ref().map(|own| &*own.folder), scrape)?;
        self.announce()?;
        let mut ticked = Instant::now();
        while self.successor.is_none() && self.wait(&signals, Some(control.as_fd()))? {
            for call in control.take() {
                if self.successor.is_none() {
                    call(&mut self);
                }
            }
            self.sites().for_each(|site| site.kernel.tend());
            if ticked.elapsed() >= TICK && self.successor.is_none() {
                ticked = Instant::now();
                self.tick();
            }
        }
        drop(control);
        if self.successor.is_some() {
            self.drain(&signals)?;
        } else {
            notify(NotifyState::Stopping);
        }
        self.shared.audit.event("stop", None, &format!("process {}", std::process::id()));
        self.shared.audit.finish();
        match &self.front {
            Front::Sites(sites) if self.successor.is_none() => {
                let counters: Vec<_> =
                    sites.counters().map(|(name, count)| format!("{name}={count}")).collect();
                info!("stopping; kernel counters: {}", counters.join(" "));
            }
            _ => info!("stopping"),
        }
        Ok(())
    }

    /// All of the new policy applies, or none of it.
    pub(crate) fn reload(&mut self) -> Result<String> {
        let (before, policy) = (self.shared.host.policy(), self.source.load().context(STAYS)?);
        let scorer = policy.verdict().map(|settings| &settings.scorer);
        let is_same_scorer =
            scorer.is_none() || scorer == self.shared.verdicts.as_ref().map(|own| &own.scorer);
        ensure!(
            is_same_scorer && policy.service().metrics == before.service().metrics,
            "{STAYS}: a new scorer in [verdict], or another address in [metrics], needs `streamguard upgrade`"
        );
        let earlier = self.shared.certificates.lock().clone();
        let certificates = vet(&policy, &earlier, self.address().is_none()).context(STAYS)?;
        // Before a new port is steered, whose first client may speak TLS.
        *self.shared.certificates.lock() = certificates;
        if let Err(error) = self.follow(&policy) {
            *self.shared.certificates.lock() = earlier;
            return self.follow(&before).and(Err(error)).context(STAYS);
        }
        self.shared.host.reload(policy.clone());
        self.predecessor.take_if(|process| pidfd_send_signal(process, Signal::HUP).is_err());
        self.apply_bans();
        Ok(format!("reloaded: revision {}", policy.revision()))
    }

    /// See [`handover`] for the steps.
    pub(crate) fn upgrade(&mut self) -> Result<String> {
        self.source.load().context("the running daemon stays")?;
        self.apply_bans();
        let successor = Peer::start(&self.program, &self.bequest())?;
        let pid = successor.exchange()?;
        let groups: Vec<_> = self.sites().map(|site| site.kernel.namespace.id).chain([0]).collect();
        groups.into_iter().for_each(|group| self.relay.unlisten(group));
        if let Err(error) = self.relay.confirm().and_then(|()| successor.exchange()) {
            self.listen();
            return Err(error);
        }
        notify(NotifyState::MainPid(pid));
        match &mut self.front {
            Front::Sites(sites) => sites.all.clear(),
            Front::Proxy { listeners, .. } => listeners.clear(),
        }
        (self.successor, self.state, self.scrape) = (Some(pid), None, None);
        self.shared.host.drain();
        successor.exchange()?;
        Ok(format!("process {pid} has taken over, and {} finishes its streams", std::process::id()))
    }

    /// Logs and records how an action has ended.
    pub(crate) fn note(&self, action: &str, operator: Option<Operator>, result: &Result<String>) {
        match result {
            Ok(message) => info!("{message}"),
            Err(error) => error!("{error:#}"),
        }
        // A policy's error goes on with the line that it is about, which may hold a secret.
        let detail = result.as_ref().map_or_else(|error| format!("failed: {error}"), Clone::clone);
        self.shared.audit.event(action, operator, detail.lines().next().unwrap_or_default());
    }

    fn announce(&mut self) -> Result<()> {
        let policy = self.shared.host.policy();
        let duty = match &self.front {
            Front::Proxy { address, upstream, .. } => {
                format!("listening on {address} for {upstream}")
            }
            Front::Sites(sites) => {
                let ports: Vec<_> =
                    site::ports(&sites.entries(&policy)).iter().map(u16::to_string).collect();
                format!("protecting port {}", ports.join(", "))
            }
        };
        self.relay.confirm()?;
        self.apply_bans();
        let detail = format!(
            "process {}, version {}, revision {}",
            std::process::id(),
            env!("CARGO_PKG_VERSION"),
            policy.revision()
        );
        self.shared.audit.event("start", None, &detail);
        notify(NotifyState::Ready);
        let _may_have_left = self.handover.take().map(|peer| peer.tell());
        info!("ready: {duty}");
        Ok(())
    }

    /// Returns whether to go on.
    fn wait(&mut self, signals: &Signals, control: Option<BorrowedFd<'_>>) -> Result<bool> {
        let sites =
            if let Front::Sites(sites) = &self.front { Some(sites.all.values()) } else { None };
        let others =
            sites.into_iter().flatten().flat_map(|site| site.kernel.descriptors()).chain(control);
        let descriptors = [signals.stop.as_fd(), self.relay.failure(), signals.reload.as_fd()]
            .into_iter()
            .chain(others);
        let mut polled: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut polled, Some(&TICK.try_into()?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for events"),
        }
        let [stops, has_failed, reloads] = [0, 1, 2].map(|own| !polled[own].revents().is_empty());
        if has_failed {
            bail!("a relay thread has stopped");
        }
        if reloads {
            let _signals = (&signals.reload).read(&mut [0; 64])?;
            let result = self.reload();
            self.note("reload", None, &result);
        }
        Ok(!stops)
    }

    fn tick(&mut self) {
        // Only while every relay thread turns its loop.
        match self.relay.confirm() {
            Ok(()) => notify(NotifyState::Watchdog),
            Err(error) => error!("{error}"),
        }
        self.follow(&self.shared.host.policy()).unwrap_or_else(|error| warn!("{error:#}"));
        self.apply_bans();
    }

    /// Until no exchange has been seen for a while. A busy client is told to reconnect by then.
    fn drain(&mut self, signals: &Signals) -> Result<()> {
        let (start, mut busy_at) = (Instant::now(), Instant::now());
        while busy_at.elapsed() < QUIET
            && start.elapsed() < LONGEST_DRAIN
            && self.wait(signals, None)?
        {
            if !self.relay.visit(|session| (!session.is_idle()).then_some(()))?.is_empty() {
                busy_at = Instant::now();
            }
        }
        Ok(())
    }

    fn follow(&mut self, policy: &Policy) -> Result<()> {
        match &mut self.front {
            Front::Sites(sites) if self.successor.is_none() => {
                sites.follow(policy, &self.relay, &self.shared.audit)
            }
            _ => Ok(()),
        }
    }

    fn listen(&self) {
        match &self.front {
            Front::Sites(sites) => sites.all.values().for_each(|site| site.listen(&self.relay)),
            Front::Proxy { listeners, address, upstream } => {
                self.relay.listen(
                    0,
                    listeners,
                    &Route::Proxy { port: address.port(), server: *upstream },
                );
            }
        }
    }

    /// Gives them to the kernel, and saves them with all else that the next daemon needs.
    fn apply_bans(&mut self) {
        let (policy, now) = (self.shared.host.policy(), Instant::now());
        let mut bans = self.shared.host.bans(now);
        let address = |(offender, _): &(_, _)| {
            if let Offender::Address(own) = offender { Some(*own) } else { None }
        };
        let addresses: Vec<_> =
            bans.iter().filter_map(address).filter(|_| !policy.monitors()).collect();
        self.sites().for_each(|site| site.kernel.shut_out(&addresses));

        let Some(state) = &mut self.state else { return };
        // Rounded up to a minute, or the two clocks' jitter would have it written at each tick.
        let end = |end: Instant| {
            (Timestamp::now().as_second() + (end - now).as_secs() as i64) / 60 * 60 + 60
        };
        bans.sort_by_cached_key(|(offender, _)| offender.to_string());
        let entries =
            if let Front::Sites(sites) = &self.front { sites.entries(&policy) } else { Vec::new() };
        let shut = entries
            .iter()
            .filter(|own| own.place == Place::Host && policy.service().refuses_when_down);
        state.save(Saved {
            has_guarded: !entries.is_empty(),
            shut_ports: shut.map(|own| own.port).collect(),
            bans: bans.into_iter().map(|(offender, at)| (offender.to_string(), end(at))).collect(),
        });
    }

    fn bequest(&self) -> Vec<(String, BorrowedFd<'_>)> {
        let groups = match &self.front {
            Front::Sites(sites) => {
                sites.all.values().map(|site| (site.name(), &site.listeners)).collect()
            }
            Front::Proxy { listeners, .. } => vec![(PROXY.to_owned(), listeners)],
        };
        let listeners = groups
            .into_iter()
            .flat_map(|(name, all)| all.iter().map(move |own| (name.clone(), own.as_fd())));
        let scrape = self.scrape.as_ref().map(|own| (METRICS.to_owned(), own.as_fd()));
        listeners.chain(scrape).chain(self.state.as_ref().map(State::bequest)).collect()
    }

    fn sites(&mut self) -> impl Iterator<Item = &mut site::Site> {
        let sites = if let Front::Sites(sites) = &mut self.front {
            Some(sites.all.values_mut())
        } else {
            None
        };
        sites.into_iter().flatten()
    }
}

impl Signals {
    fn catch() -> Result<Self> {
        let pipe = |signals: &[i32]| {
            let (receiver, sender) = UnixStream::pair()?;
            for &signal in signals {
                signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
            }
            anyhow::Ok(receiver)
        };
        Ok(Self { stop: pipe(&[SIGINT, SIGTERM])?, reload: pipe(&[SIGHUP])? })
    }
}

fn good_state(policy: &Policy) -> &'static str {
    if policy.monitors() { "monitored" } else { "protected" }
}

const STAYS: &str = "the old policy stays";
/// Names of sockets that are handed on.
const PROXY: &str = "proxy";
const METRICS: &str = "metrics";
/// Also how often containers are looked for.
const TICK: Duration = Duration::from_millis(500);
const QUIET: Duration = Duration::from_secs(2);
const LONGEST_DRAIN: Duration = Duration::from_secs(3600);
