//! What the hooks cost traffic to a port that is not protected.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use super::contender::{Contender, Kind, Process, await_port};
use super::stage::{Cores, HOST, Namespace, pin};
use super::{header, median, ratio};
use crate::shell::Run;
use crate::tools;

pub(super) fn run(guard: &Path, turns: u32, cores: Cores) -> Result<()> {
    let iperf = tools::system("iperf3", "iperf3")?;
    let guarded = |policy: &str| Kind::Guard {
        binary: guard.into(),
        is_in_place: true,
        flags: "--driver auto",
        policy: policy.into(),
    };
    let kinds = [Kind::Direct, guarded(""), guarded("xdp = true")];
    let hosts = kinds.iter().map(|kind| Host::new(&iperf, kind, cores));
    let hosts = hosts.collect::<Result<Vec<_>>>()?;
    pin(cores.load)?;
    header(&["iperf3 over veth", "No hooks", "Hooks, × that", "With `xdp = true`"]);
    for (direction, flags) in [("to the host", &[][..]), ("from the host", &["--reverse"])] {
        let mut rates = [Vec::new(), Vec::new(), Vec::new()];
        for _ in 0..2 * turns {
            for (host, rates) in hosts.iter().zip(&mut rates) {
                let mut client = Command::new(&iperf);
                client.args(["--json", "--bytes", "256M", "--client", HOST]).args(flags);
                let report: Value = serde_json::from_str(&host.outside.within(|| client.read())?)?;
                let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
                rates.push(rate.with_context(|| format!("iperf3: {}", report["error"]))? / 1e9);
            }
        }
        let [bare, tc, xdp] = &rates;
        let xdp = ratio(xdp, bare);
        let tc = ratio(tc, bare);
        println!("| {direction} | {:.1} Gbit/s | {tc} | {xdp} |", median(bare));
    }
    Ok(())
}

/// A namespace with an iperf3 server, and a wire to another.
struct Host {
    outside: Namespace,
    _server: Process,
    _contender: Contender,
}

impl Host {
    fn new(iperf: &Path, kind: &Kind, cores: Cores) -> Result<Self> {
        let inside = Namespace::new()?;
        let outside = inside.wire_to_new()?;
        pin(cores.contender)?;
        let mut server = Command::new(iperf);
        server.arg("--server").stdout(Stdio::null()).stderr(Stdio::null());
        let server = inside.within(|| Process::start(&mut server))?;
        let contender = inside.within(|| {
            await_port(([127, 0, 0, 1], 5201).into())?;
            Contender::start(kind, ([127, 0, 0, 1], 8000).into())
        })?;
        Ok(Self { outside, _server: server, _contender: contender })
    }
}
