//! The official Python clients, through `python/clients.py`.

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
