//! The control socket's methods. They cover the draining processes too. Each one that changes
//! anything is recorded, with its operator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Status};

use super::predecessors::{Client, Predecessors, SYNC_INTERVAL};
use super::proto::control_server::Control;
use super::proto::{
    Ban, Bans, DaemonStatus, Done, DrainingProcess, Empty, Hold, Holds, Id, Stream, Streams,
};
use super::{DaemonHandle, Reply, reply};
use crate::audit::{Audit, Operator};
use crate::daemon::{Daemon, LEGACY_DETAIL};

#[derive(Clone)]
pub(super) struct ControlService {
    pub(super) daemon: DaemonHandle,
    pub(super) predecessors: Arc<Predecessors>,
    pub(super) audit: Audit,
}

/// The process that has a stream or a hold.
#[derive(Clone, Copy)]
enum Owner {
    Daemon,
    Draining(u32),
}

#[tonic::async_trait]
impl Control for ControlService {
    async fn status(&self, _: Request<Empty>) -> Reply<DaemonStatus> {
        reply(self.call_in_sync(|daemon| daemon.status(true)).await)
    }

    async fn glance(&self, _: Request<Empty>) -> Reply<DaemonStatus> {
        reply(self.call_in_sync(|daemon| daemon.status(false)).await)
    }

    async fn reload(&self, request: Request<Empty>) -> Reply<Done> {
        self.act("reload", request, |service, _| service.reload_all()).await
    }

    async fn upgrade(&self, request: Request<Empty>) -> Reply<Done> {
        self.act("upgrade", request, |service, _| async move {
            service.daemon.call(Daemon::upgrade).await
        })
        .await
    }

    async fn list_streams(&self, _: Request<Empty>) -> Reply<Streams> {
        reply(self.streams().await.map(|streams| Streams { streams: without_owners(streams) }))
    }

    async fn kill(&self, request: Request<Id>) -> Reply<Done> {
        self.act("kill", request, |service, Id { id }| service.kill_stream(id)).await
    }

    async fn list_bans(&self, _: Request<Empty>) -> Reply<Bans> {
        reply(self.call_in_sync(|daemon| Ok(Bans { bans: daemon.bans() })).await)
    }

    async fn add_ban(&self, request: Request<Ban>) -> Reply<Done> {
        self.act("ban", request, |service, ban| service.change_bans(move |daemon| daemon.ban(&ban)))
            .await
    }

    async fn remove_ban(&self, request: Request<Id>) -> Reply<Done> {
        self.act("pardon", request, |service, Id { id }| {
            service.change_bans(move |daemon| daemon.pardon(&id))
        })
        .await
    }

    async fn list_holds(&self, _: Request<Empty>) -> Reply<Holds> {
        reply(self.holds().await.map(|holds| Holds { holds: without_owners(holds) }))
    }

    async fn approve(&self, request: Request<Id>) -> Reply<Done> {
        self.act("approve", request, |service, Id { id }| service.decide(id, true)).await
    }

    async fn deny(&self, request: Request<Id>) -> Reply<Done> {
        self.act("deny", request, |service, Id { id }| service.decide(id, false)).await
    }
}

