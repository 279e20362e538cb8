//! The engine with no sockets, beside libraries that do a part of its work.

mod events;
mod scale;
mod text;

use std::time::Instant;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => {
            println!("\n| Measure | The engine | Beside | Which takes | Ratio (quartiles) |");
            println!("|---|---|---|---|---|");
            events::time();
            text::time()
        }
        ["count", valgrind] => events::count(valgrind),
        ["scale"] => scale::table(),
        ["scaled", case, times] => scale::run(case.parse()?, times.parse()?),
        ["counted", case] => {
            events::counted(case);
            Ok(())
        }
        _ => bail!("run this through `cargo xtask bench`"),
    }
}

/// A name, and work that gives how many units it has done.
type Side<'a> = (&'a str, &'a mut dyn FnMut() -> usize);

/// Prints the row of two that take turns.
fn compare(ours: Side<'_>, peer: Side<'_>) {
    let time = |work: &mut dyn FnMut() -> usize| {
        let start = Instant::now();
        let units = work();
        start.elapsed().as_secs_f64() * 1e9 / units as f64
    };
    let turns: Vec<_> = (0..21).map(|_| (time(ours.1), time(peer.1))).collect();
    let quartiles = |figure: fn(&(f64, f64)) -> f64| {
        let mut figures: Vec<_> = turns.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        [1, 2, 3].map(|quarter| figures[figures.len() * quarter / 4])
    };
    let ([_, first, _], [_, second, _]) = (quartiles(|turn| turn.0), quartiles(|turn| turn.1));
    let [low, ratio, high] = quartiles(|(ours, peer)| ours / peer);
    println!(
        "| {} | {first:.1} ns | {} | {second:.1} ns | {ratio:.2} ({low:.2}–{high:.2}) |",
        ours.0, peer.0
    );
}

const ANSWER: &str = include_str!("../../xtask/src/bench/answer.md");
