//! `streamguard protect`: from the package to a guarded port in one command.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use guard_engine::Place;
use serde_json::json;

use super::{Format, SERVICE_POLICY, operate};
use crate::control::client::Client;
use crate::control::proto::Empty;
use crate::daemon::Source;

#[derive(Args)]
pub(super) struct Options {
    /// The server's own port, and not one that its container publishes
    #[arg(value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// Follow every process of this name into its container
    #[arg(long, value_name = "NAME", conflicts_with = "netns")]
    process: Option<String>,
    /// Guard it in the network namespace at this path
    #[arg(long, value_name = "PATH")]
    netns: Option<String>,
}

pub(super) fn run(state: &Path, options: &Options) -> Result<()> {
    let has_service =
        Path::new(SERVICE_POLICY).exists() && Path::new("/run/systemd/system").exists();
    ensure!(
        has_service,
        "this needs the package and systemd; without them, use `streamguard run --protect {}`",
        options.port
    );
    ensure!(rustix::process::geteuid().is_root(), "this needs root");
    let source = Source { policy: Some(SERVICE_POLICY.into()) };
    let (place, line) = match (&options.process, &options.netns) {
        (Some(name), _) => (Place::Process(name.clone()), format!("process = {}\n", json!(name))),
        (_, Some(path)) => (Place::Namespace(path.clone()), format!("netns = {}\n", json!(path))),
        _ => (Place::Host, String::new()),
    };
    if !source
        .load()?
        .service()
        .protected
        .iter()
        .any(|entry| (entry.port, &entry.place) == (options.port, &place))
    {
        let text = format!(
            "{}\n\n[[protect]]\nport = {}\n{line}",
            source.text()?.trim_end(),
            options.port
        );
        source.parse(&text)?;
        replace(&fs::canonicalize(SERVICE_POLICY)?, &text).context(SERVICE_POLICY)?;
    }
    let drop_in = Path::new("/etc/systemd/system/streamguard.service.d/containers.conf");
    let needs_more = place != Place::Host && !drop_in.exists();
    if needs_more {
        if let Some(folder) = drop_in.parent() {
            fs::create_dir_all(folder)?;
        }
        fs::write(drop_in, include_str!("../../../packaging/containers.conf"))?;
        systemctl(&["daemon-reload"])?;
    }
    systemctl(&["enable", "--quiet", "streamguard"])?;
    systemctl(&[if needs_more { "restart" } else { "reload-or-restart" }, "streamguard"])?;
    let status = Client::connect(state)?.call(async |control| control.status(Empty {}).await)?;
    operate::status(&status, Format { json: false }).map(drop)
}

/// In one step, and with the same owner and mode.
fn replace(path: &Path, text: &str) -> Result<()> {
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
    let before = path.metadata()?;
    let partial = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    file.write_all(text.as_bytes())?;
    fchown(&file, Some(before.uid()), Some(before.gid()))?;
    file.set_permissions(before.permissions())?;
    file.sync_all()?;
    Ok(fs::rename(partial, path)?)
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let status =
        Command::new("systemctl").args(arguments).status().context("cannot run systemctl")?;
    ensure!(
        status.success(),
        "systemctl {} has failed; `journalctl -u streamguard` says why",
        arguments[0]
    );
    Ok(())
}
