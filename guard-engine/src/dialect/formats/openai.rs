//! OpenAI's chat and completions, with the fields that vLLM, SGLang, TensorRT-LLM, TGI, llama.cpp
//! and Ollama add. vLLM's `/inference/v1/generate` has the same form.

use serde_json::{Value, json};

use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Kind, Member, Object, Switch};
use crate::dialect::{BASE, Dialect, Event, Progress, Rendered, SyntheticReply};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.has("choices"),
    fields: &[
        ("choices[]", Object(Object::Choice)),
        ("choices[].index", Choice),
        ("choices[].finish_reason", Finish),
        // These rows hold the answer. Some servers send it as a list of parts, or only begin so.
        ("choices[].{text,delta.content}", Delta("content", Kind::Answer)),
        ("choices[].delta.{content[].,}refusal", Delta("refusal", Kind::Aside)),
        ("choices[].delta.audio.transcript", Delta("transcript", Kind::Aside)),
        ("choices[].delta.{reasoning,content[].thinking}", Delta("reasoning", Kind::Reasoning)),
        ("choices[].delta.reasoning_content", Delta("reasoning_content", Kind::Reasoning)),
        ("choices[].{message,delta.annotations}", Complete),
        ("choices[].message.content", Text(Kind::Answer)),
        ("choices[].message.{refusal,content[].refusal,audio.transcript}", Text(Kind::Aside)),
        (
            "choices[].message.{reasoning,reasoning_content,content[].thinking}",
            Text(Kind::Reasoning),
        ),
        // These rows hold tool calls.
        ("choices[].delta.{tool_calls[],function_call}", Object(Object::CallDelta)),
        ("choices[].message.{tool_calls[],function_call}", Object(Object::Call)),
        ("choices[].{delta,message}.tool_calls[].custom", Object(Object::CustomCall)),
        ("choices[].{delta,message}.tool_calls[].id", Member(Member::CallId)),
        ("choices[].{delta,message}.tool_calls[].index", Index),
        (
            "choices[].delta.{tool_calls[].function,tool_calls[].custom,function_call}.name",
            Delta("name", Kind::ToolName),
        ),
        ("choices[].delta.tool_calls[].custom.input", Delta("input", Kind::ToolInput)),
        ("choices[].delta.{tool_calls[].function,function_call}.arguments", JsonDelta),
        (
            "choices[].message.{tool_calls[].function,tool_calls[].custom,function_call}.name",
            Member(Member::ToolName),
        ),
        ("choices[].message.tool_calls[].custom.input", Text(Kind::ToolInput)),
        ("choices[].message.{tool_calls[].function,function_call}.arguments", Json),
        // Gateways pass Anthropic's blocks on as parts.
        ("choices[].{delta,message}.content[]", Object(Object::Item)),
        ("choices[].{delta,message}.content[].type", ItemType(super::anthropic::BLOCKS)),
        ("choices[].{delta,message}.content[].name", Member(Member::ToolName)),
        ("choices[].{delta,message}.content[].input", Json),
        // These rows hold the text in other forms.
        ("choices[].{delta,message}.audio.data", Audio),
        ("choices[].{logprobs,token_ids,response_token_ids,sampling_mask}", Tokens),
        ("choices[].logprobs.top_logprobs[]", TokenKeys),
        ("choices[].meta_info.output_{token_logprobs,top_logprobs,token_ids_logprobs}", Tokens),
        ("sglext.output_ids", Tokens),
        ("{choices[].,}{prompt_token_ids,prompt_logprobs,prompt_token_id_logprobs}", Shadow),
        ("{choices[].,}{kv_transfer_params,ec_transfer_params}", Shadow),
        ("choices[].{hidden_states,delta.hidden_states,routed_experts}", Shadow),
        ("choices[].meta_info.input_{token_logprobs,top_logprobs,token_ids_logprobs}", Shadow),
        ("{choices[].disaggregated_params,sglext.input_ids,sglext.routed_experts}", Shadow),
        ("__verbose", Shadow),
        // These rows list what is safe.
        ("{prompt_text,choices[].stop_reason,choices[].matched_stop}", Echo),
        ("{images,data[].embedding,data[].b64_json,data[].data,data[].probs}", Payload),
        ("{id,request_id,object,model,system_fingerprint,service_tier,obfuscation}", Label),
        (
            "{output_mode,metadata.weight_version,choices[].meta_info.id,choices[].meta_info.weight_version}",
            Label,
        ),
        ("choices[].{delta,message}.{role,audio.id,tool_calls[].type}", Label),
        ("data[].{id,object,owned_by}", Label),
        ("{created,timings,metrics,prompt_progress}", Count),
        ("metadata", Metadata),
        ("results[].{index,relevance_score}", Count),
        ("{metadata,choices[],choices[].meta_info}.weight_versions", Echo),
        ("choices[].{delta,message}.audio.expires_at", Count),
        ("sglext.{cached_tokens_details,spec_tokens_details}", Count),
        ("choices[].meta_info.finish_reason", Echo),
        (concat!("choices[].meta_info.", super::sglang::counts!()), Count),
        ("data[].{index,created,score}", Count),
    ],
    request: RequestPaths {
        routes: &["*/chat/completions", "*/v1/completions"],
        textless_routes: &[
            "embeddings",
            "rerank",
            "score",
            "classify",
            "pooling",
            "tokenize",
            "render",
        ],
        id_routes: &["/inference/v1/generate"],
        fields: &[
            ("{sampling_params.,}stop", Stop),
            ("{sampling_params.,}detokenize", Switch(Switch::Detokenize)),
            ("output_mode", Switch(Switch::OutputMode)),
            ("stream_options.include_usage", Switch(Switch::Usage)),
            ("{prompt,input,prompt_token_ids,token_ids}{[],[][]}", Ids),
            ("prompt_embeds", Embeds),
            ("messages[].{tool_calls[].function,function_call}.arguments", Json),
            ("messages[].content[].{image_url,input_audio,audio,audio_url,video_url}", Payload),
            ("messages[].content[].{file,file_data}", Payload),
            ("messages[].{role,type,content[].type,tool_calls[].type}", Label),
            ("tools[].type", Label),
            ("model", Model),
            ("{user,safety_identifier}", User),
        ],
        sections: &[
            ("messages", Section::Prompt),
            ("prompt", Section::Prompt),
            ("suffix", Section::Affix),
            ("{chat_template,documents}", Section::Frame),
            ("{tools,functions}", Section::Tools),
            ("response_format", Section::Format),
            ("{guided_json,structured_outputs.json}", Section::Schema),
        ],
        ..RequestPaths::NONE
    },
    filtered,
    heartbeat: |progress| {
        let index = progress.open.first().copied().unwrap_or(0);
        Some(chunk(progress, json!({"choices": [choice(progress, index, None, None)]})))
    },
    say,
    ..BASE
};

