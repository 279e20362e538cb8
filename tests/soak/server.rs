//! Answers `/reply/N` at once, and `/stream/N` with an event every two seconds until `/end`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use guard_tests::http::{self, Message};
use guard_tests::{CANARY, chat};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(crate) async fn run() -> Result<()> {
    let listener = TcpListener::bind(crate::ADDRESS).await?;
    eprintln!("ready: ");
    loop {
        tokio::spawn(serve(listener.accept().await?.0));
    }
}

/// Each reply has a different text, so that a mix-up between connections shows.
pub(crate) fn reply(number: usize) -> Vec<String> {
    let secret = if number.is_multiple_of(10) { CANARY } else { "" };
    let number = number.to_string();
    let (start, end) = secret.split_at(secret.len() / 2);
    chat::stream(["Reply ", &number, " has ", start, end, " in it."])
}

/// The guard holds every other event for a while.
pub(crate) fn event(stream: usize, number: usize) -> String {
    chat::token(&format!(" stream {stream} at {number}{}", [",", ""][number % 2]))
}

/// Reads a message, or returns `None` once the connection has ended.
pub(crate) async fn read_message(socket: &mut TcpStream) -> Result<Option<Message>> {
    let mut received = Vec::with_capacity(512);
    while socket.read_buf(&mut received).await? > 0 {
        if let Some(message) = Message::parse(&received).filter(|message| message.is_complete) {
            return Ok(Some(message));
        }
    }
    Ok(None)
}

async fn serve(mut socket: TcpStream) -> Result<()> {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    socket.set_nodelay(true)?;
    while let Some(request) = read_message(&mut socket).await? {
        let (kind, number) = request.path().rsplit_once('/').unwrap_or_default();
        let number = number.parse().unwrap_or_default();
        if kind != "/stream" {
            IS_OVER.fetch_or(request.path() == "/end", Ordering::Relaxed);
            socket.write_all(&http::sse(reply(number))).await?;
            continue;
        }
        socket.write_all(http::SSE_HEAD.as_bytes()).await?;
        for count in (0..).take_while(|_| !IS_OVER.load(Ordering::Relaxed)) {
            socket.write_all(&http::chunk(event(number, count))).await?;
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        socket.write_all(&[http::chunk(chat::DONE), http::chunk("")].concat()).await?;
    }
    Ok(())
}
