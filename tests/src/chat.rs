//! Events of OpenAI's chat format.

use serde_json::{Value, json};

use crate::http;

pub const DONE: &str = "data: [DONE]\n\n";

pub fn chunk(choice: Value) -> String {
    let chunk = json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]});
    http::event(chunk)
}

pub fn token(text: &str) -> String {
    token_of(0, text)
}

pub fn token_of(index: usize, text: &str) -> String {
    chunk(json!({"index": index, "delta": {"content": text}, "finish_reason": null}))
}

pub fn finish(index: usize) -> String {
    chunk(json!({"index": index, "delta": {}, "finish_reason": "stop"}))
}

pub fn usage() -> String {
    http::event(json!({"id": "chatcmpl-1", "choices": [], "usage": {"total_tokens": 7}}))
}

/// Returns a whole stream, with one item for each event.
pub fn stream<S: AsRef<str>>(tokens: impl IntoIterator<Item = S>) -> Vec<String> {
    let tokens = tokens.into_iter().map(|text| token(text.as_ref()));
    tokens.chain([finish(0), usage(), DONE.to_owned()]).collect()
}

/// Cuts `text` into pieces of `size` characters.
pub fn pieces(text: &str, size: usize) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(size).map(|piece| piece.iter().collect()).collect()
}
