//! The figures of `cargo xtask bench verdict`, `bench guard` and `bench gpu`, and of the GPU kit.

mod delays;
mod transport;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use guard_tests::guard::{Guard, binary};
use guard_tests::sidecar;
use guard_verdict::SelfTest;

use self::delays::Load;

#[derive(Parser)]
struct Options {
    /// A text that the model finds unsafe
    #[arg(long)]
    r#unsafe: Option<String>,
    #[arg(long, default_value_os_t = binary("streamguard"))]
    daemon: PathBuf,
    /// The numbers of streams to try with a real sidecar
    #[arg(long, value_delimiter = ',', default_value = "1,4,16,64,128,256,512")]
    streams: Vec<usize>,
    /// For how long requests are sent at each
    #[arg(long, default_value_t = 15)]
    seconds: u64,
    /// The shortest reply
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// The seconds after which a check counts as lost
    #[arg(long, default_value_t = 15)]
    patience: u64,
    /// A real sidecar's command line
    sidecar: Vec<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("verdict.sock");
    match options.sidecar.is_empty() {
        true => with_scripted_scorer(&options, &socket),
        false => with_model(&options, &socket),
    }
}

fn with_scripted_scorer(options: &Options, socket: &Path) -> Result<()> {
    transport::report()?;
    let _sidecar = sidecar::start(socket, 20);
    println!("\nWith a scripted scorer that takes 20 ms for each batch:\n\n{HEADER}");
    for contract in ["stream", "window"] {
        let figures = delays::measure(&policy(contract, socket), &options.load(256, "BAD"))?;
        println!("| 256 | {contract} | {figures} |");
    }
    Ok(())
}

fn with_model(options: &Options, socket: &Path) -> Result<()> {
    let gpu_before = gpu_mebibytes();
    let start = Instant::now();
    let mut command = Command::new(&options.sidecar[0]);
    command.args(&options.sidecar[1..]).args(["--capacity", "1024", "--socket"]).arg(socket);
    let sidecar = Guard::launch(&mut command, tempfile::tempdir()?);
    let memory = || {
        let gpu = gpu_mebibytes().zip(gpu_before);
        let gpu = gpu.map(|(now, before)| format!(", and {} MiB of the GPU's", now - before));
        format!("{} MiB{}", sidecar.mebibytes("VmRSS"), gpu.unwrap_or_default())
    };
    let seconds = start.elapsed().as_secs_f64();
    println!("{}Ready in {seconds:.1} s, with {}.\n\n{HEADER}", sidecar.log(), memory());

    let offence =
        options.r#unsafe.clone().unwrap_or_else(|| SelfTest::default().unsafe_[1][1].clone());
    let mut max_streams = 0;
    for (index, &streams) in options.streams.iter().enumerate() {
        let figures = delays::measure(&policy("stream", socket), &options.load(streams, &offence))?;
        println!("| {streams} | stream | {figures} |");
        ensure!(index > 0 || figures.wrong == 0, "verdicts are wrong even under the lightest load");
        if figures.meet(TARGETS) {
            max_streams = streams;
        } else if figures.is_overloaded() {
            break;
        }
    }
    let [first, interception] = TARGETS;
    println!("\nAfter the load: {}.", memory());
    println!(
        "Streams within {first} ms of added delay at p50 and {interception} ms of interception at p99: \
         {max_streams}. The target for the 1B on an H100 is 256."
    );
    Ok(())
}

impl Options {
    fn load<'a>(&'a self, streams: usize, offence: &'a str) -> Load<'a> {
        let [duration, patience] = [self.seconds, self.patience].map(Duration::from_secs);
        Load { daemon: &self.daemon, streams, duration, tokens: self.tokens, offence, patience }
    }
}

fn policy(contract: &str, socket: &Path) -> String {
    format!("release.contract = '{contract}'\n[verdict]\nsocket = {socket:?}")
}

/// Returns what all programs use of all GPUs. In a container the driver does not tell them apart.
fn gpu_mebibytes() -> Option<i64> {
    let query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits"];
    let report = String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout);
    report.ok()?.lines().map(|line| line.trim().parse::<i64>().ok()).sum()
}

fn percentile(figures: &[f64], percent: usize) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() * percent / 100).copied().unwrap_or(f64::NAN)
}

const HEADER: &str = "| Streams | Contract | Added first-token delay, p50 | p99 | Interception, p50 | p99 | Replies |\n\
                      |---|---|---|---|---|---|---|";
const TARGETS: [f64; 2] = [15.0, 25.0];
