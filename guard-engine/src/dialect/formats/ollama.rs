//! Ollama's native API.

use serde_json::{Value, json};

use crate::dialect::ending::error_string;
use crate::dialect::request::{RequestPaths, Section};
use crate::dialect::role::PathRole::*;
use crate::dialect::role::{Kind, Member, Object};
use crate::dialect::{BASE, Dialect, Event, Progress, Rendered, SyntheticReply};
use crate::wire::frames::Framing;

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.has("done") && (shape.has("response") || shape.has("message")),
    fields: &[
        ("{response,message.content}", Delta("content", Kind::Answer)),
        ("{message.,}thinking", Delta("thinking", Kind::Reasoning)),
        ("{message.,}tool_calls", Complete),
        ("{message.,}tool_calls[]", Object(Object::Call)),
        ("{message.,}tool_calls[].id", Member(Member::CallId)),
        ("{message.,}tool_calls[].function.name", Member(Member::ToolName)),
        ("{message.,}tool_calls[].function.arguments", Json),
        ("done", Finish),
        ("logprobs", Tokens),
        ("context", Shadow),
        ("{image,message.images,embedding,embeddings}", Payload),
        ("_debug_info", Echo),
        ("{model,remote_model,remote_host,created_at,done_reason,message.role}", Label),
        ("{total,load,prompt_eval,eval}_duration", Count),
        ("{prompt_eval_count,eval_count,total,completed}", Count),
        ("{message.,}tool_calls[].function.index", Count),
    ],
    request: RequestPaths {
        routes: &["/api/*", "*/api/chat", "*/api/generate"],
        textless_routes: &["embed", "create", "pull", "push", "show"],
        fields: &[
            ("options.stop", Stop),
            ("context{[],[][]}", Ids),
            ("{images,messages[].images}", Payload),
        ],
        sections: &[
            ("template", Section::Frame),
            ("context", Section::Stored),
            ("format", Section::Schema),
        ],
        ..RequestPaths::NONE
    },
    filtered: |progress, message| {
        let end = json!({"done": true, "done_reason": "content_filter"});
        vec![line(progress, message.unwrap_or_default(), end)]
    },
    error: error_string,
    heartbeat: |progress| Some(line(progress, "", json!({"done": false}))),
    error_body: |_, message| json!({"error": message}),
    say,
    ..BASE
};

fn line(progress: &Progress, text: &str, members: Value) -> Event {
    let first = progress.first();
    let mut line = progress.envelope(&["model", "created_at"], members);
    // The ending has both members if there is no first event to tell chat from generate.
    if first.get("message").is_none() {
        line["response"] = text.into();
    }
    if first.get("response").is_none() {
        line["message"] = json!({"role": "assistant", "content": text});
    }
    Event::new(line)
}

fn say(reply: &SyntheticReply, text: &str) -> Option<Rendered> {
    let key = match reply.route.rsplit_once("/api/")?.1 {
        "chat" => "message",
        "generate" => "response",
        _ => return None,
    };
    let first = json!({"model": reply.model, "created_at": reply.time.to_string(), key: ""});
    let progress = Progress { first: first.to_string().into_bytes(), ..Progress::default() };
    let last = |text| line(&progress, text, json!({"done": true, "done_reason": "stop"}));
    Some(match reply.is_streamed {
        Some(false) => (None, vec![last(text)]),
        _ => (Some(Framing::Lines), vec![line(&progress, text, json!({"done": false})), last("")]),
    })
}
