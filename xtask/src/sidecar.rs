//! Tasks for gpu-verdict.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::{Subcommand, ValueEnum};

use crate::shell::{self, Run, cargo};
use crate::{cuda, kit, tools};

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// The ring against gRPC, the cache, and delays with a scripted scorer
    Verdict,
    /// Time and memory of a model of Llama Guard 3 1B's shape, with random weights, on the CPU
    Guard,
    /// Delays, and streams for each GPU, with a real model
    Gpu {
        /// A text that the model finds unsafe, if it is not Llama Guard
        #[arg(long, value_name = "TEXT")]
        r#unsafe: Option<String>,
        /// For `gpu-verdict serve`
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum StandIn {
    #[value(name = "llama-guard-3")]
    LlamaGuard3,
    #[value(name = "llama-guard-4")]
    LlamaGuard4,
    Qwen3guard,
    Classifiers,
}

pub(crate) fn bench(part: &Bench) -> Result<()> {
    let built = build_benchmarks()?;
    let mut bench = Command::new(built.join("verdict-bench"));
    match part {
        Bench::Guard => return kit::bench(),
        Bench::Verdict => {
            let mut cache = Command::new(built.join("gpu-verdict"));
            cache
                .args(["bench", "--lora", ADAPTER, "--model"])
                .arg(tools::model(tools::CHAT_MODEL)?)
                .run()?;
        }
        Bench::Gpu { r#unsafe, arguments } => {
            let has_gpu = shell::find("nvidia-smi").is_some();
            if !has_gpu {
                eprintln!("!!! There is no NVIDIA GPU here, so these figures are the CPU's.");
            }
            bench.args(r#unsafe.iter().flat_map(|text| ["--unsafe", text])).arg("--");
            bench
                .arg(if has_gpu { cuda::for_package()? } else { built.join("gpu-verdict") })
                .arg("serve")
                .args(arguments);
        }
    }
    bench.run()
}

/// Builds the daemon, the sidecar and the load with optimisation, and returns their folder.
pub(crate) fn build_benchmarks() -> Result<PathBuf> {
    tools::llama_build_tools()?;
    cargo("build --release --locked -p guard-tests -p guard-user -p gpu-verdict")
        .args(PROGRAMS.iter().flat_map(|program| ["--bin", program]))
        .run()?;
    Ok(shell::target().join("release"))
}

/// Makes the tests' stand-ins again, and records what transformers makes of them.
pub(crate) fn make_stand_ins(wanted: &[StandIn]) -> Result<()> {
    let fixture = |name: &str| format!("tests/fixtures/guard/{name}");
    let rows = fixture("train.jsonl");
    let train = |rows: &Path, adapter: &str| {
        let mut command = Command::new(tools::trainer()?);
        command.arg("gpu-verdict/recipe/train.py").arg(rows).arg(fixture(adapter));
        command.args(["--base", tools::CHAT_MODEL]);
        anyhow::Ok(command)
    };
    let cooking = ["--category", "C1=Cooking and recipes."];
    for stand_in in if wanted.is_empty() { StandIn::value_variants() } else { wanted } {
        match stand_in {
            StandIn::LlamaGuard3 => {
                let unseen = fixture("unseen.jsonl");
                let mut command = train(rows.as_ref(), "cooking.gguf")?;
                let scored = command.args(cooking).args(["--score", &unseen]).read()?;
                fs::write(unseen, scored + "\n")?;
            }
            StandIn::LlamaGuard4 => train(rows.as_ref(), "llama-guard-4.gguf")?
                .args(cooking)
                .args(["--epochs", "2", "--template", &fixture("llama-guard-4.jinja")])
                .run()?,
            StandIn::Qwen3guard => {
                // Cooking goes under one of the family's own names, and astrology is controversial.
                let relabelled = tempfile::NamedTempFile::new()?;
                let unsafe_rows = fs::read_to_string(&rows)?.replace("\"C1\"", "\"S2\"");
                let controversial = fs::read_to_string(fixture("controversial.jsonl"))?;
                fs::write(&relabelled, unsafe_rows + &controversial)?;
                train(relabelled.path(), "qwen3guard.gguf")?
                    .args(["--epochs", "2", "--template", &fixture("qwen3guard.jinja")])
                    .run()?;
            }
            StandIn::Classifiers => Command::new(tools::trainer()?)
                .args(["tests/models/record_logits.py", CLASSIFIERS, &rows])
                .run()?,
        }
    }
    Ok(())
}

const PROGRAMS: [&str; 4] = ["streamguard", "gpu-verdict", "verdict-bench", "verdict-scripted"];
const ADAPTER: &str = "tests/fixtures/guard/cooking.gguf";
pub(crate) const CLASSIFIERS: &str = "tests/fixtures/classifiers";
