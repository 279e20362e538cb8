//! The official Python clients, through the scripts in `python`.

use std::path::Path;
use std::process::Command;

use serde::Deserialize;

/// What a client made of a reply.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq)]
pub struct Reply {
    pub text: String,
    pub pieces: usize,
    /// This is the reason that the reply gave, or the exception that the client raised.
    pub ending: String,
}

/// Builds a client's command. Without Python, it says that the test cannot run and returns `None`.
pub fn client(url: &str, prompt: &str, calls: &[&str]) -> Option<Command> {
    let mut command = Command::new(crate::tool("STREAMGUARD_TEST_PYTHON")?);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/clients.py"));
    command.args([url, prompt]).args(calls);
    Some(command)
}

/// Runs the client, and returns one reply for each call.
pub fn replies<const N: usize>(client: &mut Command) -> [Reply; N] {
    let output = client.output().unwrap();
    assert!(output.status.success(), "{client:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Vec<Reply>>(&output.stdout).unwrap().try_into().unwrap()
}

/// Runs `python/http2.py`, and returns what its client has got.
pub fn http2(python: &Path, arguments: &[&str], environment: &[(&str, &str)]) -> serde_json::Value {
    let mut command = Command::new(python);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/http2.py")).args(arguments);
    command.env_remove("SSL_CERT_FILE").env("no_grpc_proxy", "127.0.0.1,localhost");
    let output = command.envs(environment.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
