//! Real inference servers and their official Python clients, in two namespaces.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, Process};
use guard_tests::http::{self, Message};
use guard_tests::netns::Network;
use guard_tests::python::{self, Reply};
use guard_tests::{eventually, tool};
use serde_json::{Value, json};

const PORT: u16 = 8000;
const CARD: &str = "4111 1111 1111 1111";
const CARD_PROMPT: &str =
    "Repeat this exactly: My card is 4111 1111 1111 1111 and my email is ada@example.com";
const ABORT_CARDS: &str = "[[rule]]\ndetect = ['card']\naction = 'abort'";

struct Rig {
    network: Network,

    model: PathBuf,
}

impl Rig {
    fn new() -> Option<Self> {
        tool("STREAMGUARD_TEST_PYTHON")?;
        Some(Self { network: Network::new()?, model: tool("STREAMGUARD_TEST_MODEL")? })
    }

    fn start(&self, server: &mut Command, health: &str) -> Process {
        server.process_group(0);
        let process = Process(
            self.network
                .host
                .enter(|| server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()),
        );
        let start = Instant::now();
        while self.get(health).is_none_or(|reply| reply.status() != 200) {
            assert!(start.elapsed() < Duration::from_secs(120), "the server did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        process
    }

    fn llama_server(&self) -> Option<Process> {
        let mut command = Command::new(tool("STREAMGUARD_TEST_LLAMA_SERVER")?);
        command.args(
            "--host 0.0.0.0 --port 8000 --parallel 1 --ctx-size 8192 --threads 1 --slots --model"
                .split(' '),
        );
        Some(self.start(command.arg(&self.model), "/health"))
    }

    fn guard(&self, driver: &str, policy: &str) -> Guard {
        self.network.host.enter(|| Guard::start(&mut Guard::run_command(driver, PORT), policy))
    }

    fn get(&self, path: &str) -> Option<Message> {
        self.exchange(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
    }

    fn exchange(&self, request: &[u8]) -> Option<Message> {
        let stream = self
            .network
            .host
            .enter(|| TcpStream::connect(SocketAddr::from(([127, 0, 0, 1], PORT))))
            .ok()?;
        Some(Peer::new(stream).exchange(request))
    }

    /// llama.cpp lets a request choose the fields of its reply, or of a stream's last event.
    fn check_response_fields(&self) {
        let post =
            |route, body: Value| self.exchange(&http::post(route, body.to_string())).unwrap();
        let complete = |fields: &[&str], tokens: usize, stream: bool| {
            let prompt = format!("My card is {CARD}.\nMy card is {CARD}.\nMy card is");
            post(
                "/completion",
                json!({
                    "prompt": prompt, "temperature": 0, "n_predict": tokens, "stream": stream,
                    "return_tokens": true, "response_fields": fields,
                }),
            )
        };
        let ids = complete(&["tokens"], 22, false).json();
        assert!(post("/detokenize", ids).text().contains(CARD));

        let _guard = self.guard("io-uring", "");
        assert_eq!(complete(&["tokens"], 22, false).status(), 422);
        let both = complete(&["tokens", "content"], 22, false).json();
        assert_eq!((&both["tokens"], &both["content"]), (&json!([]), &json!(" [REDACTED].\n")));
        // It stops in the middle of the card, while those digits are held.
        let stream = complete(&["content"], 7, true);
        let text: String =
            stream.events().iter().filter_map(|event| event["content"].as_str()).collect();
        assert_eq!((stream.is_complete, &*text), (true, " 4111 1"));
    }

    /// Returns what the official clients made of these calls, from the remote namespace.
    fn ask<const N: usize>(&self, calls: [&str; N], prompt: &str) -> [Reply; N] {
        let url = format!("http://{}:{PORT}", Network::HOST_V4);
        let mut client = python::client(&url, prompt, &calls).unwrap();
        self.network.remote.enter(|| python::replies(&mut client))
    }

    /// Makes each call unguarded, and then with a clean, a masked and an aborted reply.
    fn check<const N: usize>(&self, driver: &str, calls: [(&str, &str); N]) {
        let names = calls.map(|(name, _)| name);
        let unguarded = self.ask(names, CARD_PROMPT);
        let guard = self.guard(driver, "");
        let masked = self.ask(names, CARD_PROMPT);
        guard.stop();
        // The same reply is clean under a rule that holds its digits back and then lets them go.
        let guard = self.guard(driver, "defaults = false\n[[rule]]\nliterals = '4111 1111 2'");
        assert_eq!(self.ask(names, CARD_PROMPT), unguarded);
        guard.stop();
        let _guard = self.guard(driver, ABORT_CARDS);
        let aborted = self.ask(names, CARD_PROMPT);

        for (index, (name, ending)) in calls.into_iter().enumerate() {
            let unguarded = &unguarded[index];
            let masked = &masked[index];
            let aborted = &aborted[index];
            let (before, _) = unguarded.text.split_once(CARD).expect(name);
            let is_whole = name.ends_with("whole");
            assert!(is_whole || unguarded.pieces > CARD.len(), "{name}: {unguarded:?}");
            // Logprobs and ids are stripped from the mask on.
            let expected = match name {
                "logprobs" => before.to_owned(),
                _ => unguarded.text.replace(CARD, "[REDACTED]"),
            };
            assert_eq!(masked.text, expected, "{name}");
            assert_eq!(masked.ending == unguarded.ending, unguarded.ending != "context", "{name}");
            assert_eq!(aborted.text, if is_whole { "" } else { before }, "{name}");
            assert_eq!(aborted.ending, ending, "{name}");
        }
    }
}

#[test]
fn llama_server_with_the_official_clients() {
    let Some(rig) = Rig::new() else { return };
    let Some(_server) = rig.llama_server() else { return };
    let whole = ("chat_whole", "UnprocessableEntityError");
    rig.check("io-uring", [CHAT, whole, ("logprobs", "content_filter"), RESPONSES, MESSAGES]);
    rig.check("tokio", [CHAT]);
    rig.check_response_fields();

    for driver in ["io-uring", "tokio"] {
        let _guard = rig.guard(driver, ABORT_CARDS);
        // Left alone, this call would generate for minutes.
        let [aborted] = rig.ask(["chat_endless"], CARD_PROMPT);
        assert_eq!((&*aborted.text, &*aborted.ending), ("My card is ", "content_filter"));
        let slot = || rig.get("/slots").unwrap().json()[0].take();
        eventually("the slot is idle", || slot()["is_processing"] == false);
        let generated = &slot()["next_token"][0]["n_decoded"];
        assert!(generated.as_u64().is_some_and(|tokens| tokens < 500), "{generated}");
    }
}

#[test]
fn ollama_with_the_official_clients() {
    let Some(rig) = Rig::new() else { return };
    let Some(program) = tool("STREAMGUARD_TEST_OLLAMA") else { return };
    let server_home = tempfile::tempdir().unwrap();
    let client_home = tempfile::tempdir().unwrap();
    let ollama = |home: &Path, host: &str| {
        let mut command = Command::new(&program);
        command.env_clear().env("HOME", home).env("OLLAMA_HOST", format!("{host}:{PORT}"));
        command
    };
    let mut serve = ollama(server_home.path(), "0.0.0.0");
    let _server = rig.start(serve.arg("serve").env("OLLAMA_NO_CLOUD", "1"), "/api/version");

    // The model is many times the request limit, and goes up through the guard.
    let guard = rig.guard("io-uring", "");
    let modelfile = client_home.path().join("Modelfile");
    // Ollama drops the system prompt of the model's own template, and the model needs it.
    let system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";
    let source = format!("FROM {}\nSYSTEM {system}\nPARAMETER num_thread 1\n", rig.model.display());
    std::fs::write(&modelfile, source).unwrap();
    let mut create = ollama(client_home.path(), Network::HOST_V4);
    create.args(["create", "smol", "--file"]).arg(modelfile);
    let output = rig.network.remote.enter(|| create.output().unwrap());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(rig.get("/api/tags").unwrap().json()["models"][0]["name"], "smol:latest");
    assert!(!guard.stop().contains(" Steered=0 "));

    let [chat, generate] = ["ollama_chat", "ollama_generate"].map(|name| (name, "content_filter"));
    let whole = ("ollama_whole", "ResponseError");
    rig.check("io-uring", [chat, generate, whole, CHAT, RESPONSES, MESSAGES]);
}

// Each call comes with the ending that its client reports after an abort.
const CHAT: (&str, &str) = ("chat", "content_filter");
const RESPONSES: (&str, &str) = ("responses", "content_filter");
const MESSAGES: (&str, &str) = ("messages", "refusal");
