//! Starts the relay and the kernel's hooks in the right order.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use clap::Args;
use guard_engine::{Host, Policy, VerdictSettings};
use log::{error, warn};

use super::gap::Gap;
use super::handover::Inheritance;
use super::listeners::PROXY;
use super::namespaces::Namespaces;
use super::predecessors::Predecessors;
use super::shut_ports::keep_shut;
use super::source::Watch;
use super::state::State;
use super::{Daemon, Listeners, Source, bans, boot_unit, pseudonym_key, validate};
use crate::audit::Audit;
use crate::control;
use crate::kernel::{self, Pins};
use crate::metrics::Metrics;
use crate::pool::Pool;
use crate::relay::{self, Certificates, Relay, Shared, Upstream};
use crate::verdict::Verdicts;

pub(crate) struct Plan {
    pub(crate) mode: Mode,
    pub(crate) source: Source,
    pub(crate) relay: relay::Options,
    pub(crate) container: ContainerOptions,
    /// The state folder, and whether it was asked for. The default may be out of reach.
    pub(crate) state: Option<(PathBuf, bool)>,
}

/// These do in a container what systemd and the package do on a host.
#[derive(Args, Default)]
pub(crate) struct ContainerOptions {
    /// Reload whenever the policy's file changes
    #[arg(long, requires = "policy")]
    watch: bool,
    /// Take over from a daemon that has this option and the same state folder, as in an upgrade
    #[arg(long)]
    take_over: bool,
    /// The host's /etc/systemd/system; it gets a unit that shuts the ports at boot
    #[arg(long, value_name = "DIR")]
    boot_unit: Option<PathBuf>,
}

pub(crate) enum Mode {
    /// Guards these ports of this thread's namespace, besides the policy's.
    Transparent(Vec<u16>),
    Proxy {
        listen: SocketAddr,
        upstream: Arc<Upstream>,
        /// An `https://` upstream's certificate must come from the CA in this PEM.
        ca: Option<String>,
    },
}

impl Plan {
    pub(crate) fn start(self, load: impl FnOnce(&Source) -> Result<Arc<Policy>>) -> Result<Daemon> {
        let mut inheritance = Inheritance::receive()?;
        if let Some((folder, _)) = self.state.as_ref().filter(|_| self.container.take_over) {
            inheritance.ask_running_daemon(folder)?;
        }
        let (folder, state) = self.claim(&mut inheritance)?;
        ensure!(
            state.is_some() || !self.container.take_over,
            "the state folder cannot be used, or another daemon has it and does not hand over"
        );
        let watch = self.container.watch.then(|| Watch::new(&self.source));
        let shut = state.as_ref().filter(|_| {
            inheritance.predecessor.is_none() && matches!(self.mode, Mode::Transparent(_))
        });
        let shut = shut.map(|state| (Pins::new(&state.folder), state.saved.clone()));
        let daemon = load(&self.source)
            .and_then(|policy| self.build(policy, folder.as_deref(), state, inheritance))
            .map(|daemon| Daemon { watch, ..daemon });
        if daemon.is_err()
            && let Some((pins, saved)) = &shut
            && let Err(error) = keep_shut(pins, saved)
        {
            error!("cannot keep the ports shut: {error:#}");
        }
        daemon
    }

    fn claim(&self, inheritance: &mut Inheritance) -> Result<(Option<PathBuf>, Option<State>)> {
        let Some((folder, was_asked_for)) = &self.state else { return Ok((None, None)) };
        match State::claim(folder, inheritance) {
            Ok(state) => {
                if state.is_none() {
                    warn!(
                        "another daemon has {}, so this one has no control socket; pass --state-dir",
                        folder.display()
                    );
                }
                Ok((Some(folder.clone()), state))
            }
            Err(error) if *was_asked_for => Err(error),
            Err(error) => {
                warn!("there is no audit log or control socket; pass --state-dir: {error:#}");
                Ok((None, None))
            }
        }
    }

