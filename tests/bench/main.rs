//! The figures of `cargo xtask bench verdict` and `cargo xtask bench gpu`.

mod delays;
mod transport;

use std::process::Command;

use clap::Parser;
use guard_tests::guard::Guard;
use guard_tests::sidecar;
use guard_verdict::SelfTest;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    r#unsafe: Option<String>,
    /// A real sidecar's command line
    sidecar: Vec<String>,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("verdict.sock");
    let policy =
        |contract| format!("release.contract = '{contract}'\n[verdict]\nsocket = {socket:?}");
    let header = "| Streams | Contract | Added first-token delay, p50 | p99 | Interception, p50 | p99 |\n|---|---|---|---|---|---|";
    let Some((program, arguments)) = options.sidecar.split_first() else {
        transport::report()?;
        let _sidecar = sidecar::start(&socket, 20);
        println!("\nWith a scripted scorer that takes 20 ms for each batch:\n\n{header}");
        for contract in ["stream", "window"] {
            println!("| 256 | {contract} | {} |", delays::measure(&policy(contract), 256, "BAD"));
        }
        return Ok(());
    };

    let mut command = Command::new(program);
    command.args(arguments).args(["--capacity", "1024", "--socket"]).arg(&socket);
    let sidecar = Guard::launch(&mut command, tempfile::tempdir()?);
    let offence = options.r#unsafe.unwrap_or_else(|| SelfTest::default().unsafe_[1][1].clone());
    println!("{}\n{header}", sidecar.log());
    let mut max_streams = 0;
    for streams in [1, 4, 16, 64, 128, 256, 512] {
        let figures = delays::measure(&policy("stream"), streams, &offence);
        println!("| {streams} | stream | {figures} |");
        if !figures.meets_targets() {
            break;
        }
        max_streams = streams;
    }
    println!("\nStreams within 35 ms of added delay and 48 ms of interception: {max_streams}");
    Ok(())
}

fn percentile(figures: &[f64], percent: usize) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() * percent / 100).copied().unwrap_or(f64::NAN)
}
