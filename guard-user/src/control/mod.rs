//! The control socket and the metrics' port. Their thread carries calls to the daemon's own, and
//! to the older processes that still drain.

pub(crate) mod client;
mod draining;
mod predecessors;
mod scrape;
mod server;
pub(crate) mod socket;

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow, ensure};
use log::warn;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tonic::transport::Server;
use tonic::{Response, Status};

use self::draining::DrainingService;
use self::predecessors::Predecessors;
use self::proto::control_server::ControlServer;
use self::proto::draining_server::DrainingServer;
use self::server::ControlService;
use crate::audit::Audit;
use crate::daemon::Daemon;

#[allow(unreachable_pub, clippy::all)]
pub(crate) mod proto {
    tonic::include_proto!("streamguard.control.v1");
}

pub(crate) struct Control {
    calls: mpsc::Receiver<Call>,
    /// It is readable when there are calls.
    notifications: UnixStream,
    runtime: Handle,
    service: ControlService,
    state: Option<PathBuf>,
    /// These tasks pass to a successor. Dropping a set ends its tasks.
    duties: JoinSet<()>,
    control_server: JoinSet<()>,
    draining_server: JoinSet<()>,
    has_failed_to_listen: bool,
}

type Call = Box<dyn FnOnce(&mut Daemon) + Send>;
type Reply<T> = Result<Response<T>, Status>;

/// Runs work on the daemon's thread.
#[derive(Clone)]
struct DaemonHandle {
    calls: mpsc::Sender<Call>,
    notifier: Arc<UnixStream>,
}

impl Control {
    pub(crate) fn start(
        state: Option<&Path>,
        metrics: Option<TcpListener>,
        audit: Audit,
    ) -> Result<Self> {
        let (sender, calls) = mpsc::channel();
        let (notifier, notifications) = UnixStream::pair()?;
        notifier.set_nonblocking(true)?;
        notifications.set_nonblocking(true)?;
        let daemon = DaemonHandle { calls: sender, notifier: Arc::new(notifier) };
        let predecessors = Arc::new(Predecessors::new(state, daemon.clone()));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut control = Self {
            calls,
            notifications,
            runtime: runtime.handle().clone(),
            service: ControlService { daemon, predecessors: predecessors.clone(), audit },
            state: state.map(Path::to_owned),
            duties: JoinSet::new(),
            control_server: JoinSet::new(),
            draining_server: JoinSet::new(),
            has_failed_to_listen: false,
        };
        control.listen()?;
        control.duties.spawn_on(predecessors.keep_in_sync(), runtime.handle());
        if let Some(listener) = metrics {
            let _inside = runtime.enter();
            let listener = tokio::net::TcpListener::from_std(listener)?;
            control.duties.spawn(scrape::serve(listener, control.service.clone()));
        }
        std::thread::Builder::new()
            .name("control".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(control)
    }

    /// Call this whenever the descriptor is readable.
    pub(crate) fn take(&self) -> Vec<Call> {
        let _may_be_silent = (&self.notifications).read(&mut [0; 256]);
        self.calls.try_iter().collect()
    }

    /// Opens the socket on which successors reach this process. It comes before the handover, so
    /// that their first command finds it.
    pub(crate) fn listen_for_successors(&mut self) -> Result<()> {
        let Some(state) = &self.state else { return Ok(()) };
        let _inside = self.runtime.enter();
        // Operators must not use it, since only the control socket records what they do.
        let incoming = socket::listen(&socket::draining(state, std::process::id()), 0o600)?;
        let service = DrainingServer::new(DrainingService(self.service.daemon.clone()))
            .max_decoding_message_size(usize::MAX);
        self.draining_server = JoinSet::new();
        self.draining_server.spawn(async {
            let _never_ends = Server::builder().serve_with_incoming(service, incoming).await;
        });
        Ok(())
    }

    pub(crate) fn close_for_successors(&mut self) {
        self.draining_server = JoinSet::new();
        if let Some(state) = &self.state {
            let _was_not_open = std::fs::remove_file(socket::draining(state, std::process::id()));
        }
    }

    /// Leaves the control socket, the metrics' port and the older processes to a successor.
    pub(crate) fn hand_over(&mut self) {
        self.duties = JoinSet::new();
        self.control_server = JoinSet::new();
    }

    /// Makes this process's socket anew if somebody has deleted it.
    pub(crate) fn restore_socket(&mut self) {
        let Some(state) = &self.state else { return };
        let is_draining = self.control_server.is_empty();
        let path = if is_draining {
            socket::draining(state, std::process::id())
        } else {
            socket::control(state)
        };
        if path.try_exists().unwrap_or(true) {
            return;
        }
        let restored = if is_draining { self.listen_for_successors() } else { self.listen() };
        match &restored {
            Ok(()) => warn!("{} was deleted, and has been made anew", path.display()),
            Err(error) if !self.has_failed_to_listen => warn!("{error:#}"),
            Err(_) => {}
        }
        self.has_failed_to_listen = restored.is_err();
    }

    fn listen(&mut self) -> Result<()> {
        let Some(state) = &self.state else { return Ok(()) };
        let _inside = self.runtime.enter();
        let incoming = socket::listen(&socket::control(state), 0o660)?;
        let service = ControlServer::new(self.service.clone());
        self.control_server = JoinSet::new();
        self.control_server.spawn(async {
            let _never_ends = Server::builder().serve_with_incoming(service, incoming).await;
        });
        Ok(())
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.close_for_successors();
    }
}

/// Whether an older process answers on a socket, as those of the first release do not.
pub(crate) fn has_draining_socket(state: &Path, pid: u32) -> bool {
    socket::draining(state, pid).exists()
}

impl DaemonHandle {
    /// Fails once a successor has taken over.
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Daemon) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call_even_if_draining(|daemon| {
            ensure!(!daemon.is_draining(), "the daemon has handed over; ask again");
            work(daemon)
        })
        .await
    }

    async fn call_even_if_draining<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Daemon) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let call = move |daemon: &mut Daemon| {
            // A caller that has given up has reported a failure, which must stay true.
            if !done.is_closed() {
                let _has_just_left = done.send(work(daemon));
            }
        };
        if self.calls.send(Box::new(call)).is_ok() {
            let _is_notified_already = (&*self.notifier).write(b"!");
        }
        result.await.map_err(|_| anyhow!("the daemon is stopping"))?
    }
}

fn reply<T>(result: Result<T>) -> Reply<T> {
    result.map(Response::new).map_err(|error| Status::failed_precondition(format!("{error:#}")))
}
