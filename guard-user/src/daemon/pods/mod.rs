//! The Kubernetes pods of this node.

#[cfg(feature = "kubernetes")]
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::control::proto::KubernetesStatus;

/// The keys are the UIDs that the pods' cgroups have.
pub(super) type KnownPods = BTreeMap<String, Pod>;

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(super) struct Pod {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) has_host_network: bool,
}

pub(super) struct Pods {
    view: Arc<Mutex<View>>,
    /// The watch ends when this is dropped.
    watch: Option<oneshot::Sender<()>>,
}

/// What the API server has said. It stands while the server is away.
struct View {
    pods: Arc<KnownPods>,
    status: KubernetesStatus,
}

impl Pods {
    /// `saved` is what the last daemon knew, and serves until the API server has answered.
    pub(super) fn new(saved: KnownPods) -> Self {
        let status =
            KubernetesStatus { connected: false, detail: "it has not answered yet".into() };
        Self { view: Arc::new(Mutex::new(View { pods: Arc::new(saved), status })), watch: None }
    }

    pub(super) fn set_watching(&mut self, is_wanted: bool) -> Result<()> {
        if !is_wanted {
            *self = Self::new(KnownPods::new());
        } else if self.watch.is_none() {
            self.watch = Some(start(self.view.clone())?);
        }
        Ok(())
    }

    pub(super) fn known(&self) -> Arc<KnownPods> {
        self.view.lock().pods.clone()
    }

    pub(super) fn status(&self) -> Option<KubernetesStatus> {
        self.watch.as_ref().map(|_| self.view.lock().status.clone())
    }
}

#[cfg(feature = "kubernetes")]
use self::watch::start;

#[cfg(not(feature = "kubernetes"))]
fn start(_: Arc<Mutex<View>>) -> Result<oneshot::Sender<()>> {
    anyhow::bail!("this build cannot follow pods; use the package, or --features kubernetes")
}