    fn build(
        self,
        policy: Arc<Policy>,
        folder: Option<&Path>,
        state: Option<State>,
        mut inheritance: Inheritance,
    ) -> Result<Daemon> {
        let mut listeners = self.listeners(&policy, state.as_ref(), &mut inheritance)?;
        let certificates = match &self.mode {
            Mode::Proxy { upstream, ca, .. } => {
                Certificates::for_upstream(upstream, ca.as_deref())?
            }
            Mode::Transparent(_) => Certificates::default(),
        };
        let certificates = validate(&policy, &certificates, listeners.in_place().is_some())?;
        let metrics = Arc::new(Metrics::new());
        let mut verdicts = None;
        if let Some(settings) = policy.verdict() {
            verdicts = Some(Verdicts::start(
                settings,
                self.source.folder(),
                self.relay.threads(),
                &metrics,
            )?);
        }
        let mut host = Host::new(policy.clone())
            .with_calendar(|_| SystemTime::now())
            .with_executor(Arc::new(Pool::start(self.relay.threads())?));
        if let Some(verdicts) = &verdicts {
            host = host.with_check(VerdictSettings::CHECK, verdicts.clone());
        }
        match folder.map(pseudonym_key::read) {
            Some(Ok(key)) => host = host.with_pseudonym_key(key.as_bytes()),
            Some(Err(error)) => warn!("stand-ins will change at each start: {error:#}"),
            None => {}
        }
        if let Mode::Proxy { upstream, .. } = &self.mode {
            upstream.follow_name()?;
            if let Some(authority) = &upstream.authority {
                host = host.with_remote_server(authority);
            }
        }
        let host = Arc::new(host);
        let audit = Audit::open(folder, host.clone(), metrics)?;
        let shared = Shared {
            host,
            audit,
            certificates: Arc::new(ArcSwap::from_pointee(certificates)),
            verdicts,
        };
        let relay = Relay::start(&shared, &self.relay)?;
        let scrape = match policy.service().metrics {
            Some(address) if folder.is_some() => scrape_listener(address, &mut inheritance),
            _ => None,
        };
        let gap = state.as_ref().filter(|state| state.saved.has_guarded).and_then(|state| {
            let gap = Gap::find(&Pins::new(&state.folder), state.last_alive()?);
            let targets = listeners.in_place().map(|namespaces| namespaces.targets(&policy));
            Some(gap.describe(&targets.unwrap_or_default(), &state.saved))
        });
        if let (Some(units), Some(state)) = (&self.container.boot_unit, &state)
            && let Err(error) = boot_unit::install(units, &state.folder)
        {
            warn!("after a boot, servers will be open until this container runs: {error:#}");
        }

        let predecessor = match &inheritance.predecessor {
            Some(peer) => Some(peer.exchange()?),
            None => None,
        };
        if let Listeners::Namespaces(namespaces) = &mut listeners {
            namespaces.attach(&policy)?;
        }
        if let Some(peer) = &inheritance.predecessor {
            peer.exchange()?;
        }
        let mut predecessors = Predecessors::inherit(&mut inheritance);
        if let (Some(pid), Some(folder)) = (predecessor, folder)
            && !control::has_draining_socket(folder, pid)
        {
            predecessors.add_legacy(pid);
        }
        inheritance.decline_the_rest();

        if let Some(state) = &state {
            bans::restore(&state.saved, &shared.host);
        }
        if let Some(report) = gap.filter(|_| predecessor.is_none()) {
            warn!("{report}");
            shared.audit.event("gap", None, &report);
        }

        let mut daemon = Daemon {
            shared,
            relay,
            listeners,
            source: self.source,
            state,
            scrape,
            control: None,
            program: std::env::current_exe()?,
            predecessors,
            handover: inheritance.predecessor,
            drain: None,
            watch: None,
            takes_successors: self.container.take_over,
            successors: None,
            followed_at: Instant::now(),
            ticked_at: Instant::now(),
        };
        daemon.listeners.listen(&daemon.relay);
        daemon.follow(&policy)?;
        Ok(daemon)
    }

    fn listeners(
        &self,
        policy: &Policy,
        state: Option<&State>,
        inheritance: &mut Inheritance,
    ) -> Result<Listeners> {
        let (listen, upstream) = match &self.mode {
            Mode::Proxy { listen, upstream, .. } => (*listen, upstream.clone()),
            Mode::Transparent(ports) => {
                let mut namespaces = Namespaces::new(ports.clone(), state);
                ensure!(
                    !namespaces.targets(policy).is_empty(),
                    "no port to guard: pass --protect PORT, or add [[protect]] to the policy"
                );
                kernel::ensure_privileges()?;
                namespaces.load(policy, self.relay.threads(), inheritance)?;
                return Ok(Listeners::Namespaces(Box::new(namespaces)));
            }
        };
        let server = upstream.address();
        let same_host = listen.ip() == server.ip()
            || server.ip().is_unspecified()
            || (listen.ip().is_unspecified() && server.ip().is_loopback());
        ensure!(
            !same_host || listen.port() != server.port(),
            "--listen and --upstream are the same, so the proxy would call itself"
        );
        let mut with_tls = policy.service().tls().peekable();
        if with_tls.peek().is_some() && with_tls.all(|(port, _)| port != upstream.port) {
            warn!("{listen} is plain text: no tls table is for the upstream's port");
        }
        let mut sockets = inheritance.listeners(PROXY);
        if sockets.is_empty() {
            sockets = relay::listen(listen, self.relay.threads())?;
        }
        let address =
            sockets[0].local_addr()?.as_socket().context("the listener has no address")?;
        Ok(Listeners::Proxy { sockets, address, upstream })
    }
}

/// Metrics are not worth a failure to start.
fn scrape_listener(address: SocketAddr, inheritance: &mut Inheritance) -> Option<TcpListener> {
    let is_there = |listener: &TcpListener| {
        listener.local_addr().is_ok_and(|bound| bound == address || address.port() == 0)
    };
    let inherited = inheritance.take(super::METRICS).pop().map(TcpListener::from).filter(is_there);
    let open = || {
        let listener = match inherited {
            Some(listener) => listener,
            None => TcpListener::bind(address)?,
        };
        listener.set_nonblocking(true)?;
        std::io::Result::Ok(listener)
    };
    match open() {
        Ok(listener) => Some(listener),
        Err(error) => {
            warn!("there are no metrics; set [metrics] listen: {address}: {error}");
            None
        }
    }
}
