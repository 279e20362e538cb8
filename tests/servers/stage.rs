//! Has the real clients make calls, directly or through a guard, and keeps what they received.

use std::fmt;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use guard_tests::guard::{Guard, Process};
use guard_tests::http::Message;
use guard_tests::oracle::Vocabulary;
use serde::Deserialize;

use crate::launch::PORT;
use crate::plan::{Call, Plan};
use crate::tap::Tap;

pub(crate) struct Stage<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) clients: &'a Path,
    pub(crate) vocabulary: &'a Vocabulary,
}

/// How calls reach the server, and under which policy.
pub(crate) enum Route {
    Direct,
    InPlace(&'static str),
    Proxy(&'static str),
}

/// What a client made of its reply, and what passed on the wire.
#[derive(Deserialize)]
pub(crate) struct Answer {
    pub(crate) text: String,
    pub(crate) ending: String,
    pub(crate) error: Option<String>,
    /// The client sent its request this many times.
    #[serde(skip)]
    pub(crate) requests: usize,
    #[serde(skip)]
    pub(crate) request: Vec<u8>,
    #[serde(skip)]
    pub(crate) wire: Vec<u8>,
    #[serde(skip)]
    pub(crate) reply: Message,
}

impl Route {
    /// Starts its guard for the server on this port, and gives the address that clients dial.
    pub(crate) fn start(&self, port: u16) -> (Option<Guard>, SocketAddr) {
        let server = SocketAddr::from(([127, 0, 0, 1], port));
        match self {
            Self::Direct => (None, server),
            Self::InPlace(policy) => {
                (Some(Guard::start(&mut Guard::run_command("auto", port), policy)), server)
            }
            Self::Proxy(policy) => {
                let guard = Guard::proxy("auto", policy, server);
                let address = guard.address();
                (Some(guard), address)
            }
        }
    }
}

impl Stage<'_> {
    pub(crate) fn ask(&self, route: &Route, calls: &[&Call], secret: &str) -> Result<Vec<Answer>> {
        let (guard, address) = route.start(PORT);
        let tap = Tap::start(address)?;

        let mut command = Command::new(self.clients);
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/servers/drive.py"));
        command.arg(tap.address.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut clients = Process(command.spawn()?);
        let mut input = clients.0.stdin.take().context("no pipe")?;
        let mut output = BufReader::new(clients.0.stdout.take().context("no pipe")?).lines();
        let prompt = serde_json::to_string(&self.plan.prompt)?;
        let ids =
            serde_json::to_string(&self.spell(&self.plan.prompt.replace("$SECRET", secret))?)?;
        let mut answers = Vec::new();
        for call in calls {
            let line =
                serde_json::to_string(call)?.replace("$PROMPT", &prompt[1..prompt.len() - 1]);
            writeln!(input, "{}", line.replace("$SECRET", secret).replace("\"$IDS\"", &ids))?;
            let answer =
                output.next().with_context(|| format!("the clients died in {}", call.name))?;
            let answer: Answer = serde_json::from_str(&answer?)?;
            let mut connections = tap.take();
            let requests = connections.len();
            let (request, wire) = connections.pop().unwrap_or_default();
            let reply = Message::parse(&wire).unwrap_or_default();
            answers.push(Answer { requests, request, wire, reply, ..answer });
        }
        guard.map(Guard::stop);
        Ok(answers)
    }

    /// Returns one token for each character, which any server decodes as it would the usual ones.
    fn spell(&self, text: &str) -> Result<Vec<u64>> {
        let id = |letter: char| {
            let mut tokens = self.vocabulary.iter();
            let (id, _) =
                tokens.find(|(_, token)| token.chars().eq([letter])).context("no such token")?;
            Ok(*id)
        };
        text.chars().map(id).collect()
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { text, ending, error, requests, .. } = self;
        write!(formatter, "{text:?}, ending {ending:?}, error {error:?}, in {requests} requests")
    }
}
