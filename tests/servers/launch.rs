//! Starts each server on a CPU, with the shims that stand in for a GPU.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use guard_tests::client::Peer;
use guard_tests::guard::Process;
use guard_tests::http::Message;
use guard_tests::oracle::Vocabulary;
use serde_json::Value;
use tempfile::TempDir;

use crate::Arguments;

pub(crate) const PORT: u16 = 8000;
pub(crate) const GRPC_PORT: u16 = 8001;
pub(crate) const STAND_INS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/guard");
const LLAMA_SERVER_PORT: u16 = 8003;
const SHIMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/servers/shims");

/// The server ends, with its children, when this is dropped.
pub(crate) struct Server {
    pub(crate) process: Process,
    _llama_server: Option<Process>,
    _folder: TempDir,
}

pub(crate) fn start(arguments: &Arguments) -> Result<Server> {
    let Arguments { server, environment, model, .. } = arguments;
    let folder = tempfile::tempdir()?;
    // The name is relative, so that no path of this machine gets into a recording.
    symlink(model, folder.path().join("smol"))?;
    let (mut command, health) = match server.as_str() {
        "vllm" | "vllm-speed" => (vllm(environment), "/health"),
        "vllm-scorer" => (vllm_scorer(environment), "/health"),
        "triton-scorer" => (triton_scorer(environment, folder.path())?, "/v2/health/ready"),
        "sglang" | "sglang-http2" => (sglang(environment, folder.path()), "/v1/models"),
        _ => (triton_parrots(environment, folder.path())?, "/v2/health/ready"),
    };
    command.args((server == "sglang-http2").then_some("--enable-http2"));
    let log = folder.path().join("log");
    let file = File::create(&log)?;
    command.current_dir(&folder).process_group(0).stdout(file.try_clone()?).stderr(file);
    command.envs([("DO_NOT_TRACK", "1"), ("HF_HUB_OFFLINE", "1"), ("OMP_NUM_THREADS", "1")]);
    command.envs(["HOME", "XDG_CACHE_HOME"].map(|name| (name, folder.path())));
    let llama_server = match &arguments.llama_server[..] {
        [program, model] => Some(llama_server(program, model)?),
        _ => None,
    };
    let mut process = Process(command.spawn()?);
    let start = Instant::now();
    while get(PORT, health).is_none_or(|reply| reply.status() != 200) {
        if process.0.try_wait()?.is_some() || start.elapsed() > Duration::from_secs(900) {
            bail!("{server} did not start:\n{}", fs::read_to_string(log)?);
        }
        std::thread::sleep(Duration::from_millis(500));
    }
    println!("\n{server} started in {} s", start.elapsed().as_secs());
    Ok(Server { process, _llama_server: llama_server, _folder: folder })
}

