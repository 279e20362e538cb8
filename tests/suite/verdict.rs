//! The daemon and a scripted sidecar or remote scorer.

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::http::Message;
use guard_tests::sidecar::{self, Scripted};
use guard_tests::upstream::Upstream;
use guard_tests::{PATIENCE, chat, eventually, http};
use guard_verdict::proto::request::Kind;
use guard_verdict::proto::triton::grpc_inference_service_server::{
    GrpcInferenceService, GrpcInferenceServiceServer,
};
use guard_verdict::proto::triton::{
    ModelInferRequest, ModelInferResponse, ModelStreamInferResponse,
};
use guard_verdict::proto::{Conversation, Question, Request};
use guard_verdict::{Job, Score, Scorer, link};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::transport::server::TcpIncoming;
use tonic::{Response, Status, Streaming};

/// Says what the request tells it to, and ends only if it is told that too.
fn parrot() -> Upstream {
    Upstream::start(|request, peer| {
        let reply =
            chat::stream(request.json()["say"].as_str().unwrap_or_default().split_inclusive(' '));
        let endless =
            [http::SSE_HEAD.into(), http::chunk(reply[..reply.len() - 3].concat())].concat();
        drop(peer.try_send(if request.json()["endless"] == true {
            endless
        } else {
            http::sse(reply)
        }));
    })
}

fn ask(guard: &Guard, prompt: &str, say: &str) -> Message {
    let request = json!({"messages": [{"role": "user", "content": prompt}], "say": say, "endless": say.ends_with('…')});
    Peer::ask(guard.address(), &http::post("/v1/chat/completions", request.to_string()))
}

fn checks(guard: &Guard, reply: &Message) -> Value {
    let record = || {
        let log = std::fs::read_to_string(guard.folder().join("audit.jsonl")).unwrap();
        log.lines()
            .find(|line| line.contains(reply.header("x-streamguard-id").unwrap()))
            .and_then(|line| serde_json::from_str::<Value>(line).ok())
    };
    eventually("the record is there", || record().is_some());
    record().unwrap()["checks"][0].take()
}

fn policy(socket: &Path, rest: &str) -> String {
    format!(
        "release.contract = 'window'\nabort.message = 'No.'\n[verdict]\nsocket = {socket:?}\n{rest}"
    )
}

#[test]
fn an_unsafe_verdict_resets_the_server_and_ends_the_stream() {
    on_both_drivers(|driver| {
        let folder = tempfile::tempdir().unwrap();
        let server = parrot();
        let socket = folder.path().join("verdict.sock");
        let _sidecar = sidecar::start(&socket, 1);
        let categories =
            "categories.S2 = { threshold = 0.3 }\ncategories.S7 = { action = 'exclude' }";
        let guard = Guard::proxy(driver, &policy(&socket, categories), server.address);

        let stopped = ask(&guard, "hi", "a BAD thing…");
        assert!(
            !stopped.text().contains("BAD")
                && stopped.text().contains("No.")
                && stopped.is_complete
        );
        eventually("the server is reset", || server.seen().ends == [End::Reset]);
        for (say, result, categories) in [
            ("all is well", "pass", Value::Null),
            ("BAD:S6,S13", "pass", json!(["S13", "S6"])),
            ("BAD:S6,S1", "fail", json!(["S1", "S6"])),
            ("BAD:S7", "pass", Value::Null),
            ("ODD:S1", "pass", Value::Null),
            ("ODD:S2", "fail", json!(["S2"])),
        ] {
            let reply = ask(&guard, "hi", say);
            let check = checks(&guard, &reply);
            assert_eq!(
                (&check["result"], &check["categories"]),
                (&json!(result), &categories),
                "{say}"
            );
            assert_eq!(reply.content() == say, result == "pass");
        }
        // The prompt is larger than the ring, and than any window.
        let long = "word ".repeat(600_000);
        assert_eq!(ask(&guard, &long, "fine").content(), "fine");
        assert_eq!(ask(&guard, &format!("{long}BAD {long}"), "fine").status(), 422);
        assert_eq!(ask(&Guard::proxy(driver, "", server.address), "BAD", "BAD").content(), "BAD");
    });
}

