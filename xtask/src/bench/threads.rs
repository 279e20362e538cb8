//! What a second relay thread adds.
//!
//! One thread shares one core with its load, and two threads share two cores with twice the load.
//! So the measure is the work for each second of CPU that the busiest thread has had.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::contender::{Kind, TWO_THREADS};
use super::stage::{Cores, Stage, Wiring, pin};
use super::{header, load, median, ratio, unpaced};

/// Does a little work, and returns how much.
type Step<'a> = Box<dyn FnMut() -> Result<usize> + Send + 'a>;

pub(super) fn run(guard: &Path, is_in_place: bool, turns: u32, cores: Cores) -> Result<()> {
    let stage = |flags| {
        let kind = Kind::Guard { binary: guard.into(), is_in_place, flags, policy: String::new() };
        Stage::new(&kind, Wiring::Loopback, cores)
    };
    let stages = [stage("--driver io-uring")?, stage(TWO_THREADS)?];
    header(&["Work", "One thread, a second of CPU", "Two threads, × that", "By the clock"]);
    for (name, open) in [("Tokens", tokens as fn(_) -> _), ("Connections", connections)] {
        let open = |stage| Stage::play(stage, |_| open(stage));
        let mut loads = [vec![open(&stages[0])?], vec![open(&stages[1])?, open(&stages[1])?]];
        let mut by_cpu = [Vec::new(), Vec::new()];
        let mut by_clock = by_cpu.clone();
        for _ in 0..turns {
            for (index, (stage, steps)) in stages.iter().zip(&mut loads).enumerate() {
                let before = stage.contender.cpu_by_thread()?;
                let work = stage.play(|_| turn(steps, cores))? as f64;
                let after = stage.contender.cpu_by_thread()?;
                let busiest = after.iter().zip(before).map(|(after, before)| *after - before).max();
                by_cpu[index].push(work / busiest.context("no thread")?.as_secs_f64());
                by_clock[index].push(work);
            }
        }
        let [cpu, clock] = [&by_cpu, &by_clock].map(|[one, two]| ratio(two, one));
        println!("| {name} | {:.0} | {cpu} | {clock} |", median(&by_cpu[0]));
    }
    Ok(())
}

/// Runs each load on a core of its own, and returns their work.
fn turn(steps: &mut [Step<'_>], cores: Cores) -> Result<usize> {
    let end = Instant::now() + Duration::from_millis(200);
    thread::scope(|scope| {
        let load = |(step, core): (_, usize)| {
            let step: &mut Step<'_> = step;
            scope.spawn(move || -> Result<usize> {
                pin(core)?;
                std::iter::from_fn(|| (Instant::now() < end).then(&mut *step)).sum()
            })
        };
        let loads = Vec::from_iter(steps.iter_mut().zip([cores.contender, cores.load]).map(load));
        loads.into_iter().map(|load| load.join().map_err(|_| anyhow!("a load panicked"))?).sum()
    })
}

/// Each step sends one token on each of 256 streams, and reads them all.
fn tokens(stage: &Stage) -> Result<Step<'_>> {
    let open = |_| load::connect(&stage.server, stage.contender.address);
    let mut streams: Vec<(TcpStream, TcpStream)> = (0..256).map(open).collect::<Result<_>>()?;
    streams.iter().try_for_each(|(_, server)| server.set_nonblocking(true))?;
    let event = load::event(" word,");
    let mut buffer = [0; 4096];
    Ok(Box::new(move || {
        streams.iter_mut().try_for_each(|(_, server)| server.write_all(&event))?;
        for (client, _) in &mut streams {
            let mut length = 0;
            // The reply's head may come by itself.
            while length < event.len() || !buffer[..length].ends_with(b"\n\n\r\n") {
                let more = client.read(&mut buffer[length..])?;
                ensure!(more > 0, "a token is missing");
                length += more;
            }
        }
        Ok(streams.len())
    }))
}

fn connections(stage: &Stage) -> Result<Step<'_>> {
    Ok(Box::new(|| unpaced::short_exchanges(stage)))
}
