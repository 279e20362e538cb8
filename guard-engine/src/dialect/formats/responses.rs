//! OpenAI's Responses. Realtime and the streams of media are made of the same typed events.

use serde_json::{Value, json};

use crate::detect::Syntax;
use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Form, Item, Kind, Member, Object, Switch};
use crate::dialect::{BASE, Dialect, Effect, Event, Progress, Rendered, SyntheticReply};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.kind().starts_with(b"response."),
    request: RequestPaths {
        routes: &["*/responses"],
        fields: &[
            ("background", Switch(Switch::Background)),
            ("{input[],response.input[],item}.arguments", Json),
            ("{input[],item}.content[].{image_url,input_audio,audio,audio_url,video_url}", Payload),
            ("{input[],item}.content[].{file,file_data,signature}", Payload),
            ("input[].encrypted_content", Payload),
            ("{input[],item}.{role,type,content[].type}", Label),
            ("type", Label),
            ("response.model", Model),
            ("response.text.format", Format),
        ],
        sections: &[
            ("response", Section::Nested),
            ("instructions", Section::Instructions),
            ("input", Section::Prompt),
            ("{previous_response_id,conversation}", Section::Stored),
            ("text.format", Section::Format),
        ],
        ..RequestPaths::NONE
    },
    filtered: incomplete,
    heartbeat,
    say,
    ..TYPED
};

