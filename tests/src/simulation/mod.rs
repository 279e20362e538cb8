//! Seeded schedules of cuts, stalls, disconnects, verdicts, approvals, reloads and upgrades, with
//! the promises checked after each step.
//!
//! A seed gives a `Story` (what client and server say), a `Config` (the first policy) and a
//! `Schedule` (who acts when). A `World` plays them through the engine's public API. What the
//! client should get follows from how the story was built, and never from the engine.

mod call;
mod client;
mod config;
mod coverage;
mod expectation;
mod format;
mod multiplexer;
mod policy;
mod promises;
mod report;
mod scenario;
mod schedule;
mod scorer;
mod server;
mod story;
mod text;
mod violation;
mod world;

use std::ops::Range;

pub use self::report::Report;
use self::scenario::Scenario;

/// Plays every seed, also after one has failed.
pub fn run(seeds: Range<u64>) -> Report {
    let mut report = Report::default();
    for seed in seeds {
        report.add(seed, Scenario::new(seed).play(false));
    }
    report
}

/// Plays one seed, and prints each step.
pub fn replay(seed: u64) -> Report {
    let mut report = Report::default();
    report.add(seed, Scenario::new(seed).play(true));
    report
}
