//! Text Generation Inference. It cannot say "filtered", so it ends with its error.

use serde_json::{Value, json};

use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Kind, Object};
use crate::dialect::{BASE, Dialect, Event, FILTERED};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.has("token") && shape.string("token").is_none(),
    fields: &[
        ("token", Object(Object::Item)),
        ("token.text", Delta("text", Kind::Answer)),
        ("token.special", Special),
        ("generated_text", FinalText),
        ("{predictions,details.best_of_sequences[].generated_text}", Text(Kind::Answer)),
        ("details", Finish),
        ("token.id", Tokens),
        ("top_tokens", Alternatives),
        ("details.{best_of_sequences[].,}{tokens,top_tokens}", Tokens),
        ("details.{best_of_sequences[].,}prefill", Shadow),
        ("{details.finish_reason,details.best_of_sequences[].finish_reason,error_type}", Label),
        ("{index,token.logprob}", Count),
        ("details.{best_of_sequences[].,}{generated_tokens,input_length,seed}", Count),
    ],
    request: RequestPaths {
        routes: &["/generate_stream"],
        shared_routes: &[("/generate", "inputs"), ("", "inputs")],
        // The last three are those of its sibling for embeddings.
        textless_routes: &["chat_tokenize", "embed_sparse", "embed_all", "similarity"],
        fields: &[("parameters.{stop,stop_sequences}", Stop)],
        sections: &[("inputs", Section::Prompt), ("parameters.grammar", Section::Format)],
        ..RequestPaths::NONE
    },
    filtered: |_, message| vec![Event::new(error("generation", message.unwrap_or(FILTERED)))],
    error: |_, message| Event::new(error("generation", message)),
    error_body: error,
    ..BASE
};

fn error(code: &str, message: &str) -> Value {
    json!({"error": message, "error_type": code})
}
