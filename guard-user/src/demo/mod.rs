//! `streamguard demo`: the same requests before and after the guard attaches.

mod client;
mod server;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};

use self::client::Outcome;
use crate::daemon::{Mode, Plan, Source};
use crate::kernel::{self, interface};
use crate::relay::{self, Upstream};

pub(crate) fn run() -> Result<()> {
    let in_place = kernel::ensure_privileges().is_ok() && unshare(CloneFlags::CLONE_NEWNET).is_ok();
    if in_place {
        interface::raise_loopback().context("cannot set up the namespace")?;
        println!("This runs in a throwaway network namespace; the host's ports are not touched.");
    } else {
        println!(
            "No privileges to attach eBPF, so this shows proxy mode. Run it as root to see a port guarded in place."
        );
    }
    let server = server::start((Ipv4Addr::LOCALHOST, if in_place { 8000 } else { 0 }).into())?;
    println!("\nWithout the guard, from {server}:");
    let before = show(server)?;

    let mode = if in_place {
        Mode::Transparent(vec![server.port()])
    } else {
        Mode::Proxy {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            upstream: Upstream::at(server),
            ca: None,
        }
    };
    let plan = Plan {
        mode,
        source: Source::default(),
        relay: relay::Options::default(),
        container: Default::default(),
        state: None,
    };
    let daemon = plan.start(|source| source.parse(POLICY))?;
    match daemon.address() {
        None => {
            println!("\nWith `streamguard run --protect {}`, from the same address:", server.port())
        }
        Some(proxy) => println!("\nWith `streamguard proxy --listen {proxy} --upstream {server}`:"),
    }
    let [card, canary, upload] = show(daemon.address().unwrap_or(server))?;

    ensure!(
        before[0].text.contains("4111")
            && card.text.contains("[REDACTED]")
            && !card.text.contains("11"),
        "the card was not masked"
    );
    ensure!(
        before[1].text.contains("DEMO_")
            && canary.ending == "content_filter"
            && !canary.text.contains("DEMO"),
        "the canary was not stopped"
    );
    ensure!(before[2].status == 200 && upload.status == 413, "the upload was not stopped");
    println!("\nEach | is the end of one event, as the client received it.");
    Ok(())
}

fn show(address: SocketAddr) -> Result<[Outcome; 3]> {
    let ask = |title: &str, body: &[u8]| {
        let outcome = client::post(address, body)
            .with_context(|| format!("the request for {title} failed"))?;
        println!("  {title:<18}{}", outcome.events.join("|"));
        println!("  {:<18}{}", "", outcome.summary());
        anyhow::Ok(outcome)
    };
    Ok([
        ask("a split card", b"card")?,
        ask("a canary", b"canary")?,
        ask("an 8 MiB upload", &vec![b'a'; 8 << 20])?,
    ])
}

const POLICY: &str = r#"
[limits]
request_bytes = "1MiB"

[[rule]]
name = "launch-canary"
literals = ["DEMO_CANARY_7Q9"]
action = "abort"
"#;
