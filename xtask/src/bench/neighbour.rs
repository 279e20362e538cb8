//! A bystander's worst token gap, while its relay thread also carries one heavy request.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::stage::{Cores, Stage, rounds};
use super::{Paths, REQUEST_RULES, header, load, median};

struct Neighbour {
    name: &'static str,
    policy: &'static str,
    request: Value,
    reply: Vec<u8>,
}

/// One socket of the neighbour, which never blocks the bystander's clock.
struct End<'a> {
    socket: TcpStream,
    unsent: &'a [u8],
    received: usize,
    /// The last bytes that it has received.
    tail: Vec<u8>,
}

/// `paths` gives the paths for a policy.
pub(super) fn run(paths: impl Fn(&str) -> Paths, turns: u32, cores: Cores) -> Result<()> {
    let names = paths("").into_iter().map(|(name, _)| name);
    header(&Vec::from_iter(["Worst gap beside"].into_iter().chain(names)));
    for neighbour in neighbours() {
        let request = load::request(&neighbour.request);
        let gaps = rounds(&paths(neighbour.policy), turns.min(7), cores, |stage| {
            worst_gap(stage, &request, &neighbour.reply).context(neighbour.name)
        })?;
        let cells: Vec<_> = gaps.iter().map(|gaps| format!("{:.1} ms", median(gaps))).collect();
        println!("| {} | {} |", neighbour.name, cells.join(" | "));
    }
    Ok(())
}

fn neighbours() -> Vec<Neighbour> {
    let prose = |bytes: usize| load::ANSWER.repeat(bytes / load::ANSWER.len());
    let message = |role: &str, text: String| json!({"role": role, "content": text});
    let asking = |name, policy, request| Neighbour {
        name,
        policy,
        request,
        reply: stream([load::event("Fine.")]),
    };
    let answering = |name, reply| Neighbour { name, policy: "", request: load::question(), reply };
    let chat = |messages: Vec<Value>| json!({"messages": messages});
    let turns = (0..2000).flat_map(|turn| {
        [message("assistant", "Yes?".into()), message("user", format!("Where is parcel {turn}?"))]
    });
    let document = json!({"choices": [{"message": {"content": prose(30_000_000)}}]}).to_string();
    let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked";
    let document = format!("{head}\r\n\r\n{:x}\r\n{document}\r\n0\r\n\r\n", document.len());
    vec![
        asking("A short request", "", load::question()),
        asking(
            "A 10 MB prompt under request rules",
            REQUEST_RULES,
            chat(vec![message("user", prose(10_000_000))]),
        ),
        asking(
            "10 MB of near misses under request rules",
            REQUEST_RULES,
            chat(vec![message("user", "1 1 1 1 1 ".repeat(1_000_000))]),
        ),
        asking(
            "A 30 MB prompt under `[tools]`",
            TOOLS,
            chat(vec![message("user", prose(30_000_000))]),
        ),
        asking("200,000 messages under `[tools]`", TOOLS, {
            chat(vec![message("user", "Go on.".into()); 200_000])
        }),
        asking("2,000 turns under flows, not cached", FLOWS, chat(turns.collect())),
        asking(
            "A 4 MB system prompt under the recital rule",
            "[[rule]]\ndetect = 'system_prompt'",
            chat(vec![message("system", prose(4_000_000))]),
        ),
        tool_calls(),
        answering("A 30 MB reply in one document", document.into()),
        answering("A 15 MB reply in one event", stream([load::event(&prose(15_000_000))])),
        answering(
            "100,000 tokens, unpaced",
            stream(load::events().into_iter().cycle().take(100_000)),
        ),
    ]
}

