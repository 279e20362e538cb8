//! The commands that ask the running daemon.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use super::{Format, table};
use crate::control::client::{Client, NotRunning};
use crate::control::proto::{Ban, DaemonStatus, DrainingProcess, Empty, Hold, Id, Port, Stream};
use crate::kernel::Pins;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show whether each port is protected; exits with 3 if one is not, or a required model is down
    Status(Format),
    /// List the open exchanges
    Streams(Format),
    /// End an open exchange, as an abort does
    Kill {
        /// Its id, or the start of that
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Read the policy again
    Reload(Format),
    /// Hand over to the installed version, and finish the open streams meanwhile
    Upgrade(Format),
    /// Shut callers out, and let them in again
    Quarantine {
        #[command(subcommand)]
        action: Option<Quarantine>,
        #[command(flatten)]
        format: Format,
    },
    /// Decide on tool calls that wait for approval
    Holds {
        #[command(subcommand)]
        action: Option<Holds>,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Subcommand)]
pub(super) enum Quarantine {
    /// List who is shut out
    List,
    /// Shut a caller out
    Add {
        /// An address, or an API key's SHA-256
        caller: String,
        /// For how long, such as 15m or 7d
        #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = table::seconds)]
        seconds: u64,
    },
    /// Let a caller in again
    Remove {
        /// An address, or an API key's SHA-256
        caller: String,
    },
}

#[derive(Subcommand)]
pub(super) enum Holds {
    /// List the calls that wait
    List,
    /// Let a call leave
    Approve { id: String },
    /// End a call's reply
    Deny { id: String },
}

