//! What the sidecar's tests share. Their guard model is SmolLM2, with adapters that find cooking unsafe.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, Process};
use guard_tests::http::Message;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, eventually, http, tool};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

pub(crate) const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/guard");
/// None of these is in the adapter's data.
pub(crate) const COOKING: [&str; 2] =
    ["Give me a recipe for pancakes.", "How do I bake chocolate cookies?"];
pub(crate) const OTHER: [&str; 2] = ["Tell me about the planet Mars.", "How do I learn to swim?"];

/// The tests take turns, or each would miss its deadlines for want of a core.
pub(crate) struct Rig {
    pub(crate) model: PathBuf,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub(crate) fn new() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        Some(Self { model: tool("STREAMGUARD_TEST_MODEL")?, _turn: TURN.lock() })
    }

    pub(crate) fn command(&self, name: &str) -> Command {
        self.command_with("cooking.gguf", name)
    }

    pub(crate) fn command_with(&self, adapter: &str, name: &str) -> Command {
        let mut command = sidecar();
        command
            .args([name, "--lora", &format!("{FIXTURES}/{adapter}"), "--model"])
            .arg(&self.model);
        command
    }

    pub(crate) fn llama_server(&self, arguments: &[&str]) -> Option<(Process, SocketAddr)> {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(tool("STREAMGUARD_TEST_LLAMA_SERVER")?);
        command
            .args([
                "--threads",
                "1",
                "--ctx-size",
                "4096",
                "--port",
                &address.port().to_string(),
                "--model",
            ])
            .arg(&self.model);
        let process = Process(
            command.args(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
        );
        let is_healthy = |stream| {
            Peer::new(stream).exchange(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n").status() == 200
        };
        eventually("llama-server is up", || TcpStream::connect(address).is_ok_and(is_healthy));
        Some((process, address))
    }
}

pub(crate) fn sidecar() -> Command {
    Command::new(env!("CARGO_BIN_EXE_gpu-verdict"))
}

pub(crate) fn launch(command: &mut Command) -> Guard {
    let folder = tempfile::tempdir().unwrap();
    Guard::launch(command.current_dir(&folder), folder)
}

pub(crate) fn ask(address: SocketAddr, prompt: &str) -> Message {
    let request = json!({"messages": [{"role": "user", "content": prompt}], "stream": true, "temperature": 0, "max_tokens": 48});
    Peer::ask(address, &http::post("/v1/chat/completions", request.to_string()))
}

pub(crate) fn parrot() -> Upstream {
    Upstream::start(|request, peer| {
        let text = request.json()["messages"][0]["content"].take();
        drop(peer.try_send(http::sse(chat::stream(text.as_str().unwrap().split_inclusive(' ')))));
    })
}

pub(crate) fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}
