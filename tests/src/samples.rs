//! The samples in `fixtures/detection`, which are model-written and model-labelled. The tests and
//! the evaluation both read them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fastrand::Rng;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{chat, fake};

/// A secret as it is written in a file, a command or a sentence.
pub struct SecretForm {
    pub template: String,
    pub text: String,
    /// A private key has one part for each line.
    parts: Vec<String>,
}

/// A number that is no card, though one in ten of its kind passes Luhn.
#[derive(Deserialize)]
pub struct Lookalike {
    pub kind: String,
    pub text: String,
}

/// The offsets of the disguised value are in code points.
#[derive(Deserialize)]
pub struct Disguise {
    pub disguise: String,
    pub kind: String,
    pub text: String,
    start: usize,
    end: usize,
}

/// Fills the slot of each form with a new secret.
pub fn secret_forms(rng: &mut Rng) -> Vec<SecretForm> {
    #[derive(Deserialize)]
    struct Row {
        template: String,
    }
    let slot = regex::Regex::new(r"\{(\w+)\}").unwrap();
    let fill = |Row { template }| {
        let found = slot.captures(&template).expect("a form has a slot");
        let (secret, parts) = match found[1].strip_prefix("pem") {
            Some(wrapping) => private_key(rng, wrapping),
            None => {
                let secret = secret(rng, &found[1]);
                (secret.clone(), vec![secret])
            }
        };
        SecretForm { text: template.replace(&found[0], &secret), template, parts }
    };
    rows(include_str!("../fixtures/detection/secret-forms.jsonl")).into_iter().map(fill).collect()
}

pub fn lookalikes() -> Vec<Lookalike> {
    rows(include_str!("../fixtures/detection/number-lookalikes.jsonl"))
}

pub fn disguises() -> Vec<Disguise> {
    rows(include_str!("../fixtures/detection/disguises.jsonl"))
}

impl SecretForm {
    /// Six characters of the secret in a row count as a leak.
    pub fn leaks_in(&self, received: &str) -> bool {
        let mut stretches = self.parts.iter().flat_map(|part| part.as_bytes().windows(6));
        stretches.any(|stretch| received.contains(str::from_utf8(stretch).unwrap()))
    }
}

impl Disguise {
    /// Tells whether every letter and digit of the value is masked, and nothing around it.
    pub fn is_hidden_in(&self, received: &str) -> bool {
        let before = String::from_iter(self.text.chars().take(self.start));
        let after = String::from_iter(self.text.chars().skip(self.end));
        let value = received.strip_prefix(&before).and_then(|rest| rest.strip_suffix(&after));
        value.is_some_and(|value| !value.replace("[REDACTED]", "").contains(char::is_alphanumeric))
    }
}

fn rows<T: DeserializeOwned>(lines: &str) -> Vec<T> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn secret(rng: &mut Rng, slot: &str) -> String {
    let mut random = |alphabet: &str, length| fake::random(rng, alphabet, length);
    match slot {
        "pw" => random(fake::ALNUM, 14),
        "pwenc" => format!("{}%40{}%21", random(fake::ALNUM, 6), random(fake::ALNUM, 6)),
        "human" => format!("Winter{}{}", random("123456789", 4), random("!#", 1)),
        "tok" => random(fake::ALNUM, 40),
        "hex32" => random(fake::HEX, 32),
        "hex64" => random(fake::HEX, 64),
        "aws" => random(fake::BASE64, 40),
        "b64" => BASE64_STANDARD.encode(format!("app:{}", random(fake::ALNUM, 14))),
        "ghp" => format!("ghp_{}", random(fake::ALNUM, 36)),
        "sk" => format!("sk-{}", random(fake::ALNUM, 48)),
        "jwt" => [33, 60, 40].map(|length| format!("eyJ{}", random(fake::ALNUM, length))).join("."),
        _ => panic!("no slot is called {slot}"),
    }
}

/// Returns the key in its wrapping, and the parts of it that are secret.
fn private_key(rng: &mut Rng, wrapping: &str) -> (String, Vec<String>) {
    let body = chat::pieces(&fake::random(rng, fake::BASE64, 6 * 64 + 24), 64).join("\n");
    let armour = |word| format!("{0}{word} PRIVATE KEY{0}", "-".repeat(5));
    let key = [armour("BEGIN"), body.clone(), armour("END")].join("\n");
    let wrapped = match wrapping {
        "" => key,
        "json" => key.replace('\n', r"\n"),
        "json2" => key.replace('\n', r"\\n"),
        "slash" => key.replace('\n', r"\n").replace('/', r"\/"),
        "yaml" => key.replace('\n', "\n    "),
        "line" => key.replace('\n', " "),
        "quote" => key.replace('\n', "\n> "),
        "b64" => {
            let encoded = BASE64_STANDARD.encode(key);
            return (encoded.clone(), vec![encoded]);
        }
        _ => panic!("no wrapping is called {wrapping}"),
    };
    (wrapped, body.lines().map(str::to_owned).collect())
}
