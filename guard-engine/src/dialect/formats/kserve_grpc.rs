//! A message of KServe's `ModelStreamInfer`, as [`protobuf`](crate::dialect::protobuf) shows it. The
//! tensors have the meanings of the same keys in Triton's `generate_stream`.

use crate::dialect::role::PathRole::*;
use crate::dialect::{BASE, Dialect, End};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.keys().next() == Some(b"grpc_message"),
    fields: &[
        ("tensors.{batch_index,sequence_index}[]", Index),
        ("tensors.text_output[]", Growing),
        ("tensors.{logprobs,output_ids}", Tokens),
        ("tensors.{generation_logits,context_logits}", Shadow),
        ("{id,model,model_version,tensors.finish_reason[]}", Label),
        ("{grpc_message,parameters.sequence_id}", Count),
        ("tensors.{sequence_length,num_input_tokens,num_output_tokens}[]", Count),
        ("tensors.{cumulative_logprob,cum_log_probs}[]", Count),
    ],
    end: End::Body,
    ..BASE
};