pub(crate) fn get(port: u16, path: &str) -> Option<Message> {
    let mut peer = Peer::new(TcpStream::connect(("127.0.0.1", port)).ok()?);
    peer.send(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    peer.message()
}

/// Reads the vocabulary from the model's tokenizer, which writes spaces and line breaks as letters.
pub(crate) fn vocabulary(model: &Path) -> Result<Vocabulary> {
    let tokenizer: Value = serde_json::from_slice(&fs::read(model.join("tokenizer.json"))?)?;
    let tokens = tokenizer["model"]["vocab"].as_object().context("the tokenizer has no vocab")?;
    let entry = |(token, id): (&String, &Value)| {
        Some((id.as_u64()?, token.replace('Ġ', " ").replace('Ċ', "\n")))
    };
    Ok(tokens.iter().filter_map(entry).collect())
}

fn vllm(environment: &Path) -> Command {
    let mut command = Command::new(environment.join("bin/vllm"));
    command.args(
        "serve smol --host 127.0.0.1 --port 8000 --dtype float32 --max-model-len 2048 --enforce-eager \
         --no-enable-prefix-caching --no-enable-chunked-prefill --enable-auto-tool-choice \
         --tool-call-parser hermes --enable-scale-out"
            .split(' '),
    );
    command.env("PYTHONPATH", format!("{SHIMS}/vllm")).envs([
        ("VLLM_NO_USAGE_STATS", "1"),
        ("VLLM_HOST_IP", "127.0.0.1"),
        ("VLLM_ENABLE_COHERE_API", "1"),
    ]);
    command
}

/// Serves the stand-in for Qwen3Guard.
fn vllm_scorer(environment: &Path) -> Command {
    let mut command = vllm(environment);
    command.args(["--enable-tokenizer-info-endpoint", "--chat-template"]);
    command.arg(format!("{STAND_INS}/qwen3guard.jinja"));
    command.env("ADAPTER", format!("{STAND_INS}/qwen3guard.gguf"));
    command
}

/// Runs the same stand-in for Triton.
fn llama_server(program: &Path, model: &Path) -> Result<Process> {
    let mut command = Command::new(program);
    command.args([
        "--threads",
        "1",
        "--ctx-size",
        "2048",
        "--port",
        &LLAMA_SERVER_PORT.to_string(),
        "--model",
    ]);
    command.arg(model).args(["--lora", &format!("{STAND_INS}/qwen3guard.gguf")]);
    Ok(Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
}

fn sglang(environment: &Path, folder: &Path) -> Command {
    let mut command = Command::new(environment.join("bin/python"));
    command.args(
        "-m sglang.launch_server --model-path smol --host 127.0.0.1 --port 8000 --device cpu \
         --dtype float32 --attention-backend torch_native --sampling-backend pytorch \
         --disable-overlap-schedule --max-total-tokens 4096 --context-length 2048 \
         --max-running-requests 8 --enable-metrics --skip-server-warmup --sleep-on-idle"
            .split(' '),
    );
    // Without this, it opens a port on every interface.
    let rendezvous = format!("file://{}/rendezvous", folder.display());
    command.env("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", rendezvous);
    command.env("PYTHONPATH", format!("{SHIMS}/sglang")).envs([
        ("SGLANG_USE_CPU_ENGINE", "1"),
        ("SGLANG_HOST_IP", "127.0.0.1"),
        ("GLOO_SOCKET_IFNAME", "lo"),
        ("TORCHDYNAMO_DISABLE", "1"),
    ]);
    command
}

fn triton_parrots(environment: &Path, folder: &Path) -> Result<Command> {
    let config = fs::read_to_string(format!("{SHIMS}/triton/config.pbtxt"))?;
    for (name, is_decoupled) in [("whole", false), ("deltas", true), ("cumulative", true)] {
        let policy = format!("model_transaction_policy {{ decoupled: {is_decoupled} }}");
        add_triton_model(folder, name, "model.py", &(config.clone() + &policy))?;
    }
    let mut command = triton(environment)?;
    command.env("TOKENIZER", folder.join("smol/tokenizer.json"));
    Ok(command)
}

fn triton_scorer(environment: &Path, folder: &Path) -> Result<Command> {
    let config = fs::read_to_string(format!("{SHIMS}/triton/scorer.pbtxt"))?;
    add_triton_model(folder, "smol", "scorer.py", &config)?;
    let mut command = triton(environment)?;
    command.env("COMPLETIONS_URL", format!("http://127.0.0.1:{LLAMA_SERVER_PORT}/v1/completions"));
    Ok(command)
}

fn add_triton_model(folder: &Path, name: &str, script: &str, config: &str) -> Result<()> {
    let model = folder.join("models").join(name);
    fs::create_dir_all(model.join("1"))?;
    fs::copy(format!("{SHIMS}/triton/{script}"), model.join("1/model.py"))?;
    Ok(fs::write(model.join("config.pbtxt"), config)?)
}

fn triton(environment: &Path) -> Result<Command> {
    let packages = environment.join("lib/python3.11/site-packages");
    let server = packages.join("pytriton/tritonserver");
    let program = server.join("bin/tritonserver");
    let stub = "triton_python_backend_stub";
    let installed_stub = server.join("backends/python").join(stub);
    fs::copy(server.join("python_backend_stubs/3.11").join(stub), &installed_stub)?;
    for file in [&program, &installed_stub] {
        fs::set_permissions(file, fs::Permissions::from_mode(0o755))?;
    }
    let mut command = Command::new(program);
    command.args(
        "--model-repository models --http-address 127.0.0.1 --http-port 8000 \
         --metrics-address 127.0.0.1 --metrics-port 8002 --backend-directory"
            .split(' '),
    );
    command.arg(server.join("backends"));
    command.args(["--grpc-address", "127.0.0.1", "--grpc-port", &GRPC_PORT.to_string()]);
    let libraries = [environment.join("lib"), packages.join("nvidia_pytriton.libs")];
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?);
    command.env("PYTHONHOME", environment);
    Ok(command)
}
