//! Reads a request's JSON as leniently as any server does.

use serde_json::Value;

use crate::dialect::packed::{is_label, is_payload};
use crate::wire::value::OVERRIDDEN;

/// Appends every string that is neither a label nor an encoded file.
pub(super) fn strings<'a>(value: &'a Value, out: &mut Vec<&'a str>) {
    strings_under("", value, out);
}

/// Words with hyphens between them look like a file too, so only the key can tell.
fn strings_under<'a>(key: &str, value: &'a Value, out: &mut Vec<&'a str>) {
    const LABELS: &str = "role type id call_id tool_call_id tool_use_id status detail media_type";
    const FILES: &str = "url data image images image_url image_data audio audio_url video_url \
                         file_data multimodal_data b64_json embedding signature encrypted_content";
    let is_among = |keys: &str| keys.split(' ').any(|known| known == key);
    match value {
        Value::String(text) if text.is_empty() => {}
        Value::String(text) if is_label(text.as_bytes()) && is_among(LABELS) => {}
        Value::String(text) if is_payload(text.as_bytes()) && is_among(FILES) => {}
        Value::String(text) => out.push(text),
        Value::Array(elements) => {
            // Files come in lists. Labels do not, and a list of them could spell a text.
            let key = if is_among(FILES) { key } else { "" };
            for element in elements {
                strings_under(key, element, out);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                strings_under(key, member, out);
            }
        }
        _ => {}
    }
}

/// Looks under every spelling and repeat of a key, since servers differ in which one they take.
pub(super) fn members<'a>(object: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    let members = object.as_object().into_iter().flatten();
    members.filter(move |(written, _)| is_key(written, key)).map(|(_, value)| value)
}

pub(in crate::dialect) fn is_key(written: &str, key: &str) -> bool {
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

/// The value at a path of keys with dots between them, unless it is null.
pub(super) fn at_path<'a>(object: &'a Value, path: &'a str) -> Option<&'a Value> {
    let value = path.split('.').try_fold(object, |value, key| members(value, key).next());
    value.filter(|value| !value.is_null())
}
