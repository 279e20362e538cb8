//! Runs the HTTP/2 front on any frames, and its gRPC calls on any messages.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use guard_engine::{Host, Origin, ServerEnd, Session};
use prost::Message;

use crate::cut;
use crate::session::{CANARY, check_records, halves, policy};

/// The input is the client's frames after its preface, `\n<<\n`, and the server's after its
/// settings. It must not panic, and must write only whole frames.
pub fn http2(data: &[u8]) {
    let Some((client, server)) = halves(cut(data).1) else { return };
    let (_, received) = relay(data, client, server);
    if !received.starts_with(b"HTTP/1.1") {
        bodies(&received);
    }
}

/// The input is the body of a KServe call, `\n<<\n`, and that of its reply. Whatever goes on must be
/// whole messages, with the canary in none of their texts.
pub fn grpc(data: &[u8]) {
    let Some((request, reply)) = halves(cut(data).1) else { return };
    let is_streamed = data[0].is_multiple_of(2);
    let method = if is_streamed { "ModelStreamInfer" } else { "ModelInfer" };
    let path = format!("/inference.GRPCInferenceService/{method}");
    let grpc = ("content-type", "application/grpc");
    let head =
        [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", &path), grpc];
    let client = [headers(&head, 0), frame(DATA, END_STREAM, request)].concat();
    let head = headers(&[(":status", "200"), grpc], 0);
    let server =
        [head, frame(DATA, 0, reply), headers(&[("grpc-status", "0")], END_STREAM)].concat();
    let (forwarded, received) = relay(data, &client, &server);

    for message in messages(&bodies(&forwarded[PREFACE.len()..])) {
        let request = Inference::decode(message).unwrap();
        request.assert_is_clean(&request.raw_inputs);
    }
    for message in messages(&bodies(&received)) {
        let reply = match is_streamed {
            true => StreamReply::decode(message).unwrap(),
            false => StreamReply { error: Vec::new(), reply: Inference::decode(message).ok() },
        };
        assert!(!has_canary(&reply.error));
        reply.reply.inspect(|reply| reply.assert_is_clean(&reply.raw_outputs));
    }
}

#[derive(Message)]
struct StreamReply {
    #[prost(bytes, tag = "1")]
    error: Vec<u8>,
    #[prost(message, tag = "2")]
    reply: Option<Inference>,
}

#[derive(Message)]
struct Inference {
    #[prost(message, repeated, tag = "5")]
    tensors: Vec<Tensor>,
    #[prost(bytes, repeated, tag = "6")]
    raw_outputs: Vec<Vec<u8>>,
    #[prost(bytes, repeated, tag = "7")]
    raw_inputs: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Tensor {
    #[prost(string, tag = "2")]
    datatype: String,
    #[prost(message, tag = "5")]
    contents: Option<Contents>,
}

#[derive(Message)]
struct Contents {
    #[prost(bytes, repeated, tag = "8")]
    strings: Vec<Vec<u8>>,
}

impl Inference {
    fn assert_is_clean(&self, raw: &[Vec<u8>]) {
        for (index, tensor) in self.tensors.iter().enumerate() {
            let is_text = tensor.datatype == "BYTES" && raw.len() == self.tensors.len();
            let strings = tensor.contents.iter().flat_map(|contents| &contents.strings);
            assert!(!strings.chain(raw.get(index).filter(|_| is_text)).any(|it| has_canary(it)));
        }
    }
}

fn has_canary(text: &[u8]) -> bool {
    memchr::memmem::find(text, CANARY.as_bytes()).is_some()
}

/// Returns what the server and the client have got.
fn relay(data: &[u8], client: &[u8], server: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (step, _) = cut(data);
    let now = Instant::now();
    let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
    let host = Arc::new(Host::new(policy(data)));
    let mut session = Session::new(host.clone(), origin, Waker::noop().clone(), now);
    let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    session.handle_client(&[PREFACE, &settings].concat(), now);
    session.handle_server(&settings, now);
    client.chunks(step).for_each(|piece| session.handle_client(piece, now));
    let (mut forwarded, mut received) = (Vec::new(), Vec::new());
    session.poll_server(&mut forwarded);
    server.chunks(step).for_each(|piece| session.handle_server(piece, now));
    session.handle_server_end(ServerEnd::Closed, now);
    session.poll_client(&mut received, now);
    check_records(session, now);
    assert_eq!(host.held(), 0);
    forwarded.resize(forwarded.len().max(PREFACE.len()), 0);
    (forwarded, received)
}

/// Joins the payloads of all DATA frames.
fn bodies(mut wire: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    while !wire.is_empty() {
        let (head, rest) = wire.split_at(9);
        let (payload, rest) =
            rest.split_at(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize);
        body.extend(payload.iter().filter(|_| head[3] == DATA));
        wire = rest;
    }
    body
}

fn messages(mut body: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let [_, length @ ..] = body.split_off(..5)? else { return None };
        Some(body.split_off(..u32::from_be_bytes(length.try_into().ok()?) as usize).unwrap())
    })
}

fn headers(headers: &[(&str, &str)], flags: u8) -> Vec<u8> {
    let string = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let block =
        headers.iter().flat_map(|(name, value)| [vec![0], string(name), string(value)].concat());
    frame(HEADERS, END_HEADERS | flags, &Vec::from_iter(block))
}

fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
}

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
