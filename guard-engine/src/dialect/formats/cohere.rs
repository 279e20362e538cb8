//! Cohere's Chat v2, which vLLM serves at `/cohere/v2/chat`.

use serde_json::{Value, json};

use crate::dialect::request::RequestPaths;
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Kind, Member, Object};
use crate::dialect::{BASE, Dialect, Effect, Event, Progress, Rendered, SyntheticReply};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| {
        shape.kind_starts_with(&["message-", "content-", "tool-plan-", "tool-call-"])
    },
    fields: &[
        ("type", EventType),
        ("index", Choice),
        ("delta.message.content.text", Delta("text", Kind::Answer)),
        ("delta.message.content.thinking", Delta("thinking", Kind::Reasoning)),
        ("delta.message.tool_plan", Delta("tool_plan", Kind::Reasoning)),
        ("message.content[].text", Text(Kind::Answer)),
        ("message.{content[].thinking,tool_plan}", Text(Kind::Reasoning)),
        ("delta.message.tool_calls", Object(Object::CallDelta)),
        ("message.tool_calls[]", Object(Object::Call)),
        ("{delta.message.tool_calls,message.tool_calls[]}.id", Member(Member::CallId)),
        ("{delta.message.tool_calls,message.tool_calls[]}.function.name", Member(Member::ToolName)),
        ("delta.message.tool_calls.function.arguments", JsonDelta),
        ("message.tool_calls[].function.arguments", Json),
        ("delta.message.citations", Complete),
        ("delta.finish_reason", Finish),
        ("delta.error", Error),
        ("logprobs", Tokens),
        ("{id,finish_reason,delta.message.role,delta.message.content.type}", Label),
        ("{delta.message.tool_calls,message.tool_calls[]}.type", Label),
        ("{delta.message.citations,message.citations[]}.{start,end,content_index}", Count),
        ("delta.usage", Count),
    ],
    events: &[
        ("message-start", Effect::BeginsReply),
        ("content-start", Effect::BeginsItem),
        ("content-end", Effect::EndsItem),
        ("tool-call-end", Effect::EndsItem),
        // A citation has the index of a block, and must not leave that open.
        ("citation-end", Effect::EndsText),
        ("message-end", Effect::EndsReply),
    ],
    request: RequestPaths {
        routes: &["*/v2/chat"],
        fields: &[("messages[].content[].image_url", Payload)],
        ..RequestPaths::NONE
    },
    // The format has no reason that means "filtered", so the error says it.
    filtered: |progress, message| {
        let end = json!({"finish_reason": "ERROR", "error": "content_filter"});
        ending(progress, message, end)
    },
    error: |_, message| {
        let end = json!({"finish_reason": "ERROR", "error": message});
        Event::new(json!({"type": "message-end", "delta": end}))
    },
    heartbeat: |progress| {
        let delta = json!({"message": {"tool_plan": ""}});
        progress.has_begun.then(|| Event::new(json!({"type": "tool-plan-delta", "delta": delta})))
    },
    error_body: |_, message| json!({"message": message}),
    say,
    ..BASE
};

/// A call that was cut short stays open, so that no client runs it.
fn ending(progress: &Progress, message: Option<&str>, mut end: Value) -> Vec<Event> {
    let id = progress.first()["id"].clone();
    let mut events = Vec::new();
    if !progress.has_begun {
        let delta = json!({"message": {"role": "assistant"}});
        events.push(json!({"type": "message-start", "id": id, "delta": delta}));
    }
    if let Some(text) = message {
        let index = progress.items;
        let event = |kind: &str, content: Value| json!({"type": kind, "index": index, "delta": {"message": {"content": content}}});
        events.extend([
            event("content-start", json!({"type": "text", "text": ""})),
            event("content-delta", json!({"text": text})),
            json!({"type": "content-end", "index": index}),
        ]);
    }
    end["usage"] = usage(progress.texts);
    events.push(json!({"type": "message-end", "id": id, "delta": end}));
    events.into_iter().map(Event::new).chain([Event::new("[DONE]")]).collect()
}

fn say(reply: &SyntheticReply, text: &str) -> Option<Rendered> {
    let mut whole = json!({"id": reply.id, "finish_reason": "COMPLETE", "usage": usage(0)});
    if reply.sse().is_none() {
        whole["message"] =
            json!({"role": "assistant", "content": [{"type": "text", "text": text}]});
        return Some((None, vec![Event::new(whole)]));
    }
    let progress = Progress { first: whole.to_string().into_bytes(), ..Progress::default() };
    Some((reply.sse(), ending(&progress, Some(text), json!({"finish_reason": "COMPLETE"}))))
}

/// The guard has no tokenizer, so it cannot count the prompt.
fn usage(tokens: u64) -> Value {
    json!({"tokens": {"input_tokens": 0, "output_tokens": tokens}})
}
