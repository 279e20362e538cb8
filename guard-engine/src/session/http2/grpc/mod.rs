//! gRPC: which methods may be called, and the calls whose messages are inspected.

mod call;
mod framing;
mod status;
mod turn;

use http::header::{CONTENT_TYPE, HeaderMap};
use http::request::Parts;

pub(super) use self::call::Call;
pub(super) use self::status::{mask_metadata, refuse};
use crate::error::ClientFault;
use crate::policy::{Policy, is_grpc_path};

/// What happens to a call.
pub(super) enum Method {
    Inspected {
        is_streamed: bool,
    },
    /// Its messages pass unread.
    Passed,
    Refused(ClientFault),
}

/// Not every server looks at the content type, so a call is known by its path too.
pub(super) fn is_call(request: &Parts) -> bool {
    let path = request.uri.path();
    is_grpc(&request.headers) || is_grpc_path(path) || names(path).0 == KSERVE
}

/// Returns the service and the method, which are empty if the path is not of that form.
fn names(path: &str) -> (&str, &str) {
    path.strip_prefix('/').and_then(|names| names.split_once('/')).unwrap_or_default()
}

fn is_grpc(headers: &HeaderMap) -> bool {
    let start = headers.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..GRPC.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(GRPC.as_bytes()))
}

impl Method {
    pub(super) fn of(path: &str, policy: &Policy) -> Self {
        match names(path) {
            (KSERVE, "ModelInfer") => Self::Inspected { is_streamed: false },
            (KSERVE, "ModelStreamInfer") => Self::Inspected { is_streamed: true },
            (service, "Generate") if ID_SERVICES.contains(&service) => {
                match policy.refuses_token_ids() {
                    true => Self::Refused(ClientFault::TokenReply),
                    false => Self::Passed,
                }
            }
            (service, method) if is_textless(service, method) => Self::Passed,
            _ if policy.http2.passes(path) => Self::Passed,
            _ => Self::Refused(ClientFault::GrpcMethod),
        }
    }
}

/// Whether the method only tells of the server's health, its models or its own services.
fn is_textless(service: &str, method: &str) -> bool {
    let methods = match service {
        "grpc.health.v1.Health" => "Check List Watch",
        "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection" => {
            "ServerReflectionInfo"
        }
        KSERVE => {
            "ServerLive ServerReady ServerMetadata ModelReady ModelMetadata ModelConfig \
             ModelStatistics RepositoryIndex"
        }
        _ if ID_SERVICES.contains(&service) => "HealthCheck GetModelInfo GetServerInfo GetLoads",
        _ => return false,
    };
    methods.split(' ').any(|known| known == method)
}

const GRPC: &str = "application/grpc";
const KSERVE: &str = "inference.GRPCInferenceService";
/// These generate token ids and no text, for a gateway that has the tokenizer.
const ID_SERVICES: [&str; 5] = [
    "vllm.grpc.engine.VllmEngine",
    "sglang.grpc.scheduler.SglangScheduler",
    "trtllm.TrtllmService",
    "tokenspeed.grpc.scheduler.TokenSpeedScheduler",
    "mlx.grpc.engine.MlxEngine",
];
