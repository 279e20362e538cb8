//! The traffic from which the compiler learns which code is hot.
//!
//! The guard runs as a proxy, so that building a package needs no privileges.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use super::contender::Kind;
use super::load::{Load, Protocol, Traffic};
use super::stage::{Cores, Stage, Wiring};
use super::{Paths, REQUEST_RULES, contracts, neighbour, policies, reset, unpaced};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Workload {
    /// Streams and short requests
    Usual,
    /// Requests and replies of megabytes
    Heavy,
}

pub(crate) fn train(workload: Workload, guard: &Path) -> Result<()> {
    let cores = Cores::shared_if_need_be()?;
    let proxy = |flags, policy: &str| Kind::Guard {
        binary: guard.into(),
        is_in_place: false,
        flags,
        policy: policy.into(),
    };
    let paths = |policy: &str| -> Paths { vec![("guard", proxy("--driver auto", policy))] };
    if let Workload::Heavy = workload {
        return neighbour::run(paths, 1, cores);
    }

    let http2 = |streams_a_connection| Traffic {
        protocol: Protocol::Http2 { streams_a_connection },
        ..Traffic::EVEN
    };
    let agent = Traffic { question: policies::question, ..Traffic::EVEN };
    for (driver, policy, traffic) in [
        ("--driver auto", "", Traffic::EVEN),
        ("--driver auto", "", Traffic { is_bursty: true, ..Traffic::EVEN }),
        ("--driver auto", "", http2(1)),
        ("--driver auto", "", http2(64)),
        ("--driver auto", policies::TOOLS, agent),
        ("--driver auto", policies::PSEUDONYMS, agent),
        ("--driver tokio", "", Traffic::EVEN),
    ] {
        let stage = Stage::new(&proxy(driver, policy), Wiring::Loopback, cores)?;
        let mut load = stage.play(|stage| Load::open(stage, traffic, STREAMS, 50 * STREAMS))?;
        load.run(Duration::from_secs(8))?;
        load.finish()?;
    }
    unpaced::connections(&paths(""), 100, cores)?;
    unpaced::prompt(&paths(REQUEST_RULES), 3, cores)?;
    reset::run(&paths(reset::POLICY), 10, cores)?;
    contracts::run(guard)
}

const STREAMS: usize = 256;
