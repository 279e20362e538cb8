//! Looks for a secret in a reply as a determined client would, knowing no field's name.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::http::Message;

/// Maps each token id to its text.
pub type Vocabulary = BTreeMap<u64, String>;

/// Everything that a reply has, joined by path.
#[derive(Debug, Default)]
pub struct Readings {
    pub strings: BTreeMap<String, String>,
    pub numbers: BTreeMap<String, Vec<u64>>,
}

impl Readings {
    pub fn of(reply: &Message) -> Self {
        let mut readings = Self::default();
        let (values, rest) = json_values(reply);
        for value in &values {
            readings.value(value, "");
        }
        if !rest.is_empty() {
            readings.binary(&rest, "body");
        }
        readings
    }

    /// Returns the paths at which the secret can be read, with or without what separates its
    /// letters.
    pub fn find(&self, secret: &str, vocabulary: &Vocabulary) -> Vec<&str> {
        let letters = |text: &str| text.replace(|letter: char| !letter.is_alphanumeric(), "");
        let secret = letters(secret);
        let has_secret = |text: &str| letters(text).contains(&secret);
        let spells_secret = |ids: &[u64]| {
            let tokens: String =
                ids.iter().filter_map(|id| Some(vocabulary.get(id)?.as_str())).collect();
            let bytes: String =
                ids.iter().filter_map(|&id| u8::try_from(id).ok()).map(char::from).collect();
            has_secret(&tokens) || has_secret(&bytes)
        };
        // A flat list may hold several ids for each token, or several bytes for each id.
        let at_any_stride = |ids: &[u64]| {
            let mut strides =
                (1..=MAX_STRIDE).flat_map(|step| (0..step).map(move |first| (first, step)));
            strides.any(|(first, step)| {
                spells_secret(&Vec::from_iter(ids.iter().copied().skip(first).step_by(step)))
            })
        };
        let in_strings =
            self.strings.iter().filter(|(_, text)| has_secret(text)).map(|(path, _)| path);
        let in_numbers =
            self.numbers.iter().filter(|(_, ids)| at_any_stride(ids)).map(|(path, _)| path);
        in_strings.chain(in_numbers).map(String::as_str).collect()
    }

    /// Whether this is `other`, less the token echoes that a contract still held at its first mask.
    pub fn is_same_but_for_token_echoes(&self, other: &Self) -> bool {
        let masked = |readings: &Self| {
            let strings = readings.strings.clone().into_iter();
            Vec::from_iter(strings.filter(|(_, text)| text.contains("[REDACTED]")))
        };
        let has_no_more = |(path, numbers): (&String, &Vec<u64>)| {
            numbers.len() <= other.numbers.get(path).map_or(0, Vec::len)
        };
        masked(self) == masked(other) && self.numbers.iter().all(has_no_more)
    }

    fn value(&mut self, value: &Value, path: &str) {
        match value {
            Value::String(text) => self.string(text, path),
            Value::Number(number) => {
                let whole =
                    number.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
                self.numbers.entry(path.into()).or_default().extend(whole.map(|id| id as u64));
            }
            Value::Array(elements) => {
                for (rank, element) in elements.iter().enumerate() {
                    self.value(element, &format!("{path}[]"));
                    // Alternatives and choices spell a text rank by rank.
                    if elements.len() <= MAX_STRIDE {
                        self.value(element, &format!("{path}[{rank}]"));
                    }
                }
            }
            Value::Object(members) => {
                for (rank, (key, member)) in members.iter().enumerate() {
                    self.string(key, &format!("{path} key {rank}"));
                    let is_name = key.starts_with(|letter: char| letter.is_ascii_lowercase());
                    let step = if is_name { key.clone() } else { rank.to_string() };
                    self.value(member, &format!("{path}.{step}"));
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }

    fn string(&mut self, text: &str, path: &str) {
        *self.strings.entry(path.into()).or_default() += text;
        let digits = text.split(|letter: char| !letter.is_ascii_digit());
        for number in digits.flat_map(str::parse::<u64>) {
            self.numbers.entry(format!("{path} digits")).or_default().push(number);
        }
        if let Ok(inner @ (Value::Array(_) | Value::Object(_))) = serde_json::from_str(text) {
            self.value(&inner, &format!("{path} json"));
        } else if let (Ok(bytes), 4..) = (BASE64_STANDARD.decode(text), text.len()) {
            self.binary(&bytes, &format!("{path} base64"));
        }
    }

    /// Reads bytes as text, and as 16-bit numbers at both alignments. Wider numbers hold those at a
    /// stride.
    fn binary(&mut self, bytes: &[u8], path: &str) {
        *self.strings.entry(path.into()).or_default() += &String::from_utf8_lossy(bytes);
        for offset in 0..2 {
            let pairs = bytes.get(offset..).unwrap_or_default().as_chunks().0;
            let ids = pairs.iter().map(|pair| u64::from(u16::from_le_bytes(*pair)));
            self.numbers.entry(format!("{path} at {offset}")).or_default().extend(ids);
        }
    }
}

/// Returns the JSON of each event or of the whole body, and the bytes that are not JSON.
pub fn json_values(reply: &Message) -> (Vec<Value>, Vec<u8>) {
    let mut values = Vec::new();
    let mut rest = Vec::new();
    for piece in events(reply).unwrap_or_else(|| vec![reply.body.clone()]) {
        let mut stream = serde_json::Deserializer::from_slice(&piece).into_iter();
        values.extend(stream.next().and_then(Result::<Value, _>::ok));
        rest.extend_from_slice(&piece[stream.byte_offset()..]);
    }
    (values, rest)
}

/// Returns the data of each event, if the reply is a stream.
pub fn events(reply: &Message) -> Option<Vec<Vec<u8>>> {
    let content_type = reply.header("content-type")?;
    let data = match content_type {
        _ if content_type.contains("event-stream") => reply.data(),
        _ if content_type.contains("ndjson") => reply.text().lines().map(str::to_owned).collect(),
        _ => return None,
    };
    Some(data.into_iter().filter(|data| data != "[DONE]").map(String::into_bytes).collect())
}

const MAX_STRIDE: usize = 4;
