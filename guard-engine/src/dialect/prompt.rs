//! Where a request keeps its prompt, in any dialect. Checks and flows both read it through this.

use serde_json::Value;

use super::walk::{is_label, is_payload};
use crate::wire::value::OVERRIDDEN;

/// The values under one of [`PROMPTS`]. Under `text`, an object is the Responses API's format.
pub(super) fn lists<'a>(request: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    members(request, key).filter(move |value| key != "text" || !value.is_object())
}

/// For an item of the Responses API, whose type stands for its role.
pub(super) fn implied_role(item: &Value) -> Option<&'static str> {
    let kind = item["type"].as_str()?;
    if kind.ends_with("_output") {
        return Some("tool");
    }
    (kind.ends_with("_call") || kind == "reasoning").then_some("assistant")
}

/// Appends every string that is neither a label nor an encoded file.
pub(crate) fn strings<'a>(value: &'a Value, out: &mut Vec<&'a str>) {
    strings_under("", value, out);
}

/// Words with hyphens between them look like a file too, so only the key can tell.
fn strings_under<'a>(key: &str, value: &'a Value, out: &mut Vec<&'a str>) {
    const LABELS: &str = "role type id call_id tool_call_id tool_use_id status detail media_type";
    const FILES: &str = "url data image images image_url image_data audio audio_url video_url \
                         file_data multimodal_data b64_json embedding signature encrypted_content";
    let is_among = |keys: &str| keys.split(' ').any(|own| own == key);
    match value {
        Value::String(text) if text.is_empty() => {}
        Value::String(text) if is_label(text.as_bytes()) && is_among(LABELS) => {}
        Value::String(text) if is_payload(text.as_bytes()) && is_among(FILES) => {}
        Value::String(text) => out.push(text),
        Value::Array(elements) => {
            // Files come in lists. Labels do not, and a list of them could spell a text.
            let key = if is_among(FILES) { key } else { "" };
            elements.iter().for_each(|own| strings_under(key, own, out))
        }
        Value::Object(members) => {
            members.iter().for_each(|(key, own)| strings_under(key, own, out))
        }
        _ => {}
    }
}

/// Under every spelling and repeat of a key, since servers differ in which one they take.
pub(super) fn members<'a>(object: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    let members = object.as_object().into_iter().flatten();
    members.filter(move |(own, _)| is_key(own, key)).map(|(_, value)| value)
}

pub(super) fn is_key(written: &str, key: &str) -> bool {
    let written = written.split(OVERRIDDEN).next().unwrap_or_default().chars();
    // Go's reader folds the long s and the Kelvin sign too.
    written.map(|c| if c == 'ſ' { 's' } else { c }).flat_map(char::to_lowercase).eq(key.chars())
}

/// A value that is no array stands for a list of one.
pub(super) fn elements(value: &Value) -> &[Value] {
    match value {
        Value::Array(elements) => elements,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

pub(super) const INSTRUCTIONS: [&str; 2] = ["system", "instructions"];
/// What else a server puts around the conversation.
pub(super) const FRAMES: [&str; 4] = ["template", "chat_template", "documents", "input_extra"];
pub(super) const PROMPTS: [&str; 10] = [
    "input_prefix",
    "input_suffix",
    "suffix",
    "text",
    "text_input",
    "inputs",
    "prompt",
    "input",
    "messages",
    "item",
];