pub(super) const TYPED: Dialect = Dialect {
    fields: &[
        ("type", EventType),
        ("{item_id,item.id}", Choice),
        ("{output_index,content_index,summary_index,command_index}", Index),
        ("delta", Delta("delta", Kind::Answer)),
        ("{text,transcript,refusal}", Text(Kind::Aside)),
        ("{response,item,part,annotation}", Complete),
        ("{item,part,response.output[],output[]}", Object(Object::Item)),
        ("{item,part,response.output[],output[]}.type", ItemType(ITEMS)),
        (
            "{part,item.content[],response.output[].content[],output[].content[]}.text",
            Text(Kind::Answer),
        ),
        (
            "{part,item.content[],response.output[].content[],output[].content[]}.{refusal,transcript}",
            Text(Kind::Aside),
        ),
        ("{item,response.output[],output[]}.summary[].text", Text(Kind::Reasoning)),
        // These rows hold tool calls.
        ("{response.,}output[].id", Member(Member::CallId)),
        ("{item,response.output[],output[]}.call_id", Member(Member::SpareCallId)),
        ("{item.,response.output[].,output[].,}name", Member(Member::ToolName)),
        ("{item.,response.output[].,output[].,}namespace", Member(Member::Namespace)),
        ("{item.,response.output[].,output[].,}arguments", Json),
        ("{item,response.output[],output[]}.action", Json),
        ("{item,response.output[],output[]}.input", Text(Kind::ToolInput)),
        // These rows hold the text in other forms.
        (
            "{part.,item.content[].,response.output[].content[].,output[].content[].,}logprobs",
            Tokens,
        ),
        ("{part.,item.content[].,response.output[].content[].,}audio", Audio),
        ("{response.,}{input_messages,output_messages}", Shadow),
        ("response.{kv_transfer_params,ec_transfer_params}", Shadow),
        // These rows list what is safe.
        ("{item,response.output[],output[]}.{encrypted_content,result}", Payload),
        ("{b64_json,partial_image_b64}", Payload),
        ("{event_id,response_id,call_id,segment_id,speaker,obfuscation}", Label),
        (
            "{previous_item_id,response.conversation_id,response.conversation.id,conversation.id}",
            Label,
        ),
        ("{audio_start_ms,audio_end_ms}", Count),
        ("{response.,}{id,object,status,model,service_tier}", Label),
        (
            "{item,response.output[],output[]}.{role,status,phase,content[].type,summary[].type}",
            Label,
        ),
        ("{sequence_number,start,end,partial_image_index,annotation_index}", Count),
        ("{response.,}{created_at,completed_at,usage,metrics,timings}", Count),
        ("{response.,}usage.{input,output}_tokens_details", Echo),
        ("{session,rate_limits,response.metadata}", Echo),
        (
            "{response.,}{instructions,tools,tool_choice,text.format,text.verbosity,reasoning.effort,\
             reasoning.summary,truncation,user,safety_identifier,prompt_cache_key,\
             prompt_cache_retention,previous_response_id,incomplete_details,temperature,top_p,\
             top_logprobs,max_output_tokens,max_tool_calls,presence_penalty,frequency_penalty}",
            Echo,
        ),
    ],
    events: &[
        ("_arguments.delta", Effect::Feeds(Syntax::Json, Kind::ToolInput)),
        ("_input.delta", Effect::Feeds(Syntax::Plain, Kind::ToolInput)),
        ("_call_code.delta", Effect::Feeds(Syntax::Plain, Kind::ToolInput)),
        ("_call_command.delta", Effect::Feeds(Syntax::Plain, Kind::ToolInput)),
        ("reasoning.delta", Effect::Feeds(Syntax::Plain, Kind::Reasoning)),
        ("reasoning_text.delta", Effect::Feeds(Syntax::Plain, Kind::Reasoning)),
        ("summary_text.delta", Effect::Feeds(Syntax::Plain, Kind::Reasoning)),
        ("audio.delta", Effect::Speaks),
        ("output_text.delta", Effect::Feeds(Syntax::Plain, Kind::Answer)),
        ("response.text.delta", Effect::Feeds(Syntax::Plain, Kind::Answer)),
        (".delta", Effect::Feeds(Syntax::Plain, Kind::Aside)),
        (".segment", Effect::Feeds(Syntax::Plain, Kind::Segment)),
        ("response.created", Effect::BeginsReply),
        ("output_item.added", Effect::BeginsItem),
        ("output_item.done", Effect::EndsItem),
        ("response.completed", Effect::EndsReply),
        ("response.incomplete", Effect::EndsReply),
        ("response.done", Effect::EndsReply),
        ("response.failed", Effect::Fails),
        ("error", Effect::Fails),
        ("conversation.item.created", Effect::Echoes),
        ("conversation.item.added", Effect::Echoes),
        ("conversation.item.done", Effect::Echoes),
        ("conversation.item.retrieved", Effect::Echoes),
        // Its transcript may still go on.
        ("audio.done", Effect::None),
        (".done", Effect::EndsText),
        ("transcription.completed", Effect::EndsText),
    ],
    is_typed: true,
    // The flat fields are the documented form, but only `error` makes the Python client raise.
    error: |progress, message| {
        let error = json!({"type": "server_error", "code": "server_error", "message": message});
        Event::typed(json!({
            "type": "error", "code": "server_error", "message": message, "param": null,
            "sequence_number": next_sequence_number(progress), "error": error,
        }))
    },
    ..BASE
};

const ITEMS: &[(&str, Item)] = &[
    ("function_call", Item::Call(Form::Function)),
    ("custom_tool_call", Item::Call(Form::Custom)),
    ("*_call", Item::Call(Form::Builtin)),
    ("reasoning*", Item::Text(Kind::Reasoning)),
    ("summary*", Item::Text(Kind::Reasoning)),
];

fn incomplete(progress: &Progress, message: Option<&str>) -> Vec<Event> {
    let details = Some(("incomplete_details", json!({"reason": "content_filter"})));
    let events = ending(progress, message, "response", "response.incomplete", details);
    numbered(progress, events).into_iter().map(Event::typed).collect()
}

/// A heartbeat repeats the number of the last event, so that the server's own numbers still follow
/// on.
fn heartbeat(progress: &Progress) -> Option<Event> {
    let response = progress.first().get_mut("response").filter(|_| progress.has_begun)?.take();
    let number = next_sequence_number(progress).saturating_sub(1);
    let event =
        json!({"type": "response.in_progress", "response": response, "sequence_number": number});
    Some(Event::typed(event))
}

