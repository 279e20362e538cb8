//! The messages of KServe's two inference calls, with their published field numbers.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Message, Oneof};

pub(super) type Parameters = BTreeMap<String, Parameter>;

/// `ModelInferRequest` and `ModelInferResponse`, which differ only in their last two fields.
#[derive(Clone, Message, PartialEq)]
pub(super) struct Inference {
    #[prost(string, tag = "1")]
    pub(super) model_name: String,
    #[prost(string, tag = "2")]
    pub(super) model_version: String,
    #[prost(string, tag = "3")]
    pub(super) id: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub(super) parameters: Parameters,
    #[prost(message, repeated, tag = "5")]
    pub(super) tensors: Vec<Tensor>,
    /// A reply has the contents of its tensors here. A request names the outputs that it wants.
    #[prost(bytes = "bytes", repeated, tag = "6")]
    pub(super) outputs: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub(super) raw_inputs: Vec<Bytes>,
}

/// `ModelStreamInferResponse`.
#[derive(Clone, Message, PartialEq)]
pub(super) struct StreamReply {
    #[prost(string, tag = "1")]
    pub(super) error: String,
    #[prost(message, optional, tag = "2")]
    pub(super) inference: Option<Inference>,
}

#[derive(Clone, Message, PartialEq)]
pub(super) struct Tensor {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "2")]
    pub(super) datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub(super) shape: Vec<i64>,
    #[prost(btree_map = "string, message", tag = "4")]
    pub(super) parameters: Parameters,
    #[prost(message, optional, tag = "5")]
    pub(super) contents: Option<Contents>,
}

/// `InferRequestedOutputTensor`.
#[derive(Clone, Message, PartialEq)]
pub(super) struct RequestedOutput {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(btree_map = "string, message", tag = "2")]
    pub(super) parameters: Parameters,
}

/// `InferTensorContents`, of which a tensor uses one list.
#[derive(Clone, Message, PartialEq)]
pub(super) struct Contents {
    #[prost(bool, repeated, tag = "1")]
    pub(super) bools: Vec<bool>,
    #[prost(int32, repeated, tag = "2")]
    pub(super) int32: Vec<i32>,
    #[prost(int64, repeated, tag = "3")]
    pub(super) int64: Vec<i64>,
    #[prost(uint32, repeated, tag = "4")]
    pub(super) uint32: Vec<u32>,
    #[prost(uint64, repeated, tag = "5")]
    pub(super) uint64: Vec<u64>,
    #[prost(float, repeated, tag = "6")]
    pub(super) fp32: Vec<f32>,
    #[prost(double, repeated, tag = "7")]
    pub(super) fp64: Vec<f64>,
    #[prost(bytes = "bytes", repeated, tag = "8")]
    pub(super) strings: Vec<Bytes>,
}

#[derive(Clone, Message, PartialEq)]
pub(super) struct Parameter {
    #[prost(oneof = "ParameterValue", tags = "1, 2, 3, 4, 5")]
    pub(super) value: Option<ParameterValue>,
}

#[derive(Clone, Oneof, PartialEq)]
pub(super) enum ParameterValue {
    #[prost(bool, tag = "1")]
    Bool(bool),
    #[prost(int64, tag = "2")]
    Int64(i64),
    #[prost(string, tag = "3")]
    Text(String),
    #[prost(double, tag = "4")]
    Double(f64),
    #[prost(uint64, tag = "5")]
    Uint64(u64),
}

impl Inference {
    /// Estimates the memory that it takes besides the bytes that it came in.
    pub(super) fn decoded_size(&self) -> usize {
        let size = |tensor: &Tensor| {
            let contents = tensor.contents.as_ref();
            let elements = contents.map_or(0, |it| it.lengths().iter().sum::<usize>());
            let strings = contents.map_or(0, |it| size_of_val(&it.strings[..]));
            size_of::<Tensor>() + 8 * (elements + tensor.shape.len()) + strings
        };
        size_of::<Self>() + self.tensors.iter().map(size).sum::<usize>()
    }
}

impl Contents {
    pub(super) fn lengths(&self) -> [usize; 8] {
        [
            self.bools.len(),
            self.int32.len(),
            self.int64.len(),
            self.uint32.len(),
            self.uint64.len(),
            self.fp32.len(),
            self.fp64.len(),
            self.strings.len(),
        ]
    }
}
