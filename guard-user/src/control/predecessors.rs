//! Reaches the older processes that still finish streams after an upgrade.
//!
//! Each has a socket of its own in the state folder, so none depends on another being alive.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::proto::draining_client::DrainingClient;
use super::proto::{DrainingProcess, SyncRequest};
use super::socket::{self, ShortPath};
use super::{DaemonHandle, Reply};

pub(super) struct Predecessors {
    state: Option<PathBuf>,
    daemon: DaemonHandle,
    /// The time of each process's last reply. The lock also lets one sync run at a time.
    acknowledged: Mutex<HashMap<u32, u64>>,
}

pub(super) type Client = DrainingClient<Channel>;

impl Predecessors {
    pub(super) fn new(state: Option<&Path>, daemon: DaemonHandle) -> Self {
        Self { state: state.map(Path::to_owned), daemon, acknowledged: Mutex::default() }
    }

    pub(super) async fn keep_in_sync(self: Arc<Self>) {
        loop {
            let _has_handed_over = self.sync().await;
            sleep(SYNC_INTERVAL).await;
        }
    }

    /// Gives them the daemon's bans and reloads, takes their bans and counts, and returns them.
    pub(super) async fn sync(&self) -> Result<Vec<DrainingProcess>> {
        let mut acknowledged = self.acknowledged.lock().await;
        let mut replies = Vec::new();
        if !self.pids().is_empty() {
            let request = self.daemon.call(|daemon| Ok(daemon.sync_request())).await?;
            let sync = |pid, mut client: Client| {
                let acknowledged = acknowledged.get(&pid).copied().unwrap_or(0);
                let request = SyncRequest { acknowledged, ..request.clone() };
                async move { client.sync(request).await }
            };
            replies = self.ask_all(sync).await;
        }
        let mut times = HashMap::new();
        for (pid, reply) in &replies {
            let earlier = acknowledged.get(pid).copied().unwrap_or(0);
            times.insert(*pid, reply.as_ref().map_or(earlier, |reply| reply.sent_at));
        }
        let processes = self.daemon.call(|daemon| Ok(daemon.take_sync_replies(replies))).await?;
        *acknowledged = times;
        Ok(processes)
    }

    /// Asks them all at once. One that has exited is left out.
    pub(super) async fn ask_all<T, F>(
        &self,
        method: impl Fn(u32, Client) -> F,
    ) -> Vec<(u32, Result<T>)>
    where
        T: Send + 'static,
        F: Future<Output = Reply<T>> + Send + 'static,
    {
        let mut replies = Vec::new();
        let mut calls = JoinSet::new();
        for pid in self.pids() {
            match self.connect(pid).await {
                Ok(client) => {
                    let call = method(pid, client);
                    calls.spawn(async move { (pid, finish(call).await) });
                }
                Err(error) => replies.push((pid, Err(error))),
            }
        }
        replies.extend(calls.join_all().await);
        let alive = self.pids();
        replies.retain(|(pid, reply)| reply.is_ok() || alive.contains(pid));
        replies
    }

    pub(super) async fn ask<T, F>(&self, pid: u32, method: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Reply<T>>,
    {
        finish(method(self.connect(pid).await?)).await
    }

    fn pids(&self) -> Vec<u32> {
        self.state.as_deref().map(socket::draining_pids).unwrap_or_default()
    }

    /// Also deletes the socket of a process that was killed.
    async fn connect(&self, pid: u32) -> Result<Client> {
        let path =
            socket::draining(self.state.as_deref().context("there is no state folder")?, pid);
        let short = ShortPath::of(&path)?;
        if let Err(error) = UnixStream::connect(&short.path).await {
            if error.kind() == ErrorKind::ConnectionRefused {
                std::fs::remove_file(path)?;
            }
            return Err(error).context(NO_ANSWER);
        }
        let client = timeout(TIMEOUT, Client::connect(short.url())).await;
        Ok(client.context(NO_ANSWER)?.context(NO_ANSWER)?.max_decoding_message_size(usize::MAX))
    }
}

async fn finish<T>(call: impl Future<Output = Reply<T>>) -> Result<T> {
    match timeout(TIMEOUT, call).await.context(NO_ANSWER)? {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(anyhow!("{}", status.message())),
    }
}

pub(super) const SYNC_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(3);
const NO_ANSWER: &str = "it does not answer";
