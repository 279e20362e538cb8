//! From an offending event to the reset at the server, beside a clean event's way to the client.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::stage::{Cores, rounds};
use super::{Paths, header, load, median, ratio};

pub(super) const POLICY: &str = "[[rule]]\nliterals = '<offence>'\naction = 'abort'";

pub(super) fn run(paths: &Paths, turns: u32, cores: Cores) -> Result<()> {
    let figures = rounds(paths, 10 * turns, cores, |stage| {
        let (client, server) = load::connect(&stage.server, stage.contender.address)?;
        let mut hop = 0.0;
        for _ in 0..4 {
            (hop, _) = time(&server, "!", &client)?;
        }
        let (reset, error) = time(&server, "<offence>", &server)?;
        ensure!(error == Some(ErrorKind::ConnectionReset), "the server was not reset");
        Ok((hop, reset))
    })?;
    header(&["Path", "One hop", "To the reset", "× one hop"]);
    for ((name, _), turns) in paths.iter().zip(figures) {
        let (hop, reset): (Vec<_>, Vec<_>) = turns.into_iter().unzip();
        let ratio = ratio(&reset, &hop);
        println!("| {name} | {:.1} µs | {:.1} µs | {ratio} |", median(&hop), median(&reset));
    }
    Ok(())
}

/// Microseconds from a token to the next thing that `receiver` gets, which may be an error.
fn time(
    mut server: &TcpStream,
    token: &str,
    mut receiver: &TcpStream,
) -> Result<(f64, Option<ErrorKind>)> {
    let event = load::event(token);
    let mut buffer = [0; 4096];
    receiver.set_nonblocking(true)?;
    // The relay falls asleep, as it does between tokens.
    thread::sleep(Duration::from_micros(500));
    while receiver.read(&mut buffer).is_ok_and(|length| length > 0) {}
    let start = Instant::now();
    server.write_all(&event)?;
    loop {
        match receiver.read(&mut buffer).err().map(|error| error.kind()) {
            Some(ErrorKind::WouldBlock) => {
                ensure!(start.elapsed() < load::PATIENCE, "nothing came")
            }
            error => return Ok((start.elapsed().as_secs_f64() * 1e6, error)),
        }
    }
}