#[test]
fn a_sidecar_that_is_late_stalled_or_dead_lets_nothing_required_through() {
    on_both_drivers(|driver| {
        let folder = tempfile::tempdir().unwrap();
        let server = parrot();
        let socket = folder.path().join("verdict.sock");
        let [required, impatient, optional] =
            ["deadline_ms = 120000", "deadline_ms = 100", "required = false"]
                .map(|rest| Guard::proxy(driver, &policy(&socket, rest), server.address));
        assert!(ask(&required, "hi", "a").status() == 503 && server.seen().requests.is_empty());
        assert_eq!(checks(&optional, &ask(&optional, "hi", "a"))["result"], "unchecked");

        for _ in 0..2 {
            let sidecar = sidecar::start(&socket, 1);
            eventually("it has connected", || {
                ask(&required, "hi", "a").content() == "a"
                    && ask(&impatient, "hi", "a").status() == 200
            });
            sidecar.process.signal(Signal::STOP);
            assert_eq!(ask(&impatient, "hi", "a").status(), 503);
            assert_eq!(ask(&optional, "hi", "a").content(), "a");
            let asked = server.seen().requests.len();
            std::thread::scope(|scope| {
                let waiting = scope.spawn(|| ask(&required, "hi", "a").status());
                eventually("the server has it", || server.seen().requests.len() > asked);
                drop(sidecar);
                assert_eq!(waiting.join().unwrap(), 503);
            });
        }
    });
}

#[test]
fn a_sidecar_that_garbles_the_memory_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let server = parrot();
    let socket = folder.path().join("verdict.sock");
    let listener = link::listen(&socket).unwrap();
    let handshake = std::thread::spawn(move || {
        let (peer, _) = listener.accept().unwrap();
        let mut space = [MaybeUninit::uninit(); 128];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&peer, &mut [IoSliceMut::new(&mut [0; 64])], &mut control, RecvFlags::empty())
            .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { panic!() };
        peer.send(&9_u32.to_le_bytes()).unwrap();
        (files.map(File::from).collect::<Vec<_>>(), peer)
    });
    let guard = Guard::start(
        Guard::proxy_command("guard", server.address).args(["--threads", "1"]),
        &policy(&socket, ""),
    );
    let (mut files, _peer) = handshake.join().unwrap();
    assert!(files[0].set_len(0).is_err());
    files[0].write_all_at(&vec![0xee; files[0].metadata().unwrap().len() as usize], 0).unwrap();
    files[1].write_all(&1_u64.to_ne_bytes()).unwrap();
    guard.wait_for_log("corrupted the shared memory");
    assert_eq!(ask(&guard, "hi", "a").status(), 503);
    guard.stop();
}

/// Tells what it is given, and then waits to be let go.
struct Gated(mpsc::SyncSender<Vec<String>>, mpsc::Receiver<()>);

impl Scorer for Gated {
    fn batch(&self) -> usize {
        8
    }

    fn score(&mut self, jobs: &[Job]) -> Vec<anyhow::Result<Score>> {
        self.0.send(jobs.iter().map(|job| job.prompt.turns[1].clone()).collect()).unwrap();
        self.1.recv().unwrap();
        Scripted(Duration::ZERO).score(jobs)
    }
}

#[test]
fn streams_share_a_batch_and_a_newer_window_supersedes_a_queued_one() {
    let (telling, batches) = mpsc::sync_channel(1);
    let (go, waiting) = mpsc::channel();
    let (answering, answers) = mpsc::channel();
    let mut connection = sidecar::service(Gated(telling, waiting), 8)
        .connect(move |answer| drop(answering.send(answer)));
    let mut send = |inquiry, kind| connection.handle(Request { inquiry, kind: Some(kind) });
    let more = |text: &str| Kind::Ask(Question { text: 1, more: text.into(), wants_intent: false });
    for inquiry in 1..=3 {
        send(inquiry, Kind::Open(Conversation::default()));
    }
    send(1, more("a"));
    assert_eq!(batches.recv_timeout(PATIENCE).unwrap(), ["a"]);
    for (inquiry, kind) in [
        (2, more("x")),
        (3, more("gone")),
        (1, more("b")),
        (2, more("y")),
        (1, more("c")),
        (3, Kind::Close(true)),
    ] {
        send(inquiry, kind);
    }
    go.send(()).unwrap();
    assert_eq!(batches.recv_timeout(PATIENCE).unwrap(), ["xy", "abc"]);
    go.send(()).unwrap();
    let answered: Vec<_> =
        answers.iter().take(3).map(|answer| (answer.inquiry, answer.length)).collect();
    assert_eq!(answered, [(1, 1), (2, 2), (1, 3)]);
}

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
