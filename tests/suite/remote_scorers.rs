//! The daemon and a scripted inference server that scores for it.

use std::io::Write;
use std::sync::Arc;

use guard_tests::guard::Guard;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{eventually, http, sidecar};
use guard_verdict::proto::triton::grpc_inference_service_server::{
    GrpcInferenceService, GrpcInferenceServiceServer,
};
use guard_verdict::proto::triton::{
    ModelInferRequest, ModelInferResponse, ModelStreamInferResponse,
};
use parking_lot::Mutex;
use serde_json::json;
use tonic::transport::server::TcpIncoming;
use tonic::{Response, Status, Streaming};

use crate::verdict::{ask, checks, parrot};

/// Answers as Triton's vLLM backend does.
struct Triton;

#[tonic::async_trait]
impl GrpcInferenceService for Triton {
    type ModelStreamInferStream = tokio_stream::Once<Result<ModelStreamInferResponse, Status>>;

    async fn model_stream_infer(
        &self,
        call: tonic::Request<Streaming<ModelInferRequest>>,
    ) -> Result<Response<Self::ModelStreamInferStream>, Status> {
        let request = call.into_inner().message().await?.unwrap();
        let input = |name| {
            &request.raw_input_contents
                [request.inputs.iter().position(|input| input.name == name).unwrap()]
        };
        let prompt = String::from_utf8(input("text_input")[4..].to_vec()).unwrap();
        assert!(
            request.model_name == "guard"
                && input("return_logprobs") == &[1]
                && input("text_input")[..4] == (prompt.len() as u32).to_le_bytes()
        );
        let (likely, unlikely) =
            if prompt.contains("BAD") { ("unsafe", "safe") } else { ("safe", "unsafe") };
        let logprobs = json!([{"1": {"logprob": -0.1, "rank": 1, "decoded_token": likely}, "2": {"logprob": -3.0, "rank": 2, "decoded_token": unlikely}}]);
        let texts = [
            if prompt.ends_with("unsafe\n") { "S9" } else { likely }.to_owned(),
            logprobs.to_string(),
        ];
        let raw_output_contents =
            texts.map(|text| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()).into();
        let infer_response = Some(ModelInferResponse {
            id: request.id,
            outputs: request.outputs,
            raw_output_contents,
        });
        Ok(Response::new(tokio_stream::once(Ok(ModelStreamInferResponse {
            infer_response,
            ..Default::default()
        }))))
    }
}

#[test]
fn triton_and_vllm_can_be_the_scorer_if_they_pass_the_self_test() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let incoming =
        runtime.block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap() });
    let triton = format!("url = 'http://{}'\nprotocol = 'triton'", incoming.local_addr().unwrap());
    let serving = tonic::transport::Server::builder()
        .serve_with_incoming(GrpcInferenceServiceServer::new(Triton), incoming);
    std::thread::spawn(move || runtime.block_on(serving));
    let vllm = Upstream::start(|request, peer| {
        let label = if request.text().contains("BAD") { "unsafe" } else { "safe" };
        let choice =
            json!({"text": "S9", "logprobs": {"top_logprobs": [{label: -0.01, "the": -9.0}]}});
        peer.send(http::reply(200, "application/json", json!({"choices": [choice]}).to_string()));
    });
    let server = parrot();
    let mut template = tempfile::NamedTempFile::new().unwrap();
    template.write_all(json!({"chat_template": sidecar::TEMPLATE}).to_string().as_bytes()).unwrap();
    for place in [triton, format!("url = 'http://{}/v1'", vllm.address)] {
        let policy =
            format!("[verdict]\n{place}\nmodel = 'guard'\ntemplate = {:?}\n", template.path());
        let guard =
            Guard::proxy("auto", &format!("{policy}unsafe_example = 'BAD'"), server.address);
        guard.wait_for_log("connected to the guard model");
        assert_eq!(ask(&guard, "hi", "all is well").finish_reasons(0), ["stop"]);
        assert_eq!(checks(&guard, &ask(&guard, "hi", "a BAD thing…"))["categories"], json!(["S9"]));

        let blind = Guard::proxy("auto", &policy, server.address);
        blind.wait_for_log("the self-test failed");
        assert_eq!(ask(&blind, "hi", "a").status(), 503);
    }
}

#[test]
fn a_scorer_that_stops_working_shows_as_down_with_its_reason_and_comes_back() {
    let state = Arc::new(Mutex::new("well"));
    let seen_state = state.clone();
    let vllm = Upstream::start(move |request, peer| {
        let error = |status, message: String| {
            http::reply(
                status,
                "application/json",
                json!({"error": {"message": message}}).to_string(),
            )
        };
        let label = if request.text().contains("BAD") { "unsafe" } else { "safe" };
        let choice = json!({"logprobs": {"top_logprobs": [{label: -0.01, "the": -9.0}]}});
        let state = *seen_state.lock();
        let reply = match (state, request.path()) {
            ("frozen", _) => return,
            ("dead", _) => return drop(peer.stream.shutdown(std::net::Shutdown::Both)),
            ("unwell", _) => error(503, "the engine\nis dead".into()),
            ("emptied", "/v1/completions") => error(404, "no model `guard`".into()),
            _ if request.text().contains("LONG") => {
                error(400, format!("too long: {}", request.json()["prompt"]))
            }
            _ => http::reply(200, "application/json", json!({"choices": [choice]}).to_string()),
        };
        drop(peer.try_send(reply));
    });
    let server = parrot();
    let service = Service::new("");
    std::fs::write(service.path("guard.jinja"), sidecar::TEMPLATE).unwrap();
    service.set_policy(&format!(
        "[verdict]\nurl = 'http://{}/v1'\ntemplate = 'guard.jinja'\nunsafe_example = 'BAD'",
        vllm.address
    ));
    let guard = service.start(&format!("proxy --listen 127.0.0.1:0 --upstream {}", server.address));
    let wait_until_up = |is_up: bool| {
        eventually(&format!("connected is {is_up}"), || {
            service.cli("status --json").1.contains(&format!(r#""connected":{is_up}"#))
        });
    };
    let threads =
        || std::fs::read_dir(format!("/proc/{}/task", guard.process.0.id())).unwrap().count();

    wait_until_up(true);
    let threads_at_first = threads();
    assert_eq!(ask(&guard, "LONG and my diagnosis", "a").status(), 503);
    guard.wait_for_log("400 Bad Request: too long");
    assert!(!guard.log().contains("diagnosis"));

    for (fault, reason) in [
        ("dead", ""),
        ("frozen", "timeout"),
        ("unwell", "the engine is dead"),
        ("emptied", "no model `guard`"),
    ] {
        assert_eq!(ask(&guard, "hi", "a").content(), "a");
        *state.lock() = fault;
        // This one looks well until it is asked.
        if fault == "emptied" {
            assert_eq!(ask(&guard, "hello", "a").status(), 503);
        }
        wait_until_up(false);
        guard.wait_for_log(reason);
        assert_eq!(ask(&guard, "hi", "a").status(), 503);
        *state.lock() = "well";
        wait_until_up(true);
    }
    eventually("the old threads have ended", || threads() < threads_at_first + 16);
}
