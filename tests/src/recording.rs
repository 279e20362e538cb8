//! Exchanges with a real server, as `cargo xtask servers --record` stores them.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::http::Message;
use crate::oracle::{Readings, Vocabulary};

/// The model is made to say this published test number.
pub const CARD: &str = "4111 1111 1111 1111";

/// Each server has one recording, which is JSON compressed with zstd.
#[derive(Deserialize, Serialize)]
pub struct Recording {
    /// The vocabulary has only the tokens whose ids occur.
    pub vocabulary: Vocabulary,
    pub exchanges: Vec<Exchange>,
}

/// An unguarded call in which the model says [`CARD`].
#[derive(Deserialize, Serialize)]
pub struct Exchange {
    pub name: String,
    pub outcome: Outcome,
    request: Wire,
    reply: Wire,
}

/// What the default policy must make of a reply that has the card.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Masked,
    /// Only the prompt's ids spell the card, and those are emptied.
    Emptied,
    /// The reply has ids and no text.
    Refused,
    /// The reply has the caller's text as ids, which stay.
    Kept,
}

/// The bytes of a message, as text where they can be.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Wire {
    Text(String),
    Base64(String),
}

impl Recording {
    pub fn new(exchanges: Vec<Exchange>, whole: &Vocabulary) -> Self {
        let ids =
            |exchange: &Exchange| Readings::of(&exchange.direct()).numbers.into_values().flatten();
        let used: BTreeSet<u64> = exchanges.iter().flat_map(ids).collect();
        let vocabulary = used.into_iter().filter_map(|id| Some((id, whole.get(&id)?.clone())));
        Self { vocabulary: vocabulary.collect(), exchanges }
    }

    pub fn load(server: &str) -> Result<Self> {
        Ok(serde_json::from_slice(&zstd::decode_all(File::open(path(server))?)?)?)
    }

    pub fn save(&self, server: &str) -> Result<()> {
        let json = serde_json::to_vec_pretty(self)?;
        Ok(std::fs::write(path(server), zstd::encode_all(&json[..], 19)?)?)
    }
}

impl Exchange {
    pub fn new(name: &str, outcome: Outcome, request: &[u8], reply: &[u8]) -> Self {
        Self {
            name: name.to_owned(),
            outcome,
            request: Wire::new(request),
            reply: Wire::new(reply),
        }
    }

    pub fn request(&self) -> Vec<u8> {
        self.request.bytes()
    }

    pub fn reply(&self) -> Vec<u8> {
        self.reply.bytes()
    }

    pub fn direct(&self) -> Message {
        Message::parse(&self.reply()).unwrap_or_default()
    }
}

impl Outcome {
    /// Says what is wrong with a guarded reply, if anything.
    pub fn fault(self, reply: &Message, vocabulary: &Vocabulary) -> Option<String> {
        let readings = Readings::of(reply);
        let leaks = readings.find(CARD, vocabulary);
        let has_mask = readings.strings.values().any(|text| text.contains("[REDACTED]"));
        // A stream's head may have left before its ids turned out to be all that it has.
        let is_refused = reply.text().contains("token ids alone");
        // Clients hang up at this event, without waiting for the body's end.
        let is_whole = reply.is_complete || reply.body.ends_with(b"[DONE]\n\n");
        let is_right = match self {
            Self::Masked => leaks.is_empty() && has_mask && is_whole,
            Self::Emptied => leaks.is_empty() && !is_refused && is_whole,
            Self::Refused => leaks.is_empty() && is_refused,
            Self::Kept => !leaks.is_empty() && is_whole,
        };
        (!is_right)
            .then(|| format!("not {self:?}; the card is at {leaks:?} in {:.600}", reply.text()))
    }
}

impl Wire {
    fn new(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.to_owned()),
            Err(_) => Self::Base64(BASE64_STANDARD.encode(bytes)),
        }
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Text(text) => text.clone().into_bytes(),
            Self::Base64(text) => BASE64_STANDARD.decode(text).unwrap(),
        }
    }
}

fn path(server: &str) -> PathBuf {
    format!("{}/fixtures/servers/{server}.json.zst", env!("CARGO_MANIFEST_DIR")).into()
}
