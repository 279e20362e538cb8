//! Installs vLLM, SGLang and Triton for a CPU, and has the tests' rig drive them through the guard.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::shell::{self, Run};
use crate::{dist, tools};

#[derive(Args)]
pub(crate) struct Options {
    /// Only these servers
    servers: Vec<Server>,
    /// Write the exchanges to tests/fixtures/servers, for the tests to replay
    #[arg(long)]
    record: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Server {
    Triton,
    Vllm,
    Sglang,
    /// Triton's gRPC port
    TritonGrpc,
    /// SGLang with --enable-http2
    SglangHttp2,
    /// Triton as the guard model's server, over gRPC
    TritonScorer,
    /// vLLM as the guard model's server
    VllmScorer,
}

pub(crate) fn run(options: Options) -> Result<()> {
    let all = Server::value_variants();
    for server in if options.servers.is_empty() { all } else { &options.servers } {
        let (name, environment) = match server {
            Server::Triton => ("triton", triton()?),
            Server::Vllm => ("vllm", vllm()?),
            Server::Sglang => ("sglang", sglang()?),
            Server::TritonGrpc => ("triton-grpc", triton()?),
            Server::SglangHttp2 => ("sglang-http2", sglang()?),
            Server::TritonScorer => ("triton-scorer", triton()?),
            Server::VllmScorer => ("vllm-scorer", vllm()?),
        };
        let mut rig = rig(name, &environment)?;
        if matches!(server, Server::TritonScorer) {
            rig.arg("--llama-server")
                .args([tools::llama_server()?, tools::model(tools::CHAT_MODEL)?]);
        }
        rig.args(options.record.then_some("--record")).run()?;
    }
    Ok(())
}

/// Measures what the guard costs real vLLM's clients.
pub(crate) fn time_vllm() -> Result<()> {
    let guard = dist::daemon()?;
    rig("vllm-speed", &vllm()?)?.arg("--guard").arg(guard).run()
}

fn rig(name: &str, environment: &Path) -> Result<Command> {
    tools::system("ip", "iproute2")?;
    let clients = tools::venv("server-clients", &requirements("clients"))?.join("python");
    shell::cargo("build --quiet --workspace --bin guard --bin servers").run()?;
    let mut rig = Command::new(shell::target().join("debug/servers"));
    rig.arg(name).args([environment, &model(&clients)?, &clients]);
    Ok(rig)
}

fn triton() -> Result<PathBuf> {
    // The server's Python back end is linked against a shared libpython.
    let folder = tools::conda("triton", &["python=3.11", "pip"])?;
    tools::pip(&folder, &["--no-deps"], &requirements("triton"))?;
    Ok(folder)
}

fn vllm() -> Result<PathBuf> {
    let folder = tools::conda("vllm", &["python=3.13", "pip", "pytorch=2.14.*=cpu*"])?;
    tools::pip(&folder, &["--no-deps"], &requirements("vllm"))?;
    Ok(folder)
}

fn sglang() -> Result<PathBuf> {
    let python = vllm()?.join("bin/python");
    let folder = tools::install("sglang", |folder| {
        Command::new(python).args(["-m", "venv", "--system-site-packages"]).arg(folder).run()
    })?;
    tools::pip(&folder, &["--no-deps"], &requirements("sglang"))?;
    Ok(folder)
}

/// Downloads the tests' chat model in the hub's format.
fn model(python: &Path) -> Result<PathBuf> {
    // Each file is named, since a mirror of the hub may not list a commit's files.
    const DOWNLOAD: &str = "import sys, huggingface_hub as hub
for name in sys.argv[3:]: hub.hf_hub_download(sys.argv[1], name, local_dir=sys.argv[2])";
    const FILES: &str = "config.json generation_config.json special_tokens_map.json \
        tokenizer.json tokenizer_config.json vocab.json merges.txt model.safetensors";
    tools::install("server-model", |folder| {
        let mut download = Command::new(python);
        download.args(["-c", DOWNLOAD, tools::CHAT_MODEL]).arg(folder).args(FILES.split(' ')).run()
    })
}

fn requirements(name: &str) -> String {
    format!("tests/servers/requirements/{name}.txt")
}
