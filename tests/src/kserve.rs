//! KServe's gRPC messages, and a tonic server that says each request's text back as Triton would.

use std::net::{SocketAddr, TcpListener};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::{ReceiverStream, TcpListenerStream};
use tonic::codec::CompressionEncoding;
use tonic::{Response, Status, Streaming};

use self::proto::grpc_inference_service_server::{
    GrpcInferenceService, GrpcInferenceServiceServer,
};
use self::proto::parameter::Choice;
pub use self::proto::{Contents, Output, Parameter, Reply, Request, StreamReply, Tensor};
use crate::chat;

#[allow(unreachable_pub, clippy::all)]
mod proto {
    tonic::include_proto!("inference");
}

pub const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
pub const STREAM_INFER: &str = "/inference.GRPCInferenceService/ModelStreamInfer";
pub const WANTS_FINAL: &str = "triton_enable_empty_final_response";
pub const IS_FINAL: &str = "triton_final_response";

pub fn flag(is_on: bool) -> Parameter {
    Parameter { choice: Some(Choice::BoolParam(is_on)) }
}

pub fn word(text: &str) -> Parameter {
    Parameter { choice: Some(Choice::StringParam(text.into())) }
}

pub fn tensor(name: &str, datatype: &str, length: usize) -> Tensor {
    let (name, datatype) = (name.into(), datatype.into());
    Tensor { name, datatype, shape: vec![length as i64], ..Tensor::default() }
}

/// Gives the raw contents of a tensor with one string.
pub fn raw(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u32).to_le_bytes(), text.as_ref()].concat()
}

/// Gives a message with its prefix.
pub fn frame(message: &impl Message) -> Vec<u8> {
    let payload = message.encode_to_vec();
    [&[0][..], &(payload.len() as u32).to_be_bytes(), &payload].concat()
}

/// Reads all messages of a body, none of which may be compressed or cut short.
pub fn messages<M: Message + Default>(mut body: &[u8]) -> Vec<M> {
    let mut all = Vec::new();
    while let Some(([flag, length @ ..], rest)) = body.split_first_chunk::<5>() {
        assert_eq!(*flag, 0);
        let (payload, rest) = rest.split_at(u32::from_be_bytes(*length) as usize);
        all.push(M::decode(payload).unwrap());
        body = rest;
    }
    all
}

/// Joins the strings of all tensors, and checks that each tensor has the size that it claims.
fn text_of(tensors: &[Tensor], raws: &[Vec<u8>]) -> String {
    let mut text = Vec::new();
    for (index, tensor) in tensors.iter().enumerate() {
        let contents = tensor.contents.clone().unwrap_or_default();
        let mut count = contents.bytes_contents.len() + contents.int_contents.len();
        text.extend(contents.bytes_contents.concat());
        let mut raw = raws.get(index).map_or(&[][..], Vec::as_slice);
        while let Some((length, rest)) = raw.split_first_chunk() {
            let is_text = tensor.datatype == "BYTES";
            let (string, rest) =
                rest.split_at(if is_text { u32::from_le_bytes(*length) as usize } else { 0 });
            text.extend(string);
            count += 1;
            raw = rest;
        }
        assert_eq!(count as i64, tensor.shape.iter().product::<i64>(), "{tensor:?}");
    }
    String::from_utf8_lossy(&text).into_owned()
}

impl Request {
    pub fn saying(id: &str, text: &str) -> Self {
        Self {
            model_name: "m".into(),
            id: id.into(),
            inputs: vec![tensor("text_input", "BYTES", 1)],
            raw_input_contents: vec![raw(text)],
            ..Self::default()
        }
    }

    pub fn text(&self) -> String {
        text_of(&self.inputs, &self.raw_input_contents)
    }
}

impl Reply {
    pub fn saying(id: &str, text: impl AsRef<[u8]>) -> Self {
        Self {
            model_name: "m".into(),
            id: id.into(),
            outputs: vec![tensor("text_output", "BYTES", 1)],
            raw_output_contents: vec![raw(text)],
            ..Self::default()
        }
    }

    pub fn text(&self) -> String {
        text_of(&self.outputs, &self.raw_output_contents)
    }