fn tool_calls() -> Neighbour {
    let tool = |number| {
        let text = json!({"type": "string", "pattern": format!(r"^\p{{L}}+(-{number})?$")});
        let parameters = json!({"properties": {"words": {"items": text}}});
        json!({"function": {"name": format!("f{number}"), "parameters": parameters}})
    };
    let call = |number: usize| {
        let arguments = json!({"words": vec!["word"; 1000]}).to_string();
        let function = json!({"name": format!("f{number}"), "arguments": arguments});
        let call = json!({"index": number, "id": number.to_string(), "function": function});
        load::chunk(&json!({"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}))
    };
    Neighbour {
        name: "128 tools with patterns, each called",
        policy: TOOLS,
        request: json!({"messages": [], "tools": Vec::from_iter((0..128).map(tool))}),
        reply: stream((0..128).map(call)),
    }
}

fn stream(events: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let events = events.into_iter().flatten();
    load::STREAM_HEAD.iter().copied().chain(events).chain(load::END.iter().copied()).collect()
}

/// The bystander gets a token each millisecond, until the neighbour has its reply.
fn worst_gap(stage: &Stage, request: &[u8], reply: &[u8]) -> Result<f64> {
    let (client, mut server) = load::connect(&stage.server, stage.contender.address)?;
    let mut bystander = End::new(client, &[])?;
    let mut asker = End::new(TcpStream::connect(stage.contender.address)?, request)?;
    let mut answerer = None;
    stage.server.set_nonblocking(true)?;

    let token = load::event(", ");
    let start = Instant::now();
    let mut next_token = start;
    let mut last_arrival = start;
    let mut worst = Duration::ZERO;
    while !asker.tail.ends_with(b"0\r\n\r\n") || start.elapsed() < MIN_TURN {
        ensure!(start.elapsed() < load::PATIENCE, "no reply: {}", asker.tail.escape_ascii());
        if next_token <= Instant::now() {
            server.write_all(&token)?;
            next_token = Instant::now() + Duration::from_millis(1);
        }
        if bystander.receive()? {
            worst = worst.max(last_arrival.elapsed());
            last_arrival = Instant::now();
        }
        asker.send()?;
        asker.receive()?;
        match &mut answerer {
            None => {
                if let Some((socket, _)) = unless_blocked(stage.server.accept())? {
                    answerer = Some(End::new(socket, reply)?);
                }
            }
            Some(answerer) if answerer.has_received(request) => answerer.send()?,
            Some(answerer) => {
                answerer.receive()?;
            }
        }
    }
    // A relay may join chunks, which saves their framing.
    ensure!(asker.received > reply.len() * 9 / 10, "cut short: {}", asker.tail.escape_ascii());
    stage.server.set_nonblocking(false)?;
    Ok(worst.max(last_arrival.elapsed()).as_secs_f64() * 1e3)
}

impl<'a> End<'a> {
    fn new(socket: TcpStream, unsent: &'a [u8]) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, unsent, received: 0, tail: Vec::new() })
    }

    fn send(&mut self) -> Result<()> {
        let piece = &self.unsent[..self.unsent.len().min(PIECE)];
        if !piece.is_empty() {
            let length = unless_blocked(self.socket.write(piece))?;
            self.unsent = &self.unsent[length.unwrap_or(0)..];
        }
        Ok(())
    }

    /// Returns whether anything has come.
    fn receive(&mut self) -> Result<bool> {
        let mut buffer = [0; PIECE];
        let length = unless_blocked(self.socket.read(&mut buffer))?.unwrap_or(0);
        self.received += length;
        self.tail.extend_from_slice(&buffer[length.saturating_sub(TAIL)..length]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        Ok(length > 0)
    }

    /// A relay changes the head, and not the body.
    fn has_received(&self, request: &[u8]) -> bool {
        self.received + 50 > request.len() && self.tail.ends_with(&request[request.len() - 16..])
    }
}

fn unless_blocked<T>(result: std::io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => Ok(Some(result?)),
    }
}

const TOOLS: &str = "tools.validate = true";
const FLOWS: &str = concat!(
    "flows = { cache_bytes = 1, files = '",
    env!("CARGO_MANIFEST_DIR"),
    "/../examples/overrides/rails.co' }"
);
const MIN_TURN: Duration = Duration::from_millis(200);
const PIECE: usize = 32 * 1024;
const TAIL: usize = 300;
