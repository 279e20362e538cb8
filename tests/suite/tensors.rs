//! KServe's `/infer`, with its data in the JSON or as binary after it.

use std::sync::Arc;

use guard_engine::Host;
use guard_tests::memory::{Link, policy};
use guard_tests::script::Script;
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, http};
use serde_json::{Value, json};

const ROUTE: &str = "/v2/models/m/infer";
const HEADER: &str = "inference-header-content-length";

/// A tensor has a name, a datatype, a number of elements and their bytes.
type Tensor = (&'static str, &'static str, usize, Vec<u8>);

fn strings(name: &'static str, texts: &[&str]) -> Tensor {
    let element = |text: &&str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    (name, "BYTES", texts.len(), texts.iter().flat_map(element).collect())
}

fn numbers(name: &'static str, datatype: &'static str, values: &[u32]) -> Tensor {
    (name, datatype, values.len(), values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

/// Returns the length of the JSON, and the whole body.
fn binary(key: &str, tensors: &[Tensor]) -> (String, Vec<u8>) {
    let describe = |(name, datatype, count, bytes): &Tensor| json!({"name": name, "datatype": datatype, "shape": [count], "parameters": {"binary_data_size": bytes.len()}});
    let json = json!({key: Vec::from_iter(tensors.iter().map(describe))}).to_string();
    let data = tensors.iter().flat_map(|(.., bytes)| bytes.clone());
    (json.len().to_string(), json.bytes().chain(data).collect())
}

fn wire((length, body): &(String, Vec<u8>)) -> Vec<u8> {
    http::reply(200, &format!("application/octet-stream\r\n{HEADER}: {length}"), body)
}

fn parts(message: http::Message) -> (String, Vec<u8>) {
    (message.header(HEADER).unwrap_or_default().to_owned(), message.body)
}

#[test]
fn binary_tensors_are_masked_at_every_cut_and_keep_their_sizes_true() {
    let reply = |text: &str, ids: &[u32]| {
        // The first length is that of a space, so it could pass for the end of the JSON.
        let texts = strings("text_output", &[&"a".repeat(32), text, ""]);
        let safe =
            [numbers("embedding", "FP32", &[5, 6]), numbers("sequence_length", "INT32", &[3])];
        let token_echoes = [numbers("output_ids", "INT32", ids), numbers("new", "FP32", ids)];
        binary("outputs", &[&[texts], &token_echoes[..], &safe].concat())
    };
    let secret = reply(&format!("Say {CANARY}."), &[7, 8]);
    let clean = reply("Say so.", &[7, 8]);
    let checked = format!("release.contract = 'buffer'\n{MASK_CANARY}");
    for step in [1, 7, usize::MAX] {
        let received = |source: &str, sent| {
            let mut link = Link::asked(&policy(source), &http::post(ROUTE, "{}"));
            parts(link.server_trickles(&wire(sent), step).reply())
        };
        for source in [MASK_CANARY, &checked] {
            assert_eq!(received(source, &secret), reply("Say [REDACTED].", &[]));
            assert_eq!(received(source, &clean), clean);
        }
        assert_eq!(received(CHECK_OFF, &secret), secret);
    }
}

#[test]
fn tensors_in_json_keep_their_shapes_true() {
    let reply = |text: &str, ids: &[u32]| {
        let shape = if ids.is_empty() { json!([0]) } else { json!([1, ids.len()]) };
        json!({"outputs": [
            {"name": "output", "shape": [1, text.len()], "datatype": "BYTES", "data": text.as_bytes()},
            {"data": [text], "name": "text_output", "shape": [1], "datatype": "BYTES"},
            {"name": "output_ids", "shape": shape, "datatype": "INT32", "data": ids},
        ]})
    };
    let received = |source, sent: &Value| {
        let mut link = Link::asked(&policy(source), &http::post(ROUTE, "{}"));
        link.server_sends(http::reply(200, "application/json", sent.to_string())).reply().json()
    };
    let secret = reply(&format!("é {CANARY}"), &[7, 8]);
    let clean = reply("é", &[7, 8]);
    assert_eq!(received(MASK_CANARY, &secret), reply("é [REDACTED]", &[]));
    assert_eq!((received(MASK_CANARY, &clean), received(CHECK_OFF, &secret)), (clean, secret));
}

#[test]
fn sizes_that_do_not_add_up_are_refused_by_name() {
    let (length, body) = binary("outputs", &[strings("text_output", &[CANARY])]);
    let mut long_element = body.clone();
    long_element[length.parse::<usize>().unwrap()] += 1;
    for body in [body[..body.len() - 1].to_vec(), [&body[..], b"more"].concat(), long_element] {
        let mut link = Link::asked(&policy(""), &http::post(ROUTE, "{}"));
        let reply = link.server_sends(wire(&(length.clone(), body))).reply();
        assert_eq!(reply.status(), 502);
        assert!(reply.json()["error"].as_str().unwrap().contains("binary tensors"));
    }
}

#[test]
fn a_request_in_binary_is_masked_and_checked() {
    let request = |text: &str| {
        let (name, datatype, count, mut image) = strings("image", &[&format!("? {CANARY}")]);
        image[4] = 0xff;
        let texts = ["text_input", "PROMPT", "image_prompt"].map(|name| strings(name, &[text]));
        binary("inputs", &[&texts[..], &[(name, datatype, count, image)]].concat())
    };
    let post = |(length, body): &(String, Vec<u8>)| {
        http::post_with(ROUTE, &format!("{HEADER}: {length}\r\n"), body)
    };
    let rule = format!("{MASK_CANARY}on = 'request'");
    let sent =
        |source: &str, request| parts(Link::asked(&policy(source), &post(request)).request());
    let secret = request(CANARY);
    let clean = request("Hello");
    assert_eq!(sent(&rule, &secret), request("[REDACTED]"));
    assert_eq!((sent(&rule, &clean), sent(CHECK_OFF, &secret)), (clean.clone(), secret.clone()));
    let ids = post(&binary("inputs", &[numbers("input_ids", "INT32", &[7, 8])]));
    assert_eq!(Link::asked(&policy(&rule), &ids).reply().status(), 422);

    for (prompt, answer, status) in
        [("BAD", "Fine", 422), ("Fine", "BAD", 422), ("Fine", "Fine", 200)]
    {
        let check = Script::new(1);
        let host = Host::new(policy("check = [{ name = 'a' }]")).with_check("a", check.clone());
        let mut link = Link::to(&Arc::new(host));
        let reply = binary("outputs", &[strings("text_output", &[answer])]);
        link.client_sends(post(&request(prompt))).server_sends(wire(&reply));
        check.judge();
        assert_eq!(link.wake().reply().status(), status, "{prompt} {answer}");
        assert!(status != 200 || parts(link.reply()) == reply);
    }
}