    /// Moves its one string into `contents`.
    #[must_use]
    pub fn typed(mut self) -> Self {
        let bytes_contents = vec![self.raw_output_contents.remove(0).split_off(4)];
        self.outputs[0].contents = Some(Contents { bytes_contents, ..Contents::default() });
        self
    }

    pub fn streamed(mut self, is_final: bool) -> StreamReply {
        self.parameters.insert(IS_FINAL.into(), flag(is_final));
        StreamReply { infer_response: Some(self), ..StreamReply::default() }
    }
}

impl StreamReply {
    pub fn last(id: &str) -> Self {
        Reply { id: id.into(), ..Reply::default() }.streamed(true)
    }
}

/// The server stops when this is dropped.
pub struct Parrot {
    pub address: SocketAddr,
    seen: Arc<Seen>,
    _stop: oneshot::Sender<()>,
}

#[derive(Default)]
struct Seen {
    generated: AtomicUsize,
    running: AtomicUsize,
}

impl Parrot {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (stop, stopped) = oneshot::channel();
        let parrot =
            Self { address: listener.local_addr().unwrap(), seen: Arc::default(), _stop: stop };
        let service = GrpcInferenceServiceServer::new(parrot.seen.clone())
            .accept_compressed(CompressionEncoding::Gzip)
            .send_compressed(CompressionEncoding::Gzip);
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                let incoming = TcpListenerStream::new(listener.try_into().unwrap());
                tokio::spawn(
                    tonic::transport::Server::builder().serve_with_incoming(service, incoming),
                );
                let _is_dropped = stopped.await;
            });
        });
        parrot
    }

    /// Gives the number of tokens that it has streamed, once it has stopped generating.
    pub fn generated(&self) -> usize {
        crate::eventually("generation stops", || self.seen.running.load(Ordering::SeqCst) == 0);
        self.seen.generated.swap(0, Ordering::SeqCst)
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Arc<Seen> {
    type ModelStreamInferStream =
        Pin<Box<dyn tokio_stream::Stream<Item = Result<StreamReply, Status>> + Send>>;

    async fn server_live(
        &self,
        _: tonic::Request<proto::Nothing>,
    ) -> Result<Response<proto::Live>, Status> {
        Ok(Response::new(proto::Live { live: true }))
    }

    async fn repository_model_unload(
        &self,
        _: tonic::Request<proto::Nothing>,
    ) -> Result<Response<proto::Nothing>, Status> {
        Ok(Response::new(proto::Nothing {}))
    }

    async fn model_infer(
        &self,
        request: tonic::Request<Request>,
    ) -> Result<Response<Reply>, Status> {
        let request = request.into_inner();
        match request.model_name.as_str() {
            "whole" => Ok(Response::new(Reply::saying(&request.id, request.text()))),
            name => Err(Status::not_found(format!("unknown model: {name}"))),
        }
    }

    async fn model_stream_infer(
        &self,
        requests: tonic::Request<Streaming<Request>>,
    ) -> Result<Response<Self::ModelStreamInferStream>, Status> {
        let mut requests = requests.into_inner();
        let (sender, receiver) = mpsc::channel(1);
        let seen = self.clone();
        tokio::spawn(async move {
            while let Ok(Some(request)) = requests.message().await {
                seen.running.fetch_add(1, Ordering::SeqCst);
                tokio::spawn(generate(request, sender.clone(), seen.clone()));
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(receiver))))
    }
}

async fn generate(
    request: Request,
    sender: mpsc::Sender<Result<StreamReply, Status>>,
    seen: Arc<Seen>,
) {
    for token in chat::pieces(&request.text(), 3) {
        if sender.send(Ok(Reply::saying(&request.id, token).streamed(false))).await.is_err() {
            break;
        }
        seen.generated.fetch_add(1, Ordering::SeqCst);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    if request.parameters.get(WANTS_FINAL) == Some(&flag(true)) {
        let _is_cancelled = sender.send(Ok(StreamReply::last(&request.id))).await;
    }
    seen.running.fetch_sub(1, Ordering::SeqCst);
}
