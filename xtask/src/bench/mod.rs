//! The guard beside other relays. They take short turns, so that figures compare within one run.

mod bare;
mod bystander;
mod contender;
mod contracts;
mod http2;
mod load;
mod neighbour;
mod paced;
mod peers;
mod policies;
mod reset;
mod stage;
mod threads;
mod training;
mod unpaced;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::contender::Kind;
use self::load::{Protocol, Traffic};
use self::stage::{Cores, Wiring};
use self::training::Workload;
pub(crate) use self::training::train;
use crate::shell::{self, Run, cargo};
use crate::{dist, tools};

#[derive(Args)]
pub(crate) struct Options {
    #[command(subcommand)]
    pub(crate) part: Option<Part>,
    /// Print only these tables
    #[arg(long, value_delimiter = ',')]
    only: Vec<Table>,
    /// Numbers of concurrent streams
    #[arg(long, value_delimiter = ',', default_value = "256,1000")]
    streams: Vec<usize>,
    /// Turns that each path gets
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
    /// Another streamguard binary to measure beside this one
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
    /// Measure this streamguard binary, and build none
    #[arg(long, value_name = "BINARY")]
    guard: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum Part {
    /// A turn of a conversation, beside nemoguardrails
    Flows,
    /// Real vLLM's tokens a second and first token, with and without the guard; needs root
    Vllm,
    #[command(flatten)]
    Sidecar(crate::sidecar::Bench),
    /// Be the bare relay
    #[command(hide = true)]
    Relay { listen: SocketAddr, server: SocketAddr },
    /// Send a guard the traffic that its build is optimised for
    #[command(hide = true)]
    Train { workload: Workload, guard: PathBuf },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Table {
    Paced,
    Bursts,
    Veth,
    Policies,
    Threads,
    Http2,
    Crowd,
    Unpaced,
    Prompt,
    Connections,
    Reset,
    Bystander,
    Neighbour,
    Contracts,
    Engine,
    Instructions,
    Scale,
}

/// Each with its name. The first is nginx, which the others are compared with.
type Paths = Vec<(&'static str, Kind)>;

pub(crate) fn run(options: &Options) -> Result<()> {
    if let Some(Part::Relay { listen, server }) = options.part {
        return bare::relay(listen, server);
    }
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let guard = match &options.guard {
        Some(binary) => binary.canonicalize()?,
        None => dist::daemon()?,
    };
    let turns = options.turns;
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("!!! NOT RUN: what guards a port in place needs root");
    }

    let guards = |policy: &str| {
        let guard_path = |binary: &PathBuf, is_in_place, flags| Kind::Guard {
            binary: binary.clone(),
            is_in_place,
            flags,
            policy: policy.to_owned(),
        };
        let mut paths = vec![
            ("guard, proxy", guard_path(&guard, false, "--driver io-uring")),
            ("guard, proxy on tokio", guard_path(&guard, false, "--driver tokio")),
            ("guard, proxy with `--batch 500`", guard_path(&guard, false, "--batch 500")),
        ];
        if is_root {
            paths.push(("guard, in place", guard_path(&guard, true, "--driver io-uring")));
            let by_tcp = Kind::Guard {
                binary: guard.clone(),
                is_in_place: true,
                flags: "--driver io-uring",
                policy: format!("shortcut = false\n{policy}"),
            };
            paths.push(("guard, in place with `shortcut = false`", by_tcp));
            paths.push(("guard, in place on tokio", guard_path(&guard, true, "--driver tokio")));
        }
        if let Some(binary) = &options.against {
            paths.push(("other binary, proxy", guard_path(binary, false, "--driver io-uring")));
            let in_place = guard_path(binary, true, "--driver io-uring");
            paths.extend(is_root.then_some(("other binary, in place", in_place)));
        }
        paths
    };
    let all = |policy| -> Result<Paths> {
        let mut paths = vec![
            ("nginx", Kind::Nginx(tools::system("nginx", "nginx-light")?)),
            ("direct", Kind::Direct),
            ("bare relay", Kind::Bare),
            ("HAProxy", Kind::Haproxy(tools::system("haproxy", "haproxy")?)),
        ];
        paths.extend(guards(policy));
        Ok(paths)
    };

    let cores = Cores::find()?;
    let paced = |title: &str, paths: &Paths, traffic, wiring| {
        paced::run(title, paths, (traffic, wiring), &options.streams, turns, cores)
    };
    let is_wanted = |table: &&Table| options.only.is_empty() || options.only.contains(table);
    for table in Table::value_variants().iter().filter(is_wanted) {
        match table {
            Table::Paced => paced("Evenly paced", &all("")?, Traffic::EVEN, Wiring::Loopback)?,
            Table::Bursts => {
                let traffic = Traffic { is_bursty: true, ..Traffic::EVEN };
                paced("In bursts", &all("")?, traffic, Wiring::Loopback)?;
            }
            Table::Veth if is_root => {
                paced("Clients behind a veth", &all("")?, Traffic::EVEN, Wiring::Veth)?
            }
            Table::Policies => {
                let sidecar = policies::Sidecar::start(cores)?;
                let mut paths = all("")?;
                paths.retain(|(_, kind)| matches!(kind, Kind::Nginx(_) | Kind::Bare));
                paths.extend(policies::paths(&guard, options.against.as_ref(), is_root, &sidecar));
                let traffic = Traffic { question: policies::question, ..Traffic::EVEN };
                paced(
                    "An agent's request, under fuller policies",
                    &paths,
                    traffic,
                    Wiring::Loopback,
                )?;
            }
            Table::Threads => threads::run(&guard, is_root, turns, cores)?,
            Table::Http2 => {
                let mut paths = vec![
                    ("nginx", Kind::NginxHttp2(tools::system("nginx", "nginx-light")?)),
                    ("bare relay", Kind::Bare),
                ];
                paths.extend(guards(""));
                // An application's client has one stream at a time, and a gateway has many.
                for streams_a_connection in [1, 64] {
                    let protocol = Protocol::Http2 { streams_a_connection };
                    let title = format!("HTTP/2, streams a connection: {streams_a_connection}");
                    paced(&title, &paths, Traffic { protocol, ..Traffic::EVEN }, Wiring::Loopback)?;
                }
            }
            Table::Crowd => paced::crowd(&all("")?, cores)?,
            Table::Unpaced => {
                let mut paths = all("")?;
                let litellm = tools::venv("litellm", "xtask/src/bench/requirements.txt")?;
                paths.push(("LiteLLM", Kind::LiteLlm(litellm.join("litellm"))));
                unpaced::events(&paths, turns, cores)?;
            }
            Table::Prompt => unpaced::prompt(&all(REQUEST_RULES)?, turns, cores)?,
            Table::Connections => unpaced::connections(&all("")?, turns, cores)?,
            Table::Reset => reset::run(&guards(reset::POLICY), turns, cores)?,
            Table::Bystander if is_root => bystander::run(&guard, turns, cores)?,
            Table::Bystander | Table::Veth => {}
            Table::Neighbour => {
                let nginx = tools::system("nginx", "nginx-light")?;
                let paths = |policy: &str| {
                    let mut paths = vec![("nginx", Kind::Nginx(nginx.clone()))];
                    let is_shown = |name: &str| name.contains("proxy") && !name.contains("batch");
                    paths.extend(guards(policy).into_iter().filter(|(name, _)| is_shown(name)));
                    paths
                };
                neighbour::run(paths, turns, cores)?;
            }
            Table::Contracts => contracts::run(&guard)?,
            Table::Engine => Command::new(engine()?).run()?,
            Table::Scale => Command::new(engine()?).arg("scale").run()?,
            Table::Instructions => {
                let valgrind = tools::system("valgrind", "valgrind")?;
                Command::new(engine()?).arg("count").arg(valgrind).run()?;
            }
        }
        cores.unpin()?;
    }
    Ok(())
}

fn engine() -> Result<PathBuf> {
    cargo("build --profile dist --locked -p guard-tests --bin engine-bench").run()?;
    Ok(shell::target().join("dist/engine-bench"))
}

fn header(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn quartiles(figures: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| figures[figures.len() * quarter / 4])
}

fn median(figures: &[f64]) -> f64 {
    quartiles(figures.iter().copied())[1]
}

/// Each turn against the peer's turn of the same round: the median, and the quartiles.
fn ratio(ours: &[f64], peer: &[f64]) -> String {
    let [low, middle, high] = quartiles(ours.iter().zip(peer).map(|(ours, peer)| ours / peer));
    let digits = if middle < 0.1 { 4 } else { 2 };
    format!("{middle:.digits$} ({low:.digits$}–{high:.digits$})")
}

const REQUEST_RULES: &str =
    "[[rule]]\ndetect = ['credentials', 'card', 'ssn', 'iban', 'injection']\non = 'request'";
