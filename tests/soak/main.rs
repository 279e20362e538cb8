//! Many open streams and many requests through a daemon that guards a port in place.

mod client;
mod gauges;
mod server;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use guard_tests::MASK_CANARY;
use guard_tests::guard::Guard;
use guard_tests::netns::Namespace;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use self::gauges::Gauges;

#[derive(Parser)]
#[command(name = "cargo xtask soak")]
struct Options {
    /// Streams that stay open throughout
    #[arg(long, default_value_t = 10_000)]
    streams: usize,
    /// Further requests; every tenth reply has a canary, and every fourth ends its connection
    #[arg(long, default_value_t = 1_000_000)]
    requests: usize,
    /// The daemon; without it this program is the server
    #[arg(long, hide = true)]
    guard: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let runtime = || Builder::new_current_thread().enable_all().build();
    let Some(guard) = &options.guard else { return runtime()?.block_on(server::run()) };
    ensure!(rustix::process::geteuid().is_root(), "the soak needs root");
    // The daemon has two descriptors for each, and needs some for the rest.
    let room = (limit.maximum.unwrap_or(u64::MAX) / 2).saturating_sub(150) as usize;
    if room < options.streams {
        eprintln!("!!! only {room} streams fit under this machine's limit on descriptors");
    }
    Namespace::new().enter(|| {
        let _server =
            Guard::launch(&mut Command::new(std::env::current_exe()?), tempfile::tempdir()?);
        let mut daemon = Command::new(guard);
        daemon.args(["run", "--protect", &ADDRESS.port().to_string()]);
        let guard = Guard::start(&mut daemon, &format!("audit.keep = 1\n{MASK_CANARY}"));
        runtime()?.block_on(soak(guard.process.0.id(), room.min(options.streams), options.requests))
    })
}

async fn soak(daemon: u32, streams: usize, requests: usize) -> Result<()> {
    let start = Instant::now();
    let idle = Gauges::read(daemon)?;
    let mut open = JoinSet::new();
    for number in 0..streams {
        open.spawn(client::Stream::open(number).await?.follow());
    }
    println!("| Requests, beside {streams} streams | Memory | Descriptors | BPF map entries |");
    println!("|---|---|---|---|\n| Before the streams | {idle} |");
    let share = requests.div_ceil(ROUNDS * CLIENTS);
    let mut readings = Vec::new();
    for round in 1..=ROUNDS {
        let clients = (0..CLIENTS).map(|client| ((round - 1) * CLIENTS + client) * share);
        let clients = JoinSet::from_iter(clients.map(|first| client::ask(first..first + share)));
        clients.join_all().await.into_iter().collect::<Result<()>>()?;
        readings.push(Gauges::at_rest(daemon).await?);
        println!("| {} | {} |", round * CLIENTS * share, readings[round - 1]);
    }
    client::end_streams().await?;
    let events = open.join_all().await.into_iter().sum::<Result<usize>>()?;
    let after = Gauges::at_rest(daemon).await?;
    println!("| After the streams | {after} |");
    println!(
        "\nEvery reply was right, as were the streams' {events} events, in {:.0?}.",
        start.elapsed()
    );
    ensure!(
        readings.iter().all(|reading| reading.is_flat_from(&readings[1])),
        "something has grown"
    );
    ensure!(after.counts_no_more_than(&idle), "something is left over");
    Ok(())
}

const ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 8000);
const ROUNDS: usize = 10;
const CLIENTS: usize = 32;
