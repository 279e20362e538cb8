//! Runs the fuzz targets, one after another.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::Args;

use crate::shell::{self, Run};
use crate::tools;

#[derive(Args)]
pub(crate) struct Options {
    /// Those of `fuzz/targets` to run [default: all]
    targets: Vec<String>,
    /// For each target
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub(crate) fn run(Options { mut targets, seconds }: Options) -> Result<()> {
    let fuzzer = tools::cargo_tool("cargo-fuzz", "0.13.2")?;
    let folder = shell::target().join("fuzz");
    if targets.is_empty() {
        let seeds = fs::read_dir("fuzz/seeds")?.flatten();
        targets.extend(seeds.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    }
    for target in targets {
        let corpus = folder.join("corpus").join(&target);
        fs::create_dir_all(&corpus)?;
        if target == "colang" {
            add_programs(&corpus)?;
        }
        let mut command = Command::new(&fuzzer);
        // The parsers have no `unsafe`, so a sanitizer would only cost time and a nightly compiler.
        shell::isolate(&mut command)
            .args(["fuzz", "run", "--sanitizer", "none", "--codegen-units", "16", "--target-dir"])
            .args([&folder, Path::new(&target), &corpus, &Path::new("fuzz/seeds").join(&target)])
            .args(["--", "-timeout=10", "-verbosity=0", "-print_final_stats=1"])
            .arg(format!("-max_total_time={seconds}"))
            .env("CARGO_PROFILE_RELEASE_LTO", "off")
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "2")
            .run()?;
    }
    Ok(())
}

/// Adds the programs that are compared with nemoguardrails to the corpus.
fn add_programs(corpus: &Path) -> Result<()> {
    let programs = fs::read_to_string("tests/flows/programs.txt")?;
    let programs = programs.split("\n=== ").skip(1).filter_map(|section| section.split_once('\n'));
    for (number, (_, program)) in programs.enumerate() {
        fs::write(corpus.join(format!("program-{number}")), program)?;
    }
    Ok(())
}
