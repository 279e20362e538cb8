//! A tool call, and what the operator will say to it.

use fastrand::Rng;

use super::text::{CANARY, Kind, NEW_NUMBER, NEW_WORD, Text};

/// The schema of every tool, in the request and in the policy.
pub(super) const SCHEMA: &str =
    r#"{"type":"object","required":["amount"],"properties":{"amount":{"type":"integer"}}}"#;

/// No policy restricts this tool.
pub(super) const LOOKUP: &str = "lookup";
/// `[tools]` may deny this tool, or ask for approval.
pub(super) const PAY: &str = "pay";
/// The tool rail refuses this tool.
pub(super) const WIPE: &str = "wipe";
pub(super) const TOOLS: [&str; 3] = [LOOKUP, PAY, WIPE];

pub(super) struct Call {
    /// It also stands in the arguments, so that a hold can be traced to its call.
    pub(super) id: String,
    pub(super) tool: &'static str,
    pub(super) arguments: Text,
    pub(super) fits_schema: bool,
    pub(super) decision: Decision,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decision {
    Approve,
    Deny,
    Silence,
}

impl Call {
    pub(super) fn new(rng: &mut Rng, id: String, is_clean: bool) -> Self {
        use Decision::*;
        let fits_schema = rng.u8(..8) > 0;
        let amount = if fits_schema { "5" } else { "\"five\"" };
        let mut arguments = Text::default();
        arguments.push(Kind::Clean, &format!(r#"{{"id":"{id}","amount":{amount}"#));
        for key in &["a", "b", "c"][..rng.usize(1..=3)] {
            arguments.push(Kind::Clean, &format!(r#", "{key}": "#));
            if rng.u8(..3) > 0 {
                push_string(&mut arguments, rng, is_clean);
            } else {
                push_number(&mut arguments, rng, is_clean);
            }
        }
        arguments.push(Kind::Clean, "}");
        Self {
            id,
            tool: rng.choice([PAY, PAY, PAY, PAY, LOOKUP, LOOKUP, WIPE]).unwrap(),
            arguments,
            fits_schema,
            decision: rng.choice([Approve, Approve, Approve, Deny, Silence]).unwrap(),
        }
    }
}

/// Its escapes read differently as JSON and as plain text.
fn push_string(arguments: &mut Text, rng: &mut Rng, is_clean: bool) {
    arguments.push(Kind::Clean, rng.choice([r#"""#, r#""to "#, r#""a\n"#, r#""\""#]).unwrap());
    match rng.u8(..8) {
        0 if !is_clean => arguments.push(Kind::Canary, &escape_first_letter(CANARY)),
        1 if !is_clean => arguments.push(Kind::NewSecret, &escape_first_letter(NEW_WORD)),
        2 | 3 if !is_clean => arguments.push(Kind::NewSecret, NEW_WORD),
        _ => arguments.push_value(rng, is_clean),
    }
    arguments.push(Kind::Clean, rng.choice([r#"""#, r#" ok""#, r#"\"""#]).unwrap());
}

fn push_number(arguments: &mut Text, rng: &mut Rng, is_clean: bool) {
    match rng.u8(..if is_clean { 2 } else { 6 }) {
        0 => arguments.push_number(Kind::Clean, "0.4012888888881881"),
        1 => arguments.push_number(Kind::Clean, "4111111111111112"),
        2 => arguments.push_number(Kind::Card, "4111111111111111"),
        _ => arguments.push_number(Kind::NewSecret, NEW_NUMBER),
    }
}

fn escape_first_letter(word: &str) -> String {
    format!("\\u{:04x}{}", word.as_bytes()[0], &word[1..])
}
