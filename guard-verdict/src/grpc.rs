//! Carries the link's messages over gRPC, for a sidecar on another host.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::Stream;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Response, Status, Streaming};

use crate::Service;
use crate::link::MAX_REQUEST_BYTES;
use crate::proto::verdict_client::VerdictClient;
use crate::proto::verdict_server::{Verdict, VerdictServer};
use crate::proto::{Answer, Request};
use crate::remote::Address;

pub struct Judge {
    service: Arc<Service>,
    api_key: Option<String>,
}

/// The daemon's side of a stream.
pub struct Call {
    pub requests: UnboundedSender<Request>,
    pub answers: Streaming<Answer>,
    pub capacity: usize,
}

/// Makes the gRPC service. With a key, it serves only daemons that present that key.
pub fn server(service: Arc<Service>, api_key: Option<String>) -> VerdictServer<Judge> {
    VerdictServer::new(Judge { service, api_key }).max_decoding_message_size(MAX_REQUEST_BYTES)
}

pub async fn call(address: &Address) -> Result<Call> {
    let (requests, outgoing) = unbounded_channel();
    let (answers, capacity) = call_with(address, UnboundedReceiverStream::new(outgoing)).await?;
    Ok(Call { requests, answers, capacity })
}

/// Opens a stream, and returns its answers and the sidecar's capacity. Requests are taken from the
/// caller's queue only as fast as they can be sent.
pub async fn call_with(
    address: &Address,
    requests: impl Stream<Item = Request> + Send + 'static,
) -> Result<(Streaming<Answer>, usize)> {
    let request = authorised(address, requests)?;
    // Pings tell of a sidecar that is frozen or cut off. Triton would hang up on so many.
    let endpoint = endpoint(address)?
        .http2_keep_alive_interval(Duration::from_millis(500))
        .keep_alive_timeout(Duration::from_millis(1200));
    let mut client = VerdictClient::new(endpoint.connect_lazy());
    let response = client.judge(request).await.map_err(describe)?;
    let capacity =
        response.metadata().get(CAPACITY).and_then(|value| value.to_str().ok()?.parse().ok());
    Ok((response.into_inner(), capacity.context("it is no gpu-verdict")?))
}

/// Puts a failed call into words, without the headers that change from one try to the next.
pub fn describe(status: Status) -> anyhow::Error {
    let message = format!("{:?}: {}", status.code(), status.message());
    let causes = std::iter::successors(status.source(), |cause| (*cause).source());
    match causes.last() {
        Some(cause) => anyhow!("{message}: {cause}"),
        None => anyhow!(message),
    }
}

pub(crate) fn endpoint(Address { url, ca, .. }: &Address) -> Result<Endpoint> {
    let mut endpoint =
        Endpoint::from_shared(url.clone())?.connect_timeout(TIMEOUT).tcp_keepalive(Some(TIMEOUT));
    if url.starts_with("https:") {
        endpoint = endpoint.tls_config(match ca {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        })?;
    }
    Ok(endpoint)
}

pub(crate) fn authorised<T>(address: &Address, message: T) -> Result<tonic::Request<T>> {
    let mut request = tonic::Request::new(message);
    if let Some(key) = &address.api_key {
        request.metadata_mut().insert("authorization", format!("Bearer {key}").parse()?);
    }
    Ok(request)
}

#[tonic::async_trait]
impl Verdict for Judge {
    type JudgeStream = UnboundedReceiverStream<Result<Answer, Status>>;

    async fn judge(
        &self,
        request: tonic::Request<Streaming<Request>>,
    ) -> Result<Response<Self::JudgeStream>, Status> {
        let presented =
            request.metadata().get("authorization").map_or(&[][..], |value| value.as_bytes());
        if self
            .api_key
            .as_ref()
            .is_some_and(|key| !constant_time_eq(presented, format!("Bearer {key}").as_bytes()))
        {
            return Err(Status::unauthenticated("the API key is missing or wrong"));
        }
        let (answers, outgoing) = unbounded_channel();
        let mut requests = request.into_inner();
        let mut connection = self.service.connect(move |answer| drop(answers.send(Ok(answer))));
        tokio::spawn(async move {
            while let Ok(Some(request)) = requests.message().await {
                connection.handle(request);
            }
        });
        let mut response = Response::new(UnboundedReceiverStream::new(outgoing));
        response.metadata_mut().insert(CAPACITY, self.service.capacity().into());
        Ok(response)
    }
}

/// Compares two byte strings in a time that does not tell where they differ.
fn constant_time_eq(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}

const CAPACITY: &str = "capacity";
const TIMEOUT: Duration = Duration::from_secs(5);
