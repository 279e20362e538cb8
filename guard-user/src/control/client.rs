//! The CLI's side of the control socket.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::runtime::Runtime;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::proto::control_client::ControlClient;
use super::socket::{self, ShortPath};

pub(crate) struct Client {
    runtime: Runtime,
    channel: ControlClient<Channel>,
}

#[derive(Debug)]
pub(crate) struct NotRunning(PathBuf);

impl Client {
    pub(crate) fn connect(state: &Path) -> Result<Self> {
        let path = socket::control(state);
        let probe = || {
            let short = ShortPath::of(&path)?;
            UnixStream::connect(&short.path)?;
            io::Result::Ok(short)
        };
        let short = probe().map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                NotRunning(state.to_owned()).into()
            }
            _ => anyhow!(
                "cannot open {}: {error}; use sudo, or join the group of the daemon",
                path.display()
            ),
        })?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(ControlClient::connect(short.url()))?;
        Ok(Self { runtime, channel: channel.max_decoding_message_size(usize::MAX) })
    }

    pub(crate) fn call<T>(
        &mut self,
        method: impl AsyncFnOnce(&mut ControlClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let reply = self
            .runtime
            .block_on(async { tokio::time::timeout(TIMEOUT, method(&mut self.channel)).await });
        reply
            .context("the daemon does not answer")?
            .map(Response::into_inner)
            .map_err(|status| anyhow!("{}", status.message()))
    }
}

impl std::fmt::Display for NotRunning {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "no daemon runs with the state folder {}", self.0.display())
    }
}

impl std::error::Error for NotRunning {}

/// An upgrade compiles the policy again.
const TIMEOUT: Duration = Duration::from_secs(150);