impl ControlService {
    /// Runs `work` once the daemon has the latest figures and bans of the draining processes.
    pub(super) async fn call_in_sync<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Daemon) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.predecessors.sync().await?;
        self.daemon.call(work).await
    }

    async fn act<T, F>(
        &self,
        name: &'static str,
        request: Request<T>,
        work: impl FnOnce(Self, T) -> F,
    ) -> Reply<Done>
    where
        F: Future<Output = Result<String>> + Send + 'static,
    {
        let peer = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
        let peer = peer.ok_or_else(|| Status::unauthenticated("the caller is not known"))?;
        let operator = Operator::of(peer.uid(), &peer.pid().unwrap_or(0).to_string());
        let action = work(self.clone(), request.into_inner());
        let audit = self.audit.clone();
        // As a task of its own, it is finished and recorded even if the operator hangs up.
        let task = tokio::spawn(async move {
            let result = action.await;
            audit.action(name, Some(operator), &result);
            result
        });
        let result = task.await.map_err(|_| Status::internal("the action has panicked"))?;
        reply(result.map(|message| Done { message }))
    }

    async fn reload_all(self) -> Result<String> {
        let message = self.daemon.call(Daemon::reload).await?;
        let start = Instant::now();
        loop {
            let mut processes = self.predecessors.sync().await.unwrap_or_default();
            // These have been sent a signal.
            processes.retain(|process| process.detail != LEGACY_DETAIL);
            // A process does not answer while it compiles the policy.
            if processes.iter().all(|process| process.reachable) || start.elapsed() > RELOAD_TIMEOUT
            {
                return Ok(with_exceptions(message, &processes));
            }
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
    }

    async fn change_bans(
        self,
        change: impl FnOnce(&mut Daemon) -> Result<String> + Send + 'static,
    ) -> Result<String> {
        let message = self.call_in_sync(change).await?;
        let mut processes = self.predecessors.sync().await.unwrap_or_default();
        processes.retain(|process| !process.reachable);
        Ok(with_exceptions(message, &processes))
    }

    /// The oldest comes first. `status` names a process that does not answer.
    async fn streams(&self) -> Result<Vec<(Owner, Stream)>> {
        let local = self.daemon.call(|daemon| daemon.streams()).await?;
        let mut all: Vec<_> = owned_by(Owner::Daemon, local).collect();
        let list = |_, mut client: Client| async move { client.list_streams(Empty {}).await };
        for (pid, reply) in self.predecessors.ask_all(list).await {
            all.extend(owned_by(Owner::Draining(pid), reply.unwrap_or_default().streams));
        }
        all.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
        Ok(all)
    }

    /// The one that expires first comes first.
    async fn holds(&self) -> Result<Vec<(Owner, Hold)>> {
        let local = self.daemon.call(|daemon| daemon.holds()).await?;
        let mut all: Vec<_> = owned_by(Owner::Daemon, local).collect();
        let list = |_, mut client: Client| async move { client.list_holds(Empty {}).await };
        for (pid, reply) in self.predecessors.ask_all(list).await {
            all.extend(owned_by(Owner::Draining(pid), reply.unwrap_or_default().holds));
        }
        all.sort_by_key(|(_, hold)| hold.seconds_left);
        Ok(all)
    }

    async fn kill_stream(self, prefix: String) -> Result<String> {
        let mut streams = self.streams().await?;
        streams.retain(|(_, stream)| !prefix.is_empty() && stream.id.starts_with(&prefix));
        let (owner, Stream { id, .. }) = streams.pop().context("no open stream has that id")?;
        ensure!(streams.is_empty(), "more than one stream's id starts so");
        let Owner::Draining(pid) = owner else {
            return self.daemon.call(|daemon| daemon.kill(id)).await;
        };
        let kill = |mut client: Client| async move { client.kill(Id { id }).await };
        Ok(self.predecessors.ask(pid, kill).await?.message)
    }

    async fn decide(self, id: String, approves: bool) -> Result<String> {
        let hold = self.holds().await?.into_iter().find(|(_, hold)| hold.id == id);
        let Some((Owner::Draining(pid), _)) = hold else {
            return self.daemon.call(move |daemon| daemon.decide(id, approves)).await;
        };
        let decide = |mut client: Client| async move {
            if approves { client.approve(Id { id }).await } else { client.deny(Id { id }).await }
        };
        Ok(self.predecessors.ask(pid, decide).await?.message)
    }
}

fn owned_by<T>(owner: Owner, items: Vec<T>) -> impl Iterator<Item = (Owner, T)> {
    items.into_iter().map(move |item| (owner, item))
}

fn without_owners<T>(items: Vec<(Owner, T)>) -> Vec<T> {
    items.into_iter().map(|(_, item)| item).collect()
}

/// Names the processes in which an action has not taken effect.
fn with_exceptions(mut message: String, processes: &[DrainingProcess]) -> String {
    for DrainingProcess { pid, detail, .. } in processes {
        if !detail.is_empty() {
            message += &format!("; but not in the draining process {pid}: {detail}");
        }
    }
    message
}

const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);
