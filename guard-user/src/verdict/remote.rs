//! Scorers that are reached over TCP.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use guard_engine::{Protocol, Remote};
use guard_verdict::proto::Category;
use guard_verdict::remote::{Address, Completer, Completion, OpenAi, Triton};
use guard_verdict::{SelfTest, Service, Template, grpc};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Status;
use super::client::Client;
use super::transport::{Queued, Transport};

pub(super) fn keep_connected(
    clients: &[Arc<Client>],
    remote: &Remote,
    categories: &[Category],
    mut status: Status,
) -> ! {
    let Remote { url, model, ca, api_key, .. } = remote.clone();
    let address = Address { url, model, ca, api_key };
    loop {
        let ended = match remote.protocol {
            Protocol::GpuVerdict => call_sidecar(clients, &address, &mut status),
            Protocol::Openai | Protocol::Triton => {
                schedule(clients, remote, (&address, categories), &mut status)
            }
        };
        for client in clients {
            client.detach();
        }
        status.down(
            ended
                .map_or_else(|error| format!("{error:#}"), |()| "it has ended the call".to_owned()),
        );
    }
}

fn call_sidecar(clients: &[Arc<Client>], address: &Address, status: &mut Status) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut calls = JoinSet::new();
        for client in clients {
            let (transport, queue) = Transport::channel();
            let requests = UnboundedReceiverStream::new(queue).map(Queued::take);
            let (mut answers, capacity) = grpc::call_with(address, requests).await?;
            client.attach(transport, capacity);
            let client = client.clone();
            calls.spawn(async move {
                while let Some(answer) = answers.message().await.map_err(grpc::describe)? {
                    client.receive(answer);
                }
                Ok(())
            });
        }
        status.up();
        calls.join_next().await.context("there is no relay thread")??
    })
}

/// Does the sidecar's work here, with an inference server for its model, for as long as that
/// server is well.
fn schedule(
    clients: &[Arc<Client>],
    remote: &Remote,
    (address, categories): (&Address, &[Category]),
    status: &mut Status,
) -> Result<()> {
    let connect = || -> Result<Server> {
        let completer: Box<dyn Completer + Send> = match remote.protocol {
            Protocol::Triton => Box::new(Triton::new(address)?),
            _ => Box::new(OpenAi::new(address)?),
        };
        Ok(Server { completer, has_failed: Arc::default() })
    };
    let mut server = connect()?;
    server.completer.probe()?;
    let source = remote.template.clone().map_or_else(|| OpenAi::new(address)?.template(), Ok)?;
    let template = Arc::new(Template::new(&source, "", "")?);
    let mut self_test = SelfTest::default();
    if let Some(example) = &remote.unsafe_example {
        self_test.unsafe_ = vec![vec![example.clone()]];
    }
    self_test.run(&template, categories.to_vec(), &mut server)?;

    let service = Running(Service::new(Some(template.clone()), 1, false, remote.capacity));
    for _ in 0..remote.capacity.min(MAX_CALLS) {
        let service = service.0.clone();
        let mut scorer = Server { has_failed: server.has_failed.clone(), ..connect()? };
        spawn(move || service.run_guard_until_stopped(0, &mut scorer))?;
    }
    for client in clients {
        let (transport, mut queue) = Transport::channel();
        let answered = client.clone();
        let mut connection = service.0.connect(move |answer| answered.receive(answer));
        spawn(move || {
            while let Some(queued) = queue.blocking_recv() {
                connection.handle(queued.take());
            }
        })?;
        client.attach(transport, remote.capacity);
    }
    status.up();

    // One known text is enough to tell a broken server from one that has refused a single prompt.
    self_test.safe.truncate(1);
    self_test.unsafe_.clear();
    while clients.iter().all(|client| client.is_attached()) {
        std::thread::sleep(PROBE_INTERVAL);
        server.completer.probe()?;
        if server.has_failed.swap(false, Ordering::Relaxed) {
            self_test.run(&template, categories.to_vec(), &mut server)?;
        }
    }
    bail!("its transport was closed")
}

/// An inference server, whose failures are noted for the thread that watches it.
struct Server {
    completer: Box<dyn Completer + Send>,
    has_failed: Arc<AtomicBool>,
}

impl Completer for Server {
    fn complete(&mut self, prompt: &str, tokens: usize) -> Result<Completion> {
        let result = self.completer.complete(prompt, tokens);
        self.has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
        result
    }
}

/// A service whose threads end when this is dropped.
struct Running(Arc<Service>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("scorer".into());
    thread.spawn(work).map(drop).context("cannot start a thread")
}

/// How many calls may be under way at once.
const MAX_CALLS: usize = 32;
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
