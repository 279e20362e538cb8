//! SGLang's own `/generate` and `/vertex_generate`. It cannot say "filtered", so it ends with its
//! error.

use crate::dialect::ending::filtered_object;
use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::Object;
use crate::dialect::role::PathRole::*;
use crate::dialect::{BASE, Dialect, Event};

/// Lists the counts and timings of `meta_info`, which SGLang's chat replies can have too.
macro_rules! counts {
    () => {
        "{prompt_tokens,completion_tokens,reasoning_tokens,cached_tokens,cached_tokens_details,\
         image_tokens,audio_tokens,video_tokens,num_retractions,dp_rank,\
         output_token_logprobs_length,output_token_sampling_mask_length,storage_prefetch_wait,\
         storage_staging_wait,forward_entry_time,prefill_finished_time,queue_time,other_queue,\
         before_queue,after_prefill,e2e_latency,first_token_latency,prefill_latency,\
         decode_throughput,request_received_ts,request_finished_ts,response_sent_to_client_ts,\
         api_server_dispatch_finish_ts}"
    };
}
pub(super) use counts;

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.has("meta_info") && (shape.has("text") || shape.has("output_ids")),
    fields: &[
        ("index", Choice),
        ("predictions[]", Object(Object::Choice)),
        ("{predictions[].,}text", Growing),
        ("{predictions[].,}meta_info.finish_reason", Finish),
        ("{predictions[].,}output_ids", Tokens),
        (
            "{predictions[].,}meta_info.output_{token_logprobs,top_logprobs,token_ids_logprobs}",
            Tokens,
        ),
        (
            "{predictions[].,}meta_info.input_{token_logprobs,top_logprobs,token_ids_logprobs}",
            Shadow,
        ),
        ("{predictions[].,}prompt_token_ids", Shadow),
        ("{predictions[].,}meta_info.{hidden_states,routed_experts}", Shadow),
        ("{predictions[].,}meta_info.{weight_versions,finish_reason.matched}", Echo),
        ("{predictions[].,}meta_info.{id,weight_version,finish_reason.type}", Label),
        ("{predictions[].,}meta_info.finish_reason.length", Count),
        (concat!("{predictions[].,}meta_info.", counts!()), Count),
    ],
    request: RequestPaths {
        textless_routes: &["encode"],
        fields: &[
            ("sampling_params{[],}.stop", Stop),
            ("{instances[].,}input_ids{[],[][]}", Ids),
            ("instances[].{prompt_token_ids,token_ids}{[],[][]}", Ids),
            ("{instances[].,}{input_embeds,prompt_embeds}", Embeds),
        ],
        sections: &[
            ("instances", Section::Nested),
            ("text", Section::Prompt),
            ("sampling_params.json_schema", Section::Schema),
        ],
        ..RequestPaths::NONE
    },
    filtered: |progress, message| vec![filtered_object(progress, message), Event::new("[DONE]")],
    ..BASE
};
