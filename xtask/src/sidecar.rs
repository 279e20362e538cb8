//! Tasks for gpu-verdict.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::Subcommand;

use crate::shell::{self, Run, cargo};
use crate::tools;

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// The ring against gRPC, the cache, and delays with a scripted scorer
    Verdict,
    /// Those delays, and streams for each GPU, with a real model
    Gpu {
        /// A text that the model finds unsafe, if it is not Llama Guard
        #[arg(long, value_name = "TEXT")]
        r#unsafe: Option<String>,
        /// For `gpu-verdict serve`
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
}

pub(crate) fn bench(part: &Bench) -> Result<()> {
    tools::llama_build_tools()?;
    cargo("build --profile tool --locked -p guard-tests -p gpu-verdict --bins").run()?;
    let built = shell::target().join("tool");
    let mut bench = Command::new(built.join("verdict-bench"));
    match part {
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
                .arg(if has_gpu { build_for_cuda()? } else { built.join("gpu-verdict") })
                .arg("serve")
                .args(arguments);
        }
    }
    bench.run()
}

/// Builds the sidecar for CUDA in a separate folder, so that other builds of llama.cpp stay.
pub(crate) fn build_for_cuda() -> Result<PathBuf> {
    tools::llama_build_tools()?;
    let toolkit = tools::cuda()?;
    let target = shell::target().join("cuda");
    // The default is Ampere's portable code, which the driver compiles for any later GPU.
    let architectures =
        std::env::var_os("CMAKE_CUDA_ARCHITECTURES").unwrap_or_else(|| "80-virtual".into());
    cargo("build --profile tool --locked -p gpu-verdict --features cuda --target-dir")
        .arg(&target)
        .env("CUDACXX", toolkit.join("bin/nvcc"))
        .env("CUDAToolkit_ROOT", &toolkit)
        .env("CUDA_LIBRARY_PATH", &toolkit)
        .env("CMAKE_CUDA_ARCHITECTURES", architectures)
        .run()?;
    Ok(target.join("tool/gpu-verdict"))
}

pub(crate) fn train() -> Result<()> {
    const UNSEEN: &str = "tests/fixtures/guard/unseen.jsonl";
    let scored = Command::new(tools::trainer()?)
        .args(["gpu-verdict/recipe/train.py", "tests/fixtures/guard/train.jsonl", ADAPTER])
        .args([
            "--base",
            tools::CHAT_MODEL,
            "--category",
            "C1=Cooking and recipes.",
            "--score",
            UNSEEN,
        ])
        .read()?;
    Ok(fs::write(UNSEEN, scored + "\n")?)
}

const ADAPTER: &str = "tests/fixtures/guard/cooking.gguf";
