//! The protobuf messages of KServe's gRPC protocol, which Triton serves.
//!
//! A message is shown to its exchange as JSON: as a [document](KserveMessage::to_document) of
//! KServe's HTTP protocol, or as one [event](KserveMessage::to_event) of a stream. It then follows
//! whatever the exchange has changed. So gRPC has no rules or masking of its own.

mod document;
mod event;
mod labels;
mod schema;
mod tensors;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use self::schema::{Inference, Parameter, ParameterValue, RequestedOutput, StreamReply};

pub(crate) struct KserveMessage {
    kind: MessageKind,
    /// Only a stream's reply can have an error.
    error: String,
    inference: Inference,
    /// Only a request has these. They have been taken out of `inference`.
    requested: Vec<RequestedOutput>,
    /// The bytes that it came in no longer spell it.
    is_changed: bool,
    /// This estimates the memory that it takes.
    pub(crate) size: usize,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum MessageKind {
    Request,
    Reply,
    StreamReply,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum ProtobufError {
    #[error("it is not valid protobuf of KServe's protocol")]
    Malformed,
    #[error("its tensors do not match their contents")]
    Contents,
    #[error("it has over {MAX_FIELDS} tensors and parameters, or {MAX_ELEMENTS} values in lists")]
    TooManyFields,
    #[error("its id is longer than {MAX_ID} bytes")]
    LongId,
    #[error("masking has made two of its names equal")]
    Ambiguous,
}

impl KserveMessage {
    pub(crate) fn decode(kind: MessageKind, bytes: Bytes) -> Result<Self, ProtobufError> {
        let is_wrapped = kind == MessageKind::StreamReply;
        // These numbers lead to an inference, to its tensors and to their contents.
        let counts = &mut [0; 2];
        count_fields(&bytes, &[2, 5, 5][usize::from(!is_wrapped)..], counts)?;
        let length = bytes.len();
        let decoded = if is_wrapped {
            StreamReply::decode(bytes)
        } else {
            Inference::decode(bytes)
                .map(|inference| StreamReply { inference: Some(inference), error: String::new() })
        };
        let mut reply = decoded.map_err(|_| ProtobufError::Malformed)?;
        if let Some(inference) = reply.inference.as_mut().filter(|_| kind != MessageKind::Request) {
            inference.raw_inputs.clear();
        }
        let known_length = match &reply.inference {
            Some(inference) if !is_wrapped => inference.encoded_len(),
            _ => reply.encoded_len(),
        };
        let mut inference = reply.inference.unwrap_or_default();
        if inference.id.len() > MAX_ID {
            return Err(ProtobufError::LongId);
        }
        let mut requested = Vec::new();
        if kind == MessageKind::Request {
            for output in inference.outputs.drain(..) {
                count_fields(&output, &[NO_FIELD], counts)?;
                requested
                    .push(RequestedOutput::decode(output).map_err(|_| ProtobufError::Malformed)?);
            }
        }
        let size = length + inference.decoded_size();
        // A field that the schema lacks cannot be inspected, so it is left out. A client could hide
        // one by writing others in fewer bytes, so a request is always written anew.
        let is_changed = kind == MessageKind::Request || known_length != length;
        let message = Self { kind, error: reply.error, inference, requested, is_changed, size };
        message.raw_slots()?;
        Ok(message)
    }

    /// Gives `None` if the bytes that it came in still spell it.
    pub(crate) fn into_changed_bytes(self) -> Option<Vec<u8>> {
        let Self { kind, error, mut inference, requested, is_changed, .. } = self;
        inference.outputs.extend(requested.iter().map(|output| output.encode_to_vec().into()));
        is_changed.then(|| match kind {
            MessageKind::StreamReply => {
                StreamReply { error, inference: Some(inference) }.encode_to_vec()
            }
            _ => inference.encode_to_vec(),
        })
    }

    /// A reply has the id of its request.
    pub(crate) fn id(&self) -> &str {
        &self.inference.id
    }

    pub(crate) fn set_id(&mut self, id: &str) {
        self.is_changed |= assign(&mut self.inference.id, id.to_owned());
    }

    pub(crate) fn error(&self) -> &str {
        &self.error
    }

    /// Makes a stream's reply that is nothing but this error.
    pub(crate) fn of_error(error: String) -> Self {
        let (inference, requested) = Default::default();
        Self {
            kind: MessageKind::StreamReply,
            error,
            inference,
            requested,
            is_changed: true,
            size: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.error.is_empty() && self.inference.tensors.is_empty()
    }

    /// Whether this is the last reply to its request. Only Triton says so.
    pub(crate) fn is_final(&self) -> Option<bool> {
        match self.inference.parameters.get("triton_final_response")?.value {
            Some(ParameterValue::Bool(is_final)) => Some(is_final),
            _ => None,
        }
    }

    /// Has the server mark the end of this request's replies, by an empty one if need be. Returns
    /// whether the client has asked for that itself.
    pub(crate) fn ask_for_final_reply(&mut self) -> bool {
        let yes = Parameter { value: Some(ParameterValue::Bool(true)) };
        let key = "triton_enable_empty_final_response".to_owned();
        let has_asked = self.inference.parameters.insert(key, yes.clone()) == Some(yes);
        self.is_changed |= !has_asked;
        has_asked
    }
}

/// Returns whether that has changed anything.
fn assign<T: PartialEq>(place: &mut T, value: T) -> bool {
    let is_new = *place != value;
    *place = value;
    is_new
}

/// A field of two bytes can take hundreds once it is decoded, so fields are counted first. `path`
/// has the numbers of those to descend into, and `counts` the outer fields and the innermost.
fn count_fields(
    mut bytes: &[u8],
    path: &[u32],
    counts: &mut [usize; 2],
) -> Result<(), ProtobufError> {
    let malformed = |_| ProtobufError::Malformed;
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).map_err(malformed)?;
        let mut count = 1;
        if wire_type == WireType::LengthDelimited {
            let length = decode_varint(&mut bytes).map_err(malformed)? as usize;
            let inner = bytes.split_off(..length).ok_or(ProtobufError::Malformed)?;
            match (path, number) {
                ([next, rest @ ..], _) if *next == number => count_fields(inner, rest, counts)?,
                // A shape and a list of integers are packed, with a byte or more for each value.
                ([_], 3) | ([], 1..=5) => count = inner.iter().filter(|&&byte| byte < 0x80).count(),
                _ => {}
            }
        } else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default())
                .map_err(malformed)?;
        }
        counts[usize::from(path.is_empty())] += count.max(1);
        if counts[0] > MAX_FIELDS || counts[1] > MAX_ELEMENTS {
            return Err(ProtobufError::TooManyFields);
        }
    }
    Ok(())
}

/// Each reply to a request repeats its id.
const MAX_ID: usize = 1024;
/// No field has this number.
const NO_FIELD: u32 = 0;
const MAX_FIELDS: usize = 16_384;
const MAX_ELEMENTS: usize = 1 << 21;
