//! Compressed bodies, large ones, and those that hold no generated text.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};
use guard_tests::client::Peer;
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::memory::{Link, policy, relay};
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, chat, fake, http};
use serde_json::json;

/// Compresses `bytes` in each `Content-Encoding`. Deflate comes with and without zlib's header.
fn compressed(bytes: &[u8]) -> [(&'static str, Vec<u8>); 4] {
    let mut gzip = Vec::new();
    let mut zlib = Vec::new();
    let mut raw = Vec::new();
    GzEncoder::new(&mut gzip, Compression::fast()).write_all(bytes).unwrap();
    ZlibEncoder::new(&mut zlib, Compression::fast()).write_all(bytes).unwrap();
    DeflateEncoder::new(&mut raw, Compression::fast()).write_all(bytes).unwrap();
    let zstd = zstd::encode_all(bytes, 1).unwrap();
    [("gzip", gzip), ("deflate", zlib), ("deflate", raw), ("zstd", zstd)]
}

fn encoded_reply(coding: &str, body: &[u8], chunk_size: usize) -> Vec<u8> {
    http::chunked(
        &format!("text/event-stream\r\nContent-Encoding: {coding}"),
        body.chunks(chunk_size),
    )
}

#[test]
fn compression_is_not_asked_for_and_is_undone_if_it_comes() {
    let body = chat::stream(chat::pieces(&format!("say {CANARY} now"), 3)).concat();
    for (coding, bytes) in compressed(body.as_bytes()) {
        for size in [1, 50, usize::MAX] {
            let wire = encoded_reply(coding, &bytes, size);
            let request = http::post_with("/v1/completions", "Accept-Encoding: gzip, br\r\n", "{}");
            let mut link = Link::asked(&policy(MASK_CANARY), &request);
            assert_eq!(link.request().header("accept-encoding"), Some("identity"));
            let reply = link.server_sends(&wire).reply();
            assert_eq!(reply.content(), "say [REDACTED] now", "{coding}");
            assert!(reply.is_complete && reply.header("content-encoding").is_none());
            assert_eq!(relay(&policy(CHECK_OFF), &wire).text(), body);
        }
        let cut_short = encoded_reply(coding, &bytes[..bytes.len() - 3], 50);
        let reply = relay(&policy(""), &cut_short);
        assert!(reply.text().contains("Content-Encoding is unknown or damaged"), "{coding}");
    }
    assert_eq!(relay(&policy(""), &encoded_reply("br", b"x", 1)).status(), 502);
}

#[test]
fn compressed_requests_are_read_too() {
    let rule = format!("{MASK_CANARY}on = 'request'");
    for (coding, bytes) in compressed(json!({"input": CANARY}).to_string().as_bytes()) {
        let header = format!("Content-Encoding: {coding}\r\n");
        let request = http::post_with("/v1/responses", &header, bytes);
        let at_server = Link::asked(&policy(&rule), &request).request();
        assert_eq!(at_server.json()["input"], "[REDACTED]");
        assert_eq!(at_server.header("content-encoding"), None);
        assert_eq!(Link::asked(&policy(CHECK_OFF), &request).request().json()["input"], CANARY);
    }
}

#[test]
fn limits_count_what_a_body_expands_to() {
    let policy = policy("[limits]\nrequest_bytes = '100KB'\nresponse_bytes = '100KB'");
    for (coding, bytes) in compressed(&vec![b'a'; 5_000_000]) {
        assert!(bytes.len() < 100_000);
        let header = format!("Content-Encoding: {coding}\r\n");
        let link = Link::asked(&policy, &http::post_with("/", &header, &bytes));
        assert!(link.reply().status() == 413 && link.at_server.is_empty());
        let reply = relay(&policy, &encoded_reply(coding, &bytes, usize::MAX));
        assert!(reply.text().contains("limits.response_bytes"), "{coding}");
    }
}

#[test]
fn what_is_not_generated_text_passes_unchanged() {
    // Each holds digits that pass for a card, or base64 that passes for a key.
    let rng = &mut fastrand::Rng::with_seed(3);
    let card = fake::card(rng, "4", 16);
    let base64 = format!("{}+AIza{}", "A".repeat(300), fake::random(rng, fake::ALNUM, 99));
    let get = |path: &str| format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").into_bytes();
    for (request, content_type, body) in [
        (get("/metrics"), "text/plain; version=0.0.4", format!("bytes_total {card}\n")),
        (get("/health"), "application/json", format!(r#"{{"uptime":{card}}}"#)),
        (get("/api/tags"), "application/json", format!(r#"{{"models":[{{"size":{card}}}]}}"#)),
        (get("/v1/models"), "application/json", json!({"data": [{"id": card}]}).to_string()),
        (http::post("/v1/audio/speech", "{}"), "audio/wav", format!("RIFF {card} ")),
        (
            http::post("/v1/images", "{}"),
            "application/json",
            json!({"data": [{"b64_json": base64}]}).to_string(),
        ),
        (
            http::post("/v1/embeddings", "{}"),
            "application/json",
            json!({"data": [{"embedding": base64}]}).to_string(),
        ),
        (http::chat_request(), "application/json", format!(r#"{{"choices":[],"created":{card}}}"#)),
    ] {
        let mut link = Link::asked(&policy(""), &request);
        assert_eq!(link.server_sends(http::reply(200, content_type, &body)).reply().text(), body);
    }
    for text in [card, base64] {
        let wire = http::reply(200, "application/json", json!({"content": text}).to_string());
        assert!(relay(&policy(""), &wire).text().contains("[REDACTED]"));
    }
}

#[test]
fn fifty_megabytes_of_embeddings_are_ordinary() {
    let vector = format!(r#"{{"embedding":[{}0]}},"#, "-0.4111111111111111,".repeat(1000));
    let body = format!(r#"{{"object":"list","data":[{}{{}}]}}"#, vector.repeat(2500));
    assert!(body.len() > 50_000_000);
    let server = Upstream::replying(http::reply(200, "application/json", &body));
    on_both_drivers(|driver| {
        let guard = Guard::proxy(driver, "", server.address);
        let reply = Peer::ask(guard.address(), &http::post("/v1/embeddings", "{}"));
        assert!(reply.is_complete && reply.body == body.as_bytes());
    });
}

#[test]
fn an_upload_streams_through_and_each_route_has_its_own_limits() {
    let policy = policy(
        "[limits]\nrequest_bytes = 1000\n[[limits.route]]\npath = '/v1/audio/*'\nrequest_bytes = 5000",
    );
    let upload = http::post("/api/blobs/sha256:1", vec![7; 3_000_000]);
    let mut link = Link::asked(&policy, &upload[..100_000]);
    assert!(link.request().body.len() > 99_000, "the upload is buffered");
    assert!(link.client_sends(&upload[100_000..]).request().is_complete);

    for (path, size, is_allowed) in [
        ("/v1/%61udio/transcriptions", 5000, true),
        ("/v1/audio/transcriptions", 5001, false),
        ("/v1/completions", 1001, false),
        ("/api/blobs/../generate", 1001, false),
    ] {
        let link = Link::asked(&policy, &http::post(path, vec![b'a'; size]));
        assert_eq!(link.at_client.starts_with(b"HTTP/1.1 413"), !is_allowed, "{path}");
        assert_eq!(link.at_server.is_empty(), !is_allowed, "{path}");
    }
}

#[test]
fn a_reply_in_utf_16_is_refused_where_a_rule_could_miss_something() {
    let wide = Vec::from_iter(CANARY.encode_utf16().flat_map(u16::to_le_bytes));
    let wire = http::reply(200, "text/plain; charset=UTF-16LE", &wide);
    let refused = relay(&policy(MASK_CANARY), &wire);
    assert!(refused.status() == 502 && refused.text().contains("UTF-16"));
    assert_eq!(relay(&policy(CHECK_OFF), &wire).body, wide);
    let narrow = http::reply(200, "text/plain; charset=utf-8", "Well.");
    assert_eq!(relay(&policy(MASK_CANARY), &narrow).text(), "Well.");
}
