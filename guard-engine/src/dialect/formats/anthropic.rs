//! Anthropic's Messages.

use serde_json::json;

use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Form, Item, Kind, Member, Object};
use crate::dialect::{BASE, Dialect, Effect, Event, Progress, Rendered, SyntheticReply};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| {
        shape.kind_starts_with(&["message_", "content_block_"]) || shape.kind() == b"ping"
    },
    fields: &[
        ("type", EventType),
        ("index", Choice),
        ("{delta,content_block}.text", Delta("text", Kind::Answer)),
        ("{delta,content_block}.thinking", Delta("thinking", Kind::Reasoning)),
        ("delta.partial_json", JsonDelta),
        ("{message.,}content[].text", Text(Kind::Answer)),
        ("{message.,}content[].thinking", Text(Kind::Reasoning)),
        ("{message,content_block,delta.citation,delta.stop_details,delta.container}", Complete),
        ("{content_block,message.content[],content[]}", Object(Object::Item)),
        ("{content_block,message.content[],content[]}.type", ItemType(BLOCKS)),
        ("{content_block,message.content[],content[]}.id", Member(Member::CallId)),
        ("{content_block,message.content[],content[]}.name", Member(Member::ToolName)),
        ("{content_block,message.content[],content[]}.input", Json),
        ("{delta,content_block,message.content[],content[]}.{signature,data}", Payload),
        ("delta.stop_reason", Finish),
        ("{message.,delta.,}stop_sequence", Echo),
        ("{message.,delta.,}{id,role,model,type}", Label),
        ("{message.,}stop_reason", Label),
        ("{message,delta}.usage", Count),
        ("message.usage.{service_tier,inference_geo}", Label),
    ],
    events: &[
        ("message_start", Effect::BeginsReply),
        ("content_block_start", Effect::BeginsItem),
        ("content_block_stop", Effect::EndsItem),
        ("message_stop", Effect::EndsReply),
    ],
    request: RequestPaths {
        routes: &["*/messages"],
        textless_routes: &["count_tokens"],
        fields: &[
            ("stop_sequences", Stop),
            ("metadata.user_id", User),
            ("messages[].content[].input", Json),
            ("messages[].content[].{signature,source.data,content[].source.data}", Payload),
        ],
        sections: &[
            ("system", Section::Instructions),
            ("{output_config.format,output_format}", Section::Format),
        ],
        ..RequestPaths::NONE
    },
    filtered: |progress, message| ending(progress, message, "refusal"),
    error: |_, message| {
        Event::typed(json!({"type": "error", "error": {"type": "api_error", "message": message}}))
    },
    heartbeat: |_| Some(Event::typed(json!({"type": "ping"}))),
    say,
    ..BASE
};

pub(super) const BLOCKS: &[(&str, Item)] = &[
    ("tool_use", Item::Call(Form::Function)),
    ("*tool_use", Item::Call(Form::Builtin)),
    ("*_call", Item::Call(Form::Builtin)),
];

fn ending(progress: &Progress, message: Option<&str>, reason: &str) -> Vec<Event> {
    let mut events = Vec::new();
    if !progress.has_begun {
        let first = progress.first();
        let usage = json!({"input_tokens": 0, "output_tokens": 0});
        let id = first["message"]["id"].as_str().unwrap_or("msg_streamguard");
        let model = first["message"]["model"].as_str().unwrap_or_default();
        let start = json!({"id": id, "type": "message", "role": "assistant", "model": model, "content": [], "usage": usage});
        events.push(json!({"type": "message_start", "message": start}));
    }
    let stop = |index: u64| json!({"type": "content_block_stop", "index": index});
    events.extend(progress.open.iter().copied().map(stop));
    if let Some(text) = message {
        let index = progress.items;
        events.extend([
            json!({"type": "content_block_start", "index": index, "content_block": {"type": "text", "text": ""}}),
            json!({"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": text}}),
            stop(index),
        ]);
    }
    let usage = json!({"output_tokens": progress.texts});
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": null}, "usage": usage}));
    events.push(json!({"type": "message_stop"}));
    events.into_iter().map(Event::typed).collect()
}

fn say(reply: &SyntheticReply, text: &str) -> Option<Rendered> {
    let mut message = json!({
        "id": format!("msg_{}", reply.id), "type": "message", "role": "assistant", "model": reply.model, "content": [],
        "stop_reason": null, "stop_sequence": null, "usage": {"input_tokens": 0, "output_tokens": 0},
    });
    if reply.sse().is_none() {
        message["content"] = json!([{"type": "text", "text": text}]);
        message["stop_reason"] = "end_turn".into();
        return Some((None, vec![Event::new(message)]));
    }
    let mut events = vec![Event::typed(json!({"type": "message_start", "message": message}))];
    let begun = Progress { has_begun: true, ..Progress::default() };
    events.extend(ending(&begun, Some(text), "end_turn"));
    Some((reply.sse(), events))
}