fn say(reply: &SyntheticReply, text: &str) -> Option<Rendered> {
    let response = json!({
        "id": format!("resp_{}", reply.id), "object": "response", "created_at": reply.time.as_second(),
        "status": "in_progress", "model": reply.model, "parallel_tool_calls": true,
    });
    let first = json!({"response": response}).to_string().into_bytes();
    let progress = Progress { first, ..Progress::default() };
    let events = ending(&progress, Some(text), "response", "response.completed", None);
    let mut events = numbered(&progress, events);
    let events = match events.pop_if(|_| reply.sse().is_none()) {
        Some(last) => vec![Event::new(&last["response"])],
        None => events.into_iter().map(Event::typed).collect(),
    };
    Some((reply.sse(), events))
}

/// The guard has no tokenizer, so it cannot count the prompt.
fn usage(tokens: u64) -> Value {
    json!({
        "input_tokens": 0, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": tokens,
        "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": tokens,
    })
}

fn numbered(progress: &Progress, mut events: Vec<Value>) -> Vec<Value> {
    for (event, number) in events.iter_mut().zip(next_sequence_number(progress)..) {
        event["sequence_number"] = number.into();
    }
    events
}

/// Items that were cut short stay open: closing one would mean repeating its whole text.
pub(super) fn ending(
    progress: &Progress,
    message: Option<&str>,
    object: &str,
    last: &str,
    why_incomplete: Option<(&str, Value)>,
) -> Vec<Value> {
    let mut response = match progress.first().get("response") {
        Some(response @ Value::Object(_)) if progress.has_begun => response.clone(),
        // The event has not left, so no check may have passed its texts.
        Some(Value::Object(members)) => {
            let kept = ["id", "object", "created_at", "status", "model", "parallel_tool_calls"];
            let members = members.iter().filter(|(key, _)| kept.contains(&key.as_str()));
            let mut response: Value =
                members.map(|(key, value)| (key.clone(), value.clone())).collect();
            response["tools"] = json!([]);
            response["tool_choice"] = "auto".into();
            response
        }
        _ => json!({"id": "resp_streamguard", "object": object, "status": "in_progress"}),
    };
    response["output"] = json!([]);
    let mut events = Vec::new();
    if !progress.has_begun {
        events.push(json!({"type": "response.created", "response": response}));
    }
    if let Some(text) = message {
        let id = "msg_streamguard";
        let index = progress.items;
        let part = |text| json!({"type": "output_text", "text": text, "annotations": []});
        let item = |status, content| json!({"id": id, "type": "message", "role": "assistant", "status": status, "content": content});
        let of_item = |kind, item| json!({"type": kind, "output_index": index, "item": item});
        let of_part = |kind, key: &str, value| json!({"type": kind, "item_id": id, "output_index": index, "content_index": 0, key: value});
        response["output"] = json!([item("completed", json!([part(text)]))]);
        events.extend([
            of_item("response.output_item.added", item("in_progress", json!([]))),
            of_part("response.content_part.added", "part", part("")),
            of_part("response.output_text.delta", "delta", text.into()),
            of_part("response.output_text.done", "text", text.into()),
            of_part("response.content_part.done", "part", part(text)),
            of_item("response.output_item.done", response["output"][0].clone()),
        ]);
        for event in events
            .iter_mut()
            .filter(|event| event["type"].as_str().is_some_and(|kind| kind.contains("output_text")))
        {
            event["logprobs"] = json!([]);
        }
    }
    response["status"] = if why_incomplete.is_some() { "incomplete" } else { "completed" }.into();
    if let Some((key, details)) = why_incomplete {
        response[key] = details;
    }
    response["usage"] = usage(progress.texts);
    events.push(json!({"type": last, "response": response}));
    events
}

fn next_sequence_number(progress: &Progress) -> u64 {
    let first = progress.first()["sequence_number"].as_u64().unwrap_or(0);
    first.min(u32::MAX.into()) + progress.events
}
