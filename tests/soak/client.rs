//! Clients that compare every byte with what the server has sent.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guard_tests::http::{self, Message};
use guard_tests::{chat, load};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::ADDRESS;
use crate::server::{self, read_message};

pub(crate) struct Stream {
    number: usize,
    socket: TcpStream,
    received: Vec<u8>,
}

impl Stream {
    pub(crate) async fn open(number: usize) -> Result<Self> {
        let mut socket = TcpStream::connect(ADDRESS).await?;
        let mut received = Vec::new();
        socket.write_all(&http::post(&format!("/stream/{number}"), "{}")).await?;
        timeout(TIMEOUT, socket.read_buf(&mut received)).await??;
        Ok(Self { number, socket, received })
    }

    /// Reads the stream to its end, and returns the number of its events.
    pub(crate) async fn follow(mut self) -> Result<usize> {
        while !self.received.ends_with(b"\r\n0\r\n\r\n") {
            let read = timeout(TIMEOUT, self.socket.read_buf(&mut self.received)).await??;
            ensure!(read > 0, "stream {} was cut", self.number);
        }
        let body = Message::parse(&self.received).context("no head")?.text();
        let body = body.replace(": keep-alive\n\n", "");
        let count = body.matches("data: {").count();
        let sent: String = (0..count).map(|index| server::event(self.number, index)).collect();
        ensure!(count > 0 && body == sent + chat::DONE, "stream {} has changed", self.number);
        Ok(count)
    }
}

pub(crate) async fn ask(numbers: Range<usize>) -> Result<()> {
    let mut socket = TcpStream::connect(ADDRESS).await?;
    for number in numbers {
        let reply = exchange(&mut socket, &format!("/reply/{number}")).await?;
        let is_right = match server::reply(number).concat() {
            sent if number.is_multiple_of(10) => {
                reply.content() == format!("Reply {number} has [REDACTED] in it.")
                    && sent.contains("DEMO")
                    && !load::leaks(&reply.body)
            }
            sent => reply.body == sent.as_bytes(),
        };
        ensure!(is_right, "reply {number} is wrong: {}", reply.text());
        if number.is_multiple_of(4) {
            // Some connections end by a reset, which leaves no port in TIME_WAIT.
            if !number.is_multiple_of(64) {
                socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
            }
            socket = TcpStream::connect(ADDRESS).await?;
        }
    }
    Ok(())
}

pub(crate) async fn end_streams() -> Result<()> {
    exchange(&mut TcpStream::connect(ADDRESS).await?, "/end").await.map(drop)
}

async fn exchange(socket: &mut TcpStream, path: &str) -> Result<Message> {
    socket.write_all(&http::post(path, "{}")).await?;
    timeout(TIMEOUT, read_message(socket)).await??.with_context(|| format!("{path} was cut"))
}

const TIMEOUT: Duration = Duration::from_secs(60);
