//! What a draining process answers to the daemon that has taken over.

use anyhow::Result;
use tonic::Request;

use super::proto::draining_server::Draining;
use super::proto::{Done, Empty, Holds, Id, Streams, SyncReply, SyncRequest};
use super::{DaemonHandle, Reply, reply};
use crate::daemon::Daemon;

pub(super) struct DrainingService(pub(super) DaemonHandle);

#[tonic::async_trait]
impl Draining for DrainingService {
    async fn sync(&self, request: Request<SyncRequest>) -> Reply<SyncReply> {
        self.ask(move |daemon| daemon.answer_sync(request.get_ref())).await
    }

    async fn list_streams(&self, _: Request<Empty>) -> Reply<Streams> {
        self.ask(|daemon| Ok(Streams { streams: daemon.streams()? })).await
    }

    async fn kill(&self, request: Request<Id>) -> Reply<Done> {
        self.ask(|daemon| Ok(Done { message: daemon.kill(request.into_inner().id)? })).await
    }

    async fn list_holds(&self, _: Request<Empty>) -> Reply<Holds> {
        self.ask(|daemon| Ok(Holds { holds: daemon.holds()? })).await
    }

    async fn approve(&self, request: Request<Id>) -> Reply<Done> {
        self.ask(|daemon| Ok(Done { message: daemon.decide(request.into_inner().id, true)? })).await
    }

    async fn deny(&self, request: Request<Id>) -> Reply<Done> {
        self.ask(|daemon| Ok(Done { message: daemon.decide(request.into_inner().id, false)? }))
            .await
    }
}

impl DrainingService {
    async fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Daemon) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        reply(self.0.call_even_if_draining(work).await)
    }
}
