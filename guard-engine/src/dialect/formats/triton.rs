//! Triton's `generate` and `generate_stream`. It cannot say "filtered", so it ends with its error.

use serde_json::json;

use crate::dialect::ending::{error_string, filtered_string};
use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::role::Switch;
use crate::dialect::{BASE, Dialect, End};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.has("text_output"),
    fields: &[
        ("{batch_index,sequence_index}", Index),
        ("text_output", Growing),
        ("{logprobs,output_ids}", Tokens),
        ("{generation_logits,context_logits}", Shadow),
        ("{id,model_name,model_version,finish_reason}", Label),
        ("{sequence_id,sequence_length,num_input_tokens,num_output_tokens}", Count),
        ("{cumulative_logprob,cum_log_probs}", Count),
    ],
    end: End::Body,
    request: RequestPaths {
        routes: &["*/v2/models/*", "*/v2/repository/*"],
        fields: &[
            ("{parameters.,}stop_words", Stop),
            ("parameters.detokenize", Switch(Switch::Detokenize)),
        ],
        sections: &[("text_input", Section::Prompt)],
        ..RequestPaths::NONE
    },
    filtered: filtered_string,
    error: error_string,
    error_body: |_, message| json!({"error": message}),
    ..BASE
};
