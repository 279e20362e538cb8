//! Compares the lenient tokenizer, the strict prefix check and the escapes with `serde_json`.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::cut;
use crate::wire::json::{JsonError, Token, Tokenizer};
use crate::wire::strict::JsonPrefix;
use crate::wire::{escape, value};

pub fn json(data: &[u8]) {
    let (step, input) = cut(data);
    let whole = tokens(input, usize::MAX);
    assert_eq!(whole, tokens(input, step));

    let mut prefix = JsonPrefix::default();
    let pushed = input.chunks(step).try_for_each(|piece| prefix.push(piece));
    if pushed != Err(JsonError::TooDeep) {
        let is_valid = pushed.is_ok() && prefix.is_complete();
        assert_eq!(is_valid, serde_json::from_slice::<IgnoredAny>(input).is_ok());
        assert!(whole.is_ok() || !is_valid);
    }

    let ours = value::parse(input);
    if let Ok(theirs) = serde_json::from_slice::<Value>(input) {
        let ours = ours.unwrap();
        assert!(ours.repeats_a_key || ours.value == theirs);
    }
    if let Ok(text) = str::from_utf8(input) {
        let mut quoted = vec![b'"'];
        escape::escape(input, &mut quoted);
        quoted.push(b'"');
        assert_eq!(serde_json::from_slice::<String>(&quoted).unwrap(), text);
    }
}

fn tokens(json: &[u8], step: usize) -> Result<Vec<Token>, JsonError> {
    let mut tokenizer = Tokenizer::default();
    let mut tokens = Vec::new();
    for end in (0..json.len()).step_by(step).chain([json.len()]) {
        while let Some(token) = tokenizer.next(&json[..end], end == json.len())? {
            tokens.push(token);
        }
    }
    Ok(tokens)
}
