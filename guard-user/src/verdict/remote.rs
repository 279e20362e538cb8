//! Scorers that are reached over TCP.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use guard_engine::{Protocol, Remote};
use guard_verdict::proto::Category;
use guard_verdict::remote::{Address, OpenAi, Triton};
use guard_verdict::{Scorer, SelfTest, Service, Template, grpc};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Status;
use super::client::Client;
use super::transport::{Queued, Transport};

pub(super) fn keep_connected(
    client: &Arc<Client>,
    remote: &Remote,
    categories: &[Category],
    mut status: Status,
) -> ! {
    let Remote { url, model, ca, api_key, .. } = remote.clone();
    let address = Address { url, model, ca, api_key };
    loop {
        let ended = match remote.protocol {
            Protocol::GpuVerdict => call_sidecar(client, &address, &mut status),
            Protocol::Openai | Protocol::Triton => {
                schedule(client, remote, (&address, categories), &mut status)
            }
        };
        client.detach();
        status.down(
            ended
                .map_or_else(|error| format!("{error:#}"), |()| "it has ended the call".to_owned()),
        );
    }
}

fn call_sidecar(client: &Client, address: &Address, status: &mut Status) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (transport, queue) = Transport::channel();
        let requests = UnboundedReceiverStream::new(queue).map(Queued::take);
        let (mut answers, capacity) = grpc::call_with(address, requests).await?;
        client.attach(transport, capacity);
        status.up();
        while let Some(answer) = answers.message().await? {
            client.receive(answer);
        }
        Ok(())
    })
}

/// Does the sidecar's work here, with an inference server for its model. Once that has passed the
/// self-test, a failure of it fails only the checks that meet it.
fn schedule(
    client: &Arc<Client>,
    remote: &Remote,
    (address, categories): (&Address, &[Category]),
    status: &mut Status,
) -> Result<()> {
    let scorer = || -> Result<Box<dyn Scorer + Send>> {
        Ok(match remote.protocol {
            Protocol::Triton => Box::new(Triton::new(address)?),
            _ => Box::new(OpenAi::new(address)?),
        })
    };
    let source = remote.template.clone().map_or_else(|| OpenAi::new(address)?.template(), Ok)?;
    let template = Arc::new(Template::new(&source, "", "")?);
    let mut self_test = SelfTest::default();
    if let Some(example) = &remote.unsafe_example {
        self_test.unsafe_ = vec![vec![example.clone()]];
    }
    self_test.run(&template, categories.to_vec(), &mut *scorer()?)?;

    let service = Service::new(Some(template), 1, false, remote.capacity);
    for _ in 0..remote.capacity.min(MAX_CALLS) {
        let service = service.clone();
        let mut scorer = scorer()?;
        let thread = std::thread::Builder::new().name("scorer".into());
        thread
            .spawn(move || service.run_guard(0, &mut *scorer))
            .context("cannot start a thread")?;
    }
    let (transport, mut queue) = Transport::channel();
    let answered = client.clone();
    let mut connection = service.connect(move |answer| answered.receive(answer));
    client.attach(transport, remote.capacity);
    status.up();
    while let Some(queued) = queue.blocking_recv() {
        connection.handle(queued.take());
    }
    bail!("its transport was closed")
}

/// How many calls may be under way at once.
const MAX_CALLS: usize = 32;
