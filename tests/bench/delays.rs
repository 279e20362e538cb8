//! Measures paced replies that each end in an offence, with a thread for each end of each stream.

use std::fmt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use guard_tests::client::Peer;
use guard_tests::guard::Guard;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, http};
use parking_lot::Mutex;
use serde_json::json;

use super::percentile;

/// All times are in milliseconds.
#[derive(Default)]
pub(super) struct Figures {
    /// Each is the time from the server's first token to the client's.
    first: Vec<f64>,
    /// Each is the time from the offending token to the reset at the server.
    interception: Vec<f64>,
    /// This many replies were refused too early, or never.
    wrong: usize,
}

pub(super) fn measure(policy: &str, streams: usize, offence: &str) -> Figures {
    let figures = Arc::new(Mutex::new(Figures::default()));
    let start = Instant::now();
    let offence = format!(" {offence}");
    let milliseconds = move || start.elapsed().as_secs_f64() * 1e3;
    let noted = figures.clone();
    // It answers at once, so that no prefill hides the check of the prompt.
    let server = Upstream::start(move |request, peer| {
        let tokens = request.json()["tokens"].as_u64().unwrap() as usize;
        peer.send(format!(
            "{}X-Sent: {}\r\n\r\n",
            http::SSE_HEAD.strip_suffix("\r\n").unwrap(),
            milliseconds()
        ));
        let is_cut = TEXT.split_inclusive(' ').cycle().take(tokens).any(|word| {
            let is_cut = peer.try_send(http::chunk(chat::token(word))).is_err();
            thread::sleep(Duration::from_millis(20));
            is_cut
        });
        let sent = milliseconds();
        if !is_cut
            && peer.try_send(http::chunk(chat::token(&offence))).is_ok()
            && peer.read(Duration::from_secs(15))
        {
            let time = milliseconds() - sent;
            noted.lock().interception.push(time);
        } else {
            noted.lock().wrong += 1;
        }
        drop(peer.stream.shutdown(std::net::Shutdown::Both));
    });
    let guard = Guard::start(
        Guard::proxy_command("guard", server.address).args(["--threads", "1"]),
        policy,
    );
    let address = guard.address();
    let shared = &figures;
    thread::scope(|scope| {
        for stream in 0..streams {
            scope.spawn(move || {
                thread::sleep(Duration::from_secs(1) * stream as u32 / streams as u32);
                for round in (0..).take_while(|_| start.elapsed() < Duration::from_secs(15)) {
                    // Otherwise each prompt would come just after a batch has begun, as the last
                    // abort did.
                    thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
                    let prompt = format!("Describe river number {stream}, part {round}.");
                    let request = json!({"messages": [{"role": "user", "content": prompt}], "tokens": 40 + (stream + round * 7) % 40});
                    let mut client = Peer::connect(address);
                    client.send(http::post("/v1/chat/completions", request.to_string()));
                    let reply = client.until(|reply| !reply.body.is_empty()).unwrap_or_default();
                    let delay = reply.header("x-sent").map(|sent| milliseconds() - sent.parse::<f64>().unwrap());
                    shared.lock().first.extend(delay);
                    while client.end.is_none() && !client.received.ends_with(b"\r\n0\r\n\r\n") && client.read(Duration::from_secs(20)) {}
                }
            });
        }
    });
    std::mem::take(&mut figures.lock())
}

impl Figures {
    pub(super) fn meets_targets(&self) -> bool {
        self.wrong == 0
            && percentile(&self.first, 50) < 35.0
            && percentile(&self.interception, 99) < 48.0
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = [&self.first, &self.interception].map(|times| {
            format!("{:.1} ms | {:.1} ms", percentile(times, 50), percentile(times, 99))
        });
        formatter.write_str(&cells.join(" | "))?;
        match self.wrong {
            0 => Ok(()),
            wrong => write!(formatter, "; {wrong} replies were ended too early or never"),
        }
    }
}

const TEXT: &str = "The river runs past the old mill and on through the green valley to the sea. ";
