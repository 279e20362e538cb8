//! KServe's `/infer`, which Triton and TGI serve. It is never a stream, and shares Triton's routes.
//!
//! The table marks the parts of each tensor, and `tensors` reads them.

use crate::dialect::request::RequestPaths;
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Member, Object};
use crate::dialect::{BASE, Dialect};

pub(super) static DIALECT: Dialect = Dialect {
    fields: &[
        ("outputs[]", Object(Object::Tensor)),
        ("outputs[].name", Member(Member::TensorName)),
        ("outputs[].datatype", Member(Member::Datatype)),
        ("outputs[].shape", Member(Member::Shape)),
        ("outputs[].data", Member(Member::Data)),
        ("outputs[].parameters.binary_data_size", Member(Member::BinarySize)),
        ("parameters.sequence_id", Count),
    ],
    request: RequestPaths {
        fields: &[
            ("inputs[]", Object(Object::Tensor)),
            ("inputs[].name", Member(Member::TensorName)),
            ("inputs[].datatype", Member(Member::Datatype)),
            ("inputs[].shape", Member(Member::Shape)),
            ("inputs[].data", Member(Member::Data)),
            ("inputs[].parameters.binary_data_size", Member(Member::BinarySize)),
        ],
        ..RequestPaths::NONE
    },
    ..BASE
};
