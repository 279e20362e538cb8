//! As much as a path will carry: events, a long prompt, and connections.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use super::stage::{Cores, Stage, rounds};
use super::{Paths, header, load, median, ratio};

pub(super) fn events(paths: &Paths, turns: u32, cores: Cores) -> Result<()> {
    let events = load::events();
    let figures = rounds(paths, turns, cores, |stage| {
        let count = if stage.contender.is_slow { 300 } else { 20_000 };
        let (client, mut server) = load::connect(&stage.server, stage.contender.address)?;
        let start = Instant::now();
        let cpu = stage.contender.cpu()?;
        let reader = thread::spawn(|| {
            let mut lines = BufReader::with_capacity(1 << 16, client).lines().map_while(Result::ok);
            let before = lines.by_ref().take_while(|line| line != "data: [DONE]").count();
            (before, lines.next())
        });
        events.iter().cycle().take(count).try_for_each(|event| server.write_all(event))?;
        server.write_all(load::END)?;
        let (lines, after) = reader.join().map_err(|_| anyhow!("the client panicked"))?;
        ensure!(lines >= count && after.is_some(), "the reply was cut short");
        let cpu = stage.contender.cpu()? - cpu;
        Ok((count as f64 / start.elapsed().as_secs_f64(), cpu.as_secs_f64() * 1e6 / count as f64))
    })?;
    header(&["Path", "Events a second", "× nginx", "CPU an event"]);
    let (rates, cpus): (Vec<Vec<_>>, Vec<Vec<_>>) =
        figures.into_iter().map(|turns| turns.into_iter().unzip()).unzip();
    for (((name, _), rate), cpu) in paths.iter().zip(&rates).zip(&cpus) {
        let ratio = ratio(rate, &rates[0]);
        let cpu = median(cpu);
        println!("| {name} | {:.0} | {ratio} | {cpu:.2} µs |", median(rate));
    }
    Ok(())
}

pub(super) fn prompt(paths: &Paths, turns: u32, cores: Cores) -> Result<()> {
    let text = load::ANSWER.repeat((1 << 20) / load::ANSWER.len());
    let request = load::request(&json!({"messages": [{"role": "user", "content": text}]}));
    let figures = rounds(paths, turns, cores, |stage| {
        let mut client = TcpStream::connect(stage.contender.address)?;
        let start = Instant::now();
        let (server, took) = thread::scope(|scope| {
            scope.spawn(|| client.write_all(&request));
            load::accept(&stage.server).map(|server| (server, start.elapsed()))
        })?;
        answer(server)?;
        expect_answer(client)?;
        Ok(took.as_secs_f64() * 1e3)
    })?;
    print(paths, "A 1 MiB prompt, in ms", 2, &figures);
    Ok(())
}

pub(super) fn connections(paths: &Paths, turns: u32, cores: Cores) -> Result<()> {
    let figures = rounds(paths, turns, cores, |stage| {
        let start = Instant::now();
        let mut count = 0;
        while start.elapsed() < Duration::from_millis(50) {
            count += short_exchanges(stage)?;
        }
        Ok(count as f64 / start.elapsed().as_secs_f64())
    })?;
    print(paths, "Connections a second", 0, &figures);
    Ok(())
}

/// Makes a few, each on a new connection, and returns how many.
pub(super) fn short_exchanges(stage: &Stage) -> Result<usize> {
    const AT_ONCE: usize = 16;
    let request = load::request(&load::question());
    let mut clients = Vec::new();
    for _ in 0..AT_ONCE {
        let mut client = TcpStream::connect(stage.contender.address)?;
        client.write_all(&request)?;
        clients.push(client);
    }
    (0..AT_ONCE).try_for_each(|_| answer(load::accept(&stage.server)?))?;
    clients.into_iter().try_for_each(expect_answer)?;
    Ok(AT_ONCE)
}

fn answer(mut server: TcpStream) -> Result<()> {
    const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\
        Connection: close\r\nContent-Length: 14\r\n\r\n{\"choices\":[]}";
    Ok(server.write_all(REPLY)?)
}

fn expect_answer(client: TcpStream) -> Result<()> {
    client.set_read_timeout(Some(load::PATIENCE))?;
    let mut reply = Vec::new();
    BufReader::new(client).take(4096).read_until(b'}', &mut reply).context("no answer")?;
    ensure!(reply.ends_with(b"[]}"), "not the answer: {}", reply.escape_ascii());
    Ok(())
}

fn print(paths: &Paths, measure: &str, digits: usize, figures: &[Vec<f64>]) {
    header(&["Path", measure, "× nginx"]);
    for ((name, _), turns) in paths.iter().zip(figures) {
        println!("| {name} | {:.digits$} | {} |", median(turns), ratio(turns, &figures[0]));
    }
}
