//! A message as the body that KServe's HTTP protocol would have: JSON, and then binary tensors.

use bytes::Bytes;
use serde_json::{Deserializer, Value, json};

use super::{KserveMessage, MessageKind, ProtobufError};

impl KserveMessage {
    pub(crate) fn to_document(&self) -> Result<Vec<u8>, ProtobufError> {
        let binaries = self.binaries()?;
        let tensors = self.inference.tensors.iter().zip(&binaries).map(|(tensor, binary)| {
            json!({
                "name": tensor.name,
                "datatype": binary.datatype,
                "shape": tensor.shape,
                "parameters": {"binary_data_size": binary.data.len()},
            })
        });
        let mut json = self.labels();
        json[self.tensors_key()] = tensors.collect();
        let mut document = json.to_string().into_bytes();
        for binary in &binaries {
            document.extend_from_slice(&binary.data);
        }
        Ok(document)
    }

    /// Takes on the changes that an exchange has made to its document.
    pub(crate) fn follow_document(&mut self, document: Bytes) -> Result<(), ProtobufError> {
        let mut values = Deserializer::from_slice(&document).into_iter::<Value>();
        let json = values.next().and_then(Result::ok).ok_or(ProtobufError::Malformed)?;
        let mut rest = document.slice(values.byte_offset()..);
        let mut edits = Vec::new();
        let tensors = json[self.tensors_key()].as_array().into_iter().flatten();
        for (tensor, before) in tensors.zip(self.binaries()?) {
            let size = tensor["parameters"]["binary_data_size"].as_u64().map(|size| size as usize);
            let size = size.filter(|&size| size <= rest.len()).ok_or(ProtobufError::Contents)?;
            let name = tensor["name"].as_str().unwrap_or_default().to_owned();
            edits.push((name, Some(rest.split_to(size)).filter(|data| *data != before.data)));
        }
        self.follow_tensors(edits)?;
        self.follow_labels(&json)
    }

    fn tensors_key(&self) -> &'static str {
        if self.kind == MessageKind::Request { "inputs" } else { "outputs" }
    }
}
