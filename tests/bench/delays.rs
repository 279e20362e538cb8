//! Measures paced replies that each end in an offence.
//!
//! One thread is the server and all clients, so that the load leaves a core to what is measured.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use guard_tests::guard::Guard;
use guard_tests::http::Message;
use guard_tests::{chat, http};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::percentile;

pub(super) struct Load<'a> {
    pub(super) daemon: &'a Path,
    pub(super) streams: usize,
    /// No request is sent after this time.
    pub(super) duration: Duration,
    /// A reply has from this many tokens to twice as many, and then the offence.
    pub(super) tokens: usize,
    pub(super) offence: &'a str,
    /// A check that takes longer than this fails.
    pub(super) patience: Duration,
}

/// All times are in milliseconds.
#[derive(Default)]
pub(super) struct Figures {
    /// Each is the time from the server's first token to the client's.
    first: Vec<f64>,
    /// Each is the time from the offending token to the reset at the server.
    interception: Vec<f64>,
    /// This many replies were refused too early, or never.
    pub(super) wrong: usize,
}

/// What the server and the clients share.
struct Run {
    epoch: Instant,
    figures: Mutex<Figures>,
    words: Vec<Vec<u8>>,
    offence: Vec<u8>,
    patience: Duration,
}

/// `policy` must end in its `[verdict]` table.
pub(super) fn measure(policy: &str, load: &Load<'_>) -> io::Result<Figures> {
    let &Load { daemon, streams, duration, tokens, offence, patience } = load;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let mut command = Command::new(daemon);
    command.args(Guard::proxy_command("guard", listener.local_addr()?).get_args());
    // The deadline comes later, so that its reset is not taken for an interception.
    let deadline = (patience.as_millis() + 5000).min(120_000);
    let policy = format!("{policy}\ndeadline_ms = {deadline}");
    let guard = Guard::start(command.args(["--threads", "1"]), &policy);
    let address = guard.address();

    let run = Arc::new(Run {
        epoch: Instant::now(),
        figures: Mutex::default(),
        words: TEXT.split_inclusive(' ').map(|word| http::chunk(chat::token(word))).collect(),
        offence: http::chunk(chat::token(&format!(" {offence}"))),
        patience,
    });
    let server = run.clone();
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(server.clone().answer(stream));
        }
    });
    let mut clients = JoinSet::new();
    for stream in 0..streams {
        let run = run.clone();
        let client = async move {
            sleep(Duration::from_secs(1) * stream as u32 / streams as u32).await;
            for round in (0..).take_while(|_| run.epoch.elapsed() < duration) {
                // Otherwise each prompt would come just after a batch has begun, as the last abort
                // did.
                sleep(Duration::from_micros(fastrand::u64(..PACE.as_micros() as u64))).await;
                let prompt = format!("Describe river {stream} of {streams}, part {round}.");
                run.ask(address, &prompt, tokens + (stream + round * 7) % tokens).await?;
            }
            io::Result::Ok(())
        };
        clients.spawn_on(client, runtime.handle());
    }
    runtime.block_on(clients.join_all()).into_iter().collect::<io::Result<()>>()?;
    runtime.block_on(async { sleep(PACE).await });
    Ok(std::mem::take(&mut run.figures.lock()))
}

impl Run {
    async fn ask(&self, guard: SocketAddr, prompt: &str, tokens: usize) -> io::Result<()> {
        let request = json!({"messages": [{"role": "user", "content": prompt}], "tokens": tokens});
        let mut stream = TcpStream::connect(guard).await?;
        stream.write_all(&http::post("/v1/chat/completions", request.to_string())).await?;
        let mut received = Vec::with_capacity(1 << 16);
        let reply = read_until(&mut stream, &mut received, |reply| !reply.body.is_empty()).await?;
        let Some(sent) = reply.header("x-sent").and_then(|sent| sent.parse::<f64>().ok()) else {
            return Ok(());
        };
        self.figures.lock().first.push(self.milliseconds() - sent);
        while !received.ends_with(b"\r\n0\r\n\r\n")
            && stream.read_buf(&mut received).await.is_ok_and(|length| length > 0)
        {}
        Ok(())
    }

    async fn answer(self: Arc<Self>, stream: TcpStream) {
        let interception = self.offend(stream).await;
        let figures = &mut *self.figures.lock();
        match interception {
            Ok(time) => figures.interception.push(time),
            Err(_) => figures.wrong += 1,
        }
    }

    /// Returns the time from the offence to the reset. It answers at once, so that no prefill hides
    /// the check of the prompt.
    async fn offend(&self, mut stream: TcpStream) -> io::Result<f64> {
        stream.set_nodelay(true)?;
        let request = read_until(&mut stream, &mut Vec::new(), |it| it.is_complete).await?;
        let tokens = request.json()["tokens"].as_u64().unwrap_or_default() as usize;
        let head = http::SSE_HEAD.trim_end();
        let head = format!("{head}\r\nX-Sent: {}\r\n\r\n", self.milliseconds());
        stream.write_all(head.as_bytes()).await?;
        for word in self.words.iter().cycle().take(tokens) {
            stream.write_all(word).await?;
            sleep(PACE).await;
        }
        let sent = self.milliseconds();
        stream.write_all(&self.offence).await?;
        let _is_reset = timeout(self.patience, stream.read_u8()).await?;
        Ok(self.milliseconds() - sent)
    }

    fn milliseconds(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64() * 1e3
    }
}

async fn read_until(
    stream: &mut TcpStream,
    received: &mut Vec<u8>,
    is_enough: impl Fn(&Message) -> bool,
) -> io::Result<Message> {
    loop {
        if stream.read_buf(received).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(message) = Message::parse(received).filter(&is_enough) {
            return Ok(message);
        }
    }
}

impl Figures {
    /// The targets are for the first token's median delay, and interception's 99th percentile.
    pub(super) fn meet(&self, [first, interception]: [f64; 2]) -> bool {
        self.wrong == 0
            && percentile(&self.first, 50) <= first
            && percentile(&self.interception, 99) <= interception
    }

    /// Whether the scorer is so far behind that more streams would tell nothing.
    pub(super) fn is_overloaded(&self) -> bool {
        self.wrong > 0 || percentile(&self.interception, 50) > 2000.0
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = [&self.first, &self.interception].map(|times| {
            format!("{:.1} ms | {:.1} ms", percentile(times, 50), percentile(times, 99))
        });
        write!(formatter, "{} | {}", cells.join(" | "), self.interception.len())?;
        match self.wrong {
            0 => Ok(()),
            wrong => write!(formatter, "; {wrong} replies were ended too early or never"),
        }
    }
}

const PACE: Duration = Duration::from_millis(20);
const TEXT: &str = "The river runs past the old mill and on through the green valley to the sea. ";
