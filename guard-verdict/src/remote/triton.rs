//! Asks Triton's vLLM backend, over gRPC. It is decoupled, so it takes only the streaming call.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tonic::Code;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;

use super::{Address, Completer, Completion, LOGPROBS, PROBE_TIMEOUT, TIMEOUT};
use crate::grpc;
use crate::proto::triton::grpc_inference_service_client::GrpcInferenceServiceClient;
use crate::proto::triton::{
    ModelInferRequest, ModelInferResponse, ModelReadyRequest, ModelReadyResponse, Tensor,
};

pub struct Triton {
    channel: Channel,
    runtime: Runtime,
    address: Address,
}

impl Triton {
    pub fn new(address: &Address) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let channel =
            runtime.block_on(async { anyhow::Ok(grpc::endpoint(address)?.connect_lazy()) })?;
        Ok(Self { channel, runtime, address: address.clone() })
    }
}

impl Completer for Triton {
    fn probe(&mut self) -> Result<()> {
        let request = ModelReadyRequest { name: self.address.model.clone() };
        let request = grpc::authorised(&self.address, request)?;
        let path = "/inference.GRPCInferenceService/ModelReady".try_into()?;
        let mut client = Grpc::new(self.channel.clone());
        let call = async {
            client.ready().await?;
            let codec = ProstCodec::<_, ModelReadyResponse>::default();
            match client.unary(request, path, codec).await {
                Ok(reply) => Ok(reply.into_inner().ready),
                // A gateway may pass on only the call that scores.
                Err(status) if status.code() == Code::Unimplemented => Ok(true),
                Err(status) => Err(grpc::describe(status)),
            }
        };
        let reply =
            self.runtime.block_on(async { tokio::time::timeout(PROBE_TIMEOUT, call).await });
        let is_ready = reply.context("Triton does not answer")??;
        ensure!(is_ready, "Triton has no model {:?} ready", self.address.model);
        Ok(())
    }

    fn complete(&mut self, prompt: &str, tokens: usize) -> Result<Completion> {
        let sampling =
            json!({"max_tokens": tokens, "temperature": 0, "logprobs": LOGPROBS}).to_string();
        let text =
            |text: &str| ("BYTES", [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
        let flag = |is_on: bool| ("BOOL", vec![u8::from(is_on)]);
        let inputs = [
            ("text_input", text(prompt)),
            ("sampling_parameters", text(&sampling)),
            ("stream", flag(false)),
            ("exclude_input_in_output", flag(true)),
            ("return_logprobs", flag(true)),
        ];
        let input = |(name, (datatype, content)): (&str, (&str, _))| {
            (Tensor { name: name.into(), datatype: datatype.into(), shape: vec![1] }, content)
        };
        let (inputs, raw_input_contents) = inputs.into_iter().map(input).unzip();
        let outputs = ["text_output", "logprobs"]
            .map(|name| Tensor { name: name.into(), ..Tensor::default() })
            .into();
        let request = ModelInferRequest {
            model_name: self.address.model.clone(),
            id: String::new(),
            inputs,
            outputs,
            raw_input_contents,
        };
        let request = grpc::authorised(&self.address, tokio_stream::once(request))?;
        let mut client = GrpcInferenceServiceClient::new(self.channel.clone());
        let call = async { client.model_stream_infer(request).await?.into_inner().message().await };
        let reply = self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, call).await })?;
        let reply = reply.map_err(grpc::describe)?.context("Triton gave no reply")?;
        ensure!(reply.error_message.is_empty(), "Triton answered: {}", reply.error_message);

        let reply = reply.infer_response.unwrap_or_default();
        let logprobs: Value = serde_json::from_slice(output(&reply, "logprobs")?)?;
        let entry = |entry: &Value| {
            Some((entry["decoded_token"].as_str()?.to_owned(), entry["logprob"].as_f64()? as f32))
        };
        Ok(Completion {
            text: String::from_utf8_lossy(output(&reply, "text_output")?).into_owned(),
            first: logprobs[0]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(|(_, candidate)| entry(candidate))
                .collect(),
        })
    }
}

/// Returns the one string of an output tensor, without its length prefix.
fn output<'a>(reply: &'a ModelInferResponse, name: &str) -> Result<&'a [u8]> {
    let mut outputs = reply.outputs.iter().zip(&reply.raw_output_contents);
    let content =
        outputs.find(|(tensor, _)| tensor.name == name).and_then(|(_, content)| content.get(4..));
    content.with_context(|| format!("Triton's reply has no {name}"))
}