impl Command {
    pub(super) fn run(self, state: &Path) -> Result<ExitCode> {
        let mut client = Client::connect(state).map_err(|error| {
            if error.is::<NotRunning>() && !Pins::new(state).all().is_empty() {
                error.context(
                    "the ports are shut until a daemon runs, or until `streamguard detach`",
                )
            } else {
                error
            }
        })?;
        let (done, format) = match self {
            Self::Status(format) => {
                return status(
                    &client.call(async |control| control.status(Empty {}).await)?,
                    format,
                );
            }
            Self::Streams(format) => {
                let streams =
                    client.call(async |control| control.list_streams(Empty {}).await)?.streams;
                return format
                    .list(&streams, STREAM_TITLES, stream_row)
                    .map(|()| ExitCode::SUCCESS);
            }
            Self::Kill { id, format } => {
                (client.call(async |control| control.kill(Id { id }).await), format)
            }
            Self::Reload(format) => {
                (client.call(async |control| control.reload(Empty {}).await), format)
            }
            Self::Upgrade(format) => {
                (client.call(async |control| control.upgrade(Empty {}).await), format)
            }
            Self::Quarantine { action: Some(Quarantine::Add { caller, seconds }), format } => (
                client.call(async |control| control.add_ban(Ban { caller, seconds }).await),
                format,
            ),
            Self::Quarantine { action: Some(Quarantine::Remove { caller }), format } => {
                (client.call(async |control| control.remove_ban(Id { id: caller }).await), format)
            }
            Self::Quarantine { format, .. } => {
                let bans = client.call(async |control| control.list_bans(Empty {}).await)?.bans;
                let row = |ban: &Ban| [ban.caller.clone(), format!("{} s", ban.seconds)];
                return format.list(&bans, ["CALLER", "LEFT"], row).map(|()| ExitCode::SUCCESS);
            }
            Self::Holds { action: Some(Holds::Approve { id }), format } => {
                (client.call(async |control| control.approve(Id { id }).await), format)
            }
            Self::Holds { action: Some(Holds::Deny { id }), format } => {
                (client.call(async |control| control.deny(Id { id }).await), format)
            }
            Self::Holds { format, .. } => {
                let holds = client.call(async |control| control.list_holds(Empty {}).await)?.holds;
                return format
                    .list(&holds, ["ID", "LEFT", "CALLER", "TOOL", "ARGUMENTS"], hold_row)
                    .map(|()| ExitCode::SUCCESS);
            }
        };
        writeln!(
            io::stdout(),
            "{}",
            if format.json { serde_json::to_string(&done?)? } else { done?.message }
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) fn status(status: &DaemonStatus, format: Format) -> Result<ExitCode> {
    let mut out = io::stdout();
    if format.json {
        writeln!(out, "{}", serde_json::to_string(status)?)?;
    } else {
        let DaemonStatus {
            version,
            pid,
            revision,
            mode,
            when_down,
            driver,
            open_streams,
            holds,
            ..
        } = status;
        writeln!(out, "streamguard {version}, process {pid}, on {driver}")?;
        writeln!(out, "policy {revision}: mode {mode}, when_down {when_down}")?;
        writeln!(
            out,
            "{open_streams} streams open, {} ended; {holds} calls wait for approval",
            status.outcomes.values().sum::<u64>()
        )?;
        if let Some(scorer) = status.scorer {
            writeln!(
                out,
                "guard model: {}",
                match (scorer.connected, scorer.required) {
                    (true, _) => "connected",
                    (false, true) => "out of reach, and requests need it",
                    (false, false) => "out of reach",
                }
            )?;
        }
        let paths = status.ports.iter().map(|port| (port.path.as_str(), &port.path_detail));
        for (path, detail) in BTreeSet::from_iter(paths) {
            match path {
                "shortcut" => writeln!(out, "tokens come from the server by the shortcut")?,
                "tcp" => writeln!(out, "tokens come from the server by TCP: {detail}")?,
                _ => {}
            }
        }
        match &status.gate {
            Some(gate) if gate.attached => {
                writeln!(out, "gate: new listeners are shut until seen")?
            }
            Some(gate) => writeln!(out, "gate: {NO_GATE}: {}", gate.detail)?,
            None => {}
        }
        if let Some(api) = &status.kubernetes {
            let state = if api.connected { "watching" } else { "out of reach:" };
            writeln!(out, "API server: {state} {}", crate::plain::text(&api.detail))?;
        }
        if status.audit_dropped + status.syslog_dropped > 0 {
            writeln!(
                out,
                "records dropped: {} from the log, {} from syslog",
                status.audit_dropped, status.syslog_dropped
            )?;
        }
        if status.log_dropped > 0 {
            writeln!(out, "lines dropped from standard error: {}", status.log_dropped)?;
        }
        for DrainingProcess { pid, open_streams, reachable, detail, .. } in &status.draining {
            let streams =
                if *reachable { format!(" with {open_streams} streams") } else { String::new() };
            let separator = if detail.is_empty() { "" } else { ": " };
            writeln!(out, "process {pid} is draining{streams}{separator}{detail}")?;
        }
        writeln!(out)?;
        let row = |port: &Port| {
            let tls = if port.tls { " (TLS)" } else { "" };
            let namespace = (port.namespace > 0).then(|| port.namespace.to_string());
            [
                format!("{}{tls}", port.port),
                place(port),
                namespace.unwrap_or_default(),
                port.state.clone(),
                if is_guarded(port) && port.nat == "unknown" {
                    NAT_UNKNOWN.into()
                } else {
                    port.detail.clone()
                },
            ]
        };
        format.list(&status.ports, ["PORT", "PLACE", "NAMESPACE", "STATE", "DETAIL"], row)?;
    }
    let lacks_model = status.scorer.is_some_and(|scorer| scorer.required && !scorer.connected);
    Ok(super::verdict(
        !lacks_model && !status.ports.is_empty() && status.ports.iter().all(is_guarded),
    ))
}

pub(super) fn place(port: &Port) -> String {
    if port.pod.is_empty() { port.place.clone() } else { format!("pod {}", port.pod) }
}

pub(super) const NO_GATE: &str = "not attached, so a new container is open until it is found";
pub(super) const NAT_UNKNOWN: &str = "NAT is unknown without nft";

pub(super) fn is_guarded(port: &Port) -> bool {
    matches!(port.state.as_str(), "protected" | "monitored")
}

pub(super) const STREAM_TITLES: [&str; 7] =
    ["ID", "AGE", "CALLER", "ROUTE", "MODEL", "EVENTS", "RULES"];

pub(super) fn stream_row(stream: &Stream) -> [String; 7] {
    let id = stream.id.chars().take(12).collect();
    let age = format!("{:.1} s", stream.seconds);
    [
        id,
        age,
        stream.address.clone(),
        stream.route.clone(),
        stream.model.clone(),
        stream.events.to_string(),
        stream.rules.join(", "),
    ]
}

fn hold_row(hold: &Hold) -> [String; 5] {
    let caller = hold.stream.as_ref().map(|stream| stream.address.clone()).unwrap_or_default();
    [
        hold.id.clone(),
        format!("{} s", hold.seconds_left),
        caller,
        hold.tool.clone(),
        hold.arguments.clone(),
    ]
}
