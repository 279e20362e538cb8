//! llama.cpp's own `/completion` and `/infill`. It cannot say "filtered", so it ends with its error.

use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::Kind;
use crate::dialect::role::PathRole::*;
use crate::dialect::{BASE, Dialect, End};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.has("content") && shape.has("stop"),
    fields: &[
        ("index", Choice),
        ("content", Delta("content", Kind::Answer)),
        ("stop", Finish),
        ("{tokens,completion_probabilities,probs}", Tokens),
        ("token_strs", Shadow),
        ("{prompt,stopping_word,generation_settings}", Echo),
        ("{model,stop_type}", Label),
        ("{id_slot,tokens_predicted,tokens_evaluated,tokens_cached}", Count),
        ("{timings,prompt_progress}", Count),
    ],
    // `response_fields` filters the last event.
    end: End::LastEventOrNoFinish,
    request: RequestPaths {
        textless_routes: &["embedding", "reranking"],
        fields: &[("{image_data,prompt.multimodal_data}", Payload)],
        sections: &[
            ("input_extra", Section::Frame),
            ("{input_prefix,input_suffix}", Section::Affix),
            ("json_schema", Section::Schema),
        ],
        ..RequestPaths::NONE
    },
    ..BASE
};
