//! `streamguard probe`: the checks of a container's health.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::control::client::Client;
use crate::control::proto::Empty;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Probe {
    /// A daemon and its relay threads answer
    Live,
    /// That daemon is this container's own, and not the one that it is to take over from
    Ready,
}

pub(super) fn run(state: &Path, probe: Probe) -> Result<()> {
    let status = Client::connect(state)?.call(async |control| control.glance(Empty {}).await)?;
    let container = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    ensure!(
        probe == Probe::Live || container(&status.pid.to_string()) == container("self"),
        "process {} of another container is the daemon",
        status.pid
    );
    Ok(())
}
