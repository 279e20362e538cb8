//! `gpu-verdict serve`: a worker for each device, behind a Unix socket or gRPC.

use std::fs;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use guard_verdict::{Service, grpc, link};
use log::info;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::classifier::{ClassifierOptions, Injections};
use crate::device::Device;
use crate::entities::{Entities, EntityOptions};
use crate::{Guard, ModelOptions, embedder};

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    classifier: ClassifierOptions,
    #[command(flatten)]
    entities: EntityOptions,
    /// A sentence model for the policy's topics, such as sentence-transformers/all-MiniLM-L6-v2
    #[arg(long, value_name = "FOLDER|FILE|HUB-NAME")]
    embeddings: Option<String>,
    /// Where daemons of this host connect [default: verdict.sock, unless there is --listen]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where daemons of other hosts connect, by gRPC; TLS is needed unless it is loopback
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", requires = "listen")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A key that daemons must show over gRPC
    #[arg(long, value_name = "FILE", requires = "listen")]
    api_key_file: Option<PathBuf>,
    /// Streams to take on at once; more are refused [default: 256 for each GPU, or 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    capacity: Option<u32>,
    /// Checks to run together; more serve more streams, and fewer answer sooner [default: 32 on a GPU, or 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    batch: Option<u16>,
}

/// Each thread reports once that it is ready, or why not, and again if it ends.
struct Threads {
    sender: mpsc::Sender<Result<()>>,
    receiver: mpsc::Receiver<Result<()>>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let is_exposed = options.listen.is_some_and(|address| !address.ip().is_loopback());
    ensure!(
        !is_exposed || options.tls_cert.is_some(),
        "prompts would cross the network in the clear; pass --tls-cert and --tls-key"
    );
    let files =
        (options.model.model != "none").then(|| options.model.files().map(Arc::new)).transpose()?;
    let has_embeddings = options.embeddings.is_some();
    let has_classifier = options.classifier.classifier.is_some();
    let has_entities = options.entities.entities.is_some();
    ensure!(
        files.is_some() || has_embeddings || has_classifier || has_entities,
        "--model none needs --embeddings or --classifier or --entities"
    );
    let devices = Device::choose(&options.model.device)?;
    let default_capacities = devices
        .iter()
        .map(|device| if *device == Device::Cpu && files.is_some() { 16 } else { 256 });
    let capacity =
        options.capacity.map_or_else(|| default_capacities.sum(), |capacity| capacity as usize);
    let template = files.as_ref().map(|files| files.template.clone());
    let service = Service::new(template, devices.len(), has_embeddings, capacity);

    let (sender, receiver) = mpsc::channel();
    let threads = Threads { sender, receiver };
    // The small models come first, so that the guard model's cache is sized by what they leave.
    let device = devices[0];
    let cores = options.model.threads();
    if let Some(name) = options.embeddings.clone() {
        let service = service.clone();
        threads.start("fast", move |ready| {
            let mut embedder = embedder::load(&name, device, cores)?;
            ready();
            service.run_fast(&mut *embedder);
            Ok(())
        })?;
    }
    if has_classifier {
        service.add_classifier();
        let service = service.clone();
        let classifier = options.classifier.clone();
        threads.start("classifier", move |ready| {
            let mut classifier = Injections::load(&classifier, device, cores)?;
            ready();
            service.run_classifier(&mut classifier);
            Ok(())
        })?;
    }
    if has_entities {
        service.add_tagger();
        let service = service.clone();
        let entities = options.entities.clone();
        threads.start("entities", move |ready| {
            let mut tagger = Entities::load(&entities, device, cores)?;
            ready();
            service.run_tagger(&mut tagger);
            Ok(())
        })?;
    }
    for (number, (device, files)) in devices.into_iter().zip(files.into_iter().cycle()).enumerate()
    {
        let service = service.clone();
        let model = options.model.clone();
        let batch = options.batch;
        threads.start("guard", move |ready| {
            let mut guard = Guard::load(&model, &files, device)?;
            guard.batch = batch.map_or(guard.batch, usize::from);
            files.self_test.run(&files.template, Vec::new(), &mut guard)?;
            ready();
            service.run_guard(number, &mut guard)
        })?;
    }
    let mut places = Vec::new();
    if let Some(address) = options.listen {
        places.push(listen(&threads, options, address, &service)?.to_string());
    }
    if let Some(path) =
        options.socket.clone().or(options.listen.is_none().then(|| "verdict.sock".into()))
    {
        let listener =
            link::listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        places.push(path.display().to_string());
        threads.start("listener", move |ready| {
            ready();
            Ok(link::serve(&listener, &service)?)
        })?;
    }
    info!("ready: listening on {} for {capacity} streams", places.join(" and "));
    threads.receiver.recv()?
}

fn listen(
    threads: &Threads,
    options: &Options,
    address: SocketAddr,
    service: &Arc<Service>,
) -> Result<SocketAddr> {
    let read = |path: &Path| fs::read_to_string(path).with_context(|| path.display().to_string());
    let mut server = Server::builder();
    if let (Some(certificate), Some(key)) = (&options.tls_cert, &options.tls_key) {
        let identity = Identity::from_pem(read(certificate)?, read(key)?);
        server = server
            .tls_config(ServerTlsConfig::new().identity(identity))
            .context("the certificate or its key cannot be used")?;
    }
    let api_key =
        options.api_key_file.as_deref().map(read).transpose()?.map(|key| key.trim().to_owned());
    let judge = grpc::server(service.clone(), api_key);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let incoming = runtime
        .block_on(async { TcpIncoming::bind(address) })
        .with_context(|| format!("cannot listen on {address}"))?;
    let address = incoming.local_addr()?;
    threads.start("grpc", move |ready| {
        ready();
        Ok(runtime
            .block_on(server.serve_with_incoming(judge, incoming.with_nodelay(Some(true))))?)
    })?;
    Ok(address)
}

impl Threads {
    /// Returns once `work` has called its argument.
    fn start(
        &self,
        name: &'static str,
        work: impl FnOnce(&dyn Fn()) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let reports = self.sender.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(&|| drop(reports.send(Ok(()))))));
            let error = result
                .ok()
                .and_then(Result::err)
                .unwrap_or_else(|| anyhow!("the {name} thread has stopped"));
            drop(reports.send(Err(error)));
        })?;
        self.receiver.recv()?
    }
}
