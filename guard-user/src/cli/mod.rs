//! The command line.

mod audit;
mod doctor;
mod explain;
mod manual;
mod operate;
mod policy;
mod probe;
mod protect;
mod redactors;
mod scan;
mod table;
mod top;
mod trial;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, value_parser};

use crate::control::client::NotRunning;
use crate::daemon::{self, ContainerOptions, Mode, Plan, Source};
use crate::logging::{self, LogQueue};
use crate::relay::Upstream;
use crate::{demo, relay};

/// Masks secrets in the token streams of an LLM inference server, with no change to the server or
/// its clients
#[derive(Parser)]
#[command(name = "streamguard", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Folder of the control socket and the audit log [default: /var/lib/streamguard, else ~/.local/state/streamguard]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Show a built-in server's streams before and after the guard attaches
    Demo,
    /// Guard ports of this host in place; needs root
    Run {
        /// A port to guard, besides those of the policy; may be repeated
        #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
        protect: Vec<u16>,
        #[command(flatten)]
        policy: Source,
        #[command(flatten)]
        relay: relay::Options,
        #[command(flatten)]
        container: ContainerOptions,
    },
    /// Guard a server as an ordinary reverse proxy; needs no privileges
    Proxy {
        /// Where clients connect, such as 127.0.0.1:8080
        #[arg(long, value_name = "ADDR", value_parser = address)]
        listen: SocketAddr,
        /// The server, such as 127.0.0.1:8000 or https://api.example.com
        #[arg(long, value_name = "ADDR", value_parser = Upstream::parse)]
        upstream: Arc<Upstream>,
        /// The CA of an https:// server, in PEM [default: the system's roots]
        #[arg(long, value_name = "FILE")]
        upstream_ca: Option<PathBuf>,
        #[command(flatten)]
        policy: Source,
        #[command(flatten)]
        relay: relay::Options,
    },
    /// Mask a file or standard input by a policy's rules
    Scan(scan::Options),
    /// Add a port to the service's policy, and start or reload the service
    Protect(protect::Options),
    #[command(flatten)]
    Operate(operate::Command),
    /// Watch streams, findings and delay live
    Top(Format),
    /// Search, sum up or verify the audit log
    Audit(audit::Options),
    /// Write, check, explain and test a policy
    #[command(subcommand)]
    Policy(policy::Command),
    /// Look for what keeps the guard from working, and for unguarded servers
    Doctor(Format),
    /// Open the ports that a stopped daemon has left shut
    Detach,
    /// Shut the ports that the last daemon has kept shut; a boot opens them
    Shut,
    /// Check a container's daemon, for the kubelet or Docker
    Probe { probe: probe::Probe },
    /// Write manual pages and shell completions
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Args, Clone, Copy)]
struct Format {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if matches!(cli.command, Command::Demo) { "error" } else { "info" };
    let is_daemon = matches!(cli.command, Command::Run { .. } | Command::Proxy { .. });
    let queue = if is_daemon { LogQueue::start().ok() } else { None };
    logging::init(level, queue.clone());
    let code = match cli.command.run(cli.state_dir) {
        Ok(code) => code,
        Err(error) => report(&error, queue.as_ref()),
    };
    if let Some(queue) = queue {
        queue.finish();
    }
    code
}

fn report(error: &anyhow::Error, queue: Option<&LogQueue>) -> ExitCode {
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let line = format!("streamguard: {error:#}\n");
    match queue {
        Some(queue) => queue.push(line.into_bytes()),
        None => eprint!("{line}"),
    }
    ExitCode::from(if error.is::<NotRunning>() { 4 } else { 1 })
}

impl Command {
    fn run(self, state: Option<PathBuf>) -> Result<ExitCode> {
        let serve = |mode, source, relay, container| {
            let state = state
                .clone()
                .map(|folder| (folder, true))
                .or(user_state().map(|folder| (folder, false)));
            Plan { mode, source, relay, container, state }.start(Source::load)?.serve()
        };
        let found = || state.clone().unwrap_or_else(daemons_state);
        match self {
            Self::Demo => demo::run()?,
            Self::Run { protect, policy, relay, container } => {
                serve(Mode::Transparent(protect), policy, relay, container)?
            }
            Self::Proxy { listen, upstream, upstream_ca, policy, relay } => {
                let read = |path: PathBuf| {
                    fs::read_to_string(&path)
                        .with_context(|| format!("cannot read {}", path.display()))
                };
                let ca = upstream_ca.map(read).transpose()?;
                serve(
                    Mode::Proxy { listen, upstream, ca },
                    policy,
                    relay,
                    ContainerOptions::default(),
                )?
            }
            Self::Scan(options) => return scan::run(&options),
            Self::Protect(options) => protect::run(&found(), &options)?,
            Self::Operate(command) => return command.run(&found()),
            Self::Top(format) => top::run(&found(), format)?,
            Self::Audit(options) => return audit::run(&found(), &options),
            Self::Policy(command) => return command.run(),
            Self::Doctor(format) => return doctor::run(&found(), format),
            Self::Detach => match daemon::detach(&found())? {
                0 => println!("no port was shut"),
                _ => println!("the ports are open, and unguarded"),
            },
            Self::Shut => daemon::shut(&found())?,
            Self::Probe { probe } => probe::run(&found(), probe)?,
            Self::Manual { folder } => manual::write(&folder)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// For a command that has done its work, and may have found something wrong.
fn verdict(is_good: bool) -> ExitCode {
    ExitCode::from(if is_good { 0 } else { 3 })
}

/// That of a daemon which this user starts.
fn user_state() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some(SERVICE_STATE.into());
    }
    let base = env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|home| home.join(".local/state")));
    Some(base?.join("streamguard"))
}

/// The service's, if there is one.
fn daemons_state() -> PathBuf {
    user_state().filter(|_| !Path::new(SERVICE_STATE).exists()).unwrap_or(SERVICE_STATE.into())
}

fn address(text: &str) -> Result<SocketAddr> {
    let address = Upstream::parse(text)?;
    ensure!(
        address.authority.is_none(),
        "give HOST:PORT; TLS is set by `tls` in the policy's [[protect]] for the server's port"
    );
    Ok(address.address())
}

const SERVICE_STATE: &str = "/var/lib/streamguard";
const SERVICE_POLICY: &str = "/etc/streamguard/policy.toml";
