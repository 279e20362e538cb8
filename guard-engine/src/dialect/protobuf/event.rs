//! A stream's reply as one line of JSON, which the dialect `kserve_grpc` reads.
//!
//! Each tensor is a list under its name, so that a text goes on from event to event in whatever
//! order the tensors come.

use std::io::Write;

use bytes::Bytes;
use serde_json::{Map, Value};

use super::tensors::{Binary, join_strings, split_strings};
use super::{KserveMessage, ProtobufError};
use crate::dialect::children::{Child, children};
use crate::dialect::field::{Encoding, number};
use crate::dialect::tensors::is_vector;
use crate::wire::escape::escape;

impl KserveMessage {
    /// An exchange may drop events, so each has the `number` by which its message is found again.
    pub(crate) fn to_event(&self, number: u64) -> Result<Vec<u8>, ProtobufError> {
        let mut event = format!(r#"{{"grpc_message":{number},"tensors":{{"#).into_bytes();
        for (tensor, binary) in self.inference.tensors.iter().zip(self.binaries()?) {
            write_string(tensor.name.as_bytes(), &mut event);
            event.push(b':');
            write_list(&tensor.name, &binary, &mut event)?;
            event.push(b',');
        }
        event.pop_if(|last| *last == b',');
        event.extend_from_slice(b"},");
        event.extend_from_slice(&self.labels().to_string().as_bytes()[1..]);
        event.push(b'\n');
        Ok(event)
    }

    pub(crate) fn number_of(event: &[u8]) -> Option<u64> {
        number(&event[children(event, 0).next()?.value])
    }

    /// Takes on the changes that an exchange has made to its event.
    pub(crate) fn follow_event(&mut self, event: &[u8]) -> Result<(), ProtobufError> {
        let mut labels = Map::new();
        let mut edits = Vec::new();
        for Child { key, value } in children(event, 0) {
            if key != "tensors" {
                let label = serde_json::from_slice(&event[value]);
                labels.insert(key, label.map_err(|_| ProtobufError::Malformed)?);
                continue;
            }
            let before = self.inference.tensors.iter().zip(self.binaries()?);
            for (child, (tensor, binary)) in children(event, value.start).zip(before) {
                let mut unchanged = Vec::new();
                write_list(&tensor.name, &binary, &mut unchanged)?;
                let list = &event[child.value];
                let data = (list != unchanged).then(|| read_list(list, &binary)).transpose()?;
                edits.push((child.key, data));
            }
        }
        self.follow_tensors(edits)?;
        self.follow_labels(&Value::Object(labels))
    }
}

/// A list of numbers is kept or emptied as a whole, so only token ids need their true values.
fn write_list(name: &str, binary: &Binary, out: &mut Vec<u8>) -> Result<(), ProtobufError> {
    let Binary { datatype, data } = binary;
    let bits = datatype.trim_start_matches(char::is_alphabetic).parse::<usize>().unwrap_or(8);
    let numbers = data.chunks((bits / 8).clamp(1, 8));
    out.push(b'[');
    if datatype == "BYTES" {
        for string in split_strings(data.clone())? {
            write_string(&string, out);
            out.push(b',');
        }
    } else if datatype == "BOOL" || is_vector(name) {
        // Neither can spell a text.
    } else if datatype.starts_with("FP") || datatype == "BF16" {
        out.extend_from_slice(&b"0.5,".repeat(numbers.len().min(MAX_FRACTIONS)));
    } else {
        for bytes in numbers {
            let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
            let _cannot_fail = write!(out, "{value},");
        }
    }
    out.pop_if(|last| *last == b',');
    out.push(b']');
    Ok(())
}

/// Gives the data of a list that has been changed. Strings stay as many as the shape says.
fn read_list(list: &[u8], before: &Binary) -> Result<Bytes, ProtobufError> {
    if before.datatype != "BYTES" {
        return Ok(Bytes::new());
    }
    let string = |child: Child| {
        let content = list.get(child.value.start + 1..child.value.end - 1).unwrap_or_default();
        Encoding::Escaped.decode(content, &mut Vec::new()).to_vec()
    };
    let mut strings = Vec::from_iter(children(list, 0).map(string));
    strings.resize(split_strings(before.data.clone())?.len(), Vec::new());
    Ok(join_strings(&strings))
}

fn write_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    escape(text, out);
    out.push(b'"');
}

const MAX_FRACTIONS: usize = 1024;
