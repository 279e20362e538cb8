//! A plain client that notes what it receives, and when.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) status: u16,
    pub(super) events: Vec<String>,
    pub(super) text: String,
    pub(super) ending: String,
    first: Duration,
    total: Duration,
}

impl Outcome {
    pub(super) fn summary(&self) -> String {
        let first = self.first.as_secs_f64() * 1e3;
        let total = self.total.as_secs_f64() * 1e3;
        format!(
            "HTTP {}, {}; first text after {first:.1} ms, done after {total:.0} ms",
            self.status, self.ending
        )
    }
}

/// Speaks HTTP/1.0, so that the body comes without chunks.
pub(super) fn post(address: SocketAddr, body: &[u8]) -> Result<Outcome> {
    let start = Instant::now();
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let head =
        format!("POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat())?;

    let mut lines = BufReader::new(stream).lines();
    let status =
        lines.next().context("no reply")??.split(' ').nth(1).context("no status")?.parse()?;
    let mut outcome = Outcome { status, ..Outcome::default() };
    for line in lines {
        let Ok(event) = serde_json::from_str::<Value>(line?.trim_start_matches("data: ")) else {
            continue;
        };
        let choice = &event["choices"][0];
        let error = &event["error"];
        if let Some(ending) = choice["finish_reason"].as_str().or(error["code"].as_str()) {
            outcome.ending = ending.to_owned();
        }
        let text =
            choice["delta"]["content"].as_str().or(error["message"].as_str()).unwrap_or_default();
        if outcome.events.is_empty() {
            outcome.first = start.elapsed();
        }
        if !text.is_empty() {
            outcome.events.push(text.to_owned());
        }
    }
    Ok(Outcome { text: outcome.events.concat(), total: start.elapsed(), ..outcome })
}
