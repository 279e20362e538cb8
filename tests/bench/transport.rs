//! Times the round trip of a small message between two threads that sleep while they wait.

use std::io::Read;
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Context, Result};
use guard_verdict::proto::request::Kind;
use guard_verdict::proto::verdict_client::VerdictClient;
use guard_verdict::proto::{Answer, Question, Request};
use guard_verdict::{Service, grpc, link};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::Builder;
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::{UnboundedReceiverStream, UnixListenerStream};
use tonic::transport::Server;

use super::percentile;

/// The threads are pinned, since waking an idle core can cost more than either transport.
pub(super) fn report() -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(2).collect();
    println!(
        "| A round trip | The ring | A gRPC stream over a Unix socket | Ratio |\n|---|---|---|---|"
    );
    for (label, &server_core) in ["On one core", "Between two cores"].into_iter().zip(&cores) {
        let [ring, grpc] = measure(cores[0], server_core)?;
        println!("| {label} | {ring:.1} µs | {grpc:.1} µs | {:.2} |", ring / grpc);
    }
    Ok(sched_setaffinity(None, &allowed)?)
}

fn pin(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}

/// The service answers at once, since the inquiry was never opened.
fn measure(client_core: usize, server_core: usize) -> Result<[f64; 2]> {
    let service = Service::new(None, 1, false, 1);
    let folder = tempfile::tempdir()?;
    let ring_path = folder.path().join("ring");
    let grpc_path = folder.path().join("grpc");
    pin(server_core)?;
    let question = || Request {
        inquiry: 1,
        kind: Some(Kind::Ask(Question { text: 1, more: " token".into(), wants_intent: false })),
    };

    let listener = link::listen(&ring_path)?;
    let served = service.clone();
    std::thread::spawn(move || link::serve(&listener, &served));
    let mut bell = std::fs::File::from(eventfd(0, EventfdFlags::empty())?);
    let mut ring = link::connect(&ring_path, bell.as_fd())?.endpoint;
    ring.receive::<Answer>()?;
    let mut by_ring = || {
        ring.send(&question())?;
        while bell.read(&mut [0; 8])? > 0 && ring.receive::<Answer>()?.is_empty() {}
        anyhow::Ok(())
    };

    let server = Builder::new_current_thread().enable_all().build()?;
    let client = Builder::new_current_thread().enable_all().build()?;
    let incoming = UnixListenerStream::new(
        server.block_on(async { tokio::net::UnixListener::bind(&grpc_path) })?,
    );
    std::thread::spawn(move || {
        server
            .block_on(Server::builder().serve_with_incoming(grpc::server(service, None), incoming))
    });
    let (requests, outgoing) = unbounded_channel();
    let mut answers = client.block_on(async {
        let mut client = VerdictClient::connect(format!("unix://{}", grpc_path.display())).await?;
        anyhow::Ok(client.judge(UnboundedReceiverStream::new(outgoing)).await?.into_inner())
    })?;
    let mut by_grpc = || {
        requests.send(question())?;
        client.block_on(answers.message())?.context("the stream has ended").map(drop)
    };

    pin(client_core)?;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..20 {
        for (trip, times) in [&mut by_ring as &mut dyn FnMut() -> Result<()>, &mut by_grpc]
            .into_iter()
            .zip(&mut times)
        {
            for _ in 0..500 {
                let start = Instant::now();
                trip()?;
                times.push(start.elapsed().as_secs_f64() * 1e6);
            }
        }
    }
    Ok(times.map(|times| percentile(&times, 50)))
}
