//! Streams at a model's pace: CPU, delay and memory.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};

use super::contender::Kind;
use super::load::{Load, Traffic};
use super::stage::{Cores, Stage, Wiring};
use super::{Paths, header, median, ratio};

/// One path with its streams open, and its figures by turn.
struct Entry {
    stage: Stage,
    load: Load,
    idle_memory: u64,
    /// These are all in microseconds.
    cpu: Vec<f64>,
    write: Vec<f64>,
    p50: Vec<f64>,
    p99: Vec<f64>,
}

pub(super) fn run(
    title: &str,
    paths: &Paths,
    (traffic, wiring): (Traffic, Wiring),
    counts: &[usize],
    turns: u32,
    cores: Cores,
) -> Result<()> {
    println!("\n{title}");
    header(&[
        "Streams",
        "Path",
        "CPU a token",
        "× nginx",
        "× bare relay",
        "Server's write",
        "× nginx",
        "p50 delay",
        "× nginx",
        "p99 delay",
        "× nginx",
    ]);
    let bare = paths.iter().position(|(_, kind)| matches!(kind, Kind::Bare)).context("no floor")?;
    let (peers, others) = paths.split_at(bare + 1);
    for &streams in counts {
        // As many paths run together as there are descriptors for, each time with the peers.
        let room = (most_streams() / streams.max(1)).saturating_sub(peers.len()).max(1);
        for group in others.chunks(room) {
            let paths = [peers, group].concat();
            let open = |stage| Entry::open(stage, traffic, streams, 50 * streams);
            let stages = Stage::all(&paths, wiring, cores)?;
            let mut entries = stages.into_iter().map(open).collect::<Result<Vec<_>>>()?;
            for _ in 0..turns {
                entries.iter_mut().try_for_each(Entry::take_turn)?;
            }
            for ((name, _), entry) in paths.iter().zip(&entries) {
                println!("| {streams} | {name} | {} |", entry.cells(&entries[0], &entries[bare]));
            }
            entries.into_iter().try_for_each(|entry| entry.load.finish())?;
        }
    }
    Ok(())
}

/// The same tokens a second over ten times the streams. One path at a time, for the descriptors.
pub(super) fn crowd(paths: &Paths, cores: Cores) -> Result<()> {
    let streams = most_streams().min(10_000);
    header(&["Path", "Streams", "Memory a stream", "CPU a token", "With a tenth of the streams"]);
    for (name, kind) in paths.iter().filter(|(_, kind)| !matches!(kind, Kind::Direct)) {
        let measure = |streams| -> Result<_> {
            let stage = Stage::new(kind, Wiring::Loopback, cores)?;
            let mut entry = Entry::open(stage, Traffic::EVEN, streams, 40_000)?;
            (0..12).try_for_each(|_| entry.take_turn())?;
            let memory = entry.stage.contender.memory()?.saturating_sub(entry.idle_memory);
            entry.load.finish()?;
            Ok((memory as f64 / streams as f64, median(&entry.cpu)))
        };
        let (memory, cpu) = measure(streams).context(*name)?;
        let (_, fewer) = measure(streams / 10).context(*name)?;
        println!("| {name} | {streams} | {memory:.1} KiB | {cpu:.1} µs | {fewer:.1} µs |");
    }
    Ok(())
}

/// The load has both ends of each.
fn most_streams() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors.saturating_sub(200) / 2) as usize
}

impl Entry {
    fn open(
        stage: Stage,
        traffic: Traffic,
        streams: usize,
        tokens_a_second: usize,
    ) -> Result<Self> {
        let idle_memory = stage.contender.memory()?;
        let mut load = stage.play(|stage| Load::open(stage, traffic, streams, tokens_a_second))?;
        // By then its streams have joined the shortcut.
        load.run(5 * TURN)?;
        let [cpu, write, p50, p99] = Default::default();
        Ok(Self { stage, load, idle_memory, cpu, write, p50, p99 })
    }

    fn cells(&self, nginx: &Self, bare: &Self) -> String {
        let cell = |figures: &[f64], nginx| {
            format!("{:.1} µs | {}", median(figures), ratio(figures, nginx))
        };
        let cpu = match median(&self.cpu) {
            0.0 => "| |".to_owned(),
            _ => cell(&self.cpu, &nginx.cpu) + " | " + &ratio(&self.cpu, &bare.cpu),
        };
        let write = cell(&self.write, &nginx.write);
        [cpu, write, cell(&self.p50, &nginx.p50), cell(&self.p99, &nginx.p99)].join(" | ")
    }

    fn take_turn(&mut self) -> Result<()> {
        let before = self.stage.contender.cpu()?;
        let arrivals = self.load.run(TURN)?;
        let cpu = self.stage.contender.cpu()? - before;
        self.cpu.push(cpu.as_secs_f64() * 1e6 / arrivals.len() as f64);
        self.write.push(self.load.writing.as_secs_f64() * 1e6 / arrivals.len() as f64);
        let mut delays: Vec<_> = arrivals.into_iter().flatten().collect();
        delays.sort_unstable();
        for (figures, percent) in [(&mut self.p50, 50), (&mut self.p99, 99)] {
            // A path that has fallen a whole round behind seems to hold every token.
            let delay = delays.get(delays.len() * percent / 100);
            figures.push(delay.map_or(f64::INFINITY, |delay| delay.as_secs_f64() * 1e6));
        }
        Ok(())
    }
}

/// A turn is short, because a machine's speed drifts within seconds.
const TURN: Duration = Duration::from_millis(250);
