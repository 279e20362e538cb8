//! Many schedules of the simulation, or one with its steps.

use std::num::NonZeroU64;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use guard_tests::simulation;

#[derive(Parser)]
#[command(name = "cargo xtask simulate")]
struct Options {
    /// How many to run
    #[arg(long, default_value = "1000000")]
    schedules: NonZeroU64,
    /// The seed of the first
    #[arg(long, default_value_t = 0)]
    from: u32,
    /// Replay this one, and print its steps
    #[arg(long, conflicts_with = "schedules")]
    seed: Option<u64>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let start = Instant::now();
    let first = u64::from(options.from);
    let report = match options.seed {
        Some(seed) => simulation::replay(seed),
        None => simulation::run(first..first.saturating_add(options.schedules.get())),
    };
    println!("{report}that took {:.0?}", start.elapsed());
    if report.has_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