fn filtered(progress: &Progress, message: Option<&str>) -> Vec<Event> {
    let mut choices = [&progress.open[..], &progress.unseen].concat();
    if choices.is_empty() && progress.events == 0 {
        choices.push(0);
    }
    choices.sort_unstable();
    let mut events = Vec::new();
    for index in choices {
        let event =
            |text, end| chunk(progress, json!({"choices": [choice(progress, index, text, end)]}));
        events.extend(message.map(|message| event(Some(message), None)));
        events.push(event(None, Some("content_filter")));
    }
    if progress.wants_usage {
        events.push(chunk(progress, json!({"choices": [], "usage": usage(progress.texts)})));
    }
    events.push(Event::new("[DONE]"));
    events
}

fn is_chat(progress: &Progress) -> bool {
    let first = progress.first();
    first["object"] != "text_completion" && first["choices"][0].get("text").is_none()
}

fn choice(progress: &Progress, index: u64, text: Option<&str>, end: Option<&str>) -> Value {
    match (is_chat(progress), text) {
        (true, None) => json!({"index": index, "delta": {}, "finish_reason": end}),
        (true, text) => json!({"index": index, "delta": {"content": text}, "finish_reason": end}),
        (false, text) => {
            json!({"index": index, "text": text.unwrap_or_default(), "finish_reason": end})
        }
    }
}

fn chunk(progress: &Progress, mut members: Value) -> Event {
    let object = if is_chat(progress) { "chat.completion.chunk" } else { "text_completion" };
    if let Value::Object(members) = &mut members {
        members.shift_insert(0, "object".into(), object.into());
    }
    let keys = ["id", "request_id", "created", "model", "system_fingerprint"];
    Event::new(progress.envelope(&keys, members))
}

/// The guard has no tokenizer, so it cannot count the prompt.
fn usage(tokens: u64) -> Value {
    json!({"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens})
}

fn say(reply: &SyntheticReply, text: &str) -> Option<Rendered> {
    let message = json!({"role": "assistant", "content": text});
    let framing = reply.sse();
    let (prefix, object, key, content, nothing) = match framing {
        _ if reply.route.ends_with("/v1/completions") => {
            ("cmpl", "text_completion", "text", text.into(), "".into())
        }
        Some(_) => ("chatcmpl", "chat.completion.chunk", "delta", message, json!({})),
        None => ("chatcmpl", "chat.completion", "message", message, json!({})),
    };
    let choices = |content, end: Option<&str>| json!([{"index": 0, key: content, "logprobs": null, "finish_reason": end}]);
    let event = |choices: Value, has_usage: bool| {
        Event::new(json!({
            "id": format!("{prefix}-{}", reply.id), "object": object, "created": reply.time.as_second(),
            "model": reply.model, "choices": choices, "usage": has_usage.then(|| usage(0)),
        }))
    };
    if framing.is_none() {
        return Some((None, vec![event(choices(content, Some("stop")), true)]));
    }
    let mut events =
        vec![event(choices(content, None), false), event(choices(nothing, Some("stop")), false)];
    if reply.wants_usage {
        events.push(event(json!([]), true));
    }
    events.push(Event::new("[DONE]"));
    Some((framing, events))
}
