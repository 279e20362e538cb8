//! Watches the API server for the pods of this node.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client};
use log::{info, warn};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_stream::StreamExt;

use super::{KnownPods, Pod, View};
use crate::control::proto::KubernetesStatus;

/// Watches on a thread of its own, until the sender is dropped.
pub(super) fn start(view: Arc<Mutex<View>>) -> Result<oneshot::Sender<()>> {
    let (handle, dropped) = oneshot::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work = async move {
        tokio::select! {
            () = keep_watching(&view) => {}
            _ = dropped => {}
        }
    };
    std::thread::Builder::new().name("pods".into()).spawn(move || runtime.block_on(work))?;
    Ok(handle)
}

async fn keep_watching(view: &Mutex<View>) {
    // The kubelet calls its node by the host's name, unless it is told otherwise.
    let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let node = std::env::var("NODE_NAME").unwrap_or(host);
    let mut pause = FIRST_PAUSE;
    loop {
        let detail = watch(&node, view).await.err().map(|error| error.to_string());
        let status = KubernetesStatus { connected: false, detail: detail.unwrap_or_default() };
        let before = std::mem::replace(&mut view.lock().status, status.clone());
        if before != status {
            warn!("cannot watch the pods of node {node}: {}", status.detail);
        }
        pause = if before.connected { FIRST_PAUSE } else { LAST_PAUSE.min(pause * 2) };
        tokio::time::sleep(pause).await;
    }
}

/// Ends at the first error, since only a new list shows that the server is back.
async fn watch(node: &str, view: &Mutex<View>) -> Result<()> {
    let pods = Api::<v1::Pod>::all(Client::try_default().await?);
    let config = Config::default().fields(&format!("spec.nodeName={node}"));
    let mut events = pin!(watcher(pods, config));
    let mut known = KnownPods::new();
    loop {
        match events.next().await.ok_or_else(|| anyhow!("the watch has ended"))?? {
            Event::Init => {
                known.clear();
                continue;
            }
            Event::InitApply(pod) => {
                known.extend(describe(pod));
                continue;
            }
            Event::InitDone => info!("watching the {} pods of node {node}", known.len()),
            Event::Apply(pod) => known.extend(describe(pod)),
            Event::Delete(pod) => drop(describe(pod).and_then(|(uid, _)| known.remove(&uid))),
        }
        let status = KubernetesStatus { connected: true, detail: format!("node {node}") };
        *view.lock() = View { pods: Arc::new(known.clone()), status };
    }
}

fn describe(pod: v1::Pod) -> Option<(String, Pod)> {
    let metadata = pod.metadata;
    // The API server has only a mirror of a static pod, under another UID.
    let mirrored =
        metadata.annotations.and_then(|mut all| all.remove("kubernetes.io/config.mirror"));
    let described = Pod {
        namespace: metadata.namespace?,
        name: metadata.name?,
        labels: metadata.labels.unwrap_or_default(),
        has_host_network: pod.spec.and_then(|spec| spec.host_network).unwrap_or(false),
    };
    Some((mirrored.or(metadata.uid)?, described))
}

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LAST_PAUSE: Duration = Duration::from_secs(8);
